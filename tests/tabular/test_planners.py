import tracemalloc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.optimize import linprog
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from helpers import At, record_logs
from sb3_ext import GridVecEnv, PolicyIteration, ValueIteration
from sb3_ext.tabular import policy_evaluation, policy_iteration, value_iteration
from tabular_envs import FiniteMDP

PLANNERS = {
    "value": value_iteration,
    "synchronous": partial(value_iteration, method="synchronous"),
    "policy": policy_iteration,
    "generalized": partial(policy_iteration, evaluation_sweeps=4),
}
each_planner = pytest.mark.parametrize("plan", PLANNERS.values(), ids=PLANNERS)


def matrices(mdp):
    rows = np.repeat(np.arange(mdp.n_states * mdp.n_actions), np.diff(mdp.offsets))
    going_on = sparse.coo_array(
        (mdp.probabilities * ~mdp.terminations, (rows, mdp.next_states)), (rows[-1] + 1, mdp.n_states)
    )
    return going_on.tocsr(), np.bincount(rows, mdp.probabilities * mdp.rewards)


def linear_program(mdp, gamma, lowest=None):
    """The least V with V(s) ≥ r(s,a) + γ·E[V(s′)] for every legal action."""
    going_on, rewards = matrices(mdp)
    legal = slice(None) if mdp.action_masks is None else mdp.action_masks.ravel()
    constraints = (gamma * going_on.toarray() - np.eye(mdp.n_states).repeat(mdp.n_actions, axis=0))[legal]
    result = linprog(np.ones(mdp.n_states), constraints, -rewards[legal], bounds=(lowest, None))
    assert result.success
    return result.x


def random_mdp(seed, rewards, ending):
    """Repeated successors, zero probabilities, masks, and a last action that may end."""
    rng = np.random.default_rng(seed)
    n_states, n_actions, width = rng.integers(1, 30), rng.integers(1, 5), rng.integers(1, 4)
    shape = n_states, n_actions, width
    chances = rng.dirichlet(np.ones(width), shape[:2]) * (rng.random(shape) < np.r_[1, [0.8] * (width - 1)])
    ends = (rng.random(shape) < 0.05) & ending
    ends[:, -1, 0] |= ending
    masks = rng.random(shape[:2]) < 0.8
    masks[:, -1] = True
    columns = chances / chances.sum(2, keepdims=True), rng.integers(n_states, size=shape), rewards(rng, ends), ends
    return FiniteMDP(
        n_states, n_actions, np.arange(0, ends.size + 1, width), *map(np.ravel, columns), action_masks=masks
    )


REWARDS = {
    "dense": lambda rng, ends: rng.normal(size=ends.shape),
    "sparse": lambda rng, ends: rng.normal(size=ends.shape) * (rng.random(ends.shape) < 0.04),
    "costs": lambda rng, ends: np.where(ends, 5 * rng.normal(size=ends.shape), -rng.random(ends.shape) - 0.01),
    "prizes": lambda rng, ends: ends * rng.integers(2, size=ends.shape),
}


@each_planner
@pytest.mark.parametrize(
    ("gamma", "rewards", "ending"),
    [
        (0, "dense", True),
        (0.9, "dense", False),
        (0.99, "dense", True),
        (0.99, "sparse", False),
        (0.999, "sparse", True),
        (1, "costs", True),
        (1, "prizes", True),
    ],
)
def test_planners_agree_with_a_linear_program(plan, gamma, rewards, ending):
    for seed in range(15):
        mdp = random_mdp(seed, REWARDS[rewards], ending)
        solution, expected = plan(mdp, gamma), linear_program(mdp, gamma, 0 if rewards == "prizes" else None)
        assert solution.converged
        assert_allclose(solution.values, expected, atol=1e-6, rtol=0)
        going_on, expected_rewards = matrices(mdp)
        q_table = np.where(mdp.action_masks.ravel(), expected_rewards + gamma * going_on @ expected, -np.inf)
        assert_allclose(solution.q_table.ravel(), q_table, atol=1e-6, rtol=0)
        assert_allclose(policy_evaluation(mdp, solution.policy, gamma), expected, atol=1e-5)
        assert mdp.action_masks[np.arange(mdp.n_states), solution.policy].all()


@each_planner
@pytest.mark.parametrize("tol", [1, 1e-2, 1e-9])
def test_tol_bounds_the_error(plan, tol):
    for mdp in (
        gym.make("Grid/Random-v0", size=15, slip=0.5).unwrapped.mdp,
        gym.make("Grid/Teleport-v0").unwrapped.mdp,
        random_mdp(3, REWARDS["dense"], False),
    ):
        assert_allclose(plan(mdp, 0.99, tol).values, linear_program(mdp, 0.99), atol=tol, rtol=0)


@each_planner
@pytest.mark.parametrize(("gamma", "rewards"), [(0.9, "dense"), (0.9, "sparse"), (1, "costs"), (1, "prizes")])
def test_one_iteration_at_a_time_reaches_the_optimum(plan, gamma, rewards):
    grid = gym.make("Grid/Random-v0", size=12, slip=0.2).unwrapped.mdp
    for mdp in (grid, *(random_mdp(seed, REWARDS[rewards], True) for seed in range(3))):
        solution = plan(mdp, gamma, max_iterations=1)
        for _ in range(2000):
            assert len(solution.history) == 1
            if solution.converged:
                break
            solution = plan(mdp, gamma, max_iterations=1, initial_values=solution.values)
        assert solution.converged
        assert_allclose(solution.values, plan(mdp, gamma).values, atol=2e-6, rtol=0)


def loop(reward, **tables):
    return FiniteMDP.from_arrays([[[1]]], [[reward]], **tables)


@each_planner
def test_one_state_and_zero_rewards(plan):
    assert plan(loop(1), 0.99).values == pytest.approx([100], abs=1e-6)
    for gamma in (0.9, 1):
        assert not plan(gym.make("Grid/Custom-v0", step_reward=0).unwrapped.mdp, gamma).values.any()
        assert not plan(loop(0), gamma).values.any()


@each_planner
def test_gamma_one_from_a_policy_that_never_ends(plan):
    mdp = FiniteMDP.from_table(gym.make("Taxi-v4").unwrapped.P)
    assert_allclose(plan(mdp, 1).values, linear_program(mdp, 1), atol=1e-6)


@each_planner
def test_unbounded_values_are_an_error(plan):
    cycle_with_exit = FiniteMDP.from_table(
        [[[(1, 1, 2, False)], [(1, 0, 0, True)]], [[(1, 0, -1, False)], [(1, 1, 0, True)]]]
    )
    for mdp in (loop(1), loop(-1), gym.make("Grid/Teleport-v0").unwrapped.mdp, cycle_with_exit):
        with pytest.raises(ValueError, match="At gamma=1 the values are unbounded"):
            plan(mdp, 1)


@each_planner
def test_doing_nothing_for_ever_can_be_best(plan):
    # State 1 may end at a cost, or stay for nothing. State 0 pays to get there or pays more to end.
    mdp = FiniteMDP.from_table([[[(1, 0, -5, True)], [(1, 1, -1, False)]], [[(1, 1, -3, True)], [(1, 1, 0, False)]]])
    solution = plan(mdp, 1)
    assert (solution.values.tolist(), solution.policy.tolist()) == ([-1, 0], [1, 1])


@each_planner
@pytest.mark.parametrize(("gamma", "walled_off"), [(0.9, -10), (1, -np.inf)])
def test_walled_off_cells_pay_for_ever(plan, gamma, walled_off):
    values = plan(gym.make("Grid/Custom-v0", layout="S.G#..").unwrapped.mdp, gamma).values
    assert_allclose(values, [-1 - gamma, -1, 0, 0, walled_off, walled_off], atol=1e-6)


@each_planner
@pytest.mark.parametrize("slippery", [False, True])
def test_the_policy_reaches_the_goal_when_values_tie(plan, slippery):
    mdp = FiniteMDP.from_env(gym.make("FrozenLake8x8-v1", is_slippery=slippery))
    solution = plan(mdp, 1)
    assert solution.values[0] == pytest.approx(1)
    assert_allclose(policy_evaluation(mdp, solution.policy, 1), solution.values, atol=1e-6)


@each_planner
def test_the_policy_reaches_a_goal_that_discounting_hides(plan):
    mdp = gym.make("Grid/Random-v0", size=40).unwrapped.mdp
    assert policy_evaluation(mdp, plan(mdp, 0.5).policy, 1)[0] > -200


@pytest.mark.parametrize("gamma", [0.95, 1])
def test_policy_iteration_stops_on_ties(gamma):
    mdp = gym.make("Grid/Random-v0", size=12, wall_density=0, slip=0.3).unwrapped.mdp
    solution = policy_iteration(mdp, gamma)
    assert len(solution.history) < 15
    assert_allclose(solution.values.reshape(12, 12), solution.values.reshape(12, 12).T)


def test_a_large_grid_takes_little_memory_however_it_is_numbered():
    value_iteration(gym.make("Grid/Random-v0").unwrapped.mdp)
    tracemalloc.start()
    mdp = gym.make("Grid/Random-v0", size=300, slip=0.2).unwrapped.mdp
    values = value_iteration(mdp).values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * len(mdp.rewards)
    going_on, rewards = matrices(mdp)
    assert np.abs((rewards + 0.99 * going_on @ values).reshape(-1, 4).max(1) - values).max() < 1e-8

    # The same grid, shuffled, with a goal that absorbs and does not terminate.
    order = np.random.default_rng(0).permutation(mdp.n_states)
    rows = (order[:, None] * 4 + np.arange(4)).ravel()
    absorbing = sparse.csr_array((mdp.probabilities, mdp.next_states, mdp.offsets), going_on.shape)[rows][:, order]
    shuffled = value_iteration(FiniteMDP.from_arrays(absorbing, rewards[rows].reshape(-1, 4)))
    assert_allclose(shuffled.values, values[order], atol=1e-6)
    assert len(shuffled.history) < 40


@pytest.mark.parametrize("gamma", [0.9, 1])
def test_evaluating_a_large_well_mixed_chain(gamma):
    rng = np.random.default_rng(0)
    columns = np.full(15_000, 0.2), rng.integers(3000, size=15_000), rng.normal(size=15_000), rng.random(15_000) < 1e-3
    mdp = FiniteMDP(3000, 1, np.arange(0, 15_001, 5), *columns)
    values, (going_on, rewards) = policy_evaluation(mdp, np.zeros(3000), gamma), matrices(mdp)
    assert_allclose(values, rewards + gamma * going_on @ values, atol=1e-11)


def test_policy_evaluation_by_sweeps_and_its_errors():
    mdp, uniform = gym.make("Grid/Corners-v0").unwrapped.mdp, np.full((16, 4), 0.25)
    assert_allclose(policy_evaluation(mdp, uniform, 1, sweeps=2)[:4], [0, -1.75, -2, -2])
    assert_allclose(policy_evaluation(mdp, uniform, 1, sweeps=10)[:4], [0, -6.1, -8.4, -9.0], atol=0.05)
    for policy, message in [
        (np.zeros(16), "unbounded"),
        (np.full(16, 4), "action 4 in state 0"),
        (uniform * 2, "sum to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            policy_evaluation(mdp, policy, 1)


@pytest.mark.parametrize("planner", [ValueIteration, PolicyIteration])
def test_planners_are_sb3_agents(planner, tmp_path):
    model = planner("TabularPolicy", make_vec_env("Taxi-v4", 2), gamma=1).learn(progress_bar=True)
    assert evaluate_policy(model, make_vec_env("Taxi-v4", seed=0), 20)[0] > 5
    model.save(tmp_path / "model")
    loaded = planner.load(tmp_path / "model")
    assert_array_equal(loaded.values, model.values)
    assert_array_equal(loaded.predict(np.arange(500))[0], model.predict(np.arange(500), deterministic=True)[0])
    assert loaded.q_values(3).shape == loaded.action_probabilities(3).shape == (6,)
    assert (
        planner("TabularPolicy", GridVecEnv("Grid/Cliff-v0", 2, observation="coordinates"), 1).learn().values[36] == -13
    )


def test_a_callback_watches_each_sweep_and_can_stop():
    model, seen = ValueIteration("TabularPolicy", "Grid/Corners-v0", gamma=0.5, method="synchronous"), []
    logs = record_logs(model)
    model.learn(callback=lambda *_: seen.append(model.values[3]) or True, log_interval=1)
    assert seen == [-1, -1.5, -1.75, -1.75]
    assert logs.column("train/largest_change")[:3].tolist() == [1, 0.5, 0.25]
    assert model.learn(callback=At(2)).values[3] == -1.5


@pytest.mark.parametrize(
    "env",
    [
        gym.make("Blackjack-v1"),
        gym.wrappers.TransformReward(gym.make("Grid/Cliff-v0"), abs),
        gym.make("Taxi-v4", fickle_passenger=True),
    ],
)
def test_a_planner_says_when_it_has_no_model(env):
    with pytest.raises(ValueError, match="has no model"):
        ValueIteration("TabularPolicy", env).learn()
