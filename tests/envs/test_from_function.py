from itertools import count, repeat

import numpy as np
import pytest
from numpy.testing import assert_allclose

from sb3_ext import QLearning, ValueIteration
from tabular_envs import FiniteMDP

ROBOT = {
    ("high", "search"): [(0.5, "high", 4, False), (0.5, "low", 4, False)],
    ("high", "wait"): [(1, "high", 1, False)],
    ("low", "search"): [(0.5, "low", 4, False), (0.5, "high", -3, False)],
    ("low", "wait"): [(1, "low", 1, False)],
    ("low", "recharge"): [(1, "high", 0, False)],
}


def test_the_recycling_robot():
    mdp = FiniteMDP.from_function(["low"], lambda s: {a for at, a in ROBOT if at == s}, lambda *pair: ROBOT[pair])
    assert (mdp.states, mdp.actions) == (["high", "low"], ["recharge", "search", "wait"])
    assert mdp.initial_distribution.tolist() == [0, 1]
    high = 4 / (1 - 0.9 * (0.5 + 0.5 * 0.9))  # Search when high, and recharge when low.
    planner = ValueIteration("TabularPolicy", mdp, gamma=0.9).learn()
    assert_allclose(planner.values, [high, 0.9 * high], atol=1e-6)
    assert planner.q_table[0, 0] == -np.inf
    assert_allclose(QLearning("TabularPolicy", mdp, gamma=0.9, seed=0).learn(300_000).values, planner.values, rtol=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_it_holds_what_the_functions_say(seed):
    rng = np.random.default_rng(seed)
    labels = [None, "a", 3, 0.5, (1, "x"), (1, 2), frozenset({1}), frozenset({2})]
    table = {
        state: {
            labels[action]: [(p, labels[rng.integers(8)], rng.normal(), rng.random() < 0.3) for p in (0.25, 0.75)]
            for action in rng.permutation(8)[: rng.integers(1, 4)]
        }
        for state in labels
    }
    mdp = FiniteMDP.from_function(labels, table.get, lambda state, action: iter(table[state][action]))
    for state, label in enumerate(mdp.states):
        legal = np.flatnonzero(mdp.action_masks[state])
        found = {mdp.actions[a]: [(p, mdp.states[s], *rest) for p, s, *rest in mdp.outcomes(state, a)] for a in legal}
        assert found == table[label]


def test_ends_are_not_explored_and_a_state_without_actions_is_one():
    rows = [(0.25, "won", 1, True), (0.25, "won", 1, True), (0.5, "stuck", 0, False), (0, "never", 0, False)]
    mdp = FiniteMDP.from_function(["a", "stuck"], {"a": ["go"], "stuck": []}.__getitem__, lambda *_: rows)
    assert mdp.states == ["a", "stuck", "won"]
    assert mdp.outcomes(0, 0) == [(0.5, 2, 1, True), (0.5, 1, 0, True)]
    assert mdp.initial_distribution.tolist() == [1, 0, 0]


def test_starts_may_have_probabilities():
    mdp = FiniteMDP.from_function({2: 0.75, 1: 0.25}, lambda _: [0], lambda state, _: [(1, state, 0, False)])
    assert mdp.initial_distribution.tolist() == [0.25, 0.75]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outcomes": lambda state, _: [(1, state + 1, 0, False)]}, "more than max_states=50"),
        ({"start_states": count()}, "more than max_states"),
        ({"actions": lambda _: count()}, "different actions"),
        ({"actions": lambda _: repeat("a")}, "each action once"),
        ({"actions": lambda _: []}, "No start state has"),
        ({"actions": lambda _: None}, r"actions\(0\) must list"),
        ({"start_states": "home"}, "must list hashable"),
        ({"start_states": {0: 0.5}}, "sum to 1"),
        ({"outcomes": lambda *_: [(0.5, 0, 0, False)]}, r"outcomes\(0, 'a'\) .* sum to 0.5"),
        ({"outcomes": lambda *_: (1, 0, 0, False)}, "must give rows"),
        ({"outcomes": lambda *_: [(1, [0], 0, False)]}, "hashable"),
        ({"outcomes": lambda *_: [(1, 0, np.nan, False)]}, "finite reward"),
        ({"outcomes": lambda *_: [(1, 0, False, 5)]}, "True or False"),
        ({"outcomes": lambda *_: [(2, 0, 0, False), (-1, 1, 0, False)]}, "a probability"),
    ],
)
def test_slips_are_named(changes, message):
    right = {"start_states": [0], "actions": lambda _: ["a"], "outcomes": lambda *_: [(1, 0, 0, False)]}
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_function(**right | changes, max_states=50)
