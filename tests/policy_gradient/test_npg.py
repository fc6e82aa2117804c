import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.distributions import kl_divergence

from helpers import actor_gradient, quick, randomize, record_logs, rollout_of, weights
from sb3_ext import NPG
from toy_envs import VECTOR, Noise, Table, branching_mdp

ACTION_SPACES = [spaces.Discrete(3), VECTOR, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]


@pytest.mark.parametrize("action_space", ACTION_SPACES)
def test_conjugate_gradient_agrees_with_the_exact_solve(action_space):
    def step(solver):
        options = {"solver": solver, "cg_max_steps": 100, "n_critic_updates": 0, "policy_kwargs": {"net_arch": [6]}}
        model = randomize(quick("NPG", Noise(VECTOR, action_space), n_steps=64, **options), 0.3)
        before = weights(model)
        return weights(model.learn(128)) - before

    exact = step("exact")
    assert np.abs(exact).max() > 0.01
    assert_allclose(step("cg"), exact, atol=1e-5)


@pytest.mark.parametrize("solver", ["cg", "exact"])
def test_the_step_matches_autograds_hessian_of_the_kl(solver):
    env = branching_mdp()
    options = {"gamma": 0.9, "gae_lambda": 1, "normalize_advantage": False, "cg_max_steps": 50, "target_kl": 0.02}
    model = randomize(NPG("MlpPolicy", env, solver=solver, policy_kwargs={"net_arch": [2]}, **options))
    record_logs(model)
    rollout = rollout_of(env.paths())
    returns = [
        sum(0.9**k * step[2] for k, step in enumerate(path[t:])) for path in env.paths() for t in range(len(path))
    ]
    states = th.tensor(rollout.observations)
    advantages = th.tensor(returns) - model.policy.predict_values(states).detach()[:, 0]
    new = model.policy.get_distribution(states).distribution
    gradient = actor_gradient(model, (new.log_prob(th.tensor(rollout.actions)) * advantages).mean(), retain_graph=True)
    kl = th.distributions.kl_divergence(th.distributions.Categorical(logits=new.logits.detach()), new).mean()
    slope = actor_gradient(model, kl, create_graph=True)
    fisher = th.stack([actor_gradient(model, entry, retain_graph=True) for entry in slope])
    direction = th.linalg.solve(fisher + 0.1 * th.eye(len(fisher)), gradient)

    before = model._actor.parameters.values.copy()
    model._update(rollout)
    expected = direction * (2 * 0.02 / (direction @ fisher @ direction)).sqrt()
    assert_allclose(model._actor.parameters.values - before, expected, atol=1e-4)


@pytest.mark.parametrize("action_space", ACTION_SPACES)
@pytest.mark.parametrize("target_kl", [0.001, 0.01])
def test_the_kl_taken_is_near_the_target_and_is_logged(action_space, target_kl):
    model, old = (
        NPG("MlpPolicy", Noise(VECTOR, action_space), n_steps=256, target_kl=target_kl, auto_scale=False, seed=0)
        for _ in range(2)
    )
    model.learn(256)
    states = th.tensor(model.rollout_buffer.observations[:, 0])
    kl = kl_divergence(old.policy.get_distribution(states), model.policy.get_distribution(states)).sum().item() / 256
    assert kl == pytest.approx(target_kl, rel=0.2)
    assert model.logger.name_to_value["train/kl_divergence"] == pytest.approx(kl, rel=1e-2)


@pytest.mark.parametrize("solver", ["cg", "exact"])
@pytest.mark.parametrize("damping", [0, 0.1])
@pytest.mark.parametrize("bias", [0.0, 20.0, 500.0])
def test_zero_advantages_and_saturated_policies_stay_finite(solver, damping, bias):
    env = Table([[-1, -1]], [[bias, 0]])
    model = quick(
        "NPG", env, solver=solver, cg_damping=damping, normalize_advantage=False, policy_kwargs={"net_arch": [3]}
    )
    model.policy.load_from_vector(np.zeros_like(weights(model)))
    model.policy.action_net.bias.data[0] = bias
    assert np.isfinite(weights(model.learn(48))).all()
    assert model.action_probabilities(0)[0] >= 0.5


def test_the_exact_solver_refuses_a_large_policy():
    with pytest.raises(ValueError, match="at most 10,000 actor parameters"):
        NPG("MlpPolicy", Noise(), solver="exact", policy_kwargs={"net_arch": [256, 256]})


def test_target_kl_follows_a_schedule():
    model = NPG("MlpPolicy", Noise(), n_steps=128, auto_scale=False, target_kl=lambda left: 0.004 * left, seed=0)
    logs = record_logs(model)
    model.learn(512)
    assert_allclose(logs.column("train/kl_divergence"), [0.003, 0.002, 0.001], rtol=0.15)
