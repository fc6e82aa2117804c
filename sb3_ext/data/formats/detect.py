"""Choosing the reader for a path or a Minari id."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sb3_ext.common.files import PathLike
from sb3_ext.data.formats import baselines2, d4rl, imitation, minari, npz, table


def locate(source: PathLike) -> Path:
    for path in (Path(source), Path(f"{source}.npz")):
        if path.exists():
            return path
    if isinstance(source, str) and re.fullmatch(r"[-\w]+(/[-\w]+)*-v\d+", source):
        return minari.folder_of(source)
    raise FileNotFoundError(f"There is no file or folder {source}")


def read(path: Path, max_episode_steps: int | None, columns: Mapping[str, Any] | None) -> Iterable[Any]:
    if path.suffix.lower() in (".csv", ".tsv", ".txt") and not path.is_dir():
        return table.read(path, max_episode_steps, columns or {})
    if columns:
        raise ValueError("columns= is for CSV files, and this is not named .csv, .tsv or .txt")
    if path.is_dir():
        for folder in (path / "data", path):
            if (folder / "metadata.json").is_file():
                return minari.read_folder(folder)
        if (path / "state.json").is_file():
            return imitation.read_folder(path)
        raise ValueError("the folder holds neither a Minari dataset nor one of imitation's")
    if path.suffix.lower() in (".hdf5", ".h5"):
        return d4rl.read(path, max_episode_steps)
    arrays = npz.read_npz(path, unused=["infos"])
    for key, reader in ((npz.VERSION_KEY, npz), ("acts", imitation), ("episode_starts", baselines2)):
        if key in arrays:
            return reader.from_arrays(arrays)
    raise ValueError(f"it is not a demonstrations file; its arrays are {sorted(arrays)}")
