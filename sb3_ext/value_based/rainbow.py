"""Rainbow (Hessel et al. 2018), and each of its parts alone."""

from typing import Any, ClassVar

from sb3_ext.value_based.base import ValueBasedAlgorithm

SWITCHES = ("double", "dueling", "prioritized", "distributional", "noisy")


class Rainbow(ValueBasedAlgorithm):
    """Takes the arguments of `ValueBasedAlgorithm`, with all five switches on and `n_steps=3`."""

    PRESET: ClassVar[dict[str, Any]] = dict.fromkeys(SWITCHES, True) | {"n_steps": 3}

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **self.PRESET | kwargs)


class DoubleDQN(Rainbow):
    """The online network picks the next action, and the target network values it (van Hasselt et al. 2016)."""

    PRESET: ClassVar = {"double": True}


class DuelingDQN(Rainbow):
    """Q is a state's value plus each action's advantage (Wang et al. 2016)."""

    PRESET: ClassVar = {"dueling": True}


class PrioritizedDQN(Rainbow):
    """Surprising steps are replayed more often (Schaul et al. 2016)."""

    PRESET: ClassVar = {"prioritized": True}


class C51(Rainbow):
    """Learns the distribution of the return (Bellemare et al. 2017)."""

    PRESET: ClassVar = {"distributional": True}


class NoisyDQN(Rainbow):
    """Explores through learned noise on its weights (Fortunato et al. 2018)."""

    PRESET: ClassVar = {"noisy": True}
