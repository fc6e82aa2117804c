"""Demonstrations fitted to an agent's spaces, as flat arrays."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.masks import KEY as MASK_KEY
from sb3_ext.common.masks import MaskMemory, choice_sizes
from sb3_ext.common.observations import join, select
from sb3_ext.data.episode import Episode
from sb3_ext.data.fitting import fit, fit_each
from sb3_ext.networks.network import Observations
from sb3_ext.ops.returns import discounted_sums


def _observation_rows(ends: np.ndarray) -> np.ndarray:
    """Where each step's observation lies, when every episode has one more of them than steps."""
    steps = np.arange(ends[-1] + 1)
    return steps + np.searchsorted(ends, steps)


def allowed(masks: np.ndarray, actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """`[N]`: whether each action's mask allows every part of it."""
    parts = (actions - getattr(space, "start", 0)).reshape(len(actions), -1).astype(np.int64)
    return np.all(np.take_along_axis(masks, parts + np.cumsum([0, *choice_sizes(space)[:-1]]), 1), axis=1)


def _masks(episodes: list[Episode], observations: Any, actions: np.ndarray, space: spaces.Space) -> np.ndarray | None:
    """`[N, 2, width]`: the masks before and after each step, which must allow what was done."""
    sizes = choice_sizes(space)
    if episodes[0].action_masks is not None:
        masks = np.concatenate([one.action_masks for one in episodes])
    elif sizes and isinstance(observations, dict) and MASK_KEY in observations:
        masks = observations[MASK_KEY].astype(bool)
    else:
        return None
    if masks[0].size != sum(sizes):
        raise ValueError(f"action_masks have the shape {masks.shape[1:]}, but the env's action space is {space}")
    ends, firsts = np.cumsum(list(map(len, episodes))) - 1, np.cumsum([0, *sizes[:-1]])
    masks = masks.reshape(len(masks), -1)[_observation_rows(ends)[:, None] + [0, 1]]
    masks[ends[[one.terminations[-1] for one in episodes]], 1] = True
    if not (legal := allowed(masks[:, 0], actions, space)).all():
        raise ValueError(
            f"the action at step {legal.argmin()} is forbidden by its action mask. use_masks=False ignores masks."
        )
    if not np.logical_or.reduceat(masks[ends, 1], firsts, axis=1).all():
        raise ValueError("action_masks leave no legal action in the last state")
    return masks


@dataclass
class Transitions:
    """All N steps, episode after episode. `ends` are the rows of last steps, and `finals` the states they reached.

    :param masks: `[N, 2, width]`, before and after each step, and all true after a termination.
    """

    episodes: list[Episode]
    observations: Observations
    actions: np.ndarray
    ends: np.ndarray
    finals: Observations
    masks: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        demonstrations: Iterable[Episode],
        observation_space: spaces.Space,
        action_space: spaces.Space,
        use_masks: bool = True,
    ) -> Self:
        """A Tuple observation's parts lie along axis 1, or under the keys "0", "1", … if their shapes differ."""

        def of_episodes(episodes: list[Episode]) -> Any:
            recorded = join([one.observations for one in episodes], np.concatenate)
            observations = fit("observations", recorded, observation_space)
            observations = recorded if isinstance(observations, tuple) else observations
            actions = fit("actions", np.concatenate([one.actions for one in episodes]), action_space)
            masks = _masks(episodes, observations, actions, action_space) if use_masks else None
            ends = np.cumsum(list(map(len, episodes))) - 1
            rows = _observation_rows(ends)
            return cls(episodes, select(observations, rows), actions, ends, select(observations, rows[ends] + 1), masks)

        try:
            return of_episodes(episodes := list(demonstrations))
        except ValueError:  # One at a time is slow, so it serves only to name the culprit.
            fit_each(episodes, lambda episode: of_episodes([episode]))
            raise

    @property
    def rewards(self) -> np.ndarray:
        if self.episodes[0].rewards is None:
            raise ValueError("These demonstrations have no rewards, and Q-learning needs them for its targets")
        return np.concatenate([episode.rewards for episode in self.episodes])

    @property
    def terminated(self) -> np.ndarray:
        """For each episode."""
        return np.array([episode.terminations[-1] for episode in self.episodes])

    @property
    def reached(self) -> Observations:
        """The observation after each step."""
        rows = np.arange(1, len(self.actions) + 1)
        rows[self.ends] = len(rows) + np.arange(len(self.ends))
        return select(join([self.observations, self.finals], np.concatenate), rows)

    @property
    def chances(self) -> np.ndarray:
        """The logger's probabilities, and 1 where they are unknown."""
        return np.concatenate(
            [np.ones(len(one)) if one.probabilities is None else one.probabilities for one in self.episodes]
        )

    def teach_masks(self, agent: Any) -> None:
        """So that it asks for masks, or recalls them, as if it had met these itself."""
        if self.masks is not None:
            agent._mask_memory = agent._mask_memory or MaskMemory(agent.observation_space)
            agent._remember_masks(self.observations, self.masks[:, 0])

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
            normalizer.ret_rms.update(discounted_sums(self.rewards[::-1], starts[::-1], normalizer.gamma))
