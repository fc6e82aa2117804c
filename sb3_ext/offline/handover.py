"""Passing a cloned actor to an on-policy agent, weight for weight."""

from copy import deepcopy
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_ext.common.arguments import with_arguments
from sb3_ext.data.spaces import can_act, can_observe
from sb3_ext.networks.units import WHOLE, Units, units_of
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm


def _actor_layout(agent: Any) -> dict[str, Any]:
    policy = agent.policy
    normalizer = agent.get_vec_normalize_env()
    return {
        "features extractor": repr(policy.pi_features_extractor),
        "layers": repr(getattr(policy.mlp_extractor, "policy_net", policy.mlp_extractor)),
        "first and last layers": (policy.features_dim, repr(policy.action_net)),
        "distribution": type(policy.action_dist).__name__,
        "scaling of images": policy.normalize_images,
        "normalizing of observations": normalizer is not None and normalizer.norm_obs,
    }


def check_spaces(source: Any, model: Any) -> None:
    """A clone that was made without an env has only the spaces that its log implies, and those need only fit."""
    for name, fits in (("observation", can_observe), ("action", can_act)):
        ours, theirs = (getattr(one, f"{name}_space") for one in (source, model))
        if not (fits(ours, theirs) if source._made_without_env else ours == theirs):
            raise ValueError(f"The two actors differ in their {name} space: BC has {ours}, and the model has {theirs}")


def copy_actor(source: Any, model: Any) -> None:
    if not isinstance(model, OnPolicyAlgorithm) or not hasattr(model.policy, "pi_features_extractor"):
        raise ValueError(
            f"warm_start needs SAC, TD3, a DQN or an on-policy ActorCriticPolicy, not {type(model).__name__}"
        )
    ours, theirs = _actor_layout(source), _actor_layout(model)
    if source.env is None and not source._made_without_env:  # It was loaded without its VecNormalize, if it had one.
        del ours["normalizing of observations"]
    for name in ours:
        if ours[name] != theirs[name]:
            raise ValueError(
                f"The two actors differ in their {name}: BC has {ours[name]}, and the model has {theirs[name]}"
            )
    critic = "vf_features_extractor.", "value_net.", "mlp_extractor.value_net.", "units.returns.", "units.scale"
    weights = {key: value for key, value in source.policy.state_dict().items() if not key.startswith(critic)}
    source_units, units = units_of(source.policy), units_of(model.policy)
    # Implied spaces may have scales where the env's have none, as for flags.
    if source_units is not None and units is not None and source_units.keys == units.keys:
        source_units = None
    elif units is not None:
        unscaled = {f"units.{key}": value for key, value in units.state_without_scales().items()}
        weights = {key: value for key, value in weights.items() if not key.startswith("units.")}
        weights |= {key: value for key, value in unscaled.items() if not key.startswith(critic)}
    model.policy.load_state_dict(weights, strict=False)
    if source_units is not None:
        with th.no_grad():
            _fold(source_units, model.policy)
    if getattr(model, "use_masks", False):
        model._mask_memory = deepcopy(source._mask_memory)  # type: ignore[attr-defined]


def _fold(units: Units, policy: Any) -> None:
    """Rewrite the first and last layers of a policy without units, so that it acts as one with these would."""
    center, radius = units.action_transform
    if len(radius):
        policy.action_net.weight *= radius[:, None]
        policy.action_net.bias.mul_(radius).add_(center)
        policy.log_std += radius.log()
    if not units.keys:
        return
    extractor, first = policy.pi_features_extractor, [*policy.mlp_extractor.policy_net, policy.action_net][0]
    if type(extractor) not in (FlattenExtractor, CombinedExtractor) or type(first) is not nn.Linear:
        raise ValueError(
            f"warm_start cannot fold the observations' scales into a {type(extractor).__name__}. Hand over to an "
            "agent with auto_scale, or clone with auto_scale=False."
        )
    space, start = policy.observation_space, 0
    for key, part in space.items() if isinstance(space, spaces.Dict) else [(WHOLE, space)]:
        size = getattr(getattr(extractor, "extractors", {key: None})[key], "features_dim", get_flattened_obs_dim(part))
        if key in units.keys:
            center, gain, _ = units.standardizers[key].transform
            columns = first.weight[:, start : start + size]
            first.bias.sub_(columns.mul_(gain) @ center)
        start += size


@with_arguments
class _CriticOnly(PolicyGradientAlgorithm):
    n_steps: int = 1
    gamma: float = 0.99
    gae_lambda: float = 0.98

    def _check_overrides(self) -> None:
        """The policy is the model's own affair."""

    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        rollout = self.rollout_buffer.rollout()
        self._fit_critic(rollout, self._advantages(rollout, self.gae_lambda)[1], n_epochs=10, batch_size=64)


def fit_critic(model: Any, n_steps: int) -> None:
    """Fit the model's critic to its present actor, leaving its optimizer and its counters as they are."""
    options: Any = {"gamma": model.gamma, "device": model.device}
    options["policy_kwargs"] = getattr(model, "_policy_defaults", {}) | model.policy_kwargs
    options |= {"auto_scale": units_of(model.policy) is not None, "use_masks": getattr(model, "use_masks", True)}
    helper = _CriticOnly(model.policy_class, model.env, 3e-3, max(n_steps // (10 * model.n_envs), 1), **options)
    helper.set_logger(Logger(None, []))
    helper.policy.load_state_dict(model.policy.state_dict())
    helper.policy.optimizer = th.optim.Adam(helper.policy.parameters())
    units = units_of(helper.policy)
    for part in units.standardizers.values() if units else ():
        part.count.fill_(th.inf)  # The actor stays as it was cloned.
    fitted = helper.learn(n_steps).policy.state_dict()
    model.policy.load_state_dict(
        {k: v for k, v in fitted.items() if not k.startswith("units.observations")}, strict=False
    )
    model._last_obs = None
