"""Deep Q-learning from demonstrations (Hester et al. 2018)."""

from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback, TrainFreq
from stable_baselines3.common.utils import configure_logger
from tqdm import tqdm

from sb3_ext.common import interrupts
from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_count, check_number
from sb3_ext.data.demonstrations import as_demonstrations
from sb3_ext.data.transitions import Transitions
from sb3_ext.networks.network import Network
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.ops.value_losses import margin_loss
from sb3_ext.replay.buffer import WindowBuffer, Windows
from sb3_ext.value_based.base import ValueBasedAlgorithm

#: Added to |δ| to make a priority.
DEMONSTRATION_BONUS, AGENT_BONUS = 1.0, 0.001


@with_arguments
class DQfD(ValueBasedAlgorithm):
    """Minimises J_1-step + λ1·J_n-step + λ2·J_E + λ3·J_L2 over demonstrations, and then over its own steps as well.

    :param demonstrations: a `Demonstrations`, or what `Demonstrations.load` takes. They are saved with the model.
    :param pretrain_steps: updates on the demonstrations alone, before the first step in the env.
    :param margin: by how much J_E wants the demonstrated action's value to lead, in units of `value_scale`.
    :param n_step_weight: λ1.
    :param margin_weight: λ2.
    :param l2_weight: λ3, the weight of the sum of squared parameters.
    """

    learning_starts: int = 0
    train_freq: Given[int | tuple[int, str], Any] = 1  # type: ignore[assignment]
    n_steps: int = 10
    target_update_interval: int = 500
    exploration_initial_eps: float = 0.01  # type: ignore[assignment]
    exploration_final_eps: float = 0.01  # type: ignore[assignment]
    _: KW_ONLY
    demonstrations: Any = None
    pretrain_steps: int = 10_000
    margin: float = 0.05
    n_step_weight: float = 1.0
    margin_weight: float = 0.05
    l2_weight: float = 1e-7
    double: bool = True
    dueling: bool = True
    prioritized: bool = True
    priority_alpha: float = 0.4

    # Large steps are what lets it leave the demonstrator's habits behind.
    PEAK_LEARNING_RATE, RATE_HALF_LIFE = 3e-3, 5000

    def __post_init__(self, _init_setup_model: bool) -> None:
        if _init_setup_model:
            self.demonstrations = as_demonstrations(self.demonstrations)
        self._time_limit: int | None = None
        self._pretrained, self._n_pretraining_updates = False, 0
        super().__post_init__(_init_setup_model)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("pretrain_steps", self.pretrain_steps, 0)
        for name in ("margin", "n_step_weight", "margin_weight", "l2_weight"):
            check_number(name, getattr(self, name), 0)

    def _transitions(self) -> Transitions:
        self.demonstrations = as_demonstrations(self.demonstrations)
        if self.env is not None and self.env.has_attr("spec") and (spec := self.env.get_attr("spec", 0)[0]):
            self._time_limit = spec.max_episode_steps
        episodes = self.demonstrations.with_time_limit(self._time_limit)
        return Transitions.of(episodes, self.observation_space, self.action_space, use_masks=self.use_masks)

    def _prepare_buffer(self, buffer: WindowBuffer) -> None:
        super()._prepare_buffer(buffer)
        if self.demonstrations is not None:
            self._require_demonstrations(buffer)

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
        margin, margin_gradient = margin_loss(self._head.q_values(outputs), actions, masks, float(self.margin))
        margin *= demonstrated
        margin_gradient *= (self.margin_weight * demonstrated)[:, None]
        gradient += self.n_step_weight * n_step_gradient + self._head.output_gradient(outputs, margin_gradient)

        scale = self.value_scale
        self._diagnostics["train/one_step_loss"] += one_step.dot(weights) * scale**self._head.LOSS_DEGREE
        self._diagnostics["train/n_step_loss"] += n_step.dot(weights) * scale**self._head.LOSS_DEGREE
        self._diagnostics["train/margin_loss"] += margin.dot(weights) * scale
        self._diagnostics["train/demonstration_share"] += np.count_nonzero(demonstrated) / len(slots)
        losses = one_step + self.n_step_weight * n_step + self.margin_weight * margin
        return losses, gradient, errors + np.where(demonstrated, DEMONSTRATION_BONUS, AGENT_BONUS)

    def _regularize(self, parameters: ParameterVector) -> float:
        squared_norm = parameters.add_l2_gradient(self.l2_weight)
        self._diagnostics["train/l2_loss"] += squared_norm
        return self.l2_weight * squared_norm

    def _require_demonstrations(self, buffer: WindowBuffer) -> None:
        if not buffer.storage.n_permanent:
            buffer.add_demonstrations(demonstrated := self._transitions())
            if demonstrated.masks is not None and self._mask_memory is not None:
                self._remember_masks(demonstrated.observations, demonstrated.masks[:, 0])

    def pretrain(self, n_updates: int | None = None, progress_bar: bool = False) -> Self:
        """Run updates without stepping the env; by default, what is left of `pretrain_steps`.

        After this, `learn` does not pretrain.
        """
        if n_updates is None:
            n_updates = max(self.pretrain_steps - self._n_pretraining_updates, 0)
        check_count("n_updates", n_updates, 0)
        self._require_demonstrations(self.replay_buffer)
        if not hasattr(self, "_logger"):
            self._logger = configure_logger(self.verbose)
        if n_updates and not self._n_pretraining_updates and self._vec_normalize_env is not None:
            self._transitions().prime(self._vec_normalize_env)

        # The target network lags by as many updates as it will while learning.
        assert isinstance(self.train_freq, TrainFreq)
        updates_a_step = (
            self.gradient_steps / (self.train_freq.frequency * self.n_envs) if self.gradient_steps > 0 else 1
        )
        interval = max(round(self.target_update_interval * updates_a_step), 1)
        updates = range(n_updates)
        with interrupts.deferred(lambda: False):
            for _ in tqdm(updates, desc="Pretraining") if progress_bar else updates:
                self.train(1, self.batch_size)
                self._n_pretraining_updates += 1
                if self._n_pretraining_updates % interval == 0:
                    self._sync_target()
                interrupts.checkpoint()
        self._pretrained = True
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self._require_demonstrations(self.replay_buffer)
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if not self._pretrained:
            self.pretrain(progress_bar=progress_bar)
            self.logger.dump(self.num_timesteps)
            if self._vec_normalize_env is not None:
                self._last_obs = self._vec_normalize_env.normalize_obs(self._last_original_obs)
        return result
