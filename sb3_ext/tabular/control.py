"""Learners that look for the best policy without a model, acting ε-greedily."""

from dataclasses import KW_ONLY
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_choice, check_number
from sb3_ext.ops.returns import TRACES
from sb3_ext.tabular import acting, monte_carlo, rules, windows
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.starts import Starts, deals_every_state
from sb3_ext.tabular.tables import uniform


@with_arguments
class SARSA(Learner):
    """Q(s,a) moves toward r + γQ(s′,a′), for the action a′ that is taken next.

    :param n_steps: how many rewards a target sums before it bootstraps.
    :param trace_lambda: λ of the eligibility traces; 0 keeps none.
    :param accumulating_traces: add to a revisited entry's trace, where by default it is set back to 1.
    """

    _: KW_ONLY
    n_steps: int = 1
    trace_lambda: float = 0.0
    accumulating_traces: bool = False

    ON_POLICY = True

    @property
    def rule(self) -> Any:
        return rules.sarsa_lambda if self.trace_lambda else windows.n_step_sarsa if self.n_steps > 1 else rules.sarsa


@with_arguments
class ExpectedSARSA(Learner):
    """Q(s,a) moves toward r + γE[Q(s′,·)] under the ε-greedy policy."""

    _: KW_ONLY
    n_steps: int = 1

    LIKE = SARSA
    ON_POLICY = True

    @property
    def rule(self) -> Any:
        return windows.n_step_expected_sarsa if self.n_steps > 1 else rules.expected_sarsa

    def _check_overrides(self) -> None:
        super()._check_overrides()
        if type(self).rule is ExpectedSARSA.rule and self._own_acting():
            raise ValueError(
                f"ExpectedSARSA averages over the ε-greedy policy, so it cannot act by your {self._own_acting()[0]}. "
                "Use SARSA."
            )


@with_arguments
class QLearning(Learner):
    """Q(s,a) moves toward r + γ max Q(s′,·). Traces are cut at an exploring action, as Watkins does."""

    _: KW_ONLY
    trace_lambda: float = 0.0
    accumulating_traces: bool = False

    LIKE = SARSA
    EXPLORATION_STEPS = 3000

    @property
    def rule(self) -> Any:
        return rules.watkins_q_lambda if self.trace_lambda else rules.q_learning


@with_arguments
class DoubleQLearning(Learner):
    """Of two tables, one at random picks the next action and the other values it. `q_table` is their mean."""

    N_ESTIMATORS = 2
    #: It underrates what it has seldom tried, so acting greedily would never put that right.
    EXPLORATION_STEPS = 30_000
    rule = staticmethod(rules.double_q_learning)
    _acting = acting.Acting(acting.by_both_tables)


@with_arguments
class TabularRetrace(Learner):
    """Q(s,a) moves toward a multi-step target that is corrected for the policy that acted (Munos et al. 2016).

    :param n_steps: how many steps a target looks ahead.
    :param trace: `"retrace"`, `"tree_backup"`, `"importance"` or `"q_lambda"`.
    :param retrace_lambda: λ, the decay of the trace.
    :param target_epsilon: ε of the ε-greedy policy that is evaluated. None follows the exploration rate if you have
        set that, and is otherwise 0, the greedy policy.
    """

    _: KW_ONLY
    n_steps: int = 8
    trace: str = "retrace"
    retrace_lambda: float = 1.0
    target_epsilon: float | None = None

    EXPLORATION_STEPS = 3000
    rule = staticmethod(windows.retrace)

    @property
    def ON_POLICY(self) -> bool:  # type: ignore[override]
        return self._target < 0

    @property
    def _trace(self) -> int:
        return TRACES.index(self.trace) if self.trace in TRACES else -1

    @property
    def _target(self) -> float:
        if self.target_epsilon is None:
            return 0 if self._explores_by_default else -1
        return self.target_epsilon

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("trace", self.trace, TRACES)
        check_number("retrace_lambda", self.retrace_lambda, 0, 1)
        if self.target_epsilon is not None:
            check_number("target_epsilon", self.target_epsilon, 0, 1)

    def _idle_arguments(self) -> dict[str, str]:
        unused = {"retrace_lambda": "with trace='importance'"} if self.trace == "importance" else {}
        return super()._idle_arguments() | unused

    def _memory_shape(self) -> tuple[int, int, int]:
        return self.n_envs, self.n_steps, self.policy.n_actions


@with_arguments
class MonteCarlo(Learner):
    """Q(s,a) is a mean of the returns that followed it.

    :param learning_rate: a number, a schedule, `"average"` for the plain mean, or None for a mean in which later
        episodes count for more.
    :param first_visit: use only the first visit to a state or action in each episode, or else every visit. None is
        the first, except off-policy.
    :param exploring_starts: begin each episode with a random action, in a random state if the env's state can be set.
        Where that reaches every state, the agent then acts greedily, unless it is given an ε.
    :param off_policy: learn the values of the greedy policy. With a `learning_rate`, such as `"average"`, that is by
        weighted importance sampling. Without one, a return takes what follows an exploring action from the table.
    """

    __slots__ = ("_starts",)

    _: KW_ONLY
    first_visit: bool | None = None
    exploring_starts: bool = False
    off_policy: bool = False

    BY_EPISODE = True
    #: Off-policy too, since it learns only from the greedy ends of episodes.
    ON_POLICY = True

    @property
    def rule(self) -> Any:
        return monte_carlo.off_policy_control if self.off_policy else monte_carlo.on_policy_control

    @property
    def _first_visit(self) -> bool:
        return not self.off_policy if self.first_visit is None else self.first_visit

    @property
    def _acting(self) -> Any:
        return acting.Acting(explores_starts=bool(self.exploring_starts))

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("first_visit", self.first_visit, (True, False, None))

    def _check_overrides(self) -> None:
        super()._check_overrides()
        if self.exploring_starts and self._own_acting():
            raise ValueError(f"exploring_starts cannot choose first actions beside your own {self._own_acting()[0]}")

    def _memory_shape(self) -> tuple[int, int, int]:
        return *super()._memory_shape()[:2], self.policy.n_actions * self.off_policy

    def _bind(self) -> None:
        self._starts = Starts.of(self.env, self._read_model, self.policy.n_states) if self.exploring_starts else None
        super()._bind()

    def _own_epsilon(self) -> float | None:
        covered = self._starts is not None or (self.exploring_starts and deals_every_state(self.env))
        return 0.0 if covered and self._explores_by_default else None

    def _start_states(self) -> np.ndarray | None:
        return None if self._starts is None else self._starts.states

    def _advance(self, callback: BaseCallback) -> bool:
        """An episode that the compiled loop began is in a random state already."""
        playing, starts = self._playing, self._starts
        if starts is not None and self._last_obs is not None and not self._placed and 0 in playing.lengths:
            envs, states = (playing.lengths == 0).nonzero()[0], starts.states
            playing.states[envs] = [states[int(uniform(self._generator) * len(states))] for _ in envs]
            starts.place(envs, playing.states[envs])
            self._stand_at(starts.masks(playing.states))
            if self._last_masks is not None:
                self._env_loop.note_masks(playing.states, self._last_masks)
        return super()._advance(callback)
