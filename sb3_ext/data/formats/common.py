"""What the readers share."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from sb3_ext.common.checks import check_memory
from sb3_ext.common.observations import apply, join, select

MAX_BYTES = 64 * 2**30
Fields = dict[str, Any]


def check_size(n_bytes: int) -> None:
    if n_bytes > MAX_BYTES:
        raise ValueError(f"it holds {n_bytes / 2**30:,.0f} GiB, and the limit is {MAX_BYTES // 2**30} GiB")
    check_memory("it", n_bytes, "Split it into smaller files.")


def require(source: Any, *names: str) -> None:
    for name in names:
        if name not in source:
            raise ValueError(f"{name} is missing")


def _flags(name: str, values: np.ndarray) -> np.ndarray:
    if values.size != len(values) or not np.isin(values, (0, 1)).all():
        raise ValueError(f"{name} must be one true or false value a step")
    return values.reshape(-1).astype(bool)


def _parts(values: Any) -> list[np.ndarray]:
    return list(values.values()) if isinstance(values, dict) else [values]


def unwrap_columns(values: Any) -> Any:
    """Discrete values are often stored as (N, 1)."""
    return apply(lambda part: part[:, 0] if part.shape[1:] == (1,) and part.dtype.kind in "iu" else part, values)


def split_steps(columns: Mapping[str, Any], max_episode_steps: int | None = None) -> Iterator[Fields]:
    """Episodes from N rows of `observations` and `actions` and, where they exist, `rewards`, `terminations`,
    `truncations`, `next_observations`, `starts`, `action_masks`, `next_action_masks` and `probabilities`.

    An episode ends at a flag, before a start, where `next_observations` does not lead to the next row, and with the
    data; and after `max_episode_steps` if no timeout or start is marked. Where the final observation or mask is not
    known, a terminating step repeats its observation and allows every action, since nothing bootstraps from them;
    any other last step is dropped, and its observation and mask become the final ones.
    """
    columns = {name: values for name, values in columns.items() if values is not None}
    size = len(np.atleast_1d(columns["actions"]))
    for name, values in columns.items():
        for part in _parts(values):
            if part.shape[:1] != (size,) or part.dtype.kind not in "biuf":
                raise ValueError(
                    f"{name} must be {size} rows of numbers, like actions, not {part.dtype} of shape {part.shape}"
                )
    terminations, truncations, starts = (
        _flags(name, columns.get(name, np.zeros(size))) for name in ("terminations", "truncations", "starts")
    )
    observations, reached = unwrap_columns(columns["observations"]), columns.get("next_observations")
    actions, rewards = unwrap_columns(columns["actions"]), columns.get("rewards")
    ends = terminations | truncations | np.roll(starts, -1)
    ends[-1:] = True
    if reached is not None:
        reached = unwrap_columns(reached)
        if [part.shape for part in _parts(reached)] != [part.shape for part in _parts(observations)]:
            raise ValueError("next_observations must have the shape of observations")
        for after, before in zip(_parts(reached), _parts(observations), strict=True):
            ends[:-1] |= (after[:-1] != before[1:]).any(axis=tuple(range(1, after.ndim)))

    masks, reached_masks = columns.get("action_masks"), columns.get("next_action_masks")
    if reached_masks is not None and (masks is None or masks.shape != reached_masks.shape):
        raise ValueError("next_action_masks need action_masks of the same shape")
    if max_episode_steps and not (truncations.any() or starts.any()):
        for start, stop in pairwise([0, *(ends.nonzero()[0] + 1).tolist()]):
            ends[start + max_episode_steps - 1 : stop : max_episode_steps] = True

    is_whole = reached is not None and (masks is None or reached_masks is not None)
    for start, stop in pairwise([0, *(ends.nonzero()[0] + 1).tolist()]):
        rows, last = slice(start, stop), slice(stop - 1, stop)
        seen, legal = select(observations, rows), None if masks is None else masks[rows]
        terminated, truncated = terminations[stop - 1], truncations[stop - 1]
        if is_whole or terminated:
            seen = join([seen, select(observations if reached is None else reached, last)], np.concatenate)
            if legal is not None:
                legal = np.r_[legal, np.ones_like(legal[:1]) if reached_masks is None else reached_masks[last]]
        else:
            rows = slice(start, stop - 1)
        if rows.stop > start:
            paid, chances = (
                None if column is None else column[rows] for column in (rewards, columns.get("probabilities"))
            )
            optional = {"action_masks": legal, "probabilities": chances}
            yield episode_fields(seen, actions[rows], paid, terminated, truncated) | optional


def episode_fields(
    observations: Any, actions: np.ndarray, rewards: Any, terminated: Any, truncated: Any = False
) -> Fields:
    """An episode that did not terminate counts as truncated."""
    flags = np.zeros((2, len(actions)), bool)
    flags[0, -1:], flags[1, -1:] = terminated, truncated or not terminated
    return {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "terminations": flags[0],
        "truncations": flags[1],
    }
