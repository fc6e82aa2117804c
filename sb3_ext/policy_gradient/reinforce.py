"""REINFORCE (Williams 1992), with the baseline of least variance."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.schedules import FallingRate
from sb3_ext.networks.initial_weights import spread_first_layers
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.episode_gradients import EpisodeGradients
from sb3_ext.policy_gradient.episodic import EpisodeQuota
from sb3_ext.policy_gradient.rollout import Rollout


@with_arguments
class REINFORCE(PolicyGradientAlgorithm):
    """One gradient step for each batch of whole episodes, along the mean over episodes of Σ_t score_t·(W_t − b).

    :param learning_rate: a number or a schedule; None falls with the number of updates.
    :param n_episodes: episodes an update, and at least one from each env. None goes by the length of earlier episodes.
    :param baseline: `"optimal_state"`, `"optimal_timestep"`, `"optimal"`, `"optimal_per_parameter"`, `"mean"`,
        `"timestep"`, `"value"` or `"none"`.
    :param reward_to_go: whether W_t is the return from step t, or that of the whole episode.
    :param normalize_advantage: divide W − b by the batch's standard deviation of W. No mean is subtracted.
    :param learn_std: whether a Gaussian policy learns its standard deviation.
    :param ent_coef: weight of the entropy, summed over each episode's steps.
    :param max_episode_steps: an episode that lasts this long is cut, as if by a time limit.
    """

    __slots__ = ("_estimator",)

    n_episodes: int | None = None
    gamma: float = 0.99
    baseline: str = "optimal_state"
    reward_to_go: bool = True
    _: KW_ONLY
    normalize_advantage: bool = False
    learn_std: bool = True
    ent_coef: float = 0.0
    max_episode_steps: int = 10_000

    BUILT_IN = *PolicyGradientAlgorithm.BUILT_IN, "learn_std"
    EDITABLE, INITIALIZERS, IS_UNBIASED = (), (spread_first_layers,), True
    UNUSED_HOOKS: ClassVar = PolicyGradientAlgorithm.UNUSED_HOOKS | dict.fromkeys(
        ["_rewards", "_weights", "_fit_baseline", "_ascend", "_episode_gradients", "_step_baselines"], "train"
    )

    def _default_learning_rate(self) -> Any:
        return FallingRate(3e-3, 2000)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        EpisodeGradients.check_arguments(self)

    def _idle_arguments(self) -> dict[str, str]:
        idle = PolicyGradientAlgorithm._idle_arguments(self)
        return idle | ({} if isinstance(self.action_space, spaces.Box) else {"learn_std": "without Box actions"})

    def _setup_model(self) -> None:
        super()._setup_model()
        self._estimator = EpisodeGradients(self, memory=0.5)

    @property
    def has_critic(self) -> bool:
        return self.baseline == "value"

    def _episode_quota(self) -> EpisodeQuota:
        return self._estimator.quota()

    def _update(self, rollout: Rollout) -> None:
        estimator = self._estimator
        estimator.ascend(rollout, estimator(rollout, estimator.weights(rollout), np.ones(len(rollout))))
        estimator.fit_baseline(rollout)
