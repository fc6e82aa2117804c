import itertools

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose
from stable_baselines3.common.vec_env import DummyVecEnv

from helpers import actor_gradient, path_probability, randomize, record_logs, rollout_of, true_gradient, weights
from sb3_ext import REINFORCE
from sb3_ext.policy_gradient.episode_gradients import BASELINES
from toy_envs import VECTOR, Clock, Noise, branching_mdp

ENV = branching_mdp()


def agent(**kwargs):
    policy_kwargs = {"net_arch": [3], "optimizer_class": th.optim.SGD}
    model = randomize(
        REINFORCE("MlpPolicy", ENV, **{"gamma": 1, "learning_rate": 1.0} | kwargs, policy_kwargs=policy_kwargs)
    )
    record_logs(model)
    return model


def step_on(model, paths, history=None):
    """What one real update adds to the actor's weights, which with SGD at rate 1 is the gradient estimate."""
    start, before = weights(model), model._actor.parameters.values.copy()
    model._baseline_sums = history or {}
    model._update(rollout_of(paths))
    step = model._actor.parameters.values - before
    model.policy.load_from_vector(start)
    return step


def moments(model, n_episodes, history=None):
    """The exact mean and total variance of the estimate, over every possible batch."""
    batches = list(itertools.product(ENV.paths(), repeat=n_episodes))
    chances = np.array([np.prod([path_probability(model.policy, path).item() for path in batch]) for batch in batches])
    steps = np.array([step_on(model, batch, history) for batch in batches])
    mean = chances @ steps
    return mean, chances @ ((steps - mean) ** 2).sum(1)


@pytest.mark.parametrize("n_episodes", [1, 3])
@pytest.mark.parametrize("reward_to_go", [True, False])
@pytest.mark.parametrize("baseline", BASELINES)
def test_the_mean_gradient_is_the_true_gradient(baseline, reward_to_go, n_episodes):
    model = agent(baseline=baseline, reward_to_go=reward_to_go)
    step_on(model, ENV.paths()[:2])
    history = model._baseline_sums
    assert_allclose(moments(model, n_episodes, history)[0], true_gradient(model, ENV), atol=2e-5)


@pytest.mark.parametrize("reward_to_go", [True, False])
def test_optimal_has_the_least_variance_of_any_constant(reward_to_go):
    def variance(baseline):
        model = agent(baseline=baseline, reward_to_go=reward_to_go)
        # An earlier batch that holds each episode in proportion to its probability.
        step_on(
            model,
            [path for path in ENV.paths() for _ in range(round(1000 * path_probability(model.policy, path).item()))],
        )
        return moments(model, 1, model._baseline_sums)[1]

    def variance_at(constant):
        history = {"optimal": np.array([constant, 1.0])}  # Pins the baseline to the constant.
        return moments(agent(baseline="optimal", reward_to_go=reward_to_go), 1, history)[1]

    optimal = variance("optimal")
    assert optimal < min(variance("mean"), variance("none"))
    assert variance("optimal_per_parameter") < optimal
    # The variance is a parabola in the constant, so three points give its least value.
    parabola = np.polynomial.Polynomial.fit([0, 5, 10], [variance_at(constant) for constant in (0, 5, 10)], 2)
    assert optimal == pytest.approx(parabola(parabola.deriv().roots()[0]), rel=1e-3)


def test_the_optimal_baseline_weighs_by_the_full_gradient():
    model, paths = agent(baseline="optimal", reward_to_go=False), ENV.paths()[2:]
    scores = np.array([actor_gradient(model, path_probability(model.policy, path).log()) for path in paths])
    returns, norms = np.array([sum(step[2] for step in path) for path in paths]), (scores**2).sum(1)
    baselines = (norms @ returns - norms * returns) / (norms.sum() - norms)
    assert_allclose(step_on(model, paths), (returns - baselines) @ scores / 3, atol=1e-5)


def test_discount_entropy_bonus_and_timestep_baseline_on_a_worked_case():
    model = agent(gamma=0.5, ent_coef=0.3, baseline="timestep")
    paths = [[(0, 0, 1.0), (1, 0, 2.0), (2, 1, 4.0)], [(0, 1, 6.0)]]  # Returns 3, 4, 4 and 6.
    distribution = model.policy.get_distribution(th.tensor([0, 1, 2, 0]))
    objective = distribution.log_prob(th.tensor([0, 0, 1, 1])) @ th.tensor([3.0 - 6, 4, 4, 6 - 3])
    expected = actor_gradient(model, (objective + 0.3 * distribution.entropy().sum()) / 2)
    assert_allclose(step_on(model, paths), expected, atol=1e-5)


def test_normalizing_only_rescales():
    paths = [[(0, 1, 6.0)], [(0, 0, 2.0)]]
    plain, scaled = (step_on(agent(baseline="none", normalize_advantage=flag), paths) for flag in (False, True))
    assert_allclose(scaled, plain / 2, atol=1e-6)


@pytest.mark.parametrize("baseline", BASELINES)
def test_one_episode_of_one_step_gives_a_finite_update(baseline):
    model = REINFORCE("MlpPolicy", Clock(1), n_episodes=1, baseline=baseline, normalize_advantage=True, seed=0)
    before = weights(model)
    assert np.isfinite(weights(model.learn(2))).all()
    assert not np.array_equal(weights(model), before)


def rollouts(model, steps):
    seen, update = [], model._update
    model.learn(1)  # The first batch only sets the scales.
    model._update = lambda rollout: (seen.append(rollout), update(rollout))
    model.learn(steps)
    return seen


def test_batches_hold_whole_episodes_whatever_their_length():
    env = DummyVecEnv([lambda: Clock(2), lambda: Clock(7)])
    seen = rollouts(REINFORCE("MlpPolicy", env, n_episodes=3), 40)
    assert len(seen) == 3
    for rollout in seen:
        times = [rollout.observations[steps, 1].tolist() for steps in rollout.stretches()]
        assert times == [[0, 1], [0, 1], list(range(7))]


@pytest.mark.parametrize("n_envs", [1, 2])
def test_an_endless_episode_is_cut(n_envs):
    model = REINFORCE("MlpPolicy", DummyVecEnv([Clock] * n_envs), n_episodes=3, max_episode_steps=4)
    (rollout,) = rollouts(model, 1)
    assert rollout.observations[:, 1].tolist() == [0, 1, 2, 3] * 3
    assert rollout.cut_observations[:, 1].tolist() == [4] * 3


@pytest.mark.parametrize("baseline", ["none", "value"])
def test_a_time_limit_bootstraps_only_with_a_critic(baseline):
    model = randomize(
        REINFORCE("MlpPolicy", Clock(2, False), n_episodes=1, gamma=0.5, baseline=baseline, auto_scale=False), 0.1
    )
    final_value = model.policy.predict_values(th.tensor([[1.0, 2.0]])).item() if baseline == "value" else 0
    seen = []
    model._update = lambda rollout: seen.append(model._estimator.weights(rollout))
    model.learn(1)
    assert_allclose(seen[0], [1.5 + 0.25 * final_value, 1 + 0.5 * final_value], atol=1e-6)


@pytest.mark.parametrize("learn_std", [True, False])
def test_the_deviation_can_be_fixed_and_actions_are_kept_unclipped(learn_std):
    model = REINFORCE("MlpPolicy", Noise(VECTOR, VECTOR), learn_std=learn_std, seed=0)
    (rollout,) = rollouts(model, 1)
    assert bool(model.policy.log_std.any()) == learn_std
    assert np.abs(rollout.actions).max() > 1


def test_the_optimal_baselines_of_a_step_and_of_a_state_against_enumeration():
    """Here the state is the time step, so both are E[‖score‖²·W] / E[‖score‖²] there."""
    model, sums = agent(baseline="optimal_timestep"), np.zeros((2, 3))
    for path in ENV.paths():
        for time, step in enumerate(path):
            norm = actor_gradient(model, path_probability(model.policy, [step]).log()).square().sum().item()
            weight = sum(reward for *_, reward in path[time:])
            sums[:, time] += path_probability(model.policy, path).item() * norm * np.array([weight, 1])
    batch = [path for path in ENV.paths() for _ in range(round(500 * path_probability(model.policy, path).item()))]
    step_on(model, batch)
    assert_allclose(np.divide(*model._baseline_sums["optimal_timestep"]), sums[0] / sums[1], rtol=0.02)

    model = agent(baseline="optimal_state")
    for rate in [0.03] * 30 + [0.003] * 10:
        model.policy.optimizer.param_groups[0]["lr"] = rate
        model._estimator.fit_baseline(rollout_of(batch))
    assert_allclose(model._critic(np.arange(3))[:, 0], sums[0] / sums[1], rtol=0.03)
