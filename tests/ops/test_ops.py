"""Each equation against an independent answer."""

import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose
from torch import distributions as td

from sb3_ext.ops import baselines, returns
from sb3_ext.ops.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical
from sb3_ext.ops.exploration import draw, epsilon_greedy_probabilities
from sb3_ext.ops.natural_gradient import conjugate_gradient, exact_solve, kl_normalized_step
from sb3_ext.ops.value_losses import cross_entropy, huber_loss, margin_loss

# For six outputs: ours, and torch's independent parts.
DISTRIBUTIONS = [
    (Categorical(), lambda x: [td.Categorical(logits=x)]),
    (MultiCategorical([2, 4]), lambda x: [td.Categorical(logits=x[:, :2]), td.Categorical(logits=x[:, 2:])]),
    (Bernoulli(), lambda x: [td.Bernoulli(logits=column) for column in x.T]),
    (Gaussian(), lambda x: [td.Normal(x[:, k], x[:, 3 + k].exp()) for k in range(3)]),
]


def gradient(values, inputs, **kwargs):
    return th.autograd.grad(values.sum(), inputs, retain_graph=True, **kwargs)[0]


@pytest.mark.parametrize(("ours", "theirs"), DISTRIBUTIONS)
def test_distributions_match_torch(ours, theirs):
    np.random.seed(0)
    old, new, vectors = np.random.normal(size=(3, 5, 6))
    actions, x = ours.sample(new), th.tensor(new, requires_grad=True)
    columns = th.tensor(actions.reshape(5, -1).astype(float)).T

    def kl_from(outputs):
        return sum(map(td.kl_divergence, theirs(th.tensor(outputs)), theirs(x)))

    log_prob = sum(part.log_prob(column) for part, column in zip(theirs(x), columns, strict=True))
    entropy = sum(part.entropy() for part in theirs(x))
    hessian_product = gradient(gradient(kl_from(new), x, create_graph=True) * th.tensor(vectors), x)
    for actual, expected in [
        (ours.log_prob(new, actions), log_prob),
        (ours.score(new, actions), gradient(log_prob, x)),
        (ours.entropy(new), entropy),
        (ours.entropy_gradient(new), gradient(entropy, x)),
        (ours.kl(old, new), kl_from(old)),
        (ours.kl_gradient(old, new), gradient(kl_from(old), x)),
        (ours.fisher(new)(vectors), hessian_product),
        (ours.mode(new).reshape(5, -1), th.stack([part.mode for part in theirs(x)], 1)),
    ]:
        assert_allclose(actual, expected.detach(), atol=1e-9)


@pytest.mark.parametrize("ours", [pair[0] for pair in DISTRIBUTIONS])
def test_samples_follow_the_distribution(ours):
    np.random.seed(0)
    outputs = np.tile([0.5, -1, 0.2, 0.3, -0.2, 0], (100_000, 1))
    scores = ours.score(outputs, ours.sample(outputs))
    assert_allclose(scores.mean(0), 0, atol=0.02)
    assert_allclose(scores.T @ scores / len(scores), ours.fisher(outputs[:6])(np.eye(6)), atol=0.07)


def test_returns_stop_at_episode_ends():
    ends = np.array([False, False, True, False, True])
    assert_allclose(returns.discounted_sums(np.array([1.0, 2, 4, 8, 16]), ends, 0.5), [3, 4, 4, 16, 16])


def test_generalized_advantages_on_a_worked_case():
    # The first stretch terminates and the second is cut at a state worth 10. The TD errors are 1, -2 and 6.
    rewards, values, finals = np.array([1.0, 2, 3]), np.array([2.0, 4, 2]), np.array([0.0, 0, 10])
    advantages = returns.generalized_advantages(rewards, values, finals, np.array([False, True, True]), 0.5, 0.5)
    assert_allclose(advantages, [0.5, -2, 6])


def test_n_step_returns_shorten_and_terminate():
    lengths, terminated = np.array([3, 2, 2]), np.array([False, False, True])
    assert_allclose(
        returns.n_step_returns(np.ones((3, 3)), lengths, terminated, 0.5, 3), [[1.75, 1.5, 1.5], [0.125, 0.25, 0]]
    )
    assert_allclose(returns.n_step_returns(np.ones((3, 3)), lengths, terminated, 0.5, 1), [[1, 1, 1], [0.5, 0.5, 0.5]])


def test_leave_one_out_ignores_the_episode_itself():
    terms = baselines.mean_terms(
        [np.array([1e30]), np.array([2.0, 4.0]), np.array([6.0])], list(map(np.ones, (1, 2, 1)))
    )
    assert baselines.leave_one_out(terms, np.zeros(2))[0] == 4
    assert baselines.leave_one_out(terms[:, 2:], np.zeros(2))[0] == 0
    assert baselines.leave_one_out(terms[:, 2:], np.array([6.0, 2.0]))[0] == 3


@pytest.mark.parametrize("seed", range(5))
def test_solvers_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(8, 5))
    fisher, target = root @ root.T, root @ rng.normal(size=5)
    expected = np.linalg.solve(fisher + 0.1 * np.eye(8), target)
    assert_allclose(conjugate_gradient(fisher.dot, target, 0.1, 50), expected, atol=1e-5)
    assert_allclose(exact_solve(np.triu(fisher), target, 0.1), expected)
    assert_allclose(exact_solve(np.triu(fisher), target, 0), np.linalg.pinv(fisher) @ target, atol=1e-8)
    step = kl_normalized_step(fisher.dot, expected, 0.02)
    assert step @ fisher @ step / 2 == pytest.approx(0.02)


def test_a_zero_operator_gives_a_zero_step():
    assert_allclose(conjugate_gradient(np.zeros_like, np.ones(3), 0, 10), 0)
    assert_allclose(kl_normalized_step(np.zeros_like, np.ones(3), 0.01), 0)


def test_value_losses_match_torch():
    rng = np.random.default_rng(0)
    x = th.tensor(rng.normal(0, 2, (6, 4)), requires_grad=True)
    values, targets, experts = x.detach().numpy(), rng.dirichlet(np.ones(4), 6), rng.integers(4, size=6)

    for delta in (0.3, 1.0, 20.0):
        huber = th.nn.functional.huber_loss(x[:, 0], th.zeros(6, dtype=x.dtype), reduction="none", delta=delta)
        assert_allclose(huber_loss(values[:, 0], delta), [huber.detach(), gradient(huber, x)[:, 0]])
    margin = (x + 0.8 * th.tensor(1 - np.eye(4)[experts])).amax(1) - x[range(6), experts]
    entropy = th.nn.functional.cross_entropy(x, th.tensor(targets), reduction="none")
    for (losses, slopes), expected in [
        (margin_loss(values, experts, None, 0.8), margin),
        (cross_entropy(values, targets), entropy),
    ]:
        assert_allclose(losses, expected.detach())
        assert_allclose(slopes, gradient(expected, x))


def test_epsilon_greedy_draws_only_legal_actions():
    np.random.seed(0)
    q_values, masks = np.tile([1.0, 9, 2, 0], (50_000, 1)), np.tile([True, False, True, True], (50_000, 1))
    probabilities = epsilon_greedy_probabilities(q_values, masks, 0.3)
    assert_allclose(probabilities[0], [0.1, 0, 0.8, 0.1])
    actions, chances = draw(probabilities, np.random.random(50_000))
    assert_allclose(np.bincount(actions) / 50_000, probabilities[0], atol=0.01)
    assert_allclose(chances, probabilities[0, actions])
