"""What a Q-network's outputs mean: one value an action, or a distribution of return an action."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch as th

from sb3_ext.ops.categorical import project
from sb3_ext.ops.distributions import softmax
from sb3_ext.ops.value_losses import cross_entropy, huber_loss


class Head(ABC):
    #: The loss is in this power of the values' unit.
    LOSS_DEGREE = 0

    @abstractmethod
    def torch_q_values(self, outputs: th.Tensor, scale: float) -> th.Tensor:
        """`[N, A]` in the env's units."""

    @abstractmethod
    def by_action(self, outputs: np.ndarray) -> np.ndarray:
        """A view of `[N, K]` outputs in which `[row, action]` is one prediction."""

    @abstractmethod
    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        """`[N, A]`."""

    @abstractmethod
    def output_gradient(self, outputs: np.ndarray, q_gradient: np.ndarray) -> np.ndarray:
        """Turn a gradient in the Q-values into one in the outputs."""

    @abstractmethod
    def targets(self, returns: np.ndarray, discounts: np.ndarray, next_predictions: np.ndarray) -> np.ndarray:
        """return + discount·prediction."""

    @abstractmethod
    def loss(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The loss of each sample, and its gradient in the prediction."""

    @abstractmethod
    def errors(self, predictions: np.ndarray, targets: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """How far each prediction is from its target, for its priority."""

    @abstractmethod
    def value_errors(self, gradient: np.ndarray) -> np.ndarray:
        """`[N]`: Q less the mean of its target, read off the loss's `[N, K]` gradient."""


class ScalarHead(Head):
    LOSS_DEGREE = 2

    def __init__(self, agent: Any) -> None:
        self._agent = agent

    def torch_q_values(self, outputs: th.Tensor, scale: float) -> th.Tensor:
        return outputs * scale

    def by_action(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def output_gradient(self, outputs: np.ndarray, q_gradient: np.ndarray) -> np.ndarray:
        return q_gradient

    def targets(self, returns: np.ndarray, discounts: np.ndarray, next_predictions: np.ndarray) -> np.ndarray:
        return returns + discounts * next_predictions

    def loss(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return huber_loss(predictions - targets, float(self._agent.huber_delta or math.inf))

    def errors(self, predictions: np.ndarray, targets: np.ndarray, losses: np.ndarray) -> np.ndarray:
        return np.abs(predictions - targets)

    def value_errors(self, gradient: np.ndarray) -> np.ndarray:
        return gradient.sum(1)


class CategoricalHead(Head):
    """C51: logits over `atoms` for each action."""

    def __init__(self, atoms: np.ndarray) -> None:
        self.atoms = atoms.astype(np.float32)

    def torch_q_values(self, outputs: th.Tensor, scale: float) -> th.Tensor:
        return outputs.unflatten(1, (-1, len(self.atoms))).softmax(2) @ outputs.new_tensor(self.atoms * scale)

    def by_action(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.reshape(len(outputs), -1, len(self.atoms))

    def q_values(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs.reshape(-1, len(self.atoms))).dot(self.atoms).reshape(len(outputs), -1)

    def output_gradient(self, outputs: np.ndarray, q_gradient: np.ndarray) -> np.ndarray:
        probabilities = softmax(self.by_action(outputs))
        slopes = probabilities * (self.atoms - (probabilities @ self.atoms)[..., None])
        return (slopes * q_gradient[..., None]).reshape(outputs.shape)

    def targets(self, returns: np.ndarray, discounts: np.ndarray, next_predictions: np.ndarray) -> np.ndarray:
        return project(softmax(next_predictions), returns, discounts, self.atoms)

    def loss(self, predictions: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return cross_entropy(predictions, targets)

    def errors(self, predictions: np.ndarray, targets: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """The KL divergence: the cross-entropy less the entropy of the target."""
        return np.maximum(losses + np.einsum("bk,bk->b", targets, np.log(targets + 1e-30)), 0)

    def value_errors(self, gradient: np.ndarray) -> np.ndarray:
        return self.by_action(gradient).dot(self.atoms).sum(1)
