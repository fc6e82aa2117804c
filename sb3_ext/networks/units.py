"""The scales that let a policy take raw observations, and give values and actions in the env's units.

They are buffers of `policy.units`, applied by hooks, so that they hold for any policy class and go wherever it goes.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_ext.networks.modules import NoisyLinear, NormalizedReLU, SmallCNN
from sb3_ext.ops.moments import feature_gains, magnitude, merge_moments

#: An observation that is not a dict goes by this key.
WHOLE = "observation"
#: Until the statistics take it in, a value far beyond all earlier ones is clipped at this many scales.
CLIP = 10.0
#: The size of the returns, in the units in which Q-learning works. At 1, Adam's steps blur small gaps between actions.
RETURN_SIZE = 8.0
#: The same for an actor's critic, which must above all keep up.
CRITIC_RETURN_SIZE = 1.0


class Moments(nn.Module):
    """Running statistics of `size` quantities. An infinite count fixes them."""

    count: th.Tensor
    moments: th.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        largest = float(np.finfo(np.float32).max)
        self.register_buffer("count", th.zeros(()))
        self.register_buffer("moments", th.tensor([[0], [0], [largest], [-largest]]).repeat(1, size))

    def merge(self, rows: np.ndarray) -> np.ndarray:
        moments = self.moments.cpu().numpy()
        merge_moments(moments, self.count.item(), np.ascontiguousarray(rows, np.float32))
        self.moments.copy_(th.from_numpy(moments))
        self.count += len(rows)
        return moments


class Standardizer(Moments):
    """Of one Box. Neighbouring features share `period` statistics in turn, so that a convolution's pixels are alike."""

    transform: th.Tensor

    def __init__(self, size: int, period: int) -> None:
        super().__init__(period)
        self.register_buffer("transform", th.tensor([[0.0], [1.0], [np.finfo(np.float32).max]]).repeat(1, size))

    def observe(self, observations: np.ndarray, clips: bool) -> None:
        moments = self.merge(observations.reshape(-1, self.moments.shape[1]))
        known = th.from_numpy(np.stack([moments[0], feature_gains(moments)]))
        self.transform[:2] = known.repeat(1, self.transform.shape[1] // known.shape[1])
        if clips:
            self.transform[2] = CLIP

    def forward(self, observations: th.Tensor) -> th.Tensor:
        center, gain, limit = self.transform
        return ((observations.flatten(1) - center) * gain).clamp(-limit, limit).reshape(observations.shape)


def _period(policy: BasePolicy, extractor: nn.Module, key: str, space: spaces.Space) -> int:
    """How many statistics a part of the observation needs; 0 if it is left as it is."""
    if not isinstance(space, spaces.Box) or is_image_space(space) or key == "action_mask":
        return 0
    if space.dtype.kind != "f":
        # Whole numbers may be flags or, to a user's extractor, indices.
        flags = np.all((space.low == 0) & (space.high == 1))
        if flags or type(extractor) not in (FlattenExtractor, CombinedExtractor, SmallCNN):
            return 0
    if len(space.shape) == 3 and any(isinstance(layer, nn.Conv2d) for layer in extractor.modules()):
        return space.shape[2] if type(extractor) is SmallCNN else int(policy.normalize_images)
    return math.prod(space.shape)


class Units(nn.Module):
    """Networks learn in scaled units: standardized observations, values over `value_scale`, actions in [−1, 1]."""

    scale: th.Tensor
    action_transform: th.Tensor
    #: What the networks see of each feature until there are scales.
    stand_in = 0.0
    _read_scale: tuple[int, int, float] = 0, 0, 1.0

    def __init__(self, policy: BasePolicy, extractor: nn.Module) -> None:
        super().__init__()
        space, actions = policy.observation_space, policy.action_space
        parts = dict(space.items()) if isinstance(space, spaces.Dict) else {WHOLE: space}
        periods = {key: period for key, part in parts.items() if (period := _period(policy, extractor, key, part))}
        self.keys = list(periods)
        self.observations = nn.ModuleList(Standardizer(math.prod(parts[k].shape or ()), periods[k]) for k in self.keys)
        self.returns = Moments(1)
        self.return_size = CRITIC_RETURN_SIZE if hasattr(policy, "value_net") else RETURN_SIZE
        self.register_buffer("scale", th.ones(()))
        transform = np.zeros((2, 0))
        if isinstance(actions, spaces.Box) and not policy.squash_output:
            low, high = actions.low.ravel().astype(np.float64), actions.high.ravel().astype(np.float64)
            # Bounds such as the largest float say nothing of the size of an action.
            real, nominal = (low < high) & (high - low < 1e15), [np.clip(0, low, high), np.ones(len(low))]
            transform = np.where(real, [(low + high) / 2, (high - low) / 2], nominal)
        self.register_buffer("action_transform", th.tensor(transform, dtype=th.float32), bool(transform.size))

    @property
    def standardizers(self) -> dict[str, Standardizer]:
        return dict(zip(self.keys, self.observations, strict=True))  # type: ignore[arg-type]

    @property
    def value_scale(self) -> float:
        scale: Any = self._buffers["scale"]
        if scale.is_cpu:
            return scale.item()
        if self._read_scale[:2] != (state := (scale.data_ptr(), scale._version)):  # A read waits for the device.
            self._read_scale = *state, scale.item()
        return self._read_scale[2]

    @property
    def is_blank(self) -> bool:
        """Whether it has seen nothing yet."""
        return not (self.observations[0] if self.keys else self.returns).count

    @property
    def knows_returns(self) -> bool:
        count, (_, _, least, greatest) = self.returns.count.item(), self.returns.moments.tolist()
        return math.isinf(count) or bool(count and any(least + greatest))

    def standardize(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        observations, parts = inputs[0], self.standardizers
        if not isinstance(observations, dict):
            return (parts[WHOLE](observations), *inputs[1:])
        return ({key: parts[key](part) if key in parts else part for key, part in observations.items()}, *inputs[1:])

    def unscale(self, _: nn.Module, __: Any, values: th.Tensor) -> th.Tensor:
        return values * self.scale

    def attach(self, extractors: list[nn.Module], value_heads: list[nn.Module]) -> None:
        for extractor in set(extractors) if self.keys else ():
            extractor.register_forward_pre_hook(self.standardize)
        for head in value_heads:
            head.register_forward_hook(self.unscale)

    def blind(self) -> None:
        """Leave out the features of unknown scale, so that even the first actions do not depend on their units."""
        for part in self.standardizers.values():
            if not part.count:
                # A centre so far off swamps any value in rounding, which leaves `stand_in`.
                part.transform[0], part.transform[1] = -1e30 * self.stand_in, 1e-30 * self.stand_in

    def observe(self, observations: Any, clips: bool = True) -> None:
        for key, part in self.standardizers.items():
            if math.isfinite(part.count):
                part.observe(observations[key] if isinstance(observations, dict) else observations, clips)

    def observe_returns(self, returns: np.ndarray, last_layers: list[nn.Module]) -> None:
        """Move `value_scale`, and rewrite the last layers so that values stay the same (van Hasselt et al. 2016)."""
        known, before = self.knows_returns, self.value_scale
        plain = [layer for layer in last_layers if type(layer) in (nn.Linear, NoisyLinear)]
        weights = [weight for layer in plain for weight in layer.parameters()]
        if math.isinf(self.returns.count) or (known and not all(weight.requires_grad for weight in weights)):
            return
        if size := magnitude(self.returns.merge(returns.reshape(-1, 1))):
            self.scale.fill_(size / self.return_size)
            for weight in weights if known else ():
                weight.data *= before / self.value_scale

    def state_without_scales(self) -> dict[str, th.Tensor]:
        """The state in which nothing is scaled, and never will be."""
        state = {name: buffer.clone() for name, buffer in self.state_dict().items()}
        for name, value in state.items():
            if name.endswith("transform"):
                value[0], value[1], value[2:] = 0, 1, th.finfo(th.float32).max
            elif not name.endswith("moments"):
                value.fill_(1 if name == "scale" else math.inf)
        return state


def hook_owner(hook: Any, method: Any) -> Units | None:
    """The `Units` whose `method` this hook is."""
    return hook.__self__ if getattr(hook, "__func__", None) is method else None


def attach_units(units: Units, network: Any) -> None:
    """To an `ActorCriticPolicy` or a `QNetwork`."""
    if hasattr(network, "value_net"):
        units.attach([network.pi_features_extractor, network.vf_features_extractor], [network.value_net])
    else:
        units.attach([network.features_extractor], [getattr(network, "expectation", None) or network.q_net])


class WithUnits(BasePolicy):
    """Comes before a policy class among its bases, and gives it `units` if `auto_scale`."""

    def __init__(self, *args: Any, auto_scale: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.units: Units | None = None
        if auto_scale:
            networks: list[Any] = [self.q_net, self.q_net_target] if hasattr(self, "q_net_target") else [self]
            self.units = Units(self, networks[0].features_extractor)
            for network in networks:
                attach_units(self.units, network)
            if type(head := getattr(self, "value_net", None)) is nn.Linear:
                # Until a reward comes there is nothing to learn, and a random critic would teach noise.
                nn.init.zeros_(head.weight)
            if getattr(self, "use_sde", False):
                self.reset_noise()

    @property
    def _scales_actions(self) -> bool:
        return self.units is not None and self.units.action_transform.numel() > 0

    def reset_noise(self, n_envs: int = 1) -> None:
        super().reset_noise(n_envs)  # type: ignore[misc]
        if self._scales_actions:
            holder: Any = self.action_dist
            radius = self.units.action_transform[1]  # type: ignore[union-attr]
            holder.exploration_mat, holder.exploration_matrices = (
                holder.exploration_mat * radius,
                holder.exploration_matrices * radius,
            )

    def _get_action_dist_from_latent(self, latent_pi: th.Tensor) -> Any:
        holder = super()._get_action_dist_from_latent(latent_pi)  # type: ignore[misc]
        if self._scales_actions and isinstance(scaled := holder.distribution, th.distributions.Normal):
            assert self.units is not None
            center, radius = self.units.action_transform
            holder.distribution = th.distributions.Normal(center + radius * scaled.loc, radius * scaled.scale)
        return holder

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """A whole set of weights that comes without scales was learned in the env's units, and keeps them."""
        whole = all(prefix + name in state_dict for name, _ in self.named_parameters())
        if self.units is not None and whole and f"{prefix}units.scale" not in state_dict:
            state_dict.update({f"{prefix}units.{key}": one for key, one in self.units.state_without_scales().items()})
            for name, module in self.named_modules():
                if isinstance(module, NormalizedReLU):
                    state_dict.setdefault(f"{prefix}{name}.normalizes", th.tensor(False))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        parameters = super()._get_constructor_parameters() | {"auto_scale": self.units is not None}
        if not getattr(self, "share_features_extractor", True):  # SB3 leaves it out, and then loads the wrong weights.
            parameters["share_features_extractor"] = False
        return parameters

    def __reduce_ex__(self, protocol: Any) -> Any:
        base = vars(type(self)).get("_made_from")
        return super().__reduce_ex__(protocol) if base is None else (_blank, (base,), self.__getstate__())


@cache
def with_units(policy_class: type[BasePolicy]) -> Any:
    """The class that an agent with `auto_scale` builds in place of `policy_class`. Its `load` opens such a policy."""
    if issubclass(policy_class, WithUnits):
        return policy_class
    return type(policy_class.__name__, (WithUnits, policy_class), {"_made_from": policy_class, "__module__": __name__})


def _blank(policy_class: type[BasePolicy]) -> BasePolicy:
    return object.__new__(with_units(policy_class))


def units_of(policy: nn.Module) -> Units | None:
    units = policy._modules.get("units")
    return units if isinstance(units, Units) else None


def value_scale(policy: nn.Module) -> float:
    units = policy._modules.get("units")
    return units.value_scale if type(units) is Units else 1.0


def is_unscaled(head: nn.Module, policy: nn.Module) -> bool:
    """False for a head that was swapped in later, whose outputs the policy gives out as they are."""
    return units_of(policy) is None or any(hook_owner(hook, Units.unscale) for hook in head._forward_hooks.values())
