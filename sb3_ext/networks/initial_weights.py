"""Initial weights for standardized inputs, in place of SB3's orthogonal ones with no biases."""

from typing import Any

from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_ext.networks.units import units_of

#: A smooth critic's first weights, as a share of SB3's.
SMOOTHING = 0.3


def _linear_layers(policy: Any, name: str) -> list[nn.Linear]:
    units = units_of(policy)
    if units is None or not units.keys or type(policy.mlp_extractor) is not MlpExtractor:
        return []
    return [layer for layer in getattr(policy.mlp_extractor, name) if type(layer) is nn.Linear]


def _spread(layer: nn.Linear) -> None:
    layer.weight.data /= layer.weight.data.square().sum(1).mean().sqrt().clamp(max=1)
    nn.init.uniform_(layer.bias, -1, 1)


def spread_first_layers(policy: Any) -> None:
    """Start each tanh unit with a slope near 1 and a threshold of its own.

    On a few inputs, SB3's initial weights give an odd and nearly linear function, which small steps leave slowly.
    """
    for first in _linear_layers(policy, "policy_net")[:1] + _linear_layers(policy, "value_net")[:1]:
        _spread(first)


def smooth_critic(policy: Any) -> None:
    """Start the critic's tanh units nearly constant, so that a rise in all values is learned as just that.

    Otherwise the states that are visited most rise first, and the actor learns to keep to them.
    """
    if layers := _linear_layers(policy, "value_net"):
        layers[0].weight.data *= SMOOTHING
        nn.init.uniform_(layers[0].bias, -1, 1)
        nn.init.uniform_(layers[-1].bias, -2, 2)


def keep_noise_alive(policy: Any) -> None:
    """gSDE's noise is linear in the actor's features: without biases, 0 in the mean state and the first rollout."""
    for first in _linear_layers(policy, "policy_net")[:1]:
        if first.weight.any() and not first.bias.any():
            _spread(first)
    biases = [weight for name, weight in policy.named_parameters() if name.endswith("bias") and "value" not in name]
    if (units := units_of(policy)) is not None and not any(bias.any() for bias in biases):
        units.stand_in = 1.0
