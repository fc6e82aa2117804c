"""What the viewer's window shows: the picture, and beside or below it the curve, the latest numbers and the keys."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tabular_envs.rendering import palette
from tabular_envs.rendering.board import Board
from tabular_envs.rendering.canvas import Canvas, Scene
from tabular_envs.rendering.heat_map import count_label, round_numbers
from tabular_envs.rendering.overlay import Overlay
from tabular_envs.rendering.picture import Picture

#: The width and height of each of the three boxes, before they are scaled with the window.
BOX = np.array([330, 220])
#: Beyond this many points, a curve merges them in pairs. Its bold line is the mean of at least that many episodes.
MAX_POINTS, SMOOTHED_OVER = 300, 10


@dataclass
class Curve:
    """Points are evenly spaced as they came, so that what was watched slowly stays legible after a fast stretch."""

    title: str
    unit: str
    logarithmic: bool = False
    steps: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    #: Of how many episodes each score is the mean.
    counts: list[int] = field(default_factory=list)
    #: The steps at which the world was changed.
    changes: list[int] = field(default_factory=list)

    def add(self, step: int, score: float, count: int = 1) -> None:
        if len(self.steps) == MAX_POINTS:
            scores, counts = np.reshape([self.scores, self.counts], (2, -1, 2))
            self.scores = np.average(scores, 1, counts).tolist()
            self.steps, self.counts = self.steps[1::2], counts.sum(1).tolist()
        if np.isfinite(score):
            self.steps.append(step)
            self.scores.append(score)
            self.counts.append(count)

    def draw(self, canvas: Canvas) -> None:
        left, top, right, bottom = 62, 44, 312, 178
        canvas.box((left, top), (right - left, bottom - top), palette.LINES, 1)
        canvas.text(self.unit, ((left + right) / 2, bottom + 29), 13, palette.FAINT)
        if not self.steps:
            canvas.text(self.title, (16, 24), 16, anchor=0)
            return
        scores = np.array(self.scores)
        if self.logarithmic:
            smooth = scores = np.log10(np.maximum(scores, 1e-3 * scores[scores > 0].min(initial=1)))
            low, high, latest = np.floor(scores.min()), np.floor(scores.max()) + 1, self.scores[-1]
        else:
            sums, counts = (np.r_[0, np.cumsum(terms)] for terms in (scores * self.counts, self.counts))
            firsts = np.maximum(counts.searchsorted(counts[1:] - SMOOTHED_OVER, "right") - 1, 0)
            smooth = (sums[1:] - sums[firsts]) / (counts[1:] - counts[firsts])
            # A few wild first episodes must not flatten the rest.
            low, high, latest = min(np.quantile(scores, 0.05), smooth[-1]), scores.max(), smooth[-1]
            margin = (abs(high) or 1) * (low == high) / 10
            low, high = round_numbers(low - margin, high + margin, 4)[[0, -1]]
        canvas.text(f"{self.title}: {latest:.3g}", (16, 24), 16, fit=300, anchor=0)
        for level, y, mark in (high, top, ""), (low, bottom, "≤ " * bool(scores.min() < low)):
            label = f"{10**level if self.logarithmic else level:g}"
            canvas.text(mark + label, (left - 6, y), 13, fit=54, anchor=1)
        xs = np.linspace(left, right, len(scores))
        for index, anchor in {len(xs) // 2: 0.5, len(xs) - 1: 1, 0: 0}.items():
            canvas.text(count_label(self.steps[index]), (xs[index], bottom + 12), 13, anchor=anchor)
        for x in set(np.interp(self.changes, self.steps, xs).tolist()):
            canvas.lines([[(x, top), (x, bottom)]], palette.TELEPORT, 1.5)
        for numbers, color, width in (scores, palette.LINES, 1), (smooth, palette.WIND, 2):
            points = np.column_stack([xs, np.interp(numbers, (low, high), (bottom, top))])
            canvas.lines([np.vstack([points[:1], points])], color, width)
        canvas.ring(points[-1], 3.5, palette.WIND, 3.5)


def _write_notes(canvas: Canvas, heading: str, notes: Sequence[str], message: str) -> None:
    canvas.text(heading, (16, 24), 16, fit=300, anchor=0)
    lines = textwrap.wrap(message, 42, max_lines=5, placeholder="…")
    rows = [*((note, palette.INK) for note in notes[: 8 - len(lines)]), *((line, palette.TELEPORT) for line in lines)]
    for row, (text, color) in enumerate(rows):
        canvas.text(text, (16, 52 + 21 * row), 14, color, fit=306, anchor=0)


def _write_keys(canvas: Canvas, keys: dict[str, str]) -> None:
    canvas.text("Keys", (16, 24), 16, anchor=0)
    for row, (key, effect) in enumerate(keys.items()):
        canvas.text(key, (16, 52 + 21 * row), 14, anchor=0)
        canvas.text(effect, (76, 52 + 21 * row), 14, palette.FAINT, fit=246, anchor=0)


class Dashboard:
    """Within `size` pixels. The boxes stand in a column or in a row, whichever leaves the picture's cells larger."""

    def __init__(self, board: Board, overlay: Overlay, size: tuple[int, int]) -> None:
        def laid_out(along: int) -> tuple[Picture, int, float]:
            across, room = 1 - along, list(size)
            unit = min(size[along] / 3 / BOX[along], 0.35 * size[across] / BOX[across])
            room[across] -= int(unit * BOX[across])
            return Picture(board, overlay, room=(room[0], room[1])), along, unit

        self.picture, along, unit = max(map(laid_out, (1, 0)), key=lambda layout: layout[0].cell_size)
        self._size, step = size, unit * BOX * np.eye(2)[along]
        extent = np.array([self.picture.scene.width, self.picture.scene.height])
        self._corners, self._unit = extent * np.eye(2)[1 - along] + np.arange(3)[:, None] * step, unit
        #: The pixels that are in use.
        self.extent: list[int] = (
            np.minimum(np.maximum(extent, self._corners[-1] + unit * BOX), size).astype(int).tolist()
        )

    def scene(
        self,
        curve: Curve,
        heading: str,
        notes: Sequence[str],
        message: str,
        keys: dict[str, str],
        agent: int | None,
        updated: int | None,
    ) -> Scene:
        """:param agent: its state. :param updated: the state that `notes` speak of."""
        scene, cell = Scene(*self._size, list(self.picture.scene.shapes)), max(self.picture.cell_size, 10)
        page, boxes = Canvas(scene.shapes), [Canvas(scene.shapes, corner, self._unit) for corner in self._corners]
        for state, color in (updated, palette.TELEPORT), (agent, palette.AGENT):
            if state is not None and (center := self.picture.center(state)) is not None:
                page.box(center - cell / 2, (cell, cell), color, max(cell / 18, 2))
                if state == agent:  # In a corner, where it hides neither the arrows nor the numbers.
                    page.ring(center + cell * np.array([0.32, -0.32]), cell / 7, palette.AGENT, cell / 7)
        curve.draw(boxes[0])
        _write_notes(boxes[1], heading, notes, message)
        _write_keys(boxes[2], keys)
        return scene
