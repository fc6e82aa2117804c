"""A picture as a list of shapes, which `raster` turns into pixels and `vector` into matplotlib's artists."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from PIL import ImageFont

from tabular_envs.rendering.palette import INK, Color

FONT = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
#: The height of its digits, in units of its size.
DIGIT_HEIGHT = 0.73


class Cells(NamedTuple):
    """A rectangle, divided evenly among `[rows, columns, 3]` colours."""

    corner: np.ndarray
    size: np.ndarray
    colors: np.ndarray


class Polygons(NamedTuple):
    """`[N, corners, 2]` points and `[N, 3]` colours."""

    points: np.ndarray
    colors: np.ndarray


class Lines(NamedTuple):
    """`[N, points, 2]`."""

    points: np.ndarray
    color: Color
    width: float


class Ring(NamedTuple):
    center: np.ndarray
    radius: float
    color: Color
    width: float


class Text(NamedTuple):
    """It lies above every other shape. `point` is halfway up its digits, and a share `anchor` of the way along it."""

    text: str
    point: tuple[float, float]
    size: float
    color: Color
    anchor: float
    upward: bool


class Scene(NamedTuple):
    """In pixels from the top left corner."""

    width: int
    height: int
    shapes: list[Any]


@cache
def _advance(character: str) -> float:
    return ImageFont.truetype(FONT, 1000).getlength(character) / 1000


def text_width(text: str) -> float:
    """In units of the font's size."""
    return sum(map(_advance, text))


class Canvas:
    """Adds to `shapes`. Points are (x, y) from `corner`, and they and all lengths are in units of `unit` pixels."""

    def __init__(self, shapes: list[Any], corner: tuple[float, float] = (0, 0), unit: float = 1) -> None:
        self.shapes, self.corner, self.unit = shapes, corner, unit

    def at(self, points: Any) -> np.ndarray:
        return np.multiply(points, self.unit) + self.corner

    def cells(self, corner: Any, size: Any, colors: Any) -> None:
        """:param colors: one colour, or rows of them."""
        self.shapes.append(Cells(self.at(corner), np.multiply(size, self.unit), np.array(colors, np.uint8, ndmin=3)))

    def polygons(self, points: Any, colors: Any) -> None:
        if len(points):
            self.shapes.append(Polygons(self.at(points), np.broadcast_to(colors, (len(points), 3))))

    def lines(self, points: Any, color: Color, width: float) -> None:
        if len(points):
            self.shapes.append(Lines(self.at(points), color, width * self.unit))

    def box(self, corner: Any, size: Any, color: Color, width: float) -> None:
        self.lines([np.add(corner, np.multiply(size, [(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)]))], color, width)

    def ring(self, center: Any, radius: float, color: Color, width: float) -> None:
        """:param radius: of its outer edge. A `width` as large gives a disc."""
        self.shapes.append(Ring(self.at(center), radius * self.unit, color, width * self.unit))

    def arrows(self, starts: Any, ends: Any, colors: Any, heads: Any) -> None:
        """`[N, 2]` points, and the length of each head."""
        way = np.subtract(ends, starts)
        along = way * (heads / np.hypot(*way.T))[:, None]
        across, neck = 0.55 * along[:, ::-1] * (-1, 1), ends - along
        shaft = 0.3 * across
        outline = starts + shaft, neck + shaft, neck + across, ends, neck - across, neck - shaft, starts - shaft
        self.polygons(np.stack(outline, axis=1), colors)

    def text(
        self,
        text: str,
        point: Any,
        size: float,
        color: Any = INK,
        fit: float = np.inf,
        anchor: float = 0.5,
        upward: bool = False,
    ) -> None:
        """:param fit: shrink the text until it is at most this long."""
        if text:
            place = self.corner[0] + point[0] * self.unit, self.corner[1] + point[1] * self.unit
            size = min(size, fit / (text_width(text) or 1)) * self.unit
            self.shapes.append(Text(text, place, size, tuple(color), anchor, upward))
