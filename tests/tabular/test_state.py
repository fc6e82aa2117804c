"""Nothing goes stale or is lost: changes from callbacks, resumed runs, long runs, Ctrl-C, and masks."""

import _thread
import io
import threading
import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import ConvertCallback, EvalCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv

from helpers import TABULAR, quick
from sb3_ext import (
    SARSA,
    DoubleQLearning,
    DynaQ,
    GridVecEnv,
    MCPrediction,
    MonteCarlo,
    PolicyIteration,
    QLearning,
    ValueIteration,
    evaluate_policy,
)
from sb3_ext.tabular import monitors, value_iteration
from tabular_envs import FiniteMDP, FiniteMDPEnv
from tabular_helpers import Script, every_step, masked_mdp

TABLE = "TabularPolicy"
FOR_EVER = FiniteMDP.from_arrays([[[1]]], [[1]])


def every(n_steps, action):
    return EveryNTimesteps(n_steps, ConvertCallback(lambda *_: action() or True))


def reloaded(model, env=None, **options):
    model.save(file := io.BytesIO())
    return type(model).load(file, env, **options)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_callback_replaces_the_lake(in_place):
    env, other = (gym.make("FrozenLake-v1", desc=desc, is_slippery=False) for desc in (["SF", "HG"], ["SH", "FG"]))

    def thaw():
        if in_place:
            env.unwrapped.P.update(other.unwrapped.P)
        else:
            env.unwrapped.P = other.unwrapped.P

    model = QLearning(TABLE, env, 1, 0.5, epsilon=1, seed=0).learn(3900, every(2000, thaw))
    assert model.q_table[0].tolist() == [0.25, 0.5, 0, 0.25]


@pytest.mark.parametrize("make", [gym.make, lambda name, **options: GridVecEnv(name, 2, **options)])
@pytest.mark.parametrize("mask_walls", [False, True])
def test_a_callback_moves_a_wall(make, mask_walls):
    env = make("Grid/Custom-v0", layout=["S#G", "...", "..."], mask_walls=mask_walls)
    model = QLearning(TABLE, env, 1, 1, epsilon=1, seed=0).learn(5000)
    assert model.values[0] == -4
    model.learn(9900, every(5000, lambda: model.env.env_method("set_walls", add=[(1, 0)], remove=[(0, 1)])))
    assert (model.values[0], model.q_table[0, 2]) == (-2, -np.inf if mask_walls else -3)


@pytest.mark.parametrize("watcher", [[], [ConvertCallback(every_step)]])
@pytest.mark.parametrize(("name", "value", "expected"), [("gamma", 0.75, 4), ("learning_rate", 1e-9, 2)])
def test_a_callback_changes_a_setting(watcher, name, value, expected):
    model = QLearning(TABLE, FOR_EVER, 1, 0.5)

    def change():
        model.gamma = 0.9
        setattr(model, name, value)

    assert model.learn(390, [every(200, change), *watcher]).values[0] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["epsilon", "exploration_rate"])
def test_a_callback_ends_exploration(name):
    model = QLearning(TABLE, "Grid/Cliff-v0", 1, keep_episodes=True, seed=0)
    model.learn(19_000, every(10_000, lambda: setattr(model, name, 0.0)))
    assert set(model.episode_returns[-100:]) == {-13}


def test_a_planner_follows_a_callback():
    planner = ValueIteration(TABLE, gym.make("Grid/Custom-v0", layout=["S#G", "..."]), 1, method="synchronous")
    assert planner.learn().values[0] == -4
    planner.learn(callback=lambda *_: planner.env.env_method("set_walls", remove=[(0, 1)]))
    assert planner.values[0] == -2


@pytest.mark.parametrize("callback", [None, every_step])
def test_resuming_goes_on_with_the_random_numbers(callback):
    def rounds(reload, **options):
        model = MCPrediction(TABLE, "Grid/RussellNorvig-v0", keep_episodes=True, seed=0)
        for _ in range(4):
            model.learn(n_episodes=5, callback=callback, reset_num_timesteps=False)
            model = reloaded(model, gym.make("Grid/RussellNorvig-v0"), **options) if reload else model
        return [tuple(lengths) for lengths in model.episode_lengths.reshape(4, 5)]

    assert len(set(rounds(True))) == 4
    assert rounds(True) == rounds(True)
    assert len(set(rounds(True, seed=0))) == 1


@pytest.mark.parametrize("learner", [QLearning, DoubleQLearning, SARSA, MonteCarlo, DynaQ])
def test_learning_in_pieces_is_learning_in_one_call(learner):
    whole, pieces = (learner(TABLE, "Grid/Windy-v0", seed=0) for _ in range(2))
    for _ in range(30):
        pieces.learn(1000, reset_num_timesteps=False)
    assert_array_equal(pieces.q_table, whole.learn(30_000).q_table)
    assert pieces.exploration_rate == whole.exploration_rate


def test_episodes_are_logged_in_the_order_in_which_they_ended(tmp_path):
    envs = make_vec_env("Grid/Cliff-v0", 4, monitor_dir=tmp_path)
    model = QLearning(TABLE, envs, keep_episodes=True, seed=0).learn(100_000)
    envs.close()
    # The clock cannot part episodes that end within a few steps of each other.
    assert_allclose(load_results(tmp_path)["l"].cumsum(), model.episode_lengths.cumsum(), atol=1500)


@pytest.mark.parametrize("env", ["Grid/Corners-v0", FOR_EVER])
def test_memory_is_flat(env, monkeypatch):
    monkeypatch.setattr(monitors, "RECENT_EPISODES", 1000)
    model = QLearning(TABLE, env, seed=0).learn(1000)
    tracemalloc.start()
    model.learn(10_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # A list of the rewards alone would take 80 MB.
    assert model.env.env_method("get_episode_lengths")[0][-100:] == [info["l"] for info in model.ep_info_buffer]


def test_ctrl_c_loses_no_step():
    model = QLearning(TABLE, "Grid/Cliff-v0").learn(100)
    for _ in range(5):
        timer = threading.Timer(0.02, _thread.interrupt_main)
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            model.learn(10**10, reset_num_timesteps=False)
        assert model.num_timesteps == model.visits.sum() == model.policy.table("estimate_weights").sum()


def test_a_refused_observation_is_not_learned():
    model = QLearning(TABLE, Script([0, 1, 7, 0], [1, 1, 1]), 1)
    with pytest.raises(ValueError, match="outside"):
        model.learn(5)
    assert (model.num_timesteps, model.values.tolist()) == (1, [1, 0, 0])


@pytest.mark.parametrize("learner", [MonteCarlo, MCPrediction])
@pytest.mark.parametrize("n_steps", [200, 5000])
def test_monte_carlo_learns_on_an_env_that_never_ends(learner, n_steps):
    assert learner(TABLE, FOR_EVER, gamma=0.9).learn(n_steps).values[0] == pytest.approx(10, rel=1e-3)


def test_a_planner_refuses_different_envs():
    envs = DummyVecEnv([lambda seed=seed: gym.make("Grid/Random-v0", map_seed=seed) for seed in range(2)])
    with pytest.raises(ValueError, match="envs 0 and 1 have different"):
        PolicyIteration(TABLE, envs).learn()


@pytest.mark.parametrize("name", TABULAR)
def test_predict_feeds_toy_text_and_refuses_nan(name):
    env = gym.make("FrozenLake-v1")
    model = quick(name, env).learn(20)
    action = model.predict(env.reset(seed=0)[0])[0]
    assert isinstance(action, np.ndarray)
    assert env.step(action)[0] in (0, 1, 4)
    with pytest.raises(ValueError, match="not an observation"):
        model.predict(np.nan)


@pytest.mark.parametrize("name", TABULAR)
def test_illegal_actions_hold_minus_infinity(name):
    mdp = masked_mdp()
    model = reloaded(quick(name, mdp).learn(2000))
    assert_array_equal(np.isfinite(model.q_table), mdp.action_masks)
    assert not model.action_probabilities(np.arange(6))[~mdp.action_masks].any()


class Offering(gym.Env):
    """`masked_mdp`, with its masks in one of the three places. An illegal action is an error."""

    def __init__(self, source):
        self.inner, self.source, self.action_space = FiniteMDPEnv(masked_mdp()), source, spaces.Discrete(4)
        self.observation_space = spaces.Discrete(6)
        if source == "method":
            self.action_masks = self.inner.action_masks
        if source == "observation":
            self.observation_space = spaces.Dict(state=spaces.Discrete(6), action_mask=spaces.MultiBinary(4))

    def _shown(self, state, *rest):
        *rest, info = rest
        observation = {"state": state} | info if self.source == "observation" else state
        return observation, *rest, info if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        return self._shown(*self.inner.reset(seed=seed))

    def step(self, action):
        assert self.inner.action_masks()[action]
        return self._shown(*self.inner.step(action))


@pytest.mark.parametrize("source", ["method", "info", "observation"])
@pytest.mark.parametrize("learner", [QLearning, SARSA, MonteCarlo, MCPrediction, DynaQ])
def test_masks_are_obeyed_wherever_they_are(learner, source):
    def make():
        return Monitor(gym.wrappers.TimeLimit(Offering(source), 4))

    model = learner(TABLE, DummyVecEnv([make] * 2), seed=0).learn(300, EvalCallback(make(), eval_freq=70, verbose=0))
    assert_array_equal(np.isfinite(model.q_table[:5]), masked_mdp().action_masks[:5])
    assert evaluate_policy(reloaded(model), make(), 5)[0] < 0


def test_a_mask_that_varies_is_never_guessed():
    env = Script([0, 1], [0], 2, masks={0: [1, 0], 1: [1, 1]})
    model = QLearning(TABLE, env).learn(2)
    with pytest.raises(ValueError, match="state 2 was never seen"):
        model.predict(2)
    env.masks[0] = [0, 1]
    with pytest.raises(ValueError, match=r"state 0 was seen to vary\. Pass action_masks="):
        model.learn(2).predict(0)
    assert model.predict(0, action_masks=[False, True])[0] == 1


@pytest.mark.parametrize("agent", [QLearning, ValueIteration])
def test_masks_can_be_ignored(agent):
    model = agent(TABLE, masked_mdp(), gamma=0, use_masks=False, seed=0).learn(2000)
    assert_allclose(model.values[:5], 100)
    assert value_iteration(masked_mdp(), 0).values.max() <= 0
