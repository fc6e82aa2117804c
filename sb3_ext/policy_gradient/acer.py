"""Actor-critic with experience replay (Wang et al. 2017), for Discrete actions."""

from collections.abc import Iterable
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import RolloutReturn, Schedule
from torch import nn

from sb3_ext.common.agent import Agent
from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_count, check_number
from sb3_ext.common.extra_loss import NO_EXTRA_LOSS, NoExtraLoss, actor_extra_loss
from sb3_ext.common.schedules import FallingRate
from sb3_ext.networks.actor_critic import Actor
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network
from sb3_ext.networks.q_network import last_layer, q_network
from sb3_ext.networks.units import attach_units, units_of
from sb3_ext.ops.distributions import softmax
from sb3_ext.ops.importance import acer_gradient, trust_region
from sb3_ext.ops.returns import retrace_targets, trace_coefficients
from sb3_ext.policy_gradient import q_critic
from sb3_ext.replay import off_policy
from sb3_ext.replay.buffer import WindowBuffer, Windows

#: Keeps ratios of probabilities finite once an action's probability underflows.
SMALLEST_PROBABILITY = 1e-20


def _probabilities(logits: np.ndarray) -> np.ndarray:
    return np.maximum(softmax(logits.astype(np.float64)), SMALLEST_PROBABILITY)


@with_arguments
class ACER(Agent, OffPolicyAlgorithm):
    """After every `n_steps` steps: one update on them, then on average `replay_ratio` updates on replayed segments.

    :param learning_rate: a number or a schedule; None falls with the number of updates.
    :param n_steps: steps from each env between updates, and the length of a segment.
    :param replay_ratio: the mean of the Poisson number of replayed updates.
    :param batch_size: segments in a replayed update.
    :param buffer_size: steps in the replay buffer.
    :param learning_starts: steps before replay begins.
    :param correction_clip: c, where importance weights are truncated and the correction takes over.
    :param trust_region: keep each step's growth of the KL from the average policy under `delta`.
    :param delta: that bound.
    :param tau: the rate at which the average policy follows the policy.
    :param replay_buffer_class: a subclass of `WindowBuffer`.
    :param replay_buffer_kwargs: for the buffer's class.
    """

    __slots__ = ("_probabilities",)
    NEEDS_BEHAVIOR = True

    policy: Given[str | type[ActorCriticPolicy], ActorCriticPolicy]
    learning_rate: Given[float | Schedule | None, Any] = None  # type: ignore[assignment]
    n_steps: int = 20
    gamma: float = 0.99
    _: KW_ONLY
    replay_ratio: float = 4.0
    batch_size: int = 4
    buffer_size: int = 20_000
    learning_starts: int = 1000
    correction_clip: float = 10.0
    trust_region: bool = True
    delta: float = 1.0
    tau: float = 0.01
    ent_coef: float = 0.03
    max_grad_norm: float | None = 10.0
    auto_scale: bool = True
    replay_buffer_class: type[WindowBuffer] | None = None
    replay_buffer_kwargs: Given[dict[str, Any] | None, Any] = None  # type: ignore[assignment]

    SB3_BASE, ACTION_SPACES, LOG_INTERVAL = OffPolicyAlgorithm, (spaces.Discrete,), 4
    BUILT_IN, UNUSED_HOOKS = ("auto_scale", "buffer_size"), off_policy.UNUSED_HOOKS
    # A segment is every `n_envs`-th slot, so no step may be left out.
    KEEPS_EVERY_STEP = NEEDS_WINDOWS = True
    _advance, _on_env_reset, _step_locals = off_policy.advance, off_policy.on_env_reset, off_policy.step_locals
    _store_step, _check_final = off_policy.store_step, off_policy.check_final
    save_replay_buffer, load_replay_buffer = off_policy.save_replay_buffer, off_policy.load_replay_buffer
    q_values = q_critic.q_values

    def _default_learning_rate(self) -> Any:
        return FallingRate(5e-4, 2000)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("n_steps", self.n_steps)
        self.train_freq = self.n_steps
        off_policy.check_arguments(self)
        check_count("buffer_size", self.buffer_size, self.n_steps * self.n_envs)
        check_number("correction_clip", self.correction_clip, 0, above=True)
        for name in ("replay_ratio", "delta", "ent_coef"):
            check_number(name, getattr(self, name), 0)

    def _check_overrides(self) -> None:
        super()._check_overrides()
        self._actor.check_nothing_is_bypassed()

    def _setup_model(self) -> None:
        super()._setup_model()
        self.replay_buffer: WindowBuffer = off_policy.make_buffer(self)
        self.policy = self._make_policy()
        self.q_net, self.q_optimizer = q_critic.make_q_critic(self)
        self.average_policy = self._make_policy(scaled=False)
        self.average_policy.load_state_dict(self.policy.state_dict(), strict=False)
        if (units := units_of(self.policy)) is not None:
            attach_units(units, self.average_policy)

    def _prepare_buffer(self, buffer: WindowBuffer) -> None:
        buffer.obeys_masks = self.use_masks
        if buffer.storage.n_filled and (
            buffer.behavior is None or np.isnan(buffer.behavior[: buffer.storage.n_filled]).any()
        ):
            raise ValueError("ACER needs the whole behaviour policy of each step, which only its own buffers hold")

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "q_net", "q_optimizer", "average_policy"], []

    @live
    def _q(self) -> tuple[Network, list[nn.Module]]:
        return q_network(self.q_net, self.policy)

    @live
    def _average(self) -> tuple[Actor, list[nn.Module]]:
        """Rebuilt whenever the policy's structure changes, so that both vectors keep one layout."""
        averages, own = (dict(policy.named_parameters()) for policy in (self.average_policy, self.policy))
        if list(averages) != list(own):
            changed = ", ".join(sorted(own.keys() ^ averages.keys()))
            raise ValueError(f"The policy and average_policy differ in {changed}. Make the change in both.")
        for name, average in averages.items():
            average.data = average.data.to(own[name].dtype)
            average.requires_grad_(own[name].requires_grad)
        return (actor := Actor(self.average_policy)), [*actor.parts, self.policy]

    def _value_layers(self) -> list[nn.Module]:
        return last_layer(self.q_net)

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        actor = self._actor
        logits = actor(self._last_obs, self._last_masks)
        actions, self._probabilities = actor.distribution.sample(logits), _probabilities(logits)
        return actions, actions

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """The fresh steps get their update here, since SB3 calls `train` only after `learning_starts`."""
        result = off_policy.collect_rollouts(self, *args, **kwargs)
        if result.continue_training:
            off_policy.renew_scales(self)
            storage = self.replay_buffer.storage
            firsts = storage.cursor - self.n_steps * self.n_envs + np.arange(self.n_envs)
            self._update_on([self._segments(firsts, storage.n_filled)])
        return result

    def train(self, gradient_steps: int, batch_size: int) -> None:
        off_policy.prime_scales(self)
        size = self.replay_buffer.storage.n_filled
        firsts = np.random.randint(size, size=(np.random.poisson(self.replay_ratio), batch_size))
        if len(firsts):
            self._update_on(self._segments(firsts, size))

    def _segments(self, firsts: np.ndarray, size: int) -> np.ndarray:
        """The `n_steps` slots from each first one. An env's steps lie `n_envs` apart, but for filler steps."""
        segments = (firsts[..., None] + np.arange(self.n_steps) * self.n_envs) % size
        for step in range(1, self.n_steps) if getattr(self.env, "has_filler_steps", False) else ():
            successors = self.replay_buffer.storage.steps["successor"][before := segments[..., step - 1]]
            segments[..., step] = np.where(successors < 0, (before + self.n_envs) % size, successors)
        return segments

    def _update_on(self, batches: Iterable[np.ndarray]) -> None:
        self._update_learning_rate(self.policy.optimizer)
        networks = self._actor, self._q, self._average
        for segments in batches:
            self._update(*networks, segments)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _retrace_targets(
        self, segments: np.ndarray, steps: Windows, next_values: np.ndarray, taken_q: np.ndarray, traces: np.ndarray
    ) -> np.ndarray:
        """Q_ret of each step. A segment may run across the end of an episode; its trace is cut there."""
        columns = steps.rewards, steps.successors, next_values * ~steps.terminated, taken_q, traces
        rewards, successors, next_values, taken_q, traces = (column.reshape(segments.shape) for column in columns)
        next_traces = traces[:, 1:] * (successors[:, :-1] == segments[:, 1:])
        lengths, terminated = np.full(len(segments), self.n_steps), np.zeros(len(segments), bool)
        return retrace_targets(
            rewards, next_values, taken_q[:, 1:], next_traces, lengths, terminated, float(self.gamma)
        ).ravel()

    def _update(self, actor: Actor, critic: Network, average: Actor, segments: np.ndarray) -> None:
        """One step of the actor and one of the critic, on `[B, n]` slots."""
        buffer, normalizer, slots = self.replay_buffer, self._vec_normalize_env, segments.ravel()
        assert buffer.behavior is not None
        steps = buffer.windows(slots, 1, normalizer, self.value_scale)
        observations, reached = (buffer.observations_at(places, normalizer) for places in (slots, steps.successors))
        masks, next_masks = buffer.masks_at(slots, after=False), buffer.masks_at(slots, after=True)
        taken, legal = (np.arange(len(slots)), steps.actions[:, 0]), 1 if masks is None else masks
        actor.check_nothing_is_bypassed(observations)
        actor_tape, q_tape = actor.record(observations, masks), critic.record(observations)
        policy, q_values, behavior = _probabilities(actor_tape.outputs), q_tape.outputs, buffer.behavior[slots]

        next_values = np.einsum("na,na->n", softmax(actor(reached, next_masks)), critic(reached))
        traces = trace_coefficients("retrace", policy[taken], behavior[taken], 1.0)
        targets = self._retrace_targets(segments, steps, next_values, q_values[taken], traces)

        log_policy = np.log(policy)
        ascent = acer_gradient(policy, behavior, taken[1], targets, q_values, self.correction_clip)
        ascent -= self.ent_coef * (log_policy + 1)
        if self.trust_region:
            ascent = trust_region(ascent, policy, _probabilities(average(observations, masks)) * legal, self.delta)
        # The Jacobian of the softmax, which carries a gradient from probabilities to logits.
        gradient = policy * legal * (np.einsum("na,na->n", policy, ascent)[:, None] - ascent) / len(slots)
        extra = self._extra(observations, taken[1], masks, actor_tape.outputs, q_values)
        actor_tape.backward(extra.joined("distribution", gradient))
        extra.descend(self.policy.optimizer, [actor.parameters], self.max_grad_norm)
        average.parameters.track(actor.parameters, self.tau)
        q_critic.fit_q(self, q_tape, taken, targets, extra)
        self.logger.record("train/mean_trace", traces.sum() / len(slots))
        self.logger.record("train/entropy_loss", np.vdot(policy, log_policy) / len(slots))
        actor.refresh_statistics(observations, len(slots))
        self._n_updates += 1

    def _extra(self, observations: Any, actions: Any, masks: Any, logits: Any, q_values: Any) -> NoExtraLoss:
        if not self._has_extra_loss:
            return NO_EXTRA_LOSS
        extra = actor_extra_loss(self, logits, observations, actions, action_masks=masks)
        extra.offer_values("q_values", q_values)
        extra.derive("values", lambda batch: (batch.distribution.distribution.probs * batch.q_values).sum(1))
        return extra.run([self._actor.parameters, self._q.parameters], self.policy.optimizer, self.q_optimizer)
