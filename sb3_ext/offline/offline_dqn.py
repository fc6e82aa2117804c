"""Q-learning from a log, kept to the actions that the log supports (Fujimoto et al. 2019; Kumar et al. 2020)."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from torch import nn

from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_number
from sb3_ext.data import feeding
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.q_network import q_network
from sb3_ext.offline.policies import POLICIES, MlpPolicy
from sb3_ext.ops.exploration import supported
from sb3_ext.ops.value_losses import choice_loss
from sb3_ext.replay.buffer import Windows
from sb3_ext.value_based import on_log, policies
from sb3_ext.value_based.base import ValueBasedAlgorithm
from sb3_ext.value_based.dqfd import DQfD

_ONLINE_ONLY = "buffer_size learning_starts exploration_fraction exploration_initial_eps exploration_final_eps"


@with_arguments
class OfflineDQN(ValueBasedAlgorithm):
    """Clones the logger as μ̂, and allows only actions with μ̂(a|s) ≥ `support`·max μ̂(·|s), in targets and in acting.

    A timestep is one sample of the log, as in `BC`, and the env is never stepped, unless `online` is set.

    :param support: 0 is plain Q-learning, and 1 is cloning.
    :param conservatism: weight of logsumexp Q(s,·) − Q(s,a), in units of `value_scale`.
    :param online: `learn` steps the env, and learns from those steps as well as from the log.
    :param target_update_interval: updates between syncs of the target network; steps, if `online`.
    :param held_out: the share of the episodes that is kept for `held_out_loss`, unless `online`.
    """

    policy: Given[str | type[MlpPolicy], MlpPolicy]
    learning_starts: int = 0
    batch_size: int = 128
    train_freq: Given[int | tuple[int, str], Any] = 1  # type: ignore[assignment]
    target_update_interval: int = 150
    exploration_initial_eps: float = 0.05
    exploration_final_eps: float = 0.05
    _: KW_ONLY
    demonstrations: Any = None
    support: float = 0.15
    conservatism: float = 0.15
    held_out: float = 0.1
    online: bool = False
    observation_space: Given[spaces.Space | None, spaces.Space] = None  # type: ignore[assignment]
    action_space: Given[spaces.Space | None, spaces.Space] = None  # type: ignore[assignment]
    double: bool = True

    LIKE = DQfD
    policy_aliases = POLICIES
    ACTION_SPACES = (spaces.Discrete,)  # type: ignore[assignment]
    PEAK_LEARNING_RATE, RATE_HALF_LIFE, QUIET_PACE = 1.5e-3, 2000, None
    MLP: ClassVar = {"net_arch": [128, 128]}

    set_env, held_out_loss = feeding.set_env, on_log.held_out_loss
    _prepare_buffer, _setup_learn = on_log.prepare_buffer, on_log.setup_learn  # type: ignore[assignment]

    NEEDS_WINDOWS = True

    def __post_init__(self, _init_setup_model: bool) -> None:
        given: Any = policies.SB3_POLICIES.get(self.policy, self.policy)
        self.policy = given.__name__ if given in policies.POLICIES.values() else given
        self._time_limit: int | None = None
        feeding.construct(self, super().__post_init__, _init_setup_model)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("support", "policy") and isinstance(policy := vars(self).get("policy"), MlpPolicy):
            check_number("support", self.support, 0, 1)
            policy.support = float(self.support)  # It acts alone too, as when exported.

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("support", self.support, 0, 1)
        check_number("conservatism", self.conservatism, 0)
        check_number("held_out", self.held_out, 0, 0.5)
        if "support" in self.policy_kwargs:
            raise ValueError("Give support to OfflineDQN itself, and not in policy_kwargs")
        if not issubclass(self.policy_class, MlpPolicy):
            raise ValueError(f"OfflineDQN needs a subclass of {MlpPolicy.__module__}.MlpPolicy as its policy")

    def _default_policy_kwargs(self) -> dict[str, Any]:
        flat: list[Any] = [MlpPolicy, POLICIES["MultiInputPolicy"]]
        return dict(self.MLP) if any(self.policy_class.__init__ is kind.__init__ for kind in flat) else {}

    def _idle_arguments(self) -> dict[str, str]:
        return super()._idle_arguments() | dict.fromkeys([] if self.online else _ONLINE_ONLY.split(), "without online")

    @property
    def _steps_env(self) -> bool:  # type: ignore[override]
        return self.online

    @live
    def _logger_net(self) -> tuple[Network, list[nn.Module]]:
        return q_network(self.policy.logger_net, self.policy)

    def _supported(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        return supported(self._logger_net(observations), masks, float(self.support))

    def _next_masks(self, windows: Windows, n_steps: int) -> np.ndarray:
        reached = self.replay_buffer.observations_at(windows.successors[:, n_steps - 1], self._vec_normalize_env)
        return self._supported(reached, super()._next_masks(windows, n_steps))

    def _decide(self, batch: Any, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        return super()._decide(batch, self._supported(batch, masks), deterministic)

    def _chances(self, batch: Any, masks: np.ndarray | None) -> np.ndarray:
        return super()._chances(batch, self._supported(batch, masks))

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        legal, self._last_masks = self._last_masks, self._supported(self._last_obs, self._last_masks)
        try:
            return super()._act()
        finally:
            self._last_masks = legal

    def _loss(
        self, outputs: np.ndarray, windows: Windows, targets: Any, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The TD loss + conservatism·(logsumexp Q(s,·) − Q(s,a)). The clone takes its own step on the same samples."""
        slots, actions = windows.slots[:, 0], windows.actions[:, 0].copy()
        masks = self.replay_buffer.masks_at(slots, after=False)
        self._clone(self.replay_buffer.observations_at(slots, self._vec_normalize_env), actions, masks, weights)
        losses, gradient, priorities = super()._loss(outputs, windows, targets, weights)
        if self.conservatism:
            penalties, slopes = choice_loss(self._head.q_values(outputs), actions, masks)
            losses = losses + self.conservatism * penalties
            gradient += self._head.output_gradient(outputs, self.conservatism * slopes)
        return losses, gradient, priorities

    def _clone(self, observations: Observations, actions: np.ndarray, masks: Any, weights: np.ndarray) -> None:
        """One step on −log μ̂(a|s)."""
        tape = self._logger_net.record(observations)
        losses, gradient = choice_loss(tape.outputs, actions, masks)
        tape.backward(gradient * weights.astype(np.float32)[:, None])
        descend(self.policy.optimizer, [tape.parameters], self.max_grad_norm)
        self._diagnostics["train/cloning_loss"] += losses.dot(weights)

    def _advance(self, callback: BaseCallback) -> bool:
        if self.online:
            return super()._advance(callback)
        size = min(self.batch_size, self._total_timesteps - self.num_timesteps)
        self._update_current_progress_remaining(self.num_timesteps + size, self._total_timesteps)
        on_log.update(self, size)
        return feeding.count_samples(self, size, callback)

    @property
    def LOG_INTERVAL(self) -> int:  # type: ignore[override]
        return super().LOG_INTERVAL if self.online else 500

    def _log_count(self) -> int:
        return super()._log_count() if self.online else self._n_updates

    def dump_logs(self, iteration: int = 0) -> None:
        if not self.online:
            on_log.record_held_out(self)
        super().dump_logs()
