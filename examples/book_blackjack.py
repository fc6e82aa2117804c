"""Sutton and Barto's figure 5.2: Blackjack by Monte Carlo with exploring starts, beside the exact solution."""

from functools import cache
from itertools import product

import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import MonteCarlo, ValueIteration
from tabular_envs import FiniteMDP

options = parse_options(__doc__)
DECK = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10]
STATES = list(product((True, False), range(12, 22), range(1, 11)))  # a usable ace, the sum, the dealer's card


def with_card(ace, total, card):
    hard = total - 10 * ace + card
    return (True, hard + 10) if (ace or card == 1) and hard <= 11 else (False, hard)


@cache
def dealer(ace, total):
    """The chances of each final sum. The dealer sticks on 17, and going bust counts as 0."""
    if total >= 17:
        return np.eye(22)[total if total <= 21 else 0]
    return np.mean([dealer(*with_card(ace, total, card)) for card in DECK], axis=0)


def outcomes(state, action):
    ace, total, showing = state
    if action == "stick":
        finals = dealer(*with_card(False, 0, showing))
        return [(chance, "over", np.sign(total - final), True) for final, chance in enumerate(finals)]
    hands = [with_card(ace, total, card) for card in DECK]
    return [(1 / 13, "over", -1, True) if hand[1] > 21 else (1 / 13, (*hand, showing), 0, False) for hand in hands]


mdp = FiniteMDP.from_function(STATES, lambda _: ["hit", "stick"], outcomes)
learner = MonteCarlo("TabularPolicy", mdp, "average", gamma=1, exploring_starts=True, seed=0)
learner.learn(n_episodes=2_000_000 if options.quick else 50_000_000)
planner = ValueIteration("TabularPolicy", mdp, gamma=1).learn()

rows = np.reshape([mdp.states.index(state) for state in STATES], (2, 10, 10))
figure, panels = plt.subplots(2, 3, figsize=(11, 6.4), layout="constrained")
layout = {"origin": "lower", "extent": (0.5, 10.5, 11.5, 21.5)}
for (learned, exact, values), states, hand in zip(panels, rows, ("Usable ace", "No usable ace"), strict=True):
    for panel, model, name in ((learned, learner, "learned"), (exact, planner, "exact")):
        panel.imshow(model.q_table[states].argmax(2), cmap="Blues", vmin=-0.1, vmax=2, **layout)
        panel.text(5.5, 20, "stick", ha="center")
        panel.text(8.5, 13, "hit", ha="center")
        panel.set_title(f"{hand}: {name} policy")
    figure.colorbar(values.imshow(learner.values[states], cmap="RdBu", vmin=-1, vmax=1, **layout))
    values.set_title(f"{hand}: learned values")
plt.setp(panels, xticks=range(1, 11), xticklabels=["A", *range(2, 11)], xlabel="dealer showing", ylabel="player's sum")
figure.savefig(options.output / "book_blackjack.png", dpi=90)
