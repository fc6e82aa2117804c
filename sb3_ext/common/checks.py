"""Refusals of bad arguments and data, each naming its cause."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from gymnasium import spaces

#: Of saved models and replay buffers. Raise it, and migrate on loading, when a stored attribute changes its meaning.
FORMAT_VERSION = 2
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, above: bool = False) -> None:
    """`value` must be finite and in [low, high], or in (low, high] if `above`."""
    if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high) or (
        above and value == low
    ):
        interval = f"{'(' if above or low == -math.inf else '['}{low:g}, {high:g}{')' if high == math.inf else ']'}"
        raise ValueError(f"{name} must be a number in {interval}, not {value!r}")


def check_count(name: str, value: Any, low: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_schedule(name: str, value: Any, high: float = math.inf, above: bool = False) -> None:
    """A non-negative number, or a function of the remaining progress that starts at one."""
    check_number(name, value(1.0) if callable(value) else value, 0, high, above)


def check_clipping(max_grad_norm: float | None) -> None:
    if max_grad_norm not in (None, math.inf):
        check_number("max_grad_norm", max_grad_norm, 0, above=True)


def _memory_limit() -> int:
    """The machine's memory, or less in a container or under `ulimit -v`."""
    limits = [psutil.virtual_memory().total]
    if psutil.LINUX:
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
        if CONTAINER_LIMIT.exists() and (text := CONTAINER_LIMIT.read_text("ascii").strip()).isdecimal():
            limits.append(int(text))
    return min(limit for limit in limits if limit > 0)


def check_memory(what: str, n_bytes: float, remedy: str) -> None:
    if n_bytes > (limit := _memory_limit()):
        raise ValueError(f"{what} needs {n_bytes / 1e9:,.1f} GB, but the memory is {limit / 1e9:,.1f} GB. {remedy}")


def observation_bytes(space: spaces.Space) -> int:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return sum(math.prod(part.shape or ()) * np.dtype(part.dtype).itemsize for part in parts)


def check_format(what: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(f"{what} has format {version}, and this sb3-ext reads up to {FORMAT_VERSION}. Upgrade it.")


def is_finite(values: Any) -> bool:
    """Of an array, a scalar, or a dict or tuple of them."""
    if type(values) is not np.ndarray:
        if isinstance(values, dict | tuple):
            return all(map(is_finite, values.values() if isinstance(values, dict) else values))
        values = np.asarray(values)
    # For a few numbers, Python is quicker than NumPy.
    quick = values.dtype.kind != "f" or (values.size <= 32 and math.isfinite(sum(values.ravel().tolist())))
    return quick or bool(np.isfinite(values).all())


def check_finite(name: str, values: Any, timestep: int) -> None:
    if not is_finite(values):
        raise ValueError(f"The env returned a NaN or infinite {name} at timestep {timestep}: {values}")


def check_observations(space: spaces.Space, values: Any, timestep: int) -> None:
    """Of one observation or a batch, as an env returned it. A Box's bounds are often nominal, and are not held to."""
    if isinstance(space, spaces.Box):
        return check_finite("observation", values, timestep)
    if isinstance(space, spaces.Discrete):
        indices = sorted(np.asarray(values).ravel().tolist())
        inside = indices[0] >= 0 and indices[-1] < space.n
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            check_observations(part, values[key], timestep)
        return None
    else:
        inside = not isinstance(space, spaces.MultiDiscrete) or bool(
            ((space.nvec > values) & (np.array(values) >= 0)).all()
        )
    if not inside:
        raise ValueError(f"The env returned the observation {values} at timestep {timestep}, which is outside {space}")
    return None


def check_zero_based(name: str, space: spaces.Space) -> None:
    """SB3's policies silently take every discrete space to be flat and to start at 0."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            check_zero_based(f"{name}[{key!r}]", part)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and (
        np.any(space.start) or len(space.shape or ()) > 1
    ):
        raise ValueError(
            f"{name} is {space}, but a discrete space must be flat and start at 0. Wrap the env to make it so."
        )
