"""The torch modules that SB3 lacks."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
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


class SmallCNN(BaseFeaturesExtractor):
    """One 3×3 convolution, as in MinAtar (Young and Tian 2019), for boards too small for SB3's `NatureCNN`.

    It takes what SB3 counts as an image, and any other `[height, width, channels]` array. Hidden layers after it come
    from `net_arch`.
    """

    def __init__(self, observation_space: spaces.Box, n_filters: int = 16) -> None:
        is_image, shape = is_image_space(observation_space), observation_space.shape or ()
        if len(shape) != 3 or min(sides := shape[1:] if is_image else shape[:2]) < 3:
            raise ValueError(f"SmallCNN needs a board of at least 3×3 cells with channels, not {observation_space}")
        super().__init__(observation_space, n_filters * (sides[0] - 2) * (sides[1] - 2))
        self.channels_first = is_image
        self.cnn = nn.Sequential(nn.Conv2d(shape[0 if is_image else 2], n_filters, 3), nn.ReLU(), nn.Flatten())

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.cnn(observations if self.channels_first else observations.permute(0, 3, 1, 2))


class NormalizedReLU(nn.Module):
    """A ReLU after a LayerNorm without weights, which keeps Q-learning from running away (Gallici et al. 2024)."""

    #: True once the policy was given weights that were learned under a plain ReLU.
    is_plain = False

    def __init__(self) -> None:
        super().__init__()
        # Otherwise the weights of a plain network would fit this one, and act differently in it.
        self.register_buffer("normalizes", th.tensor(True))

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        vars(self).pop("is_plain", None)
        if not self.normalizes:
            self.is_plain = True

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return (inputs if self.is_plain else nn.functional.layer_norm(inputs, inputs.shape[-1:])).relu()


class _Detaching(th.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is th.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def copy_of(module: Any) -> Any:
    """A deep copy, even of a module that holds results of its last pass, as a policy holds its distribution."""
    with _Detaching():
        return deepcopy(module)
