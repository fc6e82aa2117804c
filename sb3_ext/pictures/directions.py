"""Which way an env's actions lead, so that an agent from one kind of grid can be shown on another."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np

from tabular_envs import GridEnv

#: In the order of our actions.
DIRECTIONS = ("up", "right", "down", "left", "up-right", "down-right", "down-left", "up-left")
#: Gymnasium's envs, by the name of the class.
KNOWN = {"FrozenLakeEnv": ("left", "down", "right", "up"), "CliffWalkingEnv": DIRECTIONS[:4]}


def directions(env: gym.Env) -> Sequence[str] | None:
    """Those of a bare env's actions, if they are known."""
    if isinstance(env, GridEnv):
        return DIRECTIONS[: env.mdp.n_actions]
    bases = [base.__name__ for base in type(env).__mro__ if base.__module__.startswith("gymnasium.")]
    return next((KNOWN[name] for name in bases if name in KNOWN), None)


def translation(actions: Sequence[str] | None, env: gym.Env, space: gym.Space) -> np.ndarray:
    """For each action of `space`, which leads as `actions` says, the action of `env` that leads the same way."""
    if (available := directions(env)) is None:
        raise ValueError(f"actions= is for a gridworld, and the directions of {env} are not known")
    if actions is None:
        raise ValueError(
            "The agent learned in another kind of env, so it is not known where its actions lead. Name their "
            'directions in order, such as actions=["left", "down", "right", "up"].'
        )
    if space != gym.spaces.Discrete(len(actions) or 1) or not set(actions) <= set(available):
        raise ValueError(f"Each of the agent's actions, {space}, must lead one of {available}, not {actions!r}")
    return np.array([available.index(name) for name in actions])
