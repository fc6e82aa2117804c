"""One panel of a picture: the world, and what an agent has learned of it."""

import math
from typing import Any

import numpy as np

from tabular_envs.grid import MOVES, Cell
from tabular_envs.rendering import palette
from tabular_envs.rendering.board import DIRECTIONS, Board, Panel
from tabular_envs.rendering.canvas import Canvas, text_width
from tabular_envs.rendering.heat_map import HeatMap, count_label
from tabular_envs.rendering.overlay import Overlay

#: Pixels that a cell needs for grid lines, for its own arrows, for one number, and for a number an action.
LINES_FROM, ARROWS_FROM, NUMBERS_FROM, Q_NUMBERS_FROM = 8, 14, 34, 56
#: Above a number, the arrows lie this far above the middle of the cell.
LIFT = 0.13
VECTORS = dict(zip(DIRECTIONS, np.array(MOVES)[:, ::-1] / np.hypot(*np.array(MOVES).T)[:, None], strict=True))


def center_of(position: Any) -> np.ndarray:
    return np.array(position)[..., ::-1] + 0.5


class Layers:
    """`canvas` counts in cells, and their size in pixels decides how much detail fits."""

    def __init__(self, canvas: Canvas, board: Board, panel: Panel, overlay: Overlay, heat: HeatMap) -> None:
        self.canvas, self.panel, self.overlay, self.heat, self.size = canvas, panel, overlay, heat, canvas.unit
        self.actions, self.acts = board.actions, panel.states >= 0
        #: For each action, where it leads; 0 for one that is no move.
        self.vectors = np.array([VECTORS.get(name, (0, 0)) for name in board.actions], float)
        self.moves: Any = self.vectors.any(1)
        self.states, self.centers = panel.states[self.acts], center_of(np.argwhere(self.acts))
        self.policy = None
        if overlay.policy is not None:
            self.policy = np.nan_to_num(overlay.policy[self.states, : len(board.actions)])
        self.colors = palette.GROUND[panel.ground]
        if heat.name:
            table = heat.table[self.states]
            self.numbers = table if table.ndim == 1 else np.fmax.reduce(table, axis=1)
            self.known = ~np.isnan(self.numbers)
            self.colors[self.acts] = np.where(self.known[:, None], heat.colors(self.numbers), self.colors[self.acts])
        elif self.policy is not None and not self.moves.any():
            self.colors[self.acts] = palette.ramp(self.policy @ np.linspace(0.7, 0, len(self.actions)))
        self.has_wedges = heat.name == "Q-value" and self.size >= ARROWS_FROM
        self.has_numbers = bool(heat.name) and not self.has_wedges and self.size >= NUMBERS_FROM
        self.lift = LIFT * (self.has_numbers and self.policy is not None)
        self.busy = bool(heat.name) or self.policy is not None

    def draw(self) -> None:
        height, width = self.acts.shape
        self.canvas.cells((0, 0), (width, height), self.colors)
        if self.has_wedges:
            self._wedges()
        if self.size >= LINES_FROM:
            lines = [[(0, y), (width, y)] for y in range(height)] + [[(x, 0), (x, height)] for x in range(width)]
            self.canvas.lines(lines, palette.LINES, 1 / self.size)
        self.canvas.box((0, 0), (width, height), palette.INK, min(2 / self.size, 0.5))
        self._fences(self.panel.fences, max(0.1, 2 / self.size))
        self._wind()
        self._axes()
        self._jumps()
        if self.has_numbers:
            self._numbers()
        if self.overlay.visits is not None and self.heat.name != "visits" and self.size >= NUMBERS_FROM:
            self._visit_counts()
        if self.policy is not None:
            (self._flow if self.size < ARROWS_FROM and self.moves.any() else self._choices)(self.policy)
        (self._labels if self.size >= ARROWS_FROM else self._pointers)()

    def _inks(self) -> np.ndarray:
        return palette.ink_on(self.colors[self.acts])

    def _fences(self, fences: Any, width: float) -> None:
        if len(fences):
            ends = center_of(fences)
            middles, half = ends.mean(1), (ends[:, 1] - ends[:, 0])[:, ::-1] / 2
            self.canvas.lines(np.stack([middles - half, middles + half], 1), palette.INK, width)

    def _wind(self) -> None:
        height, pixel = len(self.acts), 1 / self.size
        for column, strength in enumerate(self.panel.wind):
            label = f"{abs(strength)}{'↑' if strength > 0 else '↓' if strength else ''}"
            self.canvas.text(label, (column + 0.5, height + 16 * pixel), 17 * pixel, palette.WIND, fit=0.9)
            chevron = np.array([(-0.16, 0.07), (0, -0.07), (0.16, 0.07)]) * np.sign(strength)
            levels = 0.16 * (np.arange(min(abs(strength), 5)) - (min(abs(strength), 5) - 1) / 2)
            rows = np.flatnonzero(self.acts[:, column]) if not self.busy else ()
            places = [(column + 0.5, row + 0.5 + level) for row in rows for level in levels]
            self.canvas.lines([chevron + place for place in places], (150, 195, 225), 0.04)

    def _axes(self) -> None:
        if not self.panel.axes:
            return
        (height, width), pixel = self.acts.shape, 1 / self.size
        (across, columns), (upward, rows) = self.panel.axes
        for column, label in enumerate(columns):
            self.canvas.text(label, (column + 0.5, height + 13 * pixel), 14 * pixel, fit=0.9)
        for row, label in enumerate(rows):
            self.canvas.text(label, (-6 * pixel, row + 0.5), min(14 * pixel, 0.9), anchor=1)
        self.canvas.text(across, (width / 2, height + 33 * pixel), 15 * pixel, fit=width)
        self.canvas.text(upward, (-38 * pixel, height / 2), 15 * pixel, fit=height, upward=True)

    def _pointers(self) -> None:
        """Where cells are too small for letters, rings point out the starts and goals."""
        goals = np.argwhere(self.panel.ground == Cell.GOAL)[:20]
        for positions, color in (self.panel.starts, palette.AGENT), (goals, tuple(palette.GROUND[Cell.GOAL].tolist())):
            for position in positions:
                self.canvas.ring(center_of(position), 13 / self.size, palette.PAPER, 7 / self.size)
                self.canvas.ring(center_of(position), 11 / self.size, color, 3 / self.size)

    def _labels(self) -> None:
        panel, inks = self.panel, palette.ink_on(self.colors)
        for position, label in panel.labels.items():
            if panel.ground[position] == Cell.GOAL:  # It tells a goal from a value of a similar colour.
                self.canvas.ring(center_of(position), 0.43, palette.PAPER, 0.05)
            self.canvas.text(label, center_of(position), max(0.32, 9 / self.size), inks[position].tolist(), fit=0.7)
        for position in panel.starts if not self.busy else ():
            self.canvas.text("S", center_of(position), 0.45, inks[position].tolist())
        for position, mark in (dict.fromkeys(panel.starts if self.busy else (), "S") | panel.marks).items():
            # The corners are all that the arrows leave free.
            for word, x, anchor in zip(mark.split(" "), (0.05, 0.96), (0, 1), strict=False):
                point, size = np.add(position[::-1], (x, 0.14)), max(0.2, 8 / self.size)
                self.canvas.text(word, point, size, inks[position].tolist(), 0.33, anchor)

    def _jumps(self) -> None:
        for start, end in map(center_of, self.panel.jumps):
            if (distance := np.hypot(*(end - start))) > 0:
                along, share = (end - start) / distance, np.linspace(0, 1, 25)[:, None]
                side = along[::-1] * (1, -1) * (0.4 + 0.12 * np.sin(np.pi * share) ** 0.5)
                curve = start + share * (end - start) + side + 0.15 * along * (1 - 2 * share)
                self.canvas.lines([curve[:-1]], palette.TELEPORT, 0.035)
                tip = curve[-2:-1] + 0.2 * along
                self.canvas.arrows(tip - 0.25 * along, tip, palette.TELEPORT, 0.2)

    def _write(self, labels: list[str], points: Any, inks: np.ndarray, size: float, fit: float, **options: Any) -> None:
        """All in one size, unless a few are much longer than the rest."""
        if labels:
            size = min(size, fit / (np.quantile(list(map(text_width, labels)), 0.9) or 1))
        for label, point, ink in zip(labels, points.tolist(), inks.tolist(), strict=True):
            self.canvas.text(label, point, size, ink, fit, **options)

    def _numbers(self) -> None:
        shift, size = (0.325, min(0.26, 0.12 + 6 / self.size)) if self.lift else (0.0, 0.3)
        labels = list(map(self.heat.label, self.numbers[self.known].tolist()))
        self._write(labels, self.centers[self.known] + (0, shift), self._inks()[self.known], size, 0.86)

    def _visit_counts(self) -> None:
        labels = ["" if math.isnan(count) else count_label(count) for count in self.overlay.visits[self.states]]
        self._write(labels, self.centers + np.array([0.46, -0.37]), self._inks(), 0.16, 0.33, anchor=1)

    def _wedges(self) -> None:
        """A triangle for each move and a square for the best other action; without moves, a band for each action."""
        table, centers = self.heat.table[self.states, : len(self.actions)], self.centers
        square, n_moves = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)]), self.moves.sum()
        for action, numbers in enumerate(table.T):
            vector = self.vectors[action]
            if self.moves[action]:
                angles = np.arctan2(vector[1], vector[0]) + np.array([-1, 0, 1]) * np.pi / n_moves
                rays = np.stack([np.cos(angles), np.sin(angles)], axis=1)
                outline = np.vstack([(0, 0), 0.5 * rays / np.abs(rays).max(1, keepdims=True)])
                place, shown = 0.38 * vector, slice(None)
            elif n_moves:
                outline, place, shown = 0.5 * square, None, numbers == np.fmax.reduce(table[:, ~self.moves], axis=1)
            else:
                place, shown = np.array([0, (action + 0.5) / len(self.actions) - 0.5]), slice(None)
                outline = square / (1, len(self.actions)) + place
            known = ~np.isnan(numbers)
            colors = np.where(known[:, None], self.heat.colors(numbers), palette.GROUND[Cell.FLOOR])
            self.canvas.polygons(centers[shown, None] + outline, colors[shown])
            self.canvas.lines(centers[shown, None] + outline, palette.PAPER, 0.5 / self.size)
            if place is not None and n_moves <= 4 and self.size >= (Q_NUMBERS_FROM if n_moves else NUMBERS_FROM):
                name = "" if n_moves else f"{self.actions[action][0].upper()} "
                labels = [name + self.heat.label(number) for number in numbers[known].tolist()]
                style = (0.165, 0.5) if n_moves else (0.26, 0.92)
                inks = palette.ink_on(colors[known])
                self._write(labels, centers[known] + place, inks, *style, upward=bool(vector[0]))

    def _choices(self, policy: np.ndarray) -> None:
        """An arrow for each move, as long as it is likely; or the name of a likelier action that is no move."""
        inks, centers, best = self._inks(), self.centers - (0, self.lift), policy.max(1, keepdims=True)
        named = (best[:, 0] > 0) & ~(policy == best)[:, self.moves].any(1)
        reach = 0.31 if self.lift else 0.22 if self.has_wedges else 0.42
        drawn = (policy > 0.05 * best) & self.moves & ~named[:, None]
        cells, moves = drawn.nonzero()
        tips = reach * (policy[cells, moves] / best[cells, 0])[:, None] * self.vectors[moves]
        alone = (drawn.sum(1) == 1)[cells, None]
        ends = centers[cells] - 0.8 * tips * alone, centers[cells] + np.where(alone, 0.8, 1) * tips
        heads = np.hypot(*tips.T) * np.where(alone[:, 0], 0.65, 0.45)
        self.canvas.arrows(*ends, inks[cells], heads)
        if not self.moves.any():
            self._borders(policy.argmax(1))
        if (self.moves.any() or not self.has_wedges) and self.size >= ARROWS_FROM:
            labels = list(map(self._name, policy[named]))
            self._write(labels, centers[named], inks[named], max(0.3, 10 / self.size), 0.5 if self.has_wedges else 0.86)

    def _name(self, chances: np.ndarray) -> str:
        name = self.actions[int(chances.argmax())] if (chances == chances.max()).sum() == 1 else "="
        name = name if self.size >= NUMBERS_FROM and not self.has_wedges else name[0].upper()
        return name if chances.max() > 0.95 or name == "=" else f"{name[0].upper()} {chances.max():.0%}"

    def _borders(self, choices: np.ndarray) -> None:
        """Between the regions in which one action is taken."""
        chosen = np.full(self.acts.shape, np.nan)
        chosen[self.acts] = choices
        for axis, step in enumerate(np.eye(2, dtype=int)):
            firsts = np.argwhere(np.abs(np.diff(chosen, axis=axis)) > 0)
            self._fences(np.stack([firsts, firsts + step], 1), 3 / self.size)

    def _flow(self, policy: np.ndarray) -> None:
        """Where cells are too small for arrows of their own, one for each block of them; a dot if its moves cancel."""
        block, size = 30 / self.size, np.array(self.acts.shape[::-1])
        counts = np.maximum(size // block, 1).astype(int)
        blocks = np.ravel_multi_index(tuple((self.centers * counts // size).astype(int).T), counts)
        ways = np.stack([np.bincount(blocks, part, counts.prod()) for part in (policy @ self.vectors).T], 1)
        centers, lengths = (np.indices(counts).reshape(2, -1).T + 0.5) * size / counts, np.hypot(*ways.T)
        going = lengths > 1e-6
        half = 0.36 * block * ways[going] / lengths[going, None]
        for color, scale in (palette.PAPER, 1.25), (palette.INK, 1):  # The rim keeps an arrow apart from the walls.
            ends = centers[going] - half * scale**0.5, centers[going] + half * scale
            self.canvas.arrows(*ends, color, 0.3 * block * scale**2)
        for center in centers[~going & (np.bincount(blocks, policy.any(1), counts.prod()) > 0)]:
            self.canvas.ring(center, 0.1 * block, palette.INK, 0.1 * block)
