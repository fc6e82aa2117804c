"""REINFORCE that reuses recent episodes through importance sampling."""

from collections import deque
from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.common.schedules import FallingRate
from sb3_ext.ops.importance import ESTIMATORS, effective_sample_size, importance_ratios, per_decision_returns
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.episode_gradients import EpisodeGradients
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.policy_gradient.rollout import Rollout


@with_arguments
class OffPolicyREINFORCE(PolicyGradientAlgorithm):
    """After each batch, takes `n_epochs` steps of `REINFORCE` on the most recent episodes.

    :param importance: `"per_decision"` or `"trajectory"` (unbiased unless truncated), `"prefix"` or `"one_step"`.
    :param n_epochs: gradient steps after each batch.
    :param replay_episodes: how many earlier episodes are used beside each new batch. They are not saved.
    :param max_weight: truncate importance weights here; None does not truncate.
    """

    __slots__ = "_estimator", "_replay"

    n_episodes: int | None = REINFORCE.n_episodes
    _: KW_ONLY
    importance: str = "trajectory"
    n_epochs: int = 1
    replay_episodes: int = 2
    max_weight: float | None = 5.0
    gamma: float = REINFORCE.gamma
    baseline: str = REINFORCE.baseline
    reward_to_go: bool = REINFORCE.reward_to_go
    normalize_advantage: bool = REINFORCE.normalize_advantage
    learn_std: bool = REINFORCE.learn_std
    ent_coef: float = REINFORCE.ent_coef
    max_episode_steps: int = REINFORCE.max_episode_steps

    LIKE, INITIALIZERS, IS_UNBIASED = REINFORCE, REINFORCE.INITIALIZERS, True
    BUILT_IN, EDITABLE, UNUSED_HOOKS = REINFORCE.BUILT_IN, REINFORCE.EDITABLE, REINFORCE.UNUSED_HOOKS
    has_critic = REINFORCE.has_critic
    _idle_arguments, _episode_quota = REINFORCE._idle_arguments, REINFORCE._episode_quota

    def _default_learning_rate(self) -> Any:
        return FallingRate(3e-3, 1000)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        EpisodeGradients.check_arguments(self)
        check_choice("importance", self.importance, ESTIMATORS)
        check_count("n_epochs", self.n_epochs)
        check_count("replay_episodes", self.replay_episodes, 0)
        if self.max_weight is not None:
            check_number("max_weight", self.max_weight, 1)

    def _setup_model(self) -> None:
        super()._setup_model()
        # Statistics from earlier batches would hold the very episodes that are being replayed.
        self._estimator = EpisodeGradients(self, memory=0.0)
        #: Episodes, each with the log-probabilities that its actions had, and the scale that its rewards are in.
        self._replay: deque[tuple[Rollout, np.ndarray, float]] = deque()

    def _log_probs(self, rollout: Rollout) -> np.ndarray:
        outputs = self._actor(rollout.observations, rollout.masks())
        return self._actor.distribution.log_prob(outputs.astype(np.float64), rollout.actions)

    def _update(self, rollout: Rollout) -> None:
        log_probs, scale = self._log_probs(rollout), self.value_scale
        fresh = [(rollout.part(steps), log_probs[steps], scale) for steps in rollout.stretches()]
        kept = [*(one for one in self._replay if one[0].columns.keys() == rollout.columns.keys()), *fresh]
        batch = Rollout.joined([replace(one, rewards=one.rewards * (then / scale)) for one, _, then in kept])
        behavior = np.concatenate([logs for _, logs, _ in kept])
        for _ in range(self.n_epochs):
            self._estimator.ascend(batch, self._reweighted_gradients(batch, behavior))
        self._estimator.fit_baseline(rollout)
        self._replay = deque(kept, self.replay_episodes)

    def _reweighted_gradients(self, batch: Rollout, behavior_log_probs: np.ndarray) -> np.ndarray:
        estimator, log_ratios = self._estimator, self._log_probs(batch) - behavior_log_probs
        ratios = importance_ratios(self.importance, log_ratios, batch.ends, self.max_weight)
        if self.importance == "per_decision":
            weights = per_decision_returns(ratios, estimator.rewards(batch), batch.ends, self.gamma, self.reward_to_go)
        else:
            weights = ratios * estimator.weights(batch)
        # In episodes, so that it can be read against the number that were used.
        self.logger.record("train/effective_sample_size", effective_sample_size(ratios) / len(batch) * batch.ends.sum())
        return estimator(batch, weights, ratios)
