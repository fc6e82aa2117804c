"""Action masks in sb3-contrib's flat layout, and what a model remembers of them."""

from typing import Any

import numpy as np
from gymnasium import spaces

#: An env's method; and the key in its `info`, or in its Dict observation.
METHOD, KEY = "action_masks", "action_mask"


def choice_sizes(space: spaces.Space) -> list[int]:
    """A mask has this many entries for each choice in an action. Empty if the actions cannot be masked."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def as_masks(masks: Any, n_rows: int, sizes: list[int]) -> np.ndarray:
    """`[n_rows, sum(sizes)]` booleans, with a legal option for each choice of each row."""
    width = sum(sizes)
    try:
        array = np.array(masks, dtype=bool)
    except ValueError:  # Gymnasium's layout, with one array for each choice.
        array = np.array([np.hstack(row) for row in (masks if np.ndim(masks[0][0]) else [masks])], dtype=bool)
    if array.size != n_rows * width or (array.shape[-1:] != (width,) and len(sizes) == 1):
        raise ValueError(f"Expected {n_rows} action mask(s) of length {width}, but got the shape {array.shape}")
    array = array.reshape(n_rows, width)
    playable = np.logical_or.reduceat(array, np.cumsum([0, *sizes[:-1]]) if len(sizes) > 1 else [0], axis=1)
    if np.count_nonzero(playable) < playable.size:
        raise ValueError(f"The action mask leaves no legal action (in row {playable.all(1).argmin()} of {n_rows})")
    return array


def has_mask_key(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and KEY in space.spaces


def masks_in(observations: dict[str, np.ndarray], n_rows: int, sizes: list[int]) -> np.ndarray:
    """A `VecNormalize` leaves the legal entries positive, and a `VecFrameStack` puts the newest last."""
    return as_masks(np.reshape(observations[KEY], (n_rows, -1))[:, -sum(sizes) :] > 0, n_rows, sizes)


class MaskMemory:
    """Whether training met an illegal action and, for Discrete observations, the mask that each state had."""

    def __init__(self, observation_space: spaces.Space) -> None:
        self.by_state = isinstance(observation_space, spaces.Discrete)
        self.met_illegal = False
        #: Packed as bytes; None for a state whose mask has varied.
        self.states: dict[int, bytes | None] = {}

    def note(self, observations: Any, masks: np.ndarray) -> None:
        self.met_illegal = self.met_illegal or not masks.all()
        for state, mask in zip(observations.tolist(), masks, strict=True) if self.by_state else ():
            if self.states.setdefault(state, packed := mask.tobytes()) != packed:
                self.states[state] = None

    def merge(self, other: "MaskMemory") -> None:
        self.met_illegal |= other.met_illegal
        self.states |= {
            state: one if self.states.get(state, one) == one else None for state, one in other.states.items()
        }

    def recall(self, observations: Any) -> np.ndarray | None:
        if not self.met_illegal:
            return None
        states = observations.tolist() if self.by_state else []
        masks: list[Any] = [self.states.get(state) for state in states]
        if not self.by_state or None in masks:
            where = f" It knows no fixed mask for the state {states[masks.index(None)]}." if self.by_state else ""
            raise ValueError(
                f"This model was trained with action masks, and needs one to act.{where} Pass action_masks= to "
                "predict(), or evaluate with sb3_ext.evaluate_policy. To act without masks, set use_masks=False."
            )
        return np.frombuffer(b"".join(masks), bool).reshape(len(masks), -1).copy()
