"""A scene as matplotlib's artists, for a user's own figure and for SVG and PDF."""

from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Wedge

from tabular_envs.rendering.canvas import DIGIT_HEIGHT, Cells, Lines, Polygons, Ring, Scene, Text

#: A larger map's cells are embedded as an image, since a shape for each would take many megabytes.
MAX_VECTOR_CELLS = 20_000
PIXELS_AN_INCH = 120


class _Resizer(Artist):
    """Is drawn first, and gives letters and lines the size that suits the axes as they have been laid out."""

    def __init__(self, unit: float) -> None:
        super().__init__()
        self.set(zorder=-1, in_layout=False)
        self.unit = unit
        self.sizes: list[tuple[Callable[[float], Any], float]] = []

    def draw(self, renderer: Any) -> None:
        assert self.axes is not None
        points = abs(self.axes.transData.get_affine().get_matrix()[0, 0]) / self.unit / renderer.points_to_pixels(1)
        for setter, pixels in self.sizes:
            setter(pixels * points)


def draw_on(ax: Axes, scene: Scene, origin: Any = (0, 0), unit: float = 1) -> None:
    """Data coordinates count from the scene's point `origin`, in units of `unit` pixels."""

    def at(points: Any) -> np.ndarray:
        return np.subtract(points, origin) / unit

    resizer = _Resizer(unit)
    for index, shape in enumerate(scene.shapes):
        # Below whatever the user adds later.
        common: dict[str, Any] = {"zorder": 0.9 * index / len(scene.shapes)}
        match shape:
            case Cells(corner, size, colors):
                (left, top), (right, bottom) = at([corner, corner + size])
                if colors.size > 3 * MAX_VECTOR_CELLS:
                    ax.imshow(colors, extent=(left, right, bottom, top), interpolation="none", **common)
                else:  # The edges close the hairline gaps that viewers leave between neighbours.
                    edges = np.linspace(left, right, colors.shape[1] + 1), np.linspace(top, bottom, len(colors) + 1)
                    ax.pcolormesh(*edges, colors / 255, edgecolors=colors.reshape(-1, 3) / 255, linewidth=0.2, **common)
            case Polygons(points, colors):
                ax.add_collection(PolyCollection(list(at(points)), facecolors=colors / 255, linewidths=0, **common))
            case Lines(points, color, width):
                lines = LineCollection(list(at(points)), colors=[np.divide(color, 255)], capstyle="round", **common)
                resizer.sizes.append((ax.add_collection(lines).set_linewidth, width))
            case Ring(center, radius, color, width):
                common |= {"width": width / unit, "color": np.divide(color, 255), "linewidth": 0}
                ax.add_patch(Wedge(tuple(at(center)), radius / unit, 0, 360, **common))
            case Text(text, point, size, color, anchor, upward):
                baseline = at(np.add(point, np.multiply((1, 0) if upward else (0, 1), DIGIT_HEIGHT * size / 2)))
                style: dict[str, Any] = {"family": "DejaVu Sans", "parse_math": False, "usetex": False, "clip_on": True}
                style |= {"ha": ("left", "center", "right")[round(2 * anchor)], "va": "baseline", "zorder": 0.95}
                style |= {"rotation": 90 * upward, "rotation_mode": "anchor", "color": np.divide(color, 255)}
                resizer.sizes.append(
                    (ax.text(baseline[0], baseline[1], text, in_layout=False, **style).set_fontsize, size)
                )
    ax.add_artist(resizer)
    (left, top), (right, bottom) = at([(0, 0), (scene.width, scene.height)])
    ax.set(xlim=(left, right), ylim=(bottom, top), aspect="equal")
    ax.set_axis_off()


def room_in(ax: Axes) -> tuple[int, int]:
    """The size in pixels of a scene whose letters can be read in `ax`."""
    width, height = np.array(ax.bbox.size) / ax.figure.dpi * 1.4 * PIXELS_AN_INCH
    return round(width), round(height)


def save(scene: Scene, file: Any, kind: str) -> None:
    figure = Figure((scene.width / PIXELS_AN_INCH, scene.height / PIXELS_AN_INCH))
    figure.set_layout_engine("none")
    draw_on(figure.add_axes((0, 0, 1, 1)), scene)
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Many journals refuse the default, Type 3 fonts.
        figure.savefig(file, format=kind)
