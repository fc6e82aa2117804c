"""n-step methods, Retrace, Dyna and the forms of Monte Carlo control: by hand, and against exact answers."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_ext import (
    SARSA,
    DynaQ,
    ExpectedSARSA,
    GridVecEnv,
    MonteCarlo,
    PolicyIteration,
    QLearning,
    TabularRetrace,
    TDPrediction,
    ValueIteration,
)
from sb3_ext.tabular import policy_evaluation, value_iteration
from tabular_envs import FiniteMDP
from tabular_helpers import Script, epsilon_greedy_values, every_step, fixed_point, masked_mdp

TABLE = "TabularPolicy"
MDP = masked_mdp()


@pytest.mark.parametrize("learner", [SARSA, ExpectedSARSA, TDPrediction, TabularRetrace])
@pytest.mark.parametrize(("terminates", "expected"), [(True, [4, 4, 4]), (False, [4, 5, 6])])
def test_two_steps_by_hand(learner, terminates, expected):
    """The states 0, 1, 2, 0 pay 1, 2, 4. The first target is 1 + 2/2 + 8/4, and a time limit bootstraps from that."""
    model = learner(TABLE, Script([0, 1, 2, 0], [1, 2, 4], terminates=terminates), 1, 0.5, 8, n_steps=2)
    assert model.learn(3).values.tolist() == expected


@pytest.mark.parametrize(
    ("trace", "coefficient"), [("retrace", 0.8), ("tree_backup", 0.8 * 0.75), ("importance", 1.5), ("q_lambda", 0.8)]
)
def test_retrace_by_hand(trace, coefficient):
    options = {} if trace == "importance" else {"retrace_lambda": 0.8}
    model = TabularRetrace(TABLE, Script([0], [0], 2), 1, 0.5, n_steps=2, trace=trace, target_epsilon=0.5, **options)
    model.q_table = [[0, 0], [4, 8], [2, 6]]
    model.update(0, 0, 1, 1, False, probability=0.5)
    model.update(1, 1, 2, 2, False, probability=0.5)
    # π is (1/4, 3/4), so the states 1 and 2 are worth 7 and 5.
    assert model.q_table[0, 0] == pytest.approx(1 + 0.5 * (7 + coefficient * (2 + 0.5 * 5 - 8)))


@pytest.mark.parametrize(
    ("learner", "epsilon"),
    [
        (partial(SARSA, n_steps=3), 0.6),
        (partial(ExpectedSARSA, n_steps=3), 0.6),
        (partial(TabularRetrace, n_steps=3), 0.6),
        *(
            (partial(TabularRetrace, n_steps=3, trace=trace, target_epsilon=0.2), 0.2)
            for trace in ("retrace", "tree_backup", "importance", "q_lambda")
        ),
        (DynaQ, 0),
        (partial(DynaQ, prioritized=True, planning_steps=2), 0),
        (partial(MonteCarlo, exploring_starts=True), 0.6),
    ],
)
def test_each_reaches_its_fixed_point_on_a_random_masked_model(learner, epsilon):
    model = learner(TABLE, MDP, gamma=0.8, epsilon=0.6, seed=0)
    model.learn(200_000 if isinstance(model, DynaQ) else 3_000_000)
    assert_allclose(model.q_table[:5], fixed_point(MDP, 0.8, epsilon_greedy_values(epsilon))[:5], atol=0.04)


@pytest.mark.parametrize(
    "options", [{"epsilon": 0.6}, {"epsilon": 0.2, "learning_rate": "average", "initial_value": -9}]
)
def test_off_policy_monte_carlo_finds_the_optimal_values(options):
    model = MonteCarlo(TABLE, MDP, gamma=0.8, off_policy=True, seed=0, **options).learn(3_000_000)
    assert_allclose(model.q_table[:5], value_iteration(MDP, 0.8).q_table[:5], atol=0.04)


def test_default_off_policy_monte_carlo_is_not_held_up_by_untried_actions():
    model = MonteCarlo(TABLE, "Grid/Cliff-v0", gamma=1, off_policy=True, seed=0).learn(300_000)
    assert model.values[36] == pytest.approx(-13, abs=0.1)


def test_n_step_td_converges_off_policy():
    target = MDP.action_masks * [0.1, 0.2, 0.3, 0.4]
    options = {"target_policy": np.tile([0.1, 0.2, 0.3, 0.4], (6, 1)), "behavior_policy": np.full((6, 4), 0.25)}
    model = TDPrediction(TABLE, MDP, gamma=0.8, n_steps=3, seed=0, **options).learn(5_000_000)
    assert_allclose(model.values, policy_evaluation(MDP, target / target.sum(1, keepdims=True), 0.8), atol=0.04)


@pytest.mark.parametrize(
    "learner", [partial(SARSA, n_steps=3), partial(DynaQ, exploration_bonus=0.01), partial(MonteCarlo, off_policy=True)]
)
def test_the_two_loops_agree(learner):
    def table(callback):
        return learner(TABLE, gym.make("Grid/Cliff-v0", max_episode_steps=40), seed=0).learn(600, callback).q_table

    assert_array_equal(table(None), table(every_step))


@pytest.mark.parametrize(("kind", "expected"), [("counts", 0.25 * 8 + 0.5 * 0.75 * 4), ("latest", 0.5 * 4)])
def test_dynas_model_by_hand(kind, expected):
    model = DynaQ(TABLE, Script([0], [0]), gamma=0.5, planning_steps=3, model=kind)
    model.q_table[1] = 4
    for reward, terminated in [(0, False), (8, True), (0, False), (0, False)]:
        model.update(0, 0, reward, 1, terminated)
    assert (model.q_table[0, 0], model.planning_updates) == (pytest.approx(expected), 12)


def test_the_bonus_by_hand():
    model = DynaQ(TABLE, Script([0], [0], 2), gamma=0, planning_steps=200, exploration_bonus=0.5, seed=0)
    for state in [0] + 9 * [1]:
        model.update(state, 0, 1, 2, True)
    assert model.q_table[:2].tolist() == [[1 + 0.5 * 3, 0.5 * 3], [1, 0.5 * 3]]


def test_prioritized_sweeping_works_backward_from_a_reward():
    model = DynaQ(TABLE, "Grid/RandomWalk-v0", gamma=0.5, planning_steps=3, prioritized=True)
    for state in range(1, 6):
        model.update(state, 1, 8 * (state == 5), state + 1, state == 5)
    assert (model.q_table[1:6, 1].tolist(), model.planning_updates) == ([0, 0, 2, 4, 8], 3)
    model.update(1, 3, 0, 0, True)  # The queue has waited.
    assert model.q_table[1:6, 1].tolist() == [0.5, 1, 2, 4, 8]


def test_a_saved_dyna_keeps_its_model(tmp_path):
    def make():
        return DynaQ(TABLE, "Grid/DynaMaze-v0", seed=0).learn(n_episodes=2)

    make().save(tmp_path / "dyna")
    tables = [
        model.learn(n_episodes=2, reset_num_timesteps=False).q_table
        for model in (make(), DynaQ.load(tmp_path / "dyna", gym.make("Grid/DynaMaze-v0")))
    ]
    assert_array_equal(*tables)


def test_the_sample_average():
    for learner in (MonteCarlo, QLearning):
        model = learner(TABLE, Script([0], [0]), "average")
        for reward in (0, 0, 0, 4):
            model.update(0, 0, reward, 1, True)
        assert model.values[0] == 1


def test_off_policy_monte_carlo_by_hand():
    model = MonteCarlo(TABLE, Script([0], [0], 2), "average", 1, off_policy=True)
    for action, reward, probability in [(0, 4, 0.5), (1, 1, 0.5), (0, 10, 0.25)]:
        model.update(0, 0, 0, 1, False, probability=1)
        model.update(1, action, reward, 2, True, probability=probability)
    # The second episode ends with an action that is not greedy. The others weigh 2 and 4.
    assert_allclose(model.q_table[:2], [[(2 * 4 + 4 * 10) / 6, 0], [7, 1]])


@pytest.mark.parametrize(
    ("make", "callback", "n_steps"),
    [(gym.make, None, 500_000), (GridVecEnv, None, 500_000), (gym.make, every_step, 6000)],
)
def test_exploring_starts_learn_states_that_the_start_never_reaches(make, callback, n_steps):
    legend = {"x": {"reward": 4, "terminal": True}}
    env = make("Grid/Custom-v0", layout="SG#..x", legend=legend, max_episode_steps=8)
    model = MonteCarlo(TABLE, env, gamma=0.5, exploring_starts=True, seed=0).learn(n_steps, callback)
    assert_allclose(model.q_table[[3, 4]], [[-0.75, 0.5, -0.75, -0.75], [0.5, 3, 0.5, -0.75]], atol=0.02)
    assert (model.exploration_rate, model.visits[[1, 2, 5]].sum()) == (0, 0)


@pytest.mark.parametrize("callback", [None, every_step])
def test_learning_by_episodes(callback):
    env = Monitor(gym.make("Grid/Corners-v0"))
    model = SARSA(TABLE, env, epsilon=0.1, keep_episodes=True, seed=0).learn(n_episodes=30, callback=callback)
    model.learn(n_episodes=20, callback=callback, reset_num_timesteps=False)
    assert model.episode_returns.tolist() == env.episode_returns
    assert model.episode_lengths.tolist() == env.episode_lengths
    assert (len(env.episode_lengths), sum(env.episode_lengths), model.exploration_rate) == (
        50,
        model.num_timesteps,
        0.1,
    )
    assert model.learn(10, n_episodes=1000).num_timesteps == 10


def test_several_envs_stop_together():
    model = SARSA(TABLE, make_vec_env("Grid/Corners-v0", 8), keep_episodes=True, seed=0).learn(n_episodes=25)
    assert 25 <= len(model.episode_returns) == sum(map(len, model.env.get_attr("episode_returns"))) < 25 + 8


def test_a_schedule_follows_the_episodes():
    model = QLearning(TABLE, Script([0, 1], [1]), lambda left: left / 2).learn(n_episodes=4)
    assert model.values[0] == 1 - (1 - 4 / 8) * (1 - 3 / 8) * (1 - 2 / 8) * (1 - 1 / 8)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda env: SARSA(TABLE, env).learn(), "total_timesteps or n_episodes"),
        (lambda env: SARSA(TABLE, env).episode_returns, "keep_episodes=True"),
        (lambda env: SARSA(TABLE, env, epsilon=0.1, exploration_fraction=0.5), "exploration_fraction has no effect"),
        (lambda env: SARSA(TABLE, env, n_steps=2, trace_lambda=0.5), "one of them"),
        (lambda env: SARSA(TABLE, env, n_steps=0), "n_steps"),
        (lambda env: SARSA(TABLE, env, "mean"), "average"),
        (lambda env: TabularRetrace(TABLE, env, trace="tree"), "tree_backup"),
        (lambda env: DynaQ(TABLE, env, model="last"), "latest"),
        (lambda env: DynaQ(TABLE, env, priority_threshold=0.1), "without prioritized"),
        (lambda env: ValueIteration(TABLE, env).value_history, "keep_sweeps=True"),
        (lambda env: PolicyIteration(TABLE, env, initial_policy=[0, 1]), "6 actions"),
        (lambda env: QLearning(TABLE, env, alpha=0.1), "Did you mean learning_rate"),
        (lambda env: QLearning("MlpPolicy", env), 'Pass "TabularPolicy"'),
        (lambda env: ValueIteration("MlpPolicy", env), 'Pass "TabularPolicy"'),
    ],
)
def test_slips_get_their_cure(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(MDP)


def test_a_count_gives_the_books_sweeps():
    planner = ValueIteration(TABLE, "Grid/Corners-v0", 1, method="synchronous", keep_sweeps=True).learn(2)
    distances = np.array([0, 1, 2, 3, 1, 2, 3, 2, 2, 3, 2, 1, 3, 2, 1, 0])
    assert_array_equal(planner.value_history, [-np.minimum(distances, k) for k in (1, 2)])
    assert (planner.num_timesteps, planner.converged) == (2, False)
    assert_array_equal(planner.learn(1, reset_num_timesteps=False).values, -distances)
    assert planner.learn(10**6).converged


@pytest.mark.parametrize("planner", [ValueIteration, PolicyIteration, partial(PolicyIteration, evaluation_sweeps=2)])
def test_a_count_caps_every_planner(planner):
    model = planner(TABLE, "Grid/FourRooms-v0")
    assert (model.learn(3).num_timesteps, len(model.history), model.converged) == (3, 3, False)
    assert_allclose(model.learn(100_000).values, value_iteration(model.env.get_attr("mdp")[0]).values, atol=2e-6)


def test_policy_iteration_from_the_uniform_policy():
    """The book's figure 4.1: one improvement is enough."""
    uniform, mdp = np.full((16, 4), 0.25), FiniteMDP.from_env(gym.make("Grid/Corners-v0"))
    planner = PolicyIteration(TABLE, mdp, 1, initial_policy=uniform, keep_sweeps=True).learn()
    assert_allclose(planner.value_history[0, :8], [0, -14, -20, -22, -14, -18, -20, -20])
    assert_allclose(policy_evaluation(mdp, planner.policy_history[0], 1), planner.values)
    assert_allclose(planner.values[:4], [0, -1, -2, -3])
