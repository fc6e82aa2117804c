from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import At, quick, record_logs, set_q_table, weights
from sb3_ext import Demonstrations, DQfD
from toy_envs import Noise, branching_mdp


def balance(observation):
    return int(observation[2] + observation[3] > 0)


def test_every_loss_gradient_and_priority_on_a_worked_case():
    episode = {
        "observations": [0, 1, 2],
        "actions": [0, 1],
        "rewards": [1, 2],
        "terminations": [0, 0],
        "truncations": [0, 1],
    }
    options = {"gamma": 0.5, "n_step_weight": 2.0, "margin_weight": 3.0, "l2_weight": 0.01, "max_grad_norm": np.inf}
    options |= {"auto_scale": False, "huber_delta": 1, "priority_beta": 0.6, "margin": 0.8}
    policy_kwargs = {"net_arch": [], "optimizer_class": th.optim.SGD}
    model = DQfD(
        "MlpPolicy",
        branching_mdp(),
        demonstrations=[episode],
        dueling=False,
        learning_rate=1.0,
        policy_kwargs=policy_kwargs,
        **options,
    )
    record_logs(model)
    table = np.array([[1.0, 1.5], [0.0, 2.0], [3.0, 1.0]])
    set_q_table(model.q_net, table)
    set_q_table(model.q_net_target, [[0, 0], [9, 1], [4, 8]])
    buffer = model.replay_buffer
    buffer.add(*(np.array([value]) for value in (2, 0, 1, 0.25, True)), [{}])
    slots = np.array([buffer.storage.capacity, 0])
    buffer.draw = lambda *_: (slots, np.array([1.0, 0.5]))
    model.train(1, 2)

    # Demonstration: Q = 1. Double targets are 1 + .5·1 = 1.5, and 1 + .5·2 + .25·4 = 3. Margin: 1.5 + .8 − 1.
    # Own step: Q = 1, both targets .25, no margin. The weights over the batch size are .5 and .25.
    own = 0.5 * 0.75**2
    expected = {
        "train/one_step_loss": 0.5 * 0.125 + 0.25 * own,
        "train/n_step_loss": 0.5 * 1.5 + 0.25 * own,
        "train/margin_loss": 0.5 * 1.3,
        "train/l2_loss": (table**2).sum(),
    }
    expected["train/loss"] = np.dot(list(expected.values()), [1, 2, 3, 0.01])
    expected["train/demonstration_share"] = 0.5
    assert {key: model.logger.name_to_value[key] for key in expected} == pytest.approx(expected)
    gradient = np.array([[0.5 * (-0.5 - 2 - 3), 0.5 * 3], [0, 0], [0, 0.25 * 0.75 * 3]]) + 0.02 * table
    assert_allclose(model.q_net.q_net[0].weight.detach().T, table - gradient, atol=1e-6)
    assert_allclose(buffer._tree.masses[slots], np.array([0.5 + 1, 0.75 + 0.001]) ** 0.4)


@pytest.mark.parametrize("prioritized", [True, False])
def test_demonstrations_are_never_overwritten(prioritized):
    model = quick("DQfD", Noise(), buffer_size=10, prioritized=prioritized).learn(100)
    buffer, episodes = model.replay_buffer, model.demonstrations.episodes
    windows = buffer.windows(np.array([10, 15]), 7)
    assert windows.lengths.tolist() == [5, 5]
    assert windows.terminated.tolist() == [episode.terminations[-1] for episode in episodes]
    for row, episode in enumerate(episodes):
        assert_array_equal(buffer.observations_at(windows.slots[row, :5]), episode.observations[:-1])
        assert_array_equal(buffer.observations_at(windows.successors[row, :5]), episode.observations[1:])
    assert set(buffer.draw(5000)[0]) == set(range(20))


def test_pretraining_imitates_without_the_env_and_syncs_the_target():
    demonstrations = Demonstrations.collect(balance, gym.make("CartPole-v1", max_episode_steps=100), 3, seed=0)
    model = DQfD(
        "MlpPolicy", "CartPole-v1", demonstrations=demonstrations, target_update_interval=400, train_freq=4, seed=0
    )
    model.pretrain(1000)
    episode = demonstrations.episodes[0]
    assert np.mean(model.predict(episode.observations[:-1], deterministic=True)[0] == episode.actions) > 0.9
    assert model.num_timesteps == 0
    th.testing.assert_close(model.q_net_target.state_dict(), model.q_net.state_dict())


def test_pretraining_happens_once_even_across_a_load(tmp_path):
    model = quick("DQfD", Noise(), pretrain_steps=7, learning_starts=1000).learn(5).learn(5)
    assert model._n_updates == 7
    model.save(tmp_path / "model")
    loaded = DQfD.load(tmp_path / "model", Noise()).learn(5, reset_num_timesteps=False)
    assert loaded._n_updates == 7
    assert loaded.demonstrations == model.demonstrations
    assert loaded.replay_buffer.storage.n_permanent == 10


def test_a_model_saved_without_demonstrations_predicts_but_asks_for_them_to_learn(tmp_path):
    model = quick("DQfD", Noise())
    model.save(tmp_path / "model", exclude=["demonstrations"])
    model.demonstrations.save(tmp_path / "demos")
    loaded = DQfD.load(tmp_path / "model", Noise())
    assert_array_equal(weights(loaded), weights(model))
    with pytest.raises(ValueError, match="Pass demonstrations= to its constructor or to load"):
        loaded.learn(1)
    assert DQfD.load(tmp_path / "model", Noise(), demonstrations=tmp_path / "demos.npz").learn(1)._n_updates == 3


def test_a_buffer_from_another_agent_gains_the_demonstrations(tmp_path):
    other = quick("Retrace", Noise()).learn(20)
    other.save_replay_buffer(tmp_path / "buffer")
    model = quick("DQfD", Noise())
    model.load_replay_buffer(tmp_path / "buffer")
    assert set(model.replay_buffer.draw(3000)[0]) == {*range(20), *range(200, 210)}
    assert_array_equal(model.replay_buffer.observations, other.replay_buffer.observations)


def test_vec_normalize_learns_the_demonstrations_statistics_before_pretraining():
    demonstrations = Demonstrations.collect(balance, "CartPole-v1", 1, seed=0)
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model = quick("DQfD", env, demonstrations=demonstrations).learn(1, At(1))
    raw = demonstrations.episodes[0].observations[:-1]
    assert_allclose(env.obs_rms.var, raw.var(0), rtol=0.3)
    assert_array_equal(model.replay_buffer.observations_at(200 + np.arange(len(raw))), raw)


def test_it_needs_demonstrations_with_rewards():
    with pytest.raises(ValueError, match="needs demonstrations"):
        DQfD("MlpPolicy", Noise())
    episode = {"observations": [0, 1], "actions": [0], "terminations": [1], "truncations": [0]}
    with pytest.raises(ValueError, match="no rewards"):
        DQfD("MlpPolicy", branching_mdp(), demonstrations=[episode])


def test_powers_of_two_in_observations_and_rewards_change_nothing():
    def actions(gains, pay):
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1", max_episode_steps=30), lambda reward: reward * pay)
        env = gym.wrappers.TransformObservation(env, lambda state: state * gains, gym.spaces.Box(-np.inf, np.inf, (4,)))
        log = Demonstrations.collect(lambda state: balance(state / gains), env, 3, seed=0)
        model = DQfD("MlpPolicy", env, demonstrations=log, pretrain_steps=50, exploration_final_eps=0.2, seed=0).learn(
            300
        )
        return model.replay_buffer.actions[:300], model.q_values(log[0].observations) / pay

    for plain, scaled in zip(actions(np.float32(1), 1), actions(np.float32([1024, 1 / 64, 1, 8]), 4096), strict=True):
        assert_array_equal(plain, scaled)


def test_an_extra_loss_against_autograd():
    def penalty(q_values, actions, scale):
        return ((q_values / scale).logsumexp(1) - q_values.gather(1, actions.view(-1, 1))[:, 0] / scale).mean()

    class Conservative(DQfD):
        def extra_loss(self, batch):
            self.seen = batch.observations, batch.actions
            return penalty(batch.q_values, batch.actions, batch.value_scale)

    log = Demonstrations.collect(balance, gym.make("CartPole-v1", max_episode_steps=30), 1, seed=0)
    options = {"max_grad_norm": None, "policy_kwargs": {"optimizer_class": th.optim.SGD}, "seed": 0}
    plain = DQfD("MlpPolicy", "CartPole-v1", 0.1, demonstrations=log, **options).pretrain(1)
    model = Conservative("MlpPolicy", "CartPole-v1", 0.1, demonstrations=log, **options)
    start = deepcopy(model.q_net.state_dict())
    model.pretrain(1)
    twin = deepcopy(model.policy).q_net
    twin.load_state_dict(start)
    gradients = th.autograd.grad(
        penalty(twin(model.seen[0]), model.seen[1], model.value_scale), list(twin.parameters())
    )
    assert model.value_scale > 1.5
    for after, without, gradient in zip(model.q_net.parameters(), plain.q_net.parameters(), gradients, strict=True):
        th.testing.assert_close(after, without - 0.1 * gradient)


def test_pretraining_also_clones_and_that_fades(monkeypatch):
    monkeypatch.setattr("sb3_ext.value_based.dqfd.FADING_UPDATES", 2)
    episode = {"observations": [0, 1], "actions": [0], "rewards": [1], "terminations": [1], "truncations": [0]}
    options = {"margin": 0.5, "margin_weight": 0.1, "pretrain_cloning": 8, "l2_weight": 0, "auto_scale": False}
    options |= {"dueling": False, "policy_kwargs": {"net_arch": [], "optimizer_class": th.optim.SGD}}
    model, found = DQfD("MlpPolicy", branching_mdp(), 1.0, demonstrations=[episode], **options), []
    for update in range(5):
        set_q_table(model.q_net, [[1, 0], [0, 0], [0, 0]])  # No TD error, and the margin is kept.
        model.train(1, 4) if update else model.pretrain(1)
        found.append(-model.q_net.q_net[0].weight[1, 0].item())
    assert found == pytest.approx(0.8 / (1 + np.exp(2)) * np.array([1, 1, 1 / 16, 0, 0]), abs=1e-6)
