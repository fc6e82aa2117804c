"""Ctrl-C waits for the next `checkpoint`, so it never splits a step or an update, or lands in compiled code."""

import _thread
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

#: After this many seconds, an env or a callback that has not returned is interrupted where it stands.
PATIENCE = 1.0
_pending: list[Callable[[], Any]] = []


def checkpoint() -> None:
    if _pending and threading.current_thread() is threading.main_thread():
        _pending.pop()()


class _Handler:
    def __init__(self, original: Callable[..., Any], is_waiting: Callable[[], bool]) -> None:
        self.original, self.is_waiting = original, is_waiting

    def __call__(self, number: int, frame: Any) -> None:
        if _pending:  # A second one does not wait.
            return checkpoint()
        _pending.append(deliver := partial(self.original, number, frame))
        _thread.start_new_thread(self._insist, (deliver,))
        return None

    def _insist(self, deliver: Callable[[], Any]) -> None:
        while deliver in _pending:
            time.sleep(PATIENCE)
            if deliver in _pending and self.is_waiting():
                # Only a signal aimed at the main thread ends its sleep. Windows has none.
                aimed = getattr(signal, "pthread_kill", lambda _, number: signal.raise_signal(number))
                aimed(threading.main_thread().ident, signal.SIGINT)


@contextmanager
def deferred(is_waiting: Callable[[], bool]) -> Iterator[None]:
    """:param is_waiting: whether the user's own code is running, at a point where it is safe to interrupt."""
    original = signal.getsignal(signal.SIGINT)
    if not callable(original) or threading.current_thread() is not threading.main_thread():
        yield
        return
    # Inside another agent's callback, the user's handler is still the one to call.
    signal.signal(signal.SIGINT, _Handler(original.original if type(original) is _Handler else original, is_waiting))
    try:
        yield
    finally:
        if type(signal.getsignal(signal.SIGINT)) is _Handler:
            signal.signal(signal.SIGINT, original)
        checkpoint()
