from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

from helpers import At, record_logs
from sb3_ext import (
    SARSA,
    DoubleQLearning,
    ExpectedSARSA,
    GridVecEnv,
    MCPrediction,
    MonteCarlo,
    QLearning,
    TabularRetrace,
    TDPrediction,
)
from sb3_ext.tabular import policy_evaluation, value_iteration
from sb3_ext.tabular.known_envs import recognize
from tabular_envs import FiniteMDP, FiniteMDPEnv
from tabular_helpers import Script, epsilon_greedy_values, every_step, fixed_point

CONTROL = [SARSA, ExpectedSARSA, QLearning, DoubleQLearning, MonteCarlo]
LEARNERS = [*CONTROL, MCPrediction, TDPrediction]
VARIANTS = LEARNERS + [partial(learner, trace_lambda=0.7) for learner in (SARSA, QLearning, TDPrediction)]
GREEDY = {"exploration_initial_eps": 0, "exploration_final_eps": 0}


@pytest.mark.parametrize("learner", [MonteCarlo, MCPrediction])
@pytest.mark.parametrize(("first_visit", "expected"), [(True, 2), (False, 1.5)])
def test_first_and_every_visit(learner, first_visit, expected):
    model = learner("TabularPolicy", Script([0, 0, 1], [1, 1]), gamma=1, first_visit=first_visit).learn(6)
    assert [model.values[0], model.q_table[0, 0]] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(("terminates", "expected"), [(True, 1.5), (False, 1.5 + 0.25 * 8)])
def test_only_a_time_limit_bootstraps_and_from_the_final_state(learner, terminates, expected):
    env = Script([0, 1, 2], [1, 1], terminates=terminates)
    model = learner("TabularPolicy", env, learning_rate=1, gamma=0.5, initial_value=8, seed=0).learn(100)
    assert model.values[0] == pytest.approx(expected)


@pytest.mark.parametrize("learner", CONTROL)
def test_targets_leave_out_masked_actions(learner):
    env = Script([0, 1], [0], 2, terminates=False, masks={0: [0, 1], 1: [1, 0]})
    model = learner("TabularPolicy", env, learning_rate=1, gamma=1, seed=0)
    model.policy.table("estimates")[:, 1] = [1, 100]
    assert model.learn(50).q_table[0].tolist() == [-np.inf, 1]
    assert set(env.actions) == {1}
    assert [model.predict(1, deterministic=True, action_masks=masks)[0] for masks in (None, [0, 1])] == [0, 1]


@pytest.mark.parametrize("accumulating", [False, True])
@pytest.mark.parametrize("learner", [SARSA, QLearning, ExpectedSARSA, TDPrediction])
def test_updates_match_the_textbooks_loops(learner, accumulating):
    rng = np.random.default_rng(0)
    states, rewards, start = (
        rng.integers(3, size=41).tolist(),
        rng.normal(size=40).astype(np.float32),
        rng.normal(size=(3, 2)),
    )
    env, decay = Script(states, rewards, 2), 0.0 if learner is ExpectedSARSA else 0.8
    options = {"trace_lambda": decay, "accumulating_traces": accumulating} if decay else {}
    target = np.tile([0.7, 0.3], (3, 1))
    if learner is TDPrediction:
        options |= {"target_policy": target, "behavior_policy": np.full((3, 2), 0.5)}
    else:
        options |= {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.5}
    model = learner("TabularPolicy", env, learning_rate=0.1, gamma=0.9, seed=0, **options)
    model.q_table[:] = start
    model.learn(80)

    table = np.zeros(3) if learner is TDPrediction else start
    for actions in (env.actions[:40], env.actions[40:]):
        traces = np.zeros_like(table)
        for t, (state, action, reached) in enumerate(zip(states, actions, states[1:], strict=False)):
            place, row = state if learner is TDPrediction else (state, action), table[reached]
            if t == 39:
                following = 0
            elif learner is SARSA:
                following = row[actions[t + 1]]
            else:
                following = (row.max() + row.mean()) / 2 if learner is ExpectedSARSA else row.max()
            error = rewards[t] + 0.9 * following - table[place]
            traces *= 0 if learner is QLearning and table[place] < table[state].max() else 0.9 * decay
            traces[place] = 1 + accumulating * traces[place]
            traces *= target[state, action] / 0.5 if learner is TDPrediction else 1
            table = table + 0.1 * error * traces
    assert_allclose(model.values if learner is TDPrediction else model.q_table, table, atol=1e-6)


@pytest.mark.parametrize("importance", ["ordinary", "weighted"])
def test_importance_sampling_matches_its_formula(importance):
    env, target = Script([0, 1, 2], [1, 2], 2), np.array([[1, 0], [0.25, 0.75], [1, 0]])
    options = {"target_policy": target, "behavior_policy": np.full((3, 2), 0.5), "importance": importance}
    model = MCPrediction("TabularPolicy", env, gamma=0.5, seed=0, **options).learn(40)
    first, second = (target[state, env.actions[state::2]] / 0.5 for state in (0, 1))
    assert 1 in first * second  # Ratios 2, then .5.
    scale = (lambda ratios: 1) if importance == "weighted" else np.mean
    assert_allclose(
        [*model.values[:2], model.q_table[0, 0]],
        [2 * scale(first * second), 2 * scale(second), 2 * scale(second[first > 0])],
    )


@pytest.mark.parametrize(
    "learner",
    [MCPrediction, partial(MCPrediction, importance="ordinary"), TDPrediction, partial(TDPrediction, trace_lambda=0.5)],
)
def test_prediction_converges_off_policy(learner):
    env, target = gym.make("Grid/RandomWalk-v0"), np.tile([0, 0.6, 0, 0.4], (7, 1))
    model = learner(
        "TabularPolicy",
        env,
        gamma=0.9,
        target_policy=target,
        behavior_policy=np.tile([0.02, 0.5, 0, 0.48], (7, 1)),
        seed=0,
    )
    assert_allclose(model.learn(1_000_000).values, policy_evaluation(env.unwrapped.mdp, target, 0.9), atol=0.015)
    with pytest.raises(ValueError, match="never takes action 3 in state 0"):
        learner("TabularPolicy", env, target_policy=target, behavior_policy=np.ones(7))


@pytest.mark.parametrize("learner", CONTROL)
def test_control_converges_to_its_own_fixed_point(learner):
    env = gym.make("Grid/RussellNorvig-v0")
    model = learner(
        "TabularPolicy", env, gamma=0.9, exploration_initial_eps=0.5, exploration_final_eps=0.5, seed=0
    ).learn(3_000_000)
    epsilon = 0 if learner in (QLearning, DoubleQLearning) else 0.5
    assert_allclose(model.q_table, fixed_point(env.unwrapped.mdp, 0.9, epsilon_greedy_values(epsilon)), atol=0.05)


def test_double_q_learning_resists_maximization_bias():
    def lefts(learner, seed):
        options = {"exploration_initial_eps": 0.1, "exploration_final_eps": 0.1, "seed": seed}
        return learner("TabularPolicy", "Grid/MaximizationBias-v0", 0.1, 1, **options).learn(200).visits[1]

    assert sum(lefts(QLearning, seed) for seed in range(30)) > 2.5 * sum(
        lefts(DoubleQLearning, seed) for seed in range(30)
    )


def test_ties_are_random_in_training_and_fixed_in_predict():
    env = Script([0, 1], [0], 3)
    model = QLearning("TabularPolicy", env, seed=0, **GREEDY).learn(900)
    assert_allclose(np.bincount(env.actions), 300, atol=60)
    assert not model.predict(np.zeros(50, int), deterministic=True)[0].any()


@pytest.mark.parametrize("learner", VARIANTS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: make_vec_env("Grid/Cliff-v0", 3, env_kwargs={"max_episode_steps": 30, "mask_walls": True}),
        lambda: make_vec_env("FrozenLake-v1", env_kwargs={"is_slippery": False}),
        lambda: make_vec_env("CliffWalking-v1"),
        lambda: GridVecEnv("Grid/DynaMaze-v0", 2, observation="coordinates", max_episode_steps=99),
    ],
)
def test_the_two_loops_agree_exactly_where_the_env_is_deterministic(learner, make):
    def run(first, second):
        model = learner("TabularPolicy", make(), seed=0)
        return model.learn(900, first).learn(600, second, reset_num_timesteps=False)

    assert recognize(make())
    general = run(every_step, every_step)
    for compiled in (run(None, None), run(None, every_step), run(every_step, callbacks.LogEveryNTimesteps(100))):
        assert_array_equal(compiled.q_table, general.q_table)
        assert_array_equal(compiled.values, general.values)
        assert (compiled.num_timesteps, compiled._episode_num) == (general.num_timesteps, general._episode_num)
        assert [(info["r"], info["l"]) for info in compiled.ep_info_buffer] == [
            (info["r"], info["l"]) for info in general.ep_info_buffer
        ]
        for name in (
            () if isinstance(general.env, GridVecEnv) else ("episode_returns", "episode_lengths", "total_steps")
        ):
            assert compiled.env.get_attr(name) == general.env.get_attr(name)


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Taxi-v4", "Grid/MaximizationBias-v0"])
def test_the_two_loops_agree_in_distribution_elsewhere(env_id):
    def episodes(callback):
        env = Monitor(gym.make(env_id))
        TDPrediction("TabularPolicy", env, seed=0).learn(20_000, callback)
        return np.array([env.episode_returns, env.episode_lengths])

    compiled, general = episodes(None), episodes(every_step)
    assert (np.abs(compiled.mean(1) - general.mean(1)) < 5 * general.std(1) / np.sqrt(general.shape[1])).all()
    assert_allclose(compiled.std(1), general.std(1), rtol=0.4)


class Generous(FrozenLakeEnv):
    def step(self, action):
        state, _, *rest = super().step(action)
        return state, 5, *rest


def patched():
    env = gym.make("FrozenLake-v1")
    env.unwrapped.step = lambda action: (0, 5, True, False, {})
    return env


@pytest.mark.parametrize(
    "make", [Generous, patched, lambda: gym.wrappers.TransformReward(gym.make("Grid/Cliff-v0"), lambda _: 5)]
)
def test_a_users_wrapper_or_subclass_is_never_bypassed(make):
    assert QLearning("TabularPolicy", make(), gamma=0).learn(200).q_table.max() == 5


def test_other_unknown_envs_take_the_general_loop():
    fickle = make_vec_env("Taxi-v4", env_kwargs={"fickle_passenger": True})
    seeds = iter(range(2))
    different = make_vec_env(lambda: gym.make("Grid/Random-v0", map_seed=next(seeds)), 2)
    for envs in (fickle, different, VecNormalize(make_vec_env("Taxi-v4"), norm_obs=False)):
        assert recognize(envs) is None
        assert QLearning("TabularPolicy", envs).learn(100).visits.sum() == 100


def test_periodic_callbacks_fire_on_time_and_cost_few_real_steps(tmp_path):
    model = QLearning("TabularPolicy", Monitor(gym.make("Grid/Cliff-v0"), str(tmp_path / "run")), seed=0)
    logs, real_steps, collect = record_logs(model), [], model._collect_step
    model._collect_step = lambda *args: real_steps.append(model.num_timesteps) or collect(*args)
    evaluation = callbacks.EvalCallback(
        Monitor(gym.make("Grid/Cliff-v0")), eval_freq=30_000, log_path=tmp_path, verbose=0
    )
    model.learn(
        100_000,
        [evaluation, callbacks.EveryNTimesteps(45_000, callbacks.ConvertCallback(every_step))],
        progress_bar=True,
    )
    assert evaluation.evaluations_timesteps == [30_000, 60_000, 90_000]
    assert evaluation.last_mean_reward == -13
    assert len(real_steps) < 40
    assert len(logs.column("rollout/ep_rew_mean")) > 20
    model.env.close()
    assert len((tmp_path / "run.monitor.csv").read_text().splitlines()) == 2 + model._episode_num


@pytest.mark.parametrize("learner", LEARNERS)
def test_blackjack_saving_and_resuming(learner, tmp_path):
    model = learner("TabularPolicy", make_vec_env("Blackjack-v1", 2), seed=0).learn(
        1000, callbacks.CheckpointCallback(250, tmp_path)
    )
    assert model.q_table.shape == (32 * 11 * 2, 2)
    assert_array_equal(model.q_values((20, 10, 0)), model.q_table[(20 * 11 + 10) * 2])
    assert -1 <= evaluate_policy(model, make_vec_env("Blackjack-v1", 3), 6)[0] <= 1
    assert learner.load(tmp_path / "rl_model_500_steps.zip").num_timesteps == 500
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded = learner.load(tmp_path / "model", gym.make("Blackjack-v1"))
    for policy in (loaded.policy, type(model.policy).load(tmp_path / "policy")):
        assert_array_equal(policy.q_rows(), model.q_table, strict=True)
    loaded.learn(10_000, At(1), reset_num_timesteps=False)
    assert (loaded.num_timesteps, loaded.exploration_rate) == (1001, model.exploration_rate)


def test_subprocesses_with_masks():
    envs = make_vec_env("Taxi-v4", 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
    q_table = QLearning("TabularPolicy", envs).learn(1000).q_table
    assert q_table[np.isfinite(q_table)].min() > -10  # An illegal pick-up costs 10.
    envs.close()


def test_a_time_limit_does_not_end_a_continuing_task():
    env = gym.wrappers.TimeLimit(FiniteMDPEnv(FiniteMDP.from_arrays([[[1]]], [[1]])), 3)
    for learner in VARIANTS:
        assert learner("TabularPolicy", env, gamma=0.5).learn(300_000).values == pytest.approx([2], abs=0.01)


def test_default_q_learning_solves_taxi():
    mdp = FiniteMDP.from_env(gym.make("Taxi-v4"))
    policy = (
        QLearning("TabularPolicy", "Taxi-v4", seed=0).learn(1_000_000).predict(np.arange(500), deterministic=True)[0]
    )
    assert (
        mdp.initial_distribution @ policy_evaluation(mdp, policy)
        >= 0.99 * mdp.initial_distribution @ value_iteration(mdp).values
    )


@pytest.mark.parametrize("learner", [DoubleQLearning, TabularRetrace])
def test_defaults_solve_the_stochastic_windy_grid(learner):
    env = gym.make("Grid/Windy-v0", stochastic_wind=True, king_moves=True)
    policy, mdp = learner("TabularPolicy", env, seed=0).learn(2_000_000).q_table.argmax(1), env.unwrapped.mdp
    assert policy_evaluation(mdp, policy)[30] == pytest.approx(value_iteration(mdp).values[30], rel=0.01)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="needs Discrete observations"):
        QLearning("TabularPolicy", "CartPole-v1")
    with pytest.raises(ValueError, match="learning_rate must be a number in"):
        QLearning("TabularPolicy", "Taxi-v4", learning_rate=2)
    with pytest.raises(ValueError, match=r"observation \[7\] at timestep 1, which is outside"):
        QLearning("TabularPolicy", Script([0, 7, 0], [0, 0])).learn(5)
    with pytest.raises(ValueError, match="NaN or infinite reward"):
        QLearning("TabularPolicy", Script([0, 1], [np.nan])).learn(5)
    with pytest.raises(ValueError, match="-1 is not an observation"):
        QLearning("TabularPolicy", "Taxi-v4").predict(-1)
