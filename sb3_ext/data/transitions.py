"""Demonstrations fitted to an agent's spaces, as flat arrays."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.observations import join, select
from sb3_ext.data.demonstrations import Demonstrations
from sb3_ext.data.episode import Episode
from sb3_ext.networks.network import Observations
from sb3_ext.ops.returns import discounted_sums
from sb3_ext.replay.buffer import WindowBuffer
from sb3_ext.replay.storage import STEP


def _bounds(space: spaces.Space) -> tuple[Any, Any]:
    if isinstance(space, spaces.Discrete):
        return 0, space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return 0, space.nvec - 1
    return (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)


def _fit(name: str, values: Any, space: spaces.Space) -> Any:
    """`values` in the shape and dtype of `space`, or an error."""
    if isinstance(space, spaces.Dict):
        if not isinstance(values, dict) or values.keys() != space.keys():
            found = f"the keys {sorted(values)}" if isinstance(values, dict) else "no keys"
            raise ValueError(f"{name} have {found}, but the env's have {sorted(space.keys())}")
        return {key: _fit(f"{name}[{key!r}]", values[key], part) for key, part in space.items()}
    if isinstance(values, dict):
        raise ValueError(f"{name} are dicts, but the env's space is {space}")

    shape = space.shape or ()
    if is_image_space(space) and values.shape[1:] != shape and values.shape[1:] == (*shape[1:], shape[0]):
        values = values.transpose(0, 3, 1, 2)  # SB3 puts the channels first.
    if values.shape[1:] != shape and not {values.shape[1:], shape} <= {(), (1,)}:
        raise ValueError(f"{name} have the shape {values.shape[1:]}, but the env's space is {space}")
    values = values.reshape(len(values), *shape)

    low, high = _bounds(space)
    if np.dtype(space.dtype).kind == "f":
        # Real envs stray a little past their declared bounds, so only a miss by more than the range is refused.
        reach = np.asarray(high, np.float64) - low
        wrong = (values < low - reach) | (values > high + reach)
    else:
        wrong = (values < low) | (values > high)
        if values.dtype.kind == "f":
            wrong |= values != np.rint(values)
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"{name} hold {values[place]} at step {place[0]}, outside the env's space {space}")
    return values.astype(space.dtype, copy=False)


def _observation_rows(ends: np.ndarray) -> np.ndarray:
    """Where each step's observation lies, when every episode has one more of them than steps."""
    steps = np.arange(ends[-1] + 1)
    return steps + np.searchsorted(ends, steps)


def _fit_all(episodes: list[Episode], observation_space: spaces.Space, space: spaces.Space) -> tuple[Any, np.ndarray]:
    observations = _fit("observations", join([one.observations for one in episodes], np.concatenate), observation_space)
    actions = _fit("actions", np.concatenate([one.actions for one in episodes]), space)
    if episodes[0].action_masks is not None:
        masks = np.concatenate([one.action_masks for one in episodes])
        if not isinstance(space, spaces.Discrete) or masks.shape[1:] != (space.n,):
            raise ValueError(f"action_masks have the shape {masks.shape[1:]}, but the env's action space is {space}")
        rows = _observation_rows(ends := np.cumsum(list(map(len, episodes))) - 1)
        if not (legal := masks[rows, actions]).all():
            raise ValueError(f"the action at step {legal.argmin()} is forbidden by action_masks")
        if not (masks[rows[ends] + 1].any(1) | [one.terminations[-1] for one in episodes]).all():
            raise ValueError("action_masks leave no legal action in the last state")
    return observations, actions


@dataclass
class Transitions:
    """All N steps, episode after episode. `ends` are the rows of last steps, and `finals` the states they reached."""

    episodes: list[Episode]
    observations: Observations
    actions: np.ndarray
    ends: np.ndarray
    finals: Observations

    @classmethod
    def of(cls, demonstrations: Demonstrations, observation_space: spaces.Space, action_space: spaces.Space) -> Self:
        episodes = demonstrations.episodes
        try:
            observations, actions = _fit_all(episodes, observation_space, action_space)
        except ValueError:
            for index, episode in enumerate(episodes):  # One at a time is slow, so it serves only to name the culprit.
                try:
                    _fit_all([episode], observation_space, action_space)
                except ValueError as error:
                    raise ValueError(f"The demonstrations do not fit the env: episode {index}: {error}") from None
            raise
        ends = np.cumsum(list(map(len, episodes))) - 1
        rows = _observation_rows(ends)
        return cls(episodes, select(observations, rows), actions, ends, select(observations, rows[ends] + 1))

    def _joined(self, field: str) -> np.ndarray:
        return np.concatenate([getattr(episode, field) for episode in self.episodes])

    def protect_in(self, buffer: WindowBuffer) -> None:
        """Add the steps to `buffer` for good."""
        if self.episodes[0].rewards is None:
            raise ValueError("These demonstrations have no rewards, and Q-learning needs them for its targets")
        steps = np.zeros(len(self.actions), STEP)
        steps["action"], steps["reward"], steps["probability"] = self.actions, self._joined("rewards"), 1
        steps["terminated"] = self._joined("terminations")
        steps["truncated"][self.ends] = ~steps["terminated"][self.ends]
        masks = None
        if self.episodes[0].action_masks is not None:
            rows = _observation_rows(self.ends)
            masks = self._joined("action_masks")[rows[:, None] + [0, 1]]
            masks[steps["terminated"], 1] = True
        buffer.add_permanent(steps, self.observations, self.ends, self.finals, masks)

    def prime(self, normalizer: VecNormalize) -> None:
        """Let a `VecNormalize` in training see the data, so that what is learned from them holds in the env."""
        if not normalizer.training:
            return
        if normalizer.norm_obs:
            statistics: Any = normalizer.obs_rms
            if isinstance(self.observations, dict):
                for key, moments in statistics.items():
                    moments.update(self.observations[key])
            else:
                statistics.update(self.observations)
        if self.episodes[0].rewards is not None:
            # It tracks the discounted sum of past rewards, which is a return with time reversed.
            starts = np.zeros(len(self.actions), bool)
            starts[np.r_[0, self.ends[:-1] + 1]] = True
            normalizer.ret_rms.update(discounted_sums(self._joined("rewards")[::-1], starts[::-1], normalizer.gamma))
