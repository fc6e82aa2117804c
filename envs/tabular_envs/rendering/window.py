"""A window of its own for each env, so that closing one leaves the others alone."""

import os
import signal
import time
from contextlib import suppress
from typing import ClassVar

import numpy as np

from tabular_envs.rendering.raster import pygame, surface_of

#: Pixels of the screen's width and height that are left to the window's frame and the desktop's panels.
SCREEN_MARGINS = 40, 100
NO_DISPLAY = (
    "There is no display to open a window on. Write a file instead, with `sb3-ext show -o FILE`, "
    'render_mode="rgb_array" or LearningAnimation(path), or give `enjoy` --no-render. `record` needs a display.'
)


def _open_display() -> None:
    try:
        pygame.display.init()
    except pygame.error as error:
        raise ValueError(f"{NO_DISPLAY} SDL says: {error}") from None
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # SDL has put in a handler that only queues an event.
    # With no display SDL falls back on these, and the window would wait unseen for ever.
    if pygame.display.get_driver() in ("offscreen", "dummy", "evdev") and not os.environ.get("SDL_VIDEODRIVER"):
        raise ValueError(NO_DISPLAY)


class Window:
    """Opens at the first frame. Once the user has closed it, frames are dropped at no cost and the program goes on.

    :param escape_closes: leave it off if the caller reads the keys, or Esc would overtake those pressed before it.
    :param resizable: the user sets its `size`, and the caller draws frames to fit.
    """

    _open: ClassVar[list["Window"]] = []

    def __init__(self, title: str, escape_closes: bool = False, resizable: bool = False) -> None:
        _open_display()
        self.title, self.closed, self._escape_closes, self._resizable = title, False, escape_closes, resizable
        self._window: pygame.Window | None = None
        self._next_frame_time = 0.0

    @staticmethod
    def room() -> tuple[int, int]:
        """The size of the largest window that fits the screen."""
        _open_display()
        width, height = np.maximum(np.subtract(pygame.display.get_desktop_sizes()[0], SCREEN_MARGINS), 100).tolist()
        return width, height

    @property
    def size(self) -> tuple[int, int] | None:
        return None if self._window is None else (self._window.size[0], self._window.size[1])

    def next_event(self) -> pygame.event.Event | None:
        """For a caller that is the only reader of events. A request to quit closes the window."""
        if self._window is None:
            return None
        self._handle_events()
        event = pygame.event.poll()
        if event.type == pygame.QUIT:
            self.close()
        return None if self.closed or event.type == pygame.NOEVENT else event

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
        if self._escape_closes and pygame.event.peek(pygame.KEYDOWN, False):
            for event in pygame.event.get(
                pump=False, exclude=pygame.MOUSEMOTION
            ):  # By type, they would lose their order.
                target = getattr(event, "window", None)
                if event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE and target in (None, self._window):
                    self.close()
                    if target is None:
                        continue
                pygame.event.post(event)  # The program may read keys too.

    def show(self, frame: np.ndarray, seconds: float = 0.0) -> None:
        """Show `frame` once the previous one has had its time, and give this one `seconds`."""
        while self._window is not None:
            self._handle_events()
            if (wait := self._next_frame_time - time.monotonic()) <= 0:
                break
            time.sleep(min(wait, 0.01))
        if self.closed:
            return
        if self._window is None:
            self._room = pygame.Rect((0, 0), self.room())
        picture = surface_of(np.ascontiguousarray(frame))
        if not self._resizable and not self._room.contains(bounds := picture.get_rect()):
            picture = pygame.transform.smoothscale(picture, [max(side, 1) for side in bounds.fit(self._room).size])
        if self._window is None:
            pygame.register_quit(self._release_all)
            self._window = pygame.Window(self.title, picture.get_size(), resizable=self._resizable)
            self._open.append(self)
        if not self._resizable and self.size != picture.get_size():
            self._window.size = picture.get_size()
        self._window.get_surface().blit(picture, (0, 0))
        self._window.flip()
        self._next_frame_time = time.monotonic() + seconds

    def close(self) -> None:
        self.closed = True
        self._release()
