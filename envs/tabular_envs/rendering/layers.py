"""The parts of a picture that do not move: the world, and what an agent has learned of it."""

import math
from itertools import pairwise

import numpy as np

from tabular_envs.grid import MOVES, Cell, Grid
from tabular_envs.rendering import palette
from tabular_envs.rendering.canvas import Canvas
from tabular_envs.rendering.overlay import Overlay

#: Pixels that a cell needs for grid lines, for its own arrows, for one number, and for a number an action.
LINES_FROM, ARROWS_FROM, NUMBERS_FROM, Q_NUMBERS_FROM = 8, 16, 30, 60
DIRECTIONS = np.array([(right, down) for down, right in MOVES]) / np.hypot(*np.array(MOVES).T)[:, None]


class HeatMap:
    """The colour scale of whichever table the overlay shows as colour."""

    def __init__(self, overlay: Overlay) -> None:
        tables = {"Q-value": overlay.q_values, "value": overlay.values, "visits": overlay.visits}
        shown = [(name, table) for name, table in tables.items() if table is not None and not np.isnan(table).all()]
        self.name = shown[0][0] if shown else ""
        self.table: np.ndarray = shown[0][1] if shown else np.zeros(1)
        self.low, self.high = float(np.nanmin(self.table)), float(np.nanmax(self.table))

    def colors(self, numbers: np.ndarray) -> np.ndarray:
        spread = self.high - self.low
        return palette.ramp(np.nan_to_num((numbers - self.low) / spread) if spread else np.full(np.shape(numbers), 0.5))

    def label(self, number: float) -> str:
        """About three digits of the largest number."""
        largest = max(abs(self.low), abs(self.high))
        if self.name == "visits":
            return count_label(number)
        if largest >= 1e5 or 0 < largest < 1e-2:
            return f"{number:.1e}"
        return f"{number:z.{3 if largest < 1 else max(2 - int(math.log10(largest)), 0)}f}"


def count_label(count: float) -> str:
    return f"{count:.0f}" if count < 1e4 else f"{count / 1e3:.0f}k" if count < 1e6 else f"{count / 1e6:.1f}M"


class Layers:
    """:param size: pixels a cell in the finished picture, which decides how much detail fits."""

    def __init__(self, canvas: Canvas, grid: Grid, overlay: Overlay, heat: HeatMap, size: int) -> None:
        self.canvas, self.grid, self.overlay, self.heat, self.size = canvas, grid, overlay, heat, size
        self.colors = palette.CELLS[grid.cells.ravel()]
        if heat.name:
            self.numbers = heat.table if heat.table.ndim == 1 else np.fmax.reduce(heat.table, axis=1)
            known = ~np.isnan(self.numbers)
            self.colors[grid.cells.ravel() == Cell.WALL] = palette.PALE_WALL
            self.colors[known] = heat.colors(self.numbers[known])
        self.has_triangles = heat.name == "Q-value" and size >= ARROWS_FROM
        self.has_numbers = bool(heat.name) and not self.has_triangles and size >= NUMBERS_FROM

    def draw(self) -> None:
        self._cells()
        if self.has_triangles:
            self._triangles()
        self._lines()
        if self.grid.wind is not None:
            self._wind(self.grid.wind)
        self._landmarks()
        self._teleports()
        if self.has_numbers:
            self._numbers()
        if self.overlay.visits is not None and self.heat.name != "visits" and self.size >= NUMBERS_FROM:
            self._visit_counts()
        if self.overlay.policy is not None:
            (self._arrows if self.size >= ARROWS_FROM else self._flow)(
                np.nan_to_num(self.overlay.policy[:, : self.grid.n_actions])
            )

    def _center(self, state: int) -> np.ndarray:
        return np.array(self.grid.position(state)[::-1]) + 0.5

    def _ink(self, state: int) -> palette.Color:
        return palette.ink_on(self.colors[state])

    def _cells(self) -> None:
        (left, top), cell = self.canvas.corner, self.canvas.cell
        block = self.colors.reshape(*self.grid.shape, 3).repeat(cell, axis=0).repeat(cell, axis=1)
        self.canvas.pixels[top : top + block.shape[0], left : left + block.shape[1]] = block

    def _lines(self) -> None:
        height, width = self.grid.shape
        for row in range(1, height) if self.size >= LINES_FROM else ():
            self.canvas.line((0, row), (width, row), palette.LINES, 1 / self.size)
        for column in range(1, width) if self.size >= LINES_FROM else ():
            self.canvas.line((column, 0), (column, height), palette.LINES, 1 / self.size)
        for start, end in pairwise([(0, 0), (width, 0), (width, height), (0, height), (0, 0)]):
            self.canvas.line(start, end, palette.INK, min(2 / self.size, 0.5))

    def _wind(self, wind: tuple[int, ...]) -> None:
        height, pixel = self.grid.shape[0], 1 / self.size
        for column, strength in enumerate(wind):
            self.canvas.text(str(strength), (column + 0.5, height + 20 * pixel), 28 * pixel, palette.WIND, fit=0.9)
            for row in range(height) if not self.heat.name and self.overlay.policy is None else ():
                for level in range(strength if self.grid.cells[row, column] == Cell.FLOOR else 0):
                    tip = np.array([column + 0.5, row + 0.42 + 0.16 * (level - (strength - 1) / 2)])
                    for side in (-0.16, 0.16):
                        self.canvas.line(tip, np.add(tip, (side, 0.14)), (150, 195, 225), 0.04)
            if strength:
                foot = np.array([column + 0.5 + 16 * pixel, height + 29 * pixel])
                self.canvas.arrow(foot, foot - (0, 21 * pixel), palette.WIND, 9 * pixel)

    def _landmarks(self) -> None:
        grid, canvas = self.grid, self.canvas
        starts = grid.starts if len(grid.starts) <= 4 else ()
        if self.size < ARROWS_FROM:  # Too small for letters, so rings point them out.
            goals = np.flatnonzero(grid.cells == Cell.GOAL)[:20]
            for states, color in ((starts, palette.WIND), (goals, tuple(palette.CELLS[Cell.GOAL].tolist()))):
                for state in states:
                    canvas.ring(self._center(state), 13 / self.size, palette.PAPER, 7 / self.size)
                    canvas.ring(self._center(state), 11 / self.size, color, 3 / self.size)
            return
        for cell, letter, reward in [
            (Cell.GOAL, "G", grid.goal_reward),
            (Cell.HOLE, "H", grid.hole_reward),
            (Cell.CLIFF, "C", grid.cliff_reward),
        ]:
            label = f"{reward:+g}" if reward and self.size >= NUMBERS_FROM else letter
            for state in np.flatnonzero(grid.cells == cell).tolist():
                if cell == Cell.GOAL:  # The ring tells a goal from a cell of the heat map with a similar colour.
                    canvas.ring(self._center(state), 0.42, palette.PAPER, 0.05)
                canvas.text(
                    label, self._center(state), 0.48, palette.PAPER if cell != Cell.CLIFF else palette.INK, fit=0.66
                )
        busy = bool(self.heat.name) or self.overlay.policy is not None
        for state in starts:
            canvas.text(
                "S", self._center(state) + (-0.37, -0.34) * np.array(busy), 0.3 if busy else 0.55, self._ink(state)
            )

    def _teleports(self) -> None:
        for index, (source, (target, reward)) in enumerate(self.grid.teleports.items()):
            start, end = (self._center(self.grid.state(position)) for position in (source, target))
            if (distance := np.hypot(*(end - start))) > 0:
                along = (end - start) / distance
                side = np.array([along[1], -along[0]])
                share = np.linspace(0, 1, 25)[:, None]
                curve = start + share * (end - start) + side * (0.36 + 0.2 * np.sin(np.pi * share))
                for color, width in ((palette.PAPER, 0.06), (palette.TELEPORT, 0.035)):
                    for first, second in pairwise(curve[:-1]):
                        self.canvas.line(first, second, color, width)
                self.canvas.arrow(
                    curve[-1] - 0.2 * (curve[-1] - curve[-2]) / np.hypot(*(curve[-1] - curve[-2])),
                    curve[-1],
                    palette.TELEPORT,
                    0.2,
                )
            letter = chr(ord("A") + index % 26)
            for position, label in ((source, f"{letter} {reward:+g}"), (target, f"{letter}'")):
                state = self.grid.state(position)
                self.canvas.text(label, self._center(state) - 0.46, 0.22, self._ink(state), anchor="topleft")

    def _numbers(self) -> None:
        # With arrows the number moves down to make room for them.
        shift, height = (0.33, 0.29) if self.overlay.policy is not None else (0.0, 0.38)
        for state in np.flatnonzero(~np.isnan(self.numbers)).tolist():
            label = self.heat.label(self.numbers[state])
            self.canvas.text(label, np.add(self._center(state), (0, shift)), height, self._ink(state), fit=0.88)

    def _visit_counts(self) -> None:
        for state in np.flatnonzero(~np.isnan(self.overlay.visits)).tolist():
            corner = np.add(self._center(state), (0.46, -0.46))
            self.canvas.text(count_label(self.overlay.visits[state]), corner, 0.2, self._ink(state), 0.4, "topright")

    def _triangles(self) -> None:
        n_moves = self.grid.n_actions
        angles = (
            np.arctan2(DIRECTIONS[:n_moves, 1], DIRECTIONS[:n_moves, 0])[:, None]
            + np.array([-1, 0, 1]) * np.pi / n_moves
        )
        rays = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        edges = 0.5 * rays / np.abs(rays).max(axis=-1, keepdims=True)
        colors = self.heat.colors(self.heat.table)
        for state in np.flatnonzero(~np.isnan(self.numbers)).tolist():
            center = self._center(state)
            for move, q_value in enumerate(self.heat.table[state, :n_moves]):
                self.canvas.polygon(
                    [center, *(center + edges[move])],
                    palette.CELLS[Cell.FLOOR] if np.isnan(q_value) else colors[state, move],
                )
            for move, q_value in enumerate(self.heat.table[state, :n_moves]):
                self.canvas.line(center, center + edges[move, 0], palette.PAPER, 1 / self.size)
                if self.size >= Q_NUMBERS_FROM and n_moves == 4 and not np.isnan(q_value):
                    place = center + DIRECTIONS[move] * (0.3, 0.36)
                    self.canvas.text(
                        self.heat.label(q_value), place, 0.21, palette.ink_on(colors[state, move]), fit=0.36
                    )

    def _arrows(self, policy: np.ndarray) -> None:
        """One arrow a move, with its length in proportion to its probability."""
        lift, reach = (0.13, 0.33) if self.has_numbers else (0.0, 0.12 if self.has_triangles else 0.42)
        for state in np.flatnonzero(policy.any(1)).tolist():
            center, moves = self._center(state) - (0, lift), np.flatnonzero(policy[state] > 0.05 * policy[state].max())
            for move in moves:
                tip = reach * policy[state, move] / policy[state].max() * DIRECTIONS[move]
                tail = center - 0.75 * tip if len(moves) == 1 else center
                self.canvas.arrow(
                    tail,
                    center + tip * (0.75 if len(moves) == 1 else 1),
                    self._ink(state),
                    min(0.45 * np.hypot(*tip), 0.18),
                )

    def _flow(self, policy: np.ndarray) -> None:
        """Where cells are too small for arrows of their own, the mean move over blocks of them."""
        block, (height, width) = math.ceil(26 / self.size), self.grid.shape
        moves = (policy @ DIRECTIONS[: policy.shape[1]]).reshape(height, width, 2)
        counts = policy.any(1).reshape(height, width)
        for row in range(0, height, block):
            for column in range(0, width, block):
                area = slice(row, row + block), slice(column, column + block)
                if counts[area].any():
                    half = moves[area].sum(axis=(0, 1)) / counts[area].sum() * 0.45 * block
                    center = np.array([column, row]) + np.array(counts[area].shape[::-1]) / 2
                    ink = palette.ink_on(self.colors.reshape(height, width, 3)[area].mean(axis=(0, 1)))
                    self.canvas.arrow(center - half, center + half, ink, 0.3 * block)
