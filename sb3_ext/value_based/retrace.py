"""Retrace(λ) and its relatives (Munos et al. 2016)."""

from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.common.checks import check_choice, check_number
from sb3_ext.networks.network import Network
from sb3_ext.ops.exploration import epsilon_greedy_probabilities
from sb3_ext.ops.returns import TRACES
from sb3_ext.replay.buffer import Windows
from sb3_ext.replay.targets import traced_targets
from sb3_ext.value_based.base import ValueBasedAlgorithm


class Retrace(ValueBasedAlgorithm):
    """DQN on multi-step targets that are corrected for the policy that collected them.

    :param n_steps: length of the replayed windows.
    :param retrace_lambda: λ, the decay of the trace.
    :param trace: `"retrace"`, `"tree_backup"`, `"importance"` or `"q_lambda"`.
    :param target_epsilon: ε of the ε-greedy policy that is evaluated; None follows the exploration rate.

    The other arguments are those of `ValueBasedAlgorithm`, but `noisy` and `distributional` are refused.
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        *,
        n_steps: int = 8,
        retrace_lambda: float = 1.0,
        trace: str = "retrace",
        target_epsilon: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.retrace_lambda = retrace_lambda
        self.trace = trace
        self.target_epsilon = target_epsilon
        super().__init__(policy, env, n_steps=n_steps, **kwargs)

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

    def _targets(self, online: Network, target: Network, windows: Windows) -> np.ndarray:
        next_q_values, choosing_q_values = self._next_outputs(online, target, windows.successors)
        epsilon = self.exploration_rate if self.target_epsilon is None else self.target_epsilon
        masks = self.replay_buffer.masks_at(windows.slots, after=True)
        next_policy = epsilon_greedy_probabilities(choosing_q_values, masks, float(epsilon))
        targets, mean_trace = traced_targets(
            windows, next_q_values, next_policy, self.trace, self.retrace_lambda, self.gamma
        )
        self._diagnostics["train/mean_trace"] += mean_trace
        return targets[:, 0]
