"""Tianshou's REINFORCE, NPG and Rainbow on CartPole, set up as ours are in deep_cases.py."""

import gymnasium as gym
import torch
from tianshou.algorithm import NPG, RainbowDQN, Reinforce
from tianshou.algorithm.modelfree.c51 import C51Policy
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, PrioritizedVectorReplayBuffer, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams, OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic, NoisyLinear

ACTIONS = gym.spaces.Discrete(2)


def body():
    return Net(state_shape=(4,), hidden_sizes=[64, 64], activation=torch.nn.Tanh)


def prepare(kind, steps, n_envs):
    torch.manual_seed(0)
    envs, optimizer = DummyVectorEnv([lambda: gym.make("CartPole-v1")] * n_envs), AdamOptimizerFactory(lr=1e-3)
    if kind == "rainbow":
        heads = ({"linear_layer": NoisyLinear},) * 2
        network = Net(
            state_shape=(4,),
            action_shape=2,
            hidden_sizes=[64, 64],
            softmax=True,
            num_atoms=51,
            dueling_param=heads,
            linear_layer=NoisyLinear,
        )
        algorithm = RainbowDQN(
            policy=C51Policy(model=network, action_space=ACTIONS),
            optim=optimizer,
            n_step_return_horizon=3,
            target_update_freq=125,
        )
        buffer = PrioritizedVectorReplayBuffer(100_000, n_envs, alpha=0.5, beta=0.4)
        settings = {
            "collection_step_num_env_steps": 4,
            "update_step_num_gradient_steps_per_sample": 0.25,
            "batch_size": 32,
        }
    else:
        actor = DiscreteActor(preprocess_net=body(), action_shape=2)
        policy = ProbabilisticActorPolicy(
            actor=actor, dist_fn=torch.distributions.Categorical, action_space=ACTIONS, action_scaling=False
        )
        buffer, settings = VectorReplayBuffer(20_000, n_envs), {"batch_size": None}
        if kind == "npg":
            # Its critic takes 10 steps on the whole rollout, which is less work than our 160 minibatches.
            algorithm = NPG(
                policy=policy, critic=DiscreteCritic(preprocess_net=body()), optim=optimizer, optim_critic_iters=10
            )
        else:
            algorithm = Reinforce(policy=policy, optim=optimizer)
            settings |= {"collection_step_num_env_steps": None, "collection_step_num_episodes": 4 * n_envs}
    collector = Collector(algorithm, envs, buffer)
    parameters = OffPolicyTrainerParams if kind == "rainbow" else OnPolicyTrainerParams
    settings |= {"max_epochs": 1, "epoch_num_steps": steps, "verbose": False, "show_progress": False}
    return lambda: algorithm.run_training(parameters(training_collector=collector, **settings)).train_step
