"""The algorithms that Stable-Baselines3 lacks. Importing this package also registers the `Grid/...` envs."""

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.evaluation import evaluate_policy
from sb3_ext.common.grid_vec_env import GridVecEnv
from sb3_ext.common.saving import alias_moved_modules
from sb3_ext.common.vector_env import GymVecEnv
from sb3_ext.data.demonstrations import Demonstrations
from sb3_ext.networks.modules import SmallCNN
from sb3_ext.networks.units import with_units
from sb3_ext.offline.bc import BC
from sb3_ext.offline.estimates import Estimate, EstimateCallback, estimate_return
from sb3_ext.offline.offline_dqn import OfflineDQN
from sb3_ext.pictures.pictures import LearningAnimation, plot_policy, record_gif, watch
from sb3_ext.policy_gradient.a2c import A2C
from sb3_ext.policy_gradient.a3c.agent import A3C
from sb3_ext.policy_gradient.acer import ACER
from sb3_ext.policy_gradient.actor_critic import ActorCritic
from sb3_ext.policy_gradient.lagrangian import LagrangianPG
from sb3_ext.policy_gradient.npg import NPG
from sb3_ext.policy_gradient.off_policy_reinforce import OffPolicyREINFORCE
from sb3_ext.policy_gradient.ppo import PPO
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.policy_gradient.trpo import TRPO
from sb3_ext.studies.comparison import Comparison
from sb3_ext.studies.study import compare
from sb3_ext.tabular.control import SARSA, DoubleQLearning, ExpectedSARSA, MonteCarlo, QLearning, TabularRetrace
from sb3_ext.tabular.dyna import DynaQ
from sb3_ext.tabular.planners import PolicyIteration, ValueIteration
from sb3_ext.tabular.policy import TabularPolicy
from sb3_ext.tabular.prediction import MCPrediction, TDPrediction
from sb3_ext.value_based.dqfd import DQfD
from sb3_ext.value_based.dqn import DQN
from sb3_ext.value_based.rainbow import C51, DoubleDQN, DuelingDQN, NoisyDQN, PrioritizedDQN, Rainbow
from sb3_ext.value_based.retrace import Retrace

alias_moved_modules()

__all__ = [
    "A2C",
    "A3C",
    "ACER",
    "BC",
    "C51",
    "DQN",
    "NPG",
    "PPO",
    "REINFORCE",
    "SARSA",
    "TRPO",
    "ActorCritic",
    "Comparison",
    "DQfD",
    "Demonstrations",
    "DoubleDQN",
    "DoubleQLearning",
    "DuelingDQN",
    "DynaQ",
    "Estimate",
    "EstimateCallback",
    "ExpectedSARSA",
    "GridVecEnv",
    "GymVecEnv",
    "LagrangianPG",
    "LearningAnimation",
    "MCPrediction",
    "MonteCarlo",
    "NoisyDQN",
    "OffPolicyREINFORCE",
    "OfflineDQN",
    "PolicyIteration",
    "PrioritizedDQN",
    "QLearning",
    "Rainbow",
    "Retrace",
    "SmallCNN",
    "TDPrediction",
    "TabularPolicy",
    "TabularRetrace",
    "ValueIteration",
    "compare",
    "estimate_return",
    "evaluate_policy",
    "plot_policy",
    "record_gif",
    "watch",
    "with_arguments",
    "with_units",
]
