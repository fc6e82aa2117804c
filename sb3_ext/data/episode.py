"""One recorded episode, checked for sense."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from sb3_ext.common.masks import KEY as MASK_KEY
from sb3_ext.common.observations import select
from sb3_ext.networks.network import Observations

#: Where Minari's infos keep the chance of the action that led to each observation.
PROBABILITY_KEY = "action_probability"


@dataclass(frozen=True, eq=False)
class Episode:
    """T steps, with Minari's fields.

    :param observations: T + 1 of them, as an array or a dict of arrays. A Tuple's parts lie along axis 1, or under
        the keys "0", "1", … if their shapes differ.
    :param rewards: None if the source has none.
    :param action_masks: `[T + 1, width]` in sb3-contrib's layout, true where an action was legal; None if all were.
    :param probabilities: the chance with which the logger took each action; None if that is unknown.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray | None
    terminations: np.ndarray
    truncations: np.ndarray
    action_masks: np.ndarray | None = None
    probabilities: np.ndarray | None = None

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
        return replace(self, **steps | {"terminations": np.zeros_like(last), "truncations": last})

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


def _field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


def _by_step(name: str, values: Any, length: int, is_minari: bool) -> Any:
    """An array of `length` rows or a dict of them, from a sequence of steps or from a sequence for each part."""
    is_sequence = isinstance(values, list | tuple) and len(values) > 0
    if is_sequence and isinstance(values[0], dict):
        if any(not isinstance(one, dict) or one.keys() != values[0].keys() for one in values):
            raise ValueError(f"{name} differ in keys from step to step")
        values = {key: [one[key] for one in values] for key in values[0]}
    if isinstance(values, Mapping):
        keyed = {key: _by_step(f"{name}[{key!r}]", part, length, is_minari) for key, part in values.items()}
        if any(isinstance(part, dict) for part in keyed.values()):
            raise ValueError(f"{name} are nested. Flatten them to one dict of arrays.")
        return keyed
    if is_sequence and isinstance(values[0], tuple) and len(values) == length:
        if any(not isinstance(one, tuple) or len(one) != len(values[0]) for one in values):
            raise ValueError(f"{name} differ in shape from step to step")
        values = tuple(map(list, zip(*values, strict=True)))
    elif not (is_sequence and isinstance(values, tuple) and np.shape(values[0])[:1] == (length,)):
        return _numbers(name, values, length)
    elif len(values) == length and not is_minari:
        raise ValueError(
            f"{name} is a tuple that could hold {length} steps, or the {length} parts of a Tuple space. "
            "Pass a list with an entry for each step."
        )
    parts = [_numbers(name, part, length) for part in values]
    alike = len({part.shape for part in parts}) == 1
    return np.stack(parts, axis=1) if alike else {str(index): part for index, part in enumerate(parts)}


def _is_one_array(steps: Any) -> bool:
    """Whether every step is the same array or dict, as it is when an env reuses one and nobody copies it."""
    if not isinstance(steps, list | tuple) or not isinstance(steps[0], np.ndarray | dict):
        return False
    return all(step is steps[0] for step in steps)


def _masks(values: Any, length: int) -> np.ndarray:
    masks = _numbers("action_masks", values, length)
    if masks.dtype != bool and (wrong := (masks != 0) & (masks != 1)).any():
        raise ValueError(f"action_masks must be true or false, not {masks[wrong][0]}")
    return masks.astype(bool, copy=False)


def _probabilities(values: Any, length: int) -> np.ndarray:
    chances = _column("probabilities", values, length).astype(np.float64)
    if (wrong := (chances <= 0) | (chances > 1 + 1e-6)).any():
        raise ValueError(f"probabilities must lie in (0, 1], but step {wrong.argmax()} has {chances[wrong][0]:g}")
    return chances


def read_episode(source: Any) -> Episode:
    """A checked copy of a mapping or an object with the fields of `Episode`, or with the optional ones in `infos`."""
    given = {name: _field(source, name) for name in FIELDS}
    for name in ("observations", "actions", "terminations", "truncations"):
        if given[name] is None:
            raise ValueError(f"{name} is missing")
    # Minari's episodes, which have an id, give a Tuple space as a tuple of its parts.
    actions, is_minari = given["actions"], _field(source, "id") is not None
    if is_minari and isinstance(actions, tuple):
        actions = _by_step("actions", actions, len(given["terminations"]), is_minari)
    actions = _numbers("actions", actions, None)
    length = len(actions)
    if not length:
        raise ValueError("actions is empty")

    observations = _by_step("observations", given["observations"], length + 1, is_minari)
    if _is_one_array(given["observations"]):
        raise ValueError("observations is one object at every step, so only its last value is left. Copy each one.")
    rewards, masks, infos = given["rewards"], given["action_masks"], _field(source, "infos")
    if masks is None and isinstance(infos, Mapping):
        masks = infos.get(MASK_KEY)
        if isinstance(masks, Mapping):  # Minari's form of Gymnasium's tuple, with a mask for each choice.
            masks = np.hstack([masks[key] for key in sorted(masks, key=lambda key: (len(key), key))])
    if (chances := given["probabilities"]) is None and isinstance(infos, Mapping) and PROBABILITY_KEY in infos:
        chances = infos[PROBABILITY_KEY][-length:]
    return Episode(
        observations,
        actions,
        None if rewards is None else _column("rewards", rewards, length).astype(np.float64),
        _flags("terminations", given["terminations"], length),
        _flags("truncations", given["truncations"], length),
        None if masks is None else _masks(masks, length + 1),
        None if chances is None else _probabilities(chances, length),
    )
