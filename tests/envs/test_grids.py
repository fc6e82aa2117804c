import pickle
import subprocess
import sys
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable import evaluation as maskable_evaluation
from scipy.stats import chisquare
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import env_checker
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecTransposeImage
from torch import as_tensor

from sb3_ext import GridVecEnv
from sb3_ext.tabular import policy_evaluation, value_iteration
from tabular_envs.registration import GRIDS

IDS = [f"Grid/{name}-v0" for name in GRIDS]
MODES = ["index", "coordinates", "image", "local"]


def play(env, steps=30):
    results = []
    for action in np.random.default_rng(0).integers(4, size=steps):
        results.append(env.step(action))
        if results[-1][2] or results[-1][3]:
            results.append(env.reset())
    return results


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", IDS)
def test_checkers_seeds_and_pickles(env_id, mode):
    first, second = (gym.make(env_id, observation=mode, mask_walls=mode == "local", cell_size=16) for _ in range(2))
    assert first.spec.max_episode_steps
    first.unwrapped.metadata["render_fps"] = 1000
    check_env(first.unwrapped)
    first.unwrapped.metadata["render_fps"] = 8
    env_checker.check_env(first)
    assert data_equivalence(*([env.reset(seed=3), *play(env)] for env in (first, second)), exact=True)
    first.unwrapped.draw()
    assert data_equivalence(play(pickle.loads(pickle.dumps(first))), play(second), exact=True)


@pytest.mark.parametrize("mode", MODES)
def test_subprocesses_step_as_this_process_does(mode):
    for env_id in IDS:
        makers = [lambda env_id=env_id: gym.make(f"tabular_envs:{env_id}", observation=mode)]
        results = []
        for envs in (DummyVecEnv(makers), SubprocVecEnv(makers, "fork")):
            envs.seed(0)
            results.append([envs.reset(), *(part for _ in range(9) for part in envs.step(np.array([1]))[:3])])
            envs.close()
        for actual, expected in zip(*results, strict=True):
            assert_allclose(actual, expected, rtol=1e-6)


def test_the_plugin_imports_no_torch_sb3_or_pygame():
    code = "import sys, gymnasium; gymnasium.make('tabular_envs:Grid/Cliff-v0').reset(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "stable_baselines3", "pygame"} & set(modules)


def merged(outcomes):
    chances = Counter()
    for chance, *result in outcomes:
        chances[tuple(result)] += chance
    return dict(chances)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize(
    ("env_id", "options", "state"),
    [("Grid/FourRooms-v0", {}, 14), ("Grid/Windy-v0", {"stochastic_wind": True}, 46), ("Grid/RussellNorvig-v0", {}, 6)],
)
def test_sampled_transitions_match_the_model(env_id, options, state, vectorized):
    env = gym.make(env_id, **options)
    if vectorized:
        envs = gym.make_vec(env_id, 5000, **options)
        envs.reset(seed=0, options={"state": state})
        seen = Counter(zip(*(part.tolist() for part in envs.step(np.ones(5000, int))[:3]), strict=True))
    else:
        env.reset(seed=0)
        seen = Counter((env.reset(options={"state": state}), env.step(np.array(1)))[1][:3] for _ in range(5000))
    expected = merged(env.unwrapped.P[state][1])
    assert seen.keys() == expected.keys()
    assert chisquare([seen[key] for key in expected], 5000 * np.array(list(expected.values()))).pvalue > 1e-3


def test_starts_and_reward_noise_match_the_model():
    env, envs = gym.make("Grid/Corners-v0"), gym.make_vec("Grid/Corners-v0", 3000)
    for starts in ([env.reset(seed=seed)[0] for seed in range(3000)], envs.reset(seed=0)[0]):
        counts = np.bincount(starts, minlength=16)
        assert counts[0] == counts[15] == 0
        assert chisquare(counts[1:15]).pvalue > 1e-3
    env, envs = gym.make("Grid/MaximizationBias-v0"), gym.make_vec("Grid/MaximizationBias-v0", 20_000)
    assert env.reset(seed=0)[1]["action_mask"].nonzero()[0].tolist() == [1, 3]
    assert env.step(1)[1:3] == (0, True)
    envs.reset(seed=0)
    assert not envs.step(np.full(20_000, 3))[1].any()
    singles = [(env.reset(), env.step(3), env.step(7))[2][1] for _ in range(20_000)]
    for rewards in (singles, envs.step(np.full(20_000, 7))[1]):
        assert_allclose([np.mean(rewards), np.std(rewards)], [-0.1, 1], atol=0.03)


def model(name, **options):
    return gym.make(f"Grid/{name}-v0", **options).unwrapped.mdp


def uniform_values(name, gamma):
    mdp = model(name)
    return policy_evaluation(mdp, np.full((mdp.n_states, 4), 0.25), gamma)


def test_the_textbooks_values():
    assert_allclose(uniform_values("Teleport", 0.9)[:5], [3.3, 8.8, 4.4, 5.3, 1.5], atol=0.05)
    assert_allclose(value_iteration(model("Teleport"), 0.9).values[:5], [22.0, 24.4, 22.0, 19.4, 17.5], atol=0.05)
    assert_allclose(uniform_values("Corners", 1)[:8], [0, -14, -20, -22, -14, -18, -20, -20])
    assert_allclose(uniform_values("RandomWalk", 1)[1:6], np.arange(1, 6) / 6)
    expected = [0.812, 0.868, 0.918, 0, 0.762, 0, 0.660, 0, 0.705, 0.655, 0.611, 0.388]
    assert_allclose(value_iteration(model("RussellNorvig"), 1).values, expected, atol=5e-4)
    assert value_iteration(model("Windy"), 1).values[30] == pytest.approx(-15)
    assert value_iteration(model("Windy", king_moves=True), 1).values[30] == pytest.approx(-7)
    assert value_iteration(model("Cliff"), 1).values[36] == pytest.approx(-13)
    assert value_iteration(model("DynaMaze"), 0.9).values[18] == pytest.approx(0.9**13)


def test_four_rooms_and_stochastic_wind():
    env = gym.make("Grid/FourRooms-v0").unwrapped
    assert (env.grid.cells != 1).sum() == 104
    assert all(env.grid.cells[gap] != 1 for gap in [(3, 6), (6, 2), (7, 9), (10, 6)])
    assert merged(env.P[28][1]) == pytest.approx(
        {(29, 0, False): 2 / 3} | {(state, 0, False): 1 / 9 for state in (15, 27, 41)}
    )
    table = gym.make("Grid/Windy-v0", stochastic_wind=True).unwrapped.P
    assert merged(table[52][1]) == pytest.approx({(53, -1, False): 1})
    assert merged(table[53][1]) == pytest.approx({(state, -1, False): 1 / 3 for state in (34, 44, 54)})


@pytest.mark.parametrize("env_id", ["CliffWalking-v1", "FrozenLake-v1", "FrozenLake8x8-v1"])
def test_it_agrees_with_gymnasiums_own(env_id):
    theirs = gym.make(env_id).unwrapped
    if env_id == "CliffWalking-v1":
        ours, actions, states = gym.make("Grid/Cliff-v0").unwrapped, range(4), range(47)
    else:
        ours = gym.make("Grid/Custom-v0", layout=theirs.desc, slip=2 / 3, step_reward=0, goal_reward=1).unwrapped
        actions, states = [3, 2, 1, 0], theirs.P
    for state in states:
        for action, their_action in enumerate(actions):
            assert merged(ours.P[state][action]) == pytest.approx(merged(theirs.P[state][their_action]))
    assert_array_equal(ours.initial_state_distrib, theirs.initial_state_distrib)


def test_observations_and_masks_show_the_state():
    def observe(mode):
        return gym.make("Grid/RussellNorvig-v0", observation=mode, view_radius=1, mask_walls=True).reset(
            options={"state": 6}
        )

    assert observe("coordinates")[0].tolist() == [1, 2]
    assert [plane.nonzero()[0].tolist() for plane in observe("local")[0].reshape(4, 9)] == [[3], [2], [5], []]
    assert observe("index")[1]["action_mask"].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize("env_id", IDS)
def test_sb3s_cnn_can_tell_every_state_apart(env_id):
    env = gym.make(env_id, observation="image").unwrapped
    images = VecTransposeImage.transpose_image(env.observe(np.arange(env.mdp.n_states)))
    features = NatureCNN(VecTransposeImage.transpose_space(env.observation_space))(as_tensor(images) / 255)
    assert len(features.unique(dim=0)) == env.mdp.n_states


@pytest.mark.parametrize("seed", range(10))
def test_random_grids_are_solvable_and_repeatable(seed):
    first, second = (model("Random", size=(7, 12), map_seed=seed, wall_density=seed / 9) for _ in range(2))
    assert_array_equal(first.next_states, second.next_states)
    assert np.isfinite(value_iteration(first, 1).values).all()


def test_misuse_is_explained():
    env = gym.make("Grid/RussellNorvig-v0")
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    with pytest.raises(ValueError, match="row 1, column 1, is a wall"):
        env.reset(options={"state": 5})
    env.reset()
    for action in (-1, 4):
        with pytest.raises(ValueError, match="from 0 to 3"):
            env.step(action)
    for options in ({"size": 10**6}, {"slip": 1.5}, {"observation": "pixels"}):
        with pytest.raises(ValueError, match=r"at most|slip must|observation must"):
            gym.make("Grid/Random-v0", **options)


@pytest.mark.parametrize("mode", ["index", "image"])
@pytest.mark.parametrize("autoreset", list(gym.vector.AutoresetMode))
def test_the_native_vector_env_equals_gymnasiums(autoreset, mode):
    options = {"layout": ["S.G", "C#H"], "max_episode_steps": 4, "mask_walls": True, "observation": mode}
    ours = gym.make_vec("Grid/Custom-v0", 5, autoreset_mode=autoreset, **options)
    theirs = gym.make_vec("Grid/Custom-v0", 5, "sync", vector_kwargs={"autoreset_mode": autoreset}, **options)
    assert ours.metadata["autoreset_mode"] is autoreset
    assert data_equivalence(ours.reset(seed=0), theirs.reset(seed=0))
    for actions in np.random.default_rng(0).integers(4, size=(60, 5)):
        (*actual, info), (*expected, their_info) = ours.step(actions), theirs.step(actions)
        assert data_equivalence(actual, expected)
        assert info.keys() == their_info.keys()
        assert_array_equal(info["action_mask"], their_info["action_mask"])
        for index in info.get("_final_obs", np.zeros(0)).nonzero()[0]:
            assert_array_equal(info["final_obs"][index], their_info["final_obs"][index])
        if autoreset is gym.vector.AutoresetMode.DISABLED and (done := actual[2] | actual[3]).any():
            with pytest.raises(gym.error.ResetNeeded):
                ours.step(actions)
            assert_array_equal(*(envs.reset(options={"reset_mask": done})[0] for envs in (ours, theirs)))


def test_the_native_vec_env_equals_sb3s():
    options = {"layout": ["S.G", "C#H"], "max_episode_steps": 4, "mask_walls": True, "observation": "coordinates"}
    ours = GridVecEnv("Grid/Custom-v0", 3, **options)
    theirs = DummyVecEnv([lambda: Monitor(gym.make("Grid/Custom-v0", **options))] * 3)
    assert_array_equal(ours.reset(), theirs.reset())
    for actions in np.random.default_rng(0).integers(4, size=(60, 3)):
        (*actual, infos), (*expected, their_infos) = ours.step(actions), theirs.step(actions)
        assert data_equivalence(actual, expected)
        assert_array_equal(ours.env_method("action_masks"), theirs.env_method("action_masks"))
        for info, their_info in zip(infos, their_infos, strict=True):
            for one in (info, their_info):
                one.get("episode", {}).pop("t", None)
            np.testing.assert_equal({"TimeLimit.truncated": False} | info, their_info)


@pytest.mark.parametrize("agent", [PPO, MaskablePPO, DQN])
def test_unmodified_sb3_agents_learn_a_grid(agent):
    options = {"layout": ["S..", ".#.", "..G"], "max_episode_steps": 30, "mask_walls": agent is MaskablePPO}
    settings = {"target_update_interval": 100} if agent is DQN else {"n_steps": 64, "n_epochs": 4}
    env = gym.make("Grid/Custom-v0", **options) if agent is DQN else GridVecEnv("Grid/Custom-v0", 4, **options)
    trained = agent("MlpPolicy", env, learning_rate=3e-3, seed=0, device="cpu", **settings).learn(3000)
    evaluate = maskable_evaluation.evaluate_policy if agent is MaskablePPO else evaluate_policy
    assert evaluate(trained, GridVecEnv("Grid/Custom-v0", **options), 1)[0] == -4
