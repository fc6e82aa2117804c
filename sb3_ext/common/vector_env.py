"""Any Gymnasium `VectorEnv` as an SB3 `VecEnv`, stepped as whole arrays."""

import time
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from sb3_ext.common.masks import KEY, METHOD
from sb3_ext.common.sb3_internals import FINAL_MASK
from tabular_envs import FiniteMDPVectorEnv


def _each(function: Any, *batches: Any) -> Any:
    """On the arrays of observations of any space."""
    if isinstance(batches[0], dict):
        return {key: _each(function, *(batch[key] for batch in batches)) for key in batches[0]}
    if isinstance(batches[0], tuple):
        return tuple(_each(function, *parts) for parts in zip(*batches, strict=True))
    return function(*batches)


def _info_of(arrays: dict[str, Any], index: int) -> dict[str, Any]:
    """One env's entries in a vector env's `info`, where `_key` says which envs have `key`."""
    info = {}
    for key, value in arrays.items():
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in arrays
        if not is_flag and (f"_{key}" not in arrays or arrays[f"_{key}"][index]):
            if isinstance(value, dict):
                info[key] = _info_of(value, index)
            else:
                info[key] = deepcopy(value[index]) if np.ndim(value) and index < len(value) else value
    return info


class Infos(Sequence):
    """SB3's list of infos. Each is made when it is first read."""

    def __init__(self, arrays: dict[str, Any], n_envs: int) -> None:
        self._arrays, self._indices, self._made = arrays, range(n_envs), dict[int, dict[str, Any]]()

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in self._indices[index]]
        if (index := self._indices[index]) not in self._made:
            self._made[index] = _info_of(self._arrays, index) | {"TimeLimit.truncated": False}
        return self._made[index]

    def __setitem__(self, index: int, info: dict[str, Any]) -> None:
        self._made[self._indices[index]] = info


class GymVecEnv(VecEnv):
    """Agents wrap a `VectorEnv` in this by themselves. Use it where SB3 wants a `VecEnv`, as `EvalCallback` does.

    It reports episodes as `Monitor` does. Under next-step autoreset, an env that cannot be reset by itself takes a
    *filler* step after each episode, which ignores its action. Our agents neither count those nor learn from them.
    """

    def __init__(self, vector: VectorEnv) -> None:
        vector = vector.env if type(vector) is DictInfoToList else vector
        if getattr(vector, "is_async", False):
            raise ValueError("An EnvPool must step all of its envs at once. Leave out its batch_size.")
        self.vector: Any = vector
        base: Any = getattr(vector, "unwrapped", vector)
        # Gymnasium's own vector envs may share one metadata dict, so theirs can be another's.
        mode = getattr(base, "autoreset_mode", None) or vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(mode)
        self._base: Any = base
        resets_some = type(vector) in (SyncVectorEnv, AsyncVectorEnv, FiniteMDPVectorEnv)
        self.has_filler_steps = self._mode is AutoresetMode.NEXT_STEP and not resets_some
        self._has_sub_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        #: True for the envs whose last step was a filler; None if there were none.
        self.fillers: np.ndarray | None = None
        #: Of the present states; None if the env has none.
        self.masks: Any = None
        #: Of each env's episode so far.
        self.returns, self.lengths = np.zeros(vector.num_envs), np.zeros(vector.num_envs, np.int64)
        self._began = time.time()
        super().__init__(vector.num_envs, vector.single_observation_space, vector.single_action_space)
        self.metadata = vector.metadata
        self._owner = next((one for one in (vector, base) if hasattr(one, METHOD)), None)
        self._asks_sub_envs = self._has_sub_envs and self.has_attr(METHOD)

    def _read_masks(self, info: dict[str, Any]) -> Any:
        if self._owner is not None and type(self._owner) is not FiniteMDPVectorEnv:
            return np.array(getattr(self._owner, METHOD)())
        if not (self._asks_sub_envs or KEY in info):
            return None
        masks = self._base.call(METHOD) if self._asks_sub_envs else info[KEY]
        if isinstance(masks, np.ndarray) and masks.dtype != object:
            return masks.copy()
        # Each env's may be a list, or a tuple of arrays. A terminal state need have none.
        width = max(np.hstack(mask).size for mask in masks if mask is not None)
        return np.array([np.ones(width, bool) if mask is None else np.hstack(mask) for mask in masks])

    def _reset_vector(self) -> tuple[Any, dict[str, Any]]:
        options = {"options": self._options[0]} if self._options[0] else {}
        return self.vector.reset(**options | ({} if self._seeds[0] is None else {"seed": self._seeds[0]}))

    def reset(self) -> Any:
        observations, info = self._reset_vector()
        self.returns[:], self.lengths[:], self.fillers, self._resting = 0, 0, None, None
        self.reset_infos = [_info_of(info, index) for index in range(self.num_envs)]
        self.masks, self._observations = self._read_masks(info), _each(np.array, observations)
        self._reset_seeds()
        self._reset_options()
        return self._observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, info = self.vector.step(self._actions)
        observations, infos, earlier_masks = _each(np.array, observations), Infos(info, self.num_envs), self.masks
        dones, rewards = np.logical_or(terminated, truncated), np.array(rewards, np.float64)
        self.fillers, self._resting = self._resting, None
        self.returns += rewards
        self.lengths += 1
        if self.fillers is not None:
            self.returns[self.fillers] = self.lengths[self.fillers] = 0
        if earlier_masks is not None:
            self.masks = earlier_masks.copy() if (masks := self._read_masks(info)) is None else masks
        if len(ended := dones.nonzero()[0]):
            for index in ended.tolist():
                self._describe_end(infos[index], index, observations, not terminated[index])
            self.returns[ended] = self.lengths[ended] = 0
            if self.has_filler_steps:  # A terminal state may be no valid input, so the one before stands in.
                self._resting = dones.copy()
                self._put(ended, observations, self._observations, earlier_masks)
            elif self._mode is not AutoresetMode.SAME_STEP:
                firsts, info = self.vector.reset(options={"reset_mask": dones.copy()})
                self._put(ended, observations, firsts, None if earlier_masks is None else self._read_masks(info))
                for index in ended.tolist():
                    self.reset_infos[index] = _info_of(info, index)
        self._observations = observations
        return observations, rewards.astype(np.float32), dones, infos

    def _put(self, rows: np.ndarray, observations: Any, others: Any, masks: np.ndarray | None) -> None:
        _each(lambda part, other: part.__setitem__(rows, np.asarray(other)[rows]), observations, others)
        if masks is not None:
            self.masks[rows] = masks[rows]

    def _describe_end(self, info: dict[str, Any], index: int, observations: Any, timed_out: bool) -> None:
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise ValueError("Under same-step autoreset, a vector env must give info['final_obs'] at each end")
            final, last_info = info.pop("final_obs"), info.pop("final_info", {})
            self.reset_infos[index] = {key: info.pop(key) for key in list(info) if key != "episode"}
            info |= last_info
        else:
            final = _each(lambda part: part[index].copy(), observations)
            if timed_out and self.masks is not None and (KEY not in info or self._asks_sub_envs):
                info[FINAL_MASK] = self.masks[index].copy()
        info["terminal_observation"], info["TimeLimit.truncated"] = final, timed_out
        # A wrapper that records episodes knows their rewards before any scaling. But Gymnasium's starts all its counts
        # anew when one env is reset.
        if not (isinstance(recorded := info.get("episode"), dict) and recorded.get("l", 0) >= self.lengths[index]):
            seconds = round(time.time() - self._began, 6)
            info["episode"] = {"r": round(self.returns.item(index), 6), "l": self.lengths.item(index), "t": seconds}

    def close(self) -> None:
        self.vector.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.vector.render() if self.render_mode == "rgb_array" else [None] * self.num_envs

    def _call(self, indices: VecEnvIndices, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        chosen = list(self._get_indices(indices))
        if isinstance(self._base, SyncVectorEnv):
            return [self._base.envs[index].get_wrapper_attr(name)(*args, **kwargs) for index in chosen]
        if chosen != list(range(self.num_envs)):
            raise ValueError(f"{type(self._base).__name__} cannot act on some of its envs alone")
        if self._has_sub_envs:
            return list(self._base.call(name, *args, **kwargs))
        return [getattr(self._base, name)(*args, **kwargs)] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if not self._has_sub_envs or attr_name == "render_mode":
            values = [getattr(self._base, attr_name, *[None] * (attr_name == "render_mode"))] * self.num_envs
        elif all(self._call(None, "has_wrapper_attr", attr_name)):  # An error would end a worker process.
            values = self._call(None, "get_wrapper_attr", attr_name)
        else:
            raise AttributeError(f"The envs have no {attr_name}")
        return [values[index] for index in self._get_indices(indices)]

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == METHOD and self.masks is not None:
            return True
        return (
            all(self._call(None, "has_wrapper_attr", attr_name)) if self._has_sub_envs else super().has_attr(attr_name)
        )

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call(indices, "set_wrapper_attr" if self._has_sub_envs else "__setattr__", attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == METHOD and self.masks is not None:
            return list(self.masks[list(self._get_indices(indices))])
        return self._call(indices, method_name, *args, **kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]


def is_vector_env(env: Any) -> bool:
    """EnvPool's have the interface without the base class."""
    return isinstance(env, VectorEnv) or (hasattr(env, "single_action_space") and not isinstance(env, VecEnv))
