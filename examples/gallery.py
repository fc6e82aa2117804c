"""The pictures of the manual's page on pictures."""

import gymnasium as gym
import matplotlib.pyplot as plt

from options import parse_options
from sb3_ext import LearningAnimation, QLearning, ValueIteration, plot_policy

options = parse_options(__doc__)


def solved(name, gamma, **arguments):
    return ValueIteration("TabularPolicy", gym.make(f"Grid/{name}-v0", **arguments), gamma).learn()


learner = QLearning("TabularPolicy", gym.make("Grid/DynaMaze-v0", cell_size=60), gamma=0.95, seed=0)
learner.learn(12_000, LearningAnimation(options.output / "dyna_maze.gif", every=6000 if options.quick else 500, fps=5))

size = 20 if options.quick else 200
pictures = [
    (solved("Teleport", 0.9), "values", "Teleport"),
    (solved("RussellNorvig", 1), "q_values", "RussellNorvig"),
    (solved("Windy", 1), "values", "Windy"),
    (learner, "visits", "DynaMaze, as Q-learning saw it"),
    (solved("FourRooms", 0.9), "values", "FourRooms"),
    (solved("Random", 0.998, size=size, slip=0.2), "values", f"Random, {size}×{size}"),
]
figure, panels = plt.subplots(3, 2, figsize=(7.6, 9), height_ratios=[1, 0.85, 1], layout="constrained")
for panel, (model, show, title) in zip(panels.flat, pictures, strict=True):
    plot_policy(model, env=gym.make("Grid/DynaMaze-v0") if model is learner else None, show=show, title=title, ax=panel)
figure.savefig(options.output / "gallery.png", dpi=50 if options.quick else 140)

plot_policy(solved("FourRooms", 0.9, cell_size=40), options.output / "four_rooms.png")
plot_policy(ValueIteration("TabularPolicy", "Taxi-v4").learn(), options.output / "taxi.png", destination="G")
player = QLearning("TabularPolicy", "Blackjack-v1", "average", gamma=1, epsilon=0.5, seed=0)
plot_policy(player.learn(100 if options.quick else 1_500_000), options.output / "blackjack.png")
