"""Starting A3C's processes, hearing from them, and making sure that none is left."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from types import ModuleType
from typing import Any, Self

from torch import multiprocessing

from sb3_ext.policy_gradient.a3c.worker import Report, work


@contextmanager
def _nothing_to_inherit() -> Iterator[None]:
    """Workers get all they need by cloudpickle. A spawned process would otherwise run the user's script again, and
    take over a default start method that it may not know, such as that of a joblib worker.
    """
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    default = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(default, force=True)


class WorkerPool:
    def __init__(self, start_method: str) -> None:
        self._context: Any = multiprocessing.get_context(start_method)
        self._processes: list[Any] = []
        self._connections: list[Any] = []
        self._reports: deque[tuple[int, Report]] = deque()
        self.lock = self._context.Lock()

    def __enter__(self) -> Self:
        return self

    def start(self, *arguments: Any) -> None:
        ours, theirs = self._context.Pipe()
        self._connections.append(ours)
        # A forked worker that kept our ends open would never see us die.
        inherited = self._connections if self._context.get_start_method() == "fork" else []
        process = self._context.Process(target=work, args=(theirs, inherited, self.lock, *arguments), daemon=True)
        with _nothing_to_inherit(), theirs:
            process.start()
        self._processes.append(process)

    def send(self, worker: int, command: str, *arguments: Any) -> None:
        """Have a worker call its method of this name."""
        with suppress(OSError):  # Reading from it says what became of it.
            self._connections[worker].send((command, arguments))

    def _read(self, worker: int) -> Any:
        try:
            message = self._connections[worker].recv()
        except (EOFError, OSError):
            self._processes[worker].join(5)
            raise RuntimeError(f"A3C worker {worker} died with exit code {self._processes[worker].exitcode}") from None
        if isinstance(message, str):
            # Bad data or a diverged update is a ValueError from every agent.
            kind = ValueError if message.splitlines()[-1].startswith("ValueError") else RuntimeError
            raise kind(f"A3C worker {worker} failed:\n{message}")
        if isinstance(message, Report):
            self._reports.append((worker, message))
        return message

    def answer(self, worker: int) -> bytes:
        """To a command that is no job."""
        while isinstance(message := self._read(worker), Report):
            pass
        return message

    def next_report(self) -> tuple[int, Report]:
        for connection in () if self._reports else wait(self._connections):
            self._read(self._connections.index(connection))
        return self._reports.popleft()

    def __exit__(self, error: Any, *_: Any) -> None:
        try:
            for connection in self._connections:
                connection.close()  # A worker then closes its env and leaves.
            for process in self._processes if error is None else ():
                process.join(1)
        finally:
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.join()
