"""A gridworld as a Gymnasium env."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tabular_envs.env import FiniteMDPEnv
from tabular_envs.grid import Cell, Grid
from tabular_envs.observations import observer
from tabular_envs.rendering.board import board_of
from tabular_envs.rendering.overlay import Overlay
from tabular_envs.rendering.text import draw_text

if TYPE_CHECKING:
    from tabular_envs.rendering.picture import Picture
    from tabular_envs.rendering.window import Window

TRAIL_LENGTH = 200


class GridEnv(FiniteMDPEnv):
    """:param observation: `"index"`, `"coordinates"`, `"image"` or `"local"`.
    :param mask_walls: mask the moves into a wall or the edge.
    :param view_radius: how many cells a `"local"` observation reaches in each direction.
    :param cell_size: pixels a cell when rendering; None fits the grid to a slide.
    """

    metadata: dict[str, Any] = {"render_modes": ["human", "rgb_array", "ansi"], "render_fps": 8}  # noqa: RUF012

    def __init__(
        self,
        grid: Grid,
        observation: str = "index",
        mask_walls: bool = False,
        view_radius: int = 2,
        render_mode: str | None = None,
        cell_size: int | None = None,
    ) -> None:
        self._grid, self.cell_size = grid, cell_size
        self._mask_walls, self._sight = mask_walls, (observation, view_radius)
        self._observer = observer(grid, observation, view_radius)
        super().__init__(grid.compile(mask_walls), render_mode)
        if self._observer is not None:
            self.observation_space = self._observer.space
        self._trail: deque[int] = deque(maxlen=TRAIL_LENGTH)
        self._overlay = Overlay()
        self._picture: Picture | None = None
        self._window: Window | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_picture": None, "_window": None}

    @property
    def grid(self) -> Grid:
        """Set it to change the world, at any time, for one of the same size."""
        return self._grid

    @grid.setter
    def grid(self, grid: Grid) -> None:
        if grid.shape != self._grid.shape:
            raise ValueError(f"A grid of the shape {grid.shape} cannot replace one of {self._grid.shape}")
        self.mdp = grid.compile(self._mask_walls)
        self._grid, self._observer = grid, observer(grid, *self._sight)
        self._overlay, self._picture = self._overlay.fitted(grid, self.mdp.n_actions), None

    def set_walls(self, add: Iterable[Any] = (), remove: Iterable[Any] = ()) -> None:
        """Each wall is a cell, (row, column), or a thin wall, given as the two cells that it parts.

        If the agent stands where a wall is added, its next step ends the episode and pays nothing.
        """
        self.grid = self._grid.with_walls(add, remove)

    def observe(self, states: np.ndarray) -> np.ndarray:
        return super().observe(states) if self._observer is None else self._observer(states)

    def checked_state(self, state: Any) -> int:
        state = super().checked_state(state)
        if self.grid.cells.flat[state] == Cell.WALL:
            row, column = self.grid.position(state)
            raise ValueError(f"State {state}, at row {row}, column {column}, is a wall")
        return state

    def _arrive(self, state: int) -> tuple[Any, dict[str, Any]]:
        arrival = FiniteMDPEnv._arrive(self, state)
        if self.render_mode is not None:
            self._trail.append(state)
            if self.render_mode == "human":
                self.render()
        return arrival if self._observer is None else (self._observer(np.array([state]))[0], arrival[1])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._trail.clear()
        return FiniteMDPEnv.reset(self, seed=seed, options=options)

    def set_overlay(self, **layers: Any) -> None:
        """Show `values`, `policy`, `q_values`, `visits` and a `title` in every later frame, as `Overlay` says."""
        self._overlay, self._picture = Overlay(**layers).fitted(self.grid, self.mdp.n_actions), None

    def draw(self, state: int | None = None, trail: Sequence[int] = ()) -> np.ndarray:
        """An RGB picture with the overlay, whatever the `render_mode`; the agent is in it if `state` is given."""
        if self._picture is None:
            from tabular_envs.rendering.picture import Picture  # pygame loads only when something is drawn.

            self._picture = Picture(board_of(self.grid), self._overlay, self.cell_size)
        return self._picture.frame(state, trail)

    def _repr_png_(self) -> bytes | None:
        return self.draw(self.state, self._trail)._repr_png_()  # type: ignore[attr-defined]

    def render_state(self, state: int | None, trail: Sequence[int] = ()) -> Any:
        if self.render_mode == "human":
            from tabular_envs.rendering.window import Window

            self._window = self._window or Window(self.spec.id if self.spec else "Gridworld", escape_closes=True)
            return self._window.show(self.draw(state, trail), 1 / self.metadata["render_fps"])
        if self.render_mode == "ansi":
            return draw_text(self.grid, self._overlay, state)
        return self.draw(state, trail) if self.render_mode == "rgb_array" else None

    def render(self) -> Any:
        return self.render_state(self.state, self._trail)

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
            self._window = None
