import multiprocessing
import os
import signal
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch as th
from joblib.externals.loky import ProcessPoolExecutor
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stable_baselines3.common.vec_env import VecNormalize

from helpers import At, quick, weights
from sb3_ext import A3C, ActorCritic
from toy_envs import Noise


@pytest.fixture(autouse=True)
def no_worker_is_left():
    earlier = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= earlier


@pytest.mark.parametrize("optimizer", [th.optim.RMSprop, th.optim.Adam, th.optim.Adagrad])
def test_one_worker_updates_as_the_synchronous_agent_does(optimizer):
    options = {"learning_rate": 1e-3, "n_steps": 8, "policy_kwargs": {"optimizer_class": optimizer}, "seed": 0}
    (env := Noise()).reset()  # As A3C's is, before its workers take it over.
    expected = ActorCritic("MlpPolicy", env, device="cpu", **options).learn(80)
    model = quick("A3C", Noise, **options).learn(80)
    assert_allclose(weights(model), weights(expected), atol=1e-6)
    th.testing.assert_close(*(agent.policy.optimizer.state_dict()["state"] for agent in (model, expected)))


def test_workers_are_processes_with_their_own_seeds_and_one_optimizer():
    class Signed(Noise):
        def step(self, action):
            return *super().step(action)[:4], {"pid": os.getpid()}

    first_rewards = {}

    def watch(local, _):
        first_rewards.setdefault(local["infos"][0]["pid"], local["rewards"][0])
        return True

    model = quick("A3C", Signed, n_workers=3).learn(2400, watch)
    assert len(set(first_rewards.values())) == 3
    assert os.getpid() not in first_rewards
    assert model.num_timesteps == 2400
    # A count can be lost, since nothing is locked.
    assert all(280 < state["step"] <= 300 for state in model.policy.optimizer.state.values())


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "exit code -9")],
)
def test_a_failing_worker_is_a_clear_error(fault, message):
    with pytest.raises(RuntimeError, match=f"(?s)A3C worker .*{message}"):
        quick("A3C", gym.wrappers.TransformReward(Noise(), lambda _: fault()), n_workers=2).learn(10_000)


def test_a_callback_stops_it():
    assert quick("A3C", "CartPole-v1", n_workers=2).learn(10**9, At(700)).num_timesteps == 700


def test_it_runs_inside_a_joblib_worker():
    with ProcessPoolExecutor(1) as pool:
        assert pool.submit(lambda: A3C("MlpPolicy", "CartPole-v1", n_workers=1).learn(64).num_timesteps).result() == 64


def test_a_vec_env_that_cannot_be_copied_is_refused():
    with pytest.raises(ValueError, match="cannot copy one out of a VecNormalize"):
        A3C("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1"))).learn(10)


SCRIPT = """
import gymnasium as gym, torch
from stable_baselines3 import A2C
from sb3_ext import A3C

class Local(gym.Wrapper):
    pass

torch.set_num_threads(2)
A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [512, 512]}, device="cpu").learn(20)
model = A3C("MlpPolicy", lambda: Local(gym.make("CartPole-v1")))
try:
    model.learn(10**9, lambda *_: model.num_timesteps != 100 or print("running", flush=True) or True)
except KeyboardInterrupt:
    print(model.predict(model.observation_space.sample())[0] in (0, 1))
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_spawning_after_other_training_and_leaving_nothing_behind(how, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    # A process started in the background inherits an ignored SIGINT.
    options = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True, **options
    ) as parent:
        assert parent.stdout.readline() == "running\n"
        children = psutil.Process(parent.pid).children()
        assert len(children) >= 2
        (os.killpg if how == signal.SIGINT else os.kill)(parent.pid, how)
        assert parent.communicate(timeout=60)[0] == ("True\n" if how == signal.SIGINT else "")
    for _ in range(200):
        children = [child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE]
        time.sleep(0.05 * bool(children))
    assert not np.size(children)


class Windy(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
    pay, n_steps = 0.0, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.n_steps += 1
        return np.zeros(1, "f"), self.pay, True, False, {}


def test_the_workers_run_the_users_own_envs(tmp_path):
    envs = make_vec_env(Windy, 3, monitor_dir=tmp_path)
    for index, env in enumerate(envs.envs):
        env.unwrapped.pay = 1.0 + index
    model = A3C("MlpPolicy", envs, n_workers=2, n_steps=4, start_method="fork", seed=0)
    model.learn(600, At(100, lambda: envs.env_method("set_wrapper_attr", "pay", 9.0) and True))
    assert set(load_results(tmp_path)["r"]) == {1, 2, 3, 9}
    assert len(load_results(tmp_path)) == sum(envs.get_attr("n_steps")) == model.num_timesteps
