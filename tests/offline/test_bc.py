from copy import deepcopy
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from helpers import At, randomize, record_logs
from sb3_ext import BC, NPG, REINFORCE, ActorCritic, Demonstrations
from toy_envs import MIXED, VECTOR, Noise, Table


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
    assert_allclose(model.predict(np.eye(3), deterministic=True)[0], -0.3 * np.eye(3), atol=0.02)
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
    return BC("MlpPolicy", cart(), demonstrations=demonstrations, seed=0).learn(100_000)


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
        (sb3_ext.ACER("MlpPolicy", cart()), "needs SAC, TD3"),
        (DQN("MlpPolicy", "Acrobot-v1"), "differ in their observation space"),
        (PPO("MlpPolicy", cart(), policy_kwargs={"activation_fn": th.nn.ReLU}), "differ in their layers"),
        (PPO("MlpPolicy", VecNormalize(cart())), "differ in their normalizing"),
    ]:
        with pytest.raises(ValueError, match=message):
            cloned.warm_start(model)


def one_step_each(states, actions, masks):
    ending = {"terminations": [True], "truncations": [False]}
    return [
        {"observations": [state, state], "actions": [action], "action_masks": [mask, mask]} | ending
        for state, action, mask in zip(states, actions, masks, strict=True)
    ]


@pytest.mark.parametrize(
    ("space", "sizes"),
    [(spaces.Discrete(4), [4]), (spaces.MultiDiscrete([1, 3]), [1, 3]), (spaces.MultiBinary(2), [2, 2])],
)
def test_the_masked_likelihood_and_its_gradient_against_enumeration(space, sizes):
    masks = np.array([[1, 0, 1, 1], [1, 1, 0, 1]], bool)
    joint, firsts = np.array(list(product(*map(range, sizes)))), np.cumsum([0, *sizes[:-1]])
    legal = masks[:, joint + firsts].all(2)
    taken = [np.flatnonzero(row)[-1] for row in legal]
    log = one_step_each([0, 1], joint[taken].reshape(2, *space.shape), masks) * 2
    options = {"held_out": 0.5, "ent_coef": 0.3, "policy_kwargs": {"net_arch": [], "optimizer_class": th.optim.SGD}}
    model = randomize(BC("MlpPolicy", Noise(spaces.Discrete(2), space), 1.0, 2, demonstrations=log, **options))
    layer = deepcopy(model.policy.action_net)
    logits = layer(th.eye(2))
    scores = (
        logits @ th.tensor(joint.T).float()
        if isinstance(space, spaces.MultiBinary)
        else logits[:, joint + firsts].sum(2)
    )
    logs = [scores[state][legal[state]].log_softmax(0) for state in range(2)]
    loss, entropy = -sum(one[-1] for one in logs) / 2, -sum(one.exp() @ one for one in logs) / 2
    assert model.held_out_loss() == pytest.approx(loss.item())
    (gradient,) = th.autograd.grad(loss - 0.3 * entropy, layer.weight)
    th.testing.assert_close(model.learn(2).policy.action_net.weight, layer.weight - gradient)
    assert all(legal[state, (joint == model.predict(state)[0]).all(1).argmax()] for state in [0, 1] * 20)


def test_a_forbidden_action_is_refused_with_its_place():
    log = one_step_each([0, 1], [0, 1], [[1, 0, 0]] * 2)
    with pytest.raises(ValueError, match="episode 1: the action at step 0 is forbidden"):
        BC("MlpPolicy", Noise(spaces.Discrete(2)), demonstrations=log)
    model = BC("MlpPolicy", Noise(spaces.Discrete(2)), demonstrations=log, use_masks=False, seed=0).learn(2000)
    assert model.predict(np.arange(2), deterministic=True)[0].tolist() == [0, 1]


def in_units(gains, reach, shift=0):
    """An env with two Box actions, and the same scripted log of it whatever its units."""
    env = Noise(spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(np.float32(-reach), np.float32(3 * reach)))
    states = np.random.default_rng(0).normal(shift, size=(201, 3)).astype(np.float32)
    episode = {"observations": states * gains, "actions": (np.tanh(states[:-1, :2] - shift) + 1) * reach}
    return env, [episode | dict.fromkeys(["terminations", "truncations"], np.zeros(200))]


def test_powers_of_two_in_observations_and_actions_change_nothing():
    actions = []
    for gains, reach in [(np.ones(3), np.ones(2)), (2.0 ** np.array([12, -9, 0]), 2.0 ** np.array([11, -5]))]:
        env, log = in_units(gains, reach)
        model = BC("MlpPolicy", env, demonstrations=log, ent_coef=0.01, seed=0).learn(3000)
        actions.append(model.predict(log[0]["observations"])[0] / reach)
    assert_array_equal(*actions)
    assert np.corrcoef(actions[0][:-1].ravel(), (log[0]["actions"] / reach).ravel())[0, 1] > 0.3


@pytest.mark.parametrize("space", ["box", "dict"])
@pytest.mark.parametrize(
    ("agent", "cloned_with_scales"),
    [
        (PPO, True),
        (NPG, True),
        (NPG, False),
        (sb3_ext.PPO, None),
        (sb3_ext.A2C, True),
        (sb3_ext.TRPO, True),
        (A2C, None),
    ],
)
def test_the_handover_carries_the_scales_or_folds_them_in(space, agent, cloned_with_scales):
    """None is a clone that was made without an env."""
    env, log = in_units(np.array([1000, 0.01, 1]), np.array([500, 0.1]), shift=3)
    policy, states = "MlpPolicy", log[0]["observations"]
    if space == "dict":
        env = Noise(MIXED, env.action_space)
        log = Demonstrations.collect(lambda _: env.action_space.sample(), env, 5, seed=0)
        policy, states = "MultiInputPolicy", log[0].observations
    clone = BC(
        policy,
        None if cloned_with_scales is None else env,
        demonstrations=log,
        auto_scale=cloned_with_scales is not False,
        seed=0,
    ).learn(500)
    model = clone.warm_start(agent(policy, env, device="cpu"), critic_steps=100, min_std=0)
    ours, theirs = (
        one.policy.get_distribution(one.policy.obs_to_tensor(states)[0]).distribution for one in (clone, model)
    )
    th.testing.assert_close(theirs.scale, ours.scale)
    assert_allclose(ours.loc.detach() / th.tensor([500, 0.1]), theirs.loc.detach() / th.tensor([500, 0.1]), atol=1e-4)


@pytest.mark.parametrize("agent", [SAC, TD3])
def test_an_off_policy_actor_learns_to_act_like_the_clone(agent, monkeypatch):
    monkeypatch.setattr("sb3_ext.offline.distillation.N_UPDATES", 300)
    env, log = in_units(np.array([1000, 0.01, 1]), reach := np.array([500, 0.1]), shift=3)
    clone, states = BC("MlpPolicy", None, demonstrations=log, seed=0).learn(10_000), log[0]["observations"]
    target = env if agent is TD3 else VecNormalize(make_vec_env(lambda: env))
    model = agent("MlpPolicy", target, buffer_size=99, policy_kwargs={"net_arch": [64]}, seed=0, device="cpu")
    assert clone.warm_start(model, critic_steps=0, min_std=0.5) is model
    seen = states if agent is TD3 else target.normalize_obs(states)
    errors = (model.predict(seen, deterministic=True)[0] - clone.predict(states, deterministic=True)[0]) / reach
    assert np.abs(errors).mean() < 0.08
    if agent is SAC:
        assert model.actor.log_std.bias.exp().tolist() == pytest.approx([0.5, 0.5])
    else:
        th.testing.assert_close(model.actor_target.state_dict(), model.actor.state_dict())


@pytest.mark.parametrize("agent", [DQN, sb3_ext.DQN, SAC])
def test_an_off_policy_critic_learns_the_clones_values(agent, monkeypatch):
    monkeypatch.setattr("sb3_ext.offline.distillation.N_UPDATES", 300)
    monkeypatch.setattr("sb3_ext.offline.distillation.LEARNING_RATE", 0.02)
    env = Noise(VECTOR, spaces.Box(-1, 1, (1,)) if agent is SAC else spaces.Discrete(2))
    env = gym.wrappers.TimeLimit(gym.wrappers.TransformReward(env, lambda _: 1.0), 3)
    log = Demonstrations.collect(lambda state: np.tanh(state[:1]) if agent is SAC else int(state[0] > 0), env, 100)
    clone, states = BC("MlpPolicy", env, demonstrations=log, seed=0).learn(10_000), log[0].observations
    model = agent("MlpPolicy", env, gamma=0.5, buffer_size=200, policy_kwargs={"net_arch": [32]}, seed=0, device="cpu")
    clone.warm_start(model, critic_steps=300)
    states = np.concatenate([one.observations for one in log])
    cloned, handed = (one.predict(states, deterministic=True)[0] for one in (clone, model))
    assert np.abs(cloned - handed).mean() < 0.06
    values = model.critic(th.tensor(states), th.tensor(cloned))[0] if agent is SAC else model.q_net(th.tensor(states))
    assert values.amax(1).mean().item() == pytest.approx(2, abs=0.25)
    assert (model.num_timesteps, model._n_updates, model.replay_buffer.size()) == (0, 0, 198)
    model.learn(5)


def test_an_extra_loss_against_autograd():
    def penalty(distribution, observations):
        return (distribution.mode()[:, 0] * observations[:, 1]).square().mean()

    class Penalized(BC):
        def extra_loss(self, batch):
            return penalty(batch.distribution, batch.observations) + self.policy.action_net.weight.square().sum()

    env, log = in_units(np.array([8, 0.01, 1]), np.array([50, 0.1]))
    options = {"held_out": 0, "policy_kwargs": {"optimizer_class": th.optim.SGD}}
    model = Penalized("MlpPolicy", env, 0.01, 200, demonstrations=log, seed=0, **options).learn(200)
    policy = deepcopy(model.policy)
    states, actions = (th.tensor(log[0][name][:200]).float() for name in ("observations", "actions"))
    distribution = policy.get_distribution(states)
    loss = (
        penalty(distribution, states) - distribution.log_prob(actions).mean() + policy.action_net.weight.square().sum()
    )
    policy.zero_grad()
    loss.backward()
    th.optim.SGD(policy.parameters(), 0.01).step()
    th.testing.assert_close(model.learn(200).policy.state_dict(), policy.state_dict())


def test_td3_keeps_near_the_clone_while_it_is_guarded(monkeypatch):
    monkeypatch.setattr("sb3_ext.offline.distillation.N_UPDATES", 100)
    env, log = in_units(np.ones(3), np.ones(2))
    clone, states, drifts = BC("MlpPolicy", env, demonstrations=log, seed=0).learn(3000), log[0]["observations"], []
    for guarded_updates in (10_000, 0):
        options = {"learning_starts": 10, "policy_delay": 1, "policy_kwargs": {"net_arch": [16]}, "seed": 0}
        model = TD3("MlpPolicy", gym.wrappers.TransformReward(env, lambda _: 1.0), 1e-2, 99, device="cpu", **options)
        clone.warm_start(model, critic_steps=0, guarded_updates=guarded_updates).learn(80)
        drifts.append(np.abs(model.predict(states)[0] - clone.predict(states, deterministic=True)[0]).mean())
    assert drifts[0] < drifts[1] / 2


def test_the_default_rate_keeps_a_clone_from_learning_slips_by_heart():
    rng = np.random.default_rng(0)
    states = rng.normal(size=(3001, 8)).astype(np.float32)
    actions = np.where(rng.random(3000) < 0.3, rng.integers(2, size=3000), states[:-1, 0] > 0)
    last = np.arange(3000) == 2999
    slipping = Demonstrations.from_episodes(
        [{"observations": states, "actions": actions, "terminations": last, "truncations": last & False}]
    )
    falling, steady = (
        BC("MlpPolicy", None, rate, demonstrations=slipping, seed=0).learn(200_000).held_out_loss()
        for rate in (None, 3e-3)
    )
    assert falling < np.log(2) < steady
