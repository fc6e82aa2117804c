"""Exploring starts: putting envs in any state of their model."""

from typing import Any, Self

import numpy as np
from gymnasium import ObservationWrapper
from gymnasium.envs.toy_text import BlackjackEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.common.grid_vec_env import GridVecEnv
from sb3_ext.tabular.known_envs import STATE_ATTRIBUTES, ModelReader
from tabular_envs import FiniteMDPEnv


def deals_every_state(envs: VecEnv | None) -> bool:
    """Whether the env's own starts are known to cover the states in which there is something to decide."""
    base = envs and envs.unwrapped
    return isinstance(base, DummyVecEnv) and all(type(env.unwrapped) is BlackjackEnv for env in base.envs)


class Starts:
    """It follows the model of the first env, as that changes."""

    def __init__(self, envs: VecEnv, bases: list[Any], attribute: str, read: ModelReader) -> None:
        self._envs, self._bases, self._attribute = envs, bases, attribute
        self._first, self._listed = read(bases[0]), None

    @classmethod
    def of(cls, envs: VecEnv | None, read: ModelReader, n_states: int) -> Self | None:
        """None unless the envs are in this process, and show a state that can be set."""
        base = envs and envs.unwrapped
        if isinstance(base, GridVecEnv):
            bases: list[Any] = [base.vector.single_env]
        elif isinstance(base, DummyVecEnv) and not any(base.env_is_wrapped(ObservationWrapper)):
            bases = [env.unwrapped for env in base.envs]
        else:
            return None
        names = [name for kind, name in STATE_ATTRIBUTES.items() if all(isinstance(one, kind) for one in bases)]
        if not names or getattr(bases[0], "fickle_passenger", False) or read(bases[0]).n_states != n_states:
            return None
        return cls(base, bases, names[0], read)

    @property
    def _mdp(self) -> Any:
        return self._bases[0].mdp if isinstance(self._bases[0], FiniteMDPEnv) else self._first

    @property
    def states(self) -> np.ndarray:
        """All but those that only mark an end: walls, goals and the like."""
        if self._listed is not (mdp := self._mdp):
            bounds = mdp.offsets[:: mdp.n_actions]
            origins = np.repeat(np.arange(mdp.n_states), np.diff(bounds))
            acts = ~mdp.terminations | (mdp.next_states != origins) | (mdp.rewards != 0)
            playable = np.logical_or.reduceat(acts, bounds[:-1]) | (mdp.initial_distribution > 0)
            self._listed, self._states = mdp, playable.nonzero()[0]
        return self._states

    def masks(self, states: np.ndarray) -> np.ndarray | None:
        return None if self._mdp.action_masks is None else self._mdp.action_masks[states]

    def place(self, indices: np.ndarray, states: np.ndarray) -> None:
        for index, state in zip(indices.tolist(), states.tolist(), strict=True):
            if isinstance(self._envs, GridVecEnv):
                self._envs.vector.states[index] = state
            else:
                setattr(self._bases[index], self._attribute, state)
