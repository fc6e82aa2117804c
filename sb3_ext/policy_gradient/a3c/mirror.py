"""Keeping objects in two processes alike, attribute by attribute, when they may not survive pickling whole."""

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle
import gymnasium as gym
from stable_baselines3.common.monitor import Monitor, ResultsWriter


def layers_of(env: gym.Env) -> list[Any]:
    return [env, *(layers_of(env.env) if isinstance(env, gym.Wrapper) else [])]


def is_env_state(layer: Any, name: str) -> bool:
    """A monitor's records are kept in the parent alone."""
    return name != "env" and not (isinstance(layer, Monitor) and name in _RECORDS)


_RECORDS = (
    "results_writer",
    "rewards",
    "needs_reset",
    "episode_returns",
    "episode_lengths",
    "episode_times",
    "total_steps",
)


class _Pickler(cloudpickle.Pickler):
    """Leaves out open files, and refers to `objects` by their place in it."""

    def __init__(self, file: io.BytesIO, objects: Sequence[Any]) -> None:
        super().__init__(file)
        self._places = {id(one): place for place, one in enumerate(objects)}

    def persistent_id(self, value: Any) -> int | None:
        return -1 if type(value) is ResultsWriter else self._places.get(id(value))


def dumps(value: Any, objects: Sequence[Any] = ()) -> bytes:
    _Pickler(file := io.BytesIO(), objects).dump(value)
    return file.getvalue()


def loads(data: bytes, objects: Sequence[Any] = ()) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return None if place < 0 else objects[place]

    return Unpickler(io.BytesIO(data)).load()


class Mirror:
    """Notes what has changed in the attributes of `objects`, and applies what has changed in their twins."""

    def __init__(self, objects: Sequence[Any], counts: Callable[[Any, str], bool]) -> None:
        self._objects, self._counts = objects, counts
        self._values, self._digests = self._attributes(), self._digest_all()

    def _attributes(self) -> dict[tuple[int, str], Any]:
        return {
            (place, name): value
            for place, one in enumerate(self._objects)
            for name, value in vars(one).items()
            if self._counts(one, name)
        }

    def _digest_all(self) -> dict[tuple[int, str], bytes]:
        digests = {}
        for key, value in self._attributes().items():
            with suppress(Exception):  # A physics engine's objects stay where they are, and each fails in its own way.
                digests[key] = hashlib.sha1(dumps(value, self._objects), usedforsecurity=False).digest()
        return digests

    def changes(self, everything: Callable[[Any], bool] = lambda _: False) -> bytes:
        """All that differs from when the mirror was made, and all attributes of the objects that `everything` picks."""
        now, values = self._digest_all(), self._attributes()
        changed = [key for key in now if now[key] != self._digests.get(key) or everything(self._objects[key[0]])]
        return dumps({key: values[key] for key in changed}, self._objects)

    def assignments(self) -> bytes | None:
        """The attributes that were assigned since the last call. This is quick enough to ask often."""
        before, self._values = self._values, self._attributes()
        assigned = {key: value for key, value in self._values.items() if key not in before or before[key] is not value}
        return dumps(assigned, self._objects) if assigned else None

    def apply(self, changes: bytes) -> None:
        for (place, name), value in loads(changes, self._objects).items():
            vars(self._objects[place])[name] = self._values[place, name] = value
