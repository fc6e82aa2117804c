"""Imports RL Zoo, and confines to its commands what it would change for the whole process."""

import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

from sb3_ext.common.extras import import_extra

#: Each is a namespace, a name in it, and its value.
Changes = list[tuple[Any, str, Any]]
_ABSENT = object()
_PATCHED = [
    *((vars(module), "TimeLimit") for module in (gym.wrappers, gym.wrappers.common, gym.envs.registration)),
    *((vars(np), name) for name in ("bool8", "float")),
]


def apply(changes: Changes) -> None:
    for namespace, name, value in changes:
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _present(places: Any) -> Changes:
    return [(namespace, name, namespace.get(name, _ABSENT)) for namespace, name, *_ in places]


@contextmanager
def temporarily(changes: Changes) -> Iterator[None]:
    before = _present(changes)
    try:
        apply(changes)
        yield
    finally:
        apply(before)


def _import_zoo() -> Changes:
    before = _present(_PATCHED)
    with temporarily(before), warnings.catch_warnings():
        import_extra("rl_zoo3", "zoo")
        import_module("rl_zoo3.train")
        return [new for new, old in zip(_present(_PATCHED), before, strict=True) if new[2] is not old[2]]


_ZOO_PATCHES = _import_zoo()


@contextmanager
def confined(changes: Changes) -> Iterator[None]:
    """With the Zoo's patches and `changes`. They, the random generators and torch's settings are then put back."""
    import_extra("rl_zoo3", "zoo")
    cudnn = th.backends.cudnn
    generators, n_threads = (random.getstate(), np.random.get_state()), th.get_num_threads()
    flags = cudnn.deterministic, cudnn.benchmark
    np.random.seed()  # The Zoo draws a missing seed from here, and two calls must not get the same.
    signals = os.environ, "SDL_NO_SIGNAL_HANDLERS", "1"  # An env that renders would swallow SIGTERM.
    try:
        with temporarily([*_ZOO_PATCHES, signals, *changes]), th.random.fork_rng(_gpus_in_use()):
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        cudnn.deterministic, cudnn.benchmark = flags
        if th.get_num_threads() != n_threads:
            th.set_num_threads(n_threads)


def _gpus_in_use() -> range:
    return range(th.cuda.device_count() if th.cuda.is_initialized() else 0)
