"""A learned Q-function beside an actor."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_ext.common.observations import as_batch
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.q_network import q_network
from sb3_ext.policy_gradient.acting import ActorAgent

_ACTION = "_action"


def _as_dict(observations: Any) -> dict[str, Any]:
    return dict(observations) if isinstance(observations, dict | spaces.Dict) else {"observation": observations}


class WithQCritic(ActorAgent):
    """`q_net` is a network of its own, with the layers of the policy's critic and an optimizer like the policy's.

    It has an output for each Discrete action, and takes any other kind of action as an input.
    """

    max_grad_norm: Any
    q_net: QNetwork | None = None

    def _setup_q_critic(self) -> None:
        policy, actions = self.policy, self.action_space
        if isinstance(actions, spaces.Discrete):
            inputs, extractor = self.observation_space, policy.make_features_extractor()
        else:
            inputs = spaces.Dict(_as_dict(self.observation_space) | {_ACTION: actions})
            extractor = CombinedExtractor(inputs, normalized_image=not policy.normalize_images)
            actions = spaces.Discrete(1)
        layers = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        options = extractor.features_dim, layers or [64], policy.activation_fn, policy.normalize_images
        self.q_net = QNetwork(inputs, actions, extractor, *options).to(self.device)
        settings: dict[str, Any] = {"lr": self.lr_schedule(1), **policy.optimizer_kwargs}
        self.q_optimizer: th.optim.Optimizer = policy.optimizer_class(self.q_net.parameters(), **settings)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", *(["q_net", "q_optimizer"] if self.q_net is not None else [])], []

    @live
    def _q(self) -> tuple[Network, list[nn.Module]]:
        assert self.q_net is not None
        return q_network(self.q_net, self.policy)

    def _q_inputs(self, observations: Observations, actions: np.ndarray) -> tuple[Observations, tuple[Any, Any]]:
        """What to give the network, and where in its outputs Q(s,a) then lies."""
        rows = np.arange(len(actions))
        if isinstance(self.action_space, spaces.Discrete):
            return observations, (rows, actions)
        return _as_dict(observations) | {_ACTION: self._for_env(actions)}, (rows, 0)

    def _fit_q(self, tape: Any, taken: tuple[Any, Any], targets: np.ndarray) -> float:
        """One step on the mean squared error, which is returned."""
        errors, gradient = tape.outputs[taken] - targets, np.zeros(tape.outputs.shape, np.float32)
        gradient[taken] = errors * (2 / len(errors))
        tape.backward(gradient)
        self.q_optimizer.param_groups[0]["lr"] = self.policy.optimizer.param_groups[0]["lr"]
        descend(self.q_optimizer, [tape.parameters], self.max_grad_norm)
        return float(errors.dot(errors)) / len(errors)

    def q_values(self, observation: Observations) -> np.ndarray:
        """Q(s,·): `[A]` for one observation, `[N, A]` for a batch."""
        if self.q_net is None or not isinstance(self.action_space, spaces.Discrete):
            raise ValueError("q_values needs Discrete actions and an agent that learns Q")
        batch, is_batch = as_batch(self.policy, observation)
        return self._q(batch)[slice(None) if is_batch else 0]
