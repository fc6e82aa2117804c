"""Telling the libraries' own code from a user's, however it got there: by subclass, or by patching class or object."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

_LIBRARIES = "torch", "stable_baselines3", "sb3_ext"


@lru_cache(1024)
def _from_libraries(function: Any) -> bool:
    # `functools.wraps` copies a function's names, but not its globals.
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home.partition(".")[0] in _LIBRARIES and (inner is None or _from_libraries(inner))


def is_stock(owner: Any, method: str) -> bool:
    function = getattr(getattr(owner, method), "__func__", None)
    return function is not None and _from_libraries(function) and method not in vars(owner)


def is_library_module(module: Any) -> bool:
    return type(module).__module__.partition(".")[0] in _LIBRARIES


def overridden(owner: Any, methods: Iterable[str]) -> list[str]:
    """Those of `methods` that `owner` has, and that are a user's."""
    return [method for method in methods if hasattr(owner, method) and not is_stock(owner, method)]
