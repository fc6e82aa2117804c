"""Steps as they were collected, and the same steps in order of episode."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer

from sb3_ext.common.observations import apply, join, select
from sb3_ext.networks.network import Observations


@dataclass
class Rollout:
    """`[N]` steps. Each *stretch*, an unbroken piece of one episode, is contiguous.

    :param ends: true at the last step of each stretch.
    :param cuts: the steps at which a stretch ends though its episode did not terminate.
    :param cut_observations: the states that those steps reached.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray
    cuts: np.ndarray
    cut_observations: Observations | None

    def __len__(self) -> int:
        return len(self.rewards)

    @classmethod
    def joined(cls, rollouts: Sequence["Rollout"]) -> "Rollout":
        offsets = np.cumsum([0, *map(len, rollouts)])
        reached = [one.cut_observations for one in rollouts if one.cut_observations is not None]
        return cls(
            join([one.observations for one in rollouts], np.concatenate),
            np.concatenate([one.actions for one in rollouts]),
            np.concatenate([one.rewards for one in rollouts]),
            np.concatenate([one.ends for one in rollouts]),
            np.concatenate([one.cuts + offset for one, offset in zip(rollouts, offsets, strict=False)]),
            join(reached, np.concatenate) if reached else None,
        )

    def part(self, steps: slice) -> "Rollout":
        """Some whole stretches."""
        inside = (steps.start <= self.cuts) & (self.cuts < steps.stop)
        reached = select(self.cut_observations, inside) if self.cut_observations is not None and inside.any() else None
        columns = self.actions[steps], self.rewards[steps], self.ends[steps]
        return Rollout(select(self.observations, steps), *columns, self.cuts[inside] - steps.start, reached)

    def stretches(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise([0, *(self.ends.nonzero()[0] + 1).tolist()])]


class StepBuffer(RolloutBuffer):
    """Takes any number of steps, at the cost of a list append each.

    After `finish`, `observations`, `actions` and `rewards` are `[steps, n_envs, ...]` arrays as in SB3, which a
    callback may read or edit in `on_rollout_end`.
    """

    def __init__(self, buffer_size: int, observation_space: Any, action_space: Any, n_envs: int, **_: Any) -> None:
        self.observation_space, self.action_space, self.n_envs = observation_space, action_space, n_envs
        self.reset()

    def reset(self) -> None:
        self._steps: list[tuple[Any, np.ndarray, np.ndarray]] = []
        self._endings: dict[tuple[int, int], Any] = {}
        self._dropped: list[tuple[int, int, int]] = []
        self.pos, self.full = 0, False

    def append(self, observations: Any, actions: np.ndarray, rewards: np.ndarray) -> None:
        # Copied, since a VecEnv may write its next results into the same arrays.
        self._steps.append((apply(np.ndarray.copy, observations), actions, rewards.copy()))
        self.pos += 1

    def end_stretch(self, env_index: int, cut_observation: Any | None) -> None:
        """End an env's stretch at the newest step: by termination, or else at `cut_observation`."""
        reached = None if cut_observation is None else apply(np.array, cut_observation)
        self._endings.setdefault((env_index, self.pos - 1), reached)

    def drop(self, env_index: int, start: int) -> None:
        """Leave an env's steps, from `start` to the newest, out of the rollout."""
        self._dropped.append((env_index, start, self.pos))

    def finish(self) -> None:
        observations, actions, rewards = zip(*self._steps, strict=True)
        self.observations = join(observations)  # type: ignore[assignment]
        self.actions, self.rewards = np.array(actions), np.array(rewards, np.float64)
        self.buffer_size, self.full, self._steps = self.pos, True, []

    def rollout(self) -> Rollout:
        kept = np.ones((self.n_envs, self.pos), bool)
        for env_index, start, stop in self._dropped:
            kept[env_index, start:stop] = False
        envs, steps = kept.nonzero()
        rows = kept.cumsum().reshape(kept.shape) - 1
        endings = {int(rows[place]): reached for place, reached in self._endings.items() if kept[place]}
        ends = np.zeros(len(steps), bool)
        ends[list(endings)] = True
        cuts = {row: reached for row, reached in endings.items() if reached is not None}
        return Rollout(
            select(self.observations, (steps, envs)),
            self.actions[steps, envs],
            self.rewards[steps, envs],
            ends,
            np.array(list(cuts), np.int64),
            join(list(cuts.values())) if cuts else None,
        )
