"""HDF5 can point into other files, and a few bytes of it can declare an enormous array. Both are refused."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sb3_ext.common.extras import import_extra
from sb3_ext.data.formats.common import check_size


def open_file(path: Path) -> Any:
    return import_extra("h5py", "hdf5").File(path, "r")


def has(file: Any, path: str) -> bool:
    """`path in file`, without following a link on the way there."""
    group = path.rpartition("/")[0]
    return (
        not group or isinstance(file.get(group, getlink=True), import_extra("h5py", "hdf5").HardLink)
    ) and path in file


def arrays_at(group: Any, name: str) -> dict[str, Any]:
    """The unread arrays at or below `name`, by their path from it; that of `name` itself is empty."""
    h5py = import_extra("h5py", "hdf5")
    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"{name} is a link")
    if isinstance(found := group[name], h5py.Group):
        return {f"{key}/{rest}".rstrip("/"): array for key in found for rest, array in arrays_at(found, key).items()}
    if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual:
        raise ValueError(f"{name} is not an array stored in this file")
    return {"": found}


def checked_bytes(arrays: Iterable[Any], max_rows: int) -> int:
    total = 0
    for array in arrays:
        if (shape := array.shape) and shape[0] > max_rows:
            raise ValueError(f"{array.name[1:]} must be {max_rows} rows at most, not {shape[0]}")
        total += math.prod(shape or ()) * array.dtype.itemsize
    return total


def check_whole_file(path: Path, max_rows: int) -> None:
    with open_file(path) as file:
        check_size(sum(checked_bytes(arrays_at(file, name).values(), max_rows) for name in file))
