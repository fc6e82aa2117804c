"""The envs of the benchmark suite are valid, and its references and exact scores agree with independent answers."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.optimize import minimize

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))
import task_envs
from knapsack import Knapsack
from tasks import TASKS, ExactTask, SampledTask

OWN = ["Insurance", "Inventory", "Boiler", "Liquidation", "Knapsack", "Crane", "Fishery", "Battery"]
EXACT = [name for name, task in TASKS.items() if isinstance(task, ExactTask)]


def episode_return(env, policy, seed):
    env.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        _, reward, terminated, truncated, _ = env.step(policy(env.unwrapped))
        total, over = total + reward, terminated or truncated
    return total


def assert_mean_is(expected, returns):
    assert np.mean(returns) == pytest.approx(expected, abs=4 * np.std(returns) / len(returns) ** 0.5 + 1e-9)


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("name", OWN)
def test_an_env_passes_the_checker_and_keeps_to_its_space(name):
    env = TASKS[name].make()
    if name == "Knapsack":  # The checker knows nothing of masks.
        step = env.step
        env.step = lambda _: step(env.action_masks().argmax())
    check_env(env, skip_render_check=True)
    env.action_space.seed(0)
    env.reset(seed=0)
    for _ in range(600):
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        assert observation in env.observation_space
        if terminated or truncated:
            env.reset()


@pytest.mark.parametrize("name", [*OWN, "FrozenLake"])
def test_the_stored_reference_is_current(name):
    assert TASKS[name].reference_return() == pytest.approx(TASKS[name].baselines["reference"], rel=1e-3)


@pytest.mark.parametrize("name", EXACT)
def test_exact_returns_agree_with_rollouts(name):
    task, rng = TASKS[name], np.random.default_rng(0)
    env, best = task.make(), task.best_actions()
    actions = best if name == "FrozenLake" else dict(zip(env.STATES, best, strict=True))
    policies = {
        "reference": lambda env: actions[env.s if name == "FrozenLake" else env.state],
        "random": lambda env: rng.integers(env.action_space.n),
    }
    for kind, policy in policies.items():
        assert_mean_is(task.baselines[kind], [episode_return(env, policy, seed) for seed in range(300)])


def test_a_score_runs_from_0_to_1():
    task = TASKS["Inventory"]
    assert task.score(lambda stocks, _: task.best_actions()[stocks[:, 0].astype(int)]) == pytest.approx(1)
    assert task.score(lambda stocks, _: np.full(len(stocks), 4)) == 0


def test_no_reorder_rule_beats_the_inventory_reference():
    task = TASKS["Inventory"]
    rules = itertools.product(range(25), range(1, 5))
    best = max(task.mean_return(lambda s, _, at=at, size=size: size * (s[:, 0] <= at)) for at, size in rules)
    assert 0.97 < best / task.reference_return() <= 1


def test_the_knapsack_optimum_agrees_with_brute_force():
    env, loads = Knapsack(), np.array(list(itertools.product((0, 1), repeat=Knapsack.N_ITEMS)))
    for seed in range(100):
        env.reset(seed=seed)
        best = (loads @ env.values)[loads @ env.weights <= env.CAPACITY].max()
        assert env.best_load()[0] == best == episode_return(env, TASKS["Knapsack"].reference, seed)


def test_an_illegal_item_is_refused_or_counted():
    task_envs.start_counting()
    env = task_envs.CountIllegal(Knapsack(), "training")
    env.reset(seed=0)
    env.step(0)
    with pytest.raises(ValueError, match="Item 0"):
        env.unwrapped.step(0)
    assert env.step(0)[1:3] == (0, True)
    assert [count.value for count in task_envs.ILLEGAL_ACTIONS.values()] == [1, 0]


def test_expected_insurance_costs_agree_with_real_losses():
    env, task = task_envs.Insurance(), SampledTask("Insurance", "tuning", 0, task_envs.Insurance, 2000)
    uninsured = task.mean_return(lambda observations, _: np.zeros(len(observations), int))
    assert_mean_is(uninsured, [episode_return(env, lambda _: 0, seed) for seed in range(3000)])
    # With x uniform in [0, 1], a cargo costs min(0.15 x², 0.04) of its value.
    crossing = (0.04 / 0.15) ** 0.5
    assert task.reference_return() == pytest.approx(-150_000 * (0.05 * crossing**3 + 0.04 * (1 - crossing)), rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_the_liquidation_reference_agrees_with_a_search_over_schedules(seed):
    env = task_envs.Liquidation()

    def cost(fractions):
        return -episode_return(env, lambda env: [env.shares * fractions[env.HOURS - env.hours]], seed) / 10_000

    searched = 10_000 * minimize(cost, np.full(env.HOURS, 0.2), bounds=[(0, 0.6)] * env.HOURS).fun
    assert -episode_return(env, task_envs.Liquidation.best_action, seed) == pytest.approx(searched, rel=1e-5)


def test_the_fishery_values_agree_with_discounted_rollouts():
    env, errors = task_envs.Fishery(), []
    for seed in range(10):
        env.reset(seed=seed)
        value = np.interp(env.stock, np.linspace(0, env.CAPACITY, len(env.values())), env.values())
        errors.append(sum(task_envs.GAMMA**week * env.step(env.best_action())[1] for week in range(400)) / value - 1)
    assert abs(np.mean(errors)) < 0.02
