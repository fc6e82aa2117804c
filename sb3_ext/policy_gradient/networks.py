"""The actor and the critic of SB3's `ActorCriticPolicy`, as networks."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from torch import nn

from sb3_ext.networks.derive import derive, wakes_torch_threads
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.numpy_network import NumpyNetwork
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.torch_network import TorchNetwork, TorchTape, as_tensors
from sb3_ext.ops.distributions import Bernoulli, Categorical, Distribution, Gaussian, MultiCategorical

POLICIES = {
    "MlpPolicy": ActorCriticPolicy,
    "CnnPolicy": ActorCriticCnnPolicy,
    "MultiInputPolicy": MultiInputActorCriticPolicy,
}


def action_distribution(policy: ActorCriticPolicy) -> Distribution:
    kind = type(policy.action_dist)
    if kind is sb3.CategoricalDistribution:
        return Categorical()
    if kind is sb3.DiagGaussianDistribution:
        return Gaussian()
    if kind is sb3.BernoulliDistribution:
        return Bernoulli()
    if kind is sb3.MultiCategoricalDistribution:
        assert isinstance(policy.action_space, spaces.MultiDiscrete)
        return MultiCategorical(policy.action_space.nvec.tolist())
    raise ValueError(f"The policy must use SB3's standard distribution for its action space, not {kind.__name__}")


def _distribution_outputs(policy: ActorCriticPolicy, observations: Any) -> th.Tensor:
    return _outputs_of(policy.get_distribution(observations))


def _outputs_of(holder: sb3.Distribution) -> th.Tensor:
    # Taken out of SB3's holder, where its graph would stop the policy from being copied.
    distribution = vars(holder).pop("distribution")
    if isinstance(distribution, list):
        return th.cat([choice.logits for choice in distribution], dim=1)
    if isinstance(distribution, th.distributions.Normal):
        return th.cat([distribution.loc, distribution.scale.log()], dim=1)
    return distribution.logits


def _is_stock(policy: ActorCriticPolicy) -> bool:
    return type(policy) in POLICIES.values() and type(policy.mlp_extractor) is MlpExtractor


def _actor_parameters(policy: ActorCriticPolicy) -> list[nn.Parameter]:
    """The trainable weights that the action distribution depends on, found from the graph and not from names."""
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    space = policy.observation_space
    example: Any = (
        {key: th.zeros(1, *part.shape or (), device=policy.device) for key, part in space.items()}
        if isinstance(space, spaces.Dict)
        else th.zeros(1, *space.shape or (), device=policy.device)
    )
    policy.set_training_mode(False)
    with th.enable_grad():
        outputs = _distribution_outputs(policy, example)
    nodes, seen, used = [outputs.grad_fn], set(), set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            used.add(id(getattr(node, "variable", None)))
            nodes += [parent for parent, _ in node.next_functions]
    return [parameter for parameter in trainable if id(parameter) in used]


def actor_network(policy: ActorCriticPolicy) -> tuple[Network, list[nn.Module]]:
    """Maps observations to the outputs that `action_distribution` reads. Also returns the modules that it uses."""
    parameters = ParameterVector(_actor_parameters(policy))
    if _is_stock(policy) and not wakes_torch_threads(policy):
        extractor, stack = policy.pi_features_extractor, [policy.mlp_extractor.policy_net, policy.action_net]
        if fast := derive(policy, extractor, stack, parameters, getattr(policy, "log_std", None)):
            return fast, [extractor, *stack]
    return TorchNetwork(policy, partial(_distribution_outputs, policy), parameters, train_mode=False), [policy]


def critic_network(policy: ActorCriticPolicy) -> tuple[Network, list[nn.Module]]:
    """Maps observations to `[N, 1]` values. Its parameters leave out shared ones, so it never moves the actor."""
    shared = set(map(id, _actor_parameters(policy)))
    parameters = ParameterVector(p for p in policy.parameters() if p.requires_grad and id(p) not in shared)
    if _is_stock(policy) and not wakes_torch_threads(policy):
        extractor, stack = policy.vf_features_extractor, [policy.mlp_extractor.value_net, policy.value_net]
        if fast := derive(policy, extractor, stack, parameters):
            return fast, [extractor, *stack]
    return TorchNetwork(policy, policy.predict_values, parameters, train_mode=False), [policy]


class JointTape:
    """One pass of actor and critic together, in which both losses reach the features that they share."""

    def __init__(self, policy: ActorCriticPolicy, actor: Network, critic: Network, observations: Observations) -> None:
        self.vectors = [actor.parameters, critic.parameters]
        if isinstance(actor, NumpyNetwork) and isinstance(critic, NumpyNetwork):
            if actor.trunk_depth and policy.pi_features_extractor is policy.vf_features_extractor:
                trunk = actor.record_trunk(observations)
                self._tapes: list[Any] = [actor.record_head(trunk.outputs), critic.record_head(trunk.outputs), trunk]
            else:
                self._tapes = [actor.record(observations), critic.record(observations)]
            self.outputs, self.values = self._tapes[0].outputs, self._tapes[1].outputs[:, 0]
            return
        tensors = (
            actor.inputs(observations) if isinstance(actor, TorchNetwork) else as_tensors(observations, policy.device)
        )
        if _is_stock(policy) and policy.share_features_extractor:
            latent_pi, latent_vf = policy.mlp_extractor(policy.extract_features(tensors))
            parts = _outputs_of(policy._get_action_dist_from_latent(latent_pi)), policy.value_net(latent_vf)
        else:
            parts = _distribution_outputs(policy, tensors), policy.predict_values(tensors)
        self._tapes = [TorchTape(th.cat(parts, dim=1), *self.vectors)]
        self.outputs, self.values = self._tapes[0].outputs[:, :-1], self._tapes[0].outputs[:, -1]

    def backward(self, output_gradient: np.ndarray, value_gradient: np.ndarray) -> None:
        if len(self._tapes) == 1:
            self._tapes[0].backward(np.column_stack([output_gradient, value_gradient]))
        elif len(self._tapes) == 2:
            self._tapes[0].backward(output_gradient)
            self._tapes[1].backward(value_gradient)
        else:
            actor, critic, trunk = self._tapes
            trunk.backward(actor.backward(output_gradient, True) + critic.backward(value_gradient, True))
