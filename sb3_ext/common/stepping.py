"""Stepping a `VecEnv`, with the one reader of action masks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from sb3_ext.common.masks import KEY, METHOD, as_masks, choice_sizes, has_mask_key, masks_in
from sb3_ext.common.sb3_internals import FINAL_MASK, Results, exact_stepping, prepare_for_fillers
from sb3_ext.common.vector_env import GymVecEnv
from tabular_envs import FiniteMDPEnv, GridEnv


def _mask_method(env: VecEnv) -> Callable[[], Any] | None:
    if callable(own := getattr(env, METHOD, None)):
        return own
    if isinstance(env.unwrapped, GymVecEnv) or not env.has_attr(METHOD):
        return None
    # Our own envs always have the method, even if their model allows everything.
    if not isinstance(env.unwrapped, SubprocVecEnv) or env.has_attr("checked_state"):
        owners: list[Any] = [getattr(method, "__self__", None) for method in env.get_attr(METHOD)]
        if all(type(owner) in (FiniteMDPEnv, GridEnv) and owner.mdp.action_masks is None for owner in owners):
            return None
    return partial(env.env_method, METHOD)


class Stepper:
    """Takes masks from the first that the env has of `action_masks()`, `info["action_mask"]` and the observation's key.

    Call `reset`, or `begin` on envs that are already under way, before `step`.
    """

    def __init__(self, env: VecEnv, use_masks: bool = True) -> None:
        self.env, self._reset, self._base = env, env.reset, env.unwrapped
        self._sizes = choice_sizes(env.action_space) if use_masks else []
        self._method = _mask_method(env) if self._sizes else None
        self._step = exact_stepping(env, METHOD if self._method and self._base.has_attr(METHOD) else None)
        self._vector: Any = self._base if isinstance(self._base, GymVecEnv) else None
        self._step = env.step if env is self._vector else self._step
        self._in_infos = False
        #: True for the envs whose last step only reset them; None if there were none.
        self.fillers: np.ndarray | None = None
        self.observations: Any = None
        #: `[n_envs, width]`, of the present states; None if the env has no masks.
        self.masks: np.ndarray | None = None
        #: Of the states that the last step really reached. All true after a termination.
        self.reached_masks: Any = None
        #: False where that is unknown: at a time limit in a user's own `VecEnv` that has only the method.
        self.reached_known: Any = None

    def reset(self) -> Any:
        self.begin(self._reset())
        return self.observations

    def begin(self, observations: Any, last_masks: np.ndarray | None = None) -> None:
        """:param last_masks: those of a run that is being resumed, when the infos of the last reset are out of date."""
        resets = getattr(self._base, "reset_infos", [{}])  # A user's VecEnv may skip SB3's constructor.
        self._in_infos = bool(self._sizes) and not (self._method or self._vector) and KEY in resets[0]
        self.observations = observations
        self.masks = last_masks if self._in_infos and last_masks is not None else self._read(resets)

    def _read(self, infos: Sequence[dict[str, Any]]) -> np.ndarray | None:
        if self._method is not None:
            return as_masks(self._method(), self.env.num_envs, self._sizes)
        if self._sizes and self._vector is not None and self._vector.masks is not None:
            return as_masks(self._vector.masks, self.env.num_envs, self._sizes)
        if self._in_infos:
            return as_masks([self._from_info(info) for info in infos], self.env.num_envs, self._sizes)
        if self._sizes and has_mask_key(self.env.observation_space):
            return masks_in(self.observations, self.env.num_envs, self._sizes)
        return None

    def _from_info(self, info: dict[str, Any]) -> Any:
        if KEY not in info or not self._in_infos:
            raise ValueError(
                f"The env gives info[{KEY!r}] at some times and not at others. Give it from reset() and from every "
                "step() that does not terminate, or pass use_masks=False."
            )
        return info[KEY]

    def _final_mask(self, info: dict[str, Any]) -> np.ndarray | None:
        """An episode that was cut may have no legal action left. Then nothing is ruled out of its bootstrap."""
        mask = info.get(FINAL_MASK, info.get(KEY))
        if mask is None and isinstance(final := info.get("terminal_observation"), dict) and KEY in final:
            mask = np.ravel(final[KEY])[-sum(self._sizes) :] > 0
        if mask is None:
            return None
        return as_masks(mask, 1, self._sizes)[0] if np.hstack(mask).any() else np.ones(sum(self._sizes), bool)

    def step(self, actions: np.ndarray) -> Results:
        self.observations, _, dones, infos = results = self._step(actions)
        if self._vector is not None:
            self.fillers = self._vector.fillers
            if self.env is not self._vector and self._vector.has_filler_steps:
                prepare_for_fillers(self.env, dones)
        if self.masks is None:
            if self._sizes and infos and KEY in infos[0]:
                self._from_info(infos[0])
            return results
        ended, resets = dones.nonzero()[0].tolist(), self._base.reset_infos if self._in_infos else []
        restarted = ended and self._in_infos
        self.masks = masks = self._read(
            [resets[i] if done else infos[i] for i, done in enumerate(dones)] if restarted else infos
        )
        assert masks is not None
        self.reached_masks, self.reached_known = masks.copy() if ended else masks, np.ones(len(dones), bool)
        for index in ended:
            final = self._final_mask(infos[index]) if infos[index].get("TimeLimit.truncated") else True
            self.reached_masks[index], self.reached_known[index] = True if final is None else final, final is not None
        return results
