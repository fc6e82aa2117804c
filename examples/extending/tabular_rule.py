"""Soft Q-learning (Fox et al. 2016): the target's maximum is replaced by τ·log Σ exp(Q/τ) over the legal actions."""

import numpy as np

from sb3_ext import with_arguments
from sb3_ext.tabular import Learner, best_value, move_toward


@with_arguments
class SoftQLearning(Learner):
    temperature: float = 0.1

    @staticmethod
    def rule(tables, step, temperature):  # compiled; further parameters are the agent's attributes, by name
        following = 0.0
        if not step.terminated:
            row = tables.q[step.next_state]
            best = best_value(row, step.next_mask)
            following = best + temperature * np.log(np.exp((row[step.next_mask] - best) / temperature).sum())
        move_toward(tables, step, step.reward + step.gamma * following)
