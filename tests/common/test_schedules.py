"""How the default step sizes fall."""

import itertools
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from helpers import quick, record_logs
from sb3_ext.common.schedules import FallingRate
from sb3_ext.ops.distributions import softmax
from sb3_ext.value_based.heads import CategoricalHead
from toy_envs import Noise, Table


@pytest.mark.parametrize(
    ("returns", "share"),
    [([1, 5, 5, 5], 0.1), ([1, 5, 5], 1), ([5, 5, 5, 5], 1), ([9, 1, 5, 5, 5], 1), ([1, 5, 5, 5, 4], 1)],
)
def test_a_rate_rests_only_on_a_streak_of_best_returns(returns, share):
    rate = FallingRate(2, 10)
    for one in [np.nan, *returns]:
        rate.follow(one)
    assert rate(1) == pytest.approx(2 * share)
    rate.restart()
    assert rate(1) == 2


def paying_after_a_bad_start(reward=1):
    rewards = itertools.chain([0], itertools.repeat(reward))
    return gym.wrappers.TransformReward(Noise(), lambda _: next(rewards))


@pytest.mark.parametrize("name", ["DoubleDQN", "LagrangianPG", "A3C"])
def test_a_rate_rests_without_a_monitor_and_in_any_units(name):
    envs = DummyVecEnv([lambda: paying_after_a_bad_start(2.0**-30)])
    envs = VecNormalize(envs) if name == "LagrangianPG" else envs
    assert quick(name, envs, **{"n_workers": 1} if name == "A3C" else {}).learn(100).learning_rate.is_resting


def test_a_one_step_learner_settles_while_it_rests():
    one_step, traced = (quick(name, paying_after_a_bad_start()).learn(400) for name in ("DoubleDQN", "Retrace"))
    assert one_step.learning_rate.n_updates > 3 * one_step._n_updates
    assert traced.learning_rate.n_updates <= traced._n_updates


@pytest.mark.parametrize(("options", "kl"), [({}, 0.0015), ({"target_kl": 0.015}, 0.015)])
def test_npg_rests_unless_it_was_given_its_step(options, kl):
    model = quick("NPG", paying_after_a_bad_start(), n_steps=32, **options)
    logs = record_logs(model)
    model.learn(128)
    assert_allclose(logs.column("train/kl_divergence"), kl, rtol=0.3)


def test_the_rate_falls_faster_on_noisy_rewards():
    def pace(env):
        model = quick("DoubleDQN", env, gamma=0.5).learn(2000)
        return model.learning_rate.n_updates / model._n_updates

    assert pace(Noise()) == pytest.approx(1, abs=0.05)
    assert pace(Table([[-1, -1]], [[0.0, 0.0]])) == pytest.approx(0.15, abs=0.01)


def test_a_distributions_value_error_is_the_difference_of_the_means():
    head, rng = CategoricalHead(np.array([-2.0, 0, 5])), np.random.default_rng(0)
    logits, targets, gradient = rng.normal(size=(4, 3)), softmax(rng.normal(size=(4, 3))), np.zeros((4, 2, 3))
    gradient[:, 1] = head.loss(logits, targets)[1]
    assert_allclose(head.value_errors(gradient.reshape(4, 6)), (softmax(logits) - targets) @ head.atoms)


def test_learning_does_not_import_torchs_compiler():
    code = "import sys, sb3_ext; sb3_ext.A2C('MlpPolicy', 'CartPole-v1').learn(10)"
    code += "; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
