import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from stable_baselines3.common.env_util import make_vec_env

from helpers import actor_gradient, quick, randomize, record_logs
from sb3_ext import ACER
from sb3_ext.ops.importance import acer_gradient, trust_region
from toy_envs import Clock, Noise, Table


@pytest.mark.parametrize("clip", [0.3, 1, 2, 1e9])
def test_truncation_plus_correction_is_the_untruncated_gradient(clip):
    rng = np.random.default_rng(0)
    (policy, behavior), q_values = rng.dirichlet(np.ones(4), 2), rng.normal(size=4)
    assert (policy / behavior).max() > 2
    rows = [np.tile(row, (4, 1)) for row in (policy, behavior, q_values)]
    # Σ_a π(a)·∇log π(a)·(Q(a) − V), whose entry for π(a) is the advantage.
    assert_allclose(
        behavior @ acer_gradient(*rows[:2], np.arange(4), q_values, rows[2], clip), q_values - policy @ q_values
    )


@pytest.mark.parametrize("seed", range(6))
def test_the_trust_region_solves_its_quadratic_program(seed):
    rng = np.random.default_rng(seed)
    (policy, average), gradient = rng.dirichlet(np.ones(3), 2), rng.normal(0, 3, 3)
    limit = {"type": "ineq", "fun": lambda step: 0.5 + (average / policy) @ step}
    expected = minimize(lambda step: ((step - gradient) ** 2).sum(), gradient, constraints=limit, tol=1e-12).x
    assert_allclose(trust_region(gradient[None], policy[None], average[None], 0.5)[0], expected, atol=1e-5)


@pytest.mark.parametrize("trusting", [False, True])
def test_an_update_follows_the_papers_algorithm(trusting):
    options = {
        "n_steps": 12,
        "gamma": 0.8,
        "correction_clip": 1.2,
        "ent_coef": 0.1,
        "delta": 0.1,
        "max_grad_norm": None,
        "auto_scale": False,
    }
    policy_kwargs = {"net_arch": [4], "optimizer_class": th.optim.SGD}
    model = ACER(
        "MlpPolicy", Noise(), 0.0, trust_region=trusting, policy_kwargs=policy_kwargs, seed=0, **options
    ).learn(12)
    randomize(model)
    model.policy.optimizer.param_groups[0]["lr"] = 1.0
    buffer = model.replay_buffer
    steps = buffer.windows(np.arange(12), 1)
    states, reached = (th.tensor(buffer.observations_at(places)) for places in (steps.slots, steps.successors))
    pi, q, mu = (
        model.policy.get_distribution(states).distribution.probs,
        model.q_net(states),
        th.tensor(buffer.behavior[:12]),
    )
    with th.no_grad():
        rho, values, slopes = (
            pi / mu,
            (pi * q).sum(1),
            -model.average_policy.get_distribution(states).distribution.probs / pi,
        )
        next_values = (model.policy.get_distribution(reached).distribution.probs * model.q_net(reached)).sum(1)
    objective = q_loss = 0
    for t in reversed(range(12)):
        action = steps.actions[t, 0]
        if t in (4, 9, 11):  # A time limit, a termination and the end of the segment.
            q_ret = next_values[t] * (t != 9)
        q_ret = steps.rewards[t, 0] + 0.8 * q_ret
        probs = pi[t].detach().requires_grad_()
        gain = rho[t, action].clamp(max=1.2) * probs[action].log() * (q_ret - values[t])
        gain += ((1 - 1.2 / rho[t]).clamp(min=0) * probs.detach() * probs.log() * (q[t].detach() - values[t])).sum()
        (step,) = th.autograd.grad(gain - 0.1 * (probs * probs.log()).sum(), probs)
        step -= trusting * ((slopes[t] @ step - 0.1) / (slopes[t] @ slopes[t])).clamp(min=0) * slopes[t]
        objective, q_loss = objective + pi[t] @ step / 12, q_loss + (q_ret - q[t, action]) ** 2 / 12
        q_ret = rho[t, action].clamp(max=1) * (q_ret - q[t, action].detach()) + values[t]

    networks = model._actor, model._q, model._average
    expected = networks[0].parameters.values + actor_gradient(model, objective).numpy()
    expected_average = 0.99 * networks[2].parameters.values + 0.01 * expected
    model._update(*networks, np.arange(12)[None])
    assert_allclose(networks[0].parameters.values, expected, atol=1e-5)
    assert_allclose(networks[2].parameters.values, expected_average, atol=1e-6)
    assert model.logger.name_to_value["train/q_loss"] == pytest.approx(q_loss.item(), rel=1e-4)


def test_the_critic_converges_to_the_policys_values():
    env = Table([[1, 0], [2, 0], [-1, 1]], [[0.0, -0.2], [0.1, -0.3], [1.0, -0.1]])
    model = ACER("MlpPolicy", env, lambda left: 3e-3 * left, gamma=0.9, ent_coef=0.3, seed=0).learn(8000)
    states = np.arange(3)
    assert_allclose(model.q_values(states), env.q_values(model.action_probabilities(states), 0.9), atol=0.03)


def test_fresh_steps_are_used_once_and_replay_at_its_ratio():
    model, seen = quick("ACER", make_vec_env(Clock, 3), replay_ratio=2, buffer_size=30, learning_starts=0), []
    record_logs(model)
    model._update = lambda *arguments: seen.append(model.replay_buffer.observations_at(arguments[-1])[:, 1])
    model.learn(12 * 200)
    fresh = [times.tolist() for times in seen if len(times) == 12]
    assert fresh == [list(range(start, start + 4)) * 3 for start in range(0, 800, 4)]
    assert len(seen) - 200 == pytest.approx(400, abs=60)


def test_another_agents_buffer_is_refused(tmp_path):
    quick("Retrace", Noise()).learn(8).save_replay_buffer(tmp_path / "buffer")
    with pytest.raises(ValueError, match="whole behaviour policy"):
        quick("ACER", Noise()).load_replay_buffer(tmp_path / "buffer")
