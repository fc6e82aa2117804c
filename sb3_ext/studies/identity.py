"""What a run is known by, so that a kept result is never taken for that of other settings or other code."""

import hashlib
import os
import sys
import sysconfig
import uuid
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch as th
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tabular_envs.fingerprint import Fingerprints

OURS = ("sb3_ext", "tabular_envs")


@cache
def _our_code() -> str:
    files = [file for name in OURS for file in sorted(Path(import_module(name).__path__[0]).rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_distributions = cache(metadata.packages_distributions)


@cache
def _installed(package: str) -> str:
    """The installer's checksums of its files, which differ even if a new build kept its version number."""
    names = [package] if any(metadata.distributions(name=package)) else _distributions().get(package, [])
    lines = [package]
    for found in map(metadata.distribution, names):
        record = (found.read_text("RECORD") or "").splitlines()
        lines += [found.version, *(line for line in record if line.startswith(package) and ".py," in line)]
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _release(package: str) -> str | None:
    """None for the user's own code, which is followed function by function."""
    if package in OURS:
        with suppress(metadata.PackageNotFoundError):
            return _our_code() + metadata.version("sb3-ext")
        return _our_code()
    with suppress(ValueError, ImportError):
        if package != "__main__" and (spec := find_spec(package)):
            path = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
            records = (found for folder in path.parents[:2] for found in folder.glob(f"{package}-*.dist-info"))
            if {"site-packages", "dist-packages"} & set(path.parts) or any(records):
                return _installed(package)
            if spec.origin in ("built-in", "frozen") or path.is_relative_to(sysconfig.get_path("stdlib")):
                return str(sys.version_info[:2])
    return None


def _loaded(entry_point: Any) -> Any:
    with suppress(ImportError, AttributeError, gym.error.Error):  # Making the env will say so.
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    return entry_point


def identity(settings: Any) -> str:
    """A digest of `settings` and the code that they reach, a dash, and one of the files that an env is given."""
    texts: set[str] = set()
    inputs: set[str] = set()

    def stand_in(value: Any) -> Any:
        if isinstance(value, str | Path):
            texts.add(text := str(value))
            module, _, env_id = text.rpartition(":")
            if module.replace(".", "_").isidentifier() and "-v" in env_id:
                with suppress(ImportError):
                    import_module(module)
            value = gym.registry.get(env_id, value)
        if isinstance(value, EnvSpec):
            inputs.update(str(one) for one in value.kwargs.values() if isinstance(one, str | Path))
            wrappers = [(_loaded(one.entry_point), one.kwargs) for one in value.additional_wrappers]
            return vars(value) | {"entry_point": _loaded(value.entry_point), "additional_wrappers": wrappers}
        if isinstance(value, th.Tensor):  # Its pickle holds an address.
            return str(value.dtype), value.shape, value.detach().cpu().contiguous().view(-1).view(th.uint8).numpy()
        return value

    try:
        code = Fingerprints(cache(_release), stand_in).of(settings)
    except RecursionError:  # What cannot be known is run again.
        code = uuid.uuid4().hex
    files = hashlib.sha256()
    for name in sorted(filter(os.path.isfile, texts if "map_file" in texts else inputs)):
        with suppress(OSError), open(name, "rb") as file:
            files.update(hashlib.file_digest(file, "sha256").digest())
    return f"{code}-{files.hexdigest()[:12]}"
