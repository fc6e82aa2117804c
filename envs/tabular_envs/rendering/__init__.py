"""Pictures and text of a grid. Only `picture`, `canvas`, `layers` and `window` import pygame."""
