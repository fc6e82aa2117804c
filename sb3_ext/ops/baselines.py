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


def mean_terms(weights: Sequence[np.ndarray]) -> np.ndarray:
    """b = the mean of W over all steps, from the `[T]` weights of each episode."""
    return np.array([[episode.sum() for episode in weights], [len(episode) for episode in weights]], dtype=np.float64)


def timestep_terms(weights: Sequence[np.ndarray]) -> np.ndarray:
    """b_t = the mean of W_t over the episodes that reach step t."""
    terms = np.zeros((2, len(weights), max(map(len, weights))))
    for row, episode in enumerate(weights):
        terms[0, row, : len(episode)] = episode
        terms[1, row, : len(episode)] = 1
    return terms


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
