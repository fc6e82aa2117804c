"""The algorithms that Stable-Baselines3 lacks."""

from sb3_ext.imitation.demonstrations import Demonstrations
from sb3_ext.policy_gradient.npg import NPG
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.value_based.dqfd import DQfD
from sb3_ext.value_based.retrace import Retrace

__all__ = ["NPG", "REINFORCE", "DQfD", "Demonstrations", "Retrace"]
