"""Minari datasets, through Minari. Nothing is ever downloaded."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_ext.common.checks import observation_bytes
from sb3_ext.common.extras import import_extra
from sb3_ext.common.masks import KEY as MASK_KEY
from sb3_ext.data.episode import PROBABILITY_KEY, Episode
from sb3_ext.data.fitting import fit, fit_each
from sb3_ext.data.formats import hdf5
from sb3_ext.data.formats.common import check_size, require


def folder_of(dataset_id: str) -> Path:
    import_extra("minari", "minari")
    folder = Path(import_extra("minari.storage", "minari").get_dataset_path(dataset_id))
    if not (folder / "data").is_dir():
        raise FileNotFoundError(
            f"{dataset_id} is neither a file nor a local Minari dataset. Try: minari download {dataset_id}"
        )
    return folder


def read_folder(folder: Path) -> Iterable[Any]:
    # Without the spaces, Minari would import and run whatever entry point the file names.
    metadata = json.loads((folder / "metadata.json").read_text("utf-8"))
    require(metadata, "observation_space", "action_space", "data_format", "total_steps")
    if metadata["data_format"] == "hdf5":
        hdf5.check_whole_file(folder / "main_data.hdf5", max_rows=metadata["total_steps"] + 1)
    return read_dataset(import_extra("minari", "minari").MinariDataset(folder))


def _bytes(space: gym.Space) -> int:
    return sum(map(_bytes, space)) if isinstance(space, gym.spaces.Tuple) else observation_bytes(space)


def read_dataset(dataset: Any) -> Iterable[Any]:
    step = _bytes(dataset.observation_space) + _bytes(dataset.action_space)
    check_size(int(dataset.total_steps) * step)
    return dataset.iterate_episodes()


def write(episodes: Sequence[Episode], dataset_id: str, env: Any, **metadata: Any) -> Any:
    minari, buffers = import_extra("minari", "minari"), import_extra("minari.data_collector", "minari")
    if isinstance(env, str | gym.envs.registration.EnvSpec):
        env = gym.make(env)
    observation_space, action_space = (
        metadata.get(name) or getattr(env, name) for name in ("observation_space", "action_space")
    )

    def as_buffer(episode: Episode) -> Any:
        infos: Any = {} if episode.action_masks is None else {MASK_KEY: episode.action_masks.astype(np.int8)}
        if episode.probabilities is not None:
            infos[PROBABILITY_KEY] = np.r_[1, episode.probabilities]  # The first info is the reset's.
        return buffers.EpisodeBuffer(
            observations=fit("observations", episode.observations, observation_space, strict=True),
            actions=fit("actions", episode.actions, action_space, strict=True),
            infos=infos or None,
            **{name: getattr(episode, name) for name in ("rewards", "terminations", "truncations")},
        )

    buffer = fit_each(episodes, as_buffer)
    # By default Minari stores images as JPEG, which loses detail.
    return minari.create_dataset_from_buffers(dataset_id, buffer, env, **{"jpeg_encoding": False} | metadata)
