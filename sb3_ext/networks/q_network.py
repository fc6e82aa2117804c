"""SB3's Q-network, with a dueling head, noisy layers and a distribution of return as options."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn import policies as sb3
from torch import nn

from sb3_ext.networks.derive import derive, wakes_torch_threads
from sb3_ext.networks.modules import Dueling, NoisyLinear
from sb3_ext.networks.network import Network
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.stock import overridden
from sb3_ext.networks.torch_network import TorchNetwork
from sb3_ext.networks.units import is_unscaled, value_scale

_LEARNS_FROM_OUTPUTS = (
    "A distributional agent learns from its Q-network's outputs(), so a change made by its forward() or by a forward "
    "hook would have no effect. Override outputs(), or hook a layer."
)


class QNetwork(sb3.QNetwork):
    """With every option off, this is SB3's network, weight for weight. `forward` always gives Q-values."""

    atoms: th.Tensor | None

    def __init__(
        self,
        *args: Any,
        dueling: bool = False,
        noisy: bool = False,
        atoms: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.options = {"dueling": dueling, "noisy": noisy, "atoms": atoms}
        self.register_buffer("atoms", None if atoms is None else th.tensor(atoms), persistent=False)
        n_actions, layers = int(self.action_space.n), list(self.q_net)
        if dueling or atoms is not None:
            layers[-1] = nn.Linear(layers[-1].in_features, (n_actions + dueling) * len(atoms or [0]))  # type: ignore[arg-type]
        # As in the paper, the layer that reads the observation stays exact, if there is another to be noisy.
        first_noisy = int(len(layers) > 1 and not list(self.features_extractor.parameters()))
        for index, layer in enumerate(layers):
            if noisy and index >= first_noisy and type(layer) is nn.Linear:
                layers[index] = NoisyLinear(layer.in_features, layer.out_features)
        if self.atoms is not None:
            self._start_near_zero(layers[-1], self.atoms)  # type: ignore[arg-type]
            #: Where a distribution's mean is put into the env's units.
            self.expectation = nn.Identity()
        self.q_net = nn.Sequential(*layers, *([Dueling(n_actions)] if dueling else []))

    @staticmethod
    def _start_near_zero(layer: nn.Linear, atoms: th.Tensor) -> None:
        """Begin with little mass on far atoms, where a little would swamp the mean."""
        with th.no_grad():
            layer.bias.view(-1, len(atoms)).sub_(th.log1p((atoms / 10) ** 2))

    def outputs(self, obs: PyTorchObs) -> th.Tensor:
        """`[N, A]` values, or `[N, A·atoms]` logits."""
        return super().forward(obs)

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        outputs = self.outputs(obs)
        return outputs if self.atoms is None else self.means(outputs)

    def means(self, logits: th.Tensor) -> th.Tensor:
        assert self.atoms is not None
        return self.expectation(logits.unflatten(1, (-1, len(self.atoms))).softmax(dim=2) @ self.atoms)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.options


def last_layer(module: nn.Module) -> list[nn.Module]:
    """The layer that Q-values are linear in, if there is one."""
    layers = [layer for layer in getattr(module, "q_net", nn.Module()).children() if type(layer) is not Dueling]
    return layers[-1:] if getattr(module, "atoms", None) is None else []


def _logits(module: Any, observations: Any) -> th.Tensor:
    """Hooks on the whole network run too, and may look at its Q-values."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return module.outputs(observations)
    seen: list[th.Tensor] = []
    with module.q_net.register_forward_hook(lambda _, __, logits: seen.append(logits)):
        q_values = module(observations)
    if not th.equal(q_values, module.means(seen[0])):
        raise ValueError(_LEARNS_FROM_OUTPUTS)
    return seen[0]


def q_network(module: sb3.QNetwork, policy: BasePolicy) -> tuple[Network, list[nn.Module]]:
    """Maps observations to the outputs that a `Head` reads, in scaled units. Also returns the modules that it uses."""
    parameters = ParameterVector(parameter for parameter in module.parameters() if parameter.requires_grad)
    changed = overridden(module, ["forward", "outputs", "extract_features"])
    logits = isinstance(module, QNetwork) and module.atoms is not None
    if logits and "forward" in changed:
        raise ValueError(_LEARNS_FROM_OUTPUTS)
    recognised = isinstance(module, sb3.QNetwork) and not changed and not wakes_torch_threads(policy)
    if recognised and (logits or is_unscaled(module.q_net, policy)):
        fast = derive(module, module.features_extractor, [module.q_net], parameters)
        if fast is not None:
            return fast, [module]
    forward = partial(_logits, module) if logits else lambda observations: module(observations) / value_scale(policy)
    return TorchNetwork(module, forward, parameters, train_mode=True), [policy]
