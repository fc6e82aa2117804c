"""The general path: any module, on any device, through autograd."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn

from sb3_ext.networks.modules import NoisyLinear
from sb3_ext.networks.network import Network, Observations, Tape, apply
from sb3_ext.networks.numpy_convolution import channels_last
from sb3_ext.networks.parameters import ParameterVector


def as_tensors(observations: Any, device: th.device) -> Any:
    if isinstance(observations, dict):
        return {key: as_tensors(value, device) for key, value in observations.items()}
    tensor = th.as_tensor(observations)
    return tensor.to(device, th.float32 if tensor.dtype == th.float64 else None)  # Not every device has float64.


def _match_dtype(weight: th.Tensor, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return (apply(lambda part: part.to(weight.dtype), inputs[0]), *inputs[1:])


class TorchTape(Tape):
    """:param others: further vectors whose gradients `backward` sets."""

    def __init__(self, outputs: th.Tensor, parameters: ParameterVector, *others: ParameterVector) -> None:
        self._outputs, self.parameters, self._vectors = outputs, parameters, (parameters, *others)
        self.outputs = outputs.detach().float().cpu().numpy()

    def backward(self, output_gradient: np.ndarray) -> None:
        vector = th.as_tensor(output_gradient, dtype=self._outputs.dtype, device=self._outputs.device)
        if tensors := [tensor for owner in self._vectors for tensor in owner.tensors]:
            for tensor in tensors:
                tensor.grad = None
            self._outputs.backward(vector.reshape(self._outputs.shape), retain_graph=True, inputs=tensors)
        for owner in self._vectors:
            for tensor, view in zip(owner.tensors, owner.gradient_views, strict=True):
                tensor.grad = view.zero_() if tensor.grad is None else view.copy_(tensor.grad)

    @cached_property
    def _transposed(self) -> tuple[th.Tensor, tuple[th.Tensor, ...]]:
        # Jᵀu is linear in u, so differentiating it in u multiplies by J, for any module that autograd handles twice.
        probe, tensors = th.zeros_like(self._outputs, requires_grad=True), self.parameters.tensors
        return probe, th.autograd.grad(self._outputs, tensors, probe, create_graph=True, materialize_grads=True)

    def push_forward(self, direction: np.ndarray) -> np.ndarray:
        probe, gradients = self._transposed
        parts = self.parameters.split(th.tensor(direction, dtype=probe.dtype, device=probe.device))
        return th.autograd.grad(gradients, probe, parts, retain_graph=True)[0].cpu().numpy()


class TorchNetwork(Network):
    """:param train_mode: whether `record` runs the module in training mode. Plain calls never do."""

    def __init__(
        self, module: BaseModel, forward: Callable[[Any], th.Tensor], parameters: ParameterVector, train_mode: bool
    ) -> None:
        self._module, self._forward, self.parameters, self._train_mode = module, forward, parameters, train_mode
        self._device = module.device
        # Convolutions are much faster with the channels last in memory, but a custom extractor may assume otherwise.
        extractors = [part for part in module.modules() if isinstance(part, BaseFeaturesExtractor)]
        self._channels_last = self._device.type == "cpu" and {type(part) for part in extractors} == {NatureCNN}
        self.prepare(module)
        self._noisy_layers = [layer for layer in module.modules() if isinstance(layer, NoisyLinear)]

    @staticmethod
    def prepare(module: nn.Module) -> None:
        """SB3 hands every observation over in float32, whatever the weights are."""
        weight = next(module.parameters())
        for part in module.modules() if weight.dtype == th.float64 else ():
            hooks = [getattr(hook, "func", None) for hook in part._forward_pre_hooks.values()]
            if isinstance(part, BaseFeaturesExtractor) and _match_dtype not in hooks:
                part.register_forward_pre_hook(partial(_match_dtype, weight))

    def inputs(self, observations: Observations) -> Any:
        if self._channels_last and isinstance(observations, np.ndarray):
            return th.from_numpy(channels_last(np.ascontiguousarray(observations), np.float32(1))).permute(0, 3, 1, 2)
        return as_tensors(observations, self._device)

    def _run(self, observations: Observations, noisy: bool, train_mode: bool) -> th.Tensor:
        if self._module.training != train_mode:
            self._module.set_training_mode(train_mode)
        try:
            for layer in self._noisy_layers if noisy else ():
                layer.noise = layer.draw_noise()
            return self._forward(self.inputs(observations))
        finally:
            for layer in self._noisy_layers:
                layer.noise = None

    def __call__(self, observations: Observations, noisy: bool = False) -> np.ndarray:
        with th.no_grad():
            return self._run(observations, noisy, train_mode=False).float().cpu().numpy()

    def record(self, observations: Observations, noisy: bool = False) -> Tape:
        return TorchTape(self._run(observations, noisy, self._train_mode), self.parameters)
