"""Transitions linked into episodes, so that each observation is stored once.

A *slot* holds one transition and the observation that it began in. Its `successor` is the slot that continues the
episode or, if negative, ~(an entry in the pool of *final* observations). The newest transition of each env points into
the pool until the next one arrives. The first `capacity` slots are a ring; a successor is always newer than its
predecessor, so no link outlives its target. Slots after the ring are permanent.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.networks.network import Observations
from sb3_ext.ops.jit import compiled, internal

STEP = np.dtype(
    [
        ("successor", np.int64),
        ("action", np.int64),
        ("reward", np.float32),
        ("probability", np.float32),
        ("terminated", bool),
        ("truncated", bool),
    ],
    align=True,
)
_CURSOR, _FILLED, _N_FREE = range(3)


@internal
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(source)):
        target[index] = source[index]


@internal
def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    difference = 0
    for index in range(len(first)):
        difference |= first[index] ^ second[index]
    return difference == 0


@compiled
def _add(
    steps: np.ndarray,
    observations: np.ndarray,
    finals: np.ndarray,
    free: np.ndarray,
    counters: np.ndarray,
    heads: np.ndarray,
    capacity: int,
    numbers: np.ndarray,
    incoming_observations: np.ndarray,
    slots: np.ndarray,
) -> None:
    for env in range(len(slots)):
        head = heads[env]
        if slots[env] < 0:
            heads[env] = -1
            continue
        slot = slots[env] = counters[_CURSOR]
        if head >= 0 and _equal(finals[~steps[head].successor], incoming_observations[0, env]):
            free[counters[_N_FREE]] = ~steps[head].successor
            counters[_N_FREE] += 1
            steps[head].successor = slot
        if counters[_FILLED] == capacity and steps[slot].successor < 0:
            free[counters[_N_FREE]] = ~steps[slot].successor
            counters[_N_FREE] += 1
            if not (steps[slot].terminated or steps[slot].truncated):
                for other in range(len(heads)):
                    if heads[other] == slot:
                        heads[other] = -1
        counters[_N_FREE] -= 1
        entry = free[counters[_N_FREE]]
        _copy(incoming_observations[0, env], observations[slot])
        _copy(incoming_observations[1, env], finals[entry])
        step = steps[slot]
        step.successor, step.action, step.reward = ~entry, int(numbers[0, env]), numbers[1, env]
        step.probability, step.terminated, step.truncated = numbers[2, env], numbers[3, env] > 0, numbers[4, env] > 0
        heads[env] = -1 if step.terminated or step.truncated else slot
        counters[_CURSOR] = (slot + 1) % capacity
        counters[_FILLED] = min(counters[_FILLED] + 1, capacity)


@compiled
def _follow(steps: np.ndarray, starts: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    shape = (len(starts), size)
    slots, successors, actions = np.empty(shape, np.int64), np.empty(shape, np.int64), np.empty(shape, np.int64)
    rewards, probabilities = np.empty(shape, np.float32), np.empty(shape, np.float32)
    lengths, terminated = np.empty(len(starts), np.int64), np.empty(len(starts), np.bool_)
    for row, slot in enumerate(starts):
        ended = False
        for column in range(size):
            step = steps[slot]
            slots[row, column], successors[row, column], actions[row, column] = slot, step.successor, step.action
            rewards[row, column], probabilities[row, column] = 0, 1
            if not ended:
                rewards[row, column], probabilities[row, column] = step.reward, step.probability
                lengths[row], terminated[row] = column + 1, step.terminated
                ended = step.successor < 0
                slot = slot if ended else step.successor
    return slots, successors, actions, rewards, probabilities, lengths, terminated


@compiled
def _gather(observations: np.ndarray, finals: np.ndarray, places: np.ndarray) -> np.ndarray:
    rows = np.empty((len(places), observations.shape[1]), np.uint8)
    for row, place in enumerate(places):
        _copy(observations[place] if place >= 0 else finals[~place], rows[row])
    return rows


@compiled
def _chain(successors: np.ndarray, firsts: np.ndarray, size: int) -> np.ndarray:
    slots, count = np.empty(size, np.int64), 0
    for slot in firsts:
        while slot >= 0:
            slots[count], slot, count = slot, successors[slot], count + 1
    return slots


def _record_type(space: spaces.Space) -> np.dtype:
    """One observation as one record, so that the compiled loops can move any space as bytes."""
    parts = space.spaces if isinstance(space, spaces.Dict) else {"": space}
    return np.dtype([(f"_{key}", part.dtype, part.shape) for key, part in parts.items()], align=True)


def _write(observations: Any, views: Observations) -> None:
    if isinstance(views, dict):
        for key, view in views.items():
            _write(observations[key], view)
    elif getattr(observations, "shape", None) == views.shape:
        views[...] = observations
    else:
        views[...] = np.asarray(observations).reshape(views.shape)


def _grown(array: np.ndarray, extra: int, used: Any = slice(None)) -> np.ndarray:
    """Only `used` rows are copied, so the untouched part of a large ring takes no memory."""
    grown = np.zeros((len(array) + extra, *array.shape[1:]), array.dtype)
    grown[: len(array)][used] = array[used]
    return grown


class Storage:
    def __init__(self, capacity: int, space: spaces.Space) -> None:
        self.capacity = capacity
        self._record = _record_type(space)
        self._keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        self.steps = np.zeros(capacity, STEP)
        self._observations = np.zeros((capacity, self._record.itemsize), np.uint8)
        self._finals = np.zeros((0, self._record.itemsize), np.uint8)
        self._free = np.zeros(0, np.int64)
        self._counters = np.zeros(3, np.int64)
        self._heads = np.zeros(0, np.int64)
        self._staging: tuple[Any, ...] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_staging": None}  # Its views would come back as copies.

    @property
    def cursor(self) -> int:
        return self._counters.item(_CURSOR)

    @property
    def n_filled(self) -> int:
        """Transitions in the ring."""
        return self._counters.item(_FILLED)

    @property
    def n_permanent(self) -> int:
        return len(self.steps) - self.capacity

    @property
    def nbytes(self) -> int:
        return self.steps.nbytes + self._observations.nbytes + self._finals.nbytes + self._free.nbytes

    def used_slots(self) -> np.ndarray:
        return np.r_[: self.n_filled, self.capacity : len(self.steps)]

    def in_order_of_episode(self) -> np.ndarray:
        """The used slots with linked steps together: the permanent ones, then the ring's from the oldest."""
        slots = np.r_[self.capacity : len(self.steps), self.cursor : self.n_filled, : self.cursor]
        successors = self.steps["successor"]
        return _chain(successors, slots[~np.isin(slots, successors[slots])], len(slots))

    def _unpack(self, rows: np.ndarray) -> Observations:
        """Writable views of the observations in `[N, bytes]` rows."""
        records = rows.view(self._record)[:, 0]
        return records["_"] if self._keys is None else {key: records[f"_{key}"] for key in self._keys}

    def _reserve_finals(self, count: int) -> None:
        n_free, size = self._counters.item(_N_FREE), len(self._finals)
        if n_free < count:
            extra = max(count - n_free, size // 8)
            free = _grown(self._free, extra)
            free[n_free : n_free + extra] = np.arange(size, size + extra)
            self._finals, self._free = _grown(self._finals, extra), free
            self._counters[_N_FREE] += extra

    def add(
        self, fields: tuple[Any, ...], observations: Any, next_observations: Any, keep: np.ndarray | None
    ) -> np.ndarray:
        """One transition an env, with the `fields` of `STEP` after the first; returns their slots, or -1 if not kept.

        Each continues that env's last one only if it begins in the observation where the last one ended.
        """
        n_envs = len(fields[0])
        if len(self._heads) != n_envs:
            self._heads, self._staging = np.full(n_envs, -1), None
        if self._staging is None:
            incoming = np.zeros((2, n_envs, self._record.itemsize), np.uint8)
            self._staging = np.zeros((5, n_envs)), incoming, self._unpack(incoming[0]), self._unpack(incoming[1])
        self._reserve_finals(n_envs)
        numbers, incoming, before, after = self._staging
        numbers[0], numbers[1], numbers[2], numbers[3], numbers[4] = fields
        _write(observations, before)
        _write(next_observations, after)
        slots = np.zeros(n_envs, np.int64) if keep is None else keep - np.int64(1)
        arrays = self.steps, self._observations, self._finals, self._free, self._counters, self._heads
        _add(*arrays, self.capacity, numbers, incoming, slots)
        return slots

    def break_episodes(self) -> None:
        self._heads[:] = -1

    def add_permanent(self, steps: np.ndarray, observations: Any, ends: np.ndarray, finals: Any) -> np.ndarray:
        """Whole episodes, one after another; `ends` are the rows of their last steps. Returns their slots."""
        first, used = len(self.steps), self.used_slots()
        self.steps, self._observations = (_grown(old, len(steps), used) for old in (self.steps, self._observations))
        slots = np.arange(first, len(self.steps))
        self.steps[first:] = steps
        _write(observations, self._unpack(self._observations[first:]))
        self.steps["successor"][first:] = slots + 1
        self.steps["successor"][first + ends] = ~np.arange(len(self._finals), len(self._finals) + len(ends))
        self._finals, self._free = _grown(self._finals, len(ends)), _grown(self._free, len(ends))
        _write(finals, self._unpack(self._finals[-len(ends) :]))
        return slots

    def follow(self, starts: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
        """The fields of `Windows`, for up to `size` linked steps from each start."""
        return _follow(self.steps, starts, size)

    def observations_at(self, places: np.ndarray) -> Observations:
        """For slots and successors alike."""
        return self._unpack(_gather(self._observations, self._finals, places))

    def ring_observations(self) -> Observations:
        return self._unpack(self._observations[: self.capacity])
