"""ε and the learning rate, each constant for a stage at a time, so that both loops see the same values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sb3_ext.common.checks import check_number

#: From a timestep, the value there and the timestep at which it may change.
Staged = Callable[[int], tuple[float, float]]
#: A function of the remaining progress is sampled at this many points of a call of `learn`.
N_STAGES = 256


def constant(value: float) -> Staged:
    return lambda _: (float(value), math.inf)


def stride(start: int, total: int) -> int:
    return max(math.ceil((total - start) / N_STAGES), 1)


def by_progress(name: str, schedule: Callable[[float], float], start: int, total: int) -> Staged:
    """:param schedule: a function of the remaining progress of the call from `start` to `total`."""
    length = stride(start, total)

    def staged(now: int) -> tuple[float, float]:
        began = now - (now - start) % length
        value = float(schedule(max(1 - began / max(total, 1), 0.0)))
        check_number(name, value, 0, 1)
        return value, began + length

    return staged


def by_timesteps(first: float, last: float, n_steps: int) -> Staged:
    """From `first` to `last` over `n_steps`, as 1/√t, however they are split among calls of `learn`."""

    def staged(timestep: int) -> tuple[float, float]:
        length = 1 << max(timestep.bit_length() - 4, 7)
        began = timestep - timestep % length
        left = (1 / math.sqrt(1 + 99 * began / n_steps) - 0.1) / 0.9
        return (last + (first - last) * left, began + length) if left > 0 else (float(last), math.inf)

    return constant(last) if first == last else staged


def linear(first: float, last: float, fraction: float, reached: float | None) -> Any:
    """SB3's schedule of ε, except that a resumed run does not climb back above the value that it had `reached`."""
    low, high = sorted([first if reached is None else reached, last])

    def schedule(progress_remaining: float) -> float:
        done = 1 - progress_remaining
        return min(max(last if done >= fraction else first + (last - first) * done / fraction, low), high)

    return last if low == high else schedule


def stages(epsilon: Staged, rate: Staged, timestep: int, n_steps: int, n_envs: int) -> np.ndarray:
    """The next `n_steps` steps of each env, as rows of a number of steps, their ε and their learning rate."""
    rows = []
    while n_steps > 0:
        (value, end), (other, other_end) = epsilon(timestep), rate(timestep)
        length = math.ceil(min((min(end, other_end) - timestep) / n_envs, n_steps))
        rows.append((length, value, other))
        timestep, n_steps = timestep + length * n_envs, n_steps - length
    return np.array(rows, np.float64)
