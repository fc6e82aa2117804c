"""What the on-policy agents share: collecting a rollout, advantages, and the critic."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_ext.common.agent import Agent
from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import (
    check_clipping,
    check_count,
    check_memory,
    check_number,
    check_schedule,
    observation_bytes,
)
from sb3_ext.common.extra_loss import NO_EXTRA_LOSS, NoExtraLoss, actor_extra_loss
from sb3_ext.common.lazy import Recipes
from sb3_ext.common.observations import select
from sb3_ext.networks.actor_critic import (
    MlpPolicy,
    MultiInputPolicy,
    critic_network,
    has_own_distribution,
    unmasked_class,
)
from sb3_ext.networks.initial_weights import keep_noise_alive
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network
from sb3_ext.networks.stock import is_stock
from sb3_ext.networks.torch_network import as_tensors
from sb3_ext.ops.returns import explained_variance, generalized_advantages
from sb3_ext.ops.surrogate import standardized
from sb3_ext.policy_gradient import gsde, sb3_loop
from sb3_ext.policy_gradient.episodic import EpisodeQuota
from sb3_ext.policy_gradient.rollout import Rollout, Step, StepBuffer


@with_arguments
class PolicyGradientAlgorithm(Agent, OnPolicyAlgorithm):
    """Collects `n_steps` steps from each env, or whole episodes, then hands them to `_update`.

    :param n_steps: steps from each env for an update.
    :param gae_lambda: λ of the generalized advantages; 1 gives the n-step return.
    :param normalize_advantage: give the advantages of a rollout mean 0 and deviation 1.
    :param vf_coef: weight of the critic's loss.
    :param rollout_buffer_class: a subclass of `StepBuffer`; for `PPO`, `A2C` and `TRPO`, of SB3's `RolloutBuffer`.
    :param rollout_buffer_kwargs: for that class.
    :param use_sde: explore Box actions with state-dependent noise (gSDE), which is smooth from step to step.
    :param sde_sample_freq: steps between draws of that noise; −1 draws it once a rollout.
    """

    __slots__ = "_iteration", "_quota", "_uses_sb3s_loop"

    policy: Given[str | type[ActorCriticPolicy], ActorCriticPolicy]
    learning_rate: Given[float | Schedule | None, Any] = None  # type: ignore[assignment]
    _: KW_ONLY
    auto_scale: bool = True
    normalize_advantage: bool = True
    max_grad_norm: float | None = None  # type: ignore[assignment]
    rollout_buffer_class: type[RolloutBuffer] | None = None
    rollout_buffer_kwargs: Given[dict[str, Any] | None, Any] = None  # type: ignore[assignment]
    use_sde: bool = False
    sde_sample_freq: int = -1

    SB3_BASE = OnPolicyAlgorithm
    BUILT_IN: ClassVar[tuple[str, ...]] = "auto_scale", "use_sde"
    UNUSED_HOOKS: ClassVar = {"_fill_buffer": "collect_rollouts"}
    #: The buffer's estimates that `_update` reads, so that a user's code may change them.
    EDITABLE: ClassVar[tuple[str, ...]] = "advantages", "returns"
    #: What changes the initial weights of one of SB3's tanh policies.
    INITIALIZERS: ClassVar[tuple[Callable[[Any], None], ...]] = ()
    #: Such an agent does not learn from the rollout that first sets the scales, and plays another in its place.
    IS_UNBIASED: ClassVar[bool] = False

    def _sb3_arguments(self) -> dict[str, Any]:
        return {"n_steps": 1, "gamma": 0.99, "gae_lambda": 1.0, "ent_coef": 0.0, "vf_coef": 0.5}

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.learning_rate is not None:
            check_schedule("learning_rate", self.learning_rate)
        check_count("n_steps", self.n_steps)
        n_bytes = int(self.n_steps) * self.n_envs * (3 * observation_bytes(self.observation_space) + 32)
        check_memory("A rollout", n_bytes, "Lower n_steps.")
        check_number("gamma", self.gamma, 0, 1)
        check_number("gae_lambda", self.gae_lambda, 0, 1)
        check_number("ent_coef", self.ent_coef, 0)
        check_number("vf_coef", self.vf_coef, 0)
        check_clipping(self.max_grad_norm)
        gsde.check_arguments(self)
        if not issubclass(self.rollout_buffer_class or StepBuffer, base := RolloutBuffer if self.TWIN else StepBuffer):
            raise ValueError(f"rollout_buffer_class must subclass {base}, and {self.rollout_buffer_class} does not")
        if self.rollout_buffer_kwargs and self.rollout_buffer_class is None:
            raise ValueError("rollout_buffer_kwargs has no effect without a rollout_buffer_class")

    def _idle_arguments(self) -> dict[str, str]:
        return {} if self.use_sde or "use_sde" in self._passed else {"sde_sample_freq": "without use_sde"}

    def _check_overrides(self) -> None:
        super()._check_overrides()
        self._uses_sb3s_loop = sb3_loop.reason(self) is not None
        if not self._uses_sb3s_loop and (is_stock(self, "train") or not is_stock(self.policy, "forward")):
            self._actor.check_nothing_is_bypassed()

    def _setup_model(self) -> None:
        super()._setup_model()
        kind: Any = self.rollout_buffer_class or StepBuffer
        discounts = {"gamma": self.gamma, "gae_lambda": self.gae_lambda}
        shapes = self.n_steps, self.observation_space, self.action_space, self.device
        options: Any = {} if issubclass(kind, StepBuffer) else discounts
        self.rollout_buffer: Any = kind(*shapes, n_envs=self.n_envs, **options, **self.rollout_buffer_kwargs or {})
        vars(self.rollout_buffer).update(discounts)
        self.policy_class = unmasked_class(self.policy_class)
        self.policy = self._make_policy(**gsde.policy_options(self))
        is_flat = self.policy_class in (ActorCriticPolicy, MultiInputActorCriticPolicy, MlpPolicy, MultiInputPolicy)
        if is_flat and not self.policy_kwargs.keys() & {"ortho_init", "features_extractor_class"}:
            for initialize in self.INITIALIZERS if self.policy.activation_fn is nn.Tanh else ():
                initialize(self.policy)
        if self.use_sde:
            keep_noise_alive(self.policy)
        gsde.draw_noise(self)
        self._uses_sb3s_loop = False
        self._quota: EpisodeQuota | None = None
        self._maybe_recommend_cpu("MlpPolicy")

    @property
    def has_critic(self) -> bool:
        """Whether the policy's values are trained to be V."""
        return True

    @live
    def _critic(self) -> tuple[Network, list[nn.Module]]:
        return critic_network(self.policy)

    def _value_layers(self) -> list[nn.Module]:
        return [self.policy.value_net]

    # Collecting

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        self._iteration = 0
        self.rollout_buffer.reset()
        return super()._setup_learn(*args, **kwargs)

    def _on_env_reset(self) -> None:
        if isinstance(self.rollout_buffer, StepBuffer):
            self.rollout_buffer.cut(range(self.n_envs))

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        if self.use_sde:
            gsde.draw_noise(self, self.rollout_buffer.pos)
        actor = self._actor
        actions = actor.sample(self._last_obs, self._last_masks)
        return actions, actor.for_env(actions)

    def _decide(self, batch: Any, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        if masks is None and "_actor" not in self._derived and has_own_distribution(self.policy):
            return self.policy.predict(batch, deterministic=deterministic)[0]
        return super()._decide(batch, masks, deterministic)

    def _shown(self, actions: np.ndarray) -> np.ndarray:
        return self._actor.unscaled(actions) if isinstance(self.action_space, spaces.Box) else actions

    def _step_locals(self, observations: Any, masks: np.ndarray | None, actions: np.ndarray) -> Recipes:
        def log_probs() -> np.ndarray:
            return self._actor.distribution.log_prob(self._actor(observations, masks), actions) - self._actor.log_volume

        n_steps = self.rollout_buffer.pos
        return {
            "obs_tensor": lambda: as_tensors(observations, self.device),
            "values": lambda: as_tensors(self._critic(observations) * self.value_scale, self.device),
            "log_probs": lambda: as_tensors(log_probs(), self.device),
            "n_steps": lambda: n_steps,
        }

    def extra_columns(self, step: Step) -> dict[str, Any]:
        """Override this to keep more of each step, such as a cost: by name, one value for each env."""
        return {}

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        buffer = self.rollout_buffer
        step = {"observations": self._last_obs, "actions": actions, "rewards": rewards}
        step["episode_starts"] = self._last_episode_starts
        if self._last_masks is not None:
            step["action_masks"] = self._last_masks
        if type(self).extra_columns is not _NO_COLUMNS or "extra_columns" in vars(self):
            for name, column in self.extra_columns(
                Step(self._last_obs, self._shown(actions), rewards, dones, infos)
            ).items():
                if np.shape(column)[:1] != dones.shape or name in step or name in StepBuffer.TAKEN:
                    raise ValueError(f"extra_columns must give {name!r} a name of its own, and one value for each env")
                step[name] = np.array(column)
        buffer.append(step, new_obs)
        for index in () if (fillers := self._stepper.fillers) is None else fillers.nonzero()[0].tolist():
            buffer.drop(index, buffer.pos - 1)
        for index in dones.nonzero()[0].tolist():
            timed_out = infos[index].get("TimeLimit.truncated", False)
            buffer.end_stretch(index, infos[index].get("terminal_observation") if timed_out else None)
        if self._quota is not None:
            self._quota.count(dones)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        # Only an idle env's short episodes would finish, and they would skew the logged means.
        if self._quota is not None and self._quota.idling:
            infos = [{} if index in self._quota.idling else info for index, info in enumerate(infos)]
        super()._update_info_buffer(infos, dones)

    def _episode_quota(self) -> EpisodeQuota | None:
        """For an agent whose next rollout is of whole episodes."""
        return None

    def _collect_episodes(self, quota: EpisodeQuota, callback: BaseCallback) -> bool:
        while quota.n_to_start:  # Goes round again only if every env's episode was cut.
            if not np.all(self._last_episode_starts):
                self._last_obs = None
                self._begin(resets=True)
            quota.start()
            while quota.playing:
                if not self._collect_step(callback):
                    return False
        return True

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        if self._uses_sb3s_loop or not isinstance(rollout_buffer, StepBuffer):
            return sb3_loop.collect_rollouts(self, env, callback, rollout_buffer, n_rollout_steps)
        rollout_buffer.reset()
        self._locals.update(env=env, rollout_buffer=rollout_buffer, n_rollout_steps=n_rollout_steps)
        callback.on_rollout_start()
        self._quota = self._episode_quota()
        if self._quota is not None and not self._collect_episodes(self._quota, callback):
            return False
        while self._quota is None and rollout_buffer.pos < n_rollout_steps:
            if not self._collect_step(callback):
                return False
        rollout_buffer.cut(range(self.n_envs) if self._quota is None else ())
        rollout_buffer.finish(self)
        if self._scaler is not None and self._scaler.has_first_reward:
            self._scaler.renew_returns(self.gamma, self._value_layers())
        if self._watched:
            last_values = lambda: as_tensors(self._critic(self._last_obs) * self.value_scale, self.device)  # noqa: E731
            self._locals.recipes |= {"values": last_values, "n_steps": lambda: rollout_buffer.pos}
        callback.on_rollout_end()
        return True

    def _advance(self, callback: BaseCallback) -> bool:
        """The scales stay fixed while a rollout is collected and learned from, except that the first one sets them."""
        assert self.env is not None
        scaler, self._locals["iteration"] = self._scaler, self._iteration
        only_sets_scales = scaler is not None and scaler.is_blank
        if not self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps):
            return False
        buffer = self.rollout_buffer
        is_sb3s = getattr(buffer, "is_sb3s", True)
        if is_sb3s and scaler is not None:
            sb3_loop.feed_scales(self)
        self._locals["iteration"] = self._iteration = self._iteration + 1
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        if self._log_interval and self._iteration % self._log_interval == 0:
            self.dump_logs(self._iteration)
        if only_sets_scales and not self.IS_UNBIASED:
            # A new policy hardly heeds its inputs, so it is nearly the one that acted.
            scaler.renew(self.gamma, self._value_layers())  # type: ignore[union-attr]
            only_sets_scales = False
        own_train = type(self).train is _OWN_TRAIN and "train" not in vars(self)
        if not is_sb3s and buffer.n_kept and (self.num_timesteps >= self._total_timesteps or not own_train):
            buffer.estimate()  # It may be read after the weights have changed.
        if not only_sets_scales and (is_sb3s or buffer.n_kept):
            with nullcontext() if own_train or not is_stock(self, "train") else sb3_loop.in_scaled_units(self):
                self.train()
            self._count_updates(1)
        if scaler is not None and (scaler.is_due or only_sets_scales):
            scaler.renew(self.gamma, self._value_layers())
        return self._advance(callback) if only_sets_scales and self.num_timesteps >= self._total_timesteps else True

    # Updating

    def _update(self, rollout: Rollout) -> None:
        raise NotImplementedError

    def train(self) -> None:
        if getattr(self.rollout_buffer, "is_sb3s", True):
            return sb3_loop.train(self)
        self._update_learning_rate(self.policy.optimizer)
        rollout, actor = self.rollout_buffer.rollout(), self._actor
        rollout.edits = self.rollout_buffer.edits(as_stored=self.TWIN is not None)
        actor.check_nothing_is_bypassed(rollout.observations)
        for name in rollout.edits.keys() - self.EDITABLE:
            others = ", ".join(["rewards", *self.EDITABLE])
            raise ValueError(
                f"A change to rollout_buffer.{name} has no effect on {type(self).__name__}. Change {others}."
            )
        self._update(rollout)
        actor.refresh_statistics(rollout.observations, len(rollout))
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if isinstance(self.action_space, spaces.Box) and hasattr(self.policy, "log_std"):
            deviations = np.exp(self.policy.log_std.detach().cpu().numpy()) * actor.action_scale
            self.logger.record("train/std", float(deviations.mean()))
        return None

    def _entropy_loss(self, outputs: np.ndarray) -> float:
        actor = self._actor
        return -float(actor.distribution.entropy(outputs).sum()) / len(outputs) - actor.log_volume

    def _log_entropy(self, outputs: np.ndarray) -> None:
        self.logger.record("train/entropy_loss", self._entropy_loss(outputs))

    def _old_values(self, rollout: Rollout) -> np.ndarray:
        return rollout.edits["values"] if "values" in rollout.edits else self._critic(rollout.observations)[:, 0]

    def _old_log_probs(self, rollout: Rollout) -> np.ndarray:
        if "log_probs" in rollout.edits:
            return rollout.edits["log_probs"]
        return self._actor.distribution.log_prob(self._actor(rollout.observations, rollout.masks()), rollout.actions)

    def _estimates(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """In the env's units: the values of the states, and of those where a stretch was cut; the log-probabilities."""
        scale, log_probs = self.value_scale * self.has_critic, self._old_log_probs(rollout) - self._actor.log_volume
        return self._old_values(rollout) * scale, self._final_values(rollout) * scale, log_probs

    def _final_values(self, rollout: Rollout) -> np.ndarray:
        """`[N]`: V of the state reached where a stretch was cut, and 0 elsewhere."""
        values = np.zeros(len(rollout))
        if rollout.cut_observations is not None:
            values[rollout.cuts] = self._critic(rollout.cut_observations)[:, 0]
        return values

    def _raw_advantages(
        self, rollout: Rollout, gae_lambda: float, values: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The generalized advantage of each step, and the critic's target there."""
        values = (self._old_values(rollout) if values is None else values).astype(np.float64)
        final_values = self._final_values(rollout)
        advantages = generalized_advantages(rollout.rewards, values, final_values, rollout.ends, self.gamma, gae_lambda)
        targets = rollout.edits.get("returns", values + advantages)
        self.logger.record("train/explained_variance", explained_variance(values, targets))
        return rollout.edits.get("advantages", advantages), targets

    def _advantages(
        self, rollout: Rollout, gae_lambda: float, values: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        advantages, targets = self._raw_advantages(rollout, gae_lambda, values)
        return self._normalized(advantages), targets

    def _normalized(self, advantages: np.ndarray) -> np.ndarray:
        """If that was asked for. SB3 divides by the sample deviation."""
        return standardized(advantages, int(self.TWIN is not None)) if self.normalize_advantage else advantages

    @staticmethod
    def _minibatches(size: int, n_epochs: int, batch_size: int) -> Iterator[np.ndarray]:
        for _ in range(n_epochs):
            order = np.random.permutation(size)
            yield from (order[start : start + batch_size] for start in range(0, size, batch_size))

    def _extra(self, rollout: Rollout, rows: Any = slice(None), outputs: Any = None, values: Any = None) -> NoExtraLoss:
        """The user's term on these rows, with the outputs of the actor or the critic if they are at hand."""
        if not self._has_extra_loss:
            return NO_EXTRA_LOSS
        observations, masks, trained = select(rollout.observations, rows), rollout.masks(rows), [self._actor.parameters]
        outputs = (lambda: self._actor(observations, masks)) if outputs is None else outputs
        columns = {"action_masks": None, "rewards": rollout.rewards[rows] * self.value_scale} | select(
            rollout.columns, rows
        )
        extra = actor_extra_loss(self, outputs, observations, rollout.actions[rows], **columns)
        if self.has_critic:
            extra.offer_values("values", (lambda: self._critic(observations)[:, 0]) if values is None else values)
            trained.append(self._critic.parameters)
        return self._run_extra(extra, trained, observations)

    def _run_extra(self, extra: Any, trained: list[Any], observations: Any) -> NoExtraLoss:
        return extra.run(trained, self.policy.optimizer)

    def _fit_critic(
        self, rollout: Rollout, targets: np.ndarray, n_epochs: int, batch_size: int, weights: np.ndarray | None = None
    ) -> None:
        """Descend the mean of weight·(V − target)², by shuffled minibatches."""
        critic, total, targets = self._critic, 0.0, targets.astype(np.float32)
        for rows in self._minibatches(len(targets), n_epochs, batch_size):
            tape = critic.record(select(rollout.observations, rows))
            errors = tape.outputs[:, 0] - targets[rows]
            weighted = errors if weights is None else errors * weights[rows]
            extra = self._extra(rollout, rows, values=tape.outputs[:, 0]) if self.has_critic else NO_EXTRA_LOSS
            tape.backward(extra.joined("values", weighted * (2 / len(rows))))
            extra.descend(self.policy.optimizer, [critic.parameters], self.max_grad_norm)
            total += float(errors.dot(weighted))
        self.logger.record("train/value_loss", total / max(n_epochs * len(targets), 1) * self.value_scale**2)


_NO_COLUMNS, _OWN_TRAIN = PolicyGradientAlgorithm.extra_columns, PolicyGradientAlgorithm.train
