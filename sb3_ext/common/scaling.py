"""Feeding a policy's `Units` from the steps that an agent takes."""

from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import nn

from sb3_ext.common.observations import join
from sb3_ext.networks.units import Units
from sb3_ext.ops.moments import past_returns

#: The scales are renewed once the new steps are a quarter of the earlier ones, or number this many.
LONGEST_WAIT = 2000


class Scaler:
    """Gathers steps cheaply, and moves the scales only when told to, between updates."""

    def __init__(self, units: Units, n_envs: int) -> None:
        self.units, self._n_envs = units, n_envs
        self._observations: list[Any] = []
        # Lists of arrays alone: thousands of tuples would set off Python's full garbage collection.
        self._rewards: list[np.ndarray] = []
        self._dones: list[np.ndarray] = []
        self._carried = np.zeros(n_envs)
        #: For processes that share the statistics.
        self.lock: Any = nullcontext()
        #: Until one comes the returns have no unit. It must set one before anything learns from it.
        self.has_first_reward = False
        self.review()

    def review(self) -> None:
        """Read the statistics again, since they may have been loaded."""
        counts = [part.count.item() for part in (self.units.returns, *self.units.standardizers.values())]
        self._wait = min(min(counts) / 4, LONGEST_WAIT)
        self.is_blank, self._knows_returns = self.units.is_blank, self.units.knows_returns

    def add(self, observations: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
        if keys := self.units.keys:
            self._observations.append(
                {k: observations[k] for k in keys} if isinstance(observations, dict) else observations
            )
        self._rewards.append(rewards)
        self._dones.append(dones)
        if not self._knows_returns and rewards.any():
            self.has_first_reward = True

    def break_episodes(self) -> None:
        if self._dones:
            self._dones[-1] = np.ones(self._n_envs, bool)
        else:
            self._carried[:] = 0

    @property
    def n_waiting(self) -> int:
        return max(len(self._dones), len(self._observations)) * self._n_envs

    @property
    def is_due(self) -> bool:
        return self.n_waiting > self._wait

    def renew_returns(self, gamma: float, last_layers: list[nn.Module]) -> None:
        if self._dones:
            returns = past_returns(np.array(self._rewards, float), np.array(self._dones), self._carried, float(gamma))
            with self.lock:
                self.units.observe_returns(returns, last_layers)
        self._rewards, self._dones = [], []
        self.has_first_reward, self._knows_returns = False, self.units.knows_returns

    def renew(self, gamma: float, last_layers: list[nn.Module]) -> None:
        self.renew_returns(gamma, last_layers)
        if self._observations:
            with self.lock:
                self.units.observe(join(self._observations, np.concatenate))
        self._observations = []
        self.review()
