"""Q-policies that also hold a clone of the logger, and keep to the actions that it takes."""

import math
from typing import Any

import torch as th
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_ext.networks.q_network import QNetwork
from sb3_ext.networks.units import attach_units
from sb3_ext.value_based import policies


class MlpPolicy(policies.MlpPolicy):
    """`logger_net` has the layers of a plain Q-network, and gives the logits of the logger's actions."""

    def __init__(self, *args: Any, support: float = 0.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.support = support
        self.logger_net = QNetwork(**self._update_features_extractor(self.net_args))
        self.optimizer.param_groups[0]["params"] += list(self.logger_net.parameters())
        if self.units is not None:
            attach_units(self.units, self.logger_net)

    def supported(self, obs: PyTorchObs, action_masks: th.Tensor | None = None) -> th.Tensor:
        """`[N, A]`: the legal actions that are at least `support` times as likely as the likeliest legal one."""
        logits = self.logger_net(obs) if self.units is None else self.logger_net(obs) / self.units.scale
        if action_masks is not None:
            logits = logits.masked_fill(~action_masks.bool(), -math.inf)
        likely = (logits - logits.amax(1, keepdim=True)).exp() >= self.support
        return likely if action_masks is None else likely & action_masks.bool()

    def _predict(self, obs: PyTorchObs, deterministic: bool = True, action_masks: th.Tensor | None = None) -> th.Tensor:
        return self.q_net(obs).masked_fill(~self.supported(obs, action_masks), -math.inf).argmax(1)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"support": self.support}


class CnnPolicy(MlpPolicy):
    def __init__(self, *args: Any, features_extractor_class: type = NatureCNN, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class MultiInputPolicy(MlpPolicy):
    def __init__(self, *args: Any, features_extractor_class: type = CombinedExtractor, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


POLICIES: dict[str, type[BasePolicy]] = {kind.__name__: kind for kind in (MlpPolicy, CnnPolicy, MultiInputPolicy)}
