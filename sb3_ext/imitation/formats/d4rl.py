"""D4RL's HDF5 layout."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sb3_ext.common.extras import import_extra
from sb3_ext.common.observations import apply
from sb3_ext.imitation.formats.common import Fields, check_size, require, split_steps

NAMES = {name: name for name in ("observations", "actions", "rewards", "next_observations")}
NAMES |= {"terminals": "terminations", "timeouts": "truncations"}


def read(path: Path) -> Iterator[Fields]:
    h5py = import_extra("h5py", "hdf5")

    def member(group: Any, name: str) -> Any:
        """An array, or a dict of them for a Dict observation. HDF5 can point into other files, which is refused."""
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{name} is a link")
        if isinstance(found := group[name], h5py.Group) and group.name == "/" and "observations" in name:
            return {key: member(found, key) for key in found}
        if not isinstance(found, h5py.Dataset) or found.external or found.is_virtual or not found.shape:
            raise ValueError(f"{name} is not an array stored in this file")
        arrays.append(found)
        return found

    arrays: list[Any] = []
    with h5py.File(path, "r") as file:
        require(file, "observations", "actions", "terminals")
        members = {ours: member(file, theirs) for theirs, ours in NAMES.items() if theirs in file}
        check_size(sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays))
        return split_steps({name: apply(lambda array: array[()], found) for name, found in members.items()})
