"""A finished picture: panels, a title and a colour bar, and on each frame the agent and its trail."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from tabular_envs.rendering import palette
from tabular_envs.rendering.board import Board
from tabular_envs.rendering.canvas import Canvas, Scene
from tabular_envs.rendering.heat_map import BAR_WIDTH, HeatMap
from tabular_envs.rendering.layers import LINES_FROM, Layers, center_of
from tabular_envs.rendering.overlay import Overlay
from tabular_envs.rendering.raster import Pixels, pygame, rasterize, surface_of

MARGIN, TITLE_HEIGHT, PANEL_TITLE_HEIGHT, WIND_HEIGHT, AXIS_SIZE, BAR_MIN_HEIGHT = 16, 32, 24, 24, 46, 120
#: The pixels that a picture keeps within unless told otherwise, the largest cell that it then has, and its limit.
ROOM, LARGEST_CELL, MAX_PIXELS = (1140, 850), 128, 50_000_000


class Picture:
    """:param cell_size: in pixels; None is the largest with which the picture fits in `room`."""

    def __init__(
        self, board: Board, overlay: Overlay, cell_size: int | None = None, room: tuple[int, int] = ROOM
    ) -> None:
        self.board, first = board, board.panels[0]
        self._states = np.stack([panel.states for panel in board.panels])
        if cell_size is not None and not (
            isinstance(cell_size, int) and cell_size >= 1 and self._states.size * cell_size**2 <= MAX_PIXELS
        ):
            raise ValueError(
                f"cell_size must be a positive integer that gives at most {MAX_PIXELS:,} pixels, not {cell_size!r}"
            )
        heat, n_panels = HeatMap(overlay, self._states[self._states >= 0]), len(board.panels)
        # Pairs are (x, y). Around the cells of each panel, and around the panels:
        before = np.array([AXIS_SIZE * bool(first.axes), PANEL_TITLE_HEIGHT * bool(first.title)])
        around = before + MARGIN + (0, AXIS_SIZE if first.axes else WIND_HEIGHT * bool(first.wind))
        corner = np.array([MARGIN, MARGIN + TITLE_HEIGHT * bool(overlay.title)])
        outside, cells = np.add(corner, (BAR_WIDTH * bool(heat.name), 0)), np.array(first.states.shape[::-1])

        def largest_cell(counts: tuple[int, int]) -> float:
            return float((((room - outside) / counts - around) / cells).min())

        counts = max(((across, -(-n_panels // across)) for across in range(1, n_panels + 1)), key=largest_cell)
        fitting = max(min(largest_cell(counts), LARGEST_CELL), 32 / cells.max())
        self.cell_size = size = cell_size or (int(fitting) if fitting >= LINES_FROM else fitting)
        pitch = np.ceil(cells * size + around)
        width, height = (outside + pitch * counts).astype(int).tolist()
        height = max(height, int(corner[1]) + BAR_MIN_HEIGHT + MARGIN if heat.name else 0)

        self.scene, self._canvases = Scene(width, height, []), []
        page = Canvas(self.scene.shapes)
        page.text(str(overlay.title), (MARGIN, MARGIN + 8), 20, fit=width - 2 * MARGIN, anchor=0)
        for index, panel in enumerate(board.panels):
            x, y = (corner + before + pitch * divmod(index, counts[0])[::-1]).tolist()
            page.text(panel.title, (x, y - 13), 16, fit=cells[0] * size, anchor=0)
            self._canvases.append(canvas := Canvas(self.scene.shapes, (x, y), size))
            (layers := Layers(canvas, board, panel, overlay, heat)).draw()
        self._lift = layers.lift
        if heat.name:
            bar = Canvas(self.scene.shapes, (width - BAR_WIDTH, int(corner[1])))
            heat.draw_bar(bar, min(height - int(corner[1]) - MARGIN, 480))

    @property
    def origin(self) -> np.ndarray:
        """The middle of the first cell."""
        return self._canvases[0].at((0.5, 0.5))

    @cached_property
    def _places(self) -> dict[int, int] | None:
        """None for a grid, whose states are the numbers of its cells, even of those where nobody acts."""
        states = self._states.ravel()
        if (states == np.arange(len(states))).all(where=states >= 0):
            return None
        return {state: place for place, state in enumerate(states.tolist())}

    def center(self, state: int) -> np.ndarray | None:
        """Of the state's cell, if the picture has one."""
        if (place := state if self._places is None else self._places.get(state)) is None:
            return None
        panel, *position = np.unravel_index(place, self._states.shape)
        return self._canvases[panel].at(center_of(position))

    def position_at(self, point: Any) -> tuple[int, int] | None:
        """The row and column of the first panel's cell under a pixel."""
        column, row = (np.subtract(point, self._canvases[0].corner) // self.cell_size).astype(int).tolist()
        return (row, column) if 0 <= row < self._states.shape[1] and 0 <= column < self._states.shape[2] else None

    @cached_property
    def _background(self) -> Pixels:
        return rasterize(self.scene)

    @cached_property
    def _agent(self) -> pygame.Surface:
        radius = max(round(0.27 * self.cell_size), 6)
        large = pygame.Surface((8 * radius, 8 * radius), pygame.SRCALPHA)
        large.fill((*palette.PAPER, 0))
        for color, share in ((palette.PAPER, 1), (palette.AGENT, 0.84)):
            pygame.draw.circle(large, color, (4 * radius, 4 * radius), 4 * radius * share)
        return pygame.transform.smoothscale(large, (2 * radius, 2 * radius))

    def frame(self, state: int | None = None, trail: Sequence[int] = ()) -> Pixels:
        pixels, size = self._background.copy(), self.cell_size
        if state is None:
            return pixels
        # A grid numbers its cells row by row. The agent keeps clear of the numbers, as the arrows do.
        (left, top), columns, surface = self.origin.tolist(), self._states.shape[2], surface_of(pixels)
        centers = {
            one: (left + one % columns * size, top + (one // columns - self._lift) * size) for one in {state, *trail}
        }
        for origin, target in set(pairwise(trail)):
            (x, y), (next_x, next_y) = centers[origin], centers[target]
            if max(abs(next_x - x), abs(next_y - y)) <= 1.5 * size:  # Jumps leave no line.
                pygame.draw.line(surface, palette.AGENT, (x, y), (next_x, next_y), max(int(size) // 20, 2))
        for center in centers.values() if size >= LINES_FROM else ():
            pygame.draw.circle(surface, palette.AGENT, center, max(size // 14, 2))
        surface.blit(self._agent, self._agent.get_rect(center=centers[state]))
        return pixels
