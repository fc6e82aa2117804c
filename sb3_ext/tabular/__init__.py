"""Planners and learners for finite MDPs: functions for people who hold a model, and the makings of new rules."""

from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.planning import Solution, policy_evaluation, policy_iteration, value_iteration
from sb3_ext.tabular.tables import (
    Step,
    Tables,
    Update,
    best_action,
    best_value,
    expected_value,
    move_toward,
    step_size,
    uniform,
)

__all__ = [
    "Learner",
    "Solution",
    "Step",
    "Tables",
    "Update",
    "best_action",
    "best_value",
    "expected_value",
    "move_toward",
    "policy_evaluation",
    "policy_iteration",
    "step_size",
    "uniform",
    "value_iteration",
]
