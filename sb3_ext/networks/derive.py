"""Derives the fast path from a module, if and only if every part of the module is positively recognised."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_ext.networks import modules, numpy_convolution, numpy_layers
from sb3_ext.networks.live import hook_tables
from sb3_ext.networks.numpy_graph import Graph
from sb3_ext.networks.numpy_network import Encoder, NumpyNetwork
from sb3_ext.networks.optimizer import is_fused
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.stock import is_library_module, overridden
from sb3_ext.networks.tracing import UnknownError, trace
from sb3_ext.networks.units import WHOLE, Units, hook_owner
from sb3_ext.ops.moments import standardize

#: Larger images are convolved faster by torch, which spreads each step over the cores.
MAX_IMAGE_SIZE = 10_000
#: torch uses one thread on tensors smaller than this.
TORCH_GRAIN_SIZE = 2**15
_FLOAT32 = np.dtype(np.float32)


def _flatten(observations: np.ndarray) -> np.ndarray:
    if observations.ndim == 2 and observations.dtype is _FLOAT32:
        return observations
    return observations.reshape(len(observations), -1).astype(np.float32, copy=False)


def _standardize(transform: np.ndarray, observations: np.ndarray) -> np.ndarray:
    return standardize(_flatten(observations), transform)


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


def _space_encoder(space: spaces.Space, normalize_images: bool, transform: np.ndarray | None) -> Encoder:
    if transform is not None:
        return partial(_standardize, transform)
    if isinstance(space, spaces.Discrete):
        return partial(_one_hot, np.array([space.n]))
    if isinstance(space, spaces.MultiDiscrete):
        return partial(_one_hot, space.nvec.astype(np.int64))
    return _scale_image if normalize_images and is_image_space(space) else _flatten


def _planes(shape: Any, channels_first: bool, scale: float, transform: Any, observations: np.ndarray) -> np.ndarray:
    planes = (observations if transform is None else _standardize(transform, observations)).reshape(-1, *shape)
    if channels_first:
        return numpy_convolution.channels_last(np.ascontiguousarray(planes), np.float32(scale))
    return np.ascontiguousarray(planes, np.float32)


def _features(owner: BaseModel, extractor: nn.Module) -> tuple[Encoder, list[nn.Module]] | None:
    """An extractor as a fixed encoding of the observation, and the modules that follow it."""
    space, transforms = owner.observation_space, {}
    for hook in extractor._forward_pre_hooks.values():
        transforms = {key: part.transform.numpy() for key, part in hook.__self__.standardizers.items()}  # type: ignore[attr-defined]
    whole = transforms.get(WHOLE)
    if type(extractor) is FlattenExtractor and type(extractor.flatten) is nn.Flatten:
        return _space_encoder(space, owner.normalize_images, whole), []
    is_users = not is_library_module(extractor)
    joins = type(extractor) is CombinedExtractor and all(
        type(one) is nn.Flatten for one in extractor.extractors.values()
    )
    if isinstance(space, spaces.Dict) and (joins or is_users):
        order: Any = extractor.extractors if joins else space
        encoders = {key: _space_encoder(space[key], owner.normalize_images, transforms.get(key)) for key in order}
        return partial(_concatenate, encoders), [extractor] * is_users
    if is_users:
        return _space_encoder(space, owner.normalize_images, whole), [extractor]
    if math.prod(space.shape or ()) > MAX_IMAGE_SIZE:
        return None
    scale = 255 if owner.normalize_images and is_image_space(space) else 1
    if type(extractor) is NatureCNN:
        return partial(_planes, extractor._observation_space.shape, True, scale, whole), [
            extractor.cnn,
            extractor.linear,
        ]
    if type(extractor) is modules.SmallCNN:
        return partial(_planes, extractor._observation_space.shape, extractor.channels_first, scale, whole), [
            extractor.cnn
        ]
    return None


def _leaves(module: nn.Module) -> list[nn.Module]:
    return [leaf for child in module for leaf in _leaves(child)] if type(module) is nn.Sequential else [module]


def _is_plain(weight: th.Tensor | None) -> bool:
    return (
        type(weight) is nn.Parameter
        and weight.requires_grad
        and weight.is_cpu
        and weight.is_contiguous()
        and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    )


class Method(nn.Module):
    """Stands in a stack for another method of a module than `forward`."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        self.module, self.name = module, name

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return getattr(self.module, self.name)(inputs)


class _Converter:
    """Turns modules into layers, or raises `UnknownError`.

    :param flat: whether the inputs are vectors, and not yet images.
    :param keys: where the parts of a Dict observation lie in those vectors.
    """

    def __init__(self, parameters: ParameterVector | None, flat: bool, keys: dict[str, slice]) -> None:
        self._parameters, self._flat, self._keys = parameters, flat, keys
        self.weight_ids: list[int] = []

    def __call__(self, stack: Sequence[nn.Module]) -> list[numpy_layers.Layer]:
        layers = [layer for root in stack for leaf in _leaves(root) for layer in self._layers(leaf)]
        if not self._flat:
            raise UnknownError
        return layers

    def _layers(self, module: Any) -> list[Any]:
        kind, flat, parameters = type(module), self._flat, self._parameters
        if flat and (kind is Method or not is_library_module(module)):
            root, name = (module.module, module.name) if kind is Method else (module, "forward")
            return [trace(root, name, self._layers, self._keys)]
        if flat and kind is nn.LayerNorm and len(module.normalized_shape) == 1 and not module.elementwise_affine:
            return [numpy_layers.normalization(module.eps)]
        if not all(map(_is_plain, module._parameters.values())):
            raise UnknownError
        if parameters is not None and not set(module.parameters()) <= set(parameters.tensors):
            raise UnknownError  # Part of the extractor is another network's.
        self.weight_ids += map(id, module.parameters())
        if flat and kind is nn.Linear:
            return [numpy_layers.Linear(module, parameters)]
        if flat and kind is nn.LayerNorm and len(module.normalized_shape) == 1:
            return [numpy_layers.normalization(module.eps), numpy_layers.Affine(module, parameters)]
        if flat and kind is modules.NormalizedReLU:
            return [numpy_layers.NORMALIZATION] * (not module.is_plain) + self._layers(nn.ReLU())
        if flat and kind is modules.NoisyLinear and parameters is not None:
            return [numpy_layers.NoisyLinear(module, parameters)]
        if flat and kind is modules.Dueling:
            return [numpy_layers.Dueling(module)]
        if not flat and kind is nn.Conv2d and numpy_convolution.Conv2d.matches(module):
            return [numpy_convolution.Conv2d(module, parameters)]
        if kind is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
            self._flat = True
            return [] if flat else [numpy_convolution.Flatten()]
        if kind is nn.Identity:
            return []
        if (activation := numpy_layers.activation(module)) is None:
            raise UnknownError
        return [activation]


def _encoded_shapes(space: spaces.Space) -> dict[str, tuple[int, ...]]:
    """Of what SB3 hands to an extractor."""
    parts = dict(space.items()) if isinstance(space, spaces.Dict) else {WHOLE: space}
    one_hot = spaces.Discrete, spaces.MultiDiscrete
    return {key: (spaces.flatdim(one),) if isinstance(one, one_hot) else one.shape for key, one in parts.items()}  # type: ignore[misc]


def _agrees(layers: list[numpy_layers.Layer], stack: Sequence[nn.Module], shapes: dict[str, tuple[int, ...]]) -> bool:
    """A graph does not show the shapes of arrays, nor which are changed in place, so it is tried on a few inputs."""
    parts = {key: np.random.default_rng(0).normal(size=(3, *shape)).astype("f") for key, shape in shapes.items()}
    ours = np.hstack([part.reshape(3, -1) for part in parts.values()])
    theirs: Any = th.tensor(parts[WHOLE]) if list(parts) == [WHOLE] else {k: th.tensor(v) for k, v in parts.items()}
    try:
        for layer in layers:
            ours = layer.forward(ours)
        with th.no_grad():
            for leaf in (leaf for root in stack for leaf in _leaves(root)):
                theirs = leaf.forward(theirs)
    except (ValueError, RuntimeError):
        return False
    return ours.shape == theirs.shape and np.allclose(ours, theirs.numpy(), 1e-3, 1e-4)


def _has_foreign_hooks(modules: Iterable[nn.Module]) -> bool:
    hooks = (hook for table in hook_tables(modules) for hook in table.values())
    return not all(hook_owner(hook, Units.standardize) or hook_owner(hook, Units.unscale) for hook in hooks)


def is_quicker_on_cpu(space: spaces.Space, policy_kwargs: dict[str, Any]) -> bool:
    """For a small MLP, launching a GPU's kernels takes longer than the fast path's whole work."""
    layers = policy_kwargs.get("net_arch") or []
    widths = [width for part in layers.values() for width in part] if isinstance(layers, dict) else layers
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    small = all(len(part.shape or ()) < 3 and math.prod(part.shape or ()) <= 2048 for part in parts)
    return small and all(isinstance(width, int) and width <= 512 for width in widths)


def wakes_torch_threads(policy: BasePolicy) -> bool:
    """Whether updates will give torch enough work to share out. All networks of such a policy should use autograd.

    The idle threads of torch and of NumPy's BLAS spin, so taking turns is many times slower than using either.
    """
    weights = list(policy.parameters())
    wide = [weight for weight in weights if weight.numel() >= TORCH_GRAIN_SIZE]
    frozen = any(weight.ndim > 1 and not weight.requires_grad for weight in weights)
    return bool(wide) and (frozen or _has_foreign_hooks(policy.modules()) or not is_fused(policy.optimizer))


def derive(
    owner: BaseModel,
    extractor: nn.Module,
    stack: Sequence[nn.Module],
    parameters: ParameterVector,
    log_std: nn.Parameter | None = None,
    noise: Any = None,
) -> NumpyNetwork | None:
    """The NumPy form of `stack` applied to the features that `extractor` takes from an observation, or None.

    The caller vouches that this is what `owner` computes. An extractor outside `parameters` is not differentiated.
    Values stay in scaled units.

    :param noise: the policy's `StateDependentNoiseDistribution`, if it has one.
    """
    parts = [part for root in (extractor, *stack) for part in root.modules()]
    patched = [part for part in parts if is_library_module(part) and overridden(part, ["forward", "_conv_forward"])]
    if patched or _has_foreign_hooks([owner, *parts]):
        return None
    if not all(weight.is_cpu and weight.dtype == th.float32 for weight in parameters.tensors):
        return None
    if (features := _features(owner, extractor)) is None:
        return None
    (encode, trunk), own = features, set(map(id, parameters.tensors))
    borrowed = bool(trunk) and own.isdisjoint(id(weight) for root in trunk for weight in root.parameters())
    shapes = _encoded_shapes(owner.observation_space)
    keys = dict(
        zip(shapes, starmap(slice, pairwise(accumulate(map(math.prod, shapes.values()), initial=0))), strict=True)
    )
    converters = (
        _Converter(None if borrowed else parameters, trunk in ([], [extractor]), keys),
        _Converter(parameters, True, {}),
    )
    try:
        front, back = converters[0](trunk), converters[1](stack)
    except UnknownError:
        return None
    weights = converters[1].weight_ids + converters[0].weight_ids * (not borrowed)
    if len(set(weights)) < len(weights) or set(weights) != own - {id(log_std)}:
        return None  # Tied weights need their gradients summed.
    if not back or not isinstance((back if borrowed else front + back)[0], numpy_layers.Weighted | Graph):
        return None
    if trunk == [extractor] and not _agrees(front, trunk, shapes):
        return None
    if any(type(layer) is Graph for layer in back) and not _agrees(back, stack, {WHOLE: (extractor.features_dim,)}):  # type: ignore[dict-item]
        return None
    if log_std is not None and noise is not None:
        plain = noise.full_std and not (noise.use_expln or noise.learn_features) and log_std.requires_grad
        if not plain or type(back[-1]) is not numpy_layers.Linear:
            return None
        back[-1] = numpy_layers.StateDependentStd(back[-1], log_std, noise.epsilon, parameters)
    elif log_std is not None:
        back.append(numpy_layers.AppendLogStd(log_std, parameters))
    if borrowed:
        return NumpyNetwork(NumpyNetwork(encode, front, parameters), back, parameters)
    return NumpyNetwork(encode, front + back, parameters, len(front))
