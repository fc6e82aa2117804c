import numpy as np
import pytest
from numpy.testing import assert_allclose

from helpers import quick, record_logs, set_q_table
from sb3_ext import Retrace
from sb3_ext.ops.returns import TRACES
from sb3_ext.value_based.base import ValueBasedAlgorithm
from toy_envs import Noise, Table

LOOP = Table([[1, 0], [2, 0], [-1, 1]], [[0.0, -0.2], [0.1, -0.3], [1.0, -0.1]])
COEFFICIENTS = {
    "retrace": lambda pi, mu: 0.9 * min(1, pi / mu),
    "tree_backup": lambda pi, mu: 0.9 * pi,
    "importance": lambda pi, mu: pi / mu,
    "q_lambda": lambda pi, mu: 0.9,
}


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("terminated", [False, True])
@pytest.mark.parametrize("trace", TRACES)
def test_each_trace_matches_the_papers_sum(trace, terminated, double):
    options = {"trace": trace, "retrace_lambda": 0.9, "target_epsilon": 0.2, "gamma": 0.8, "double": double}
    model = Retrace("MlpPolicy", LOOP, dueling=False, policy_kwargs={"net_arch": []}, **options)
    q, online = np.array([[1.0, 2.0], [4.0, 3.0], [-1.0, 0.5]]), np.array([[1.0, 0], [0, 1], [0, 1]])
    set_q_table(model.q_net_target, q)
    set_q_table(model.q_net, online)
    pi = 0.1 + 0.8 * np.eye(2)[(online if double else q).argmax(1)]
    states, actions, rewards, mu = [0, 1, 2, 0, 1], [1, 0, 0, 1], [0.5, -1.0, 2.0, 3.0], [0.5, 0.6, 0.3, 0.95]
    for t in range(4):
        step = states[t], states[t + 1], actions[t], rewards[t], terminated and t == 3
        model.replay_buffer.add(*(np.array([value]) for value in step), [{}], mu[t])

    # Q(s0,a0) + Σ_t γ^t (Π_{1≤k≤t} c_k) δ_t: equation 3 of the paper, where the code uses a recursion.
    expected = q[0, 1]
    for t in range(4):
        following = 0 if terminated and t == 3 else pi[states[t + 1]] @ q[states[t + 1]]
        product = np.prod([COEFFICIENTS[trace](pi[states[k], actions[k]], mu[k]) for k in range(1, t + 1)])
        expected += 0.8**t * product * (rewards[t] + 0.8 * following - q[states[t], actions[t]])
    model._diagnostics = {"train/mean_trace": 0}
    target = model._targets(model._online, model._target, model.replay_buffer.windows(np.array([0]), 8))
    assert_allclose(target, [expected], rtol=1e-5)
    traces = [COEFFICIENTS[trace](pi[states[k], actions[k]], mu[k]) for k in (1, 2, 3)]
    assert model._diagnostics["train/mean_trace"] == pytest.approx(np.mean(traces))


def q_from_uniform_behavior(agent, **kwargs):
    options = {"exploration_final_eps": 1.0, "learning_rate": lambda left: 0.02 * left, "target_update_interval": 50}
    model = agent(
        "MlpPolicy",
        LOOP,
        n_steps=5,
        gamma=0.9,
        dueling=False,
        policy_kwargs={"net_arch": []},
        seed=0,
        **options,
        **kwargs,
    )
    return model.learn(12_000).q_values(np.arange(3))


@pytest.mark.parametrize(("trace", "epsilon"), [("retrace", 0.0), ("retrace", 0.3), ("tree_backup", 0.3)])
def test_it_converges_to_the_target_policys_values(trace, epsilon):
    expected = LOOP.q_values(np.tile([1 - epsilon / 2, epsilon / 2], (3, 1)), 0.9)
    assert_allclose(q_from_uniform_behavior(Retrace, trace=trace, target_epsilon=epsilon), expected, atol=0.02)


def test_uncorrected_n_step_returns_do_not():
    expected = LOOP.q_values(np.tile([1.0, 0.0], (3, 1)), 0.9)
    assert np.abs(q_from_uniform_behavior(ValueBasedAlgorithm) - expected).max() > 0.3


def test_behavior_probabilities_are_those_at_the_time_of_acting():
    model = quick(
        "Retrace",
        Noise(),
        learning_starts=10,
        exploration_initial_eps=0.6,
        exploration_final_eps=0.6,
        learning_rate=0.0,
        auto_scale=False,
    )
    logs = record_logs(model)
    model.learn(100)
    steps, observations = model.replay_buffer.storage.steps[:100], model.replay_buffer.observations[:100, 0]
    expected = np.where(model.predict(observations, deterministic=True)[0] == steps["action"], 0.6, 0.2)
    expected[:10] = 1 / 3
    assert_allclose(steps["probability"], expected, rtol=1e-6)
    assert 0.5 < logs.column("train/mean_trace").mean() <= 1


@pytest.mark.parametrize("switch", ["noisy", "distributional"])
def test_switches_without_a_meaning_are_refused(switch):
    with pytest.raises(ValueError, match=f"Retrace cannot be {switch}"):
        Retrace("MlpPolicy", Noise(), **{switch: True})
