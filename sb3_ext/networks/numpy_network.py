"""The fast path: a stack of recognised layers, run in NumPy on the module's own memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ext.networks.network import Network, Observations, Tape
from sb3_ext.networks.numpy_layers import Layer
from sb3_ext.networks.parameters import ParameterVector

Encoder = Callable[[Any], np.ndarray]


class NumpyTape(Tape):
    def __init__(self, features: np.ndarray, layers: list[Layer], parameters: ParameterVector) -> None:
        self.parameters = parameters
        self._steps = []
        for layer in layers:
            inputs, features = features, layer.forward(features)
            self._steps.append((layer, inputs, features))
        self.outputs = features

    @property
    def last_inputs(self) -> np.ndarray:
        return self._steps[-1][1]

    def backward(self, output_gradient: np.ndarray, to_inputs: bool = False) -> Any:
        """With `to_inputs`, also returns the gradient in the inputs."""
        gradient = np.ascontiguousarray(output_gradient, np.float32).reshape(self.outputs.shape)
        for layer, inputs, outputs in self._steps[:0:-1]:
            layer.store_weight_gradient(inputs, gradient)
            gradient = layer.input_gradient(inputs, outputs, gradient)
        first_layer, inputs, outputs = self._steps[0]
        first_layer.store_weight_gradient(inputs, gradient)
        return first_layer.input_gradient(inputs, outputs, gradient) if to_inputs else None

    def squared_gradient_norms(self, gradient: np.ndarray) -> np.ndarray:
        norms, gradient = np.zeros(len(gradient)), np.ascontiguousarray(gradient, np.float32)
        for depth, (layer, inputs, outputs) in list(enumerate(self._steps))[::-1]:
            norms += layer.squared_gradient_norms(inputs, gradient)
            gradient = layer.input_gradient(inputs, outputs, gradient) if depth else gradient
        return norms

    def push_forward(self, direction: np.ndarray) -> np.ndarray:
        direction = direction.astype(np.float32, copy=False)
        change = None
        for layer, inputs, outputs in self._steps:
            change = layer.push_forward(inputs, outputs, change, direction)
        assert change is not None
        return change


class NumpyNetwork(Network):
    """:param trunk_depth: how many of the layers belong to the features extractor."""

    def __init__(self, encode: Encoder, layers: list[Layer], parameters: ParameterVector, trunk_depth: int = 0) -> None:
        self._encode, self._layers, self.parameters, self.trunk_depth = encode, layers, parameters, trunk_depth

    def _noisy_layers(self) -> list[Layer]:
        return [layer.with_noise() for layer in self._layers]

    def __call__(self, observations: Observations, noisy: bool = False) -> np.ndarray:
        features = self._encode(observations)
        for layer in self._noisy_layers() if noisy else self._layers:
            features = layer.forward(features)
        return features

    def record(self, observations: Observations, noisy: bool = False) -> NumpyTape:
        return NumpyTape(self._encode(observations), self._noisy_layers() if noisy else self._layers, self.parameters)

    def squared_gradient_norms(self, observations: Observations, output_gradient: np.ndarray) -> np.ndarray:
        return self.record(observations).squared_gradient_norms(output_gradient)

    def record_trunk(self, observations: Observations) -> NumpyTape:
        return NumpyTape(self._encode(observations), self._layers[: self.trunk_depth], self.parameters)

    def record_head(self, features: np.ndarray) -> NumpyTape:
        return NumpyTape(features, self._layers[self.trunk_depth :], self.parameters)
