"""The base of every agent, with the one collector."""

import io
import time
from abc import abstractmethod
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Self

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import safe_mean
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.checks import FORMAT_VERSION, check_finite, check_format
from sb3_ext.common.files import PathLike, atomic_writer
from sb3_ext.common.legacy_stepping import step_envs
from sb3_ext.networks.live import DerivedCache


class Agent(BaseAlgorithm):
    """Comes before SB3's own class among an agent's bases."""

    _last_obs: Any
    #: True from an action until its result is stored. If learning ends in between, the env has moved on unseen.
    _step_pending = False

    @abstractmethod
    def _check_arguments(self) -> None:
        """Refuse impossible settings, whether they came from the constructor or from `load`."""

    def _on_env_reset(self) -> None:
        """The envs were reset from outside, so whatever spans steps must break here."""

    def _prepare_setup(self) -> None:
        check_format("The model", getattr(self, "format_version", FORMAT_VERSION))
        self.format_version = FORMAT_VERSION
        self._check_arguments()
        self._derived = DerivedCache()

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass one to load(), or call set_env().")
        if self._step_pending:
            self._last_obs, self._step_pending = None, False
        resets = reset_num_timesteps or self._last_obs is None
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if resets:
            check_finite("observation", self._last_obs, self.num_timesteps)
            self._on_env_reset()
        return result

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the budget, which would turn a linear schedule negative.
        self._current_progress_remaining = max(0.0, 1.0 - num_timesteps / max(total_timesteps, 1))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_derived"]

    def _dump_progress(self) -> None:
        """SB3's usual keys, for the agents whose SB3 base class has no `dump_logs`."""
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([info["r"] for info in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([info["l"] for info in self.ep_info_buffer]))
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        # torch's optimizers keep the tensors that they are given, which may be another model's live state.
        given = deepcopy(load_path_or_dict) if isinstance(load_path_or_dict, dict) else load_path_or_dict
        super().set_parameters(given, exact_match, device)

    def save(
        self,
        path: PathLike | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """As in SB3, but a failure part-way leaves an earlier file at `path` whole."""
        with atomic_writer(path, ".zip") as file:
            super().save(file, exclude, include)


class Collector(Agent):
    """An agent that learns by stepping its envs."""

    #: Updates between logs for on-policy agents, and episodes for the others.
    LOG_INTERVAL = 1

    @abstractmethod
    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        """The actions for `_last_obs`: as the agent chose them, and as the env takes them."""

    @abstractmethod
    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """Keep the step that began at `_last_obs`."""

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. By default, logs go under the class's name and as often as suits the algorithm."""
        interval: Any = self.LOG_INTERVAL if log_interval == -1 else log_interval
        name = tb_log_name or type(self).__name__
        return super().learn(total_timesteps, callback, interval, name, reset_num_timesteps, progress_bar)  # type: ignore[safe-super]

    def _collect_step(self, env: VecEnv, callback: BaseCallback) -> bool:
        """Step every env once. Returns False if a callback asks to stop; the step is stored even then."""
        actions, clipped_actions = self._act()
        self._step_pending = True
        new_obs, rewards, dones, infos = step_envs(env, clipped_actions)
        self.num_timesteps += env.num_envs
        check_finite("reward", rewards, self.num_timesteps)
        check_finite("observation", new_obs, self.num_timesteps)
        for index in dones.nonzero()[0]:
            check_finite("observation", infos[index].get("terminal_observation", 0), self.num_timesteps)

        callback.update_locals(locals())
        continue_training = callback.on_step()

        self._update_info_buffer(infos, dones)
        self._store_step(actions, new_obs, rewards, dones, infos)
        self._last_obs, self._last_episode_starts = new_obs, dones
        self._step_pending = False
        return bool(continue_training)
