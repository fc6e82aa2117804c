"""The base of agents that learn from the replay buffer."""

import io
from abc import abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.agent import Collector
from sb3_ext.common.checks import (
    check_count,
    check_format,
    check_memory,
    check_number,
    check_schedule,
    check_zero_based,
    observation_bytes,
)
from sb3_ext.common.files import PathLike, atomic_writer
from sb3_ext.common.masks import MaskTracker
from sb3_ext.common.observations import apply
from sb3_ext.replay.buffer import WindowBuffer


class ReplayAgent(Collector, OffPolicyAlgorithm):
    """Stores each step with its behaviour probability, its action masks and its true successor."""

    LOG_INTERVAL = 4
    action_space: spaces.Discrete
    replay_buffer: WindowBuffer
    _last_original_obs: Any
    _last_masks: np.ndarray | None = None
    _obeys_masks = True

    @abstractmethod
    def _choose(self, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Legal actions for `_last_obs`, and the probabilities that the buffer should keep of them."""

    def _check_arguments(self) -> None:
        check_schedule("learning_rate", self.learning_rate)
        check_count("buffer_size", self.buffer_size)
        check_number("learning_starts", self.learning_starts, 0)
        check_count("batch_size", self.batch_size)
        check_count("gradient_steps", self.gradient_steps, -1)
        check_count("n_steps", self.n_steps)
        n_bytes = int(self.batch_size) * (int(self.n_steps) * 32 + observation_bytes(self.observation_space))
        check_memory("A batch of windows", n_bytes, "Lower batch_size or n_steps.")
        check_number("gamma", self.gamma, 0, 1)
        check_number("tau", self.tau, 0, 1)
        self._convert_train_freq()
        assert isinstance(self.train_freq, TrainFreq)
        check_count("train_freq", self.train_freq.frequency)
        check_zero_based("The action space", self.action_space)
        check_zero_based("The observation space", self.observation_space)
        if not issubclass(self.replay_buffer_class or WindowBuffer, WindowBuffer):
            raise ValueError(f"replay_buffer_class must be a subclass of WindowBuffer, not {self.replay_buffer_class}")

    def _setup_model(self) -> None:
        self._prepare_setup()
        buffer_class = self.replay_buffer_class or WindowBuffer
        if self.replay_buffer is None:
            spaces_ = self.observation_space, self.action_space
            self.replay_buffer = buffer_class(
                self.buffer_size, *spaces_, self.device, self.n_envs, **self.replay_buffer_kwargs
            )
        # Hidden from SB3, which would warn that its own n-step buffer is not in use.
        n_steps, self.n_steps, self.replay_buffer_class = self.n_steps, 1, buffer_class
        super()._setup_model()
        self.n_steps = n_steps
        self._prepare_buffer(self.replay_buffer)

    def _prepare_buffer(self, buffer: WindowBuffer) -> None:
        """Fit a new or loaded buffer to this agent, or refuse it."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_mask_tracker", "_probabilities"]

    def _on_env_reset(self) -> None:
        self.replay_buffer.storage.break_episodes()
        self._last_masks = None

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*args, **kwargs)
        assert self.env is not None
        if self._obeys_masks:
            self._mask_tracker = MaskTracker(self.env, int(self.action_space.n), self._last_masks)
            self._last_masks = self._mask_tracker.current
        return result

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        actions, self._probabilities = self._choose(self._last_masks)
        return actions, actions

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        normalizer, observations = self._vec_normalize_env, self._last_obs
        if normalizer is not None:
            observations, new_obs = self._last_original_obs, normalizer.get_original_obs()
            self._last_original_obs, rewards = new_obs, normalizer.get_original_reward()

        reached = new_obs
        if len(ended := dones.nonzero()[0]):
            reached = apply(np.copy, new_obs)
        for index in ended:
            if (final := infos[index].get("terminal_observation")) is not None:
                final = final if normalizer is None else normalizer.unnormalize_obs(final)
                if isinstance(reached, dict):
                    for key, part in reached.items():
                        part[index] = final[key]
                else:
                    reached[index] = final

        masks = keep = None
        if self._last_masks is not None:
            reached_masks, keep = self._mask_tracker.advance(dones, infos)
            masks = np.stack([self._last_masks, reached_masks], axis=1)
            self._last_masks = self._mask_tracker.current
        self.replay_buffer.add(observations, reached, actions, rewards, dones, infos, self._probabilities, masks, keep)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: Any = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        callback.update_locals(locals())
        callback.on_rollout_start()
        by_steps = train_freq.unit is TrainFrequencyUnit.STEP
        n_steps, n_episodes, continue_training = 0, 0, True
        while continue_training and (n_steps if by_steps else n_episodes) < train_freq.frequency:
            continue_training = self._collect_step(env, callback)
            n_steps += 1
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._on_step()
            for _ in range(np.count_nonzero(self._last_episode_starts)):  # type: ignore[arg-type]
                n_episodes += 1
                self._episode_num += 1
                if log_interval is not None and self._episode_num % log_interval == 0:
                    self.dump_logs()
        if continue_training:
            callback.on_rollout_end()
        return RolloutReturn(n_steps * env.num_envs, n_episodes, continue_training)

    def save_replay_buffer(self, path: PathLike | io.BufferedIOBase) -> None:
        """As in SB3, priorities included. A failure part-way leaves an earlier file at `path` whole."""
        with atomic_writer(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True) -> None:
        """Take over a saved buffer, which may come from another number of envs."""
        buffer = load_from_pkl(path, self.verbose)
        if not isinstance(buffer, WindowBuffer):
            raise ValueError(f"{path} holds a {type(buffer).__name__}, not a buffer saved by an sb3-ext agent")
        check_format(str(path), buffer.format_version)
        if (buffer.observation_space, buffer.action_space) != (self.observation_space, self.action_space):
            raise ValueError(
                f"{path} was filled on the spaces {buffer.observation_space} and {buffer.action_space}, but this "
                f"model has {self.observation_space} and {self.action_space}"
            )
        buffer.device = self.device
        if truncate_last_traj:
            buffer.storage.break_episodes()
        self._prepare_buffer(buffer)
        self.replay_buffer = buffer
