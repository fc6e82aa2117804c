"""Off-policy corrected targets over replayed windows."""

import numpy as np

from sb3_ext.ops.jit import compiled
from sb3_ext.ops.returns import retrace_targets, trace_coefficients
from sb3_ext.replay.buffer import Windows


@compiled
def _along_windows(q_values: np.ndarray, policy: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, ...]:
    """E_π Q at the state after each step, and the Q and π of the action that was then taken."""
    size, length = actions.shape
    values = np.zeros((size, length))
    taken_q, taken_probability = np.empty((size, length - 1)), np.empty((size, length - 1))
    for row in range(size):
        for step in range(length):
            state = row * length + step
            for action in range(q_values.shape[1]):
                values[row, step] += policy[state, action] * q_values[state, action]
            if step + 1 < length:
                taken_q[row, step] = q_values[state, actions[row, step + 1]]
                taken_probability[row, step] = policy[state, actions[row, step + 1]]
    return values, taken_q, taken_probability


@compiled
def _mean_within(traces: np.ndarray, lengths: np.ndarray) -> float:
    total = 0.0
    for row, length in enumerate(lengths):
        total += traces[row, : length - 1].sum()
    return total / max(lengths.sum() - len(lengths), 1)


def traced_targets(
    windows: Windows, next_q_values: np.ndarray, next_policy: np.ndarray, trace: str, trace_lambda: float, gamma: float
) -> tuple[np.ndarray, float]:
    """The `[B, n]` targets of every step, and the mean trace coefficient.

    :param next_q_values: `[B·n, A]`, at `windows.successors`.
    :param next_policy: `[B·n, A]`, the target policy there.
    """
    values, taken_q, taken_probability = _along_windows(next_q_values, next_policy, windows.actions)
    traces = trace_coefficients(trace, taken_probability, windows.probabilities[:, 1:], trace_lambda)
    targets = retrace_targets(
        windows.rewards, values, taken_q, traces, windows.lengths, windows.terminated, float(gamma)
    )
    return targets, _mean_within(traces, windows.lengths)
