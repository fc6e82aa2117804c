"""Derives the fast path from a module, if and only if every part of the module is positively recognised."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_ext.networks import modules, numpy_layers
from sb3_ext.networks.live import hook_tables
from sb3_ext.networks.numpy_network import Encoder, NumpyNetwork
from sb3_ext.networks.parameters import ParameterVector


def _flatten(observations: np.ndarray) -> np.ndarray:
    return observations.reshape(len(observations), -1).astype(np.float32, copy=False)


def _scale_image(observations: np.ndarray) -> np.ndarray:
    return _flatten(observations) / np.float32(255)


def _one_hot(sizes: np.ndarray, observations: np.ndarray) -> np.ndarray:
    indices = observations.reshape(len(observations), -1).astype(np.int64, copy=False)
    if np.count_nonzero((indices < 0) | (indices >= sizes)):
        raise ValueError(f"A discrete observation lies outside its space of size {sizes}: {indices}")
    ends = sizes.cumsum()
    features = np.zeros((len(indices), ends[-1]), np.float32)
    features[np.arange(len(indices))[:, None], indices + (ends - sizes)] = 1
    return features


def _concatenate(encoders: dict[str, Encoder], observations: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([encode(observations[key]) for key, encode in encoders.items()], axis=1)


def _space_encoder(space: spaces.Space, normalize_images: bool) -> Encoder:
    if isinstance(space, spaces.Discrete):
        return partial(_one_hot, np.array([space.n]))
    if isinstance(space, spaces.MultiDiscrete):
        return partial(_one_hot, space.nvec.astype(np.int64))
    return _scale_image if normalize_images and is_image_space(space) else _flatten


def _encoder(owner: BaseModel, extractor: nn.Module) -> Encoder | None:
    space = owner.observation_space
    if type(extractor) is FlattenExtractor and type(extractor.flatten) is nn.Flatten:
        return _space_encoder(space, owner.normalize_images)
    if type(extractor) is CombinedExtractor and all(type(part) is nn.Flatten for part in extractor.extractors.values()):
        assert isinstance(space, spaces.Dict)
        encoders = {key: _space_encoder(space[key], owner.normalize_images) for key in extractor.extractors}
        return partial(_concatenate, encoders)
    return None


def _leaves(module: nn.Module) -> list[nn.Module]:
    return [leaf for child in module for leaf in _leaves(child)] if type(module) is nn.Sequential else [module]


def _is_plain(weight: th.Tensor | None) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.is_cpu
        and weight.is_contiguous()
        and not weight._backward_hooks
    )


def _layer(module: nn.Module, parameters: ParameterVector) -> numpy_layers.Layer | None:
    if not all(map(_is_plain, module._parameters.values())):
        return None
    if type(module) is nn.Linear:
        return numpy_layers.Linear(module, parameters)
    if type(module) is modules.NoisyLinear:
        return numpy_layers.NoisyLinear(module, parameters)
    if type(module) is modules.Dueling:
        return numpy_layers.Dueling(module)
    return numpy_layers.activation(module)


def derive(
    owner: BaseModel,
    extractor: nn.Module,
    stack: Sequence[nn.Module],
    parameters: ParameterVector,
    log_std: nn.Parameter | None = None,
) -> NumpyNetwork | None:
    """The NumPy form of `stack` applied to the features that `extractor` takes from an observation, or None.

    The caller vouches that this is what `owner` computes.
    """
    parts = [owner, *(part for root in (extractor, *stack) for part in root.modules())]
    if any(hook_tables(parts)) or any("forward" in vars(part) for part in parts):
        return None
    leaves = [leaf for root in stack for leaf in _leaves(root)]
    weights = [id(weight) for leaf in leaves for weight in leaf.parameters()]
    if len(set(weights)) < len(weights) or not set(weights) <= set(map(id, parameters.tensors)):
        return None  # Tied or borrowed weights need their gradients summed.
    encode = _encoder(owner, extractor)
    layers = [layer for leaf in leaves if (layer := _layer(leaf, parameters)) is not None]
    if encode is None or len(layers) < len(leaves) or not isinstance(layers[0], numpy_layers.Linear):
        return None
    if log_std is not None:
        layers.append(numpy_layers.AppendLogStd(log_std, parameters))
    return NumpyNetwork(encode, layers, parameters)
