"""Drawing in units of cells."""

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

from tabular_envs.rendering.palette import Color


@lru_cache(maxsize=2048)
def lettering(text: str, size: int, color: Color) -> pygame.Surface:
    # No font object is kept, since any other env's pygame.quit() would leave it dangling.
    pygame.font.init()
    return pygame.font.Font(None, size).render(text, True, color)


def surface_of(pixels: np.ndarray) -> pygame.Surface:
    """A surface that draws straight into a contiguous `[height, width, 3]` array."""
    return pygame.image.frombuffer(pixels.data, (pixels.shape[1], pixels.shape[0]), "RGB")


class Canvas:
    """Points are (x, y) in cells from the grid's top left corner, and lengths are in cells too."""

    def __init__(self, pixels: np.ndarray, corner: tuple[int, int], cell: int) -> None:
        self.pixels, self.surface, self.corner, self.cell = pixels, surface_of(pixels), corner, cell

    def at(self, point: Any) -> tuple[float, float]:
        return self.corner[0] + point[0] * self.cell, self.corner[1] + point[1] * self.cell

    def _width(self, width: float) -> int:
        return max(round(width * self.cell), 1)

    def line(self, start: Any, end: Any, color: Color, width: float) -> None:
        pygame.draw.line(self.surface, color, self.at(start), self.at(end), self._width(width))

    def polygon(self, points: Sequence[Any], color: Any) -> None:
        pygame.draw.polygon(self.surface, color, list(map(self.at, points)))

    def ring(self, center: Any, radius: float, color: Color, width: float) -> None:
        pygame.draw.circle(self.surface, color, self.at(center), radius * self.cell, self._width(width))

    def arrow(self, start: np.ndarray, end: np.ndarray, color: Color, head: float) -> None:
        if (length := float(np.hypot(*(end - start)))) > 0:
            along = (end - start) / length * min(head, length)
            across, neck = 0.55 * np.array([-along[1], along[0]]), end - along
            shaft = 0.3 * across
            self.polygon(
                [start + shaft, neck + shaft, neck + across, end, neck - across, neck - shaft, start - shaft], color
            )

    def text(
        self, text: str, point: Any, height: float, color: Color, fit: float | None = None, anchor: str = "center"
    ) -> None:
        """:param fit: shrink the text until it is at most this wide."""
        size = max(round(height * self.cell), 1)
        image = lettering(text, size, color)
        if fit is not None and image.get_width() > fit * self.cell:
            image = lettering(text, max(int(size * fit * self.cell / image.get_width()), 1), color)
        self.surface.blit(image, image.get_rect(**{anchor: self.at(point)}))
