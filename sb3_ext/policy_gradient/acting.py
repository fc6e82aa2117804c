"""Acting with the actor of an `ActorCriticPolicy`."""

from typing import ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from torch import nn

from sb3_ext.common.agent import Agent
from sb3_ext.common.observations import as_batch
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.torch_network import TorchNetwork, as_tensors
from sb3_ext.ops.distributions import Distribution, softmax
from sb3_ext.policy_gradient.networks import POLICIES, actor_network


class ActorAgent(Agent):
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(POLICIES)
    policy: ActorCriticPolicy
    _distribution: Distribution

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_distribution"]

    @live
    def _actor(self) -> tuple[Network, list[nn.Module]]:
        return actor_network(self.policy)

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

    def _refresh_batch_norm(self, actor: Network, observations: Observations, size: int) -> None:
        """Updates differentiate the policy as it acted, in eval mode, so running statistics need their own pass."""
        general = isinstance(actor, TorchNetwork)
        if general and size > 1 and any(hasattr(module, "running_mean") for module in self.policy.modules()):
            self.policy.set_training_mode(True)
            with th.no_grad():
                self.policy(as_tensors(observations, self.device))
            self.policy.set_training_mode(False)
