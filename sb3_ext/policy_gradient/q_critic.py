"""A learned Q-function beside an actor, as the agent's `q_net` and `q_optimizer`."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor
from stable_baselines3.dqn.policies import QNetwork

from sb3_ext.common.extra_loss import NoExtraLoss
from sb3_ext.networks.network import Observations, Tape
from sb3_ext.networks.units import WHOLE, attach_units, units_of

_ACTION = "_action"


def _as_dict(observations: Any) -> dict[str, Any]:
    return dict(observations) if isinstance(observations, dict | spaces.Dict) else {WHOLE: observations}


def make_q_critic(agent: Any) -> tuple[QNetwork, Any]:
    """A network of its own, with the layers of the policy's critic, and an optimizer like the policy's.

    It has an output for each Discrete action, and takes any other kind of action as an input.
    """
    policy, actions = agent.policy, agent.action_space
    if isinstance(actions, spaces.Discrete):
        inputs, extractor = agent.observation_space, policy.make_features_extractor()
    else:
        inputs = spaces.Dict(_as_dict(agent.observation_space) | {_ACTION: actions})
        extractor = CombinedExtractor(inputs, normalized_image=not policy.normalize_images)
        actions = spaces.Discrete(1)
    layers = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
    options = extractor.features_dim, layers or [64], policy.activation_fn, policy.normalize_images
    q_net = QNetwork(inputs, actions, extractor, *options).to(agent.device)
    if (units := units_of(policy)) is not None:
        attach_units(units, q_net)
    settings = {"lr": agent.lr_schedule(1), **policy.optimizer_kwargs}
    return q_net, policy.optimizer_class(q_net.parameters(), **settings)


def q_inputs(agent: Any, observations: Observations, actions: np.ndarray) -> tuple[Observations, tuple[Any, Any]]:
    """What to give the network, and where in its outputs Q(s,a) then lies."""
    rows, actor = np.arange(len(actions)), agent._actor
    if isinstance(agent.action_space, spaces.Discrete):
        return observations, (rows, actions)
    clipped = actor.scaled(actor.for_env(actions)).reshape(-1, *agent.action_space.shape)
    return _as_dict(observations) | {_ACTION: clipped}, (rows, 0)


def fit_q(agent: Any, tape: Tape, taken: tuple[Any, Any], targets: np.ndarray, extra: NoExtraLoss) -> None:
    """One step on the mean of (Q(s,a) − target)²."""
    errors, gradient = tape.outputs[taken] - targets, np.zeros(tape.outputs.shape, np.float32)
    gradient[taken] = errors * (2 / len(errors))
    tape.backward(extra.joined("q_values", gradient))
    agent.q_optimizer.param_groups[0]["lr"] = agent.policy.optimizer.param_groups[0]["lr"]
    extra.descend(agent.q_optimizer, [tape.parameters], agent.max_grad_norm)
    agent.logger.record("train/q_loss", float(errors.dot(errors)) / len(errors) * agent.value_scale**2)


def q_values(agent: Any, observation: Observations) -> np.ndarray:
    """Q(s,·): `[A]` for one observation, `[N, A]` for a batch."""
    if agent.q_net is None or not isinstance(agent.action_space, spaces.Discrete):
        raise ValueError("q_values needs Discrete actions and an agent that learns Q")
    batch, is_batch = agent._as_batch(observation)
    return (agent._q(batch) * agent.value_scale)[slice(None) if is_batch else 0]
