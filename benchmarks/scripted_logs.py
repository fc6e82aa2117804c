"""Scripted logs of several qualities."""

import functools

import gymnasium as gym
import numpy as np

from sb3_ext import Demonstrations
from tasks import TASKS, SampledTask, classic


class Remember(gym.ObservationWrapper):
    def observation(self, observation):
        self.unwrapped.observation = observation
        return observation


def land(env):
    return gym.envs.box2d.lunar_lander.heuristic(env, env.observation)


LANDER = SampledTask("LunarLander", "", 0, lambda: Remember(classic("LunarLander-v3")()), 50, land)
#: Each task, and how many episodes its logs have.
LOGGED = {"CartPole": (TASKS["CartPole"], 40), "LunarLander": (LANDER, 60), "Boiler": (TASKS["Boiler"], 200)}
LOGGED["Inventory"] = TASKS["Inventory"], 200
#: The share of random actions in each episode, in turn.
QUALITIES = {"expert": [0.0], "noisy": [0.2], "mixed": [1.0, 0.8, 0.6, 0.4, 1.0, 0.8, 0.6, 0.1], "poor": [0.9]}


@functools.cache
def make_log(name, quality, seed):
    (task, n_episodes), rng = LOGGED[name], np.random.default_rng(seed)
    env, best = task.make(), task.best_actions() if name == "Inventory" else None

    def act(noise, state):
        scripted = task.reference(env.unwrapped) if best is None else best[int(state[0])]
        action = rng.integers(env.action_space.n) if rng.random() < noise else scripted
        return action, noise / env.action_space.n + (1 - noise) * (action == scripted)

    noises = np.resize(QUALITIES[quality], n_episodes)
    return Demonstrations(
        Demonstrations.collect(functools.partial(act, noise), env, 1, seed=1000 * seed + number)[0]
        for number, noise in enumerate(noises)
    )
