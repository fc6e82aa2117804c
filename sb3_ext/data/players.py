"""One way to ask any policy for its actions, and for their chances."""

from contextlib import suppress
from inspect import signature
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.common.masks import METHOD, choice_sizes
from sb3_ext.common.observations import select


def row(observations: Any, index: int) -> Any:
    """One observation of a batch. A `VecEnv` gives a Tuple as a batch for each part."""
    if isinstance(observations, tuple):
        return tuple(part[index] for part in observations)
    return select(observations, index)


def _is_users(model: Any, method: str) -> bool:
    home = getattr(getattr(model, method, None), "__module__", "sb3_ext")
    return home.partition(".")[0] not in ("sb3_ext", "stable_baselines3", "sb3_contrib")


class Player:
    """An SB3 model, a recurrent or maskable one, or a plain function of one observation."""

    def __init__(self, policy: Any, action_space: spaces.Space, deterministic: bool) -> None:
        if not hasattr(policy, "predict") and not callable(policy):
            raise TypeError(f"policy must have SB3's predict() or be a function of an observation, not {policy!r}")
        self._policy, self._space, self._deterministic = policy, action_space, deterministic
        self._is_model = hasattr(policy, "predict")
        self._accepted: Any = {}
        with suppress(ValueError):  # A built-in, such as a dict's lookup, has no signature.
            self._accepted = signature(policy.predict if self._is_model else policy).parameters
        self.takes_masks = METHOD in self._accepted
        #: A recurrent model's memory.
        self.state: Any = None

    def __call__(self, observations: Any, starts: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, Any]:
        """The actions, and the chance that each had; None if that is unknown."""
        if not self._is_model:
            answers = [self._ask(row(observations, i), None if masks is None else masks[i]) for i in range(len(starts))]
            actions, chances = zip(*answers, strict=True)
            return np.array(actions), None if None in chances else chances
        actions = self._predict(observations, starts, masks, self._deterministic)
        table = self.chances(observations, np.asarray(actions), masks)
        return actions, None if table is None else table[np.arange(len(table)), self._numbered(actions)]

    def _predict(self, observations: Any, starts: Any, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        offered = {"state": self.state, "episode_start": starts, "deterministic": deterministic, METHOD: masks}
        options = {name: value for name, value in offered.items() if name in self._accepted}
        actions, self.state = self._policy.predict(observations, **options)
        return actions

    def table(self, observations: Any, masks: np.ndarray | None) -> np.ndarray | None:
        """`chances` for unrelated observations. It draws no random numbers, and is None for a model with a memory."""
        actions = self._predict(observations, None, masks, True)
        return self.chances(observations, np.asarray(actions), masks) if self.state is None else None

    def _ask(self, observation: Any, mask: np.ndarray | None) -> tuple[np.ndarray, Any]:
        if self.takes_masks and mask is None and (width := sum(choice_sizes(self._space))):
            mask = np.ones(width, bool)
        options = {METHOD: None if mask is None else mask.copy()} if self.takes_masks else {}
        answer = self._policy(observation, **options)
        is_pair = isinstance(self._space, spaces.Discrete) and isinstance(answer, tuple) and len(answer) == 2
        return (np.array(answer[0]), answer[1]) if is_pair else (np.array(answer), None)

    def _numbered(self, actions: Any) -> np.ndarray:
        return np.ravel(actions).astype(np.int64) - self._space.start  # type: ignore[attr-defined]

    def chances(self, observations: Any, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray | None:
        """`[N, A]`: what a model drew these Discrete actions from, or None if that cannot be told."""
        model, space = self._policy, self._space
        if not isinstance(space, spaces.Discrete) or "deterministic" not in self._accepted:
            return None
        options = {METHOD: masks} if self.takes_masks else {}
        if self._deterministic:
            return self.one_hot(actions)
        strays = _is_users(model, "predict") and not _is_users(model, "action_probabilities")
        if strays or self.state is not None or getattr(model, "noisy", False):
            return None
        if hasattr(model, "action_probabilities"):
            return model.action_probabilities(observations, **options)
        if hasattr(model, "exploration_rate"):
            best = self.one_hot(model.predict(observations, deterministic=True, **options)[0])
            return (1 - model.exploration_rate) * best + model.exploration_rate / space.n
        if not hasattr(policy := getattr(model, "policy", model), "get_distribution"):
            return None
        with th.no_grad():
            holder = policy.get_distribution(policy.obs_to_tensor(observations)[0], **options)
        return holder.distribution.probs.cpu().numpy().astype(np.float64)

    def one_hot(self, actions: Any) -> np.ndarray:
        return (self._numbered(actions)[:, None] == np.arange(self._space.n)).astype(np.float64)  # type: ignore[attr-defined]
