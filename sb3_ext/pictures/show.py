"""Solving a grid to look at it."""

from contextlib import closing
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_ext.pictures.agent_view import AgentView
from sb3_ext.pictures.pictures import LearningAnimation, image_format, plot_policy, record_gif
from sb3_ext.pictures.worlds import DRAWN, world_of
from sb3_ext.tabular.planners import ValueIteration
from tabular_envs.rendering.window import Window


def _grid(source: str, options: dict[str, Any]) -> gym.Env:
    if Path(source).is_file():
        source, options = "Grid/Custom-v0", options | {"map_file": source}
    elif not source.startswith("Grid/") and source not in gym.registry and ":" not in source:
        raise ValueError(f"{source!r} is neither a map file nor an env id such as Grid/FourRooms-v0")
    try:
        env = gym.make(source, **options)
    except TypeError as error:
        raise ValueError(f"{source} does not take these arguments: {error}") from error
    if world_of(env.unwrapped) is None:
        raise ValueError(f"{source} is not one of the gridworlds, so it cannot be drawn. That takes {DRAWN}.")
    return env


def _watch(planner: ValueIteration, window: Window, animate: str | None) -> None:
    def draw_sweep(*_: Any) -> bool:
        window.show(plot_policy(planner, title=f"Sweep {planner.num_timesteps:,}"), 1 / 8)
        return not window.closed

    planner.learn(callback=draw_sweep if animate == "sweeps" else None)
    frames = AgentView(planner).episode() if animate == "episode" else ()
    for frame in chain(frames, repeat(plot_policy(planner))):
        window.show(frame, 0.2)
        if window.closed:
            return


def show(source: str, path: str | None, gamma: float, animate: str | None, options: dict[str, Any]) -> None:
    """The optimal values and policy of a grid or a map file: in a window until it is closed, or else at `path`.

    :param animate: `"sweeps"` of value iteration, or an `"episode"` of the optimal policy.
    """
    is_gif = path is not None and Path(path).suffix.lower() == ".gif"
    if path is not None:
        image_format(path, animated=is_gif or animate is not None)
    sweeps = animate == "sweeps" or (is_gif and animate is None)
    method = "synchronous" if sweeps else "auto"
    env = _grid(source, options)
    planner = ValueIteration("TabularPolicy", env, gamma=gamma, tol=1e-3 if sweeps else 1e-6, method=method)
    if path is None:
        with closing(Window(source, escape_closes=True)) as window:
            _watch(planner, window, animate)
        return
    planner.learn(callback=LearningAnimation(path) if sweeps else None)
    if animate == "episode":
        record_gif(planner, path)
    elif not sweeps:
        plot_policy(planner, path)
