"""NumPy counterparts of torch layers. They own no weights: they read and write views of the live ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy

import numpy as np
from scipy.special import expit, ndtr
from torch import nn

from sb3_ext.networks import modules
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.ops.activations import tanh
from sb3_ext.ops.jit import vectorized


class Layer(ABC):
    @abstractmethod
    def forward(self, inputs: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray: ...

    def push_forward(
        self, inputs: np.ndarray, outputs: np.ndarray, change: np.ndarray | None, direction: np.ndarray
    ) -> np.ndarray:
        """The change of the outputs, given that of the inputs (None in the first layer) and of the flat weights.

        This form is for a linear map without weights.
        """
        assert change is not None
        return self.forward(change)

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:  # noqa: B027
        """Most layers have no weights."""

    def squared_gradient_norms(self, inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray | float:
        """`[N]`: of the gradient in this layer's weights, for each row alone."""
        return 0.0

    def with_noise(self) -> "Layer":
        return self


@vectorized
def add_to_rows(matrix: np.ndarray, vector: np.ndarray) -> None:
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            matrix[row, column] += vector[column]


@vectorized
def sum_rows(matrix: np.ndarray, total: np.ndarray) -> None:
    total[:] = 0
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            total[column] += matrix[row, column]


class Weighted(Layer):
    """A map that is linear in its inputs and in its weights. Without `parameters`, it only runs forward."""

    def __init__(self, module: nn.Linear | nn.Conv2d | nn.LayerNorm, parameters: ParameterVector | None) -> None:
        assert module.bias is not None
        self.weight, self.bias = module.weight.detach().numpy(), module.bias.detach().numpy()
        if parameters is not None:
            self.weight_gradient, self.bias_gradient = map(parameters.gradient_of, (module.weight, module.bias))
            self.weight_span, self.bias_span = map(parameters.span_of, (module.weight, module.bias))

    @abstractmethod
    def _apply(self, inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray: ...

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return self._apply(inputs, self.weight, self.bias)

    def push_forward(
        self, inputs: np.ndarray, outputs: np.ndarray, change: np.ndarray | None, direction: np.ndarray
    ) -> np.ndarray:
        result = self._apply(inputs, direction[self.weight_span].reshape(self.weight.shape), direction[self.bias_span])
        if change is not None:
            result += self._apply(change, self.weight, None)
        return result


class Linear(Weighted):
    def _apply(self, inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        # BLAS is nearly twice as fast with a large matrix on the left, unless the result is slow to turn round.
        large = weight.size > 1024 * len(inputs) > 1024 * 8 and len(weight) <= 2048
        outputs = weight.dot(inputs.T).T.copy() if large else inputs.dot(weight.T)
        if bias is not None:
            add_to_rows(outputs, bias)
        return outputs

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient.dot(self.weight)

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        gradient.T.dot(inputs, self.weight_gradient)
        sum_rows(gradient, self.bias_gradient)

    def squared_gradient_norms(self, inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return np.einsum("nk,nk->n", gradient, gradient) * (np.einsum("nk,nk->n", inputs, inputs) + 1)


@vectorized
def _scale_by_outer(matrix: np.ndarray, row_scales: np.ndarray, column_scales: np.ndarray, result: np.ndarray) -> None:
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            result[row, column] = matrix[row, column] * row_scales[row] * column_scales[column]


class NoisyLinear(Linear):
    def __init__(self, module: modules.NoisyLinear, parameters: ParameterVector) -> None:
        super().__init__(module, parameters)
        sigmas = (module.weight_sigma, module.bias_sigma)
        self.weight_sigma, self.bias_sigma = (sigma.detach().numpy() for sigma in sigmas)
        self.weight_sigma_gradient, self.bias_sigma_gradient = map(parameters.gradient_of, sigmas)
        self.draw_noise = module.draw_noise
        self.input_noise = np.zeros(module.in_features, np.float32)
        self.output_noise = np.zeros(module.out_features, np.float32)

    def with_noise(self) -> Layer:
        drawn = copy(self)
        drawn.input_noise, drawn.output_noise = self.draw_noise()
        drawn.weight = np.empty_like(self.weight)
        _scale_by_outer(self.weight_sigma, drawn.output_noise, drawn.input_noise, drawn.weight)
        drawn.weight += self.weight
        drawn.bias = self.bias + self.bias_sigma * drawn.output_noise
        return drawn

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        super().store_weight_gradient(inputs, gradient)
        _scale_by_outer(self.weight_gradient, self.output_noise, self.input_noise, self.weight_sigma_gradient)
        np.multiply(self.bias_gradient, self.output_noise, self.bias_sigma_gradient)


class Activation(Layer):
    """An elementwise function, and `chain(inputs, outputs, vector)`, which multiplies a vector by its slope."""

    def __init__(self, function: Callable[[np.ndarray], np.ndarray], chain: Callable[..., np.ndarray]) -> None:
        self.function, self.chain = function, chain

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return self.function(inputs)

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return self.chain(inputs, outputs, gradient)

    def push_forward(
        self, inputs: np.ndarray, outputs: np.ndarray, change: np.ndarray | None, direction: np.ndarray
    ) -> np.ndarray:
        return self.chain(inputs, outputs, change)


@vectorized
def _relu(inputs: np.ndarray) -> np.ndarray:
    outputs = np.empty(inputs.shape, np.float32)
    for index in range(inputs.size):
        outputs.flat[index] = np.float32(0) if inputs.flat[index] < 0 else inputs.flat[index]
    return outputs


@vectorized
def _relu_chain(inputs: np.ndarray, outputs: np.ndarray, vector: np.ndarray) -> np.ndarray:
    result = np.empty(vector.shape, np.float32)
    for index in range(vector.size):
        result.flat[index] = vector.flat[index] * np.float32(outputs.flat[index] > 0)
    return result


@vectorized
def _tanh(inputs: np.ndarray) -> np.ndarray:
    outputs = np.empty(inputs.shape, np.float32)
    for index in range(inputs.size):
        outputs.flat[index] = tanh(inputs.flat[index])
    return outputs


@vectorized
def _tanh_chain(inputs: np.ndarray, outputs: np.ndarray, vector: np.ndarray) -> np.ndarray:
    result = np.empty(vector.shape, np.float32)
    for index in range(vector.size):
        result.flat[index] = vector.flat[index] * (np.float32(1) - outputs.flat[index] * outputs.flat[index])
    return result


@vectorized
def _leaky(inputs: np.ndarray, vector: np.ndarray, leak: np.float32) -> np.ndarray:
    """`vector`, times `leak` where the input is not positive."""
    return vector * ((inputs > 0) + leak * (inputs <= 0))


@vectorized
def _elu(inputs: np.ndarray, exponentials: np.ndarray, alpha: np.float32) -> np.ndarray:
    return np.maximum(inputs, np.float32(0)) + alpha * (exponentials - np.float32(1))


@vectorized
def _elu_chain(inputs: np.ndarray, outputs: np.ndarray, vector: np.ndarray, alpha: np.float32) -> np.ndarray:
    return vector * ((inputs > 0) + (outputs + alpha) * (inputs <= 0))


RELU, TANH = Activation(_relu, _relu_chain), Activation(_tanh, _tanh_chain)


def activation(module: nn.Module) -> Activation | None:
    """The counterpart of an activation, or None if `module` is not one that we know."""
    if type(module) is nn.ReLU:
        return RELU
    if type(module) is nn.Tanh:
        return TANH
    if type(module) is nn.LeakyReLU:
        leak = np.float32(module.negative_slope)
        return Activation(lambda x: _leaky(x, x, leak), lambda x, y, v: _leaky(x, v, leak))
    if type(module) is nn.ELU:
        alpha = np.float32(module.alpha)
        # Only NumPy's `exp` uses SIMD on every processor: its `expm1`, and Numba's `exp`, take several times as long.
        return Activation(lambda x: _elu(x, np.exp(x - _relu(x)), alpha), lambda x, y, v: _elu_chain(x, y, v, alpha))
    if type(module) is nn.GELU and module.approximate == "none":
        return Activation(
            lambda x: x * ndtr(x), lambda x, y, v: v * (ndtr(x) + x * np.exp(-x * x / 2) / math.sqrt(math.tau))
        )
    if type(module) is nn.Sigmoid:
        return Activation(expit, lambda x, y, v: v * y * (1 - y))
    if type(module) is nn.SiLU:
        return Activation(lambda x: x * expit(x), lambda x, y, v: v * (y + expit(x) * (1 - y)))
    return None


@vectorized
def normalize_rows(inputs: np.ndarray, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
    """Each row with mean 0 and variance 1, and the gains that did that."""
    outputs, gains = np.empty(inputs.shape, np.float32), np.empty(len(inputs), np.float32)
    width = np.float32(inputs.shape[1])
    for row in range(len(inputs)):
        total = squares = np.float32(0)
        for column in range(inputs.shape[1]):
            total += inputs[row, column]
        mean = total / width
        for column in range(inputs.shape[1]):
            squares += (inputs[row, column] - mean) * (inputs[row, column] - mean)
        gains[row] = gain = np.float32(1 / math.sqrt(squares / width + epsilon))
        for column in range(inputs.shape[1]):
            outputs[row, column] = (inputs[row, column] - mean) * gain
    return outputs, gains


@vectorized
def _normalization_chain(inputs: np.ndarray, vector: np.ndarray, epsilon: float) -> np.ndarray:
    """Multiplies by the Jacobian, which is symmetric."""
    (normal, gains), width = normalize_rows(inputs, epsilon), np.float32(inputs.shape[1])
    for row in range(len(inputs)):
        total = along = np.float32(0)
        for column in range(inputs.shape[1]):
            total += vector[row, column]
            along += vector[row, column] * normal[row, column]
        total, along, gain = total / width, along / width, gains[row]
        for column in range(inputs.shape[1]):
            normal[row, column] = (vector[row, column] - total - normal[row, column] * along) * gain
    return normal


def normalization(epsilon: float) -> Activation:
    """A LayerNorm without its weights."""
    return Activation(lambda x: normalize_rows(x, epsilon)[0], lambda x, y, v: _normalization_chain(x, v, epsilon))


EPSILON = 1e-5
NORMALIZATION = normalization(EPSILON)


class Affine(Weighted):
    """A LayerNorm's weights."""

    def _apply(self, inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        outputs = inputs * weight
        if bias is not None:
            add_to_rows(outputs, bias)
        return outputs

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient * self.weight

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        sum_rows(gradient * inputs, self.weight_gradient)
        sum_rows(gradient, self.bias_gradient)

    def squared_gradient_norms(self, inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return np.einsum("nk,nk->n", gradient * gradient, inputs * inputs + 1)


@vectorized
def _combine_streams(streams: np.ndarray) -> np.ndarray:
    size, n_actions, n_atoms = streams.shape[0], streams.shape[1] - 1, streams.shape[2]
    combined, totals = np.empty((size, n_actions, n_atoms), np.float32), np.empty(n_atoms, np.float32)
    for row in range(size):
        sum_rows(streams[row, 1:], totals)
        for atom in range(n_atoms):
            totals[atom] = streams[row, 0, atom] - totals[atom] / np.float32(n_actions)
        for action in range(n_actions):
            for atom in range(n_atoms):
                combined[row, action, atom] = streams[row, 1 + action, atom] + totals[atom]
    return combined


@vectorized
def _stream_gradients(gradient: np.ndarray) -> np.ndarray:
    size, n_actions, n_atoms = gradient.shape
    streams, share = np.empty((size, 1 + n_actions, n_atoms), np.float32), np.float32(1 / n_actions)
    for row in range(size):
        totals = streams[row, 0]
        sum_rows(gradient[row], totals)
        for action in range(n_actions):
            for atom in range(n_atoms):
                streams[row, 1 + action, atom] = gradient[row, action, atom] - totals[atom] * share
    return streams


class Dueling(Layer):
    def __init__(self, module: modules.Dueling) -> None:
        self.n_actions = module.n_actions

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return _combine_streams(inputs.reshape(len(inputs), 1 + self.n_actions, -1)).reshape(len(inputs), -1)

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return _stream_gradients(gradient.reshape(len(inputs), self.n_actions, -1)).reshape(inputs.shape)


class AppendLogStd(Layer):
    """Puts a Gaussian policy's log standard deviations, learned or fixed, after the means of each row."""

    def __init__(self, log_std: nn.Parameter, parameters: ParameterVector) -> None:
        self.log_std = log_std.detach().numpy()
        self.span = parameters.span_of(log_std) if log_std.requires_grad else None
        self.parameters = parameters

    @staticmethod
    def _append(rows: np.ndarray, tail: np.ndarray | float) -> np.ndarray:
        size = rows.shape[1]
        joined = np.empty((len(rows), 2 * size), np.float32)
        joined[:, :size], joined[:, size:] = rows, tail
        return joined

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return self._append(inputs, self.log_std)

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient[:, : len(self.log_std)].copy()

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        if self.span is not None:
            self.parameters.gradient[self.span] = gradient[:, len(self.log_std) :].sum(0)

    def squared_gradient_norms(self, inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray | float:
        return 0.0 if self.span is None else np.square(gradient[:, len(self.log_std) :]).sum(1)

    def push_forward(
        self, inputs: np.ndarray, outputs: np.ndarray, change: np.ndarray | None, direction: np.ndarray
    ) -> np.ndarray:
        assert change is not None
        return self._append(change, 0.0 if self.span is None else direction[self.span])


class StateDependentStd(Weighted):
    """gSDE's last layer: the means, then log σ = ½·log(inputs²·exp(2·log_std) + ε). σ does not train the inputs."""

    def __init__(self, means: Linear, log_std: nn.Parameter, epsilon: float, parameters: ParameterVector) -> None:
        self.means, self.epsilon, self.size = means, epsilon, log_std.shape[1]
        self.log_std, self.gradient = log_std.detach().numpy(), parameters.gradient_of(log_std)
        self.span = parameters.span_of(log_std)

    def _apply(self, inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        return self.means._apply(inputs, weight, bias)

    def _terms(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        squares, spreads = inputs * inputs, np.exp(2 * self.log_std)
        return squares, spreads, squares.dot(spreads) + self.epsilon

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return np.concatenate([self.means.forward(inputs), 0.5 * np.log(self._terms(inputs)[2])], axis=1)

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return gradient[:, : self.size].dot(self.means.weight)

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        self.means.store_weight_gradient(inputs, gradient[:, : self.size].copy())
        squares, spreads, variances = self._terms(inputs)
        self.gradient[:] = spreads * squares.T.dot(gradient[:, self.size :] / variances)

    def squared_gradient_norms(self, inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        squares, spreads, variances = self._terms(inputs)
        of_log_std = ((squares**2).dot(spreads**2) * (gradient[:, self.size :] / variances) ** 2).sum(1)
        return self.means.squared_gradient_norms(inputs, gradient[:, : self.size]) + of_log_std

    def push_forward(
        self, inputs: np.ndarray, outputs: np.ndarray, change: np.ndarray | None, direction: np.ndarray
    ) -> np.ndarray:
        squares, spreads, variances = self._terms(inputs)
        of_log_std = squares.dot(spreads * direction[self.span].reshape(spreads.shape)) / variances
        return np.hstack([self.means.push_forward(inputs, outputs, change, direction), of_log_std])
