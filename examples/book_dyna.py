"""Sutton and Barto's figure 8.2: Dyna-Q in a maze, with 0, 5 and 50 planning steps."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import DynaQ

options = parse_options(__doc__)


def lengths(planning_steps, seed):
    env = gym.make("Grid/DynaMaze-v0", max_episode_steps=-1)
    model = DynaQ(
        "TabularPolicy", env, 0.1, 0.95, epsilon=0.1, planning_steps=planning_steps, keep_episodes=True, seed=seed
    )
    return model.learn(n_episodes=50).episode_lengths


curves = {steps: np.mean([lengths(steps, seed) for seed in range(30)], axis=0) for steps in (0, 5, 50)}

figure, panel = plt.subplots(figsize=(7, 4.2), layout="constrained")
for steps, curve in curves.items():
    panel.plot(range(2, 51), curve[1:], label=f"{steps} planning steps")  # The first episode is a random walk for all.
panel.set(xlabel="episodes", ylabel="steps an episode")
panel.legend()
figure.savefig(options.output / "book_dyna.png", dpi=90)
