"""D4RL's HDF5 layout."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sb3_ext.common.observations import apply
from sb3_ext.data.formats import hdf5
from sb3_ext.data.formats.common import Fields, check_size, require, split_steps

NAMES = {name: name for name in ("observations", "actions", "rewards", "next_observations")}
NAMES |= {"terminals": "terminations", "timeouts": "truncations"}
NAMES |= {"infos/action_log_probs": "log_probabilities", "probabilities": "probabilities"}
NAMES |= {
    theirs: f"{when}action_masks"
    for when in ("", "next_")
    for theirs in (f"infos/{when}action_mask", f"{when}action_mask", f"{when}action_masks")
}


def read(path: Path, max_episode_steps: int | None) -> Iterator[Fields]:
    with hdf5.open_file(path) as file:
        require(file, "observations", "actions", "terminals")
        members = {theirs: hdf5.arrays_at(file, theirs) for theirs in NAMES if hdf5.has(file, theirs)}
        for name, found in members.items():
            # Only observations may be a group, which is a Dict.
            if not (found and ("" in found or "observations" in name) and all(one.shape for one in found.values())):
                raise ValueError(f"{name} is not an array of steps")
        arrays = [array for found in members.values() for array in found.values()]
        check_size(hdf5.checked_bytes(arrays, max_rows=len(members["actions"][""])))
        columns = {NAMES[name]: apply(lambda array: array[()], one.get("", one)) for name, one in members.items()}
        logs = columns.pop("log_probabilities", None)
        if logs is not None and columns["actions"].size == len(logs) and not (columns["actions"] % 1).any():
            columns.setdefault("probabilities", np.exp(logs))  # Of other actions they are densities.
        return split_steps(columns, max_episode_steps)
