"""One clipped step of the user's optimizer, with a fused path for plain Adam on the CPU."""

import math
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch as th

from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.ops.jit import vectorized


@vectorized
def _adam(
    values: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    steps: np.ndarray,
    learning_rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
) -> None:
    steps += 1
    count = np.float64(steps[0])
    step_size, unbias = np.float32(learning_rate / (1 - beta1**count)), np.float32(1 / math.sqrt(1 - beta2**count))
    mean_rate, square_rate, offset = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(epsilon)
    # The moments of a dead unit decay into denormal numbers, which many processors handle very slowly.
    tiny, zero = np.float32(1e-30), np.float32(0)
    for index in range(len(values)):
        mean = means[index] + mean_rate * (gradient[index] - means[index])
        square = squares[index] + square_rate * (gradient[index] * gradient[index] - squares[index])
        means[index] = mean if abs(mean) > tiny else zero
        squares[index] = square if square > tiny else zero
        values[index] -= step_size * mean / (np.sqrt(square) * unbias + offset)


class _AdamState:
    """Adam's own state for one vector, moved into flat blocks. It stays in the optimizer, and is saved with it."""

    def __init__(self, optimizer: th.optim.Optimizer, vector: ParameterVector) -> None:
        means, squares, steps = vector.zeros(), vector.zeros(), th.zeros(len(vector.tensors))
        members = set(map(id, optimizer.param_groups[0]["params"]))
        self.usable = vector.on_cpu and all(id(parameter) in members for parameter in vector.tensors)
        if self.usable:
            for parameter, *views in zip(
                vector.tensors, steps, vector.split(means), vector.split(squares), strict=True
            ):
                state = optimizer.state[parameter]
                for key, view in zip(("step", "exp_avg", "exp_avg_sq"), views, strict=True):
                    state[key] = view.copy_(state[key]) if key in state else view
            self.usable = bool((steps == steps[0]).all())
            self.arrays = means.numpy(), squares.numpy(), steps.numpy()
        self._table, self._size = optimizer.state, len(optimizer.state)

    def belongs_to(self, optimizer: th.optim.Optimizer) -> bool:
        """False once the optimizer was replaced, or its state loaded or cleared."""
        return optimizer.state is self._table and len(optimizer.state) >= self._size


_adam_states: WeakKeyDictionary[ParameterVector, _AdamState] = WeakKeyDictionary()


def _adam_state(optimizer: th.optim.Optimizer, vector: ParameterVector) -> _AdamState:
    state = _adam_states.get(vector)
    if state is None or not state.belongs_to(optimizer):
        state = _adam_states[vector] = _AdamState(optimizer, vector)
    return state


def _is_plain_adam(optimizer: th.optim.Optimizer) -> bool:
    group = optimizer.param_groups[0]
    return (
        type(optimizer) is th.optim.Adam
        and len(optimizer.param_groups) == 1
        and not (group["weight_decay"] or group["amsgrad"] or group["maximize"])
        and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        and "step" not in vars(optimizer)
    )


def descend(optimizer: th.optim.Optimizer, vectors: Sequence[ParameterVector], max_norm: float | None) -> float:
    """Step the parameters of `vectors`, and no others, against their gradient. Returns its norm before clipping."""
    vectors = [vector for vector in vectors if vector.size]
    norm = math.sqrt(sum(vector.squared_gradient_norm() for vector in vectors))
    if not math.isfinite(norm):
        raise ValueError("Training diverged: the gradient is NaN or infinite. The weights are as before this update.")
    if max_norm is not None and norm > max_norm:
        for vector in vectors:
            vector.gradient *= max_norm / (norm + 1e-6)

    if _is_plain_adam(optimizer):
        states = [_adam_state(optimizer, vector) for vector in vectors]
        if all(state.usable for state in states):
            group = optimizer.param_groups[0]
            for vector, state in zip(vectors, states, strict=True):
                _adam(vector.values, vector.gradient, *state.arrays, float(group["lr"]), *group["betas"], group["eps"])
            return norm

    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None
    for vector in vectors:
        for parameter, view in zip(vector.tensors, vector.gradient_views, strict=True):
            parameter.grad = view
    optimizer.step()
    return norm
