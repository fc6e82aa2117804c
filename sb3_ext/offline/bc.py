"""Behaviour cloning."""

from copy import deepcopy
from dataclasses import KW_ONLY
from typing import Any, TypeVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.common.agent import Agent
from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_count, check_number, check_schedule
from sb3_ext.common.extra_loss import NO_EXTRA_LOSS, actor_extra_loss
from sb3_ext.common.observations import select
from sb3_ext.common.schedules import FallingRate
from sb3_ext.data import feeding
from sb3_ext.data.demonstrations import as_demonstrations
from sb3_ext.data.transitions import Transitions
from sb3_ext.networks.actor_critic import Actor
from sb3_ext.networks.network import Observations
from sb3_ext.networks.units import units_of
from sb3_ext.offline.distillation import distil
from sb3_ext.offline.handover import check_spaces, copy_actor, fit_critic

Model = TypeVar("Model", bound=BaseAlgorithm)
_CHUNK = 1024
#: At a steady rate a network soon learns a demonstrator's slips by heart. So the default rate's half-life is this many
#: passes over the steps, of at least that many samples.
HALF_LIFE, SHORTEST_PASS = 10, 3000


@with_arguments
class BC(Agent):
    """Maximises the likelihood of the demonstrated actions. A timestep is one sample; no env is needed or used.

    Callbacks count a step for every `n_envs` samples, and `log_interval` counts updates.

    :param learning_rate: a number or a schedule. None is 3e-3, which with `auto_scale` falls with each pass.
    :param batch_size: samples in an update.
    :param demonstrations: a `Demonstrations`, or what `Demonstrations.load` takes. They are saved with the model.
    :param held_out: the share of the steps, from the end, that is kept for `held_out_loss`.
    :param ent_coef: weight of an entropy bonus, which keeps the policy open to later learning.
    :param observation_space: with `env=None`, in place of what the demonstrations imply.
    :param action_space: likewise.
    """

    __slots__ = "_order", "_split"

    policy: Given[str | type[ActorCriticPolicy], ActorCriticPolicy]
    learning_rate: Given[float | Schedule | None, Any] = None  # type: ignore[assignment]
    batch_size: int = 64
    _: KW_ONLY
    demonstrations: Any = None
    held_out: float = 0.1
    ent_coef: float = 0.0
    auto_scale: bool = True
    observation_space: Given[spaces.Space | None, spaces.Space] = None  # type: ignore[assignment]
    action_space: Given[spaces.Space | None, spaces.Space] = None  # type: ignore[assignment]

    LOG_INTERVAL = 500
    has_critic = _steps_env = False
    set_env = feeding.set_env

    def __post_init__(self, _init_setup_model: bool) -> None:
        feeding.construct(self, super().__post_init__, _init_setup_model)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.learning_rate is not None:
            check_schedule("learning_rate", self.learning_rate)
        check_count("batch_size", self.batch_size)
        check_number("held_out", self.held_out, 0, 0.5)
        check_number("ent_coef", self.ent_coef, 0)

    def _check_overrides(self) -> None:
        super()._check_overrides()
        self._actor.check_nothing_is_bypassed()
        self._split = self._data()

    def _default_learning_rate(self) -> Any:
        return FallingRate(3e-3, HALF_LIFE) if self.auto_scale else 3e-3

    def _setup_model(self) -> None:
        super()._setup_model()
        self.policy = self._make_policy()

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def _data(self) -> tuple[Transitions, int]:
        """All the steps, and how many of them, from the first, are for training."""
        self.demonstrations = as_demonstrations(self.demonstrations)
        data = Transitions.of(self.demonstrations, self.observation_space, self.action_space, use_masks=self.use_masks)
        size, bounds = len(data.actions), data.ends + 1
        wanted = size - int(size * self.held_out)
        # Neighbouring steps are alike, so a split inside an episode would flatter the held-out loss.
        nearest = int(bounds[np.abs(bounds - wanted).argmin()])
        return data, nearest if abs(nearest - wanted) <= (size - wanted) / 2 else wanted

    def _samples(self, data: Transitions, rows: Any) -> tuple[Observations, np.ndarray, np.ndarray | None]:
        """Observations, actions in scaled units, and masks."""
        observations, normalizer = select(data.observations, rows), self._vec_normalize_env
        observations = observations if normalizer is None else normalizer.normalize_obs(observations)
        actions = (
            self._actor.scaled(data.actions[rows]) if isinstance(self.action_space, spaces.Box) else data.actions[rows]
        )
        return observations, actions, None if data.masks is None else data.masks[rows, 0]

    def _scores_from(self, data: Transitions, first: int) -> tuple[float, float]:
        """The mean negative log-likelihood from step `first` on, and how often the action is the mode."""
        totals, actor = np.zeros(2), self._actor
        for start in range(first, len(data.actions), _CHUNK):
            observations, actions, masks = self._samples(data, slice(start, start + _CHUNK))
            outputs = actor(observations, masks)
            same = (actor.distribution.mode(outputs) == actions).reshape(len(actions), -1).all(1)
            totals += -actor.distribution.log_prob(outputs, actions).sum(), same.sum()
        loss, agreement = (totals / (len(data.actions) - first or np.nan)).tolist()
        return loss + actor.log_volume, agreement

    def held_out_loss(self) -> float:
        """The mean negative log-likelihood of the held-out steps; NaN if there are none."""
        return self._scores_from(*self._data())[0]

    def _update(self, observations: Observations, actions: np.ndarray, masks: np.ndarray | None) -> None:
        """One step on the mean of −log π(a|s) − ent_coef·entropy."""
        actor, extra = self._actor, NO_EXTRA_LOSS
        tape = actor.record(observations, masks)
        ascent = actor.distribution.score(tape.outputs, actions)
        if self.ent_coef:
            ascent += self.ent_coef * actor.distribution.entropy_gradient(tape.outputs)
        if self._has_extra_loss:
            offered = actor_extra_loss(self, tape.outputs, observations, actions, action_masks=masks)
            extra = offered.run([actor.parameters], self.policy.optimizer)
        tape.backward(extra.joined("distribution", ascent / -len(actions)))
        extra.descend(self.policy.optimizer, [actor.parameters], None)
        actor.refresh_statistics(observations, len(actions))
        self._n_updates += 1
        log_likelihood = float(actor.distribution.log_prob(tape.outputs, actions).sum()) / len(actions)
        self.logger.record_mean("train/loss", actor.log_volume - log_likelihood)

    def _log_count(self) -> int:
        return self._n_updates

    def dump_logs(self, iteration: int = 0) -> None:
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        loss, agreement = self._scores_from(*self._split)
        self.logger.record("eval/held_out_loss", loss)
        if not isinstance(self.action_space, spaces.Box):
            self.logger.record("eval/held_out_agreement", agreement)
        super().dump_logs()

    def _setup_learn(self, *arguments: Any) -> tuple[int, BaseCallback]:
        """The demonstrations stand in for the envs, as the source of scales and masks too."""
        result = super()._setup_learn(*arguments)
        (data, n_training), units = self._split, units_of(self.policy)
        self._order = np.zeros(0, np.int64)
        if self._vec_normalize_env is not None and not self._n_updates:
            data.prime(self._vec_normalize_env)
        if units is not None and units.keys and units.is_blank:
            for rows in np.array_split(np.arange(n_training), -(-n_training // (64 * _CHUNK))):
                units.observe(self._samples(data, rows)[0], clips=False)
        data.teach_masks(self)
        return result

    def _advance(self, callback: BaseCallback) -> bool:
        data, n_training = self._split
        while len(self._order) < self.batch_size:
            self._order = np.r_[self._order, np.random.permutation(n_training)]
        size = min(self.batch_size, self._total_timesteps - self.num_timesteps)
        rows, self._order = self._order[:size], self._order[size:]
        self._update_current_progress_remaining(self.num_timesteps + size, self._total_timesteps)
        self._update_learning_rate(self.policy.optimizer)
        self._update(*self._samples(data, rows))
        self._count_updates(size / max(n_training, SHORTEST_PASS))
        return feeding.count_samples(self, size, callback)

    def warm_start(
        self, model: Model, critic_steps: int = 20_000, min_std: float = 0.15, guarded_updates: int = 20_000
    ) -> Model:
        """Give the cloned actor to a model, ours or SB3's, and return that model.

        An on-policy model must have the same layers, and gets the weights. SAC, TD3, DDPG and the DQN family may have
        any, and are trained to act like the clone.

        :param critic_steps: steps of the cloned policy in the model's env, on which its critic is fitted. An untrained
            critic's advantages would undo the cloning. They do not count toward `num_timesteps`.
        :param min_std: a floor for a Gaussian policy's deviation, as a share of half the action range. Scripted
            demonstrations drive it toward 0, where any gradient step is a huge change of policy.
        :param guarded_updates: for this many updates, SAC and TD3 also imitate the clone, less and less. `save` does
            not keep that.
        """
        check_count("critic_steps", critic_steps, 0)
        check_count("guarded_updates", guarded_updates, 0)
        check_number("min_std", min_std, 0)
        check_spaces(self, model)
        critic_steps *= getattr(model, "has_critic", True)
        if critic_steps and model.env is None:
            raise ValueError(
                "warm_start fits the critic in the model's env, and it has none. Set one, or pass critic_steps=0."
            )
        space = model.action_space
        radius = (space.high - space.low).ravel() / 2 if isinstance(space, spaces.Box) else None
        if isinstance(model, SAC | TD3 | DQN):
            self.demonstrations, std = as_demonstrations(self.demonstrations), None
            if radius is not None:
                own = self.policy.log_std.detach().exp().cpu().numpy() * self._actor.action_scale
                std = np.maximum(own / radius, min_std).reshape(space.shape or ())
            distil(self, model, critic_steps, std, guarded_updates)
            return model
        copy_actor(self, model)
        if radius is not None and min_std:
            policy: Any = model.policy
            floor = np.where(np.isfinite(radius), min_std * radius / Actor(policy).action_scale, 0)
            policy.log_std.data.copy_(policy.log_std.data.maximum(th.as_tensor(floor, device=model.device).log()))
        ours, theirs = self.get_vec_normalize_env(), model.get_vec_normalize_env()
        if ours is not None and theirs is not None and ours.norm_obs:
            theirs.obs_rms = deepcopy(ours.obs_rms)
        if critic_steps:
            fit_critic(model, critic_steps)
        return model
