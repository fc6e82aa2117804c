"""Sutton and Barto's figure 4.3: a gambler bets on a coin that wins 40% of the time, to reach 100 before 0."""

import matplotlib.pyplot as plt

from options import parse_options
from sb3_ext import ValueIteration
from tabular_envs import FiniteMDP

options = parse_options(__doc__)


def stakes(capital):
    return range(1, min(capital, 100 - capital) + 1)


def outcomes(capital, stake):
    won = capital + stake == 100
    return [(0.4, capital + stake, float(won), won), (0.6, capital - stake, 0.0, capital == stake)]


mdp = FiniteMDP.from_function(range(1, 100), stakes, outcomes)
planner = ValueIteration("TabularPolicy", mdp, gamma=1, method="synchronous", keep_sweeps=True).learn()
# Many stakes tie for the best. The book shows the smallest.
bets = [mdp.actions[action] for action in planner.q_table.round(9).argmax(1)]

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
for sweep in (1, 2, 3):
    left.plot(range(1, 100), planner.value_history[sweep - 1, 1:100], label=f"sweep {sweep}")
left.plot(range(1, 100), planner.values[1:100], "k", label="final")
left.set(xlabel="capital", ylabel="chance of winning")
left.legend()
right.bar(range(1, 100), bets[1:100], width=1)
right.set(xlabel="capital", ylabel="stake")
figure.savefig(options.output / "book_gambler.png", dpi=90)
