"""A network's weights as one flat vector."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_ext.ops.natural_gradient import inner


class ParameterVector:
    """Moves parameters and their gradients into one block of memory each. The module goes on using them there.

    `values` and `gradient` are live views of the blocks: arrays on the CPU, tensors on any other device.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.tensors = list(parameters)
        offsets = list(accumulate((parameter.numel() for parameter in self.tensors), initial=0))
        self.size = offsets[-1]
        self.device = self.tensors[0].device if self.tensors else th.device("cpu")
        self.dtype = self.tensors[0].dtype if self.tensors else th.float32
        if {parameter.dtype for parameter in self.tensors} - {self.dtype} or self.dtype not in (th.float32, th.float64):
            raise ValueError("A policy's weights must be all float32 or all float64")
        self.on_cpu = self.device.type == "cpu"
        # Strides are kept, so that a channels-last convolution stays channels-last.
        self._layout = [
            (parameter.shape, th.empty_like(parameter).stride(), offset)
            for parameter, offset in zip(self.tensors, offsets, strict=False)
        ]
        values, gradient = self.gather([parameter.data for parameter in self.tensors]), self.zeros()
        self.gradient_views = self.split(gradient)
        for parameter, view in zip(self.tensors, self.split(values), strict=True):
            parameter.data = view
        self.lend_gradient()
        self.values: Any = values.numpy() if self.on_cpu else values
        self.gradient: Any = gradient.numpy() if self.on_cpu else gradient

    def lend_gradient(self) -> None:
        """Make each parameter's `grad` its view of the block again, as a `zero_grad()` leaves it None."""
        for parameter, view in zip(self.tensors, self.gradient_views, strict=True):
            parameter.grad = view

    def gather(self, tensors: list[th.Tensor]) -> th.Tensor:
        """One tensor a parameter, in one block: the one they already fill, if any, so that its views stay valid."""
        if tensors and (storage := tensors[0].untyped_storage()).nbytes() == self.dtype.itemsize * self.size:
            block = th.empty(0, dtype=self.dtype, device=self.device).set_(storage)
            if [view.data_ptr() for view in self.split(block)] == [tensor.data_ptr() for tensor in tensors]:
                return block
        block = self.zeros()
        for view, tensor in zip(self.split(block), tensors, strict=True):
            view.copy_(tensor)
        return block

    def zeros(self) -> th.Tensor:
        return th.zeros(self.size, dtype=self.dtype, device=self.device)

    def split(self, flat: th.Tensor) -> list[th.Tensor]:
        """One view of `flat` a parameter, in that parameter's shape."""
        return [flat.as_strided(*layout) for layout in self._layout]

    def gradient_of(self, parameter: th.Tensor) -> np.ndarray:
        return self.gradient[self.span_of(parameter)].reshape(parameter.shape)

    def span_of(self, parameter: th.Tensor) -> slice:
        start = self._layout[[id(tensor) for tensor in self.tensors].index(id(parameter))][2]
        return slice(start, start + parameter.numel())

    def _native(self, vector: np.ndarray) -> Any:
        return vector if self.on_cpu else th.as_tensor(vector, dtype=self.dtype, device=self.device)

    def _squared_norm(self, vector: Any) -> float:
        return inner(vector, vector) if self.on_cpu else float(th.linalg.vector_norm(vector)) ** 2

    def copy_of_gradient(self) -> np.ndarray:
        return self.gradient.copy() if self.on_cpu else self.gradient.cpu().numpy()

    def copy_of_values(self) -> np.ndarray:
        return self.values.copy() if self.on_cpu else self.values.cpu().numpy()

    def set_values(self, values: np.ndarray) -> None:
        self.values[:] = self._native(values)

    def set_gradient(self, gradient: np.ndarray) -> None:
        self.gradient[:] = self._native(gradient)

    def squared_gradient_norm(self) -> float:
        return self._squared_norm(self.gradient)

    def squared_norm(self) -> float:
        return self._squared_norm(self.values)

    def move(self, step: np.ndarray) -> None:
        self.values += self._native(step)

    def track(self, leader: "ParameterVector", rate: float) -> None:
        """Move a share `rate` of the way to the values of a vector with the same layout."""
        self.values *= 1 - rate
        self.values += rate * leader.values

    def add_l2_gradient(self, weight: float) -> float:
        """Add the gradient of weight·‖θ‖², and return ‖θ‖²."""
        self.gradient += (2 * weight) * self.values
        return self.squared_norm()
