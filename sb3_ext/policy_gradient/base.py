"""What the policy-gradient agents share: acting, collecting a rollout, and the critic."""

from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from sb3_ext.common.agent import Collector
from sb3_ext.common.checks import check_clipping, check_count, check_number, check_schedule, check_zero_based
from sb3_ext.common.observations import as_batch, select
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.torch_network import TorchNetwork, as_tensors
from sb3_ext.ops.distributions import softmax
from sb3_ext.ops.returns import generalized_advantages
from sb3_ext.policy_gradient.networks import POLICIES, action_distribution, actor_network, critic_network
from sb3_ext.policy_gradient.rollout import Rollout, StepBuffer


class PolicyGradientAlgorithm(Collector, OnPolicyAlgorithm):
    """Collects `n_steps` steps from each env, then hands them to `_update`."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(POLICIES)
    rollout_buffer: StepBuffer
    policy: ActorCriticPolicy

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
        return [*super()._excluded_save_params(), "_distribution", "rollout_buffer_class"]

    @live
    def _actor(self) -> tuple[Network, list[nn.Module]]:
        return actor_network(self.policy)

    @live
    def _critic(self) -> tuple[Network, list[nn.Module]]:
        return critic_network(self.policy)

    def _for_env(self, actions: np.ndarray) -> np.ndarray:
        space = self.action_space
        if isinstance(space, spaces.Box):
            return np.minimum(np.maximum(actions.reshape(-1, *space.shape), space.low), space.high)
        return actions

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        if type(self.policy) not in POLICIES.values():
            return super().predict(observation, state, episode_start, deterministic)
        batch, is_batch = as_batch(self.policy, observation)
        choose = self._distribution.mode if deterministic else self._distribution.sample
        actions = self._for_env(choose(self._actor(batch)))
        return (actions if is_batch else actions.squeeze(0)), state

    def action_probabilities(self, observation: Observations) -> np.ndarray:
        """π(·|s): `[A]` for one observation, `[N, A]` for a batch."""
        if not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"action_probabilities needs Discrete actions, not {self.action_space}")
        batch, is_batch = as_batch(self.policy, observation)
        probabilities = softmax(self._actor(batch).astype(np.float64))
        return probabilities if is_batch else probabilities[0]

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
        self._refresh_batch_norm(rollout)
        self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if isinstance(self.action_space, spaces.Box) and hasattr(self.policy, "log_std"):
            self.logger.record("train/std", float(np.exp(self.policy.log_std.detach().cpu().numpy()).mean()))

    def _refresh_batch_norm(self, rollout: Rollout) -> None:
        """Updates differentiate the policy as it acted, in eval mode, so running statistics need a pass of their own."""
        general = isinstance(self._actor, TorchNetwork)
        if general and len(rollout) > 1 and any(hasattr(module, "running_mean") for module in self.policy.modules()):
            self.policy.set_training_mode(True)
            with th.no_grad():
                self.policy(as_tensors(rollout.observations, self.device))
            self.policy.set_training_mode(False)

    def _final_values(self, rollout: Rollout) -> np.ndarray:
        """`[N]`: V of the state reached where a stretch was cut, and 0 elsewhere."""
        values = np.zeros(len(rollout))
        if rollout.cut_observations is not None:
            values[rollout.cuts] = self._critic(rollout.cut_observations)[:, 0]
        return values

    def _advantages(self, rollout: Rollout, gae_lambda: float) -> tuple[np.ndarray, np.ndarray]:
        """The generalized advantage of each step, and the critic's target there."""
        values = self._critic(rollout.observations)[:, 0].astype(np.float64)
        final_values = self._final_values(rollout)
        advantages = generalized_advantages(rollout.rewards, values, final_values, rollout.ends, self.gamma, gae_lambda)
        self.logger.record("train/explained_variance", explained_variance(values, values + advantages))
        return advantages, values + advantages

    def _fit_critic(self, observations: Observations, targets: np.ndarray, n_epochs: int, batch_size: int) -> None:
        """Regress V on `targets` by shuffled minibatches."""
        critic, total, targets = self._critic, 0.0, targets.astype(np.float32)
        for _ in range(n_epochs):
            order = np.random.permutation(len(targets))
            for start in range(0, len(order), batch_size):
                rows = order[start : start + batch_size]
                tape = critic.record(select(observations, rows))
                errors = tape.outputs[:, 0] - targets[rows]
                tape.backward(errors * (2 / len(rows)))
                descend(self.policy.optimizer, [critic.parameters], self.max_grad_norm)
                total += float(errors.dot(errors))
        self.logger.record("train/value_loss", total / max(n_epochs * len(targets), 1))

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        name = tb_log_name or type(self).__name__
        return OnPolicyAlgorithm.learn(
            self, total_timesteps, callback, log_interval, name, reset_num_timesteps, progress_bar
        )
