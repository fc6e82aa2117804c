"""The decorators for compiled loops. Machine code is cached on disk, so only the first run pays for it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def _compile(function: Function, **options: Any) -> Function:
    return cast(Function, numba.njit(cache=True, error_model="numpy", **options)(function))


def compiled(function: Function) -> Function:
    return _compile(function)


def vectorized(function: Function) -> Function:
    """Like `compiled`, but sums may be reordered to use SIMD. NaN and infinity keep their meaning."""
    return _compile(function, fastmath={"reassoc", "contract", "nsz"})


def inlined(function: Function) -> Function:
    """For innermost loops that allocate nothing, where counting references would cost more than the work."""
    return _compile(function, _nrt=False, forceinline=True)
