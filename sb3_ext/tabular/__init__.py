"""Planners and learners for finite MDPs. The functions here are for people who hold a model and no env."""

from sb3_ext.tabular.planning import Solution, policy_evaluation, policy_iteration, value_iteration

__all__ = ["Solution", "policy_evaluation", "policy_iteration", "value_iteration"]
