"""Importance sampling for policy gradients. Products of ratios are formed as sums of logarithms."""

import numpy as np

from sb3_ext.ops.returns import discounted_sums, first_steps

ESTIMATORS = ("per_decision", "trajectory", "prefix", "one_step")
#: Beyond e to this power, all of a batch's ratios are scaled down together, so that gradients stay within float32.
LARGEST_LOG_RATIO = 20.0


def importance_ratios(estimator: str, log_ratios: np.ndarray, ends: np.ndarray, max_ratio: float | None) -> np.ndarray:
    """For each step of a rollout: ρ_t (`one_step`), Π_t ρ_t (`trajectory`), or else Π_{j≤t} ρ_j."""
    logs = log_ratios.astype(np.float64)
    if estimator != "one_step":
        from_here = discounted_sums(logs, ends, 1.0)
        whole = from_here[first_steps(ends)]
        logs = whole if estimator == "trajectory" else whole - from_here + logs
    if max_ratio is not None:
        logs = np.minimum(logs, np.log(max_ratio))
    return np.exp(logs - max(logs.max() - LARGEST_LOG_RATIO, 0))


def per_decision_returns(
    ratios: np.ndarray, rewards: np.ndarray, ends: np.ndarray, gamma: float, reward_to_go: bool
) -> np.ndarray:
    """Σ_{k≥t} (Π_{j≤k} ρ_j) γ^{k−t} r_k or, for the total return, Σ_k (Π_{j≤max(k,t)} ρ_j) γ^k r_k."""
    to_go = discounted_sums(ratios * rewards, ends, gamma)
    if reward_to_go:
        return to_go
    returns, first = discounted_sums(rewards, ends, gamma), first_steps(ends)
    discounts = gamma ** (np.arange(len(ends)) - first)
    return ratios * (returns[first] - discounts * returns) + discounts * to_go


def effective_sample_size(ratios: np.ndarray) -> float:
    """(Σw)² / Σw², between 1 and the number of samples."""
    scaled = ratios / max(ratios.max(), 1e-300)
    return float(scaled.sum() ** 2 / max(np.square(scaled).sum(), 1))


def acer_gradient(
    policy: np.ndarray,
    behavior: np.ndarray,
    actions: np.ndarray,
    targets: np.ndarray,
    q_values: np.ndarray,
    clip: float,
) -> np.ndarray:
    """ACER's policy gradient in the `[N, A]` probabilities π (Wang et al. 2017, equation 9).

    min(c,ρ_t)·∇log π(a_t)·(Q_ret − V) + Σ_a π(a)[1 − c/ρ(a)]₊·∇log π(a)·(Q(a) − V), where ∇log π(a) is 1/π(a) at a.
    """
    taken, values = (np.arange(len(actions)), actions), np.einsum("na,na->n", policy, q_values)
    gradient = np.maximum(1 - clip * behavior / policy, 0) * (q_values - values[:, None])
    gradient[taken] += np.minimum(clip / policy[taken], 1 / behavior[taken]) * (targets - values)
    return gradient


def trust_region(gradient: np.ndarray, policy: np.ndarray, average_policy: np.ndarray, delta: float) -> np.ndarray:
    """The nearest gradient along which KL(average ‖ π) grows by at most δ, for each row (equation 12)."""
    slopes = -average_policy / policy
    excess = np.maximum(np.einsum("na,na->n", slopes, gradient) - delta, 0) / np.einsum("na,na->n", slopes, slopes)
    return gradient - excess[:, None] * slopes
