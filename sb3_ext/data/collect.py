"""Playing episodes to record them."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, unwrap_vec_normalize

from sb3_ext.common.grid_vec_env import as_vec_env
from sb3_ext.common.stepping import Stepper
from sb3_ext.data.players import Player, row


class Recording:
    """The fields of an `Episode`, growing by a step at a time."""

    def __init__(self, observation: Any, mask: np.ndarray | None) -> None:
        self.observations, self.action_masks = [deepcopy(observation)], None if mask is None else [mask]
        self.actions: list[Any] = []
        self.rewards: list[float] = []
        self.terminations: list[bool] = []
        self.truncations: list[bool] = []
        self._chances: list[float | None] = []

    def add_choice(self, action: Any, chance: float | None) -> None:
        self.actions.append(np.array(action))
        self._chances.append(chance)

    def add_result(self, reward: Any, observation: Any, terminated: bool, truncated: bool, mask: Any) -> None:
        self.rewards.append(float(reward))
        self.observations.append(deepcopy(observation))
        self.terminations.append(terminated)
        self.truncations.append(truncated)
        if self.action_masks is not None:
            self.action_masks.append(mask)

    @property
    def probabilities(self) -> list[Any] | None:
        return None if None in self._chances else self._chances


class _KeepTruncation(gym.Wrapper):
    """A `VecEnv` forgets that a time limit was reached if the episode terminated on the same step."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, {**info, "truncated": truncated}


def play(
    policy: Any,
    env: gym.Env | VecEnv | gym.vector.VectorEnv,
    n_episodes: int,
    seed: int | None,
    deterministic: bool = True,
    max_episode_steps: float = np.inf,
    use_masks: bool = True,
) -> Iterator[Recording]:
    """The first `n_episodes` episodes to start, with raw observations and rewards even under `VecNormalize`."""
    given = as_vec_env(env)
    envs = given if isinstance(given, VecEnv) else DummyVecEnv([lambda: _KeepTruncation(given)])
    has_filler_steps = getattr(envs.unwrapped, "has_filler_steps", False)
    normalizer, player = unwrap_vec_normalize(envs), Player(policy, envs.action_space, deterministic)
    stepper = Stepper(envs, use_masks and getattr(policy, "use_masks", True))
    if seed is not None:
        envs.seed(seed)

    def raw() -> Any:
        return stepper.observations if normalizer is None else normalizer.get_original_obs()

    while n_episodes:  # Goes round again only if every env's episode was cut.
        stepper.reset()
        starts = np.ones(envs.num_envs, bool)
        playing: dict[int, Recording] = {}
        while True:
            masks = stepper.masks
            for index in starts.nonzero()[0][:n_episodes]:
                playing[index] = Recording(row(raw(), index), None if masks is None else masks[index].copy())
                n_episodes -= 1
            if not playing:
                break
            actions, chances = player(stepper.observations, starts, masks)
            for index, episode in playing.items():
                episode.add_choice(actions[index], None if chances is None else chances[index])
            _, rewards, dones, infos = stepper.step(actions)
            starts = dones & (not has_filler_steps) if stepper.fillers is None else stepper.fillers
            observations, rewards = raw(), rewards if normalizer is None else normalizer.get_original_reward()
            for index, episode in list(playing.items()):
                reached = row(observations, index)
                if dones[index]:
                    final = infos[index]["terminal_observation"]
                    reached = _like(reached, final if normalizer is None else normalizer.unnormalize_obs(final))
                terminated = dones[index] and not infos[index].get("TimeLimit.truncated", False)
                over = dones[index] or len(episode.actions) >= max_episode_steps
                truncated = over and (not terminated or infos[index].get("truncated", False))
                mask = None if masks is None else stepper.reached_masks[index].copy()
                episode.add_result(rewards[index], reached, terminated, truncated, mask)
                if over:
                    yield playing.pop(index)


def _like(example: Any, observation: Any) -> Any:
    """A final observation comes as the env made it, not in the space's dtype."""
    if isinstance(example, dict):
        return {key: _like(part, observation[key]) for key, part in example.items()}
    if isinstance(example, tuple):
        return tuple(map(_like, example, observation))
    return np.asarray(observation, example.dtype)
