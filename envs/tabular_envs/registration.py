"""The Gymnasium ids."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from tabular_envs import catalog
from tabular_envs.grid import Grid
from tabular_envs.grid_env import GridEnv
from tabular_envs.vector import FiniteMDPVectorEnv

#: Each name's grid and time limit.
GRIDS: dict[str, tuple[Callable[..., Grid], int]] = {
    "Teleport": (catalog.teleport, 100),
    "Corners": (catalog.corners, 200),
    "Windy": (catalog.windy, 1000),
    "Cliff": (catalog.cliff, 500),
    "DynaMaze": (catalog.dyna_maze, 1000),
    "FourRooms": (catalog.four_rooms, 1000),
    "RussellNorvig": (catalog.russell_norvig, 200),
    "RandomWalk": (catalog.random_walk, 1000),
    "MaximizationBias": (catalog.MaximizationBias, 10),
    "Random": (catalog.random, 10_000),
    "Custom": (catalog.custom, 10_000),
}
_ENV_ARGUMENTS = ("observation", "mask_walls", "view_radius", "render_mode", "cell_size")


def make_env(name: str, **arguments: Any) -> GridEnv:
    for_env = {key: arguments.pop(key) for key in _ENV_ARGUMENTS if key in arguments}
    return GridEnv(GRIDS[name][0](**arguments), **for_env)


def make_vector_env(
    num_envs: int, max_episode_steps: int | None = None, autoreset_mode: Any = "NextStep", **arguments: Any
) -> FiniteMDPVectorEnv:
    return FiniteMDPVectorEnv(make_env(**arguments), num_envs, max_episode_steps, autoreset_mode)


def register_envs() -> None:
    for name, (_, time_limit) in GRIDS.items():
        gym.register(
            f"Grid/{name}-v0",
            entry_point=f"{__name__}:make_env",
            vector_entry_point=f"{__name__}:make_vector_env",
            kwargs={"name": name},
            max_episode_steps=time_limit,
            # The envs check order and actions themselves, and each wrapper would cost a fifth of a step.
            order_enforce=False,
            disable_env_checker=True,
        )
