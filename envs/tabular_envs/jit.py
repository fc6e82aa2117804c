"""`numba.njit` with a cache on disk that is never stale, heals when damaged, and is skipped where it cannot be had.

Numba's own cache looks only at the function's file, though what the function calls and reads is compiled into it.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import FunctionType
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, serialize, types
from numba.core.dispatcher import Dispatcher

from tabular_envs.fingerprint import Fingerprints

Function = TypeVar("Function", bound=Callable[..., Any])

#: Entries that edits have outdated pile up, so a function's cache starts afresh at this many.
MAX_ENTRIES = 64


def _release(package: str) -> str | None:
    if package in sys.stdlib_module_names:
        return sys.version
    return sys.modules[package].__version__ if package in ("numba", "numpy") else None


def _stand_in(value: Any) -> Any:
    if isinstance(value, types.Dispatcher):
        raise TypeError("Code that takes a function as an argument holds for this process only")
    if isinstance(value, types.BaseTuple):
        return getattr(value, "instance_class", None), *cast(Any, value)
    if isinstance(value, type) and hasattr(value, "_fields"):
        return value.__module__, value.__qualname__, value._fields, getattr(value, "_field_defaults", None)
    return str(value) if isinstance(value, types.Type) else value


class _Locations(caching.CompileResultCacheImpl):
    """`NUMBA_CACHE_DIR`, then `__pycache__`, then the user's cache folder, which without a home would be `./~`."""

    # By place, since Numba has renamed these classes.
    _locator_classes = caching.CacheImpl._locator_classes[: 2 if os.path.expanduser("~") == "~" else 3]


class _Store(caching.FunctionCache):
    _impl_class = _Locations


class _Cache(caching.NullCache):
    """A cache only saves time, so whatever goes wrong with it means compiling again."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._name = dispatcher, dispatcher.py_func.__qualname__

    @cached_property
    def _store(self) -> Any:
        return _Store(self._dispatcher.py_func)

    @property
    def cache_path(self) -> str | None:
        with suppress(RuntimeError, OSError):
            return self._store.cache_path
        return None

    def _key(self, signature: Any, codegen: Any) -> str:
        settings = numba.__version__, vars(numba.config)["BOUNDSCHECK"], codegen.magic_tuple()
        return Fingerprints(_release, _stand_in).of((self._dispatcher, tuple(signature), settings))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        with suppress(Exception):
            files, key = self._store._cache_file, self._key(sig, target_context.codegen())
            if "<" in self._name:
                # Symbols take the function's name. Closures cached by two processes would run each other's code.
                self._dispatcher.py_func.__qualname__ = f"{self._name}_{key[:12]}"
            checksum, code = files.load(key)
            # Damaged machine code would crash, and an index can point at what another process wrote.
            if checksum == hashlib.sha256(key.encode() + code).digest():
                return self._store._impl.rebuild(target_context, pickle.loads(code))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        with suppress(Exception):
            if cres.library.has_dynamic_globals or cres.lifted:
                return
            files, key = self._store._cache_file, self._key(sig, cres.codegen)
            code = serialize.dumps(self._store._impl.reduce(cres))
            self._store._impl.locator.ensure_cache_path()
            try:
                usable = len(files._load_index()) < MAX_ENTRIES
            except Exception:
                usable = False
            if not usable:
                files.flush()
            files.save(key, (hashlib.sha256(key.encode() + code).digest(), code))


def jit(function: Function, **options: Any) -> Function:
    own = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    own.__annotations__ = function.__annotations__
    dispatcher = numba.njit(**options)(own)  # A copy, since the cache may rename it.
    if isinstance(dispatcher, Dispatcher):  # It is not under NUMBA_DISABLE_JIT.
        cast(Any, dispatcher)._cache = _Cache(dispatcher)
    return cast(Function, dispatcher)
