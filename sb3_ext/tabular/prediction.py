"""Learners that estimate the values of a given policy."""

from typing import Any, ClassVar

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv

from sb3_ext.common.checks import check_choice
from sb3_ext.tabular import rules
from sb3_ext.tabular.control import ByEpisode, WithTraces
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.planning import as_probabilities
from sb3_ext.tabular.policy import TabularPolicy


class Prediction(Learner):
    """`predict` follows the target policy. Under action masks, both policies are scaled up over the legal actions.

    :param target_policy: `[S, A]` probabilities or `[S]` actions; None is uniform.
    :param behavior_policy: the policy that acts; None is the target policy.
    """

    RULE: ClassVar[int]

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        *args: Any,
        target_policy: Any = None,
        behavior_policy: Any = None,
        **kwargs: Any,
    ) -> None:
        self.target_policy = target_policy
        self.behavior_policy = behavior_policy
        super().__init__(policy, env, *args, **kwargs)

    def _policy_options(self) -> dict[str, Any]:
        return {"initial_value": self.initial_value, "prescribed": True}

    def _settings(self) -> rules.Settings:
        return rules.Settings(self.RULE, float(self.gamma))

    def _setup_model(self) -> None:
        super()._setup_model()
        self._behavior()

    def _behavior(self) -> np.ndarray:
        target = self.policy.table("probabilities")
        if self.target_policy is not None:
            target[:] = as_probabilities("target_policy", self.target_policy, *target.shape)
        if self.behavior_policy is None:
            return target
        behavior = as_probabilities("behavior_policy", self.behavior_policy, *target.shape)
        if len(unseen := np.argwhere((target > 0) & (behavior == 0))):
            state, action = unseen[0]
            raise ValueError(f"behavior_policy never takes action {action} in state {state}, but target_policy does")
        return np.ascontiguousarray(behavior)


class MCPrediction(ByEpisode, Prediction):
    """V(s) and Q(s,a) are means of the returns that followed them.

    :param importance: `"weighted"` divides by the sum of the importance ratios, `"ordinary"` by their number.
    """

    RULE = rules.MC_PREDICTION

    def __init__(self, *args: Any, importance: str = "weighted", **kwargs: Any) -> None:
        self.importance = importance
        super().__init__(*args, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("importance", self.importance, ("weighted", "ordinary"))

    def _settings(self) -> rules.Settings:
        return super()._settings()._replace(weighted=self.importance == "weighted")


class TDPrediction(WithTraces, Prediction):
    """TD(λ) on V, with an importance ratio at each step. Q(s,a) moves toward r + γV(s′)."""

    RULE = rules.TD_PREDICTION
