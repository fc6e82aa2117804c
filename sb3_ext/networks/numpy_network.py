"""The fast path: a stack of recognised layers, run in NumPy on the module's own memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ext.networks.network import Network, Observations, Tape
from sb3_ext.networks.numpy_layers import EPSILON, NORMALIZATION, RELU, TANH, Layer, Linear, normalize_rows
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.ops.activations import tanh
from sb3_ext.ops.jit import vectorized

Encoder = Callable[[Any], np.ndarray]
#: Up to this many multiplications, one compiled call for a stack of layers is quicker than BLAS for each.
SMALL_WORK = 40_000
_PLAIN, _RELU, _TANH = range(3)


@vectorized
def _run_dense(inputs: np.ndarray, values: np.ndarray, plan: np.ndarray, outputs: np.ndarray) -> None:
    """:param plan: for each layer, where its weight and bias start in `values`, the weight's shape, what follows."""
    for row in range(len(inputs)):
        features = inputs[row].copy()
        for weight_start, bias_start, width, size, normalizes, activation in plan:
            if size != len(features):
                raise ValueError("A linear layer's inputs are not as many as it was made for")
            results = np.empty(width, np.float32)
            weights = values[weight_start : weight_start + width * size].reshape(width, size)
            for unit in range(width):
                total = values[bias_start + unit]
                for column in range(size):
                    total += weights[unit, column] * features[column]
                results[unit] = total
            if normalizes:
                results = normalize_rows(results.reshape(1, width), EPSILON)[0][0]
            for unit in range(width if activation == _TANH else 0):
                results[unit] = tanh(results[unit])
            for unit in range(width if activation == _RELU else 0):
                results[unit] = max(results[unit], np.float32(0))
            features = results
        for unit in range(len(features)):
            outputs[row, unit] = features[unit]


def _dense_plan(layers: list[Layer]) -> tuple[np.ndarray, list[Layer]]:
    """For `_run_dense` on the first layers, as far as they suit it; and the layers after those."""
    plan, rest = [], list(layers)
    while rest and isinstance(rest[0], Linear) and hasattr(rest[0], "weight_span"):
        layer: Any = rest.pop(0)
        rest = rest[(normalizes := rest[:1] == [NORMALIZATION]) :]
        activation = {id(RELU): _RELU, id(TANH): _TANH}.get(id(rest[0]) if rest else 0, _PLAIN)
        plan.append((layer.weight_span.start, layer.bias_span.start, *layer.weight.shape, normalizes, activation))
        rest = rest[activation != _PLAIN :]
    return np.array(plan, np.int64), rest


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
        self._plan, self._after_plan = _dense_plan(layers)
        self._most_planned_rows = SMALL_WORK // parameters.size if len(self._plan) else 0

    def _noisy_layers(self) -> list[Layer]:
        return [layer.with_noise() for layer in self._layers]

    def __call__(self, observations: Observations, noisy: bool = False) -> np.ndarray:
        features, layers = self._encode(observations), self._noisy_layers() if noisy else self._layers
        if len(features) <= self._most_planned_rows and not noisy:
            inputs, features, layers = features, np.empty((len(features), self._plan[-1, 2]), "f"), self._after_plan
            _run_dense(inputs, self.parameters.values, self._plan, features)
        for layer in layers:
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
