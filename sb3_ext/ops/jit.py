"""The decorators for compiled loops. Machine code is cached on disk, so only the first run pays for it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, error_model="numpy")(function))


def vectorized(function: Function) -> Function:
    """Like `compiled`, but sums may be reordered to use SIMD. NaN and infinity keep their meaning."""
    return cast(
        Function, numba.njit(cache=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})(function)
    )


def inlined(function: Function) -> Function:
    """For innermost loops, which allocate nothing. Counting references to their arrays would cost more than the work."""
    return cast(Function, numba.njit(cache=True, error_model="numpy", _nrt=False, forceinline=True)(function))
