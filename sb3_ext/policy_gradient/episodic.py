"""Collecting whole episodes, without bias, from any number of envs."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.checks import check_count, check_finite
from sb3_ext.common.observations import select
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm


class EpisodicAlgorithm(PolicyGradientAlgorithm):
    """A rollout is the first `n_episodes` episodes to *start*, and at least one from each env.

    Taking the first to end would favour short ones. An env with no episode left to play idles until the others finish:
    a `VecEnv` must step it, but those steps are dropped, and the envs are reset before the next policy acts.
    """

    n_episodes: int
    max_episode_steps: int

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("n_episodes", self.n_episodes)
        check_count("max_episode_steps", self.max_episode_steps)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_playing_since", "_idle_since"]

    def _fill_buffer(self, env: VecEnv, callback: BaseCallback) -> bool:
        buffer = self.rollout_buffer
        self._episodes_to_start = max(self.n_episodes, env.num_envs)
        while self._episodes_to_start:  # Goes round again only if every env's episode was cut.
            if not np.all(self._last_episode_starts):
                self._last_obs = env.reset()
                self._last_episode_starts = np.ones(env.num_envs, bool)
                check_finite("observation", self._last_obs, self.num_timesteps)
            n_playing = min(self._episodes_to_start, env.num_envs)
            self._episodes_to_start -= n_playing
            self._playing_since = dict.fromkeys(range(n_playing), buffer.pos)
            self._idle_since = dict.fromkeys(range(n_playing, env.num_envs), buffer.pos)
            while self._playing_since:
                if not self._collect_step(env, callback):
                    return False
            for index, start in self._idle_since.items():
                buffer.drop(index, start)
        return True

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        # Only an idle env's short episodes would finish, and they would skew the logged means.
        if self._idle_since:
            infos = [{} if index in self._idle_since else info for index, info in enumerate(infos)]
        super()._update_info_buffer(infos, dones)

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        super()._store_step(actions, new_obs, rewards, dones, infos)
        now = self.rollout_buffer.pos
        for index, start in list(self._playing_since.items()):
            if dones[index] and self._episodes_to_start:
                self._episodes_to_start -= 1
                self._playing_since[index] = now
            elif dones[index] or now - start >= self.max_episode_steps:
                self.rollout_buffer.end_stretch(index, select(new_obs, index))
                del self._playing_since[index]
                self._idle_since[index] = now
