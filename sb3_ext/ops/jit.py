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
