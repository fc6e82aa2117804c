"""Colours that stay apart under colour blindness: Okabe and Ito's set, and a ramp that follows viridis."""

import numpy as np

Color = tuple[int, int, int]

PAPER, INK, LINES = (255, 255, 255), (25, 25, 30), (190, 190, 195)
AGENT, WIND, TELEPORT = (213, 94, 0), (0, 114, 178), (170, 70, 130)
#: Indexed by `Cell`: floor, wall, goal, hole, cliff, water.
CELLS = np.array(
    [(246, 246, 243), (120, 122, 130), (0, 158, 115), (20, 20, 25), (230, 159, 0), (86, 180, 233)], np.uint8
)
#: Walls beside a heat map, whose middle looks mid-grey to people who do not see green.
PALE_WALL = (222, 222, 226)
_RAMP = np.array([(68, 1, 84), (59, 82, 139), (33, 145, 140), (94, 201, 98), (253, 231, 37)])


def ramp(fractions: np.ndarray) -> np.ndarray:
    """Colours from dark to light, for numbers from 0 to 1."""
    stops = np.linspace(0, 1, len(_RAMP))
    return np.stack([np.interp(fractions, stops, channel) for channel in _RAMP.T], axis=-1).astype(np.uint8)


def ink_on(background: np.ndarray) -> Color:
    return INK if background @ np.array([0.299, 0.587, 0.114]) > 125 else PAPER
