"""Learners that look for the best policy, acting ε-greedily."""

from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.common.checks import check_number
from sb3_ext.tabular import rules
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.policy import TabularPolicy


class Control(Learner):
    """ε falls linearly over `exploration_fraction` of a run, as in SB3's DQN, and does not climb back on resuming.

    :param exploration_initial_eps: None is 1 for the Q-learners. For the on-policy learners it is the final ε, since
        their values depend on ε, and a falling step size is slow to forget those of an earlier one.
    """

    RULE: ClassVar[int]

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        *args: Any,
        exploration_fraction: float = 0.5,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float = 0.1,
        **kwargs: Any,
    ) -> None:
        self.exploration_fraction = exploration_fraction
        if exploration_initial_eps is None:
            off_policy = self.RULE in (rules.Q_LEARNING, rules.DOUBLE_Q_LEARNING)
            exploration_initial_eps = 1.0 if off_policy else exploration_final_eps
        self.exploration_initial_eps = exploration_initial_eps
        self.exploration_final_eps = exploration_final_eps
        super().__init__(policy, env, *args, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("exploration_fraction", self.exploration_fraction, 0)
        check_number("exploration_initial_eps", self.exploration_initial_eps, 0, 1)
        check_number("exploration_final_eps", self.exploration_final_eps, 0, 1)

    def _policy_options(self) -> dict[str, Any]:
        return {"initial_value": self.initial_value, "n_estimators": 2 if self.RULE == rules.DOUBLE_Q_LEARNING else 1}

    def _settings(self) -> rules.Settings:
        return rules.Settings(self.RULE, float(self.gamma))

    def _epsilons(self, progress_remaining: np.ndarray, restart: bool) -> np.ndarray:
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        epsilons = np.interp(1 - progress_remaining, [0, self.exploration_fraction], [first, last])
        return epsilons if restart or not self.num_timesteps else epsilons.clip(*sorted([self.exploration_rate, last]))


class WithTraces(Learner):
    """:param trace_lambda: λ; 0 is the one-step method.
    :param accumulating_traces: add to a revisited entry's trace, where by default it is set back to 1.
    """

    def __init__(self, *args: Any, trace_lambda: float = 0.0, accumulating_traces: bool = False, **kwargs: Any) -> None:
        self.trace_lambda = trace_lambda
        self.accumulating_traces = accumulating_traces
        super().__init__(*args, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("trace_lambda", self.trace_lambda, 0, 1)

    def _settings(self) -> rules.Settings:
        settings = super()._settings()  # type: ignore[safe-super]
        return settings._replace(trace_lambda=float(self.trace_lambda), accumulating=bool(self.accumulating_traces))


class ByEpisode(Learner):
    """:param first_visit: use only the first visit to a state or action in each episode, or else every visit."""

    def __init__(self, *args: Any, first_visit: bool = True, **kwargs: Any) -> None:
        self.first_visit = first_visit
        super().__init__(*args, **kwargs)

    def _settings(self) -> rules.Settings:
        return super()._settings()._replace(first_visit=bool(self.first_visit))  # type: ignore[safe-super]


class SARSA(WithTraces, Control):
    """Q(s,a) moves toward r + γQ(s′,a′), for the action a′ that is taken next."""

    RULE = rules.SARSA


class ExpectedSARSA(Control):
    """Q(s,a) moves toward r + γE[Q(s′,·)] under the ε-greedy policy."""

    RULE = rules.EXPECTED_SARSA


class QLearning(WithTraces, Control):
    """Q(s,a) moves toward r + γ max Q(s′,·). Traces are cut at an exploring action, as Watkins does."""

    RULE = rules.Q_LEARNING


class DoubleQLearning(Control):
    """Of two tables, one at random picks the next action and the other values it. `q_table` is their mean."""

    RULE = rules.DOUBLE_Q_LEARNING


class MonteCarlo(ByEpisode, Control):
    """Q(s,a) is a mean of the returns that followed it, in which later episodes count for more."""

    RULE = rules.MONTE_CARLO
