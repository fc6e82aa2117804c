import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from helpers import path_probability, randomize, record_logs, rollout_of, true_gradient, weights
from sb3_ext import REINFORCE, OffPolicyREINFORCE
from sb3_ext.ops.importance import ESTIMATORS, effective_sample_size, importance_ratios, per_decision_returns
from sb3_ext.policy_gradient.episode_gradients import BASELINES
from toy_envs import VECTOR, Noise, branching_mdp

ENV = branching_mdp()


def agent(seed=1, **kwargs):
    options = {"gamma": 1, "max_weight": None, "policy_kwargs": {"net_arch": [3]}} | kwargs
    model = randomize(OffPolicyREINFORCE("MlpPolicy", ENV, **options), seed=seed)
    record_logs(model)
    return model


def mean_gradient(model, behavior):
    total = 0
    for paths in itertools.product(ENV.paths(), repeat=2):
        batch, chance = rollout_of(paths), np.prod([path_probability(behavior.policy, path).item() for path in paths])
        total += chance * model._reweighted_gradients(batch, behavior._log_probs(batch)).mean(0)
    return total


@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("reward_to_go", [True, False])
@pytest.mark.parametrize("importance", ["trajectory", "per_decision"])
def test_the_full_estimators_are_unbiased_under_another_policy(importance, reward_to_go, baseline):
    model = agent(importance=importance, reward_to_go=reward_to_go, baseline=baseline)
    assert_allclose(mean_gradient(model, agent(seed=2)), true_gradient(model, ENV), atol=2e-5)


@pytest.mark.parametrize("importance", ["prefix", "one_step"])
def test_the_short_estimators_are_not(importance):
    model = agent(importance=importance)
    assert np.abs(mean_gradient(model, agent(seed=2)) - true_gradient(model, ENV)).max() > 1e-3


@pytest.mark.parametrize("reward_to_go", [True, False])
@pytest.mark.parametrize("importance", ESTIMATORS)
def test_on_policy_each_is_reinforce(importance, reward_to_go):
    options = {"n_episodes": 4, "learning_rate": 0.01, "gamma": 0.8, "reward_to_go": reward_to_go, "seed": 0}
    options["auto_scale"] = False
    expected = weights(REINFORCE("MlpPolicy", Noise(), **options).learn(1))
    model = OffPolicyREINFORCE("MlpPolicy", Noise(), importance=importance, n_epochs=1, **options).learn(1)
    assert_allclose(weights(model), expected, atol=1e-4)
    assert model.logger.name_to_value["train/effective_sample_size"] == pytest.approx(4)


def test_ratios_on_a_worked_case():
    logs, ends = np.log([2, 0.5, 3, 4]), np.array([False, True, False, True])
    expected = {
        "one_step": [2, 0.5, 3, 4],
        "prefix": [2, 1, 3, 12],
        "per_decision": [2, 1, 3, 12],
        "trajectory": [1, 1, 12, 12],
    }
    for estimator, ratios in expected.items():
        assert_allclose(importance_ratios(estimator, logs, ends, None), ratios)
        assert_allclose(importance_ratios(estimator, logs, ends, 2.5), np.minimum(ratios, 2.5))
    ratios, rewards = np.array([2.0, 1, 3, 12]), np.array([1.0, 2, 1, 1])
    assert_allclose(per_decision_returns(ratios, rewards, ends, 0.5, True), [3, 2, 9, 12])
    assert_allclose(per_decision_returns(ratios, rewards, ends, 0.5, False), [3, 2, 9, 18])
    assert effective_sample_size(np.array([1.0, 1, 2, 0])) == pytest.approx(16 / 6)


@pytest.mark.parametrize("importance", ESTIMATORS)
@pytest.mark.parametrize("max_weight", [None, 5])
def test_long_episodes_stay_finite_and_are_reused(importance, max_weight):
    options = {"learning_rate": 0.03, "n_episodes": 1, "n_epochs": 5, "replay_episodes": 2, "seed": 0}
    model = OffPolicyREINFORCE(
        "MlpPolicy", Noise(VECTOR, VECTOR, 1000), importance=importance, max_weight=max_weight, **options
    )
    sizes, estimate = [], model._reweighted_gradients
    model._reweighted_gradients = lambda batch, logs: (sizes.append(len(batch)), estimate(batch, logs))[1]
    assert np.isfinite(weights(model.learn(5000))).all()
    assert sizes[::5] == [1000, 2000, 3000, 3000]
