"""What a user writes takes effect, or is refused by name."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from extending.tabular_rule import SoftQLearning
from sb3_ext import SARSA, ExpectedSARSA, QLearning, TabularPolicy
from sb3_ext.tabular import Learner, Update
from tabular_helpers import Script, fixed_point, masked_mdp

TABLE = "TabularPolicy"


def test_the_example_reaches_the_soft_optimum_in_the_compiled_loop(tmp_path):
    mdp = masked_mdp()
    model = SoftQLearning(TABLE, mdp, gamma=0.8, epsilon=1, seed=0)
    for temperature in (0.1, 1):
        model.temperature = temperature
        exact = fixed_point(mdp, 0.8, lambda table, tau=temperature: tau * logsumexp(table / tau, axis=1))
        assert_allclose(model.learn(300_000).q_table[:5], exact[:5], atol=0.03)
    assert model.last_update is None
    model.save(tmp_path / "soft")
    assert SoftQLearning.load(tmp_path / "soft").temperature == 1


def test_update_applies_the_rule_once():
    model = QLearning(TABLE, Script([0], [0], 2), 0.5, 0.9)
    model.q_table = [[1, 1], [2, 10], [0, 0]]
    model.update(0, 1, 4, 1, False)
    assert model.last_update == Update(state=0, action=1, old=1, target=13, step_size=0.5, new=7)
    twin = copy.deepcopy(model)
    twin.update(0, 0, 4, 1, True)
    assert (model.q_table[0].tolist(), twin.q_table[0].tolist()) == ([1, 7], [2.5, 7])

    sarsa = SARSA(TABLE, Script([0], [0], 2), 0.5, 0.9)
    sarsa.q_table = model.q_table
    sarsa.update(0, 0, 4, 1, False, next_action=0)
    assert sarsa.q_table[0, 0] == 1 + 0.5 * (4 + 0.9 * 2 - 1)
    for arguments, message in [
        ((0, 0, 4, 1, False), "needs next_action"),
        ((0, 2, 4, 1, True), "not legal"),
        ((3, 0, 4, 1, True), "not an observation"),
        ((0, 0, np.nan, 1, True), "reward"),
    ]:
        with pytest.raises(ValueError, match=message):
            sarsa.update(*arguments)


def test_a_new_epsilon_counts_at_once():
    model = ExpectedSARSA(TABLE, Script([0, 1], [0], 2), 1, 1, epsilon=0).learn(2)
    model.q_table[1], model.epsilon = [0, 4], 0.5
    assert model.action_probabilities(1).tolist() == [0.25, 0.75]
    model.update(0, 0, 0, 1, False)
    assert model.q_table[0, 0] == 3


@pytest.mark.parametrize("learner", [QLearning, SARSA])
def test_an_override_is_called_once_for_each_step(learner):
    calls = []

    class Doubled(learner):
        def update(self, state, action, reward, next_state, terminated):
            calls.append(reward)
            super().update(state, action, 2 * reward, next_state, terminated)

    model, plain = (kind(TABLE, "Grid/Cliff-v0", seed=0).learn(700) for kind in (Doubled, learner))
    assert len(calls) == 700
    assert_array_equal(model.q_table, 2 * plain.q_table)


def test_a_rule_in_plain_python():
    class ByHand(Learner):
        ON_POLICY = True

        def update(self, state, action, reward, next_state, terminated, *, next_action):
            following = 0 if terminated else self.q_table[next_state, next_action]
            self.q_table[state, action] += 0.5 * (reward + self.gamma * following - self.q_table[state, action])

    by_hand = ByHand(TABLE, "Grid/Cliff-v0", seed=0).learn(700)
    assert_allclose(by_hand.q_table, SARSA(TABLE, "Grid/Cliff-v0", 0.5, seed=0).learn(700).q_table)


def test_own_ways_of_acting_are_used_in_training():
    class Upward(QLearning):
        def predict(self, observation, *args, **kwargs):
            return np.zeros(len(observation), int), None

    class UpwardPolicy(TabularPolicy):
        def chances(self, states, masks, epsilon):
            return np.tile([1.0, 0, 0, 0], (len(states), 1))

    for model in (Upward(TABLE, "Grid/Cliff-v0"), QLearning(UpwardPolicy, "Grid/Cliff-v0")):
        assert model.learn(50).visits[[36, 24, 12, 0]].tolist() == [1, 1, 1, 47]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "has no rule"),
        ({"rule": lambda self, tables, step: None}, "static function"),
        ({"rule": staticmethod(lambda tables, step, beta: None)}, "no attribute of that name"),
        ({"rule": staticmethod(lambda tables, step: gym.make("x"))}, r"override update\(\) instead"),
        ({"RULE": 7}, "never calls RULE"),
        ({"train": lambda self: None}, "never calls train"),
    ],
)
def test_what_cannot_run_is_refused(body, message):
    with pytest.raises(ValueError, match=message):
        type("Mine", (Learner,), body)(TABLE, "Grid/Cliff-v0").learn(100)


def test_a_rule_that_leaves_its_table_raises():
    class Careless(Learner):
        @staticmethod
        def rule(tables, step):
            tables.q[step.state + 100, 0] = 1

    with pytest.raises(IndexError):
        Careless(TABLE, "Grid/Cliff-v0").learn(100)
