"""Trust region policy optimization (Schulman et al. 2015)."""

from dataclasses import KW_ONLY, replace

import numpy as np
import sb3_contrib
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_count, check_number
from sb3_ext.common.observations import select
from sb3_ext.ops.natural_gradient import conjugate_gradient, kl_normalized_step
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.npg import NPG, check_solver, finite, gradient_and_fisher
from sb3_ext.policy_gradient.rollout import ESTIMATES, Rollout


@with_arguments
class TRPO(PolicyGradientAlgorithm, sb3_contrib.TRPO):
    """sb3-contrib's TRPO: the step of `NPG`, shortened until E[ρA] has risen and the KL is under `target_kl`.

    :param cg_damping: added to the diagonal of F.
    :param line_search_shrinking_factor: each try's step, as a share of the one before.
    :param line_search_max_iter: tries before the step is given up.
    :param target_kl: the most KL between the policies after and before a step.
    :param sub_sampling_factor: the actor learns from one step in this many.
    """

    learning_rate: float | Schedule = 1e-3
    n_steps: int = 2048
    batch_size: int = 128
    gamma: float = 0.99
    cg_max_steps: int = 15
    cg_damping: float = 0.1
    line_search_shrinking_factor: float = 0.8
    line_search_max_iter: int = 10
    n_critic_updates: int = 10
    gae_lambda: float = 0.95
    _: KW_ONLY
    target_kl: float = 0.01
    sub_sampling_factor: int = 1

    TWIN, EDITABLE, LIKE = sb3_contrib.TRPO, ESTIMATES, NPG

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_solver(self)
        check_number("target_kl", self.target_kl, 0, above=True)
        check_number("line_search_shrinking_factor", self.line_search_shrinking_factor, 0, 1, above=True)
        check_count("line_search_max_iter", self.line_search_max_iter)
        check_count("sub_sampling_factor", self.sub_sampling_factor)

    def _update(self, rollout: Rollout) -> None:
        advantages, targets = self._raw_advantages(rollout, self.gae_lambda)
        rows = np.random.permutation(len(rollout))[:: self.sub_sampling_factor]
        fields = {
            name: select(getattr(rollout, name), rows) for name in ("observations", "actions", "rewards", "columns")
        }
        self._step_actor(
            replace(rollout, **fields), self._normalized(advantages[rows]), self._old_log_probs(rollout)[rows]
        )
        self._fit_critic(rollout, targets, self.n_critic_updates, self.batch_size)

    def _step_actor(self, steps: Rollout, advantages: np.ndarray, old_log_probs: np.ndarray) -> None:
        actor, distribution = self._actor, self._actor.distribution

        def terms(outputs: np.ndarray) -> np.ndarray:
            return np.exp(distribution.log_prob(outputs, steps.actions) - old_log_probs) * advantages

        tape = actor.record(steps.observations, steps.masks())
        gradient, fisher = gradient_and_fisher(self, steps, tape, terms(old := tape.outputs))
        # sb3-contrib takes the mean of the KL over the dimensions of a Box or MultiBinary action, and not its sum.
        share = 1 / steps.actions[0].size if isinstance(self.action_space, spaces.Box | spaces.MultiBinary) else 1

        def damped(vector: np.ndarray) -> np.ndarray:
            return share * fisher(vector) + self.cg_damping * vector

        step = finite(
            kl_normalized_step(damped, conjugate_gradient(damped, gradient, 0, self.cg_max_steps), self.target_kl)
        )

        def penalty(outputs: np.ndarray) -> float:
            return self._extra(steps, outputs=outputs).value

        start, objective, found = actor.parameters.copy_of_values(), terms(old).mean(), None
        to_beat = objective - penalty(old)
        for attempt in range(self.line_search_max_iter):
            actor.parameters.set_values(start + self.line_search_shrinking_factor**attempt * step)
            new = actor(steps.observations, steps.masks())
            kl, reached = share * distribution.kl(new, old).mean(), terms(new).mean()
            if kl < self.target_kl and reached - penalty(new) > to_beat:
                found = reached, kl
                break
        else:
            actor.parameters.set_values(start)
        for name, value in zip(("policy_objective", "kl_divergence_loss"), found or (objective, 0), strict=True):
            self.logger.record(f"train/{name}", float(value))
        self.logger.record("train/is_line_search_success", float(found is not None))
