"""Convolutions as matrix products. Images are `[N, height, width, channels]`, where a patch is a few long runs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from sb3_ext.networks.numpy_layers import Layer, Weighted, add_to_rows, sum_rows
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.ops.jit import inlined, vectorized

Pair = tuple[int, ...]

#: Patches are cut from a few images at a time, so that they stay in the cache and their memory is bounded.
PATCH_BYTES = 2**21


@vectorized
def channels_last(images: np.ndarray, scale: np.float32) -> np.ndarray:
    """`[N, channels, height, width]` over `scale`, as floats."""
    size, channels, height, width = images.shape
    planes, result = images.reshape(size, channels, -1), np.empty((size, height * width, channels), np.float32)
    for image in range(size):
        # With the count a constant, the compiler interleaves whole vectors.
        if channels == 4:
            _interleave(planes[image], scale, result[image].reshape(-1), 4)
        elif channels == 3:
            _interleave(planes[image], scale, result[image].reshape(-1), 3)
        else:
            _interleave(planes[image], scale, result[image].reshape(-1), channels)
    return result.reshape(size, height, width, channels)


@inlined
def _interleave(planes: np.ndarray, scale: np.float32, pixels: np.ndarray, channels: int) -> None:
    for pixel in range(planes.shape[1]):
        for channel in range(channels):
            pixels[np.uint64(pixel * channels + channel)] = np.float32(planes[channel, pixel]) / scale


@vectorized
def _exchange_patches(images: np.ndarray, patches: np.ndarray, kernel: Pair, stride: Pair, back: bool) -> None:
    """Copy each patch of the images into a row of `patches` or, going `back`, add the rows onto the images."""
    size, height, width, channels = images.shape
    pixels, rows, run, place = images.reshape(-1), patches.reshape(-1), np.uint64(kernel[1] * channels), np.uint64(0)
    for image in range(size):
        for top in range(0, height - kernel[0] + 1, stride[0]):
            for left in range(0, width - kernel[1] + 1, stride[1]):
                for line in range(top, top + kernel[0]):
                    start = np.uint64(((image * height + line) * width + left) * channels)
                    if back:
                        for offset in range(run):
                            pixels[start + offset] += rows[place + offset]
                    else:
                        for offset in range(run):
                            rows[place + offset] = pixels[start + offset]
                    place += run


class Conv2d(Weighted):
    @staticmethod
    def matches(module: nn.Conv2d) -> bool:
        return (module.padding, module.dilation, module.groups) == ((0, 0), (1, 1), 1)

    def __init__(self, module: nn.Conv2d, parameters: ParameterVector | None) -> None:
        super().__init__(module, parameters)
        self.kernel, self.stride = module.kernel_size, module.stride

    @staticmethod
    def _matrix(weight: np.ndarray) -> np.ndarray:
        """A row for each output channel, in the order of a patch."""
        return weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)

    def _output_size(self, images: np.ndarray) -> list[int]:
        sides = zip(images.shape[1:3], self.kernel, self.stride, strict=True)
        return [(side - kernel) // stride + 1 for side, kernel, stride in sides]

    def _chunks(self, images: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """A few images at a time, and room for their patches."""
        n_patches, length = math.prod(self._output_size(images)), self.weight[0].size
        step = max(PATCH_BYTES // (4 * n_patches * length), 1)
        room = np.empty((min(step, len(images)) * n_patches, length), np.float32)
        for start in range(0, len(images), step):
            yield slice(start, start + step), room[: (len(images) - start) * n_patches]

    def _patches(self, images: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        for chunk, patches in self._chunks(images):
            _exchange_patches(images[chunk], patches, self.kernel, self.stride, False)
            yield chunk, patches

    def _apply(self, inputs: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        outputs = np.empty((len(inputs), *self._output_size(inputs), len(weight)), np.float32)
        matrix = self._matrix(weight)
        for chunk, patches in self._patches(inputs):
            rows = patches.dot(matrix.T, outputs[chunk].reshape(-1, len(weight)))
            if bias is not None:
                add_to_rows(rows, bias)
        return outputs

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        result, matrix = np.zeros_like(inputs), self._matrix(self.weight)
        for chunk, patches in self._chunks(inputs):
            gradient[chunk].reshape(-1, len(matrix)).dot(matrix, patches)
            _exchange_patches(result[chunk], patches, self.kernel, self.stride, True)
        return result

    def store_weight_gradient(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        width = len(self.weight)
        total: Any = sum(gradient[chunk].reshape(-1, width).T.dot(patches) for chunk, patches in self._patches(inputs))
        self.weight_gradient[:] = total.reshape(width, *self.kernel, -1).transpose(0, 3, 1, 2)
        sum_rows(gradient.reshape(-1, width), self.bias_gradient)

    def squared_gradient_norms(self, inputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        by_patch = gradient.reshape(len(inputs), -1, len(self.weight))
        norms = np.square(by_patch.sum(1)).sum(1)
        for chunk, patches in self._patches(inputs):
            weight_gradients = by_patch[chunk].mT @ patches.reshape(*by_patch[chunk].shape[:2], -1)
            norms[chunk] += np.square(weight_gradients).sum((1, 2))
        return norms


class Flatten(Layer):
    """Into torch's order, with the channels first."""

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(inputs.transpose(0, 3, 1, 2)).reshape(len(inputs), -1)

    def input_gradient(self, inputs: np.ndarray, outputs: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(gradient.reshape(len(inputs), -1, *inputs.shape[1:3]).transpose(0, 2, 3, 1))
