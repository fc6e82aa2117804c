"""How a model is stored, and how those of earlier formats are opened.

A file is SB3's zip of the agent's attributes. What an agent works out again on loading lives in its `__slots__`, which
SB3 does not see.
"""

import json
import os
import random
import sys
import zipfile
from importlib import import_module
from typing import Any

import numpy as np
import torch as th
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_ext.common.checks import FORMAT_VERSION, check_format
from sb3_ext.common.vector_env import GymVecEnv

#: Pickles name classes by module path. These are the paths in format 1 that have moved since.
MOVED_MODULES = {"sb3_ext.imitation.demonstrations": "sb3_ext.data.demonstrations"}
#: What a model of format 1, or one of SB3's own, did where its file is silent.
FORMAT_1_SETTINGS = {"auto_scale": False, "huber_delta": 1.0, "use_rms_prop": False}
TWINS = "PPO", "MaskablePPO", "A2C", "TRPO", "DQN"
DQN_FAMILY = "Rainbow", "DoubleDQN", "DuelingDQN", "PrioritizedDQN", "C51", "NoisyDQN"
#: An attribute that tells an algorithm's files from those of all after it.
SB3_MARKS = {
    "clip_range": "PPO",
    "line_search_max_iter": "TRPO",
    "vf_coef": "A2C",
    "n_quantiles": "QRDQN",
    "exploration_fraction": "DQN",
    "n_delta": "ARS",
    "top_quantiles_to_drop_per_net": "TQC",
    "target_policy_noise": "TD3",
    "policy_delay": "CrossQ",
    "target_entropy": "SAC",
}
OUR_MARKS = {
    "retrace_lambda": "Retrace",
    "pretrain_steps": "DQfD",
    "dueling": "Rainbow",
    "n_workers": "A3C",
    "replay_ratio": "ACER",
    "replay_episodes": "OffPolicyREINFORCE",
    "baseline": "REINFORCE",
    "dual_learning_rate": "LagrangianPG",
    "solver": "NPG",
    "advantage": "ActorCritic",
}


def alias_moved_modules() -> None:
    sys.modules.update({old: import_module(new) for old, new in MOVED_MODULES.items()})


def stored_settings(path: Any) -> dict[str, Any]:
    """A file's attributes, with nothing unpickled. A later format is refused."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            stored = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(
            f"{path} is not a saved model, or is cut off: it wasn't a zip-file with a model's data"
        ) from error
    finally:
        if isinstance(path, str | os.PathLike):
            file.close()
    check_format("The model", stored.get("format_version", 1))
    return stored


def _module_of(stored: dict[str, Any], name: str) -> str:
    """SB3 writes a class's attributes out as text, beside its pickle."""
    return (stored.get(name) or {}).get("__module__", "")


def algorithm_of(stored: dict[str, Any]) -> str | None:
    """The name of the class that wrote a file. SB3 does not store it, and nor did format 1."""
    if "_algorithm" in stored:
        return stored["_algorithm"]
    for word in ("maskable", "recurrent"):
        if f"sb3_contrib.common.{word}" in _module_of(stored, "policy_class") + _module_of(
            stored, "rollout_buffer_class"
        ):
            return f"{word.title()}PPO"
    marks = OUR_MARKS if "format_version" in stored else SB3_MARKS
    name = next((name for key, name in marks.items() if key in stored), None)
    return "DDPG" if name == "TD3" and stored["policy_delay"] == 1 and not stored["target_noise_clip"] else name


def check_algorithm(kind: Any, stored: dict[str, Any]) -> None:
    """Our own agents may take over each other's files, and any of the DQN family may take over a DQN's."""
    name, bases = algorithm_of(stored), [base.__name__ for base in kind.__mro__]
    ours = "format_version" in stored and name not in TWINS
    if name in bases or (name == "MaskablePPO" and "PPO" in bases) or (ours and kind.TWIN is None):
        return
    if "DQN" in bases and ours and name in DQN_FAMILY:
        return
    home = (
        "sb3_ext" if ours or name in TWINS else "stable_baselines3" if name in ("SAC", "TD3", "DDPG") else "sb3_contrib"
    )
    name = "PPO" if name == "MaskablePPO" else name
    cure = f"Open it with {home}.{name}.load." if name else "Open it with the class that saved it."
    raise ValueError(f"This file does not hold a model of {kind.__name__}. {cure}")


def migrated(stored: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """The attributes to set over those that a file holds."""
    if stored.get("format_version", 1) == FORMAT_VERSION:
        return {}
    settings: dict[str, Any] = {
        name: value for name, value in FORMAT_1_SETTINGS.items() if name in arguments and name not in stored
    }
    masked = stored.get("_last_masks") is not None or algorithm_of(stored) == "MaskablePPO"
    for kind in ("rollout", "replay"):  # SB3 stores the class that it chose, though the user named none.
        if _module_of(stored, f"{kind}_buffer_class").endswith(("3.common.buffers", "maskable.buffers")):
            settings |= {f"{kind}_buffer_class": None, f"{kind}_buffer_kwargs": {}}
    if "vf_coef" in stored:  # Off-policy agents keep this observation even without a VecNormalize.
        settings["_saw_normalized"] = stored.get("_last_original_obs") is not None
    if "line_search_max_iter" in stored:
        settings["max_grad_norm"] = None
    return settings | {"use_masks": masked, "_mask_memory": None, "_policy_defaults": {}}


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
    base = getattr(base.vector, "unwrapped", None) if isinstance(base, GymVecEnv) else base
    owners = base.envs if isinstance(base, DummyVecEnv | SyncVectorEnv) else [base]
    return [one.np_random for one in owners if not isinstance(one, AsyncVectorEnv) and hasattr(one, "np_random")]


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
