"""Policy gradient under a KL constraint, by dual gradient descent."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_count, check_number, check_schedule
from sb3_ext.common.observations import select
from sb3_ext.common.schedules import FallingRate
from sb3_ext.policy_gradient.actor_critic import fill_in_ent_coef
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.rollout import Rollout


@with_arguments
class LagrangianPG(PolicyGradientAlgorithm):
    """Ascends E[ρA] − λ(KL − target_kl) on each rollout, then sets λ ← max(0, λ + α(KL − target_kl)).

    :param learning_rate: a number or a schedule; None falls with the number of rollouts.
    :param batch_size: size of the minibatches.
    :param n_epochs: passes over each rollout, by the actor and by the critic.
    :param target_kl: the mean KL wanted between the policies before and after a rollout; a number or a schedule.
    :param dual_learning_rate: α.
    :param multiplier: λ at first. The attribute of this name follows it.
    :param ent_coef: weight of the entropy bonus. None is 0.03, but 0 for Box actions and without `auto_scale`.
    """

    n_steps: int = 1024
    batch_size: int = 128
    n_epochs: int = 10
    gamma: float = 0.99
    gae_lambda: float = 0.95
    _: KW_ONLY
    target_kl: float | Schedule = 0.015
    dual_learning_rate: float = 10.0
    multiplier: float = 1.0
    ent_coef: Given[float | None, float] = None  # type: ignore[assignment]

    def _default_learning_rate(self) -> Any:
        return FallingRate(1e-3, 60)

    def _check_arguments(self) -> None:
        fill_in_ent_coef(self, 0.03 * self.auto_scale)
        super()._check_arguments()
        check_count("batch_size", self.batch_size)
        check_count("n_epochs", self.n_epochs)
        check_schedule("target_kl", self.target_kl, above=True)
        check_number("dual_learning_rate", self.dual_learning_rate, 0)
        check_number("multiplier", self.multiplier, 0)

    def _update(self, rollout: Rollout) -> None:
        advantages, value_targets = self._advantages(rollout, self.gae_lambda)
        actor, distribution = self._actor, self._actor.distribution
        old = actor(rollout.observations, rollout.masks())
        old_log_probs = distribution.log_prob(old, rollout.actions)

        for rows in self._minibatches(len(rollout), self.n_epochs, self.batch_size):
            tape, actions = actor.record(select(rollout.observations, rows), rollout.masks(rows)), rollout.actions[rows]
            ratios = np.exp(np.minimum(distribution.log_prob(tape.outputs, actions) - old_log_probs[rows], 20))
            ascent = distribution.score(tape.outputs, actions) * (ratios * advantages[rows])[:, None]
            ascent -= self.multiplier * distribution.kl_gradient(old[rows], tape.outputs)
            if self.ent_coef:
                ascent += self.ent_coef * distribution.entropy_gradient(tape.outputs)
            extra = self._extra(rollout, rows, tape.outputs)
            tape.backward(extra.joined("distribution", ascent / -len(rows)))
            extra.descend(self.policy.optimizer, [actor.parameters], self.max_grad_norm)

        kl = float(distribution.kl(old, actor(rollout.observations, rollout.masks())).mean())
        target_kl = FloatSchedule(self.target_kl)(self._current_progress_remaining)
        self.multiplier = max(0.0, self.multiplier + self.dual_learning_rate * (kl - target_kl))
        self.logger.record("train/kl_divergence", kl)
        self.logger.record("train/multiplier", self.multiplier)
        self._log_entropy(old)
        self._fit_critic(rollout, value_targets, self.n_epochs, self.batch_size)
