"""The decorators for compiled loops. Machine code is cached on disk, so only the first run pays for it.

Plain loops and `np.empty` compile more quickly than array expressions, reductions and `np.zeros`.
"""

from tabular_envs.jit import Function, jit


def compiled(function: Function) -> Function:
    return jit(function, error_model="numpy", no_cfunc_wrapper=True)


def vectorized(function: Function) -> Function:
    """Like `compiled`, but sums may be reordered to use SIMD. NaN and infinity keep their meaning."""
    return jit(function, error_model="numpy", no_cfunc_wrapper=True, fastmath={"reassoc", "contract", "nsz"})


def inlined(function: Function) -> Function:
    """For innermost loops that allocate nothing, where counting references would cost more than the work."""
    return jit(function, error_model="numpy", _nrt=False, forceinline=True)


def internal(function: Function) -> Function:
    """Like `inlined`, for what only compiled code calls. Having no way in from Python makes it quicker to compile."""
    return jit(
        function, error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
    )
