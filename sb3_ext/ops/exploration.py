"""Greedy and ε-greedy choice from `[N, A]` action values. `masks` is `[N, A]`, true where legal, or None."""

import numpy as np

from sb3_ext.ops.jit import compiled


@compiled
def greedy(q_values: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    """The first best legal action of each row."""
    actions = np.empty(len(q_values), np.int64)
    for row in range(len(q_values)):
        actions[row] = -1
        for action in range(q_values.shape[1]):
            legal = masks is None or masks[row, action]
            if legal and (actions[row] < 0 or q_values[row, action] > q_values[row, actions[row]]):
                actions[row] = action
    return actions


@compiled
def epsilon_greedy_probabilities(q_values: np.ndarray, masks: np.ndarray | None, epsilon: float) -> np.ndarray:
    """ε spread evenly over the legal actions, and the rest on the greedy one."""
    probabilities = np.empty(q_values.shape)
    for row, action in enumerate(greedy(q_values, masks)):
        n_legal = 0
        for other in range(q_values.shape[1]):
            n_legal += masks is None or masks[row, other]
        for other in range(q_values.shape[1]):
            probabilities[row, other] = epsilon / n_legal if masks is None or masks[row, other] else 0.0
        probabilities[row, action] += 1 - epsilon
    return probabilities


@compiled
def draw(probabilities: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One action a row, by one number in [0, 1) a row, and the probability that each had."""
    actions, chances = np.empty(len(uniforms), np.int64), np.empty(len(uniforms))
    for row in range(len(uniforms)):
        left, actions[row], chances[row] = uniforms[row], 0, 0.0
        for action in range(probabilities.shape[1]):
            if probabilities[row, action] > 0 and left >= 0:
                actions[row], chances[row] = action, probabilities[row, action]
                left -= probabilities[row, action]
    return actions, chances


@compiled
def draw_epsilon_greedy(
    q_values: np.ndarray, masks: np.ndarray | None, epsilon: float, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return draw(epsilon_greedy_probabilities(q_values, masks, epsilon), uniforms)


@compiled
def supported(logits: np.ndarray, masks: np.ndarray | None, support: float) -> np.ndarray:
    """The legal actions that are at least `support` times as likely as the likeliest legal one."""
    kept, gap = np.empty(logits.shape, np.bool_), np.log(support) if support else -np.inf
    for row, likeliest in enumerate(greedy(logits, masks)):
        for action in range(logits.shape[1]):
            legal = masks is None or masks[row, action]
            kept[row, action] = legal and logits[row, action] - logits[row, likeliest] >= gap
    return kept
