"""Masks for code that calls `model.predict(observations)` and knows nothing of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from types import SimpleNamespace
from typing import Any

import numpy as np
from stable_baselines3.common import evaluation
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.common.grid_vec_env import as_vec_env
from sb3_ext.common.masks import METHOD
from sb3_ext.common.stepping import Stepper

#: The envs that are being followed. Given the very observations that one last returned, `predict` takes its masks.
_followed: list[Stepper] = []


def offered_masks(observation: Any) -> np.ndarray | None:
    for stepper in _followed:
        if stepper.observations is observation:
            return stepper.masks
    return None


@contextmanager
def following(env: VecEnv) -> Iterator[None]:
    """Within this, our agents' `predict` and sb3-contrib's `get_action_masks` know the masks of `env`."""
    if any(stepper.env is env for stepper in _followed):
        yield
        return
    stepper, has_attr, env_method = Stepper(env), env.has_attr, env.env_method

    def method(name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if name != METHOD or has_attr(name):
            return env_method(name, *args, **kwargs)
        if stepper.masks is None:
            raise ValueError("This env gives no action masks")
        return list(stepper.masks)

    patches = {"reset": stepper.reset, "step": stepper.step, "env_method": method}
    patches["has_attr"] = lambda name: name == METHOD or has_attr(name)
    earlier = {name: vars(env)[name] for name in patches if name in vars(env)}
    vars(env).update(patches)
    _followed.append(stepper)
    try:
        yield
    finally:
        _followed.remove(stepper)
        for name in patches:
            del vars(env)[name]
        vars(env).update(earlier)


def evaluate_policy(
    model: Any,
    env: Any,
    n_eval_episodes: int = 10,
    deterministic: bool = True,
    render: bool = False,
    callback: Callable[[dict[str, Any], dict[str, Any]], None] | None = None,
    reward_threshold: float | None = None,
    return_episode_rewards: bool = False,
    warn: bool = True,
) -> Any:
    """SB3's `evaluate_policy`, under the env's action masks, for any model whose `predict` takes `action_masks`."""
    env = as_vec_env(env)
    envs = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    options = n_eval_episodes, deterministic, render, callback, reward_threshold, return_episode_rewards, warn
    if not getattr(model, "use_masks", METHOD in signature(model.predict).parameters):
        return evaluation.evaluate_policy(model, envs, *options)

    def predict(observations: Any, **arguments: Any) -> Any:
        return model.predict(observations, action_masks=offered_masks(observations), **arguments)

    with following(envs):
        return evaluation.evaluate_policy(
            model if hasattr(model, "use_masks") else SimpleNamespace(predict=predict), envs, *options
        )
