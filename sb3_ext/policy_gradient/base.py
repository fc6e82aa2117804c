"""What the policy-gradient agents share: acting, collecting a rollout, and the critic."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_ext.common.agent import Collector
from sb3_ext.common.checks import (
    check_clipping,
    check_count,
    check_memory,
    check_number,
    check_schedule,
    check_zero_based,
    observation_bytes,
)
from sb3_ext.common.observations import select
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.optimizer import descend
from sb3_ext.ops.returns import explained_variance, generalized_advantages
from sb3_ext.policy_gradient.acting import ActorAgent
from sb3_ext.policy_gradient.networks import action_distribution, critic_network
from sb3_ext.policy_gradient.rollout import Rollout, StepBuffer


class PolicyGradientAlgorithm(ActorAgent, Collector, OnPolicyAlgorithm):
    """Collects `n_steps` steps from each env, then hands them to `_update`."""

    rollout_buffer: StepBuffer
    policy: ActorCriticPolicy
    normalize_advantage: bool

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        *,
        n_steps: int = 1,
        gae_lambda: float = 1.0,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            n_steps=n_steps,
            gae_lambda=gae_lambda,
            ent_coef=ent_coef,
            vf_coef=vf_coef,
            max_grad_norm=max_grad_norm,  # type: ignore[arg-type]
            use_sde=False,
            sde_sample_freq=-1,
            supported_action_spaces=(spaces.Discrete, spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary),
            **kwargs,
        )

    def _check_arguments(self) -> None:
        check_schedule("learning_rate", self.learning_rate)
        check_count("n_steps", self.n_steps)
        n_bytes = int(self.n_steps) * self.n_envs * (3 * observation_bytes(self.observation_space) + 32)
        check_memory("A rollout", n_bytes, "Lower n_steps.")
        check_number("gamma", self.gamma, 0, 1)
        check_number("gae_lambda", self.gae_lambda, 0, 1)
        check_number("ent_coef", self.ent_coef, 0)
        check_number("vf_coef", self.vf_coef, 0)
        check_clipping(self.max_grad_norm)
        check_zero_based("The action space", self.action_space)
        check_zero_based("The observation space", self.observation_space)

    def _setup_model(self) -> None:
        self._prepare_setup()
        self.rollout_buffer_class = StepBuffer
        super()._setup_model()
        self._distribution = action_distribution(self.policy)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "rollout_buffer_class"]

    @live
    def _critic(self) -> tuple[Network, list[nn.Module]]:
        return critic_network(self.policy)

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        actions = self._distribution.sample(self._actor(self._last_obs))
        return actions, self._for_env(actions)

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        self.rollout_buffer.append(self._last_obs, actions, rewards)
        for index in dones.nonzero()[0].tolist():
            timed_out = infos[index].get("TimeLimit.truncated", False)
            self.rollout_buffer.end_stretch(index, infos[index].get("terminal_observation") if timed_out else None)

    def _fill_buffer(self, env: VecEnv, callback: BaseCallback) -> bool:
        if not all(self._collect_step(env, callback) for _ in range(self.n_steps)):
            return False
        for index in range(env.num_envs):
            self.rollout_buffer.end_stretch(index, select(self._last_obs, index))
        return True

    def collect_rollouts(self, env: VecEnv, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int) -> bool:
        rollout_buffer.reset()
        callback.update_locals(locals())
        callback.on_rollout_start()
        if not self._fill_buffer(env, callback):
            return False
        rollout_buffer.finish()
        callback.on_rollout_end()
        return True

    def _update(self, rollout: Rollout) -> None:
        raise NotImplementedError

    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        rollout = self.rollout_buffer.rollout()
        self._update(rollout)
        self._refresh_batch_norm(self._actor, rollout.observations, len(rollout))
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if isinstance(self.action_space, spaces.Box) and hasattr(self.policy, "log_std"):
            self.logger.record("train/std", float(np.exp(self.policy.log_std.detach().cpu().numpy()).mean()))

    def _final_values(self, rollout: Rollout) -> np.ndarray:
        """`[N]`: V of the state reached where a stretch was cut, and 0 elsewhere."""
        values = np.zeros(len(rollout))
        if rollout.cut_observations is not None:
            values[rollout.cuts] = self._critic(rollout.cut_observations)[:, 0]
        return values

    def _advantages(
        self, rollout: Rollout, gae_lambda: float, values: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The generalized advantage of each step, normalized if that was asked for, and the critic's target there."""
        values = (self._critic(rollout.observations)[:, 0] if values is None else values).astype(np.float64)
        final_values = self._final_values(rollout)
        advantages = generalized_advantages(rollout.rewards, values, final_values, rollout.ends, self.gamma, gae_lambda)
        targets = values + advantages
        self.logger.record("train/explained_variance", explained_variance(values, targets))
        return self._normalized(advantages), targets

    def _normalized(self, advantages: np.ndarray) -> np.ndarray:
        if self.normalize_advantage and len(advantages) > 1:
            return (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        return advantages

    @staticmethod
    def _minibatches(size: int, n_epochs: int, batch_size: int) -> Iterator[np.ndarray]:
        for _ in range(n_epochs):
            order = np.random.permutation(size)
            yield from (order[start : start + batch_size] for start in range(0, size, batch_size))

    def _fit_critic(self, observations: Observations, targets: np.ndarray, n_epochs: int, batch_size: int) -> None:
        """Regress V on `targets` by shuffled minibatches."""
        critic, total, targets = self._critic, 0.0, targets.astype(np.float32)
        for rows in self._minibatches(len(targets), n_epochs, batch_size):
            tape = critic.record(select(observations, rows))
            errors = tape.outputs[:, 0] - targets[rows]
            tape.backward(errors * (2 / len(rows)))
            descend(self.policy.optimizer, [critic.parameters], self.max_grad_norm)
            total += float(errors.dot(errors))
        self.logger.record("train/value_loss", total / max(n_epochs * len(targets), 1))
