"""Pictures and animations of agents."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps

from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.common.files import PathLike, atomic_writer, with_default_suffix
from sb3_ext.data.collect import Player
from sb3_ext.pictures.agent_view import AgentView
from tabular_envs import GridEnv

SHOWN = ("values", "q_values", "visits", "policy")
#: A longer animation of learning drops every other frame, so that its memory stays bounded.
MAX_FRAMES = 200


def _overlay(view: AgentView, show: str, title: str) -> None:
    check_choice("show", show, SHOWN)
    tables = view.learned() | {"visits": getattr(view.model, "visits", None)}
    if tables.get(show) is None:
        raise ValueError(f"{type(view.model).__name__} has no {show} to show")
    view.env.set_overlay(**{"policy": tables["policy"], show: tables[show]}, title=title)


def _as_gif_frame(frame: np.ndarray) -> Image.Image:
    return Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)


def image_format(path: PathLike, animated: bool) -> str:
    """Pillow's name for what the suffix of `path` stands for."""
    suffix = with_default_suffix(path, ".gif" if animated else ".png").suffix
    kind = Image.registered_extensions().get(suffix.lower(), "")
    if animated and kind not in ("GIF", "PNG", "WEBP"):
        raise ValueError(f"An animation is saved as a .gif, .webp or .png, not as {suffix}")
    if kind not in Image.SAVE:
        raise ValueError(f"Cannot write a picture as {suffix}. Use .png, .jpg or another format that Pillow writes.")
    return kind


def _save_animation(frames: Iterable[Image.Image], path: PathLike, fps: float) -> None:
    kind = image_format(path, animated=True)
    first, *rest = (frame if kind == "GIF" else frame.convert("RGB") for frame in frames)
    durations = [round(1000 / fps)] * len(rest) + [1500]
    with atomic_writer(path, ".gif") as file:
        first.save(file, kind, save_all=True, append_images=rest, duration=durations, loop=0)  # type: ignore[arg-type]


def plot_policy(
    model: BaseAlgorithm,
    path: PathLike | None = None,
    env: gym.Env | str | None = None,
    show: str = "values",
    title: str = "",
    *,
    actions: Sequence[str] | None = None,
) -> np.ndarray:
    """Draw any agent's policy as arrows on its gridworld, and return the RGB array.

    An agent without a value function of its own gets the exact values of its policy.

    :param env: the grid, if it is not the agent's own env.
    :param show: under the arrows, `"values"`, `"q_values"`, `"visits"` (tabular learners), or `"policy"` for nothing.
    :param actions: where each of the agent's actions leads, such as `["left", "down", "right", "up"]`, if it learned in
        an env of another kind. The orders of FrozenLake and CliffWalking are known while the agent has that env.
    """
    view = AgentView(model, env, actions)
    _overlay(view, show, title)
    picture = view.env.draw()
    if path is not None:
        kind = image_format(path, animated=False)
        with atomic_writer(path, ".png") as file:
            Image.fromarray(picture).save(file, kind)  # type: ignore[arg-type]
    return picture


def episode_frames(
    view: AgentView, seed: int | None = None, deterministic: bool = True, max_steps: int = 500
) -> Iterator[np.ndarray]:
    if isinstance(view.env, GridEnv):
        _overlay(view, "values", "")
    env, player = view.env, Player(view.model, deterministic)
    stacks: dict[int, Any] = {}
    observation, info = env.reset(seed=seed)
    yield env.render()
    for step in range(min(max_steps, view.time_limit or max_steps)):
        mask = env.action_masks() if hasattr(env, "action_masks") else info.get("action_mask")
        action = player(
            view.observations([observation], stacks), np.array([step == 0]), None if mask is None else np.array([mask])
        )[0]
        observation, _, terminated, truncated, info = env.step(view.action(action))
        yield env.render()
        if terminated or truncated:
            return


def record_gif(
    model: BaseAlgorithm,
    path: PathLike,
    env: gym.Env | str | None = None,
    deterministic: bool = True,
    seed: int | None = None,
    max_steps: int = 500,
    fps: float | None = None,
    *,
    actions: Sequence[str] | None = None,
) -> None:
    """Record one episode of any agent, on a copy of any env that renders. A grid shows values and arrows too.

    :param path: a `.gif`, `.webp` or `.png`.
    :param actions: as in `plot_policy`.
    """
    check_count("max_steps", max_steps)
    view = AgentView(model, env, actions)
    if "rgb_array" not in view.env.metadata.get("render_modes", ()):
        raise ValueError(f"{view.env} cannot render to rgb_array, so it cannot be recorded")
    fps = min(view.env.metadata.get("render_fps", 30), 50) if fps is None else fps
    check_number("fps", fps, 0, 100, above=True)
    with view.env:
        _save_animation(map(_as_gif_frame, episode_frames(view, seed, deterministic, max_steps)), path, fps)


class LearningAnimation(EveryNTimesteps):
    """A callback that draws `plot_policy` as learning goes on.

    :param path: a `.gif`, `.webp` or `.png` to write when learning ends.
    :param every: timesteps (for a planner, sweeps) between frames; None gives about 50 frames, or one a sweep.
    :param live: show the frames in a window; by default, only if there is no `path`.
    """

    def __init__(
        self,
        path: PathLike | None = None,
        every: int | None = None,
        live: bool | None = None,
        show: str = "values",
        fps: float = 8,
    ) -> None:
        if every is not None:
            check_count("every", every)
        if path is not None:
            image_format(path, animated=True)
        check_choice("show", show, SHOWN)
        check_number("fps", fps, 0, 100, above=True)
        super().__init__(every or 1, ConvertCallback(self._add_frame))
        self.path, self.every, self.show, self.fps = path, every, show, fps
        self.live = path is None if live is None else live

    def _on_training_start(self) -> None:
        from tabular_envs.rendering.window import Window  # pygame loads only when something is drawn.

        super()._on_training_start()
        self.last_time_trigger = self.num_timesteps
        self._is_planner = hasattr(self.model, "history")
        self.n_steps = self.every or (
            1 if self._is_planner else max((self.locals["total_timesteps"] - self.num_timesteps) // 50, 1)
        )
        self._view = AgentView(self.model)
        self._window = Window(type(self.model).__name__, escape_closes=True) if self.live else None
        self._frames: list[Image.Image] = []
        self._add_frame()

    def _add_frame(self, *_: Any) -> bool:
        unit = "sweep" if self._is_planner else "step"
        _overlay(self._view, self.show, f"{type(self.model).__name__}, {unit} {self.model.num_timesteps:,}")
        frame = self._view.env.draw()
        if self._window is not None:
            self._window.show(frame, 1 / self.fps)
        if self.path is not None:
            if len(self._frames) == MAX_FRAMES:
                self._frames, self.n_steps = self._frames[::2], 2 * self.n_steps
            self._frames.append(_as_gif_frame(frame))
        return True

    def _on_training_end(self) -> None:
        self._add_frame()
        if self._window is not None:
            self._window.close()
        if self.path is not None:
            _save_animation(self._frames, self.path, self.fps)
