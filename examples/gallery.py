"""The pictures of the gridworld gallery."""

import gymnasium as gym
import matplotlib.pyplot as plt

from options import parse_options
from sb3_ext import LearningAnimation, QLearning, ValueIteration, plot_policy

options = parse_options(__doc__)


def solved(name, gamma, show="values", title=None, **arguments):
    planner = ValueIteration("TabularPolicy", gym.make(f"Grid/{name}-v0", **arguments), gamma).learn()
    return plot_policy(planner, show=show, title=title or name)


windy = gym.make("Grid/Windy-v0", render_mode="rgb_array")
planner = ValueIteration("TabularPolicy", windy, gamma=1).learn()
windy.unwrapped.set_overlay(title="Windy, with the agent's trail")
state, _ = windy.reset()
for _ in range(14):
    state = windy.step(planner.predict(state)[0])[0]
learner = QLearning("TabularPolicy", gym.make("Grid/DynaMaze-v0", cell_size=60), gamma=0.95, seed=0)
learner.learn(12_000, LearningAnimation(options.output / "dyna_maze.gif", every=6000 if options.quick else 500, fps=5))

pictures = [
    solved("Teleport", 0.9),
    solved("RussellNorvig", 1, "q_values"),
    solved("FourRooms", 0.9),
    windy.render(),
    plot_policy(learner, show="visits", title="DynaMaze, as Q-learning saw it"),
    solved("Cliff", 1),
    solved("MaximizationBias", 1),
    solved("Random", 0.99, title="Random, 30×30", size=30, slip=0.2, wall_density=0.3),
    solved("Random", 0.998, title="Random, 500×500", size=50 if options.quick else 500, slip=0.2),
]
figure, panels = plt.subplots(3, 3, figsize=(15, 12), height_ratios=[1, 0.8, 1], layout="constrained")
for panel, picture in zip(panels.flat, pictures, strict=True):
    panel.imshow(picture)
    panel.axis("off")
figure.savefig(options.output / "gallery.png", dpi=100)
plot_policy(
    ValueIteration("TabularPolicy", gym.make("Grid/FourRooms-v0", cell_size=40), gamma=0.9).learn(),
    options.output / "four_rooms.png",
)
