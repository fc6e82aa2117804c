"""SB3's DQN policies, with a dueling head, noisy layers and a distribution of return as options."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.dqn import policies as sb3

from sb3_ext.networks.q_network import QNetwork
from sb3_ext.networks.units import WithUnits
from sb3_ext.ops.joint_actions import combinations


class MlpPolicy(WithUnits, sb3.DQNPolicy):
    """Takes the arguments of SB3's `DQNPolicy`. The agent sets `dueling`, `noisy` and `atoms` from its switches."""

    def __init__(
        self,
        *args: Any,
        dueling: bool = False,
        noisy: bool = False,
        atoms: Sequence[float] | None = None,
        **kwargs: Any,
    ) -> None:
        self.options: dict[str, Any] = {"dueling": dueling, "noisy": noisy, "atoms": atoms}
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> sb3.QNetwork:
        if isinstance(space := self.action_space, spaces.MultiDiscrete):
            self.net_args["action_space"] = spaces.Discrete(int(np.prod(space.nvec)))
        return QNetwork(**self._update_features_extractor(self.net_args), **self.options).to(self.device)

    def _predict(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        best = super()._predict(obs, deterministic)
        if isinstance(space := self.action_space, spaces.MultiDiscrete):
            return best.new_tensor(combinations(tuple(space.nvec.tolist())))[best]
        return best

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.options


class CnnPolicy(MlpPolicy):
    def __init__(self, *args: Any, features_extractor_class: type = NatureCNN, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


class MultiInputPolicy(MlpPolicy):
    def __init__(self, *args: Any, features_extractor_class: type = CombinedExtractor, **kwargs: Any) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


POLICIES: dict[str, type[BasePolicy]] = {kind.__name__: kind for kind in (MlpPolicy, CnnPolicy, MultiInputPolicy)}
#: Given one of SB3's own classes, an agent builds the same network as for its name.
SB3_POLICIES = {getattr(sb3, name): kind for name, kind in POLICIES.items()}
