"""Sutton and Barto's example 8.4: prioritized sweeping against Dyna-Q, on ever finer copies of the Dyna maze."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import DynaQ
from sb3_ext.tabular import policy_evaluation, value_iteration

options = parse_options(__doc__)
MAZE = np.array(list(map(list, [".......#.", "..#....#.", "..#....#.", "..#......", ".....#...", "........."])))
SCALES, N_RUNS = ([1, 2], 5) if options.quick else ([1, 2, 3, 4, 6, 8], 20)


def updates_to_solve(scale, prioritized, seed):
    """Until the greedy path is at most a fifth longer than the shortest."""
    layout, ends = MAZE.repeat(scale, 0).repeat(scale, 1), {"start": (2 * scale, 0), "goal": (0, 9 * scale - 1)}
    env = gym.make("Grid/Custom-v0", layout=layout, step_reward=0, goal_reward=1, max_episode_steps=-1, **ends)
    mdp = env.unwrapped.mdp
    enough = (mdp.initial_distribution @ value_iteration(mdp, 0.95).values) ** 1.2
    model = DynaQ("TabularPolicy", env, 1, 0.95, epsilon=0.1, planning_steps=5, prioritized=prioritized, seed=seed)
    while mdp.initial_distribution @ policy_evaluation(mdp, model.q_table.argmax(1), 0.95) < enough:
        model.learn(n_episodes=1, reset_num_timesteps=False)
    return model.planning_updates + (0 if prioritized else model.num_timesteps)


figure, panel = plt.subplots(figsize=(7, 4.2), layout="constrained")
curves = {}
for name, prioritized in (("Dyna-Q", False), ("Prioritized sweeping", True)):
    curves[name] = [
        np.median([updates_to_solve(scale, prioritized, seed) for seed in range(N_RUNS)]) for scale in SCALES
    ]
    panel.loglog([47 * scale**2 for scale in SCALES], curves[name], "o-", label=name)
panel.set(xlabel="states", ylabel="updates until the path is nearly the shortest")
panel.legend()
figure.savefig(options.output / "book_prioritized_sweeping.png", dpi=90)
