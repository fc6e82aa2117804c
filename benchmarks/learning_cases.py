"""What benchmarks/learning.py trains. Unless a title says otherwise, every argument is at its default."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_ext
from sb3_ext.tabular import policy_evaluation
from tabular_cases import matrix_of, rewards_of
from tabular_envs import FiniteMDP

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
from scripted import demonstrations

CART, CAR, LANDER, PENDULUM = "CartPole-v1", "MountainCar-v0", "LunarLander-v3", "Pendulum-v1"
GRIDS = ["Corners", "Windy", "Cliff", "DynaMaze", "FourRooms", "RussellNorvig", "RandomWalk", "MaximizationBias"]
TABULAR_ENVS = [*(f"Grid/{name}-v0" for name in GRIDS), "FrozenLake8x8-v1", "Taxi-v4"]
SLIPPERY_ENVS = [
    ("FrozenLake8x8-v1", {}),
    ("CliffWalkingSlippery-v1", {}),
    ("Grid/Windy-v0", {"stochastic_wind": True, "king_moves": True}),
    ("Grid/Random-v0", {"slip": 0.2}),
    ("Grid/Random-v0", {"size": 15, "slip": 0.4, "step_reward": 0, "goal_reward": 1}),
]
#: RL Zoo's settings for DQN on MountainCar.
ZOO_DQN = {"learning_rate": 4e-3, "batch_size": 128, "buffer_size": 10_000, "learning_starts": 1000, "gamma": 0.98}
ZOO_DQN |= {"target_update_interval": 600, "train_freq": 16, "gradient_steps": 8, "exploration_fraction": 0.2}
ZOO_DQN |= {"exploration_final_eps": 0.07, "policy_kwargs": {"net_arch": [256, 256]}}


@dataclass
class Case:
    #: From a seed, the score; or that and the seconds of training, if it keeps its own time.
    score: Callable[[int], float | tuple[float, float]]
    target: float | None = None
    n_seeds: int = 5


def n_test_episodes(env_id):
    return 200 if env_id == PENDULUM else 20  # Its return depends mostly on where the pendulum starts.


def final_score(name, env_id, n_steps, seed, /, noise=0.0, **arguments):
    if name in ("DQfD", "BC"):
        arguments["demonstrations"] = demonstrations(env_id, noise, seed)
    kind = DQN if name == "DQN" else getattr(sb3_ext, name)
    model = kind(
        "MlpPolicy", env_id, seed=seed, device="cpu", **arguments | ({"start_method": "fork"} if name == "A3C" else {})
    )
    envs = make_vec_env(env_id, 10, seed=10_000 + 10 * seed)
    return evaluate_policy(model.learn(n_steps), envs, n_test_episodes(env_id))[0]


def demonstrator_score(env_id, noise, seed):
    return demonstrations(env_id, noise, seed).returns.mean()


def thousands_of_steps_to_solve(name, seed):
    envs = make_vec_env(CART, 10, seed=10_000 + 10 * seed)
    stop = EvalCallback(envs, StopTrainingOnRewardThreshold(475), n_eval_episodes=20, eval_freq=1000, verbose=0)
    return getattr(sb3_ext, name)("MlpPolicy", CART, seed=seed, device="cpu").learn(200_000, stop).num_timesteps / 1000


def bits_flipped(name, seed):
    envs = make_vec_env(partial(BitFlippingEnv, 12, max_steps=12), 10, seed=10_000 + 10 * seed)
    model = getattr(sb3_ext, name)(
        "MultiInputPolicy", BitFlippingEnv(12, max_steps=12), replay_buffer_class=HerReplayBuffer, seed=seed
    )
    returns = evaluate_policy(model.learn(20_000), envs, 200, return_episode_rewards=True)[0]
    return 100 * np.mean(np.array(returns) > -12)


def share_of_optimum(name, env_id, n_steps, seed, **options):
    """Exactly, from the start states. On-policy learners are held to the best ε-greedy policy."""
    env = gym.make(env_id, **options)
    model, mdp = getattr(sb3_ext, name)("TabularPolicy", env, seed=seed).learn(n_steps), FiniteMDP.from_env(env)
    model.exploration_rate = epsilon = model.exploration_rate if model.ON_POLICY else 0
    legal, values, rewards = model.policy.table("legal"), np.zeros(mdp.n_states), rewards_of(mdp)
    going_on = matrix_of(mdp, terminating=True)
    for _ in range(2500):
        q_table = (rewards + model.gamma * (going_on @ values)).reshape(legal.shape)
        values = (1 - epsilon) * q_table.max(1, where=legal, initial=-np.inf) + epsilon * q_table.mean(1, where=legal)
    learned = policy_evaluation(mdp, model.action_probabilities(np.arange(mdp.n_states)), model.gamma)
    best, got = mdp.initial_distribution @ values, mdp.initial_distribution @ learned
    return 100 * (1 - (best - got) / max(abs(best), 1e-3))


def worst_share(name, n_steps, seed):
    return min(share_of_optimum(name, env_id, n_steps, seed) for env_id in TABULAR_ENVS)


def worst_slippery_share(name, n_steps, seed):
    return min(share_of_optimum(name, env_id, n_steps, seed, **options) for env_id, options in SLIPPERY_ENVS)


def run(name, env_id, n_steps, /, target=None, note="", n_seeds=5, **arguments):
    title = f"{name}, {env_id}, {n_steps // 1000}k {'samples' if name == 'BC' else 'steps'}{note and ', '}{note}"
    return {title: Case(partial(final_score, name, env_id, n_steps, **arguments), target, n_seeds)}


CASES = {}
for agent in ("REINFORCE", "OffPolicyREINFORCE", "ActorCritic", "A3C"):
    CASES |= run(agent, CART, 200_000, 475, n_seeds=20)
for agent in (
    "NPG",
    "LagrangianPG",
    "ACER",
    "Retrace",
    "Rainbow",
    "DoubleDQN",
    "DuelingDQN",
    "PrioritizedDQN",
    "C51",
    "NoisyDQN",
    "DQfD",
    "BC",
):
    CASES |= run(agent, CART, 100_000, 475, n_seeds=20)
for agent in ("REINFORCE", "OffPolicyREINFORCE"):
    CASES[f"{agent}, thousands of steps until it first scores 475 on {CART}"] = Case(
        partial(thousands_of_steps_to_solve, agent)
    )
CASES["Rainbow with `HerReplayBuffer`, 20k steps, % of 12-bit BitFlipping solved"] = Case(
    partial(bits_flipped, "Rainbow"), 99
)
CASES |= run("NPG", PENDULUM, 100_000, -200) | run("Retrace", LANDER, 100_000)
CASES |= run("DQfD", CAR, 20_000, -130) | run("DQN", CAR, 20_000, note="SB3 with RL Zoo's settings", **ZOO_DQN)
CASES |= run("DQfD", CAR, 30_000, -110) | run("DQfD", LANDER, 25_000, 200)
for env_id, n_steps in ((CAR, 30_000), (LANDER, 25_000)):
    CASES[f"The scripted demonstrator, {env_id}, 30% random actions"] = Case(partial(demonstrator_score, env_id, 0.3))
    CASES |= run("BC", env_id, 300_000, note="from those", noise=0.3) | run(
        "DQfD", env_id, n_steps, note="from those", noise=0.3
    )
for agent, millions in [
    ("QLearning", 5),
    ("DoubleQLearning", 5),
    ("SARSA", 10),
    ("ExpectedSARSA", 10),
    ("MonteCarlo", 30),
    ("TabularRetrace", 5),
    ("DynaQ", 1),
]:
    CASES[f"{agent}, {millions}M steps, % of the optimum on the worst of ten envs"] = Case(
        partial(worst_share, agent, millions * 10**6), 99
    )
for agent in ("QLearning", "DoubleQLearning"):
    CASES[f"{agent}, 5M steps, % of the optimum on the worst of five slippery envs"] = Case(
        partial(worst_slippery_share, agent, 5 * 10**6), 99
    )
