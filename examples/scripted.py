"""Scripted demonstrators, for the examples and the benchmarks."""

import gymnasium as gym
import numpy as np

from sb3_ext import Demonstrations


def demonstrations(env_id, noise=0.0, seed=0, n_episodes=10):
    """For CartPole, MountainCar or LunarLander. A share `noise` of the actions is random."""
    env, rng = gym.make(env_id), np.random.default_rng(seed)

    def act(state):
        if rng.random() < noise:
            return rng.integers(env.action_space.n)
        if env_id == "CartPole-v1":
            return int(np.dot(state, (0.1, 0.5, 10, 2)) > 0)
        if env_id == "MountainCar-v0":
            return 2 if state[1] > 0 else 0
        return gym.envs.box2d.lunar_lander.heuristic(env, state)

    return Demonstrations.collect(act, env, n_episodes, seed=seed)
