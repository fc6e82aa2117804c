"""The colour scale, and its bar."""

import math
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from tabular_envs.rendering import palette
from tabular_envs.rendering.canvas import Canvas
from tabular_envs.rendering.overlay import Overlay

BAR_WIDTH = 84


def round_numbers(low: float, high: float, count: int) -> np.ndarray:
    """About `count` of them, evenly spaced, from at most `low` to at least `high`."""
    unit = 10.0 ** math.floor(math.log10(max(abs(low), abs(high)) or 1))  # The locator takes tiny numbers for 0.
    return np.asarray(MaxNLocator(count, steps=[1, 2, 5, 10]).tick_values(low / unit, high / unit)) * unit + 0.0


def count_label(count: float) -> str:
    for size, letter in (1e9, "G"), (1e6, "M"):
        if count >= size:
            return f"{count / size:.3g}{letter}"
    return f"{count:.0f}" if count < 1e4 else f"{count / 1e3:.0f}k"


class HeatMap:
    """Of whichever table the overlay shows as colour, in the states given. `name` is empty if there is none."""

    def __init__(self, overlay: Overlay, states: Any = slice(None)) -> None:
        tables = {"Q-value": overlay.q_values, "value": overlay.values, "visits": overlay.visits}
        shown = [name for name, table in tables.items() if table is not None and not np.isnan(table[states]).all()]
        self.name = shown[0] if shown else ""
        self.table: np.ndarray = tables.get(self.name, np.zeros(1))
        numbers = self.table[states] if shown else self.table
        self.least, self.most = float(np.nanmin(numbers)), float(np.nanmax(numbers))
        self.low, self.high = (self.least, self.most) if overlay.limits is None else overlay.limits

    def colors(self, numbers: np.ndarray) -> np.ndarray:
        spread = self.high - self.low
        return palette.ramp(np.nan_to_num((numbers - self.low) / spread if spread else np.sign(numbers - self.low)))

    def label(self, number: float) -> str:
        """About three digits of the largest number."""
        largest = max(abs(self.low), abs(self.high)) or abs(number)
        if self.name == "visits":
            return count_label(number)
        if largest >= 1e5 or 0 < largest < 1e-2:
            return f"{number:.1e}".replace("e+0", "e").replace("e-0", "e-") if number else "0"
        return f"{number:z.{3 if 0 < largest < 1 else max(2 - int(math.log10(largest or 10)), 0)}f}"

    def draw_bar(self, canvas: Canvas, height: float) -> None:
        """A point at an end says that some numbers lie beyond it."""
        canvas.text(self.name, (0, 6), 15, anchor=0)
        top, length, spread = 28, height - 36, self.high - self.low
        colors = self.colors(np.linspace(self.high, self.low, 64))
        canvas.cells((0, top), (16, length), colors[:, None])
        for beyond, y, way in (self.most - self.high, top, -1), (self.low - self.least, top + length, 1):
            if beyond > 1e-3 * spread:
                canvas.polygons([[(0, y), (16, y), (8, y + 10 * way)]], colors[0 if way < 0 else -1])
        ticks = round_numbers(self.low, self.high, 9 if length > 200 else 5 if length > 90 else 4)
        ticks = ticks[(ticks >= self.low - 1e-6 * spread) & (ticks <= self.high + 1e-6 * spread)]
        for tick in ticks if spread and len(ticks) else [self.low]:
            y = top + length * ((self.high - tick) / spread if spread else 0.5)
            canvas.lines([[(16, y), (20, y)]], palette.INK, 1)
            label = count_label(tick) if self.name == "visits" and tick >= 1e4 else f"{tick:.5g}"
            canvas.text(label, (24, y), 14, fit=BAR_WIDTH - 28, anchor=0)
