"""Agents and envs by the names that a command line gives them."""

from importlib import import_module
from typing import Any

import gymnasium as gym
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.common.extras import import_extra


def agents_of(package: str) -> dict[str, type[BaseAlgorithm]]:
    """What a package exports, by lower-case name. `ppo` stays SB3's, so ours is `ext_ppo`."""
    module = import_module(package)
    exported = [getattr(module, name) for name in module.__all__]
    agents = [kind for kind in exported if isinstance(kind, type) and issubclass(kind, BaseAlgorithm)]
    return {("ext_" if getattr(kind, "TWIN", None) else "") + kind.__name__.lower(): kind for kind in agents}


def agent_named(name: str) -> type[BaseAlgorithm]:
    """Ours, SB3's or sb3-contrib's, in any case."""
    known: dict[str, type[BaseAlgorithm]] = {}
    for package in ("sb3_ext", "stable_baselines3", "sb3_contrib"):
        known |= agents_of(package)
        if name.lower() in known:
            return known[name.lower()]
    raise ValueError(f"There is no agent named {name!r}. The names are {', '.join(sorted(known))}.")


def policy_for(agent: Any, space: gym.Space) -> str:
    kind = "MultiInput" if isinstance(space, gym.spaces.Dict) else "Cnn" if is_image_space(space) else "Mlp"
    return next((name for name in agent.policy_aliases if name.startswith(kind)), next(iter(agent.policy_aliases)))


def ensure_registered(env_id: str) -> None:
    """MinAtar registers nothing on import."""
    if env_id.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gym.registry:
        import_extra("minatar.gym", "minatar").register_envs()


def make_env(env_id: str, options: dict[str, Any]) -> gym.Env:
    ensure_registered(env_id)
    try:
        return gym.make(env_id, **options)
    except TypeError as error:
        if not options:
            raise
        raise ValueError(f"{env_id} does not take these arguments: {error}") from error


def spec_of(env_id: str, options: dict[str, Any]) -> Any:
    """Unlike the id, it makes the env in a process that has not registered it."""
    with make_env(env_id, options) as env:
        return env.spec
