"""A callback that keeps a learning curve, for the examples."""

import time

import numpy as np
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps


class Curve(EveryNTimesteps):
    """The mean return of the latest training episodes, against steps and seconds."""

    def __init__(self, every, n_episodes=20):
        super().__init__(every, ConvertCallback(self._measure))
        self.n_episodes, self.start = n_episodes, time.perf_counter()
        self.steps, self.seconds, self.returns = [], [], []

    def _measure(self, *_):
        if episodes := list(self.model.ep_info_buffer)[-self.n_episodes :]:
            self.steps.append(self.num_timesteps)
            self.seconds.append(time.perf_counter() - self.start)
            self.returns.append(np.mean([episode["r"] for episode in episodes]))
        return True
