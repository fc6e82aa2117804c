"""Baselines for REINFORCE (Williams 1992; Peters and Schaal 2008).

Each is a ratio of two sums over episodes. The functions here give each episode's terms as `[2, episodes, ...]`,
numerators first, and `leave_one_out` turns the terms into one baseline an episode.
"""

from collections.abc import Sequence

import numpy as np


def optimal_terms(scores: np.ndarray, weighted_scores: np.ndarray, per_parameter: bool) -> np.ndarray:
    """b = E[g·u] / E[g·g], the constant that minimises the variance of u − b·g.

    :param scores: `[episodes, P]`, g = Σ_t score_t.
    :param weighted_scores: `[episodes, P]`, u = Σ_t score_t·W_t.
    """
    product = "ep,ep->ep" if per_parameter else "ep,ep->e"
    return np.stack([np.einsum(product, scores, other, dtype=np.float64) for other in (weighted_scores, scores)])


def timestep_terms(weights: Sequence[np.ndarray], multipliers: Sequence[np.ndarray]) -> np.ndarray:
    """b_t = the mean of W_t over the episodes that reach step t, from the `[T]` weights of each episode.

    :param multipliers: how much each step counts, which is already in its weight: 1, or its importance ratio. With
        ‖score_t‖² in both, this is the optimal b_t = E[‖score_t‖² W_t] / E[‖score_t‖²].
    """
    terms = np.zeros((2, len(weights), max(map(len, weights))))
    for row, episode in enumerate(zip(weights, multipliers, strict=True)):
        terms[:, row, : len(episode[0])] = episode
    return terms


def mean_terms(weights: Sequence[np.ndarray], multipliers: Sequence[np.ndarray]) -> np.ndarray:
    """b = the mean of W over all steps."""
    return np.array([[episode.sum() for episode in part] for part in (weights, multipliers)], np.float64)


def leave_one_out(terms: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Each episode's baseline from the other episodes alone, so that it adds no bias; 0 where they say nothing.

    :param earlier: `[2, ...]`, sums from earlier batches.
    """
    # Sums from both sides, since subtracting an episode from the total cancels badly when it dominates.
    others = np.repeat(earlier[:, None], terms.shape[1], axis=1)
    others[:, 1:] += np.cumsum(terms[:, :-1], axis=1)
    others[:, :-1] += np.cumsum(terms[:, :0:-1], axis=1)[:, ::-1]
    numerators, denominators = others
    return np.divide(numerators, denominators, out=np.zeros_like(numerators), where=denominators > 0)
