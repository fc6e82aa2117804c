"""Behaviour cloning."""

from copy import deepcopy
from typing import Any, Self, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_ext.common.checks import check_count, check_number, check_schedule, check_zero_based
from sb3_ext.common.observations import select
from sb3_ext.common.quiet_callbacks import count_skipped, quiet_steps
from sb3_ext.data.demonstrations import Demonstrations, as_demonstrations
from sb3_ext.data.transitions import Transitions
from sb3_ext.networks.network import Observations
from sb3_ext.networks.optimizer import descend
from sb3_ext.offline.handover import copy_actor, fit_critic
from sb3_ext.policy_gradient.acting import ActorAgent
from sb3_ext.policy_gradient.networks import action_distribution

Model = TypeVar("Model", bound=OnPolicyAlgorithm)
_CHUNK = 1024


class BC(ActorAgent):
    """Maximises the likelihood of the demonstrated actions. A timestep is one sample; the env is never stepped.

    :param demonstrations: a `Demonstrations`, or what `Demonstrations.load` takes. They are saved with the model.
    :param held_out: the share of the steps, from the end, that is kept for `held_out_loss`.
    :param ent_coef: weight of an entropy bonus, which keeps the policy open to later learning.

    The other arguments are SB3's.
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 3e-3,
        batch_size: int = 64,
        *,
        demonstrations: Any = None,
        held_out: float = 0.1,
        ent_coef: float = 0.0,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        actions = spaces.Discrete, spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary
        super().__init__(policy, env, learning_rate, support_multi_env=True, supported_action_spaces=actions, **kwargs)
        self.demonstrations: Demonstrations | None = demonstrations
        self.batch_size = batch_size
        self.held_out = held_out
        self.ent_coef = ent_coef
        if _init_setup_model:
            self._setup_model()
            self._data()

    def _check_arguments(self) -> None:
        check_schedule("learning_rate", self.learning_rate)
        check_count("batch_size", self.batch_size)
        check_number("held_out", self.held_out, 0, 0.5)
        check_number("ent_coef", self.ent_coef, 0)
        check_zero_based("The action space", self.action_space)
        check_zero_based("The observation space", self.observation_space)

    def _setup_model(self) -> None:
        self._prepare_setup()
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        policy: Any = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs
        )
        self.policy, self._distribution = policy.to(self.device), action_distribution(policy)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _data(self) -> tuple[Transitions, int]:
        """All the steps, and how many of them, from the first, are for training."""
        self.demonstrations = as_demonstrations(self.demonstrations)
        data = Transitions.of(self.demonstrations, self.observation_space, self.action_space)
        size, bounds = len(data.actions), data.ends + 1
        wanted = size - int(size * self.held_out)
        # Neighbouring steps are alike, so a split inside an episode would flatter the held-out loss.
        nearest = int(bounds[np.abs(bounds - wanted).argmin()])
        return data, nearest if abs(nearest - wanted) <= (size - wanted) / 2 else wanted

    def _samples(self, data: Transitions, rows: Any) -> tuple[Observations, np.ndarray]:
        observations, actions, normalizer = select(data.observations, rows), data.actions[rows], self._vec_normalize_env
        actions = actions.reshape(len(actions), -1) if isinstance(self.action_space, spaces.Box) else actions
        return observations if normalizer is None else normalizer.normalize_obs(observations), actions

    def _loss_from(self, data: Transitions, first: int) -> float:
        total = 0.0
        for start in range(first, len(data.actions), _CHUNK):
            observations, actions = self._samples(data, slice(start, start + _CHUNK))
            total -= float(self._distribution.log_prob(self._actor(observations), actions).sum())
        return total / (len(data.actions) - first) if first < len(data.actions) else np.nan

    def held_out_loss(self) -> float:
        """The mean negative log-likelihood of the held-out steps; NaN if there are none."""
        return self._loss_from(*self._data())

    def _update(self, observations: Observations, actions: np.ndarray) -> None:
        actor = self._actor
        tape = actor.record(observations)
        ascent = self._distribution.score(tape.outputs, actions)
        if self.ent_coef:
            ascent += self.ent_coef * self._distribution.entropy_gradient(tape.outputs)
        tape.backward(ascent / -len(actions))
        descend(self.policy.optimizer, [actor.parameters], None)
        self._refresh_batch_norm(actor, observations, len(actions))
        self._n_updates += 1
        self.logger.record_mean(
            "train/loss", -float(self._distribution.log_prob(tape.outputs, actions).sum()) / len(actions)
        )

    def dump_logs(self) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self._dump_progress()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 500,
        tb_log_name: str = "BC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Consume `total_timesteps` samples. Callbacks count a step for every `n_envs` of them.

        :param log_interval: updates between logs.
        """
        total_timesteps, callback = self._setup_learn(
            int(total_timesteps), callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        data, n_training = self._data()
        if self._vec_normalize_env is not None and not self._n_updates:
            data.prime(self._vec_normalize_env)
        dones, infos = np.zeros(self.n_envs, bool), [{} for _ in range(self.n_envs)]  # type: ignore[var-annotated]
        callback.on_training_start(locals(), globals())
        order, going = np.zeros(0, np.int64), True
        while going and self.num_timesteps < total_timesteps:
            while len(order) < self.batch_size:
                order = np.r_[order, np.random.permutation(n_training)]
            size = min(self.batch_size, total_timesteps - self.num_timesteps)
            rows, order = order[:size], order[size:]
            self._update_current_progress_remaining(self.num_timesteps + size, total_timesteps)
            self._update_learning_rate(self.policy.optimizer)
            self._update(*self._samples(data, rows))
            going = self._count_samples(size, callback)
            if log_interval and (self._n_updates % log_interval == 0 or self.num_timesteps == total_timesteps):
                self.logger.record("eval/held_out_loss", self._loss_from(data, n_training))
                self.dump_logs()
        callback.on_training_end()
        return self

    def _count_samples(self, size: int, callback: Any) -> bool:
        """Returns False if a callback asks to stop."""
        end = self.num_timesteps + size
        while (due := end // self.n_envs - self.num_timesteps // self.n_envs) > 0:
            quiet = int(max(min(quiet_steps(callback, self.num_timesteps, self.n_envs), due), 0))
            self.num_timesteps = (self.num_timesteps // self.n_envs + (quiet or 1)) * self.n_envs
            if quiet:
                count_skipped(callback, quiet, self.n_envs)
            elif not callback.on_step():
                return False
        self.num_timesteps = end
        return True

    def warm_start(self, model: Model, critic_steps: int = 20_000, min_std: float = 0.15) -> Model:
        """Give the cloned actor to an on-policy model, ours or SB3's, of the same architecture, and return that model.

        :param critic_steps: steps of the cloned policy in the model's env, on which its critic is fitted. An untrained
            critic's advantages would undo the cloning. They do not count toward `num_timesteps`.
        :param min_std: a floor for a Gaussian policy's deviation, as a share of half the action range. Scripted
            demonstrations drive it toward 0, where any gradient step is a huge change of policy.
        """
        check_count("critic_steps", critic_steps, 0)
        check_number("min_std", min_std, 0)
        copy_actor(self, model)
        if isinstance(space := self.action_space, spaces.Box) and min_std:
            floor = th.as_tensor(min_std * (space.high - space.low).ravel() / 2, device=model.device).log()
            model.policy.log_std.data.copy_(model.policy.log_std.data.maximum(floor))
        ours, theirs = self.get_vec_normalize_env(), model.get_vec_normalize_env()
        if ours is not None and theirs is not None and ours.norm_obs:
            theirs.obs_rms = deepcopy(ours.obs_rms)
        if critic_steps and getattr(model, "has_critic", True):
            fit_critic(model, critic_steps)
        return model
