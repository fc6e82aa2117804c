"""Actor-critic with experience replay (Wang et al. 2017), for Discrete actions."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, RolloutReturn, Schedule
from torch import nn

from sb3_ext.common.checks import check_clipping, check_count, check_number
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network
from sb3_ext.networks.optimizer import descend
from sb3_ext.ops.distributions import softmax
from sb3_ext.ops.importance import acer_gradient, trust_region
from sb3_ext.ops.returns import retrace_targets, trace_coefficients
from sb3_ext.policy_gradient.networks import action_distribution, actor_network
from sb3_ext.policy_gradient.q_critic import WithQCritic
from sb3_ext.replay.agent import ReplayAgent
from sb3_ext.replay.buffer import WindowBuffer, Windows

#: Keeps ratios of probabilities finite once an action's probability underflows.
SMALLEST_PROBABILITY = 1e-20


def _probabilities(logits: np.ndarray) -> np.ndarray:
    return np.maximum(softmax(logits.astype(np.float64)), SMALLEST_PROBABILITY)


class ACER(WithQCritic, ReplayAgent):
    """After every `n_steps` steps: one update on them, then on average `replay_ratio` updates on replayed segments.

    :param replay_ratio: the mean of the Poisson number of replayed updates.
    :param batch_size: segments of `n_steps` in a replayed update.
    :param learning_starts: steps before replay begins.
    :param correction_clip: c, where importance weights are truncated and the correction takes over.
    :param trust_region: keep each step's growth of the KL from the average policy under `delta`.
    :param tau: the rate at which the average policy follows the policy.

    The other arguments are SB3's.
    """

    action_space: spaces.Discrete
    policy: ActorCriticPolicy
    _obeys_masks = False

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        n_steps: int = 20,
        gamma: float = 0.99,
        *,
        replay_ratio: float = 4.0,
        batch_size: int = 4,
        buffer_size: int = 20_000,
        learning_starts: int = 1000,
        correction_clip: float = 10.0,
        trust_region: bool = True,
        delta: float = 1.0,
        tau: float = 0.01,
        ent_coef: float = 0.01,
        max_grad_norm: float | None = 10.0,
        _init_setup_model: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            n_steps=n_steps,
            sde_support=False,
            support_multi_env=True,
            supported_action_spaces=(spaces.Discrete,),
            **kwargs,
        )
        self.replay_ratio = replay_ratio
        self.correction_clip = correction_clip
        self.trust_region = trust_region
        self.delta = delta
        self.ent_coef = ent_coef
        self.max_grad_norm = max_grad_norm
        if _init_setup_model:
            self._setup_model()

    def _check_arguments(self) -> None:
        check_count("n_steps", self.n_steps)
        self.train_freq = self.n_steps
        super()._check_arguments()
        check_count("buffer_size", self.buffer_size, self.n_steps * self.n_envs)
        check_number("correction_clip", self.correction_clip, 0, above=True)
        check_clipping(self.max_grad_norm)
        for name in ("replay_ratio", "delta", "ent_coef"):
            check_number(name, getattr(self, name), 0)

    def _setup_model(self) -> None:
        super()._setup_model()
        self._distribution = action_distribution(self.policy)
        self._setup_q_critic()
        self.average_policy: Any = self.policy_class(
            self.observation_space, self.action_space, self.lr_schedule, **self.policy_kwargs
        )
        self.average_policy.to(self.device).load_state_dict(self.policy.state_dict())

    def _prepare_buffer(self, buffer: WindowBuffer) -> None:
        if buffer.storage.n_filled and (
            buffer.behavior is None or np.isnan(buffer.behavior[: buffer.storage.n_filled]).any()
        ):
            raise ValueError("ACER needs the whole behaviour policy of each step, which only its own buffers hold")

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return [*super()._get_torch_save_params()[0], "average_policy"], []

    @live
    def _average(self) -> tuple[Network, list[nn.Module]]:
        """Rebuilt whenever the policy's structure changes, so that both vectors keep one layout."""
        for average, own in zip(self.average_policy.parameters(), self.policy.parameters(), strict=True):
            average.requires_grad_(own.requires_grad)
        network, parts = actor_network(self.average_policy)
        return network, [*parts, self.policy]

    def _choose(self, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        logits = self._actor(self._last_obs)
        return self._distribution.sample(logits), _probabilities(logits)

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        """The fresh steps get their update here, since SB3 calls `train` only after `learning_starts`."""
        result = super().collect_rollouts(*args, **kwargs)
        if result.continue_training:
            storage = self.replay_buffer.storage
            firsts = storage.cursor - self.n_steps * self.n_envs + np.arange(self.n_envs)
            self._update_on([self._segments(firsts, storage.capacity)])
        return result

    def train(self, gradient_steps: int, batch_size: int) -> None:
        size = self.replay_buffer.storage.n_filled
        firsts = np.random.randint(size, size=(np.random.poisson(self.replay_ratio), batch_size))
        if len(firsts):
            self._update_on(self._segments(firsts, size))

    def _segments(self, firsts: np.ndarray, size: int) -> np.ndarray:
        """The `n_steps` slots from each first one. An env's steps lie `n_envs` slots apart."""
        return (firsts[..., None] + np.arange(self.n_steps) * self.n_envs) % size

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

    def _update(self, actor: Network, critic: Network, average: Network, segments: np.ndarray) -> None:
        """One step of the actor and one of the critic, on `[B, n]` slots."""
        buffer, normalizer, slots = self.replay_buffer, self._vec_normalize_env, segments.ravel()
        assert buffer.behavior is not None
        steps = buffer.windows(slots, 1, normalizer)
        observations, reached = (buffer.observations_at(places, normalizer) for places in (slots, steps.successors))
        taken = np.arange(len(slots)), steps.actions[:, 0]
        actor_tape, q_tape = actor.record(observations), critic.record(observations)
        policy, q_values, behavior = _probabilities(actor_tape.outputs), q_tape.outputs, buffer.behavior[slots]

        next_values = np.einsum("na,na->n", softmax(actor(reached)), critic(reached))
        traces = trace_coefficients("retrace", policy[taken], behavior[taken], 1.0)
        targets = self._retrace_targets(segments, steps, next_values, q_values[taken], traces)

        log_policy = np.log(policy)
        ascent = acer_gradient(policy, behavior, taken[1], targets, q_values, self.correction_clip)
        ascent -= self.ent_coef * (log_policy + 1)
        if self.trust_region:
            ascent = trust_region(ascent, policy, _probabilities(average(observations)), self.delta)
        # The Jacobian of the softmax, which carries a gradient from probabilities to logits.
        actor_tape.backward(policy * (np.einsum("na,na->n", policy, ascent)[:, None] - ascent) / len(slots))
        descend(self.policy.optimizer, [actor.parameters], self.max_grad_norm)
        average.parameters.track(actor.parameters, self.tau)
        self.logger.record("train/q_loss", self._fit_q(q_tape, taken, targets))
        self.logger.record("train/mean_trace", traces.sum() / len(slots))
        self.logger.record("train/entropy_loss", np.vdot(policy, log_policy) / len(slots))
        self._refresh_batch_norm(actor, observations, len(slots))
        self._n_updates += 1
