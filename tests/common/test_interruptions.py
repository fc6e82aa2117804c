"""Ctrl-C, and envs that reuse their arrays, leave whole steps behind."""

import io
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from helpers import quick, weights
from toy_envs import Clock, Noise


@pytest.mark.parametrize("name", ["ACER", "Rainbow", "PPO"])
@pytest.mark.parametrize("place", ["_store_step", "_update"])
def test_ctrl_c_waits_for_the_step_or_the_update_to_be_whole(name, place):
    model, calls = quick(name, Clock(5)), []
    original = getattr(model, place)

    def interrupted(*arguments):
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        original(*arguments)
        calls.append(1)

    setattr(model, place, interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.learn(1000)
    delattr(model, place)
    assert len(calls) >= 3
    if name != "PPO":
        assert model.replay_buffer.size() == model.num_timesteps
    model.save(file := io.BytesIO())
    assert np.isfinite(weights(type(model).load(file, Clock(5)).learn(40, reset_num_timesteps=False))).all()


def test_an_observation_out_of_range_is_refused_before_it_is_stored():
    model = quick("ACER", gym.wrappers.TransformObservation(Clock(), lambda seen: int(seen[1]), spaces.Discrete(3)))
    with pytest.raises(ValueError, match="outside"):
        model.learn(10)
    assert model.replay_buffer.size() == model.num_timesteps == 2


class Thrifty(gym.Env):
    """Hands out one observation and one info, again and again."""

    observation_space, action_space = spaces.Dict(time=spaces.Box(0, 9, (1,))), spaces.Discrete(2)

    def __init__(self):
        self.observation, self.info = {"time": np.zeros(1, "f")}, {"history": []}

    def reset(self, *, seed=None, options=None):
        self.observation["time"][:] = 0
        self.info["history"].clear()
        return self.observation, self.info

    def step(self, action):
        self.observation["time"] += 1
        self.info["history"].append(1)
        return self.observation, 0.0, False, len(self.info["history"]) == 3, self.info


@pytest.mark.parametrize("wrap", [lambda envs: envs, VecMonitor])
def test_an_env_may_reuse_its_arrays(wrap):
    model, kept = quick("Retrace", wrap(DummyVecEnv([Thrifty])), "MultiInputPolicy"), []
    model.learn(12, lambda local, _: kept.append(local["infos"][0]) or True)
    assert_array_equal(model.replay_buffer.as_columns()["next_observations"]["time"].ravel(), [1, 2, 3] * 4)
    assert [len(info["history"]) for info in kept] == [1, 2, 3] * 4


def test_adams_count_may_lie_on_another_device(monkeypatch):
    """As after SB3 has loaded onto a GPU. The meta device holds no data, so moving from it is stood in for."""
    model, move = quick("NPG", Noise()).learn(32), th.Tensor.to
    for state in model.policy.optimizer.state.values():
        state["step"] = state["step"].to("meta")
    model.policy.optimizer.state = model.policy.optimizer.state.copy()
    monkeypatch.setattr(th.Tensor, "to", lambda one, *a, **k: th.ones(()) if one.is_meta else move(one, *a, **k))
    assert all(state["step"].is_cpu for state in model.learn(32).policy.optimizer.state.values())
