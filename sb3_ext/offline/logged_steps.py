"""A log, beside what a policy would have done in it."""

from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.common.observations import join, select
from sb3_ext.data.demonstrations import Demonstrations
from sb3_ext.data.fitting import fit
from sb3_ext.data.players import Player
from sb3_ext.data.transitions import Transitions
from sb3_ext.ops.returns import discounted_sums, first_steps

CHUNK = 4096


def chunks(size: int) -> list[slice]:
    return [slice(start, start + CHUNK) for start in range(0, size, CHUNK)]


class LoggedSteps:
    """The first N rows of `observations`, `masks` and `policy` are the steps. The rest are where episodes were cut."""

    def __init__(self, model: Any, log: Demonstrations, gamma: float, deterministic: bool) -> None:
        self.model, self.gamma, self.n_episodes = model, gamma, len(log)
        data = Transitions.of(log, model.observation_space, model.action_space, getattr(model, "use_masks", True))
        self.actions = data.actions.astype(np.int64) - model.action_space.start
        self.rewards, self.logged_chances = data.rewards, data.chances
        #: For each step: whether it is its episode's last, its episode, and its time there.
        self.ends = np.isin(np.arange(n_steps := len(self.actions)), data.ends)
        self.episodes, self.times = self.ends.cumsum() - self.ends, np.arange(n_steps) - first_steps(self.ends)
        self.firsts, cut = (self.times == 0).nonzero()[0], ~data.terminated
        #: For each step: the row that it led to, and the discount of that row's value.
        self.successors, self.discounts = np.arange(n_steps) + ~self.ends, np.full(n_steps, gamma)
        self.successors[data.ends[cut]], self.discounts[data.ends[~cut]] = n_steps + np.arange(cut.sum()), 0
        self.observations = join([data.observations, select(data.finals, cut)], np.concatenate)
        self.masks = None if data.masks is None else np.r_[data.masks[:, 0], data.masks[data.ends[cut], 1]]
        player = Player(model, model.action_space, deterministic)
        #: [rows, A]: π(·|s).
        self.policy = np.concatenate([self._ask(player, rows) for rows in chunks(n_steps + cut.sum())])

    def _ask(self, player: Player, rows: slice) -> np.ndarray:
        observations, space = select(self.observations, rows), self.model.observation_space
        if isinstance(space, spaces.Tuple):
            observations = fit("observations", observations, space)
        if (normalizer := getattr(self.model, "_vec_normalize_env", None)) is not None:
            observations = normalizer.normalize_obs(observations)
        if (chances := player.table(observations, None if self.masks is None else self.masks[rows])) is None:
            raise ValueError(
                f"Cannot tell with what chances this {type(self.model).__name__} acts on one observation. A recurrent "
                "policy cannot be estimated; for one with noisy layers or its own predict, pass deterministic=True."
            )
        return chances

    def taken(self, by_action: np.ndarray) -> np.ndarray:
        """`[N]`: the entries of the logged actions."""
        return by_action[np.arange(len(self.actions)), self.actions]

    @cached_property
    def return_size(self) -> float:
        """How far from any guess an unseen return may lie, to judge by the returns and rewards in the log."""
        returns = discounted_sums(self.rewards, self.ends, self.gamma)
        horizon = 1 / (1 - self.gamma) if self.gamma < 1 else self.times.max() + 1
        if self.discounts.min() == 0:
            horizon = min(horizon, len(self.actions) / np.count_nonzero(self.discounts == 0))
        return float(max(np.ptp(returns), np.abs(returns).max(), np.abs(self.rewards).mean() * horizon))
