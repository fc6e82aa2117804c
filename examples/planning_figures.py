"""Sutton and Barto's figures 3.2, 3.5 and 4.1: the values of the 5×5 grid, and sweeps on the 4×4."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import ValueIteration, plot_policy
from sb3_ext.tabular import policy_evaluation

options = parse_options(__doc__)


def save(rows, name):
    plt.imsave(options.output / name, np.vstack([np.hstack(row) for row in rows]))


env = gym.make("Grid/Teleport-v0", cell_size=76).unwrapped
env.set_overlay(values=policy_evaluation(env.mdp, np.full((25, 4), 0.25), gamma=0.9), title="The uniform policy")
planner = ValueIteration("TabularPolicy", env, gamma=0.9).learn()
save([[env.draw(), plot_policy(planner, title="The optimal policy")]], "teleport_values.png")

env, pictures = gym.make("Grid/Corners-v0", cell_size=56).unwrapped, []
reached = np.array([[env.P[state][action][0][1] for action in range(4)] for state in range(16)])
for sweeps in (1, 2, 3, 10, 30, None):
    values = policy_evaluation(env.mdp, np.full((16, 4), 0.25), gamma=1, sweeps=sweeps)
    greedy = np.isclose(values[reached], values[reached].max(1, keepdims=True))
    title = f"Sweep {sweeps}" if sweeps else "The limit"
    env.set_overlay(values=values, policy=greedy / greedy.sum(1, keepdims=True), title=title, limits=(-22, 0))
    pictures.append(env.draw())
save([pictures[:3], pictures[3:]], "corner_sweeps.png")
