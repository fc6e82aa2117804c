"""A scene as pixels, drawn by pygame."""

import io
import os
from functools import cache, partial
from typing import Any

import numpy as np
from PIL import Image

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

from tabular_envs.rendering.canvas import DIGIT_HEIGHT, FONT, Cells, Lines, Polygons, Ring, Scene, Text
from tabular_envs.rendering.palette import PAPER

#: Up to this many pixels, shapes are drawn at twice the size and shrunk, since pygame does not smooth their edges.
MAX_SMOOTHED = 8_000_000


class Pixels(np.ndarray):
    """An RGB array that a notebook shows as a picture."""

    def _repr_png_(self) -> bytes | None:
        if self.dtype != np.uint8 or self.shape[2:] != (3,) or not self.size:
            return None
        Image.fromarray(self).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


def surface_of(pixels: np.ndarray) -> pygame.Surface:
    """A surface that draws straight into a contiguous `[height, width, 3]` array."""
    return pygame.image.frombuffer(pixels.data, (pixels.shape[1], pixels.shape[0]), "RGB")


def _draw_line(surface: pygame.Surface, points: np.ndarray, color: Any, width: int) -> None:
    points = (points - 0.5).tolist()
    pygame.draw.lines(surface, color, False, points, width)
    for point in points if width > 3 else ():
        pygame.draw.circle(surface, color, (point[0] + 1, point[1] + 1), width / 2)


def _draw(surface: pygame.Surface, shape: Any, zoom: int) -> None:
    match shape:
        case Cells(corner, size, colors):
            area = pygame.Rect(*np.rint(zoom * np.r_[corner, size]).tolist())
            if colors.size == 3:
                surface.fill(colors.ravel().tolist(), area)
            else:
                small = pygame.Surface(colors.shape[1::-1], depth=32)
                pygame.surfarray.blit_array(small, colors.swapaxes(0, 1))
                scale = pygame.transform.smoothscale if small.get_width() > area.width else pygame.transform.scale
                surface.blit(scale(small, area.size), area)
        case Polygons(points, colors):
            for corners, color in zip((zoom * points).tolist(), colors.tolist(), strict=True):
                pygame.draw.polygon(surface, color, corners)
        case Lines(points, color, width):
            for line in zoom * points:
                _draw_line(surface, line, color, max(round(zoom * width), 1))
        case Ring(center, radius, color, width):
            pygame.draw.circle(surface, color, (zoom * center).tolist(), zoom * radius, max(round(zoom * width), 1))


def _write(surface: pygame.Surface, text: Text, font: pygame.font.Font) -> None:
    image = font.render(text.text, True, text.color)
    before, above = text.anchor * image.get_width(), font.get_ascent() - DIGIT_HEIGHT * text.size / 2
    if text.upward:
        image, before, above = pygame.transform.rotate(image, 90), above, image.get_width() - before
    surface.blit(image, (round(text.point[0] - before), round(text.point[1] - above)))


def rasterize(scene: Scene) -> Pixels:
    zoom = 2 if scene.width * scene.height <= MAX_SMOOTHED else 1
    surface = pygame.Surface((zoom * scene.width, zoom * scene.height), depth=32)
    surface.fill(PAPER)
    for shape in scene.shapes:
        _draw(surface, shape, zoom)
    surface = pygame.transform.smoothscale(surface, (scene.width, scene.height))
    # No font outlives the call, since any other env's pygame.quit() would leave it dangling.
    pygame.font.init()
    font = cache(partial(pygame.font.Font, FONT))
    for shape in scene.shapes:
        if isinstance(shape, Text):
            _write(surface, shape, font(max(int(shape.size), 1)))
    pixels = np.frombuffer(bytearray(pygame.image.tobytes(surface, "RGB")), np.uint8)
    return pixels.reshape(scene.height, scene.width, 3).view(Pixels)
