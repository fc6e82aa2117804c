"""Our own file format: a NumPy `.npz` of plain arrays, described in docs/demonstrations.md."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from sb3_ext.data.episode import Episode, has_final_row
from sb3_ext.data.formats.common import check_size

VERSION_KEY, VERSION = "sb3_ext_demonstrations", 1


def to_arrays(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    parts = [episode.arrays() for episode in episodes]
    if any(episode.probabilities is not None for episode in episodes):
        parts = [{"probabilities": np.full(len(part["actions"]), np.nan)} | part for part in parts]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return {VERSION_KEY: np.array(VERSION), "episode_lengths": np.array(list(map(len, episodes))), **joined}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Iterator[dict[str, Any]]:
    if (version := arrays[VERSION_KEY].tolist()) != VERSION:
        raise ValueError(f"the format is version {version}, and this release reads version {VERSION}. Upgrade sb3-ext.")
    lengths = arrays.get("episode_lengths", np.array(None))
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 1).any():
        raise ValueError("episode_lengths must be a list of positive integers")
    pieces = {}
    for name in arrays.keys() - {VERSION_KEY, "episode_lengths"}:
        rows = lengths.astype(np.int64) + has_final_row(name)
        if arrays[name].shape[:1] != (sum(rows.tolist()),):
            raise ValueError(f"{name} has the shape {arrays[name].shape}, but episode_lengths needs {rows.sum()} rows")
        pieces[name] = np.split(arrays[name], rows.cumsum()[:-1])
    for index in range(len(lengths)):
        episode: dict[str, Any] = {name: parts[index] for name, parts in pieces.items()}
        if (chances := episode.get("probabilities")) is not None and (chances != chances).all():
            del episode["probabilities"]
        prefix = "observations/"
        if keyed := {name.removeprefix(prefix): episode[name] for name in arrays if name.startswith(prefix)}:
            episode["observations"] = keyed
        yield episode


def read_npz(path: Path, unused: Collection[str] = ()) -> dict[str, np.ndarray]:
    """The arrays of any `.npz`, with sizes checked before they are allocated. Those named `unused` are not read."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
            arrays = {}
            for member in archive.infolist():
                if (name := member.filename.removesuffix(".npy")) in unused:
                    continue
                with archive.open(member) as file:
                    old = np.lib.format.read_magic(file) == (1, 0)
                    read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                    shape, _, dtype = read_header(file)
                    if dtype.hasobject:
                        raise ValueError(f"{name} holds pickled objects, which are never loaded")
                    if math.prod(shape) * dtype.itemsize > member.file_size:
                        raise ValueError(f"{member.filename} is cut off: it is too short for its shape {shape}")
                    file.seek(0)
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
            return arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError, TokenError) as error:
        raise ValueError(f"it is cut off, damaged or not an .npz file ({error})") from error
