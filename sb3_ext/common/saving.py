"""How a model is stored, and how those of earlier formats are opened.

A file is SB3's zip of the agent's attributes. What an agent works out again on loading lives in its `__slots__`, which
SB3 does not see.
"""

import json
import os
import random
import sys
import zipfile
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.common.checks import FORMAT_VERSION, check_format

#: Pickles name classes by module path. These are the paths in format 1 that have moved since.
MOVED_MODULES = {"sb3_ext.imitation.demonstrations": "sb3_ext.data.demonstrations"}
#: What a model of format 1, or one of SB3's own, did where its file is silent.
FORMAT_1_SETTINGS = {"auto_scale": False, "huber_delta": 1.0, "use_rms_prop": False}


def alias_moved_modules() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in MOVED_MODULES.items()})


def stored_settings(path: Any) -> dict[str, Any]:
    """A file's attributes, with nothing unpickled. A later format is refused."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            stored = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is cut off ({error})") from error
    finally:
        if isinstance(path, str | os.PathLike):
            file.close()
    check_format("The model", stored.get("format_version", 1))
    return stored


def migrated(stored: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """The attributes to set over those that a file holds."""
    if stored.get("format_version", 1) == FORMAT_VERSION:
        return {}
    settings = {name: value for name, value in FORMAT_1_SETTINGS.items() if name in arguments and name not in stored}
    return settings | {"use_masks": stored.get("_last_masks") is not None, "_mask_memory": None, "_policy_defaults": {}}


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(part) for key, part in value.items()}
    if isinstance(value, th.Tensor | np.ndarray):
        return value.tolist()
    return list(map(_comparable, value)) if isinstance(value, list | tuple) else value  # JSON has no tuples.


def check_policy_kwargs(given: dict[str, Any] | None, stored: dict[str, Any], version: int) -> None:
    """Format 1 stored an agent's own defaults among the user's."""
    compared = stored if version > 1 else {key: stored[key] for key in given or {} if key in stored}
    if _comparable(given or {}) != _comparable(compared):
        raise ValueError(f"The policy kwargs {given} differ from those that the model was made with, {stored}")


def _generators(env: VecEnv | None) -> list[np.random.Generator]:
    """Those in this process. Others might not answer by the time that a model is saved."""
    base: Any = None if env is None else env.unwrapped
    owners = base.envs if isinstance(base, DummyVecEnv) else [vars(base)["vector"]] if hasattr(base, "vector") else []
    return [owner.np_random for owner in owners if hasattr(owner, "np_random")]


class Streams:
    """Where a seeded model's random numbers stood when it was saved. Saved models name this class."""

    __slots__ = "_envs", "_states"  # SB3 would write a dict of attributes out as text, too.

    def __init__(self, model: BaseAlgorithm, unused: "Streams | None") -> None:
        """:param unused: what the model was loaded with, if its envs have not gone on from there yet."""
        self._states = random.getstate(), np.random.get_state(), th.get_rng_state().numpy()
        self._envs: list[Any] = unused._envs if unused else [one.bit_generator.state for one in _generators(model.env)]

    def resume(self) -> None:
        python, numpy, torch = self._states
        random.setstate(python)
        np.random.set_state(numpy)
        th.set_rng_state(th.tensor(torch))

    def resume_envs(self, env: VecEnv) -> None:
        for generator, state in zip(_generators(env), self._envs, strict=False):
            if generator.bit_generator.state["bit_generator"] == state["bit_generator"]:
                generator.bit_generator.state = state


def later_seed(seed: int, *counts: int) -> int:
    """For the generators whose state cannot be saved, a seed that no earlier round has used."""
    return int(np.random.SeedSequence([seed, *counts]).generate_state(1)[0] >> 1)
