"""Deep Q-learning from demonstrations (Hester et al. 2018)."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_count, check_number
from sb3_ext.data import feeding
from sb3_ext.networks.network import Network
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.ops.value_losses import choice_loss, margin_loss
from sb3_ext.replay.buffer import Windows
from sb3_ext.value_based import on_log
from sb3_ext.value_based.base import ValueBasedAlgorithm

#: Added to |δ| to make a priority.
DEMONSTRATION_BONUS, AGENT_BONUS = 1.0, 0.001
FADING_UPDATES = 5000


@with_arguments
class DQfD(ValueBasedAlgorithm):
    """Minimises J_1-step + λ1·J_n-step + λ2·J_E + λ3·J_L2 over demonstrations, and then over its own steps as well.

    :param demonstrations: a `Demonstrations`, or what `Demonstrations.load` takes. They are saved with the model.
    :param pretrain_steps: updates on the demonstrations alone, before the first step in the env.
    :param margin: by how much J_E wants the demonstrated action's value to lead, in units of `value_scale`.
    :param n_step_weight: λ1.
    :param margin_weight: λ2.
    :param pretrain_cloning: weight, as a multiple of λ2, of −margin·log softmax(Q/margin)[a_E] in pretraining. It fades
        over the next 5,000 updates. Values that no env has checked yet must not overrule the demonstrations.
    :param l2_weight: λ3, the weight of the sum of squared parameters.
    :param held_out: the share of the episodes that pretraining leaves for `held_out_loss`.
    :param observation_space: with `env=None`, in place of what the demonstrations imply.
    :param action_space: likewise.
    """

    __slots__ = ("_is_pretraining",)

    learning_starts: int = 0
    train_freq: Given[int | tuple[int, str], Any] = 1  # type: ignore[assignment]
    n_steps: int = 10
    target_update_interval: int = 500
    exploration_initial_eps: float = 0.01
    exploration_final_eps: float = 0.01
    _: KW_ONLY
    demonstrations: Any = None
    pretrain_steps: int = 10_000
    margin: float = 0.8
    n_step_weight: float = 1.0
    margin_weight: float = 0.3
    pretrain_cloning: float = 100.0
    l2_weight: float = 1e-7
    held_out: float = 0.1
    observation_space: Given[spaces.Space | None, spaces.Space] = None  # type: ignore[assignment]
    action_space: Given[spaces.Space | None, spaces.Space] = None  # type: ignore[assignment]
    double: bool = True
    dueling: bool = True
    prioritized: bool = True
    priority_alpha: float = 0.4

    # Large steps are what lets it leave the demonstrator's habits behind.
    PEAK_LEARNING_RATE, RATE_HALF_LIFE, QUIET_PACE, MLP = 3e-3, 5000, None, {}

    set_env, held_out_loss, _prepare_buffer = feeding.set_env, on_log.held_out_loss, on_log.prepare_buffer

    NEEDS_WINDOWS = True

    def __post_init__(self, _init_setup_model: bool) -> None:
        self._time_limit: int | None = None
        self._pretrained, self._n_pretraining_updates, self._is_pretraining = False, 0, False
        feeding.construct(self, super().__post_init__, _init_setup_model)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("pretrain_steps", self.pretrain_steps, 0)
        check_number("held_out", self.held_out, 0, 0.5)
        for name in ("margin", "n_step_weight", "margin_weight", "pretrain_cloning", "l2_weight"):
            check_number(name, getattr(self, name), 0)

    @property
    def _cloning_weight(self) -> float:
        left = 1 - (self._n_updates - self._n_pretraining_updates) / FADING_UPDATES
        share = 1 if self._is_pretraining else max(left, 0) ** 4 * (self._n_pretraining_updates > 0)
        return self.margin_weight * self.pretrain_cloning * share

    def _targets(self, online: Network, target: Network, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
        one_step = self._n_step_targets(online, target, windows, 1)
        return one_step, self._n_step_targets(online, target, windows, self.n_steps)

    def _loss(
        self, outputs: np.ndarray, windows: Windows, targets: Any, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        slots, actions = windows.slots[:, 0], windows.actions[:, 0].copy()
        demonstrated = self.replay_buffer.is_permanent(slots)
        one_step, gradient, errors = self._td_loss(outputs, windows, targets[0])
        n_step, n_step_gradient, _ = self._td_loss(outputs, windows, targets[1])
        masks = self.replay_buffer.masks_at(slots, after=False)
        q_values, cloning = self._head.q_values(outputs), 0.0
        margin, margin_gradient = margin_loss(q_values, actions, masks, float(self.margin))
        margin *= demonstrated
        margin_gradient *= self.margin_weight
        if self.margin and (weight := self._cloning_weight):
            surprises, slopes = choice_loss(q_values / np.float32(self.margin), actions, masks)
            cloning, margin_gradient = (
                weight * self.margin * surprises * demonstrated,
                margin_gradient + weight * slopes,
            )
        margin_gradient *= demonstrated[:, None]
        gradient += self.n_step_weight * n_step_gradient + self._head.output_gradient(outputs, margin_gradient)

        scale = self.value_scale
        self._diagnostics["train/one_step_loss"] += one_step.dot(weights) * scale**self._head.LOSS_DEGREE
        self._diagnostics["train/n_step_loss"] += n_step.dot(weights) * scale**self._head.LOSS_DEGREE
        self._diagnostics["train/margin_loss"] += margin.dot(weights) * scale
        self._diagnostics["train/demonstration_share"] += np.count_nonzero(demonstrated) / len(slots)
        losses = one_step + self.n_step_weight * n_step + self.margin_weight * margin + cloning
        return losses, gradient, errors + np.where(demonstrated, DEMONSTRATION_BONUS, AGENT_BONUS)

    def _regularize(self, parameters: ParameterVector) -> float:
        squared_norm = parameters.add_l2_gradient(self.l2_weight)
        self._diagnostics["train/l2_loss"] += squared_norm
        return self.l2_weight * squared_norm

    def pretrain(
        self,
        n_updates: int | None = None,
        progress_bar: bool = False,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
    ) -> Self:
        """Run updates without the env; by default, what is left of `pretrain_steps`. `learn` then does not pretrain.

        For callbacks and logs, a timestep is one update. Afterwards `num_timesteps` is as it was.
        """
        done, before = self._n_pretraining_updates, self.num_timesteps
        check_count("n_updates", n_updates := max(self.pretrain_steps - done, 0) if n_updates is None else n_updates, 0)
        self._is_pretraining, self.num_timesteps, self._current_progress_remaining = True, done, 1.0
        name = tb_log_name or f"{type(self).__name__}_pretraining"
        try:
            ValueBasedAlgorithm.learn(self, n_updates, callback, log_interval, name, not done, progress_bar)
        finally:
            self._is_pretraining, self.num_timesteps = False, before
        self._pretrained = True
        return self

    @property
    def _steps_env(self) -> bool:  # type: ignore[override]
        return not self._is_pretraining

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if not (self._pretrained or self._is_pretraining or self.env is None):
            interval = self._log_interval
            self.pretrain(None, progress_bar, None, interval and 1000, f"{tb_log_name}_pretraining")
            self._log_interval = interval
        return on_log.setup_learn(self, total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)

    def _advance(self, callback: BaseCallback) -> bool:
        if not self._is_pretraining:
            return super()._advance(callback)
        on_log.update(self, self.batch_size)
        self._n_pretraining_updates += 1
        return feeding.count_samples(self, 1, callback)

    def _log_count(self) -> int:
        return self._n_pretraining_updates if self._is_pretraining else super()._log_count()

    def dump_logs(self, iteration: int = 0) -> None:
        if not self._is_pretraining:
            return super().dump_logs()
        on_log.record_held_out(self)
        return self.logger.dump(self.num_timesteps)
