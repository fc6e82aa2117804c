"""A scripted env, and exact answers, for the tests of tabular agents."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tabular_envs import FiniteMDP


def every_step(*_):
    return True


class Script(gym.Env):
    """Goes through `states` whatever is done, and keeps the actions."""

    observation_space = spaces.Discrete(3)

    def __init__(self, states, rewards, n_actions=1, terminates=True, masks=None):
        self.states, self.rewards, self.terminates, self.masks = states, rewards, terminates, masks
        self.action_space, self.actions = spaces.Discrete(n_actions), []

    def _info(self):
        return {} if self.masks is None else {"action_mask": np.array(self.masks[self.states[self.time]])}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.states[0], self._info()

    def step(self, action):
        self.actions.append(int(action))
        self.time += 1
        over = self.time == len(self.rewards)
        return (
            self.states[self.time],
            self.rewards[self.time - 1],
            over and self.terminates,
            over and not self.terminates,
            self._info(),
        )


def fixed_point(mdp, gamma, value_of):
    """Q = r + γE[V(s′)], where `value_of` gives V from a Q-table that holds −∞ for illegal actions."""
    legal = np.ones((mdp.n_states, mdp.n_actions), bool) if mdp.action_masks is None else mdp.action_masks
    q_table = np.where(legal, 0, -np.inf)
    for _ in range(300):
        returns = mdp.probabilities * (mdp.rewards + gamma * ~mdp.terminations * value_of(q_table)[mdp.next_states])
        q_table = np.where(legal, np.add.reduceat(returns, mdp.offsets[:-1]).reshape(legal.shape), -np.inf)
    return q_table


def epsilon_greedy_values(epsilon):
    return lambda q_table: (1 - epsilon) * q_table.max(1) + epsilon * q_table.mean(1, where=np.isfinite(q_table))


def masked_mdp(seed=0):
    """Five states and an end. Every state has an illegal action, which would pay far more than the others."""
    rng = np.random.default_rng(seed)
    masks = np.arange(6)[:, None] % 4 != np.arange(4)
    rewards = np.where(masks, -rng.permuted(np.tile([0.2, 0.6, 1.0, 1.4], (6, 1)), axis=1), 100)
    return FiniteMDP.from_arrays(rng.dirichlet(np.ones(6), (6, 4)), rewards, [5], action_masks=masks)
