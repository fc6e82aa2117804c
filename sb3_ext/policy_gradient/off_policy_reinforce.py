"""REINFORCE that reuses recent episodes through importance sampling."""

from collections import deque
from typing import Any

import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.ops.importance import ESTIMATORS, effective_sample_size, importance_ratios, per_decision_returns
from sb3_ext.ops.returns import discounted_sums
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.policy_gradient.rollout import Rollout


class OffPolicyREINFORCE(REINFORCE):
    """After each batch, takes `n_epochs` gradient steps on the most recent episodes.

    :param importance: `"per_decision"` or `"trajectory"` (unbiased unless truncated), `"prefix"` or `"one_step"`.
    :param replay_episodes: how many earlier episodes are used beside each new batch. They are not saved.
    :param max_weight: truncate importance weights here; None does not truncate.

    The other arguments are those of `REINFORCE`.
    """

    # Statistics from earlier batches would hold the very episodes that are being replayed.
    BASELINE_MEMORY = 0.0

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 2e-3,
        n_episodes: int = 2,
        *,
        importance: str = "per_decision",
        n_epochs: int = 2,
        replay_episodes: int = 10,
        max_weight: float | None = 5.0,
        **kwargs: Any,
    ) -> None:
        self.importance = importance
        self.n_epochs = n_epochs
        self.replay_episodes = replay_episodes
        self.max_weight = max_weight
        super().__init__(policy, env, learning_rate, n_episodes, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("importance", self.importance, ESTIMATORS)
        check_count("n_epochs", self.n_epochs)
        check_count("replay_episodes", self.replay_episodes, 0)
        if self.max_weight is not None:
            check_number("max_weight", self.max_weight, 1)

    def _setup_model(self) -> None:
        super()._setup_model()
        #: Episodes, each with the log-probabilities that its actions had.
        self._replay: deque[tuple[Rollout, np.ndarray]] = deque(maxlen=self.replay_episodes)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_replay"]

    def _log_probs(self, rollout: Rollout) -> np.ndarray:
        return self._distribution.log_prob(self._actor(rollout.observations).astype(np.float64), rollout.actions)

    def _update(self, rollout: Rollout) -> None:
        log_probs = self._log_probs(rollout)
        fresh = [(rollout.part(steps), log_probs[steps]) for steps in rollout.stretches()]
        episodes, behavior = zip(*self._replay, *fresh, strict=True)
        batch = Rollout.joined(episodes)
        for _ in range(self.n_epochs):
            self._ascend(self._reweighted_gradients(batch, np.concatenate(behavior)))
        self._fit_baseline(rollout, discounted_sums(self._rewards(rollout), rollout.ends, self.gamma))
        self._replay.extend(fresh)

    def _reweighted_gradients(self, batch: Rollout, behavior_log_probs: np.ndarray) -> np.ndarray:
        ratios = importance_ratios(
            self.importance, self._log_probs(batch) - behavior_log_probs, batch.ends, self.max_weight
        )
        rewards = self._rewards(batch)
        if self.importance == "per_decision":
            weights = per_decision_returns(ratios, rewards, batch.ends, self.gamma, self.reward_to_go)
        else:
            weights = ratios * self._weights(batch, discounted_sums(rewards, batch.ends, self.gamma))
        # In episodes, so that it can be read against the number that were used.
        self.logger.record("train/effective_sample_size", effective_sample_size(ratios) / len(batch) * batch.ends.sum())
        return self._episode_gradients(batch, weights, ratios)
