"""Rainbow (Hessel et al. 2018), and each of its parts alone."""

from dataclasses import KW_ONLY

from sb3_ext.common.arguments import with_arguments
from sb3_ext.replay.buffer import WindowBuffer
from sb3_ext.value_based.base import ValueBasedAlgorithm

SWITCHES = ("double", "dueling", "prioritized", "distributional", "noisy")
#: A one-step target carries a reward back one step at each sync, and is unsteady on old data or at a lasting high rate.
QUICK_SYNC, SHORT_MEMORY, SHORT_HALF_LIFE, QUICK_SETTLING = 100, 20_000, 2000, 4


@with_arguments
class Rainbow(ValueBasedAlgorithm):
    """DQN with all five switches on, and targets of three steps.

    With one of SB3's buffers, such as `HerReplayBuffer`, the defaults are `prioritized=False` and `n_steps=1`.
    """

    n_steps: int = 3
    _: KW_ONLY
    double: bool = True
    dueling: bool = True
    prioritized: bool = True
    distributional: bool = True
    noisy: bool = True

    def __post_init__(self, _init_setup_model: bool) -> None:
        if not issubclass(self.replay_buffer_class or WindowBuffer, WindowBuffer):
            plain = {"prioritized": False, "n_steps": (self.replay_buffer_kwargs or {}).get("n_steps", 1)}
            vars(self).update({name: value for name, value in plain.items() if name not in self._passed})
        super().__post_init__(_init_setup_model)


@with_arguments
class DoubleDQN(ValueBasedAlgorithm):
    """The online network picks the next action, and the target network values it (van Hasselt et al. 2016)."""

    buffer_size: int = SHORT_MEMORY
    target_update_interval: int = 2 * QUICK_SYNC
    _: KW_ONLY
    double: bool = True
    PEAK_LEARNING_RATE, RATE_HALF_LIFE, RESTING_PACE = 2e-3, 1500, QUICK_SETTLING


@with_arguments
class DuelingDQN(ValueBasedAlgorithm):
    """Q is a state's value plus each action's advantage (Wang et al. 2016)."""

    buffer_size: int = SHORT_MEMORY
    target_update_interval: int = 2 * QUICK_SYNC
    _: KW_ONLY
    dueling: bool = True
    RATE_HALF_LIFE, RESTING_PACE = SHORT_HALF_LIFE, QUICK_SETTLING


@with_arguments
class PrioritizedDQN(ValueBasedAlgorithm):
    """Surprising steps are replayed more often (Schaul et al. 2016)."""

    buffer_size: int = SHORT_MEMORY
    target_update_interval: int = QUICK_SYNC
    _: KW_ONLY
    prioritized: bool = True
    RATE_HALF_LIFE, RESTING_PACE = SHORT_HALF_LIFE, QUICK_SETTLING


@with_arguments
class C51(ValueBasedAlgorithm):
    """Learns the distribution of the return (Bellemare et al. 2017)."""

    buffer_size: int = SHORT_MEMORY
    target_update_interval: int = QUICK_SYNC
    _: KW_ONLY
    distributional: bool = True
    RATE_HALF_LIFE, RESTING_PACE = SHORT_HALF_LIFE, QUICK_SETTLING


@with_arguments
class NoisyDQN(ValueBasedAlgorithm):
    """Explores through learned noise on its weights (Fortunato et al. 2018)."""

    buffer_size: int = SHORT_MEMORY
    target_update_interval: int = QUICK_SYNC
    _: KW_ONLY
    noisy: bool = True
    RATE_HALF_LIFE, RESTING_PACE = SHORT_HALF_LIFE, QUICK_SETTLING
