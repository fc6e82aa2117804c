"""Asynchronous advantage actor-critic (Mnih et al. 2016)."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import KW_ONLY
from functools import partial
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import update_learning_rate
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.common.masks import MaskMemory
from sb3_ext.common.quiet_callbacks import count_skipped, quiet_steps, watches_every_step
from sb3_ext.common.schedules import FallingRate
from sb3_ext.networks.optimizer import descend
from sb3_ext.policy_gradient.a3c.mirror import Mirror, is_env_state, layers_of
from sb3_ext.policy_gradient.a3c.pool import WorkerPool
from sb3_ext.policy_gradient.a3c.team import Team
from sb3_ext.policy_gradient.a3c.worker import Report, SharedState
from sb3_ext.policy_gradient.actor_critic import ActorCritic, fill_in_ent_coef, n_step_update, rms_prop_kwargs
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.rollout import Rollout

#: About how many steps a worker takes between reports. The parent's callbacks lag by up to two such jobs a worker.
JOB_STEPS = 500


@with_arguments
class A3C(PolicyGradientAlgorithm):
    """Worker processes, each with its own envs and seed, apply n-step gradients to shared weights and optimizer state.

    It runs on the CPU. `learn` counts the steps of all workers together, and callbacks see them as those of one env.

    :param env: an id, an env to copy, a function that makes one, or a plain `DummyVecEnv` whose envs are dealt out.
        So are those of a `SyncVectorEnv`; of any other vector env, each worker gets a copy.
    :param n_workers: how many processes.
    :param start_method: how `multiprocessing` starts them. A script needs no `__main__` guard.
    :param advantage: must be `"n_step"`.
    """

    __slots__ = "_factory", "_run", "_worker"

    env: Given[GymEnv | str | Callable[[], gym.Env] | None, VecEnv | None]
    n_steps: int = ActorCritic.n_steps
    gamma: float = ActorCritic.gamma
    _: KW_ONLY
    n_workers: int = 2
    start_method: str = "spawn"
    advantage: str = ActorCritic.advantage
    gae_lambda: float = ActorCritic.gae_lambda
    ent_coef: Given[float | None, float] = None  # type: ignore[assignment]
    vf_coef: float = ActorCritic.vf_coef
    max_grad_norm: float | None = ActorCritic.max_grad_norm
    normalize_advantage: bool = ActorCritic.normalize_advantage
    use_rms_prop: bool = True
    rms_prop_eps: float = ActorCritic.rms_prop_eps

    LIKE, ON_CPU, LOG_INTERVAL, INITIALIZERS = ActorCritic, True, ActorCritic.LOG_INTERVAL, ActorCritic.INITIALIZERS
    BUILT_IN, UNUSED_HOOKS = ActorCritic.BUILT_IN, ActorCritic.UNUSED_HOOKS
    _default_policy_kwargs = rms_prop_kwargs

    def __post_init__(self, _init_setup_model: bool) -> None:
        make: Any = self.env
        self.env, self._factory, self._worker = make() if callable(make) else make, None, None
        super().__post_init__(_init_setup_model)
        if callable(make):
            self._factory = make, Mirror(layers_of(self.env.unwrapped.envs[0]), is_env_state)

    def _default_learning_rate(self) -> Any:
        return FallingRate(1.5e-3, 1000)

    def _check_arguments(self) -> None:
        fill_in_ent_coef(self)
        super()._check_arguments()
        check_count("n_workers", self.n_workers)
        check_choice("start_method", self.start_method, th.multiprocessing.get_all_start_methods())
        check_choice("advantage", self.advantage, ["n_step"])
        check_number("rms_prop_eps", self.rms_prop_eps, 0, above=True)

    def _idle_arguments(self) -> dict[str, str]:
        return super()._idle_arguments() | ({} if rms_prop_kwargs(self) else {"rms_prop_eps": "without RMSprop"})

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if type(env) is SyncVectorEnv:
            env = DummyVecEnv([partial(Monitor, one) for one in env.envs])
        return PolicyGradientAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._factory = None

    # In a worker

    def _store_step(self, *step: Any) -> None:
        super()._store_step(*step)
        self._worker.note(*step)  # type: ignore[attr-defined]

    def _note_return(self, episode_return: float) -> None:
        self._worker.returns.append(episode_return)  # type: ignore[attr-defined]

    def _update(self, rollout: Rollout) -> None:
        n_step_update(self, rollout)

    # In the parent

    def _share(self) -> SharedState:
        """Optimizers make their state on their first step, so take one of length zero, and then undo it."""
        optimizer, vectors = self.policy.optimizer, [self._actor.parameters, self._critic.parameters]
        earlier = {parameter: deepcopy(state) for parameter, state in optimizer.state.items()}
        update_learning_rate(optimizer, 0.0)
        for vector in vectors:
            vector.gradient[:] = 0
        descend(optimizer, vectors, None)
        for parameter, state in optimizer.state.items():
            for key, value in earlier.get(parameter, {"step": th.zeros(())}).items():
                if isinstance(state.get(key), th.Tensor):
                    state[key].copy_(value)
        return SharedState.of(self.policy).shared_copy()

    def _read(self, shared: SharedState) -> None:
        """The parent keeps a copy, so that callbacks see one policy that holds still."""
        for own, latest in zip(SharedState.of(self.policy).tensors(), shared.tensors(), strict=True):
            own.copy_(latest)

    @contextmanager
    def _running(self, callback: BaseCallback) -> Iterator[None]:
        shared, self._step_pending = self._share(), True  # The envs come back in the midst of other episodes.
        with super()._running(callback), WorkerPool(self.start_method) as pool:
            team, self._waiting = Team(self, pool), True
            team.start(shared)
            # Short runs get short jobs, so that every worker has a share and schedules have steps to follow.
            job_steps = min(JOB_STEPS, (self._total_timesteps - self.num_timesteps) // (10 * self.n_workers))
            self._run = SimpleNamespace(pool=pool, team=team, shared=shared, job_steps=job_steps, assigned=None)
            try:
                with team.standing_in():
                    yield
                    callback.on_rollout_end()
            except KeyboardInterrupt:
                if not self._waiting:
                    team.bring_back()
                raise
            else:
                team.bring_back()
            finally:
                self._read(shared)
                del self._run

    def _assign(self, worker: int, callback: BaseCallback) -> None:
        run, rollout_steps = self._run, self.n_steps * len(self._run.team.shares[worker]) * self._run.team.width
        if (left := self._total_timesteps - run.assigned) > 0:
            n_steps = min(max(run.job_steps // rollout_steps, 1), math.ceil(left / rollout_steps)) * rollout_steps
            run.assigned += n_steps
            self._update_current_progress_remaining(run.assigned, self._total_timesteps)
            self._update_learning_rate(self.policy.optimizer)
            if self._watched:
                run.team.pass_on_assignments()
            rate = self.lr_schedule(self._current_progress_remaining)
            run.pool.send(worker, "run", n_steps, rate, watches_every_step(callback))

    def _advance(self, callback: BaseCallback) -> bool:
        run = self._run
        if run.assigned is None:
            callback.on_rollout_start()
            run.assigned = self.num_timesteps
            for worker in 2 * list(range(self.n_workers)):  # With a job in hand, a worker never waits for us.
                self._assign(worker, callback)
        self._waiting = True
        worker, report = run.pool.next_report()
        self._waiting = False
        self._assign(worker, callback)
        self._mask_memory = self._mask_memory or MaskMemory(self.observation_space)
        self._mask_memory.merge(report.masks)
        self._n_updates += report.n_updates
        self._count_updates(report.n_updates)
        for episode_return in report.returns:
            super()._note_return(episode_return)
        going = self._replay(worker, report, callback)
        for key, value in report.logs.items():
            self.logger.record(key, value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._log_if_due()
        # Steps that were given out beyond the budget are still counted.
        return going and (self.num_timesteps < self._total_timesteps or self._drain(callback))

    def _drain(self, callback: BaseCallback) -> bool:
        return self.num_timesteps < self._run.assigned and self._advance(callback)

    def _log_count(self) -> int:
        return self._n_updates

    def _replay(self, worker: int, report: Report, callback: BaseCallback) -> bool:
        """Go through a worker's steps as if they were taken here. Returns False if a callback asks to stop."""
        quiet = quiet_steps(callback, self.num_timesteps, 1) >= report.n_steps
        if quiet:
            self.num_timesteps += report.n_steps
            count_skipped(callback, report.n_steps, 1)
        else:
            self._read(self._run.shared)
        for number in report.steps if quiet else range(report.n_steps):
            place, step = report.steps.get(number) or (0, {"dones": np.zeros(1, bool), "infos": [{}]})
            self._update_info_buffer(step["infos"], step["dones"])
            self._run.team.record(worker, place, step["infos"][0])
            if not quiet:
                self.num_timesteps += 1
                if (chosen := step.pop("chosen", None)) is not None:
                    self._locals.recipes = self._step_locals(step.pop("observations"), step.get("action_masks"), chosen)
                    step |= {"actions": self._shown(chosen), "clipped_actions": self._actor.for_env(chosen)}
                callback.update_locals(step)
                if not callback.on_step():
                    return False
        return True
