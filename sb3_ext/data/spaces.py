"""The spaces that a log implies, for an agent that has no env."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_ext.common.masks import KEY
from sb3_ext.common.observations import join
from sb3_ext.data.demonstrations import Demonstrations

#: Whole numbers beyond this are quantities, and not the numbers of states or actions.
LARGEST_INDEX = 10_000


def _are_indices(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= LARGEST_INDEX and (values == np.rint(values)).all())


def _observed(values: Any) -> spaces.Space:
    if isinstance(values, dict):
        masks = {KEY: spaces.MultiBinary(values[KEY][0].size)} if KEY in values else {}
        return spaces.Dict({key: _observed(part) for key, part in values.items()} | masks)
    if values.ndim == 1 and _are_indices(values):
        return spaces.Discrete(int(values.max()) + 1)
    if values.ndim == 4 and values.dtype == np.uint8 and values.max() > 1:
        return spaces.Box(0, 255, values.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, values.shape[1:] or (1,), np.float32)


def implied_observation_space(log: Demonstrations) -> spaces.Space:
    return _observed(join([episode.observations for episode in log], np.concatenate))


def implied_action_space(log: Demonstrations, may_be_box: bool = True) -> spaces.Space:
    """Discrete actions go up to the highest that the log has or masks. A Box has the range of the logged actions."""
    actions, first = np.concatenate([episode.actions for episode in log]), log[0]
    is_float = actions.dtype.kind == "f"
    if may_be_box and is_float and (actions.ndim > 1 or not _are_indices(actions)):
        actions = actions.reshape(len(actions), *actions.shape[1:] or (1,)).astype(np.float32)
        return spaces.Box(actions.min(0), actions.max(0))
    if not _are_indices(actions):
        raise ValueError(
            f"The log's actions, from {actions.min():g} to {actions.max():g}, are not numbered 0, 1, 2 and so on. "
            "Number them so" + (", or pass a Box as action_space=." if may_be_box else ".")
        )
    sizes = actions.reshape(len(actions), -1).max(0).astype(np.int64) + 1
    if len(sizes) > 1:
        return spaces.MultiDiscrete(sizes)
    masks = first.observations.get(KEY) if isinstance(first.observations, dict) else None
    masks = masks if first.action_masks is None else first.action_masks
    return spaces.Discrete(sizes[0] if masks is None else masks[0].size)


def can_observe(ours: Any, theirs: Any) -> bool:
    """Whether a network for one space reads every observation of another as it would a logged one."""
    if isinstance(ours, spaces.Dict):
        alike = isinstance(theirs, spaces.Dict) and ours.keys() == theirs.keys()
        return alike and all(can_observe(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, spaces.Discrete):
        return isinstance(theirs, spaces.Discrete) and theirs.start == 0 and bool(theirs.n <= ours.n)
    if isinstance(ours, spaces.Box | spaces.MultiBinary):
        return ours.shape == theirs.shape and (is_image_space(theirs) or not is_image_space(ours))
    return bool(ours == theirs)


def can_act(ours: Any, theirs: Any) -> bool:
    """Whether every action of one space is one of another, and masks have the same layout in both."""
    if isinstance(ours, spaces.Box):
        alike = isinstance(theirs, spaces.Box) and ours.shape == theirs.shape
        return alike and bool((theirs.low <= ours.low).all() and (ours.high <= theirs.high).all())
    return bool(ours == theirs)
