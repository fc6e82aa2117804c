"""Sutton and Barto's chapter 6: the random walk, the windy grid, the cliff, and maximization bias."""

import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import SARSA, DoubleQLearning, MCPrediction, QLearning, TDPrediction

options = parse_options(__doc__)
figure, ((walk, windy), (cliff, bias)) = plt.subplots(2, 2, figsize=(11, 7.5), layout="constrained")


def seeds(count):
    return range(2 if options.quick else count)


def episodes(agent, env_id, learning_rate, n_episodes, seed):
    model = agent("TabularPolicy", env_id, learning_rate, gamma=1, epsilon=0.1, keep_episodes=True, seed=seed)
    return model.learn(n_episodes=n_episodes)


def walk_errors(agent, learning_rate, seed, **arguments):
    sideways, errors = np.tile([0, 0.5, 0, 0.5], (7, 1)), []
    model = agent(
        "TabularPolicy", "Grid/RandomWalk-v0", learning_rate, 1, 0.5, target_policy=sideways, seed=seed, **arguments
    )
    for _ in range(10 if options.quick else 100):
        errors.append(np.sqrt(np.mean((model.values[1:6] - np.arange(1, 6) / 6) ** 2)))
        model.learn(n_episodes=1, reset_num_timesteps=False)
    return errors


for rate, shade in ((0.05, 0.5), (0.1, 0.75), (0.15, 1)):
    walk.plot(
        np.mean([walk_errors(TDPrediction, rate, seed) for seed in seeds(40)], axis=0),
        "C0",
        alpha=shade,
        label=f"TD, α = {rate}",
    )
for rate, shade in ((0.01, 0.5), (0.03, 1)):
    errors = [walk_errors(MCPrediction, rate, seed, first_visit=False) for seed in seeds(40)]
    walk.plot(np.mean(errors, axis=0), "C1", alpha=shade, label=f"Monte Carlo, α = {rate}")
walk.set(title="Random walk", xlabel="episodes", ylabel="RMS error")

lengths = episodes(SARSA, "Grid/Windy-v0", 0.5, 170, seed=0).episode_lengths
windy.plot(np.cumsum([0, *lengths]), range(len(lengths) + 1), label="SARSA")
windy.set(title="Windy grid", xlabel="steps", ylabel="episodes")

for agent in (SARSA, QLearning):
    returns = [episodes(agent, "Grid/Cliff-v0", 0.5, 500, seed).episode_returns for seed in seeds(200)]
    cliff.plot(np.mean(returns, axis=0), label=agent.__name__)
cliff.set(title="Cliff", xlabel="episodes", ylabel="return", ylim=(-100, 0))

for agent in (QLearning, DoubleQLearning):
    lengths = [episodes(agent, "Grid/MaximizationBias-v0", 0.1, 300, seed).episode_lengths for seed in seeds(500)]
    bias.plot(100 * np.mean(np.array(lengths) == 2, axis=0), label=agent.__name__)
bias.axhline(5, color="grey", linestyle=":", label="the best ε-greedy policy")
bias.set(title="Maximization bias", xlabel="episodes", ylabel="% of episodes that go left")

for panel in figure.axes:
    panel.legend()
figure.savefig(options.output / "learning_figures.png", dpi=90)
