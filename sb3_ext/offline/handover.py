"""Passing a cloned actor to an agent that goes on by reinforcement."""

from typing import Any

import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ext.policy_gradient.acting import ActorAgent
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.rollout import Rollout


def _actor_layout(agent: Any) -> dict[str, Any]:
    policy = agent.policy
    normalizer = agent.get_vec_normalize_env()
    return {
        "observation space": policy.observation_space,
        "action space": policy.action_space,
        "features extractor": repr(policy.pi_features_extractor),
        "layers": repr(getattr(policy.mlp_extractor, "policy_net", policy.mlp_extractor)),
        "distribution": type(policy.action_dist).__name__,
        "scaling of images": policy.normalize_images,
        "normalizing of observations": normalizer is not None and normalizer.norm_obs,
    }


def copy_actor(source: ActorAgent, model: OnPolicyAlgorithm) -> None:
    if not isinstance(model, OnPolicyAlgorithm) or not hasattr(model.policy, "pi_features_extractor"):
        raise ValueError(f"warm_start needs an on-policy model with an ActorCriticPolicy, not {type(model).__name__}")
    ours, theirs = _actor_layout(source), _actor_layout(model)
    for name in ours:
        if ours[name] != theirs[name] and (source.env is not None or not name.startswith("normalizing")):
            raise ValueError(
                f"The two actors differ in their {name}: BC has {ours[name]}, and the model has {theirs[name]}"
            )
    critic = "vf_features_extractor.", "value_net.", "mlp_extractor.value_net."
    model.policy.load_state_dict(
        {key: value for key, value in source.policy.state_dict().items() if not key.startswith(critic)}, strict=False
    )


class _CriticOnly(PolicyGradientAlgorithm):
    normalize_advantage = False

    def _update(self, rollout: Rollout) -> None:
        self._fit_critic(
            rollout.observations, self._advantages(rollout, self.gae_lambda)[1], n_epochs=10, batch_size=64
        )


def fit_critic(model: OnPolicyAlgorithm, n_steps: int) -> None:
    """Fit the model's critic to its present actor, leaving its optimizer and its counters as they are."""
    if model.env is None:
        raise ValueError(
            "warm_start fits the critic in the model's env, and it has none. Set one, or pass critic_steps=0."
        )
    options: Any = {"learning_rate": 3e-3, "gamma": model.gamma, "gae_lambda": 0.98, "device": model.device}
    rollout_steps = max(n_steps // (10 * model.n_envs), 1)
    policy_class: Any = model.policy_class
    helper = _CriticOnly(policy_class, model.env, n_steps=rollout_steps, policy_kwargs=model.policy_kwargs, **options)
    helper.set_logger(Logger(None, []))
    helper.policy.load_state_dict(model.policy.state_dict())
    helper.policy.optimizer = th.optim.Adam(helper.policy.parameters())
    model.policy.load_state_dict(helper.learn(n_steps).policy.state_dict())
    model._last_obs = None
