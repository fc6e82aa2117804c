"""Saving that never damages the previous file."""

import io
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


def with_default_suffix(path: PathLike, suffix: str) -> Path:
    path = Path(path)
    return path if path.suffix else path.with_suffix(suffix)


@contextmanager
def atomic_writer(target: PathLike | io.BufferedIOBase, suffix: str) -> Iterator[io.BufferedIOBase]:
    """A file that takes the place of `target` only once it is complete. An open file is passed through.

    As in SB3, a path without a suffix gets `suffix`, and missing folders are made.
    """
    if not isinstance(target, str | os.PathLike):
        yield target
        return
    path = with_default_suffix(target, suffix).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
