"""The torch layers that SB3 lacks."""

import math

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional


class NoisyLinear(nn.Linear):
    """A linear layer with factorised Gaussian noise on its weights (Fortunato et al. 2018).

    It is noisy only while `noise` is set, whatever the training mode, and noise is never saved.
    """

    def __init__(self, in_features: int, out_features: int, initial_sigma: float = 0.5) -> None:
        super().__init__(in_features, out_features)
        sigma = initial_sigma / math.sqrt(in_features)
        self.weight_sigma = nn.Parameter(th.full_like(self.weight, sigma))
        self.bias_sigma = nn.Parameter(th.full_like(self.bias, sigma))
        self.noise: tuple[np.ndarray, np.ndarray] | None = None

    def draw_noise(self) -> tuple[np.ndarray, np.ndarray]:
        """sign(ε)·sqrt|ε| for each input and for each output."""
        normal = np.random.standard_normal(self.in_features + self.out_features).astype(np.float32)
        noise = np.copysign(np.sqrt(np.abs(normal)), normal)
        return noise[: self.in_features], noise[self.in_features :]

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        if self.noise is None:
            return super().forward(inputs)
        input_noise, output_noise = (th.as_tensor(noise, device=inputs.device) for noise in self.noise)
        weight = self.weight + self.weight_sigma * th.outer(output_noise, input_noise)
        return functional.linear(inputs, weight, self.bias + self.bias_sigma * output_noise)


class Dueling(nn.Module):
    """Q = V + A − mean over actions of A (Wang et al. 2016), from `[N, (1 + actions)·atoms]` with V first."""

    def __init__(self, n_actions: int) -> None:
        super().__init__()
        self.n_actions = n_actions

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        streams = inputs.unflatten(1, (1 + self.n_actions, -1))
        value, advantages = streams[:, :1], streams[:, 1:]
        return (value + advantages - advantages.mean(dim=1, keepdim=True)).flatten(1)
