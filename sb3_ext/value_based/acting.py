"""The acting half of the DQN family: ε-greedy or noisy choice under action masks, and storing what happened."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from torch import nn

from sb3_ext.common.masks import as_masks
from sb3_ext.common.observations import as_batch
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.q_network import q_network
from sb3_ext.ops.exploration import draw_epsilon_greedy, epsilon_greedy_probabilities, greedy
from sb3_ext.replay.agent import ReplayAgent
from sb3_ext.value_based.heads import Head


class ValueBasedActing(ReplayAgent, DQN):
    action_space: spaces.Discrete
    noisy: bool
    _head: Head
    #: How far exploration and β have come, from 0 to 1. SB3's own progress falls back when a run is resumed.
    _annealing = 0.0

    @live
    def _online(self) -> tuple[Network, list[nn.Module]]:
        return q_network(self.policy.q_net, self.policy)

    def _evaluate(self, observation: Any, masks: Any, noisy: bool) -> tuple[np.ndarray, np.ndarray | None, bool]:
        batch, is_batch = as_batch(self.policy, observation)
        q_values = self._head.q_values(self._online(batch, noisy))
        return q_values, None if masks is None else as_masks(masks, *q_values.shape), is_batch

    def q_values(self, observation: Observations) -> np.ndarray:
        """Q(s,·) without noise: `[A]` for one observation, `[N, A]` for a batch."""
        q_values, _, is_batch = self._evaluate(observation, None, noisy=False)
        return q_values if is_batch else q_values[0]

    def action_probabilities(self, observation: Observations, action_masks: np.ndarray | None = None) -> np.ndarray:
        """The ε-greedy policy at the current exploration rate, without noise: `[A]` or `[N, A]`."""
        q_values, masks, is_batch = self._evaluate(observation, action_masks, noisy=False)
        probabilities = epsilon_greedy_probabilities(q_values, masks, float(self.exploration_rate))
        return probabilities if is_batch else probabilities[0]

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but each observation gets its own ε coin, and only actions true in `action_masks` are chosen."""
        q_values, masks, is_batch = self._evaluate(observation, action_masks, self.noisy and not deterministic)
        actions = greedy(q_values, masks) if deterministic else self._explore(q_values, masks, self.exploration_rate)[0]
        return (actions if is_batch else actions.squeeze(0)), state

    @staticmethod
    def _explore(q_values: np.ndarray, masks: np.ndarray | None, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        return draw_epsilon_greedy(q_values, masks, float(epsilon), np.random.random(len(q_values)))

    def _choose(self, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        if self.num_timesteps < self.learning_starts:
            return self._explore(np.zeros((self.n_envs, self.action_space.n), np.float32), masks, 1.0)
        q_values = self._head.q_values(self._online(self._last_obs, self.noisy))
        return self._explore(q_values, masks, self.exploration_rate)

    def _anneal(self) -> None:
        self._annealing = max(self._annealing, 1 - self._current_progress_remaining)
        self.exploration_rate = self.exploration_schedule(1 - self._annealing)

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any
    ) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)
        if reset_num_timesteps:
            self._annealing = 0.0
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._anneal()
        return result

    def _on_step(self) -> None:
        self._anneal()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
