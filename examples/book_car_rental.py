"""Sutton and Barto's figure 4.2: policy iteration for Jack, who moves cars overnight between two rental lots."""

from itertools import product

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import poisson

from options import parse_options
from sb3_ext import PolicyIteration
from tabular_envs import FiniteMDP

options = parse_options(__doc__)
CARS = range(21)
STATES = list(product(CARS, CARS))


def capped(mean, most):
    """The chances of 0 to `most`, where the last takes all that is more."""
    return np.append(poisson.pmf(range(most), mean), poisson.sf(most - 1, mean))


def day(requests, returns):
    """By the cars in the morning: the chances of each number in the evening, and the mean income."""
    evening, income = np.zeros((21, 21)), np.zeros(21)
    for cars in CARS:
        for rented, chance in enumerate(capped(requests, cars)):
            evening[cars, cars - rented :] += chance * capped(returns, 20 - cars + rented)
            income[cars] += chance * 10 * rented
    return evening, income


(evening_1, income_1), (evening_2, income_2) = day(3, 3), day(4, 2)


def moves(state):
    """Cars taken from the first lot to the second."""
    return range(-min(state[1], 5), min(state[0], 5) + 1)


def outcomes(state, moved):
    first, second = min(state[0] - moved, 20), min(state[1] + moved, 20)
    reward = income_1[first] + income_2[second] - 2 * abs(moved)
    chances = np.outer(evening_1[first], evening_2[second]).ravel().tolist()
    return [(chance, reached, reward, False) for chance, reached in zip(chances, STATES, strict=True)]


mdp = FiniteMDP.from_function(STATES, moves, outcomes)
never = [mdp.actions.index(0)] * mdp.n_states
planner = PolicyIteration("TabularPolicy", mdp, gamma=0.9, initial_policy=never, keep_sweeps=True).learn()
# The last round only finds that nothing can be improved.
policies = np.take(mdp.actions, [never, *planner.policy_history[:-1]]).reshape(-1, 21, 21)

figure, panels = plt.subplots(2, 3, figsize=(11, 6.4), layout="constrained")
for index, (panel, policy) in enumerate(zip(panels.flat, policies, strict=False)):
    image = panel.imshow(policy, cmap="RdBu_r", vmin=-5, vmax=5, origin="lower")
    panel.set_title(f"Policy {index}")
figure.colorbar(image, ax=panels[0, 2], label="cars moved to the second lot")
figure.colorbar(panels[1, 2].imshow(planner.values.reshape(21, 21), origin="lower"), label="dollars")
panels[1, 2].set_title("The last policy's values")
plt.setp(panels, xticks=CARS[::5], yticks=CARS[::5], xlabel="cars at the second lot", ylabel="cars at the first lot")
figure.savefig(options.output / "book_car_rental.png", dpi=90)
