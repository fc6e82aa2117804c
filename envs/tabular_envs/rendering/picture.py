"""A finished picture: a background drawn once, and the agent and its trail on each frame."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tabular_envs.grid import Grid
from tabular_envs.rendering import palette
from tabular_envs.rendering.canvas import Canvas, pygame, surface_of
from tabular_envs.rendering.layers import LINES_FROM, HeatMap, Layers
from tabular_envs.rendering.overlay import Overlay

MARGIN, TITLE_HEIGHT, WIND_HEIGHT, BAR_WIDTH, BAR_MIN_HEIGHT = 16, 32, 24, 100, 140
MAX_PIXELS = 50_000_000


class Picture:
    def __init__(self, grid: Grid, overlay: Overlay, cell_size: int | None = None) -> None:
        (rows, columns), heat = grid.shape, HeatMap(overlay)
        if cell_size is not None and not (
            isinstance(cell_size, int) and cell_size >= 1 and grid.cells.size * cell_size**2 <= MAX_PIXELS
        ):
            raise ValueError(
                f"cell_size must be a positive integer that gives at most {MAX_PIXELS:,} pixels, not {cell_size!r}"
            )
        fitting = min(1000 // columns, 780 // rows, 128)
        self._size = size = cell_size or max(fitting if fitting >= LINES_FROM else 1000 // max(rows, columns), 1)
        self._columns, self._corner = columns, (MARGIN, MARGIN + TITLE_HEIGHT * bool(overlay.title))
        bar_height = max(rows * size, BAR_MIN_HEIGHT) if heat.name else 0
        height = self._corner[1] + max(rows * size + WIND_HEIGHT * bool(grid.wind), bar_height) + MARGIN
        width = 2 * MARGIN + columns * size + BAR_WIDTH * bool(heat.name)

        # Drawn at twice the size and shrunk, since pygame does not smooth the edges of filled shapes.
        zoom = 2 if size >= LINES_FROM else 1
        pixels = np.full((zoom * height, zoom * width, 3), 255, np.uint8)
        Layers(
            Canvas(pixels, (zoom * self._corner[0], zoom * self._corner[1]), zoom * size), grid, overlay, heat, size
        ).draw()
        frame = Canvas(pixels, (0, 0), zoom)
        if overlay.title:
            frame.text(overlay.title, (MARGIN, MARGIN - 2), 28, palette.INK, width - 2 * MARGIN, "topleft")
        if heat.name:
            _color_bar(frame, heat, 2 * MARGIN + columns * size, self._corner[1], bar_height)
        shrunk = pygame.image.tobytes(pygame.transform.smoothscale(frame.surface, (width, height)), "RGB")
        self._background = np.frombuffer(shrunk, np.uint8).reshape(height, width, 3)
        self._agent = _agent_sprite(max(round(0.27 * size), 6))

    def _center(self, state: int) -> tuple[float, float]:
        row, column = divmod(state, self._columns)
        return self._corner[0] + (column + 0.5) * self._size, self._corner[1] + (row + 0.5) * self._size

    def frame(self, state: int | None, trail: Sequence[int]) -> np.ndarray:
        pixels = self._background.copy()
        if state is not None:
            surface, centers = surface_of(pixels), {visited: self._center(visited) for visited in trail}
            for origin, target in set(pairwise(trail)):
                (x, y), (next_x, next_y) = centers[origin], centers[target]
                if max(abs(next_x - x), abs(next_y - y)) <= self._size:  # Jumps leave no line.
                    pygame.draw.line(surface, palette.AGENT, (x, y), (next_x, next_y), max(self._size // 20, 2))
            for center in centers.values() if self._size >= LINES_FROM else ():
                pygame.draw.circle(surface, palette.AGENT, center, max(self._size // 14, 2))
            surface.blit(self._agent, self._agent.get_rect(center=self._center(state)))
        return pixels


def _agent_sprite(radius: int) -> pygame.Surface:
    large = pygame.Surface((8 * radius, 8 * radius), pygame.SRCALPHA)
    large.fill((*palette.PAPER, 0))
    for color, share in ((palette.PAPER, 1), (palette.AGENT, 0.84)):
        pygame.draw.circle(large, color, (4 * radius, 4 * radius), 4 * radius * share)
    return pygame.transform.smoothscale(large, (2 * radius, 2 * radius))


def _color_bar(canvas: Canvas, heat: HeatMap, left: int, top: int, height: int) -> None:
    """`canvas` counts in pixels of the finished picture."""
    canvas.text(heat.name, (left, top), 22, palette.INK, anchor="topleft")
    top, height, zoom = top + 28, height - 28, canvas.cell
    shades = heat.colors(np.linspace(heat.high, heat.low, zoom * height))
    canvas.pixels[zoom * top : zoom * (top + height), zoom * left : zoom * (left + 18)] = shades[:, None]
    for share in np.linspace(0, 1, 5 if height > 200 else 3):
        y = top + share * height
        canvas.line((left + 18, y), (left + 23, y), palette.INK, 1)
        canvas.text(
            heat.label(heat.high - share * (heat.high - heat.low)), (left + 27, y), 22, palette.INK, 66, "midleft"
        )
