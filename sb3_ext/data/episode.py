"""One recorded episode, checked for sense."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from sb3_ext.common.observations import join, select
from sb3_ext.networks.network import Observations


@dataclass(frozen=True, eq=False)
class Episode:
    """T steps, with Minari's fields.

    :param observations: T + 1 of them, as an array or a dict of arrays.
    :param rewards: None if the source has none.
    :param action_masks: `[T + 1, A]`, true where an action was legal; None if all were.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray | None
    terminations: np.ndarray
    truncations: np.ndarray
    action_masks: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.actions)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Episode):
            return NotImplemented
        mine, theirs = self.arrays(), other.arrays()
        return mine.keys() == theirs.keys() and all(np.array_equal(mine[name], theirs[name]) for name in mine)

    def as_timed_out(self) -> "Episode":
        """Truncated in place of terminated; a step shorter if the final observation is a mere repeat."""
        if self.truncations[-1] or not self.terminations[-1]:
            return self
        parts = self.observations.values() if isinstance(self.observations, dict) else [self.observations]
        kept = slice(-1 if all(np.array_equal(part[-1], part[-2]) for part in parts) else None)
        steps = {name: select(value, kept) for name in FIELDS if (value := getattr(self, name)) is not None}
        last = np.arange(len(self))[kept] == len(steps["actions"]) - 1
        return replace(self, **steps | {"terminations": np.zeros_like(last), "truncations": last})  # type: ignore[arg-type]

    def arrays(self) -> dict[str, np.ndarray]:
        """Every array by name. The parts of a Dict observation are named `observations/KEY`."""
        named = {name: value for name in FIELDS if (value := getattr(self, name)) is not None}
        if isinstance(self.observations, dict):
            del named["observations"]
            named |= {f"observations/{key}": part for key, part in self.observations.items()}
        return named


FIELDS = tuple(field.name for field in fields(Episode))


def has_final_row(name: str) -> bool:
    """Whether the array of this name has T + 1 rows."""
    return name.startswith(("observations", "action_masks"))


def _numbers(name: str, values: Any, length: int | None) -> np.ndarray:
    try:
        array = np.array(values)
    except ValueError:
        raise ValueError(f"{name} differ in shape from step to step") from None
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(f"{name} must be an array of numbers, not {array.dtype} of shape {array.shape}")
    if length is not None and len(array) != length:
        steps = length - has_final_row(name)
        raise ValueError(f"{name} has {len(array)} entries, but {steps} actions need {length}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} is NaN or infinite at step {np.argwhere(~np.isfinite(array))[0, 0]}")
    return array


def _column(name: str, values: Any, length: int) -> np.ndarray:
    array = _numbers(name, values, length)
    if array.size != length:
        raise ValueError(f"{name} must hold one number a step, but has the shape {array.shape}")
    return array.reshape(length)


def _flags(name: str, values: Any, length: int) -> np.ndarray:
    flags = _column(name, values, length)
    if flags[-1] not in (0, 1):
        raise ValueError(f"{name} must be true or false, not {flags[-1]}")
    if flags[:-1].any():
        raise ValueError(f"{name} is set at step {flags.nonzero()[0][0]}, before the last step, {length - 1}")
    return flags.astype(bool)


def read_episode(source: Any) -> Episode:
    """A checked copy of a mapping or an object with the fields of `Episode`."""
    given = {name: source.get(name) if isinstance(source, Mapping) else getattr(source, name, None) for name in FIELDS}
    for name in ("observations", "actions", "terminations", "truncations"):
        if given[name] is None:
            raise ValueError(f"{name} is missing")
    actions = _numbers("actions", given["actions"], None)
    length = len(actions)
    if not length:
        raise ValueError("actions is empty")

    observations: Any = given["observations"]
    if isinstance(observations, list | tuple) and observations and isinstance(observations[0], dict):
        if any(not isinstance(one, dict) or one.keys() != observations[0].keys() for one in observations):
            raise ValueError("observations differ in keys from step to step")
        observations = join(observations, list)  # type: ignore[arg-type]
    if isinstance(observations, Mapping):
        observations = {key: _numbers(f"observations[{key!r}]", part, length + 1) for key, part in observations.items()}
    else:
        observations = _numbers("observations", observations, length + 1)
    rewards, masks = given["rewards"], given["action_masks"]
    return Episode(
        observations,
        actions,
        None if rewards is None else _column("rewards", rewards, length).astype(np.float64),
        _flags("terminations", given["terminations"], length),
        _flags("truncations", given["truncations"], length),
        None if masks is None else _numbers("action_masks", masks, length + 1).astype(bool),
    )
