"""A window of its own for each env, so that closing one leaves the others alone."""

import time
from typing import ClassVar

import numpy as np

from tabular_envs.rendering.canvas import pygame, surface_of


class Window:
    """Opens at the first frame. Once the user has closed it, frames are dropped at no cost and the program goes on."""

    _open: ClassVar[list["Window"]] = []

    def __init__(self, title: str) -> None:
        self.title, self.closed = title, False
        self._window: pygame.Window | None = None
        self._next_frame_time = 0.0

    @classmethod
    def _release_all(cls) -> None:
        """Runs just before any pygame.quit(), which Gymnasium's own envs call on closing. Windows then reopen."""
        for window in list(cls._open):
            window._release()

    def _release(self) -> None:
        if self._window is not None:
            self._window.destroy()
            self._window = None
            self._open.remove(self)

    def _handle_events(self) -> None:
        for event in pygame.event.get((pygame.WINDOWCLOSE, pygame.WINDOWEXPOSED)):
            for window in list(self._open):
                if (own := window._window) is getattr(event, "window", None) and own is not None:
                    own.flip()
                    if event.type == pygame.WINDOWCLOSE:
                        window.close()

    def show(self, frame: np.ndarray, seconds: float = 0.0) -> None:
        """Show `frame` once the previous one has had its time, and give this one `seconds`."""
        while self._window is not None:
            self._handle_events()
            if (wait := self._next_frame_time - time.monotonic()) <= 0:
                break
            time.sleep(min(wait, 0.01))
        if self.closed:
            return
        size = frame.shape[1], frame.shape[0]
        if self._window is None:
            pygame.display.init()
            pygame.register_quit(self._release_all)
            self._window = pygame.Window(self.title, size)
            self._open.append(self)
        if tuple(self._window.size) != size:
            self._window.size = size
        self._window.get_surface().blit(surface_of(np.ascontiguousarray(frame)), (0, 0))
        self._window.flip()
        self._next_frame_time = time.monotonic() + seconds

    def close(self) -> None:
        self.closed = True
        self._release()
