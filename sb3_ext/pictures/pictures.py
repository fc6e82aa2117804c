"""Pictures and animations of agents."""

import base64
import io
import pickle
import sys
import zlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import gymnasium as gym
import numpy as np
from PIL import Image
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EveryNTimesteps
from stable_baselines3.common.type_aliases import MaybeCallback

from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.common.files import PathLike, atomic_writer, with_default_suffix
from sb3_ext.pictures.agent_view import SHOWN, AgentView
from sb3_ext.pictures.steady_scale import SteadyScale
from sb3_ext.tabular.base import NO_LIMIT
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.planners import Planner
from tabular_envs.rendering.overlay import Overlay

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: Beyond either, an animation of learning drops every other frame, so that its memory stays bounded.
MAX_FRAMES, MAX_BYTES = 200, 2**28
VECTOR_FORMATS = ("SVG", "PDF", "EPS")
#: The steps of a run that needs an end and is given none.
DEFAULT_RUN = 100_000
Model = TypeVar("Model", bound=BaseAlgorithm)


def image_format(path: PathLike, animated: bool) -> str:
    """The name of what the suffix of `path` stands for."""
    suffix = with_default_suffix(path, ".gif" if animated else ".png").suffix
    kind = Image.registered_extensions().get(suffix.lower(), suffix[1:].upper())
    if animated and kind not in ("GIF", "PNG", "WEBP"):
        raise ValueError(f"An animation is saved as a .gif, .webp or .png, not as {suffix}")
    if kind not in (*Image.SAVE, *VECTOR_FORMATS):
        raise ValueError(f"Cannot write a picture as {suffix}. Use .svg, .pdf, .png or another format of Pillow's.")
    return kind


@dataclass
class Animation:
    """The bytes of an animation's file. A notebook plays it."""

    data: bytes = field(repr=False)
    kind: str

    def _repr_html_(self) -> str:
        return f'<img src="data:image/{self.kind.lower()};base64,{base64.b64encode(self.data).decode()}" alt="">'


def _animate(frames: Iterable[np.ndarray], path: PathLike | None, fps: float) -> Animation:
    kind = "GIF" if path is None else image_format(path, animated=True)
    images = (Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    first, *rest = (image if kind == "GIF" else image.convert("RGB") for image in images)
    durations = [round(1000 / fps)] * len(rest) + [1500]
    first.save(data := io.BytesIO(), kind, save_all=True, append_images=rest, duration=durations, loop=0)
    if path is not None:
        with atomic_writer(path, ".gif") as file:
            file.write(data.getbuffer())
    return Animation(data.getvalue(), kind)


def plot_policy(
    model: BaseAlgorithm,
    path: PathLike | None = None,
    env: gym.Env | str | None = None,
    show: str = "values",
    title: str = "",
    *,
    ax: "Axes | None" = None,
    limits: tuple[float, float] | None = None,
    actions: Sequence[str] | None = None,
    destination: str | None = None,
) -> np.ndarray:
    """Draw any agent's policy on a gridworld, FrozenLake, CliffWalking, Taxi or Blackjack.

    Returns the RGB array, which a notebook shows as a picture. An agent without a value function of its own gets the
    exact values of its policy.

    :param path: a file to write. Its suffix picks the format, and `.svg`, `.pdf` and `.eps` hold vector graphics.
    :param env: the env, if it is not the agent's own.
    :param show: under the arrows, `"values"`, `"q_values"`, `"visits"` (tabular learners), or `"policy"` for nothing.
    :param ax: matplotlib axes to draw into. The middle of a cell lies at x = its column, y = its row.
    :param limits: the two ends of the colour scale, to give several pictures the same one.
    :param actions: where each of the agent's actions leads, such as `["left", "down", "right", "up"]`, if it learned in
        an env of another kind. The orders of FrozenLake and CliffWalking are known while the agent has that env.
    :param destination: for Taxi, `"R"`, `"G"`, `"Y"` or by default `"B"`.
    """
    from tabular_envs.rendering import vector  # pygame and matplotlib's artists load only when something is drawn.
    from tabular_envs.rendering.picture import ROOM, Picture

    kind, view = None if path is None else image_format(path, animated=False), AgentView(model, env, actions)
    room = ROOM if ax is None else vector.room_in(ax)
    picture = Picture(view.world.board(destination), view.overlay(show, title, limits), view.cell_size, room)
    if ax is not None:
        vector.draw_on(ax, picture.scene, picture.origin, picture.cell_size)
    if path is not None and kind is not None:
        with atomic_writer(path, ".png") as file:
            if kind in VECTOR_FORMATS:
                vector.save(picture.scene, file, kind.lower())
            else:
                Image.fromarray(picture.frame()).save(file, kind)  # type: ignore[arg-type]
    return picture.frame()


def record_gif(
    model: BaseAlgorithm,
    path: PathLike | None = None,
    env: gym.Env | str | None = None,
    deterministic: bool = True,
    seed: int | None = None,
    max_steps: int = 500,
    fps: float | None = None,
    *,
    actions: Sequence[str] | None = None,
) -> Animation:
    """Record one episode of any agent, on a copy of any env that renders. A grid shows values and arrows too.

    A notebook plays the result.

    :param path: a `.gif`, `.webp` or `.png` to write.
    :param actions: as in `plot_policy`.
    """
    check_count("max_steps", max_steps)
    view = AgentView(model, env, actions)
    if "rgb_array" not in view.env.metadata.get("render_modes", ()):
        raise ValueError(f"{view.env} cannot render to rgb_array, so it cannot be recorded")
    fps = min(view.env.metadata.get("render_fps", 30), 50) if fps is None else fps
    check_number("fps", fps, 0, 100, above=True)
    with view.env:
        return _animate(view.episode(seed, deterministic, max_steps), path, fps)


def watch(
    model: Model,
    total_timesteps: int | None = None,
    callback: MaybeCallback = None,
    *,
    show: str = "values",
    speed: float | None = None,
    paused: bool = False,
) -> Model:
    """Let any agent learn or plan in a window, where you can pause it, step through its updates and move the walls.

    Returns the model when the window is closed. It keeps what it has learned, and its env keeps the walls.

    :param total_timesteps: pause after this many more. Schedules count towards it, as in `learn`. None is no end for a
        tabular agent without a schedule, and otherwise 100,000.
    :param callback: as in `learn`.
    :param show: as in `plot_policy`.
    :param speed: steps or sweeps a second, at first; `math.inf` is as fast as the agent can.
    """
    from sb3_ext.pictures.viewer import Viewer

    if total_timesteps is None:
        schedules = (getattr(model, name, None) for name in ("learning_rate", "lr_schedule", "exploration_schedule"))
        scheduled = any(map(callable, schedules)) or getattr(model, "exploration_fraction", None) is not None
        endless = isinstance(model, Planner) or (isinstance(model, Learner) and not scheduled)
        total_timesteps = NO_LIMIT if endless else DEFAULT_RUN
    check_number("total_timesteps", total_timesteps, 1)
    if speed not in (None, np.inf):
        check_number("speed", speed, 0, above=True)
    given = callback if isinstance(callback, list) else [callback]
    callbacks = [one if isinstance(one, BaseCallback) else ConvertCallback(one) for one in given]
    viewer = Viewer(model, show, speed, paused)
    with closing(viewer.window):
        viewer.run(int(total_timesteps), callbacks)
    return model


class LearningAnimation(EveryNTimesteps):
    """A callback that draws `plot_policy` as learning goes on, on one colour scale. A notebook plays it afterwards.

    :param path: a `.gif`, `.webp` or `.png` to write when learning ends.
    :param every: timesteps (for a planner, sweeps) between frames; None gives about 50 frames, or one a sweep.
    :param live: show the frames in a window; by default, only without a `path` and outside a notebook.
    :param limits: the two ends of the colour scale.
    """

    def __init__(
        self,
        path: PathLike | None = None,
        every: int | None = None,
        live: bool | None = None,
        show: str = "values",
        fps: float = 8,
        limits: tuple[float, float] | None = None,
    ) -> None:
        if every is not None:
            check_count("every", every)
        if path is not None:
            image_format(path, animated=True)
        check_choice("show", show, SHOWN)
        check_number("fps", fps, 0, 100, above=True)
        super().__init__(every or 1, ConvertCallback(self._add_frame))
        self.path, self.every, self.show, self.fps = path, every, show, fps
        self.limits = Overlay(limits=limits).limits
        self.live = path is None and "ipykernel" not in sys.modules if live is None else live
        self.animation: Animation | None = None

    def _repr_html_(self) -> str | None:
        return None if self.animation is None else self.animation._repr_html_()

    def _on_training_start(self) -> None:
        from tabular_envs.rendering.window import Window

        super()._on_training_start()
        self.last_time_trigger, self._unit = self.num_timesteps, "sweep" if isinstance(self.model, Planner) else "step"
        self.n_steps = self.every or (
            1 if self._unit == "sweep" else max((self.locals["total_timesteps"] - self.num_timesteps) // 50, 1)
        )
        self._window = Window(type(self.model).__name__, escape_closes=True) if self.live else None
        self._scale: SteadyScale | None = None
        #: What each frame shows, compressed. They are drawn at the end, when the scale that suits them all is known.
        self._frames: list[bytes] = []
        self._spans: list[Any] = []
        self._add_frame()

    def _add_frame(self, *_: Any) -> bool:
        from tabular_envs.rendering.picture import Picture

        view, title = AgentView(self.model), f"{type(self.model).__name__}, {self._unit} {self.model.num_timesteps:,}"
        tables = view.learned()
        board, overlay = view.world.board(), view.overlay(self.show, title, self.limits, tables)
        if self._window is not None and not self._window.closed:
            self._scale = self._scale or SteadyScale(view, tables)
            shown = replace(overlay, limits=self.limits or self._scale.limits(tables, self.show))
            self._window.show(Picture(board, shown, view.cell_size).frame(), 1 / self.fps)
        if self.path is not None or not self.live:
            if len(self._frames) == MAX_FRAMES or (len(self._frames) > 9 and sum(map(len, self._frames)) > MAX_BYTES):
                self._frames, self.n_steps = self._frames[::2], 2 * self.n_steps
            self._frames.append(zlib.compress(pickle.dumps((board, overlay, view.cell_size)), 1))
            numbers = getattr(overlay, self.show)
            self._spans.append(np.nanquantile(numbers, (0, 0.1, 0.9, 1)) if np.isfinite(numbers).any() else np.zeros(4))
        return True

    def _on_training_end(self) -> None:
        from tabular_envs.rendering.picture import Picture

        self._add_frame()
        if self._window is not None:
            self._window.close()
        if self._frames:
            # A few wild early estimates must not wash out the rest.
            spanned = np.r_[np.array(self._spans)[:, 1:3].ravel(), self._spans[-1]]
            limits = self.limits or (spanned.min(), spanned.max())
            kept = (pickle.loads(zlib.decompress(frame)) for frame in self._frames)
            frames = (Picture(board, replace(overlay, limits=limits), size).frame() for board, overlay, size in kept)
            self.animation, self._frames = _animate(frames, self.path, self.fps), []
