"""Solving a grid to look at it."""

from itertools import chain, repeat
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_ext.pictures.agent_view import AgentView
from sb3_ext.pictures.pictures import LearningAnimation, episode_frames, plot_policy, record_gif
from sb3_ext.tabular.planners import ValueIteration
from tabular_envs import GridEnv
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
    if not isinstance(env.unwrapped, GridEnv):
        raise ValueError(f"{source} is not one of the gridworlds, so it cannot be drawn")
    return env


def show(source: str, path: str | None, gamma: float, animate: str | None, options: dict[str, Any]) -> None:
    """The optimal values and policy of a grid or a map file: in a window until it is closed, or else at `path`.

    :param animate: `"sweeps"` of value iteration, or an `"episode"` of the optimal policy.
    """
    is_gif = path is not None and Path(path).suffix.lower() == ".gif"
    if animate and path is not None and not is_gif:
        raise ValueError(f"An animation is saved as a .gif, not as {path}")
    sweeps = animate == "sweeps" or (is_gif and animate is None)
    method = "synchronous" if sweeps else "auto"
    planner = ValueIteration("TabularPolicy", _grid(source, options), gamma, 1e-3 if sweeps else 1e-6, method=method)
    planner.learn(callback=LearningAnimation(path) if sweeps else None)
    if path is None:
        frames = episode_frames(AgentView(planner)) if animate == "episode" else ()
        window = Window(source)
        for frame in chain(frames, repeat(plot_policy(planner))):
            window.show(frame, 0.2)
            if window.closed:
                return
    elif animate == "episode":
        record_gif(planner, path)
    elif not sweeps:
        plot_policy(planner, path)
