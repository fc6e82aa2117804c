"""Playing episodes to record them."""

from collections.abc import Iterator
from copy import deepcopy
from inspect import signature
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_ext.common.legacy_masks import MaskTracker
from sb3_ext.common.observations import select


def _row(observations: Any, index: int) -> Any:
    """One env's observation. A `VecEnv` gives a Tuple as a batch for each part."""
    if isinstance(observations, tuple):
        return tuple(part[index] for part in observations)
    return select(observations, index)


class Recording:
    """The fields of an `Episode`, growing by a step at a time."""

    def __init__(self, observation: Any, mask: np.ndarray | None = None) -> None:
        self.observations, self.action_masks = [deepcopy(observation)], None if mask is None else [mask]
        self.actions: list[Any] = []
        self.rewards: list[float] = []
        self.terminations: list[bool] = []
        self.truncations: list[bool] = []

    def add(
        self, action: Any, reward: Any, observation: Any, terminated: bool, truncated: bool, mask: Any = None
    ) -> None:
        self.actions.append(np.array(action))
        self.rewards.append(float(reward))
        self.observations.append(deepcopy(observation))
        self.terminations.append(terminated)
        self.truncations.append(truncated)
        if self.action_masks is not None:
            self.action_masks.append(mask)


class Player:
    """One way to call an SB3 model, a recurrent or maskable one, or a plain function of one observation."""

    def __init__(self, policy: Any, deterministic: bool) -> None:
        if not hasattr(policy, "predict") and not callable(policy):
            raise TypeError(f"policy must have SB3's predict() or be a function of an observation, not {policy!r}")
        self._policy, self._deterministic, self._state = policy, deterministic, None
        self._accepted = signature(policy.predict).parameters if hasattr(policy, "predict") else None

    def __call__(self, observations: Any, starts: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if self._accepted is None:
            return np.array([np.array(self._policy(_row(observations, index))) for index in range(len(starts))])
        offered = {
            "state": self._state,
            "episode_start": starts,
            "deterministic": self._deterministic,
            "action_masks": masks,
        }
        options = {name: value for name, value in offered.items() if name in self._accepted}
        actions, self._state = self._policy.predict(observations, **options)
        return actions


class _KeepTruncation(gym.Wrapper):
    """A `VecEnv` forgets that a time limit was reached if the episode terminated on the same step."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {**info, "truncated": truncated}


def play(
    policy: Any, env: gym.Env | VecEnv, n_episodes: int, seed: int | None, deterministic: bool, max_episode_steps: int
) -> Iterator[Recording]:
    """The first `n_episodes` episodes to start, with raw observations and rewards even under `VecNormalize`."""
    envs = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: _KeepTruncation(env)])
    normalizer, player = unwrap_vec_normalize(envs), Player(policy, deterministic)
    if seed is not None:
        envs.seed(seed)

    def raw(observations: Any) -> Any:
        return observations if normalizer is None else normalizer.get_original_obs()

    while n_episodes:  # Goes round again only if every env's episode was cut.
        observations, dones = envs.reset(), np.ones(envs.num_envs, bool)
        space = envs.action_space
        tracker = MaskTracker(envs, int(space.n)) if isinstance(space, gym.spaces.Discrete) else None
        playing: dict[int, Recording] = {}
        while True:
            masks = None if tracker is None else tracker.current
            for index in dones.nonzero()[0][:n_episodes]:
                playing[index] = Recording(_row(raw(observations), index), None if masks is None else masks[index])
                n_episodes -= 1
            if not playing:
                break
            actions = player(observations, dones, masks)
            observations, rewards, dones, infos = envs.step(actions)
            rewards = rewards if normalizer is None else normalizer.get_original_reward()
            reached_masks = (
                [None] * len(dones) if tracker is None or masks is None else tracker.advance(dones, infos)[0]
            )
            for index, episode in list(playing.items()):
                reached = _row(raw(observations), index)
                if dones[index]:
                    final = infos[index]["terminal_observation"]
                    reached = _like(reached, final if normalizer is None else normalizer.unnormalize_obs(final))
                terminated = dones[index] and not infos[index].get("TimeLimit.truncated", False)
                over = dones[index] or len(episode.actions) + 1 >= max_episode_steps
                truncated = over and (not terminated or infos[index].get("truncated", False))
                episode.add(actions[index], rewards[index], reached, terminated, truncated, reached_masks[index])
                if over:
                    yield playing.pop(index)


def _like(example: Any, observation: Any) -> Any:
    """A final observation comes as the env made it, not in the space's dtype."""
    if isinstance(example, dict):
        return {key: _like(part, observation[key]) for key, part in example.items()}
    if isinstance(example, tuple):
        return tuple(map(_like, example, observation))
    return np.asarray(observation, example.dtype)
