"""Sutton and Barto's figure 7.2: n-step TD on a random walk of 19 states, whose ends pay −1 and 1."""

import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import TDPrediction
from tabular_envs import FiniteMDP

options = parse_options(__doc__)
RATES = [0.1, 0.4, 0.8] if options.quick else [0.02, 0.05, *np.arange(1, 11) / 10]
LOOKAHEADS, N_RUNS = ([1, 4, 32], 8) if options.quick else ([1, 2, 4, 8, 16, 32, 64], 50)


def outcomes(state, _):
    return [(0.5, reached, int(reached / 10), abs(reached) == 10) for reached in (state - 1, state + 1)]


walk = FiniteMDP.from_function([0], lambda _: ["walk"], outcomes)
true_values = np.arange(-9, 10) / 10


def errors(n_steps, learning_rate, seed):
    model = TDPrediction("TabularPolicy", walk, learning_rate, gamma=1, n_steps=n_steps, seed=seed)
    values = [model.learn(n_episodes=1, reset_num_timesteps=False).values[1:20].copy() for _ in range(10)]
    return np.sqrt(np.mean((values - true_values) ** 2, axis=1))


curves = {n: [np.mean([errors(n, rate, seed) for seed in range(N_RUNS)]) for rate in RATES] for n in LOOKAHEADS}

figure, panel = plt.subplots(figsize=(7, 4.2), layout="constrained")
for n_steps, curve in curves.items():
    panel.plot(RATES, curve, label=f"n = {n_steps}")
panel.set(xlabel="α", ylabel="RMS error over the first 10 episodes", ylim=(0.25, 0.55))
figure.legend(loc="outside right center")
figure.savefig(options.output / "book_n_step_walk.png", dpi=90)
