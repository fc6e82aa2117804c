"""Losses of the DQN family. Each gives one loss a sample, and its gradient in the predictions."""

import numpy as np

from sb3_ext.ops.distributions import log_softmax
from sb3_ext.ops.exploration import greedy
from sb3_ext.ops.jit import compiled


@compiled
def huber_loss(errors: np.ndarray, delta: float) -> tuple[np.ndarray, np.ndarray]:
    """Of prediction − target: ½·error² within ±delta, which may be infinite, and linear beyond."""
    slopes = np.minimum(np.maximum(errors, -delta), delta)
    return slopes * (errors - 0.5 * slopes), slopes


def cross_entropy(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """−Σ_k target_k log softmax(logits)_k, for `[B, K]` logits and target distributions."""
    log_probs = log_softmax(logits)
    return -np.einsum("bk,bk->b", targets, log_probs), np.exp(log_probs) - targets


@compiled
def margin_loss(
    q_values: np.ndarray, expert_actions: np.ndarray, masks: np.ndarray | None, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """max_a[Q(s,a) + margin·1(a≠a_E)] − Q(s,a_E), over the legal actions (Hester et al. 2018)."""
    losses = np.zeros(len(q_values))
    gradient = np.zeros(q_values.shape)
    for row, expert in enumerate(expert_actions):
        rival = expert
        for action in range(q_values.shape[1]):
            excess = q_values[row, action] + margin - q_values[row, expert]
            if action != expert and excess > losses[row] and (masks is None or masks[row, action]):
                losses[row], rival = excess, action
        gradient[row, rival] += 1
        gradient[row, expert] -= 1
    return losses, gradient


@compiled
def choice_loss(scores: np.ndarray, actions: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """logsumexp of the legal actions' scores − the taken one's: −log likelihood of logits, and CQL's penalty on Q."""
    losses, gradient = np.empty(len(scores)), np.zeros(scores.shape, np.float32)
    for row, best in enumerate(greedy(scores, masks)):
        total = 0.0
        for action in range(scores.shape[1]):
            if masks is None or masks[row, action]:
                gradient[row, action] = np.exp(scores[row, action] - scores[row, best])
                total += gradient[row, action]
        for action in range(scores.shape[1]):
            gradient[row, action] /= total
        gradient[row, actions[row]] -= 1
        losses[row] = np.log(total) + scores[row, best] - scores[row, actions[row]]
    return losses, gradient
