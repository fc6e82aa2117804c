"""The actor and the critic of SB3's `ActorCriticPolicy`, as networks that work in scaled units."""

from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common import policies
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from torch import nn

from sb3_ext.networks.derive import Method, derive, wakes_torch_threads
from sb3_ext.networks.live import hook_tables
from sb3_ext.networks.network import Network, Observations, Tape
from sb3_ext.networks.numpy_network import NumpyNetwork
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.stock import is_stock, overridden
from sb3_ext.networks.torch_network import TorchNetwork, TorchTape, as_tensors
from sb3_ext.networks.units import WithUnits, is_unscaled, units_of, value_scale
from sb3_ext.ops.distributions import Bernoulli, Categorical, Distribution, Gaussian, MultiCategorical, softmax


class MlpPolicy(WithUnits, ActorCriticPolicy):
    """SB3's `ActorCriticPolicy`, with units."""


class CnnPolicy(WithUnits, policies.ActorCriticCnnPolicy):
    """SB3's `ActorCriticCnnPolicy`, with units."""


class MultiInputPolicy(WithUnits, policies.MultiInputActorCriticPolicy):
    """SB3's `MultiInputActorCriticPolicy`, with units."""


POLICIES: dict[str, type[BasePolicy]] = {kind.__name__: kind for kind in (MlpPolicy, CnnPolicy, MultiInputPolicy)}


_DISTRIBUTIONS: dict[type, type[Distribution]] = {
    sb3.CategoricalDistribution: Categorical,
    sb3.MultiCategoricalDistribution: MultiCategorical,
    sb3.BernoulliDistribution: Bernoulli,
    sb3.DiagGaussianDistribution: Gaussian,
    sb3.StateDependentNoiseDistribution: Gaussian,
}


def unmasked_class(policy_class: type[BasePolicy]) -> type[BasePolicy]:
    """`MaskablePPO`'s policies have the weights of the usual ones, and here the agent applies the masks."""
    if policy_class.__module__ != "sb3_contrib.common.maskable.policies":
        return policy_class
    return next((kind for name, kind in POLICIES.items() if name[:-6] in policy_class.__name__), MlpPolicy)


def has_own_distribution(policy: ActorCriticPolicy) -> bool:
    holder = getattr(policy, "action_dist", None)
    return (
        type(holder) not in _DISTRIBUTIONS
        or policy.squash_output
        or bool(overridden(holder, ["sample", "mode", "get_actions", "get_noise", "log_prob", "entropy"]))
    )


def _action_distribution(policy: ActorCriticPolicy) -> Distribution:
    if has_own_distribution(policy):
        raise ValueError("The policy's action_dist must be SB3's own for its action space, without squash_output")
    holder = policy.action_dist
    if isinstance(holder, sb3.MultiCategoricalDistribution):
        return MultiCategorical(np.ravel(holder.action_dims).tolist())
    return _DISTRIBUTIONS[type(holder)]()


def _outputs_of(policy: ActorCriticPolicy, holder: sb3.Distribution) -> th.Tensor:
    # Taken out of SB3's holder, where its graph would stop the policy from being copied.
    distribution = vars(holder).pop("distribution")
    if isinstance(distribution, list):
        return th.cat([choice.logits for choice in distribution], dim=1)
    if isinstance(distribution, th.distributions.Normal):
        center, radius = (0, 1) if (units := units_of(policy)) is None else units.action_transform
        return th.cat([(distribution.loc - center) / radius, (distribution.scale / radius).log()], dim=1)
    return distribution.logits


def _distribution_outputs(policy: ActorCriticPolicy, observations: Any) -> th.Tensor:
    return _outputs_of(policy, policy.get_distribution(observations))


def _values(policy: ActorCriticPolicy, observations: Any) -> th.Tensor:
    return policy.predict_values(observations) / value_scale(policy)


def _is_stock(policy: ActorCriticPolicy) -> bool:
    methods = "get_distribution", "predict_values", "extract_features", "_get_action_dist_from_latent"
    changed = overridden(policy, methods) or overridden(policy.action_dist, ["proba_distribution", "get_std"])
    return not changed and not any(hook_tables([policy.mlp_extractor]))


def _hidden_layers(policy: ActorCriticPolicy, method: str, name: str) -> nn.Module:
    trunk = policy.mlp_extractor
    return getattr(trunk, name) if is_stock(trunk, method) else Method(trunk, method)


def _examples(policy: ActorCriticPolicy) -> Any:
    space = policy.observation_space
    if isinstance(space, spaces.Dict):
        return {key: th.zeros(2, *part.shape or (), device=policy.device) for key, part in space.items()}
    return th.zeros(2, *space.shape or (), device=policy.device)


def _actor_parameters(policy: ActorCriticPolicy) -> list[nn.Parameter]:
    """The trainable weights that the action distribution depends on, found from the graph and not from names."""
    trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    TorchNetwork.prepare(policy)
    policy.set_training_mode(False)
    with th.enable_grad():
        outputs = _distribution_outputs(policy, _examples(policy))
    nodes, seen, used = [outputs.grad_fn], set(), set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            used.add(id(getattr(node, "variable", None)))
            nodes += [parent for parent, _ in node.next_functions]
    return [parameter for parameter in trainable if id(parameter) in used]


def _bypassed(policy: ActorCriticPolicy) -> tuple[list[str], list[str]]:
    """A user's code that SB3 would run, and that learning through the distribution and the values would not.

    The second list is of that which may be harmless: a hook that only looks, or methods that are all changed alike.
    """
    found, trunk = overridden(policy, ["forward", "evaluate_actions"]), policy.mlp_extractor
    lost, doubtful = ([], found) if overridden(policy, ["get_distribution", "predict_values"]) else (found, [])
    if overridden(trunk, ["forward"]) and not overridden(trunk, ["forward_actor", "forward_critic"]):
        lost.append("mlp_extractor.forward")
    hooked = {"forward hooks": policy, "mlp_extractor's forward hooks": trunk}
    return lost, doubtful + [name for name, part in hooked.items() if part._forward_hooks or part._forward_pre_hooks]


@th.no_grad()
def _is_consistent(policy: ActorCriticPolicy, observations: Any) -> bool:
    actions, *acting = policy(observations, deterministic=True)
    distribution = policy.get_distribution(observations)
    expected = policy.predict_values(observations), distribution.log_prob(actions), distribution.mode().view_as(actions)
    pairs = [*zip([*acting, actions], expected, strict=True)]
    pairs += zip(policy.evaluate_actions(observations, actions)[:2], expected, strict=False)
    return all(th.allclose(given, wanted, 1e-4, 1e-5) for given, wanted in pairs)


class Actor:
    """A policy's distribution over the legal actions. Box actions are in scaled units until `for_env`."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        self.policy, self.distribution = policy, _action_distribution(policy)
        self.parameters = ParameterVector(_actor_parameters(policy))
        self._lost, self._doubtful = _bypassed(policy)
        self._predicts_its_own_way = bool(overridden(policy, ["predict", "_predict"]))
        extractor, fast = policy.pi_features_extractor, None
        if _is_stock(policy) and not wakes_torch_threads(policy):
            stack = [_hidden_layers(policy, "forward_actor", "policy_net"), policy.action_net]
            noise = policy.action_dist if policy.use_sde else None
            fast = derive(policy, extractor, stack, self.parameters, getattr(policy, "log_std", None), noise)
        forward = partial(_distribution_outputs, policy)
        self.network: Network = fast or TorchNetwork(policy, forward, self.parameters, train_mode=False)
        #: The modules that it depends on.
        self.parts: list[nn.Module] = [extractor, *stack] if fast else [policy]
        units = units_of(policy)
        self._keeps_statistics = len(list(policy.buffers())) > len(list(units.buffers()) if units else ())
        self._box = space if isinstance(space := policy.action_space, spaces.Box) else None
        self._transform = units.action_transform.cpu().numpy() if units and self._box else None

    def bypassed(self, observations: Observations | None = None) -> list[str]:
        if self._lost or not self._doubtful:
            return self._lost
        tensors = _examples(self.policy) if observations is None else as_tensors(observations, self.policy.device)
        return [] if _is_consistent(self.policy, tensors) else self._doubtful

    def check_nothing_is_bypassed(self, observations: Observations | None = None) -> None:
        if names := self.bypassed(observations):
            raise ValueError(
                f"This agent learns through the policy's get_distribution and predict_values, so its "
                f"{' and '.join(names)} would have no effect. Put the change in those two, or in a layer."
            )

    def __call__(self, observations: Observations, masks: np.ndarray | None = None) -> np.ndarray:
        outputs = self.network(observations)
        return outputs if masks is None else self.distribution.masked(outputs, masks)

    def sample(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        if not self.policy.use_sde:
            return self.distribution.sample(self(observations, masks))
        holder: Any = self.policy.action_dist
        tape: Any = self.network.record(observations)
        features = tape.last_inputs if isinstance(self.network, NumpyNetwork) else holder._latent_sde.cpu().numpy()
        if 1 < len(features) == len(holder.exploration_matrices):
            noise = np.einsum("nf,nfa->na", features, holder.exploration_matrices.detach().cpu().numpy())
        else:
            noise = features.dot(holder.exploration_mat.detach().cpu().numpy())
        return self.distribution.mode(tape.outputs) + noise / self.action_scale

    def record(self, observations: Observations, masks: np.ndarray | None = None) -> Tape:
        tape = self.network.record(observations)
        tape.outputs = self.distribution.masked(tape.outputs, masks)
        return tape

    @property
    def action_scale(self) -> Any:
        return 1.0 if self._transform is None else self._transform[1]

    @property
    def log_volume(self) -> float:
        """By how much a log density in scaled units exceeds that in the env's."""
        return 0.0 if self._transform is None else float(np.log(self._transform[1]).sum())

    def unscaled(self, actions: np.ndarray) -> np.ndarray:
        """In the env's units, and not yet clipped."""
        if self._transform is None:
            return actions
        return self._transform[0] + self._transform[1] * actions.astype(np.float64)

    def scaled(self, actions: np.ndarray) -> np.ndarray:
        if self._box is None:
            return actions
        actions = actions.reshape(len(actions), -1)
        return actions if self._transform is None else ((actions - self._transform[0]) / self._transform[1]).astype("f")

    def for_env(self, actions: np.ndarray) -> np.ndarray:
        if (box := self._box) is None:
            return actions
        if self._transform is not None:
            actions = self._transform[0] + self._transform[1] * actions
        return np.minimum(np.maximum(actions.reshape(-1, *box.shape), box.low), box.high)

    def decide(self, observations: Observations, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        if self._predicts_its_own_way:
            if masks is not None:
                raise ValueError("The policy's own predict or _predict knows no masks. Override get_distribution.")
            return self.policy.predict(observations, deterministic=deterministic)[0]
        if deterministic:
            return self.for_env(self.distribution.mode(self(observations, masks)))
        return self.for_env(self.sample(observations, masks))

    def probabilities(self, observations: Observations, masks: np.ndarray | None) -> np.ndarray:
        if not isinstance(self.distribution, Categorical):
            raise ValueError(f"action_probabilities needs Discrete actions, not {self.policy.action_space}")
        return softmax(self(observations, masks).astype(np.float64))

    def as_torch(self, outputs: th.Tensor) -> sb3.Distribution:
        """SB3's distribution in the env's units, from outputs that may carry a gradient."""
        holder: Any = sb3.make_proba_distribution(self.policy.action_space)
        if self._box is None:
            return holder.proba_distribution(outputs)
        mean, log_std = outputs.chunk(2, dim=1)
        if (units := units_of(self.policy)) is not None:
            center, radius = units.action_transform
            mean, log_std = center + radius * mean, log_std + radius.log()
        return holder.proba_distribution(mean, log_std)

    def refresh_statistics(self, observations: Observations, size: int) -> None:
        """Updates differentiate the policy as it acted, in eval mode, so batch and spectral norms need this pass."""
        if self._keeps_statistics and size > 1:
            self.policy.set_training_mode(True)
            with th.no_grad():
                self.policy(as_tensors(observations, self.policy.device))
            self.policy.set_training_mode(False)


def critic_network(policy: ActorCriticPolicy) -> tuple[Network, list[nn.Module]]:
    """Maps observations to `[N, 1]` values. Its parameters leave out shared ones, so it never moves the actor."""
    shared = set(map(id, _actor_parameters(policy)))
    parameters = ParameterVector(p for p in policy.parameters() if p.requires_grad and id(p) not in shared)
    if _is_stock(policy) and is_unscaled(policy.value_net, policy) and not wakes_torch_threads(policy):
        extractor, stack = (
            policy.vf_features_extractor,
            [_hidden_layers(policy, "forward_critic", "value_net"), policy.value_net],
        )
        if fast := derive(policy, extractor, stack, parameters):
            return fast, [extractor, *stack]
    return TorchNetwork(policy, partial(_values, policy), parameters, train_mode=False), [policy]


class JointTape:
    """One pass of actor and critic together, in which both losses reach the features that they share."""

    def __init__(self, actor: Actor, critic: Network, observations: Observations, masks: np.ndarray | None) -> None:
        policy, network, self.vectors = actor.policy, actor.network, [actor.parameters, critic.parameters]
        if isinstance(network, NumpyNetwork) and isinstance(critic, NumpyNetwork):
            if network.trunk_depth and policy.pi_features_extractor is policy.vf_features_extractor:
                trunk = network.record_trunk(observations)
                self._tapes: list[Any] = [network.record_head(trunk.outputs), critic.record_head(trunk.outputs), trunk]
            else:
                self._tapes = [network.record(observations), critic.record(observations)]
            outputs, self.values = self._tapes[0].outputs, self._tapes[1].outputs[:, 0]
        else:
            general = isinstance(network, TorchNetwork)
            tensors = network.inputs(observations) if general else as_tensors(observations, policy.device)  # type: ignore[attr-defined]
            own_trunk = overridden(policy.mlp_extractor, ["forward", "forward_actor", "forward_critic"])
            if _is_stock(policy) and policy.share_features_extractor and not own_trunk:
                latent_pi, latent_vf = policy.mlp_extractor(policy.extract_features(tensors))
                holder, values = policy._get_action_dist_from_latent(latent_pi), policy.value_net(latent_vf)
                parts = _outputs_of(policy, holder), values / value_scale(policy)
            else:
                parts = _distribution_outputs(policy, tensors), _values(policy, tensors)
            self._tapes = [TorchTape(th.cat(parts, dim=1), *self.vectors)]
            outputs, self.values = self._tapes[0].outputs[:, :-1], self._tapes[0].outputs[:, -1]
        self.distribution, self.outputs = actor.distribution, actor.distribution.masked(outputs, masks)

    def backward(self, output_gradient: np.ndarray, value_gradient: np.ndarray) -> None:
        if len(self._tapes) == 1:
            self._tapes[0].backward(np.column_stack([output_gradient, value_gradient]))
        elif len(self._tapes) == 2:
            self._tapes[0].backward(output_gradient)
            self._tapes[1].backward(value_gradient)
        else:
            actor, critic, trunk = self._tapes
            trunk.backward(actor.backward(output_gradient, True) + critic.backward(value_gradient, True))
