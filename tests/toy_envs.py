"""Small envs with known answers."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
MIXED = spaces.Dict({"vector": VECTOR, "index": spaces.Discrete(4)})


class Noise(gym.Env):
    """Random observations and rewards on any spaces. Episodes end by termination and by time limit in turn."""

    def __init__(self, observation_space=VECTOR, action_space=None, length=5):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(3)
        self.length, self.n_episodes = length, 0

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.n_episodes = 0, self.n_episodes + 1
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        over, terminates = self.time == self.length, self.n_episodes % 2 == 0
        return self._observe(), self.np_random.normal(), over and terminates, over and not terminates, {}


class Clock(gym.Env):
    """Observes (episode number, time), pays 1 a step, and ends after `length` steps if that is not None."""

    observation_space = spaces.Box(0, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=None, terminates=True):
        self.length, self.terminates, self.episode = length, terminates, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.time = self.episode + 1, 0
        return np.array([self.episode, 0], np.float32), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        observation = np.array([self.episode, self.time], np.float32)
        return observation, 1.0, over and self.terminates, over and not self.terminates, {}


class Table(gym.Env):
    """A deterministic MDP that starts in state 0. A next state of -1 ends the episode."""

    def __init__(self, next_states, rewards):
        self.next_states, self.rewards = np.array(next_states), np.array(rewards, float)
        self.observation_space, self.action_space = map(spaces.Discrete, self.next_states.shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, self.state = self.rewards[self.state, action], self.next_states[self.state, action]
        return max(self.state, 0), reward, bool(self.state < 0), False, {}

    def paths(self, state=0):
        """Every episode, as a list of (state, action, reward)."""
        if state < 0:
            return [[]]
        return [
            [(state, action, self.rewards[state, action]), *rest]
            for action, following in enumerate(self.next_states[state])
            for rest in self.paths(following)
        ]

    def q_values(self, policy, gamma):
        """Q of an [S, A] policy, by a linear solve."""
        n_states, n_actions = policy.shape
        moves = np.eye(n_states + 1)[self.next_states.ravel(), :n_states]
        successors = (moves[:, :, None] * policy).reshape(policy.size, policy.size)
        return np.linalg.solve(np.eye(policy.size) - gamma * successors, self.rewards.ravel()).reshape(-1, n_actions)


def branching_mdp():
    """Five episodes, of lengths 1 to 3."""
    return Table([[1, -1], [2, 2], [-1, -1]], [[1.0, 6.0], [2.0, 0.5], [3.0, 5.0]])
