"""Solving for the natural gradient, and the length of its step (Kakade 2001)."""

import math

import numpy as np
import scipy.linalg

from sb3_ext.ops.distributions import LinearMap
from sb3_ext.ops.jit import vectorized


@vectorized
def inner(first: np.ndarray, second: np.ndarray) -> float:
    """The dot product in double precision, without waking BLAS threads that would compete with torch's."""
    total = 0.0
    for index in range(len(first)):
        total += np.float64(first[index]) * np.float64(second[index])
    return total


def conjugate_gradient(fisher: LinearMap, gradient: np.ndarray, damping: float, max_steps: int) -> np.ndarray:
    """Approximate x in (F + damping·I) x = gradient, starting from zero."""
    solution = np.zeros(len(gradient))
    residual = direction = gradient.astype(np.float64)
    error = initial_error = inner(residual, residual)
    for _ in range(max_steps):
        # Products are in single precision, so a smaller residual is only noise.
        if error <= 1e-12 * initial_error:
            break
        product = fisher(direction) + damping * direction
        curvature = inner(direction, product)
        if curvature <= 0:
            break
        solution += error / curvature * direction
        residual = residual - error / curvature * product
        error, previous_error = inner(residual, residual), error
        direction = residual + error / previous_error * direction
    return solution


def exact_solve(fisher: np.ndarray, gradient: np.ndarray, damping: float) -> np.ndarray:
    """x in (F + damping·I) x = gradient; without damping F is singular, and x is the shortest solution.

    Only the upper triangle of `fisher` is read, and it is overwritten.
    """
    if damping == 0:
        return scipy.linalg.pinvh(fisher, rtol=1e-10, lower=False) @ gradient
    fisher[np.diag_indices_from(fisher)] += damping
    return scipy.linalg.cho_solve(scipy.linalg.cho_factor(fisher, overwrite_a=True), gradient)


def kl_normalized_step(fisher: LinearMap, direction: np.ndarray, target_kl: float) -> np.ndarray:
    """sqrt(2·target_kl / xᵀFx)·x, whose KL is `target_kl` to second order. Zero if x does not change the policy."""
    length = math.sqrt(inner(direction, direction))
    if length == 0:
        return direction
    unit = direction / length
    curvature = inner(unit, fisher(unit))
    return unit * (0.0 if curvature < 1e-12 else math.sqrt(2 * target_kl / curvature))
