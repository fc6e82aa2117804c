import numpy as np
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import quick
from sb3_ext import Demonstrations
from toy_envs import IMAGE, MIXED, VECTOR, Noise


def logged(env, n_episodes=5):
    env.action_space.seed(0)
    return Demonstrations.collect(lambda _: env.action_space.sample(), env, n_episodes, seed=0)


def steps(log):
    return {
        (
            one.observations[t].tobytes(),
            one.observations[t + 1].tobytes(),
            one.actions[t].item(),
            bool(one.terminations[t]),
        )
        for one in log
        for t in range(len(one))
    }


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("name", ["SB3", "DQN", "Rainbow", "Retrace", "ACER"])
def test_every_step_arrives_and_no_false_one(name, n_envs):
    log, env = logged(Noise()), make_vec_env(Noise, n_envs)
    model = (
        sb3.DQN("MlpPolicy", env, buffer_size=99, device="cpu") if name == "SB3" else quick(name, env, buffer_size=99)
    )
    log.fill(model)
    found = Demonstrations.from_replay_buffer(model.replay_buffer)
    assert steps(found) == steps(log)
    assert found.n_transitions == (27 if (name, n_envs) == ("SB3", 3) else 25)
    assert n_envs > 1 or found.returns == pytest.approx(log.returns)
    model.learn(30)


@pytest.mark.parametrize("agent", [sb3.SAC, sb3.TD3])
def test_box_actions_are_scaled_and_observations_stay_raw(agent):
    env = Noise(VECTOR, spaces.Box(10, 50, (2,)))
    log, normalizer = logged(env), VecNormalize(make_vec_env(lambda: env))
    log.fill(model := agent("MlpPolicy", normalizer, buffer_size=99, policy_kwargs={"net_arch": [4]}, device="cpu"))
    assert_allclose(model.replay_buffer.actions[:5, 0], (log[0].actions - 30) / 20, atol=1e-6)
    assert_array_equal(model.replay_buffer.next_observations[:5, 0], log[0].observations[1:])
    assert normalizer.obs_rms.count == pytest.approx(25, abs=0.01)


@pytest.mark.parametrize(("policy", "space"), [("MultiInputPolicy", MIXED), ("CnnPolicy", IMAGE)])
def test_dicts_and_images(policy, space):
    for model in (sb3.DQN(policy, Noise(space), buffer_size=30, device="cpu"), quick("DQN", Noise(space), policy)):
        logged(Noise(space)).fill(model)
        assert model.replay_buffer.size() == 25


def test_masks_and_probabilities_are_kept():
    episode = {"observations": np.eye(3), "actions": [0, 2], "rewards": [1, 2], "probabilities": [0.4, 0.5]}
    episode |= {"terminations": [0, 0], "truncations": [0, 1], "action_masks": [[1, 1, 0], [1, 1, 1], [0, 1, 0]]}
    (log := Demonstrations([episode])).fill(model := quick("ACER", Noise()))
    assert_allclose(model.replay_buffer.behavior[:2], [[0.4, 0.6, 0], [0.25, 0.25, 0.5]])
    found = Demonstrations.from_replay_buffer(model.replay_buffer)[0]
    assert_array_equal(found.action_masks, log[0].action_masks)
    assert_allclose(found.probabilities, log[0].probabilities)
    with pytest.raises(ValueError, match="trained with action masks"):
        model.predict(np.zeros(3))


def test_n_step_returns_do_not_run_from_the_models_own_steps_into_the_log():
    model = sb3.DQN("MlpPolicy", Noise(), buffer_size=99, train_freq=1, n_steps=3, device="cpu").learn(3)
    logged(Noise()).fill(model)
    assert model.replay_buffer.timeouts[:3, 0].tolist() == [0, 0, 1]


def test_refusals():
    log = logged(Noise())
    for model, message in [
        (quick("NPG", Noise()), "no replay buffer"),
        (quick("DQN", Noise(), buffer_size=10), "25 steps.*holds 10"),
        (quick("DQN", Noise(spaces.Discrete(2))), "do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            log.fill(model)
