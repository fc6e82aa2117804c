"""An env that raises at an illegal action, with its masks in any of the three places."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SOURCES = "method", "info", "observation"


class Masked(gym.Wrapper):
    """:param legal: gives the mask from the inner env."""

    def __init__(self, env, source, legal):
        super().__init__(env)
        self.source, self.legal = source, legal
        if source == "observation":
            mask_space = spaces.MultiBinary(int(env.action_space.n))
            self.observation_space = spaces.Dict(observation=env.observation_space, action_mask=mask_space)

    def __getattr__(self, name):
        if name == "action_masks" and vars(self).get("source") == "method":
            return lambda: self.legal(self.unwrapped)
        raise AttributeError(name)

    def _shown(self, observation, info):
        mask = self.legal(self.unwrapped).astype(np.int8)
        if self.source == "observation":
            return {"observation": observation, "action_mask": mask}, info
        return observation, info | ({"action_mask": mask} if self.source == "info" else {})

    def reset(self, **arguments):
        return self._shown(*self.env.reset(**arguments))

    def step(self, action):
        assert self.legal(self.unwrapped)[action], "An illegal action"
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation, info = self._shown(observation, info)
        return observation, reward, terminated, truncated, info


class Lottery(gym.Env):
    """Pays the action's number. At each of five steps, two of the six actions are drawn to be the legal ones."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 5, (1,)), spaces.Discrete(6)

    def _draw(self):
        self.drawn = self.np_random.permutation(6) < 2
        return np.array([self.time], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        self.time += 1
        return self._draw(), float(action), self.time == 5, False, {}

    def render(self):
        return np.full((8, 8, 3), 40 * self.time, np.uint8)


def lottery(source):
    return Masked(Lottery(), source, lambda env: env.drawn)


for _source in SOURCES:
    gym.register(f"Lottery-{_source}-v0", lottery, kwargs={"source": _source})
