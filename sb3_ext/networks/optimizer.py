"""One clipped step of the user's optimizer, with a fused path for plain Adam, AdamW, RMSprop and SGD on the CPU."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch as th
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.stock import is_stock
from sb3_ext.ops.jit import vectorized

DIVERGED = "Training diverged: the gradient is NaN or overflows. The weights are as before this update."
#: Optimizers square the gradient in single precision.
MAX_GRADIENT_NORM = 1e19
#: Below this rate a step cannot overflow, so its result needs no check.
MAX_FUSED_RATE = 1e6
#: The moments of a dead unit decay into denormal numbers, which many processors handle very slowly.
_TINY = np.float32(1e-30)
_STATE_KEYS: dict[type, tuple[str, ...]] = {
    th.optim.Adam: ("exp_avg", "exp_avg_sq"),
    th.optim.AdamW: ("exp_avg", "exp_avg_sq"),
    th.optim.RMSprop: ("square_avg",),
    th.optim.SGD: ("momentum_buffer",),
}


@vectorized
def _adaptive_step(
    values: np.ndarray,
    gradient: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    steps: np.ndarray,
    learning_rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    corrects_bias: bool,
) -> None:
    """Adam. Without bias correction and with β1 = 0, it is RMSprop."""
    steps += 1
    count = np.float64(steps[0]) if corrects_bias else np.inf
    step_size, unbias = np.float32(learning_rate / (1 - beta1**count)), np.float32(1 / math.sqrt(1 - beta2**count))
    mean_rate, square_rate, offset = np.float32(1 - beta1), np.float32(1 - beta2), np.float32(epsilon)
    for index in range(len(values)):
        mean = means[index] + mean_rate * (gradient[index] - means[index])
        square = squares[index] + square_rate * (gradient[index] * gradient[index] - squares[index])
        means[index] = mean if abs(mean) > _TINY else np.float32(0)
        squares[index] = square if square > _TINY else np.float32(0)
        values[index] -= step_size * mean / (np.sqrt(square) * unbias + offset)


@vectorized
def _momentum_step(
    values: np.ndarray, gradient: np.ndarray, _: np.ndarray, sums: np.ndarray, __: np.ndarray, rate: float, keep: float
) -> None:
    for index in range(len(values)):
        total = np.float32(keep) * sums[index] + gradient[index]
        sums[index] = total if abs(total) > _TINY else np.float32(0)
        values[index] -= np.float32(rate) * total


def _plain_step(values: np.ndarray, gradient: np.ndarray, rate: float) -> None:
    values -= rate * gradient


class _FlatState:
    """The optimizer's state for one vector, moved into flat blocks. It stays in the optimizer, and is saved with it."""

    def __init__(self, optimizer: th.optim.Optimizer, vector: ParameterVector, step: Callable[..., None]) -> None:
        members = set(map(id, optimizer.param_groups[0]["params"]))
        usable = (
            vector.on_cpu
            and vector.dtype == th.float32
            and all(id(parameter) in members for parameter in vector.tensors)
        )
        self.step, self.arrays = step, None
        if usable:
            self.arrays = [] if step is _plain_step else self._flatten(optimizer, vector)
        self._table, self._size = optimizer.state, len(optimizer.state)

    @staticmethod
    def _flatten(optimizer: th.optim.Optimizer, vector: ParameterVector) -> list[np.ndarray] | None:
        """Means, squares and step counts; None if the parameters have had different numbers of steps."""
        states = [optimizer.state[parameter] for parameter in vector.tensors]
        # A loaded count stays on the device that the file was read onto.
        counts = [state.get("step", th.zeros(())).to("cpu", th.float32) for state in states]
        steps = th.empty(0, dtype=th.float32).set_(counts[0].untyped_storage())
        if [step.data_ptr() for step in steps] != [count.data_ptr() for count in counts]:
            steps = th.stack(counts)
            if counts[0].is_shared() or (steps != steps[0]).any():  # Moving shared state would end the sharing.
                return None
        keys = _STATE_KEYS[type(optimizer)]
        blocks = [
            vector.gather([s.get(key, th.zeros_like(p)) for s, p in zip(states, vector.tensors, strict=True)])
            for key in keys
        ]
        for state, *views in zip(states, steps, *map(vector.split, blocks), strict=True):
            state.update(zip(("step", *keys), views, strict=True))
        return [block.numpy() for block in (vector.zeros(), *blocks, steps)[-3:]]

    def belongs_to(self, optimizer: th.optim.Optimizer) -> bool:
        """False once the optimizer was replaced, or its state loaded or cleared."""
        return optimizer.state is self._table and len(optimizer.state) >= self._size


_flat_states: WeakKeyDictionary[ParameterVector, _FlatState] = WeakKeyDictionary()


def _flat_state(optimizer: th.optim.Optimizer, vector: ParameterVector, step: Any) -> list[np.ndarray] | None:
    state = _flat_states.get(vector)
    if state is None or state.step is not step or not state.belongs_to(optimizer):
        state = _flat_states[vector] = _FlatState(optimizer, vector, step)
    return state.arrays


def _fused_step(optimizer: th.optim.Optimizer) -> tuple[Callable[..., None], tuple[Any, ...]] | None:
    """The loop that does this optimizer's work, and its last arguments; None if there is no such loop."""
    group = optimizer.param_groups[0]
    hooked = (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or not is_stock(optimizer, "step")
    )
    if hooked or len(optimizer.param_groups) > 1 or group.get("maximize") or group["lr"] > MAX_FUSED_RATE:
        return None
    kind, rate = type(optimizer), float(group["lr"])
    if kind in (th.optim.Adam, th.optim.AdamW) and not group["amsgrad"]:
        return _adaptive_step, (rate, float(group["betas"][0]), float(group["betas"][1]), float(group["eps"]), True)
    if kind is th.optim.RMSprop and not (group["momentum"] or group["centered"]):
        return _adaptive_step, (rate, 0.0, float(group["alpha"]), float(group["eps"]), False)
    if kind is th.optim.SGD and not (group["dampening"] or group["nesterov"]):
        return (_momentum_step, (rate, float(group["momentum"]))) if group["momentum"] else (_plain_step, (rate,))
    return None


@contextmanager
def optimizers_without_dynamo() -> Iterator[None]:
    """Making an optimizer imports torch's compiler, only to switch it off. That takes as long as importing torch."""
    guarded, base = th.optim.Optimizer.add_param_group, cast(Any, th.optim.Optimizer)
    if "torch._dynamo" not in sys.modules:
        base.add_param_group = getattr(guarded, "__wrapped__", guarded)
    try:
        yield
    finally:
        base.add_param_group = guarded


def is_fused(optimizer: th.optim.Optimizer) -> bool:
    return _fused_step(optimizer) is not None


def descend(
    optimizer: th.optim.Optimizer,
    vectors: Sequence[ParameterVector],
    max_norm: float | None,
    others: dict[th.Tensor, th.Tensor] | None = None,
) -> float:
    """Step the parameters of `vectors` against their gradient. Returns its norm before clipping.

    :param others: further parameters to step, with their gradients.
    """
    vectors = [vector for vector in vectors if vector.size]
    norm = math.sqrt(sum(vector.squared_gradient_norm() for vector in vectors))
    if not (math.isfinite(norm) and min(norm, max_norm or norm) < MAX_GRADIENT_NORM):
        raise ValueError(DIVERGED)
    if max_norm is not None and norm > max_norm:
        for vector in vectors:
            vector.gradient *= max_norm / (norm + 1e-6)

    if not others and (fused := _fused_step(optimizer)):
        (step, settings), group = fused, optimizer.param_groups[0]
        states: list[Any] = [_flat_state(optimizer, vector, step) for vector in vectors]
        if None not in states:
            for vector, state in zip(vectors, states, strict=True):
                gradient, decay = vector.gradient, group["weight_decay"]
                if decay and group.get("decoupled_weight_decay"):
                    vector.values *= 1 - settings[0] * decay
                elif decay:
                    gradient = gradient + np.float32(decay) * vector.values
                step(vector.values, gradient, *state, *settings)
            return norm

    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = others.get(parameter) if others else None
    for vector in vectors:
        vector.lend_gradient()
    optimizer.step()
    # Elsewhere this would wait for the device, and the next gradient's check finds the fault anyway.
    if not all(math.isfinite(vector.squared_norm()) for vector in vectors if vector.on_cpu):
        raise ValueError("Training diverged: the optimizer made some weights NaN or infinite. Lower learning_rate.")
    return norm
