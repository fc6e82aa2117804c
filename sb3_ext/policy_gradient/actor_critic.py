"""Actor-critic, with each of the textbook's choices of weight."""

from dataclasses import KW_ONLY
from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.common.extra_loss import NoExtraLoss
from sb3_ext.common.schedules import FallingRate
from sb3_ext.networks.actor_critic import JointTape
from sb3_ext.networks.initial_weights import spread_first_layers
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network
from sb3_ext.networks.q_network import last_layer, q_network
from sb3_ext.policy_gradient import q_critic
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.episodic import EpisodeQuota
from sb3_ext.policy_gradient.rollout import Rollout

ADVANTAGES = ("td", "n_step", "return", "q", "advantage")


def joint_backward(
    agent: Any, tape: JointTape, actions: np.ndarray, weights: np.ndarray, errors: np.ndarray, extra: NoExtraLoss
) -> None:
    """The gradient of the mean of −weight·log π − ent_coef·entropy + vf_coef·error², where error = V − target."""
    distribution, size = tape.distribution, len(errors)
    ascent = distribution.score(tape.outputs, actions) * weights[:, None]
    if agent.ent_coef:
        ascent += agent.ent_coef * distribution.entropy_gradient(tape.outputs)
    tape.backward(
        extra.joined("distribution", ascent / -size), extra.joined("values", errors * (2 * agent.vf_coef / size))
    )


def joint_step(
    agent: Any, rollout: Rollout, tape: JointTape, weights: np.ndarray, targets: np.ndarray, extra: NoExtraLoss
) -> None:
    errors = tape.values - targets
    joint_backward(agent, tape, rollout.actions, weights, errors, extra)
    extra.descend(agent.policy.optimizer, tape.vectors, agent.max_grad_norm)
    agent.logger.record("train/value_loss", errors.dot(errors) / len(errors) * agent.value_scale**2)
    agent._log_entropy(tape.outputs)


def n_step_update(agent: Any, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
    """The update of A2C and A3C. Returns the actor's outputs before it, and the advantages."""
    tape = JointTape(agent._actor, agent._critic, rollout.observations, rollout.masks())
    advantages, targets = agent._advantages(rollout, agent.gae_lambda, tape.values)
    joint_step(
        agent, rollout, tape, advantages, targets, agent._extra(rollout, outputs=tape.outputs, values=tape.values)
    )
    return tape.outputs, advantages


def fill_in_ent_coef(agent: Any, discrete: float = 0.01) -> None:
    if agent.ent_coef is None:
        agent.ent_coef = 0.0 if isinstance(agent.action_space, spaces.Box) else discrete


def rms_prop_kwargs(agent: Any) -> dict[str, Any]:
    """As in SB3's `A2C`."""
    if not agent.use_rms_prop or "optimizer_class" in agent.policy_kwargs:
        return {}
    return {"optimizer_class": th.optim.RMSprop, "optimizer_kwargs": {"alpha": 0.99, "eps": agent.rms_prop_eps}}


@with_arguments
class ActorCritic(PolicyGradientAlgorithm):
    """One step for each rollout on −weight·log π − ent_coef·entropy + vf_coef·(V − target)², averaged over its steps.

    :param learning_rate: a number or a schedule; None falls with the number of updates.
    :param advantage: the weight. `"td"`: r + γV(s′) − V(s). `"n_step"`: the same up to the end of the rollout.
        `"return"`: G − V(s), from one whole episode an env in place of `n_steps`. `"q"`: a learned Q(s,a).
        `"advantage"`: Q(s,a) − V(s). Q and V learn from the same n-step targets.
    :param ent_coef: weight of the entropy bonus. None is 0.01, but 0 for Box actions, whose entropy has no bound.
    :param use_rms_prop: RMSprop in place of Adam, unless `policy_kwargs` names an optimizer.
    :param rms_prop_eps: its ε.
    :param max_episode_steps: where `"return"` cuts an episode, as if by a time limit.
    """

    n_steps: int = 32
    gamma: float = 0.99
    _: KW_ONLY
    advantage: str = "n_step"
    gae_lambda: float = 1.0
    ent_coef: Given[float | None, float] = None  # type: ignore[assignment]
    vf_coef: float = 0.5
    max_grad_norm: float | None = 0.5
    normalize_advantage: bool = False
    use_rms_prop: bool = False
    rms_prop_eps: float = 1e-5
    max_episode_steps: int = 10_000

    LOG_INTERVAL, INITIALIZERS = 100, (spread_first_layers,)
    BUILT_IN = *PolicyGradientAlgorithm.BUILT_IN, "use_rms_prop", "rms_prop_eps", "_learns_q"
    UNUSED_HOOKS = PolicyGradientAlgorithm.UNUSED_HOOKS | {"_apply_gradients": "train", "_fit_q": "extra_loss"}
    q_net = cast(Any, None)
    q_values = q_critic.q_values
    _default_policy_kwargs = rms_prop_kwargs

    def _default_learning_rate(self) -> Any:
        return FallingRate(2e-3, 1000)

    @property
    def _learns_q(self) -> bool:
        return self.advantage in ("q", "advantage")

    def _check_arguments(self) -> None:
        fill_in_ent_coef(self)
        super()._check_arguments()
        check_choice("advantage", self.advantage, ADVANTAGES)
        check_count("max_episode_steps", self.max_episode_steps)
        check_number("rms_prop_eps", self.rms_prop_eps, 0, above=True)

    def _idle_arguments(self) -> dict[str, str]:
        idle = {"max_episode_steps": "with advantage='n_step'"} if self.advantage == "n_step" else {}
        idle |= super()._idle_arguments()
        return idle | ({} if rms_prop_kwargs(self) else {"rms_prop_eps": "without use_rms_prop"})

    def _setup_model(self) -> None:
        super()._setup_model()
        if self._learns_q:
            self.q_net, self.q_optimizer = q_critic.make_q_critic(self)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", *["q_net", "q_optimizer"] * self._learns_q], []

    @live
    def _q(self) -> tuple[Network, list[nn.Module]]:
        return q_network(self.q_net, self.policy)

    def _value_layers(self) -> list[nn.Module]:
        return super()._value_layers() + (last_layer(self.q_net) if self.q_net else [])

    def _episode_quota(self) -> EpisodeQuota | None:
        return EpisodeQuota(self.rollout_buffer, 1, self.max_episode_steps) if self.advantage == "return" else None

    def _run_extra(self, extra: Any, trained: list[Any], observations: Any) -> NoExtraLoss:
        if self.q_net is None:
            return super()._run_extra(extra, trained, observations)
        if isinstance(self.action_space, spaces.Discrete):
            extra.offer_values("q_values", lambda: self._q(observations))
        return extra.run([*trained, self._q.parameters], self.policy.optimizer, self.q_optimizer)

    def _update(self, rollout: Rollout) -> None:
        tape = JointTape(self._actor, self._critic, rollout.observations, rollout.masks())
        decay = {"td": 0.0, "return": 1.0}.get(self.advantage, self.gae_lambda)
        weights, targets = self._advantages(rollout, decay, tape.values)
        extra = self._extra(rollout, outputs=tape.outputs, values=tape.values)
        if self._learns_q:
            inputs, taken = q_critic.q_inputs(self, rollout.observations, rollout.actions)
            q_tape = self._q.record(inputs)
            learned = q_tape.outputs[taken] - (tape.values if self.advantage == "advantage" else 0)
            weights = self._normalized(rollout.edits.get("advantages", learned))
            q_critic.fit_q(self, q_tape, taken, targets, extra)
        joint_step(self, rollout, tape, weights, targets, extra)
