"""Rainbow (Hessel et al. 2018), and each of its parts alone."""

from copy import deepcopy
from typing import Any, ClassVar

from torch import nn

from sb3_ext.value_based.base import ValueBasedAlgorithm

SWITCHES = ("double", "dueling", "prioritized", "distributional", "noisy")


class Rainbow(ValueBasedAlgorithm):
    """Takes the arguments of `ValueBasedAlgorithm`, with all five switches on and `n_steps=3`."""

    PRESET: ClassVar[dict[str, Any]] = dict.fromkeys(SWITCHES, True) | {"n_steps": 3}

    def __init__(self, policy: Any, env: Any, learning_rate: Any = None, **kwargs: Any) -> None:
        super().__init__(policy, env, learning_rate, **self.PRESET | kwargs)


class _Preset(Rainbow):
    """One-step targets diverge easily on old exploratory data, hence a short memory and wide layers."""

    MLP: ClassVar[dict[str, Any]] = {"net_arch": [128, 128]}

    def __init__(self, policy: Any, env: Any, *args: Any, buffer_size: int = 10_000, **kwargs: Any) -> None:
        if policy in ("MlpPolicy", "MultiInputPolicy"):
            kwargs["policy_kwargs"] = deepcopy(self.MLP) | (kwargs.get("policy_kwargs") or {})
        super().__init__(policy, env, *args, buffer_size=buffer_size, **kwargs)


class DoubleDQN(_Preset):
    """The online network picks the next action, and the target network values it (van Hasselt et al. 2016)."""

    PRESET: ClassVar = {"double": True}


class DuelingDQN(_Preset):
    """Q is a state's value plus each action's advantage (Wang et al. 2016)."""

    PRESET: ClassVar = {"dueling": True}


class PrioritizedDQN(_Preset):
    """Surprising steps are replayed more often (Schaul et al. 2016)."""

    PRESET: ClassVar = {"prioritized": True}


class C51(_Preset):
    """Learns the distribution of the return (Bellemare et al. 2017)."""

    PRESET: ClassVar = {"distributional": True}


class NoisyDQN(_Preset):
    """Explores through learned noise on its weights (Fortunato et al. 2018)."""

    PRESET: ClassVar = {"noisy": True}
    # With ReLU, about two runs in five diverge on CartPole.
    MLP: ClassVar = _Preset.MLP | {"activation_fn": nn.ELU}
    PEAK_LEARNING_RATE = 1e-3
