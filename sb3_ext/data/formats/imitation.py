"""The imitation library's trajectories, as an npz or as a Hugging Face dataset folder. Their `infos` are never read."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.common.extras import import_extra
from sb3_ext.data.formats.common import Fields, check_size, episode_fields, require


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Iterator[Fields]:
    require(arrays, "obs", "acts", "indices", "terminal")
    for name, kinds in (("indices", "iuf"), ("terminal", "biuf")):
        if arrays[name].dtype.kind not in kinds:
            raise ValueError(f"{name} must hold numbers, not {arrays[name].dtype}")
    cuts, terminal = arrays["indices"].astype(np.int64).reshape(-1), arrays["terminal"].reshape(-1)
    if len(terminal) != len(cuts) + 1:
        raise ValueError(f"terminal has {len(terminal)} entries, but indices makes {len(cuts) + 1} episodes")
    # Each episode has one more observation than actions, so the k-th cut lies k rows later.
    observations = np.split(np.atleast_1d(arrays["obs"]), cuts + np.arange(1, len(terminal)))
    rewards = np.split(np.atleast_1d(arrays["rews"]), cuts) if "rews" in arrays else [None] * len(terminal)
    return map(episode_fields, observations, np.split(np.atleast_1d(arrays["acts"]), cuts), rewards, terminal)


def _as_array(values: Any) -> np.ndarray:
    """Arrow's nested lists of equal lengths, in their own dtype. `datasets` would narrow them to float32."""
    shape = [len(values)]
    while hasattr(values, "value_lengths"):
        if len(lengths := values.value_lengths().unique()) != 1:
            raise ValueError("an episode's rows differ in length")
        values, shape = values.flatten(), [*shape, lengths[0].as_py()]
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def read_folder(path: Path) -> Iterator[Fields]:
    check_size(sum(file.stat().st_size for file in path.glob("*.arrow")))
    table = import_extra("datasets", "datasets").load_from_disk(str(path)).with_format("arrow")[:]
    table.validate(full=True)  # Arrow trusts a file's offsets, and aborts the process on a bad one.
    require(table.column_names, "obs", "acts", "terminal")
    for row in range(len(table)):
        names = "obs", "acts", "rews"
        observations, actions, rewards = (
            _as_array(table[name][row].values) if name in table.column_names else None for name in names
        )
        assert actions is not None
        yield episode_fields(observations, actions, rewards, table["terminal"][row].as_py())
