"""Returns, advantages and multi-step targets.

Two layouts occur. A *rollout* is `[N]` steps, one stretch of an episode after another, where `ends` marks the last step
of each stretch. A batch of *windows* is `[B, n]`, where row `b` holds `lengths[b]` real steps and then padding.
"""

import numpy as np

from sb3_ext.ops.jit import compiled, inlined
from sb3_ext.ops.moments import mean_and_scatter

TRACES = ("retrace", "tree_backup", "importance", "q_lambda")


@compiled
def discounted_sums(terms: np.ndarray, ends: np.ndarray, discount: float) -> np.ndarray:
    """Σ_{k≥t} discount^(k−t) terms_k, up to the end of the stretch. Of rewards, this is the return G_t."""
    sums = np.empty(len(terms))
    following = 0.0
    for step in range(len(terms) - 1, -1, -1):
        following = terms[step] + (0.0 if ends[step] else discount * following)
        sums[step] = following
    return sums


def first_steps(ends: np.ndarray) -> np.ndarray:
    """For each step, the index of the first step of its stretch."""
    return np.r_[0, ends.nonzero()[0] + 1][ends.cumsum() - ends]


@compiled
def generalized_advantages(
    rewards: np.ndarray, values: np.ndarray, final_values: np.ndarray, ends: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Σ_k (γλ)^k δ_{t+k} over a rollout (Schulman et al. 2016).

    :param final_values: `[N]`; where `ends` is set, the value of the state reached (0 after termination).
    """
    errors = np.empty(len(rewards))
    for step in range(len(rewards)):
        following = final_values[step] if ends[step] else values[(step + 1) % len(values)]
        errors[step] = rewards[step] + gamma * following - values[step]
    return discounted_sums(errors, ends, gamma * gae_lambda)


@compiled
def explained_variance(values: np.ndarray, targets: np.ndarray) -> float:
    """As SB3 logs it; compiled, since NumPy's variance takes longer than a small update does."""
    errors = np.empty(len(targets))
    for step in range(len(targets)):
        errors[step] = targets[step] - values[step]
    spread = mean_and_scatter(targets)[1]
    return np.nan if spread == 0 else 1 - mean_and_scatter(errors)[1] / spread


@compiled
def n_step_returns(
    rewards: np.ndarray, lengths: np.ndarray, terminated: np.ndarray, gamma: float, n_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each window, Σ_{k<m} γ^k r_k and the discount γ^m of its bootstrap, with m = min(n_steps, length).

    The discount is 0 if step m ended the episode.
    """
    returns, discounts = np.empty(len(lengths)), np.empty(len(lengths))
    for row in range(len(lengths)):
        returns[row], discounts[row] = 0.0, 1.0
        for step in range(min(n_steps, lengths[row])):
            returns[row] += discounts[row] * rewards[row, step]
            discounts[row] *= gamma
        if terminated[row] and lengths[row] <= n_steps:
            discounts[row] = 0.0
    return returns, discounts


@inlined
def trace_coefficient(trace: int, target: float, behavior: float, trace_lambda: float) -> float:
    """The coefficient c of a step, from the probabilities π and μ of its action (Munos et al. 2016, table 1).

    :param trace: an index into `TRACES`.
    """
    ratio = target / behavior
    return (trace_lambda * min(1.0, ratio), trace_lambda * target, ratio, trace_lambda)[trace]


@compiled
def _trace_coefficients(trace: int, target: np.ndarray, behavior: np.ndarray, trace_lambda: float) -> np.ndarray:
    coefficients = np.empty_like(target)
    for index in np.ndindex(target.shape):
        chances = np.float64(target[index]), np.float64(behavior[index])
        coefficients[index] = trace_coefficient(trace, chances[0], chances[1], trace_lambda)
    return coefficients


def trace_coefficients(trace: str, target: np.ndarray, behavior: np.ndarray, trace_lambda: float) -> np.ndarray:
    if trace not in TRACES:
        raise ValueError(f"trace must be one of {TRACES}, not {trace!r}")
    return _trace_coefficients(TRACES.index(trace), target, behavior, float(trace_lambda))


@inlined
def retraced_value(expected: float, trace: float, target: float, q_value: float) -> float:
    """What a step's state is worth to the step before it: E_π Q(s,·) + c(Y − Q(s,a))."""
    return expected + trace * (target - q_value)


@compiled
def retrace_targets(
    rewards: np.ndarray,
    next_values: np.ndarray,
    next_q_values: np.ndarray,
    next_traces: np.ndarray,
    lengths: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
) -> np.ndarray:
    """Y_t = r_t + γ[E_π Q(s_{t+1},·) + c_{t+1}(Y_{t+1} − Q(s_{t+1},a_{t+1}))] for each step of each window.

    :param next_values: `[B, n]`, E_π Q(s_{t+1},·).
    :param next_q_values: `[B, n − 1]`, Q(s_{t+1},a_{t+1}).
    :param next_traces: `[B, n − 1]`, c_{t+1}.
    """
    targets = np.zeros(rewards.shape)
    for row in range(len(lengths)):
        last = lengths[row] - 1
        targets[row, last] = rewards[row, last] + (0.0 if terminated[row] else gamma * next_values[row, last])
        for step in range(last - 1, -1, -1):
            following = next_values[row, step], next_traces[row, step], targets[row, step + 1], next_q_values[row, step]
            targets[row, step] = rewards[row, step] + gamma * retraced_value(*following)
    return targets
