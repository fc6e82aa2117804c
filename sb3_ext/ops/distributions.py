"""Action distributions, as functions of a network's `[N, K]` outputs, with their derivatives in those outputs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
from scipy.special import expit, log_expit

from sb3_ext.ops.exploration import draw
from sb3_ext.ops.jit import compiled, vectorized

LinearMap = Callable[[np.ndarray], np.ndarray]
#: The logit of an illegal action. Its probability is exactly 0, but unlike with −∞, so is 0·log 0.
FORBIDDEN = np.float32(-1e12)


@compiled
def _less_greatest(rows: np.ndarray) -> np.ndarray:
    """NumPy is slow to reduce a short last axis, and Numba is slow at `exp`, so the two take turns."""
    shifted = np.empty(rows.shape, rows.dtype)
    for row in range(rows.shape[0]):
        greatest = rows[row, 0]
        for column in range(rows.shape[1]):
            greatest = max(greatest, rows[row, column])
        for column in range(rows.shape[1]):
            shifted[row, column] = rows[row, column] - greatest
    return shifted


@vectorized
def _normalize(weights: np.ndarray, logs: np.ndarray | None) -> None:
    """Make each row of `weights` sum to 1 or, given their `logs`, make those the logs of such a row."""
    for row in range(weights.shape[0]):
        total = weights[row, 0]
        for column in range(1, weights.shape[1]):
            total += weights[row, column]
        if logs is None:
            for column in range(weights.shape[1]):
                weights[row, column] /= total
        else:
            log_total = np.log(total)
            for column in range(weights.shape[1]):
                logs[row, column] -= log_total


def _shifted(logits: np.ndarray) -> np.ndarray:
    rows = logits.reshape(-1, logits.shape[-1])
    return _less_greatest(np.ascontiguousarray(rows, None if rows.dtype.kind == "f" else float))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    _normalize(np.exp(shifted := _shifted(logits)), shifted)
    return shifted.reshape(logits.shape)


def softmax(logits: np.ndarray) -> np.ndarray:
    _normalize(weights := np.exp(_shifted(logits)), None)
    return weights.reshape(logits.shape)


@compiled
def _draw_from_logits(logits: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    weights = _less_greatest(logits)
    for row in range(weights.shape[0]):
        for column in range(weights.shape[1]):
            weights[row, column] = math.exp(weights[row, column])
    _normalize(weights, None)
    return draw(weights, uniforms)[0]


@compiled
def _entries(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    entries = np.empty(len(rows), rows.dtype)
    for row in range(len(rows)):
        entries[row] = rows[row, columns[row]]
    return entries


@compiled
def _one_hot_less(probabilities: np.ndarray, actions: np.ndarray) -> np.ndarray:
    result = -probabilities
    for row in range(len(actions)):
        result[row, actions[row]] += 1
    return result


class Distribution(ABC):
    """Draws come from NumPy's global generator, which SB3 seeds."""

    def masked(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """The outputs of the distribution over the legal actions. Every derivative below is 0 at the illegal ones."""
        return outputs if masks is None else np.where(masks, outputs, FORBIDDEN)

    @abstractmethod
    def sample(self, outputs: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def mode(self, outputs: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """`[N]`."""

    @abstractmethod
    def score(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """`[N, K]`, the gradient of `log_prob`."""

    @abstractmethod
    def entropy(self, outputs: np.ndarray) -> np.ndarray:
        """`[N]`."""

    @abstractmethod
    def entropy_gradient(self, outputs: np.ndarray) -> np.ndarray:
        """`[N, K]`."""

    @abstractmethod
    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """`[N]`, KL(old ‖ new)."""

    @abstractmethod
    def kl_gradient(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """`[N, K]`, the gradient of `kl` in `new`."""

    @abstractmethod
    def fisher(self, outputs: np.ndarray) -> LinearMap:
        """The map that multiplies each row of an `[N, K]` array by that row's Fisher matrix E[score scoreᵀ]."""


class Categorical(Distribution):
    """Outputs are logits; actions are `[N]`."""

    def sample(self, outputs: np.ndarray) -> np.ndarray:
        return _draw_from_logits(np.ascontiguousarray(outputs), np.random.random(len(outputs)))

    def mode(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.argmax(1)

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return _entries(log_softmax(outputs), actions)

    def score(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return _one_hot_less(softmax(outputs), actions)

    def entropy(self, outputs: np.ndarray) -> np.ndarray:
        log_probs = log_softmax(outputs)
        return -(np.exp(log_probs) * log_probs).sum(1)

    def entropy_gradient(self, outputs: np.ndarray) -> np.ndarray:
        return -self.fisher(outputs)(log_softmax(outputs))

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        log_probs = log_softmax(old)
        return (np.exp(log_probs) * (log_probs - log_softmax(new))).sum(1)

    def kl_gradient(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return softmax(new) - softmax(old)

    def fisher(self, outputs: np.ndarray) -> LinearMap:
        probs = softmax(outputs)
        return lambda vectors: probs * (vectors - np.einsum("nk,nk->n", probs, vectors)[:, None])


class MultiCategorical(Distribution):
    """Independent choices whose logits lie side by side; actions are `[N, len(sizes)]`."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._columns = [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]
        self._choice = Categorical()

    def _split(self, outputs: np.ndarray) -> list[np.ndarray]:
        return [outputs[:, columns] for columns in self._columns]

    def sample(self, outputs: np.ndarray) -> np.ndarray:
        return np.column_stack(list(map(self._choice.sample, self._split(outputs))))

    def mode(self, outputs: np.ndarray) -> np.ndarray:
        return np.column_stack(list(map(self._choice.mode, self._split(outputs))))

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.sum(list(map(self._choice.log_prob, self._split(outputs), actions.T)), axis=0)

    def score(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return np.hstack(list(map(self._choice.score, self._split(outputs), actions.T)))

    def entropy(self, outputs: np.ndarray) -> np.ndarray:
        return np.sum(list(map(self._choice.entropy, self._split(outputs))), axis=0)

    def entropy_gradient(self, outputs: np.ndarray) -> np.ndarray:
        return np.hstack(list(map(self._choice.entropy_gradient, self._split(outputs))))

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.sum(list(map(self._choice.kl, self._split(old), self._split(new))), axis=0)

    def kl_gradient(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.hstack(list(map(self._choice.kl_gradient, self._split(old), self._split(new))))

    def fisher(self, outputs: np.ndarray) -> LinearMap:
        blocks = list(map(self._choice.fisher, self._split(outputs)))
        return lambda vectors: np.hstack(
            [block(part) for block, part in zip(blocks, self._split(vectors), strict=True)]
        )


class Bernoulli(Distribution):
    """Independent bits; outputs are their logits. A mask says of each bit whether 0 is legal, and whether 1 is."""

    def masked(self, outputs: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if masks is None:
            return outputs
        return np.where(masks[:, 1::2], np.where(masks[:, ::2], outputs, -FORBIDDEN), FORBIDDEN)

    def sample(self, outputs: np.ndarray) -> np.ndarray:
        return (np.random.random(outputs.shape) < expit(outputs)).astype(np.int8)

    def mode(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > 0).astype(np.int8)

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return log_expit(np.where(actions, outputs, -outputs)).sum(1)

    def score(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return actions - expit(outputs)

    def entropy(self, outputs: np.ndarray) -> np.ndarray:
        return -(expit(outputs) * outputs + log_expit(-outputs)).sum(1)

    def entropy_gradient(self, outputs: np.ndarray) -> np.ndarray:
        return -self.fisher(outputs)(outputs)

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return (expit(old) * (old - new) + log_expit(-old) - log_expit(-new)).sum(1)

    def kl_gradient(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return expit(new) - expit(old)

    def fisher(self, outputs: np.ndarray) -> LinearMap:
        variances = expit(outputs) * expit(-outputs)
        return lambda vectors: variances * vectors


class Gaussian(Distribution):
    """Independent normals; outputs are the means and then the log standard deviations."""

    @staticmethod
    def _split(outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = outputs.shape[1] // 2
        return outputs[:, :size], outputs[:, size:]

    def sample(self, outputs: np.ndarray) -> np.ndarray:
        mean, log_std = self._split(outputs)
        return mean + np.exp(log_std) * np.random.standard_normal(mean.shape).astype(mean.dtype)

    def mode(self, outputs: np.ndarray) -> np.ndarray:
        return self._split(outputs)[0]

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, log_std = self._split(outputs)
        return -(0.5 * ((actions - mean) * np.exp(-log_std)) ** 2 + log_std + 0.5 * np.log(2 * np.pi)).sum(1)

    def score(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, log_std = self._split(outputs)
        inverse_std = np.exp(-log_std)
        deviations = (actions - mean) * inverse_std
        return np.hstack([deviations * inverse_std, deviations**2 - 1])

    def entropy(self, outputs: np.ndarray) -> np.ndarray:
        return (self._split(outputs)[1] + 0.5 * np.log(2 * np.pi * np.e)).sum(1)

    def entropy_gradient(self, outputs: np.ndarray) -> np.ndarray:
        mean, log_std = self._split(outputs)
        return np.hstack([np.zeros_like(mean), np.ones_like(log_std)])

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        (old_mean, old_log_std), (mean, log_std) = self._split(old), self._split(new)
        spread = (np.exp(2 * old_log_std) + (mean - old_mean) ** 2) * np.exp(-2 * log_std)
        return (log_std - old_log_std + 0.5 * (spread - 1)).sum(1)

    def kl_gradient(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        (old_mean, old_log_std), (mean, log_std) = self._split(old), self._split(new)
        shift, precision = mean - old_mean, np.exp(-2 * log_std)
        return np.hstack([shift * precision, 1 - (np.exp(2 * old_log_std) + shift**2) * precision])

    def fisher(self, outputs: np.ndarray) -> LinearMap:
        log_std = self._split(outputs)[1]
        diagonal = np.hstack([np.exp(-2 * log_std), np.full_like(log_std, 2)])
        return lambda vectors: diagonal * vectors
