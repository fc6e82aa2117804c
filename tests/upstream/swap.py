"""A pytest plugin that puts our PPO, A2C, TRPO and DQN in place of the originals. `make upstream` uses it."""

import inspect
import re
from pathlib import Path

import pytest
import sb3_contrib
import stable_baselines3 as sb3
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_ext

OURS = sb3_ext.PPO, sb3_ext.A2C, sb3_ext.DQN, sb3_ext.TRPO
sb3.PPO, sb3.A2C, sb3.DQN, sb3_contrib.TRPO = OURS
_LINES = Path(__file__).with_name("differences.txt").read_text("utf-8").splitlines()
#: A pattern of test names, and why those tests fail.
DIFFERENCES = dict(line.split("  ", 1) for line in _LINES if line and not line.startswith("#"))


def _meets_ours(item):
    given = getattr(getattr(item, "callspec", None), "params", {}).values()
    if agents := [one for one in given if isinstance(one, type) and issubclass(one, BaseAlgorithm)]:
        return any(agent in OURS for agent in agents)
    return bool(re.search(r"\b(PPO|A2C|DQN|TRPO)\b", inspect.getsource(item.function)))


def pytest_collection_modifyitems(items):
    """Tests that run none of the four have nothing to say of them."""
    items[:] = filter(_meets_ours, items)
    for item in items:
        for pattern, reason in DIFFERENCES.items():
            if re.search(pattern, item.nodeid):
                item.add_marker(pytest.mark.xfail(reason=reason.strip()))
