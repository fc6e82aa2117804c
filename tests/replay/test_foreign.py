"""SB3's own replay buffers under our value-based agents."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv

import sb3_ext
from helpers import quick
from toy_envs import Noise


def her(name, **options):
    env = BitFlippingEnv(3, max_steps=3)
    return quick(name, env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **options), env


@pytest.mark.parametrize("name", ["DQN", "Rainbow"])
def test_hindsight_learns_and_is_saved(name, tmp_path):
    model, env = her(name, buffer_size=2000, batch_size=32, train_freq=2, learning_rate=0.005, gamma=0.8)
    model.learn(900)
    assert sb3_ext.evaluate_policy(model, env, 30, warn=False)[0] > -1.2
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = type(model).load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer", truncate_last_traj=False)
    assert loaded.learn(20, reset_num_timesteps=False).replay_buffer.size() == 920


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("Rainbow", {"prioritized": True}, "prioritized"),
        ("PrioritizedDQN", {}, "prioritized"),
        ("DoubleDQN", {"n_steps": 3}, "n_steps"),
        ("Retrace", {}, "replay_buffer_class"),
        ("ACER", {}, "replay_buffer_class"),
    ],
)
def test_what_such_a_buffer_cannot_serve_is_refused(name, options, named):
    with pytest.raises(ValueError, match=named):
        her(name, **options)


def test_a_users_sample_is_what_is_learned_from():
    class Generous(ReplayBuffer):
        def sample(self, batch_size, env=None):
            batch = super().sample(batch_size, env)
            return batch._replace(rewards=batch.rewards * 0 + 5, dones=batch.dones * 0 + 1)

    model = quick("DoubleDQN", Noise(), replay_buffer_class=Generous, learning_rate=0.01).learn(500)
    assert model.q_values(np.zeros(3)) == pytest.approx(5, abs=0.5)


def test_a_buffer_of_another_number_of_envs_is_refused(tmp_path):
    DQN("MlpPolicy", "CartPole-v1", buffer_size=99).learn(8).save_replay_buffer(tmp_path / "one")
    with pytest.raises(ValueError, match="is for 1 envs, and the model has 2"):
        quick("DQN", gym.make_vec("CartPole-v1", 2, "sync")).load_replay_buffer(tmp_path / "one")


def test_a_buffer_with_another_discount_is_refused():
    with pytest.raises(ValueError, match=r"discounts by 0\.99"):
        quick("DQN", Noise(), replay_buffer_class=NStepReplayBuffer, n_steps=3, gamma=0.9)


def test_hindsight_takes_its_rewards_from_the_present_env():
    model = quick("DQN", BitFlippingEnv(3, max_steps=3), "MultiInputPolicy", replay_buffer_class=HerReplayBuffer)
    (later := BitFlippingEnv(3, max_steps=3)).compute_reward = lambda reached, *_: np.full(reached.size // 3, 7.0)
    model.learn(12).set_env(later)
    assert model.learn(12).replay_buffer.sample(50).rewards.median() == 7
