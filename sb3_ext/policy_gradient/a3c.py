"""Asynchronous advantage actor-critic (Mnih et al. 2016)."""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import cloudpickle
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import LinearSchedule, update_learning_rate
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage

from sb3_ext.common.checks import check_choice, check_count
from sb3_ext.common.quiet_callbacks import count_skipped, quiet_steps, watches_every_step
from sb3_ext.networks.optimizer import descend
from sb3_ext.policy_gradient.a3c_pool import WorkerPool
from sb3_ext.policy_gradient.a3c_worker import Job, Report, SharedState
from sb3_ext.policy_gradient.actor_critic import ActorCritic

LEARNING_RATE = LinearSchedule(1.5e-3, 1.5e-5, 1.0)
#: About how many steps a worker takes between reports. The parent's callbacks lag by up to two such jobs a worker.
JOB_STEPS = 500
_WORKER_SETTINGS = "n_steps gamma gae_lambda ent_coef vf_coef max_grad_norm normalize_advantage policy_kwargs"


class A3C(ActorCritic):
    """Worker processes, each with its own env and seed, apply n-step gradients to shared weights and optimizer state.

    :param env: an id, an env to copy, a function that makes one, or a plain `DummyVecEnv` whose envs are copied.
    :param n_workers: how many processes.
    :param start_method: how `multiprocessing` starts them. A script needs no `__main__` guard.

    The other arguments are those of SB3's `A2C`. It runs on the CPU.
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | Callable[[], gym.Env] | None,
        learning_rate: float | Schedule = LEARNING_RATE,
        *args: Any,
        n_workers: int = 2,
        start_method: str = "spawn",
        use_rms_prop: bool = True,
        rms_prop_eps: float = 1e-5,
        policy_kwargs: dict[str, Any] | None = None,
        device: th.device | str = "cpu",
        **kwargs: Any,
    ) -> None:
        self.n_workers = n_workers
        self.start_method = start_method
        self._make_env = env if callable(env) else None
        if use_rms_prop and "optimizer_class" not in (policy_kwargs or {}):
            optimizer = {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.99, "eps": rms_prop_eps}}
            policy_kwargs = optimizer | (policy_kwargs or {})
        made = env() if callable(env) else env
        super().__init__(policy, made, learning_rate, *args, policy_kwargs=policy_kwargs, device="cpu", **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("n_workers", self.n_workers)
        check_choice("start_method", self.start_method, th.multiprocessing.get_all_start_methods())
        check_choice("advantage", self.advantage, ["n_step"])

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_make_env"]

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._make_env = None

    def _env_maker(self, worker: int) -> Callable[[], gym.Env]:
        if self._make_env is not None:
            return self._make_env
        envs = self.env.venv if type(self.env) is VecTransposeImage else self.env
        if not isinstance(envs, DummyVecEnv):
            raise ValueError(f"A3C gives each worker its own env, and cannot copy one out of a {type(envs).__name__}")
        env = envs.envs[worker % envs.num_envs]
        env = env.env if isinstance(env, Monitor) else env  # It may hold a file; the worker adds its own.
        return lambda: env

    def _recipe(self, worker: int) -> bytes:
        seed = (
            np.random.randint(2**31)
            if self.seed is None
            else (self.seed + worker + self._n_updates * self.n_workers) % 2**32
        )
        arguments = {name: getattr(self, name) for name in _WORKER_SETTINGS.split()}
        arguments |= {"policy": self.policy_class, "seed": seed, "device": "cpu"}
        frozen = [name for name, parameter in self.policy.named_parameters() if not parameter.requires_grad]
        make_env = self._env_maker(worker)
        try:
            return cloudpickle.dumps((make_env, frozen, arguments))
        except TypeError as error:
            raise ValueError(f"The env cannot be sent to a worker ({error}). Pass a function that makes it.") from error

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
        return SharedState.of(self).shared_copy()

    def _read(self, shared: SharedState) -> None:
        """The parent keeps a copy, so that callbacks see one policy that holds still."""
        for own, latest in zip(SharedState.of(self).tensors(), shared.tensors(), strict=True):
            own.copy_(latest)

    def _replay(self, report: Report, callback: BaseCallback, shared: SharedState) -> bool:
        """Go through a worker's steps as if they were taken here. Returns False if a callback asks to stop."""
        if quiet_steps(callback, self.num_timesteps, 1) >= report.n_steps:
            self.num_timesteps += report.n_steps
            count_skipped(callback, report.n_steps, 1)
            for step in report.steps.values():
                self._update_info_buffer(step["infos"], step["dones"])
            return True
        self._read(shared)
        for number in range(report.n_steps):
            self.num_timesteps += 1
            step = report.steps.get(number) or {"dones": np.zeros(1, bool), "infos": [{}]}
            self._update_info_buffer(step["infos"], step["dones"])
            callback.update_locals(step)
            if not callback.on_step():
                return False
        return True

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """`total_timesteps` counts the steps of all workers together. Callbacks see them as the steps of one env."""
        name = tb_log_name or type(self).__name__
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, name, progress_bar
        )
        recipes, shared = list(map(self._recipe, range(self.n_workers))), self._share()
        callback.on_training_start(locals(), globals())
        callback.on_rollout_start()
        assigned, going, detailed = self.num_timesteps, True, watches_every_step(callback)
        # Short runs get short jobs, so that every worker has a share and schedules have steps to follow.
        updates_a_job = max(min(JOB_STEPS, (total_timesteps - assigned) // (10 * self.n_workers)) // self.n_steps, 1)

        def assign(worker: int) -> None:
            nonlocal assigned
            if assigned < total_timesteps:
                n_steps = min(updates_a_job, math.ceil((total_timesteps - assigned) / self.n_steps)) * self.n_steps
                assigned += n_steps
                self._update_current_progress_remaining(assigned, total_timesteps)
                self._update_learning_rate(self.policy.optimizer)
                pool.send(worker, Job(n_steps, self.lr_schedule(self._current_progress_remaining), detailed))

        try:
            with WorkerPool(self.start_method) as pool:
                for recipe in recipes:
                    pool.start(recipe, shared)
                for worker in 2 * list(range(self.n_workers)):  # With a job in hand, a worker never waits for us.
                    assign(worker)
                while going and self.num_timesteps < assigned:
                    for worker, report in pool.receive():
                        assign(worker)
                        if going := going and self._replay(report, callback, shared):
                            self._log(report, log_interval)
        finally:
            self._read(shared)
        callback.on_rollout_end()
        callback.on_training_end()
        return self

    def _log(self, report: Report, log_interval: int | None) -> None:
        earlier, self._n_updates = self._n_updates, self._n_updates + report.n_steps // self.n_steps
        for key, value in report.logs.items():
            self.logger.record(key, value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if log_interval and self._n_updates // log_interval > earlier // log_interval:
            self.dump_logs(self._n_updates)
