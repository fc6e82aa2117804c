"""Learners that estimate the values of a given policy."""

from dataclasses import KW_ONLY, field
from typing import Any

import numpy as np

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_choice
from sb3_ext.tabular import acting, monte_carlo, rules, windows
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.planning import as_probabilities


def _behavior_table(agent: Any) -> np.ndarray:
    """Also gives the policy its target."""
    target = agent.policy.table("probabilities")
    if agent.target_policy is not None:
        target[:] = as_probabilities("target_policy", agent.target_policy, *target.shape)
    if agent.behavior_policy is None:
        return target
    behavior = as_probabilities("behavior_policy", agent.behavior_policy, *target.shape)
    if not agent.epsilon and len(unseen := np.argwhere((target > 0) & (behavior == 0))):
        state, action = unseen[0]
        raise ValueError(f"behavior_policy never takes action {action} in state {state}, but target_policy does")
    return np.ascontiguousarray(behavior)


@with_arguments
class TDPrediction(Learner):
    """V(s) and Q(s,a) move toward r + γV(s′), with importance ratios. `predict` follows the target policy.

    :param target_policy: `[S, A]` probabilities or `[S]` actions; None is uniform. Under action masks, both policies
        are scaled up over the legal actions.
    :param behavior_policy: the policy that acts; None is the target policy.
    :param epsilon: the chance of a random action in place of the behaviour policy's, which is corrected for.
    :param n_steps: how many rewards a target sums before it bootstraps.
    :param trace_lambda: λ of the eligibility traces on V; 0 keeps none.
    :param accumulating_traces: add to a revisited state's trace, where by default it is set back to 1.
    """

    _: KW_ONLY
    target_policy: Any = None
    behavior_policy: Any = None
    n_steps: int = 1
    trace_lambda: float = 0.0
    accumulating_traces: bool = False
    exploration_fraction: float | None = field(default=None, init=False)
    exploration_initial_eps: float | None = field(default=None, init=False)
    exploration_final_eps: float = field(default=0.0, init=False)

    PREDICTS = True
    _acting, _behavior_table = acting.Acting(acting.by_behavior, acting.chance_by_behavior), _behavior_table

    @property
    def rule(self) -> Any:
        return windows.n_step_td if self.n_steps > 1 else rules.td_lambda


@with_arguments
class MCPrediction(Learner):
    """V(s) and Q(s,a) are means of the returns that followed them. `predict` follows the target policy.

    :param learning_rate: a number, a schedule, or None or `"average"` for the mean.
    :param first_visit: use only the first visit to a state or action in each episode, or else every visit.
    :param importance: `"weighted"` divides by the sum of the importance ratios, `"ordinary"` by their number.
    """

    _: KW_ONLY
    target_policy: Any = None
    behavior_policy: Any = None
    first_visit: bool = True
    importance: str = "weighted"
    exploration_fraction: float | None = field(default=None, init=False)
    exploration_initial_eps: float | None = field(default=None, init=False)
    exploration_final_eps: float = field(default=0.0, init=False)

    LIKE = TDPrediction
    PREDICTS = BY_EPISODE = True
    rule = staticmethod(monte_carlo.prediction)
    _acting, _behavior_table = TDPrediction._acting, _behavior_table

    @property
    def _weighted(self) -> bool:
        return self.importance == "weighted"

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("importance", self.importance, ("weighted", "ordinary"))
