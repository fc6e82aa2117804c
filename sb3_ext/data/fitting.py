"""Recorded values, in the shapes and dtypes of an env's spaces."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.data.episode import Episode

T = TypeVar("T")


def _bounds(space: spaces.Space) -> tuple[Any, Any]:
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    return (space.low, space.high) if isinstance(space, spaces.Box) else (0, 1)


def fit(name: str, values: Any, space: spaces.Space, strict: bool = False) -> Any:
    """A batch of `values` in the shape and dtype of `space`, or an error. A Tuple's is a tuple of batches.

    :param strict: refuse every float past the bounds. Real envs stray a little, so otherwise only a miss by more than
        the range is refused.
    """
    if isinstance(space, spaces.Tuple):
        parts = list(values.values() if isinstance(values, dict) else values.swapaxes(0, 1) if values.ndim > 1 else [])
        if len(parts) != len(space):
            raise ValueError(f"{name} have {len(parts) or 'no'} parts, but the env's space is {space}")
        return tuple(fit(f"{name}[{index}]", part, space[index], strict) for index, part in enumerate(parts))
    if isinstance(space, spaces.Dict):
        if not isinstance(values, dict) or values.keys() != space.keys():
            found = f"the keys {sorted(values)}" if isinstance(values, dict) else "no keys"
            raise ValueError(f"{name} have {found}, but the env's have {sorted(space.keys())}")
        return {key: fit(f"{name}[{key!r}]", values[key], part, strict) for key, part in space.items()}
    if isinstance(values, dict):
        raise ValueError(f"{name} are dicts, but the env's space is {space}")

    shape = space.shape or ()
    if is_image_space(space) and values.shape[1:] != shape:  # SB3 puts the channels first.
        if values.shape[1:] == (*shape[1:], shape[0]):
            values = values.transpose(0, 3, 1, 2)
        elif values.shape[1:] == (shape[2], *shape[:2]):
            values = values.transpose(0, 2, 3, 1)
    if values.shape[1:] != shape and not {values.shape[1:], shape} <= {(), (1,)}:
        raise ValueError(f"{name} have the shape {values.shape[1:]}, but the env's space is {space}")
    values = values.reshape(len(values), *shape)

    low, high = _bounds(space)
    if np.dtype(space.dtype).kind == "f":
        values = values.astype(space.dtype, copy=False)
        reach = 0 if strict else np.asarray(high, np.float64) - low
        wrong = (values < low - reach) | (values > high + reach)
    else:
        wrong = (values < low) | (values > high)
        if values.dtype.kind == "f":
            wrong |= values != np.rint(values)
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        raise ValueError(f"{name} hold {values[place]!s} at step {place[0]}, outside the env's space {space}")
    return values.astype(space.dtype, copy=False)


def fit_each(episodes: Sequence[Episode], function: Callable[[Episode], T]) -> list[T]:
    """`function` of every episode, with an error that names the first one that does not fit."""
    results = []
    for index, episode in enumerate(episodes):
        try:
            results.append(function(episode))
        except ValueError as error:
            raise ValueError(f"The demonstrations do not fit the env: episode {index}: {error}") from None
    return results
