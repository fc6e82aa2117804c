"""Proximal policy optimization (Schulman et al. 2017)."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import stable_baselines3 as sb3
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_count, check_number, check_schedule
from sb3_ext.common.observations import select
from sb3_ext.networks.actor_critic import JointTape
from sb3_ext.networks.initial_weights import smooth_critic
from sb3_ext.ops.surrogate import clipped_errors, clipped_surrogate
from sb3_ext.policy_gradient.actor_critic import joint_backward
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.rollout import ESTIMATES, Rollout


@with_arguments
class PPO(PolicyGradientAlgorithm, sb3.PPO):
    """SB3's PPO. Descends −min(ρA, clip(ρ)·A) − ent_coef·entropy + vf_coef·(V − target)², by minibatches.

    :param batch_size: size of the minibatches.
    :param n_epochs: passes over each rollout.
    :param clip_range: how far ρ may be from 1 and still gain; a number or a schedule.
    :param clip_range_vf: the same for a value's change, in the env's units. None does not clip.
    :param normalize_advantage: give the advantages of each minibatch mean 0 and deviation 1.
    :param target_kl: end an update early once a minibatch's KL from the old policy passes 1.5 times this.
    """

    learning_rate: float | Schedule = 3e-4
    n_steps: int = 2048
    batch_size: int = 64
    n_epochs: int = 10
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_range: Given[float | Schedule, Any] = 0.2  # type: ignore[assignment]
    clip_range_vf: Given[float | Schedule | None, Any] = None  # type: ignore[assignment]
    _: KW_ONLY
    ent_coef: float = 0.0
    vf_coef: float = 0.5
    max_grad_norm: float | None = 0.5  # type: ignore[assignment]
    target_kl: float | None = None

    TWIN, EDITABLE, INITIALIZERS = sb3.PPO, ESTIMATES, (smooth_critic,)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("batch_size", self.batch_size)
        check_count("n_epochs", self.n_epochs)
        check_schedule("clip_range", self.clip_range)
        self.clip_range = FloatSchedule(self.clip_range)
        if self.clip_range_vf is not None:
            check_schedule("clip_range_vf", self.clip_range_vf, above=True)
            self.clip_range_vf = FloatSchedule(self.clip_range_vf)
        if self.target_kl is not None:
            check_number("target_kl", self.target_kl, 0)

    def _scheduled(self, name: str) -> float:
        self.logger.record(
            f"train/{name}", value := FloatSchedule(getattr(self, name))(self._current_progress_remaining)
        )
        return value

    def _update(self, rollout: Rollout) -> None:
        actor, critic, distribution = self._actor, self._critic, self._actor.distribution
        old_values, old_log_probs = self._old_values(rollout), self._old_log_probs(rollout)
        advantages, targets = self._raw_advantages(rollout, self.gae_lambda, old_values)
        clip_range, targets = self._scheduled("clip_range"), targets.astype(np.float32)
        value_range = None if self.clip_range_vf is None else self._scheduled("clip_range_vf") / self.value_scale
        losses, outputs, too_far = [], [], False

        for n_epochs in range(1, self.n_epochs + 1):  # noqa: B007
            kls = []
            for rows in self._minibatches(len(rollout), 1, self.batch_size):
                tape = JointTape(actor, critic, select(rollout.observations, rows), rollout.masks(rows))
                log_ratios = distribution.log_prob(tape.outputs, actions := rollout.actions[rows]) - old_log_probs[rows]
                slopes, objective, clipped, kl = clipped_surrogate(
                    log_ratios, self._normalized(advantages[rows]), clip_range
                )
                errors = pulls = tape.values - targets[rows]
                if value_range is not None:
                    errors, free = clipped_errors(tape.values, old_values[rows], targets[rows], value_range)
                    pulls = errors * free
                losses.append((-objective, errors.dot(errors) / len(rows), clipped))
                outputs.append(tape.outputs)
                kls.append(kl)
                if too_far := self.target_kl is not None and kl > 1.5 * self.target_kl:
                    break
                extra = self._extra(rollout, rows, tape.outputs, tape.values)
                joint_backward(self, tape, actions, slopes, pulls, extra)
                extra.descend(self.policy.optimizer, tape.vectors, self.max_grad_norm)
            if too_far:
                break

        self._n_updates += n_epochs - 1  # SB3 counts epochs, and `train` adds one.
        self._log(losses, outputs, kls)

    def _log(self, losses: list[tuple[float, float, float]], outputs: list[np.ndarray], kls: list[float]) -> None:
        (policy_loss, value_loss, clipped), record = np.mean(losses, axis=0), self.logger.record
        entropies = [-self._entropy_loss(part) for part in (np.concatenate(outputs), outputs[-1])]
        record("train/entropy_loss", -entropies[0])
        record("train/policy_gradient_loss", policy_loss)
        record("train/value_loss", value_loss * self.value_scale**2)
        record("train/approx_kl", np.mean(kls))
        record("train/clip_fraction", clipped)
        last_value_loss = losses[-1][1] * self.value_scale**2
        record("train/loss", float(losses[-1][0] - self.ent_coef * entropies[1] + self.vf_coef * last_value_loss))
