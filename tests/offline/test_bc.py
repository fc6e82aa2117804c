import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from helpers import At, record_logs
from sb3_ext import BC, NPG, REINFORCE, ActorCritic, Demonstrations
from toy_envs import VECTOR, Noise, Table


def decaying(left):
    return 0.01 * left


def test_it_recovers_the_demonstrated_frequencies():
    rng, env = np.random.default_rng(0), Table([[1, 1], [-1, -1]], np.zeros((2, 2)))
    demonstrations = Demonstrations.collect(lambda state: int(rng.random() < [0.2, 0.9][state]), env, 200)
    model = BC("MlpPolicy", env, decaying, demonstrations=demonstrations, seed=0).learn(20_001)
    actions = np.array([episode.actions for episode in demonstrations])
    policy = model.action_probabilities(np.arange(2))
    assert_allclose(policy[:, 1], actions[:180].mean(0), atol=0.01)
    assert model.held_out_loss() == pytest.approx(-np.log(policy[[0, 1], actions[180:]]).mean(), rel=1e-4)
    assert model.num_timesteps == 20_001


def test_it_recovers_a_gaussians_mean_and_deviation():
    rng, env = np.random.default_rng(0), Noise(VECTOR, VECTOR, 100)
    demonstrations = Demonstrations.collect(
        lambda state: (-0.3 * state + rng.normal(0, 0.1, 3)).astype(np.float32), env, 20, seed=0
    )
    model = BC(
        "MlpPolicy",
        env,
        lambda left: 0.03 * left,
        demonstrations=demonstrations,
        policy_kwargs={"net_arch": []},
        seed=0,
    ).learn(40_000)
    assert_allclose(model.policy.action_net.weight.detach(), -0.3 * np.eye(3), atol=0.02)
    assert_allclose(model.policy.log_std.detach().exp(), 0.1, atol=0.01)


def test_callbacks_and_logs_count_samples(tmp_path):
    demonstrations = Demonstrations.collect(lambda _: 0, Noise(), 10)
    model, evaluation = (
        BC("MlpPolicy", Noise(), demonstrations=demonstrations),
        EvalCallback(make_vec_env(Noise), eval_freq=100, log_path=tmp_path),
    )
    logs = record_logs(model)
    model.learn(256, evaluation, log_interval=1, progress_bar=True)
    assert evaluation.evaluations_timesteps == [100, 200]
    assert len(logs.column("eval/held_out_loss")) == 4
    assert logs.column("eval/held_out_loss")[-1] == model.held_out_loss()
    assert model.learn(1000, At(70)).num_timesteps == 70


def cart():
    return make_vec_env("CartPole-v1", env_kwargs={"max_episode_steps": 200}, seed=0)


@pytest.fixture(scope="module")
def cloned():
    demonstrations = Demonstrations.collect(lambda state: int(state[2] + state[3] > 0), cart(), 10)
    return BC("MlpPolicy", cart(), demonstrations=demonstrations, seed=0).learn(30_000)


@pytest.mark.parametrize("agent", [PPO, A2C, NPG, REINFORCE, ActorCritic])
def test_the_handover_keeps_the_actor_and_its_return(cloned, agent):
    model = agent("MlpPolicy", cart(), seed=0, device="cpu")
    assert cloned.warm_start(model) is model
    states = np.concatenate([episode.observations[:20] for episode in cloned.demonstrations])
    assert_array_equal(model.predict(states, deterministic=True)[0], cloned.predict(states, deterministic=True)[0])
    assert (model.num_timesteps, len(model.policy.optimizer.state)) == (0, 0)
    if agent is not REINFORCE:
        assert model.policy.predict_values(th.tensor(states)).mean().item() == pytest.approx(100, abs=20)
    model.learn(4000)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 180
    assert evaluate_policy(model, cart(), 5)[0] > 180


def test_the_handover_floors_the_deviation_and_carries_normalization():
    demonstrations = Demonstrations.collect(lambda state: state[2:] / 8, gym.make("Pendulum-v1"), 2, seed=0)
    source, target = (VecNormalize(make_vec_env("Pendulum-v1")) for _ in range(2))
    cloned = BC("MlpPolicy", source, demonstrations=demonstrations)
    cloned.learn(64).policy.log_std.data[:] = -9
    model = cloned.warm_start(PPO("MlpPolicy", target, device="cpu"), critic_steps=0)
    assert model.policy.log_std.exp().item() == pytest.approx(0.3)
    assert_array_equal(target.obs_rms.var, source.obs_rms.var)
    assert source.obs_rms.count > 400


def test_a_model_that_cannot_take_the_actor_is_refused(cloned):
    for model, message in [
        (DQN("MlpPolicy", cart()), "needs an on-policy model"),
        (PPO("MlpPolicy", cart(), policy_kwargs={"activation_fn": th.nn.ReLU}), "differ in their layers"),
        (PPO("MlpPolicy", VecNormalize(cart())), "differ in their normalizing"),
    ]:
        with pytest.raises(ValueError, match=message):
            cloned.warm_start(model)
