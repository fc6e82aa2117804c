"""Colours that stay apart under colour blindness: Okabe and Ito's set, and a ramp from yellow to blue."""

from typing import Any

import numpy as np

Color = tuple[int, int, int]

PAPER, INK, FAINT, LINES = (255, 255, 255), (25, 25, 30), (100, 102, 110), (190, 190, 195)
AGENT, WIND, TELEPORT = (213, 94, 0), (0, 114, 178), (170, 70, 130)
#: Indexed by `Cell`: floor, wall, goal, hole, cliff, water. Image observations use them, so they never change.
CELLS = np.array(
    [(246, 246, 243), (120, 122, 130), (0, 158, 115), (20, 20, 25), (230, 159, 0), (86, 180, 233)], np.uint8
)
#: The same in pictures, where a wall is darker than any value, and a hole is no wall.
GROUND = np.array([CELLS[0], (52, 54, 62), CELLS[2], (165, 35, 60), *CELLS[4:]], np.uint8)
_RAMP = np.array([(255, 244, 176), (190, 228, 175), (120, 202, 190), (70, 165, 205), (45, 112, 190)])


def ramp(fractions: np.ndarray) -> np.ndarray:
    """Colours from pale to strong, for numbers from 0 to 1."""
    stops = np.linspace(0, 1, len(_RAMP))
    return np.stack([np.interp(fractions, stops, channel) for channel in _RAMP.T], axis=-1).astype(np.uint8)


def ink_on(backgrounds: Any) -> np.ndarray:
    return np.where((backgrounds @ np.array([0.299, 0.587, 0.114]))[..., None] > 125, INK, PAPER)
