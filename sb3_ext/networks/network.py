"""What algorithms may ask of a network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ext.networks.parameters import ParameterVector

Observations = np.ndarray | dict[str, np.ndarray]


def apply(function: Callable[[Any], Any], observations: Any) -> Any:
    if isinstance(observations, dict):
        return {key: function(part) for key, part in observations.items()}
    return function(observations)


def select(observations: Observations, index: Any) -> Any:
    return apply(lambda part: part[index], observations)


class Tape(ABC):
    """One forward pass, kept so that it can be differentiated any number of times until the weights change."""

    outputs: np.ndarray
    parameters: ParameterVector

    @abstractmethod
    def backward(self, output_gradient: np.ndarray) -> None:
        """Set the parameters' gradient to Jᵀ·output_gradient, where J is the Jacobian of the outputs in the weights."""

    @abstractmethod
    def push_forward(self, direction: np.ndarray) -> np.ndarray:
        """J·direction: how the outputs change along a flat direction in the weights."""

    def pull_back(self, output_gradient: np.ndarray) -> np.ndarray:
        """Jᵀ·output_gradient as a new flat array."""
        self.backward(output_gradient)
        return self.parameters.copy_of_gradient()


class Network(ABC):
    """A function from a batch of observations to `[N, K]` outputs. With `noisy`, noisy layers draw fresh noise."""

    parameters: ParameterVector

    @abstractmethod
    def __call__(self, observations: Observations, noisy: bool = False) -> np.ndarray: ...

    @abstractmethod
    def record(self, observations: Observations, noisy: bool = False) -> Tape: ...

    def squared_gradient_norms(self, observations: Observations, output_gradient: np.ndarray) -> np.ndarray:
        """`[N]`: ‖Jᵀ·output_gradient‖² of each row alone."""
        norms = np.zeros(len(output_gradient))
        for row in range(len(norms)):
            self.record(select(observations, slice(row, row + 1))).backward(output_gradient[row])
            norms[row] = self.parameters.squared_gradient_norm()
        return norms
