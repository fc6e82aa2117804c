"""Sutton and Barto's figures 8.4 and 8.5: Dyna-Q and Dyna-Q+ when a path is blocked, and when a shortcut opens."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import DynaQ

options = parse_options(__doc__)
#: The row of walls, the change to it, and the steps before and after that.
MAZES = {
    "Blocking maze": ("########.", {"add": [(3, 8)], "remove": [(3, 0)]}, 1000, 2000),
    "Shortcut maze": (".########", {"remove": [(3, 8)]}, 3000, 3000),
}
SETTINGS = {"learning_rate": 1, "gamma": 0.95, "epsilon": 0.1, "planning_steps": 50, "model": "latest"}


def total_reward(walls, change, before, after, bonus, seed):
    layout = ["........G", ".........", ".........", walls, ".........", "...S....."]
    env = gym.make("Grid/Custom-v0", layout=layout, step_reward=0, goal_reward=1)
    model = DynaQ("TabularPolicy", env, exploration_bonus=bonus, keep_episodes=True, seed=seed, **SETTINGS)
    model.learn(before)
    env.unwrapped.set_walls(**change)
    model.learn(after, reset_num_timesteps=False)
    return np.bincount(model.episode_lengths.cumsum(), model.episode_returns, before + after + 1).cumsum()


figure, panels = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
curves = {}
for panel, (title, maze) in zip(panels, MAZES.items(), strict=True):
    for name, bonus in (("Dyna-Q+", 1e-3), ("Dyna-Q", 0)):
        curves[title, name] = np.mean(
            [total_reward(*maze, bonus, seed) for seed in range(10 if options.quick else 50)], axis=0
        )
        panel.plot(curves[title, name], label=name)
    panel.axvline(maze[2], color="grey", linestyle=":", label="the walls change")
    panel.set(title=title, xlabel="steps", ylabel="total reward")
    panel.legend()
figure.savefig(options.output / "book_changing_mazes.png", dpi=90)
