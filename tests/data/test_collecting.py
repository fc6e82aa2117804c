from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from helpers import quick, randomize
from sb3_ext import Demonstrations
from sb3_ext.data.transitions import allowed
from toy_envs import Noise

SPACES = [spaces.Discrete(4), spaces.MultiDiscrete([2, 2]), spaces.MultiBinary(2)]
#: At each time. The same for all three spaces, which are four entries wide.
MASKS = np.array([[1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 1, 1], [1, 1, 1, 0]], bool)


class Thrifty(gym.Env):
    """Is cut after three steps, and writes everything into the same arrays and dicts."""

    def __init__(self, source="method", action_space=SPACES[0]):
        self.action_space, self.mask, self.time = action_space, np.zeros(4, np.int8), np.zeros(1, np.float32)
        in_observation = source == "observation"
        self.observation = {"time": self.time} | ({"action_mask": self.mask} if in_observation else {})
        parts = {"action_mask": spaces.MultiBinary(4)} if in_observation else {}
        self.observation_space = spaces.Dict(parts | {"time": spaces.Box(0, 3, (1,))})
        self.info = {"action_mask": self.mask} if source == "info" else {}
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        self.time[:], self.mask[:] = 0, MASKS[0]
        return self.observation, self.info

    def step(self, action):
        self.time += 1
        self.mask[:] = MASKS[int(self.time[0])]
        return self.observation, 1.0, False, self.time[0] == 3, self.info


def assert_true_to_the_env(log, space):
    for episode in log:
        assert episode.observations["time"].ravel().tolist() == [0, 1, 2, 3]
        assert_array_equal(episode.action_masks, MASKS)
        assert allowed(MASKS[:3], episode.actions, space).all()


@pytest.mark.parametrize("source", ["method", "info", "observation"])
@pytest.mark.parametrize("space", SPACES)
def test_a_model_and_a_function_obey_masks_which_are_recorded(source, space):
    def last_legal(_, action_masks):
        return np.flatnonzero(action_masks)[-1] if space is SPACES[0] else action_masks[1::2].astype(int)

    env = Thrifty(source, space)
    for policy in (last_legal, quick("NPG", env, "MultiInputPolicy")):
        assert_true_to_the_env(Demonstrations.collect(policy, env, 8, deterministic=False), space)


@pytest.mark.parametrize("source", ["method", "info"])
@pytest.mark.parametrize(
    "vectorize", [lambda makers: VecMonitor(DummyVecEnv(makers)), partial(SubprocVecEnv, start_method="fork")]
)
def test_reused_arrays_under_any_vec_env(source, vectorize):
    envs = vectorize([partial(Thrifty, source)] * 2)
    assert_true_to_the_env(Demonstrations.collect(lambda _, action_masks: action_masks.argmax(), envs, 5), SPACES[0])
    envs.close()


def test_masks_can_be_left_out():
    log = Demonstrations.collect(lambda _, action_masks: action_masks.sum() - 1, Thrifty(), 1, use_masks=False)
    assert (log[0].actions.tolist(), log[0].action_masks) == ([3, 3, 3], None)
    model = quick("NPG", Thrifty(), "MultiInputPolicy", use_masks=False)
    assert Demonstrations.collect(model, Thrifty(), 1)[0].action_masks is None


def test_a_replay_buffer_gives_its_masks_and_probabilities():
    model = quick("DoubleDQN", Thrifty(), "MultiInputPolicy", learning_starts=100).learn(12)
    log = Demonstrations.from_replay_buffer(model.replay_buffer)
    assert_true_to_the_env(log, SPACES[0])
    assert_allclose([episode.probabilities for episode in log], [[1 / 2, 1 / 2, 1 / 3]] * 4)


@pytest.mark.parametrize("make", [partial(quick, "NPG"), partial(PPO, "MlpPolicy", seed=0, device="cpu")])
def test_an_actors_probabilities_are_recorded(make):
    model = randomize(make(Noise()), 0.2)
    episode = Demonstrations.collect(model, Noise(), 1, deterministic=False)[0]
    expected = model.policy.get_distribution(th.tensor(episode.observations[:-1])).log_prob(th.tensor(episode.actions))
    assert_allclose(episode.probabilities, expected.exp().detach(), rtol=1e-5)
    assert Demonstrations.collect(model, Noise(), 1)[0].probabilities.tolist() == [1] * 5


@pytest.mark.parametrize("make", [partial(quick, "DoubleDQN"), partial(DQN, "MlpPolicy", buffer_size=9, seed=0)])
def test_epsilon_greedy_probabilities_are_recorded(make):
    model = make(Noise())
    model.exploration_rate = 0.6
    episode = Demonstrations.collect(model, Noise(length=30), 1, deterministic=False)[0]
    greedy = model.predict(episode.observations[:-1], deterministic=True)[0] == episode.actions
    assert_allclose(episode.probabilities, np.where(greedy, 0.6, 0.2))


def test_probabilities_are_never_guessed_and_survive_beside_episodes_without(tmp_path):
    told = Demonstrations.collect(lambda _: (1, 0.25), Noise(), 1)
    untold = Demonstrations.collect({0: 1}.__getitem__, Noise(spaces.Discrete(1)), 1)
    noisy = Demonstrations.collect(quick("NoisyDQN", Noise()), Noise(), 1, deterministic=False)
    assert (told[0].probabilities.tolist(), untold[0].probabilities, noisy[0].probabilities) == ([0.25] * 5, None, None)
    (noisy + told).save(tmp_path / "log")
    assert Demonstrations.load(tmp_path / "log.npz") == noisy + told
