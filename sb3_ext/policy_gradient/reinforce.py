"""REINFORCE (Williams 1992), with the baseline of least variance."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.common.checks import check_choice
from sb3_ext.common.observations import select
from sb3_ext.networks.optimizer import descend
from sb3_ext.ops import baselines
from sb3_ext.ops.returns import discounted_sums, first_steps
from sb3_ext.policy_gradient.episodic import EpisodicAlgorithm
from sb3_ext.policy_gradient.rollout import Rollout

BASELINES = ("optimal", "optimal_per_parameter", "mean", "timestep", "value", "none")
CRITIC_BATCH_SIZE = 64


class REINFORCE(EpisodicAlgorithm):
    """One gradient step for each batch of whole episodes, along the mean over episodes of Σ_t score_t·(W_t − b).

    :param n_episodes: episodes an update; raised to the number of envs if that is larger.
    :param baseline: `"optimal"`, `"optimal_per_parameter"`, `"mean"`, `"timestep"`, `"value"` or `"none"`.
    :param reward_to_go: whether W_t is the return from step t, or that of the whole episode.
    :param normalize_advantage: divide W − b by the batch's standard deviation of W. No mean is subtracted.
    :param learn_std: whether a Gaussian policy learns its standard deviation.
    :param ent_coef: weight of the entropy, summed over each episode's steps.
    :param max_grad_norm: clip the gradient to this norm; None does not clip.
    :param max_episode_steps: an episode that lasts this long is cut, as if by a time limit.

    The other arguments are SB3's.
    """

    #: The share of a batch's baseline statistics that lasts into the next batch.
    BASELINE_MEMORY = 0.5

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 2e-3,
        n_episodes: int = 4,
        gamma: float = 0.99,
        baseline: str = "optimal",
        reward_to_go: bool = True,
        normalize_advantage: bool = False,
        learn_std: bool = True,
        ent_coef: float = 0.0,
        max_grad_norm: float | None = None,
        max_episode_steps: int = 10_000,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.n_episodes = n_episodes
        self.baseline = baseline
        self.reward_to_go = reward_to_go
        self.normalize_advantage = normalize_advantage
        self.learn_std = learn_std
        self.max_episode_steps = max_episode_steps
        self._baseline_sums: dict[str, np.ndarray] = {}
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            gamma=gamma,
            ent_coef=ent_coef,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("baseline", self.baseline, BASELINES)

    def _setup_model(self) -> None:
        super()._setup_model()
        if hasattr(self.policy, "log_std"):
            self.policy.log_std.requires_grad_(self.learn_std)

    @property
    def has_critic(self) -> bool:
        return self.baseline == "value"

    def _rewards(self, rollout: Rollout) -> np.ndarray:
        """With a critic, the last reward of an episode that was cut includes the value of what would have followed."""
        return rollout.rewards + self.gamma * self._final_values(rollout) if self.has_critic else rollout.rewards

    def _weights(self, rollout: Rollout, returns: np.ndarray) -> np.ndarray:
        """W_t."""
        return returns if self.reward_to_go else returns[first_steps(rollout.ends)]

    def _update(self, rollout: Rollout) -> None:
        returns = discounted_sums(self._rewards(rollout), rollout.ends, self.gamma)
        self._ascend(self._episode_gradients(rollout, self._weights(rollout, returns), np.ones(len(rollout))))
        self._fit_baseline(rollout, returns)

    def _fit_baseline(self, rollout: Rollout, returns: np.ndarray) -> None:
        """After the actor's step, so that the baseline has not seen the episodes that it was applied to."""
        if self.has_critic:
            self._fit_critic(rollout.observations, returns, n_epochs=1, batch_size=CRITIC_BATCH_SIZE)

    def _ascend(self, gradients: np.ndarray) -> None:
        parameters = self._actor.parameters
        parameters.set_gradient(-gradients.mean(0))
        self.logger.record("train/gradient_norm", descend(self.policy.optimizer, [parameters], self.max_grad_norm))
        if len(gradients) > 1:
            self.logger.record("train/gradient_variance", float(gradients.var(0, ddof=1, dtype=np.float64).sum()))

    def _episode_gradients(self, rollout: Rollout, weights: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """`[episodes, P]`: each episode's u − b·g, with u = Σ_t score_t·weight_t and g = Σ_t score_t·multiplier_t."""
        episodes, is_optimal = rollout.stretches(), self.baseline.startswith("optimal")
        used = self._step_baselines(rollout, weights, multipliers)
        advantages = weights - used * multipliers

        actor, distribution = self._actor, self._distribution
        weighted_scores, scores, bonuses, outputs = [], [], [], []
        for steps in episodes:
            tape = actor.record(select(rollout.observations, steps))
            score = distribution.score(tape.outputs, rollout.actions[steps])
            weighted_scores.append(tape.pull_back(score * advantages[steps, None]))
            if is_optimal:
                scores.append(tape.pull_back(score * multipliers[steps, None]))
            if self.ent_coef:
                bonuses.append(tape.pull_back(distribution.entropy_gradient(tape.outputs) * multipliers[steps, None]))
            outputs.append(tape.outputs)

        gradients = np.array(weighted_scores)
        if is_optimal:
            terms = baselines.optimal_terms(np.array(scores), gradients, self.baseline == "optimal_per_parameter")
            used = self._from_other_episodes(terms).astype(np.float32)
            gradients -= used.reshape(len(episodes), -1) * scores
        if self.normalize_advantage and (spread := weights.std()) > 1e-8:
            gradients /= spread
        self.logger.record("train/baseline", float(used.mean()))
        self.logger.record("train/entropy_loss", -float(distribution.entropy(np.concatenate(outputs)).mean()))
        return gradients + self.ent_coef * np.array(bonuses) if self.ent_coef else gradients

    def _step_baselines(self, rollout: Rollout, weights: np.ndarray, multipliers: np.ndarray) -> np.ndarray:
        """`[N]`: the baselines that need no gradient, and 0 for the others."""
        if self.baseline == "value":
            return self._critic(rollout.observations)[:, 0]
        if self.baseline not in ("mean", "timestep"):
            return np.zeros(len(rollout))
        terms = baselines.mean_terms if self.baseline == "mean" else baselines.timestep_terms
        by_episode = ([steps[episode] for episode in rollout.stretches()] for steps in (weights, multipliers))
        table = self._from_other_episodes(terms(*by_episode))
        episodes, times = rollout.ends.cumsum() - rollout.ends, np.arange(len(rollout)) - first_steps(rollout.ends)
        return table[episodes] if self.baseline == "mean" else table[episodes, times]

    def _from_other_episodes(self, terms: np.ndarray) -> np.ndarray:
        """Each episode's baseline from the rest of its batch and, fading, from earlier batches."""
        earlier = np.zeros_like(terms[:, 0])
        if (sums := self._baseline_sums.get(self.baseline)) is not None:
            # The longest episode differs from batch to batch.
            shared = tuple(map(slice, np.minimum(sums.shape, earlier.shape)))
            earlier[shared] = sums[shared]
        self._baseline_sums = {self.baseline: self.BASELINE_MEMORY * (earlier + terms.sum(1))}
        return baselines.leave_one_out(terms, earlier)
