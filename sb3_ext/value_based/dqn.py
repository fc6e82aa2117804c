"""Deep Q-learning (Mnih et al. 2015)."""

import stable_baselines3 as sb3
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.common.arguments import with_arguments
from sb3_ext.value_based.base import ValueBasedAlgorithm


@with_arguments
class DQN(ValueBasedAlgorithm):
    """SB3's DQN, with its defaults. Every switch of `Rainbow` is here too, and off."""

    learning_rate: float | Schedule = 1e-4
    buffer_size: int = 1_000_000
    learning_starts: int = 100
    batch_size: int = 32
    target_update_interval: int = 10_000
    exploration_fraction: float = 0.1
    exploration_initial_eps: float = 1.0
    exploration_final_eps: float = 0.05

    TWIN = sb3.DQN
