"""Retrace(λ) and its relatives (Munos et al. 2016)."""

from dataclasses import KW_ONLY

import numpy as np

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_choice, check_number
from sb3_ext.networks.network import Network
from sb3_ext.networks.stock import is_stock
from sb3_ext.ops.exploration import epsilon_greedy_probabilities
from sb3_ext.ops.returns import TRACES
from sb3_ext.replay.buffer import Windows
from sb3_ext.replay.targets import traced_targets
from sb3_ext.value_based.base import ValueBasedAlgorithm


@with_arguments
class Retrace(ValueBasedAlgorithm):
    """DQN on multi-step targets that are corrected for the policy that collected them.

    It refuses `noisy` and `distributional`.

    :param retrace_lambda: λ, the decay of the trace.
    :param trace: `"retrace"`, `"tree_backup"`, `"importance"` or `"q_lambda"`.
    :param target_epsilon: ε of the ε-greedy policy that is evaluated; None follows the exploration rate.
    """

    n_steps: int = 8
    target_update_interval: int = 100
    _: KW_ONLY
    retrace_lambda: float = 1.0
    trace: str = "retrace"
    target_epsilon: float | None = None

    NEEDS_WINDOWS = True

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("retrace_lambda", self.retrace_lambda, 0, 1)
        check_choice("trace", self.trace, TRACES)
        if self.target_epsilon is not None:
            check_number("target_epsilon", self.target_epsilon, 0, 1)
        if self.noisy:
            raise ValueError("Retrace cannot be noisy: it needs each action's probability, which noisy layers hide")
        if self.distributional:
            raise ValueError(
                "Retrace cannot be distributional: its target subtracts values, which distributions cannot do"
            )

    def _check_overrides(self) -> None:
        super()._check_overrides()
        if not is_stock(self, "predict"):
            raise ValueError("Retrace needs each action's probability, which a predict of your own would hide")

    def _targets(self, online: Network, target: Network, windows: Windows) -> np.ndarray:
        next_q_values, choosing_q_values = self._next_outputs(online, target, windows.successors)
        epsilon = self.exploration_rate if self.target_epsilon is None else self.target_epsilon
        masks = self.replay_buffer.masks_at(windows.slots, after=True)
        next_policy = epsilon_greedy_probabilities(choosing_q_values, masks, float(epsilon))
        targets, mean_trace = traced_targets(
            windows, next_q_values, next_policy, self.trace, self.retrace_lambda, self.gamma
        )
        self._diagnostics["train/mean_trace"] += mean_trace
        return self._with_users_targets(targets[:, 0], windows, 1)
