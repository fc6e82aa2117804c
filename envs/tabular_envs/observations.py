"""What an agent sees of a grid. Each observer maps a batch of states to a new batch of observations."""

import math

import numpy as np
from gymnasium import spaces

from tabular_envs.grid import Cell, Grid
from tabular_envs.rendering import palette


class Coordinates:
    """(row, column)."""

    def __init__(self, grid: Grid) -> None:
        self.space, self._width = spaces.MultiDiscrete(list(grid.shape)), grid.shape[1]

    def __call__(self, states: np.ndarray) -> np.ndarray:
        coordinates = np.empty((len(states), 2), np.int64)
        coordinates[:, 0], coordinates[:, 1] = np.divmod(states, self._width)
        return coordinates


class Image:
    """The whole grid in RGB, as blocks of flat colour."""

    def __init__(self, grid: Grid) -> None:
        self._width, self._scale = (
            grid.shape[1],
            max(math.ceil(36 / max(grid.shape)), 4 if max(grid.shape) <= 21 else 1),
        )
        picture = palette.CELLS[grid.cells].repeat(self._scale, axis=0).repeat(self._scale, axis=1)
        # SB3's default CNN needs 36 pixels, and sees the last rows and columns only of sizes 36 + 8k.
        sizes = [36 + 8 * max(math.ceil((size - 36) / 8), 0) for size in picture.shape[:2]]
        self._background = np.zeros((*sizes, 3), np.uint8)
        self._background[: picture.shape[0], : picture.shape[1]] = picture
        self.space = spaces.Box(0, 255, self._background.shape, np.uint8)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        images, scale = np.repeat(self._background[None], len(states), axis=0), self._scale
        for image, state in zip(images, states.tolist(), strict=True):
            row, column = divmod(state, self._width)
            image[row * scale : (row + 1) * scale, column * scale : (column + 1) * scale] = palette.AGENT
        return images


class Local:
    """The square around the agent, flattened from four 0/1 planes: wall or edge, goal, hole or cliff, water."""

    _PLANES = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0], [0, 0, 0, 1]], np.float32)

    def __init__(self, grid: Grid, radius: int) -> None:
        if not isinstance(radius, int) or not 1 <= radius <= 100:
            raise ValueError(f"view_radius must be an integer from 1 to 100, not {radius!r}")
        self._width, self._side = grid.shape[1], 2 * radius + 1
        self._padded = np.pad(grid.cells, radius, constant_values=Cell.WALL)
        self._offsets = np.add.outer(np.arange(self._side) * self._padded.shape[1], np.arange(self._side)).ravel()
        self.space = spaces.Box(0, 1, (4 * self._side**2,), np.float32)

    def __call__(self, states: np.ndarray) -> np.ndarray:
        corners = states + states // self._width * (self._side - 1)
        views = self._padded.take(corners[:, None] + self._offsets)
        return self._PLANES[views].transpose(0, 2, 1).reshape(len(states), -1)


def observer(grid: Grid, observation: str, view_radius: int) -> Coordinates | Image | Local | None:
    """None stands for the state's index."""
    match observation:
        case "index":
            return None
        case "coordinates":
            return Coordinates(grid)
        case "image":
            return Image(grid)
        case "local":
            return Local(grid, view_radius)
    raise ValueError(f"observation must be 'index', 'coordinates', 'image' or 'local', not {observation!r}")
