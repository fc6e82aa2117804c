"""The algorithms that Stable-Baselines3 lacks. Importing this package also registers the `Grid/...` envs."""

from sb3_ext.gridworlds.pictures import LearningAnimation, plot_policy, record_gif
from sb3_ext.gridworlds.vec_env import GridVecEnv
from sb3_ext.imitation.demonstrations import Demonstrations
from sb3_ext.policy_gradient.npg import NPG
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.tabular.control import SARSA, DoubleQLearning, ExpectedSARSA, MonteCarlo, QLearning
from sb3_ext.tabular.planners import PolicyIteration, ValueIteration
from sb3_ext.tabular.policy import TabularPolicy
from sb3_ext.tabular.prediction import MCPrediction, TDPrediction
from sb3_ext.value_based.dqfd import DQfD
from sb3_ext.value_based.rainbow import C51, DoubleDQN, DuelingDQN, NoisyDQN, PrioritizedDQN, Rainbow
from sb3_ext.value_based.retrace import Retrace

__all__ = [
    "C51",
    "NPG",
    "REINFORCE",
    "SARSA",
    "DQfD",
    "Demonstrations",
    "DoubleDQN",
    "DoubleQLearning",
    "DuelingDQN",
    "ExpectedSARSA",
    "GridVecEnv",
    "LearningAnimation",
    "MCPrediction",
    "MonteCarlo",
    "NoisyDQN",
    "PolicyIteration",
    "PrioritizedDQN",
    "QLearning",
    "Rainbow",
    "Retrace",
    "TDPrediction",
    "TabularPolicy",
    "ValueIteration",
    "plot_policy",
    "record_gif",
]
