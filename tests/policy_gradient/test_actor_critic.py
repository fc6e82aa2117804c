import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from scipy.special import softmax
from stable_baselines3 import A2C

from helpers import actor_gradient, force_autograd, quick, randomize, record_logs, rollout_of, weights
from policy_gradient_theory import Exact
from sb3_ext import ActorCritic, LagrangianPG
from sb3_ext.policy_gradient.actor_critic import ADVANTAGES
from toy_envs import IMAGE, MIXED, VECTOR, Clock, Noise, Table, branching_mdp

SGD = {"net_arch": [3], "optimizer_class": th.optim.SGD}
PATH = [(0, 0, 1.0), (1, 1, 0.5), (2, 1, 5.0)]


@pytest.mark.parametrize("advantage", ADVANTAGES)
def test_each_weight_on_a_worked_case(advantage):
    options = {"gamma": 0.5, "ent_coef": 0.2, "vf_coef": 0.3, "max_grad_norm": None, "policy_kwargs": SGD}
    model = randomize(ActorCritic("MlpPolicy", branching_mdp(), 1.0, advantage=advantage, **options))
    record_logs(model)
    rollout, states, actions = rollout_of([PATH]), th.arange(3), th.tensor([0, 1, 1])
    ends_early = advantage == "n_step"
    if ends_early:
        rollout.cuts, rollout.cut_observations = np.array([2]), np.array([1])
    values, log_probs, entropies = model.policy.evaluate_actions(states, actions)
    v = values[:, 0].detach()
    targets = th.tensor([2.5, 3, 5]) + ends_early * v[1] * th.tensor([0.125, 0.25, 0.5])
    if advantage == "td":
        targets = th.tensor([1 + 0.5 * v[1], 0.5 + 0.5 * v[2], 5])
    weight, networks, q_loss = targets - v, [model.policy], 0
    if model.q_net is not None:
        q = model.q_net(states)[range(3), actions]
        weight, networks, q_loss = (
            q.detach() - v * (advantage == "advantage"),
            [model.policy, model.q_net],
            (q - targets) ** 2,
        )
    loss = (-weight * log_probs - 0.2 * entropies + 0.3 * (values[:, 0] - targets) ** 2 + q_loss).mean()
    parameters = [parameter for network in networks for parameter in network.parameters()]
    expected = [(p - g).detach() for p, g in zip(parameters, th.autograd.grad(loss, parameters), strict=True)]
    model._update(rollout)
    th.testing.assert_close(parameters, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("policy", "space"), [("MlpPolicy", VECTOR), ("CnnPolicy", IMAGE)])
def test_an_n_step_update_is_a2cs(policy, space):
    """With one action sequence forced on both, since they draw from different generators."""
    options = {"learning_rate": 1e-3, "n_steps": 8, "ent_coef": 0.01, "seed": 0, "device": "cpu"}
    theirs = A2C(policy, Noise(space), **options)
    ours = ActorCritic(policy, Noise(space), use_rms_prop=True, auto_scale=False, **options)
    ours.policy.load_state_dict(theirs.policy.state_dict())
    actions = []
    theirs.learn(24, lambda local, _: actions.append(local["actions"].copy()) or True)
    ours._act = lambda: (actions[ours.num_timesteps],) * 2
    assert_allclose(weights(ours.learn(24)), weights(theirs), atol=3e-4)


def test_return_waits_for_whole_episodes():
    model = ActorCritic("MlpPolicy", Clock(7), n_steps=2, advantage="return", auto_scale=False).learn(8)
    assert (model.num_timesteps, model._n_updates) == (14, 2)


@pytest.mark.parametrize("actions", [spaces.Discrete(3), VECTOR, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)])
@pytest.mark.parametrize(("policy", "space"), [("MultiInputPolicy", MIXED), ("CnnPolicy", IMAGE)])
def test_the_q_critic_serves_every_space_and_is_saved(policy, space, actions, tmp_path):
    model = quick("ActorCritic", Noise(space, actions), policy, advantage="advantage")
    before = model.q_net.parameters_to_vector()
    model.learn(16).save(tmp_path / "model")
    assert not np.array_equal(model.q_net.parameters_to_vector(), before)
    th.testing.assert_close(
        ActorCritic.load(tmp_path / "model", device="cpu").q_net.state_dict(), model.q_net.state_dict()
    )
    general = force_autograd(quick("ActorCritic", Noise(space, actions), policy, advantage="advantage")).learn(16)
    assert_allclose(weights(general), weights(model), atol=2e-4)


def test_the_lagrangians_primal_and_dual_steps():
    options = {"n_epochs": 2, "gamma": 0.5, "gae_lambda": 1, "multiplier": 3, "normalize_advantage": False}
    model, twin = (
        randomize(LagrangianPG("MlpPolicy", branching_mdp(), 0.1, policy_kwargs=SGD, **options)) for _ in range(2)
    )
    record_logs(model)
    states, actions = th.arange(3), th.tensor([0, 1, 1])
    with th.no_grad():
        old = twin.policy.get_distribution(states).distribution
        advantages = th.tensor([2.5, 3, 5]) - twin.policy.predict_values(states)[:, 0]
    for _ in range(2):
        new = twin.policy.get_distribution(states).distribution
        objective = (
            new.log_prob(actions) - old.log_prob(actions)
        ).exp() * advantages - 3 * th.distributions.kl_divergence(old, new)
        objective += 0.03 * new.entropy()
        twin._actor.parameters.move(0.1 * actor_gradient(twin, objective.mean()).numpy())
    model._update(rollout_of([PATH]))
    assert_allclose(model._actor.parameters.values, twin._actor.parameters.values, atol=1e-5)
    kl = th.distributions.kl_divergence(old, twin.policy.get_distribution(states).distribution).mean().item()
    assert model.multiplier == pytest.approx(3 + model.dual_learning_rate * (kl - model.target_kl), rel=1e-4)


@pytest.mark.parametrize(("target_kl", "multiplier"), [(0.004, 0.3), (0.015, 3.0)])
def test_the_lagrangians_kl_settles_at_its_target(target_kl, multiplier):
    model = LagrangianPG(
        "MlpPolicy",
        "Pendulum-v1",
        n_steps=256,
        target_kl=target_kl,
        multiplier=multiplier,
        dual_learning_rate=20,
        seed=0,
    )
    logs = record_logs(model)
    model.learn(256 * 90)
    assert logs.column("train/kl_divergence")[-40:].mean() == pytest.approx(target_kl, rel=0.2)


def test_the_multiplier_stays_at_zero_while_the_constraint_is_slack():
    assert quick("LagrangianPG", Table([[-1, -1]], [[0, 0]]), target_kl=1.0).learn(32).multiplier == 0


def test_the_theory_examples_facts():
    exact, rng = Exact("Grid/RussellNorvig-v0", 0.9), np.random.default_rng(0)
    logits = rng.normal(size=exact.shape)
    old, new = softmax(logits, axis=1), softmax(logits + 0.2 * rng.normal(size=exact.shape), axis=1)
    assert exact.performance(new) - exact.performance(old) == pytest.approx(exact.expected_advantage(new, new, old))
    distances, epsilon = exact.state_distances(old, new, 20), np.abs(old - new).sum(1).max() / 2
    assert distances[1:].min() > 0
    assert (distances <= 2 * epsilon * np.arange(20) + 1e-12).all()

    nudge = 1e-6 * rng.normal(size=exact.shape)
    change = exact.performance(softmax(logits + nudge, axis=1)) - exact.performance(old)
    assert change == pytest.approx((exact.gradient(logits) * nudge).sum(), rel=1e-4)
    for state in np.flatnonzero(exact.visits(old) > 1e-6):
        fisher = exact.visits(old)[state] * (np.diag(old[state]) - np.outer(old[state], old[state]))
        natural = np.linalg.pinv(fisher, 1e-9) @ exact.gradient(logits)[state]
        assert np.ptp(natural - exact.advantages(old)[state]) < 1e-6
