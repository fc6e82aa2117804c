"""The `show` command: an agent on a grid, in a window or in a file."""

from contextlib import closing
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import gymnasium as gym

from sb3_ext.pictures.agent_view import AgentView
from sb3_ext.pictures.pictures import DEFAULT_RUN, LearningAnimation, image_format, plot_policy, record_gif, watch
from sb3_ext.pictures.worlds import DRAWN, world_of
from sb3_ext.tabular.planners import Planner, ValueIteration
from tabular_envs.rendering.window import Window


def drawable_env(source: str, options: dict[str, Any]) -> gym.Env:
    """:param source: an id, or the path of a map."""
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


def _play(model: Any, window: Window) -> None:
    for frame in chain(AgentView(model).episode(), repeat(plot_policy(model))):
        window.show(frame, 0.2)
        if window.closed:
            return


def show(make_agent: Any, path: str | None, animate: str | None, steps: int | None) -> None:
    """In a window until it is closed, or else at `path`.

    :param make_agent: takes an agent's class and its default arguments, and may put others in their place.
    :param animate: the `"sweeps"` or steps of learning, or an `"episode"` after it.
    """
    is_gif = path is not None and Path(path).suffix.lower() == ".gif"
    if path is not None:
        image_format(path, animated=is_gif or animate is not None)
    learning = animate == "sweeps" or (is_gif and animate is None)
    model = make_agent(ValueIteration, {"tol": 1e-3, "method": "synchronous"} if learning else {})
    if isinstance(model, Planner) and AgentView(model).world.mdp is None:
        raise ValueError("This env has no model to solve. Name a learner, as in --agent montecarlo.")
    length = steps if isinstance(model, Planner) else steps or DEFAULT_RUN
    if path is None and animate == "episode":
        with closing(Window(type(model).__name__, escape_closes=True)) as window:
            _play(model.learn(length), window)
    elif path is None:
        watch(model, steps, speed=float("inf") if getattr(model, "method", "") == "auto" else None)
    elif learning:
        model.learn(length, LearningAnimation(path))
    else:
        (record_gif if animate else plot_policy)(model.learn(length), path)
