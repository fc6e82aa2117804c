"""Natural policy gradient (Kakade 2001)."""

import math
from typing import Any

import numpy as np
from scipy.linalg.blas import dsyrk
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_memory, check_number, check_schedule
from sb3_ext.common.observations import select
from sb3_ext.common.schedules import FallingRate
from sb3_ext.networks.network import Observations, Tape
from sb3_ext.networks.optimizer import DIVERGED
from sb3_ext.ops.distributions import LinearMap
from sb3_ext.ops.natural_gradient import conjugate_gradient, exact_solve, kl_normalized_step
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.rollout import Rollout

#: The Fisher matrix of this many parameters takes 0.8 GB.
MAX_EXACT_PARAMETERS = 10_000


def finite(vector: np.ndarray) -> np.ndarray:
    if not np.isfinite(vector).all():
        raise ValueError(DIVERGED)
    return vector


def check_solver(agent: Any) -> None:
    check_count("batch_size", agent.batch_size)
    check_count("cg_max_steps", agent.cg_max_steps)
    check_number("cg_damping", agent.cg_damping, 0)
    check_count("n_critic_updates", agent.n_critic_updates, 0)


def gradient_and_fisher(agent: Any, rollout: Rollout, tape: Tape, weights: np.ndarray) -> tuple[np.ndarray, LinearMap]:
    """g, the gradient of the mean of weight·log π less `extra_loss`; and the product with the Fisher matrix F."""
    distribution, extra = agent._actor.distribution, agent._extra(rollout, outputs=tape.outputs)
    weighted_scores = distribution.score(tape.outputs, rollout.actions) * weights[:, None]
    tape.backward(extra.joined("distribution", weighted_scores / -len(rollout)))
    extra.add_to([tape.parameters])
    output_fisher = distribution.fisher(tape.outputs)

    def fisher(vector: np.ndarray) -> np.ndarray:
        return tape.pull_back(output_fisher(tape.push_forward(vector))) / len(rollout)

    return finite(-tape.parameters.copy_of_gradient()), fisher


@with_arguments
class NPG(PolicyGradientAlgorithm):
    """Solves (F + damping·I) x = g, then steps θ += sqrt(2·target_kl / xᵀFx)·x. There is no line search.

    :param learning_rate: the critic's. The actor's step is set by `target_kl`.
    :param batch_size: size of the critic's minibatches.
    :param target_kl: mean KL between the policies before and after a step; a number or a schedule. If it is not
        given, a tenth of the default is taken while the episodes keep equalling the best so far.
    :param solver: `"cg"` for conjugate gradient, or `"exact"` to build F (at most 10,000 actor parameters).
    :param cg_max_steps: iterations of conjugate gradient.
    :param cg_damping: added to the diagonal of F, by both solvers.
    :param n_critic_updates: passes of the critic over each rollout.
    :param max_grad_norm: clip the critic's gradient to this norm; None does not clip.
    """

    learning_rate: float | Schedule = 1e-3
    n_steps: int = 1024
    batch_size: int = 128
    gamma: float = 0.99
    gae_lambda: float = 0.9
    target_kl: float | Schedule = 0.015
    solver: str = "cg"
    cg_max_steps: int = 15
    cg_damping: float = 0.1
    n_critic_updates: int = 10

    def __post_init__(self, _init_setup_model: bool) -> None:
        #: The share of the default `target_kl` to take. A full step along a perfect policy's noise would lose it.
        self._kl_share = None if "target_kl" in self._passed else FallingRate(1, math.inf)
        super().__post_init__(_init_setup_model)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_solver(self)
        check_schedule("target_kl", self.target_kl, above=True)
        check_choice("solver", self.solver, ("cg", "exact"))

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.solver == "exact" and (size := self._actor.parameters.size) > MAX_EXACT_PARAMETERS:
            raise ValueError(
                f"solver='exact' takes at most {MAX_EXACT_PARAMETERS:,} actor parameters, and this policy has "
                f"{size:,}. Use solver='cg' or a smaller net_arch."
            )
        if self.solver == "exact":
            check_memory("The exact Fisher matrix", 8 * size**2, "Use solver='cg' or a smaller net_arch.")

    def _on_env_reset(self) -> None:
        super()._on_env_reset()
        if self._kl_share is not None and not self.num_timesteps:
            self._kl_share.restart()

    def _note_return(self, episode_return: float) -> None:
        super()._note_return(episode_return)
        if self._kl_share is not None:
            self._kl_share.follow(episode_return)

    def _update(self, rollout: Rollout) -> None:
        advantages, value_targets = self._advantages(rollout, self.gae_lambda)
        actor, distribution = self._actor, self._actor.distribution
        tape = actor.record(rollout.observations, rollout.masks())
        old, (gradient, fisher) = tape.outputs, gradient_and_fisher(self, rollout, tape, advantages)
        if self.solver == "cg":
            direction = conjugate_gradient(fisher, gradient, self.cg_damping, self.cg_max_steps)
        else:
            direction = exact_solve(self._fisher_matrix(rollout.observations, old), gradient, self.cg_damping)
        target_kl = FloatSchedule(self.target_kl)(self._current_progress_remaining)
        if self._kl_share is not None and self.auto_scale and self.target_kl == NPG.target_kl:
            target_kl *= self._kl_share(1)
        actor.parameters.move(finite(kl_normalized_step(fisher, direction, target_kl)))

        new = actor(rollout.observations, rollout.masks())
        ratios = np.exp(distribution.log_prob(new, rollout.actions) - distribution.log_prob(old, rollout.actions))
        self.logger.record("train/kl_divergence", float(distribution.kl(old, new).mean()))
        self.logger.record("train/policy_objective", float(np.mean(ratios * advantages)))
        self._log_entropy(old)
        self._fit_critic(rollout, value_targets, self.n_critic_updates, self.batch_size)

    def _fisher_matrix(self, observations: Observations, outputs: np.ndarray) -> np.ndarray:
        """F = mean over states of JᵀMJ, with M the Fisher matrix in the outputs. Only the upper triangle is filled."""
        actor, (n_states, n_outputs) = self._actor, outputs.shape
        output_fisher = actor.distribution.fisher(outputs.astype(np.float64))
        matrix = np.zeros((actor.parameters.size,) * 2, order="F")
        rows = []
        columns = np.stack([output_fisher(np.broadcast_to(unit, outputs.shape)) for unit in np.eye(n_outputs)], axis=1)
        for state, (variances, axes) in enumerate(zip(*np.linalg.eigh(columns), strict=True)):
            tape = actor.record(select(observations, slice(state, state + 1)))
            rows += [
                tape.pull_back(axis * np.sqrt(variance))
                for variance, axis in zip(variances, axes.T, strict=True)
                if variance > 1e-12
            ]
            if rows and (len(rows) >= 1024 or state == n_states - 1):
                matrix = dsyrk(1 / n_states, np.array(rows, np.float64).T, 1.0, matrix, overwrite_c=True)
                rows = []
        return matrix
