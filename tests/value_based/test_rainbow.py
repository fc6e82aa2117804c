import itertools
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv

from helpers import At, force_autograd, quick, randomize, record_logs, set_q_table, weights
from sb3_ext import C51, Demonstrations, DoubleDQN, Rainbow
from sb3_ext.networks.numpy_network import NumpyNetwork
from sb3_ext.ops.categorical import project, signed_log_atoms
from sb3_ext.value_based.rainbow import SWITCHES
from toy_envs import IMAGE, MIXED, VECTOR, Clock, Noise, Table, branching_mdp

OFF = dict.fromkeys(SWITCHES, False) | {"n_steps": 1}
COMBINATIONS = [dict(zip(SWITCHES, flags, strict=True)) for flags in itertools.product([False, True], repeat=5)]
each_combination = pytest.mark.parametrize(
    "switches", COMBINATIONS, ids=lambda on: "+".join(filter(on.get, on)) or "none"
)


@each_combination
@pytest.mark.parametrize("name", ["Rainbow", "DQfD"])
def test_every_combination_learns_the_same_on_both_paths(name, switches):
    options = switches | {
        "n_steps": 1 + sum(switches.values()),
        "policy_kwargs": {"net_arch": [8], "optimizer_class": th.optim.SGD},
    }
    fast = quick(name, Noise(MIXED), "MultiInputPolicy", learning_rate=0.05, **options)
    before = weights(fast)
    assert type(fast.learn(40)._online) is NumpyNetwork
    general = force_autograd(quick(name, Noise(MIXED), "MultiInputPolicy", learning_rate=0.05, **options)).learn(40)
    assert np.abs(weights(fast) - before).max() > 1e-3
    assert_allclose(weights(fast), weights(general), atol=1e-4)


@each_combination
def test_every_combination_runs_on_images_from_several_envs(switches):
    options = {"policy_kwargs": {"features_extractor_kwargs": {"features_dim": 8}}, "learning_rate": 1e-3}
    model = quick("Rainbow", make_vec_env(lambda: Noise(IMAGE), 3), "CnnPolicy", **switches, **options)
    before = weights(model)
    assert np.abs(weights(model.learn(24)) - before).max() > 1e-4
    images = np.stack([IMAGE.sample() for _ in range(3)])
    assert_allclose(model.q_values(images[1]), model.q_values(images)[1], atol=1e-4)
    assert_allclose(model.q_values(images), model.q_net(model.policy.obs_to_tensor(images)[0]).detach(), atol=1e-4)


@pytest.mark.parametrize("max_grad_norm", [10, 0.01])
def test_with_everything_off_an_update_is_sb3s(max_grad_norm):
    options = {
        "learning_rate": 1e-2,
        "gamma": 0.9,
        "max_grad_norm": max_grad_norm,
        "learning_starts": 100,
        "seed": 0,
        "device": "cpu",
    }
    ours, theirs = (
        Rainbow("MlpPolicy", Noise(), **OFF, **options, auto_scale=False, huber_delta=1).learn(40),
        DQN("MlpPolicy", Noise(), **options).learn(0),
    )
    theirs.policy.load_state_dict(randomize(ours, 0.3).policy.state_dict())
    for update in range(3):
        ours.replay_buffer._draw_uniformly = lambda *_, update=update: np.arange(20) + 7 * update
        theirs.replay_buffer = ours.replay_buffer
        ours.train(1, 20)
        theirs.train(1, 20)
        assert ours.logger.name_to_value["train/loss"] == pytest.approx(
            theirs.logger.name_to_value["train/loss"], rel=1e-4
        )
        assert_allclose(weights(ours), weights(theirs), atol=2e-5)


def test_a_plain_networks_weights_act_the_same_in_the_default_one(tmp_path):
    theirs, ours = DQN("MlpPolicy", Noise(), device="cpu"), quick("DoubleDQN", Noise()).learn(20)
    observations, own = np.float32([[0.3, -1, 0.5]]), deepcopy(ours.policy.state_dict())
    before, wanted = ours.q_values(observations), theirs.q_net(th.tensor(observations)).detach()
    ours.policy.load_state_dict(theirs.policy.state_dict())
    ours.save(tmp_path / "model")
    for model in ours, type(ours).load(tmp_path / "model"), force_autograd(deepcopy(ours)):
        assert_allclose(model.q_values(observations), wanted, atol=1e-6)
    ours.policy.load_state_dict(own)
    assert_array_equal(ours.q_values(observations), before)


def test_a_full_rainbow_update_matches_the_papers_loss():
    options = {
        "n_atoms": 5,
        "v_min": -2,
        "v_max": 2,
        "gamma": 0.5,
        "noisy": False,
        "priority_beta": 0.4,
        "auto_scale": False,
        "learning_rate": 1.0,
        "learning_starts": 100,
    }
    model = randomize(
        quick("Rainbow", Noise(), policy_kwargs={"net_arch": [4], "optimizer_class": th.optim.SGD}, **options).learn(20)
    )
    buffer, slots, importance = model.replay_buffer, np.array([0, 3, 8, 19]), np.array([1, 0.5, 0.25, 0.7])
    buffer.draw = lambda *_: (slots, importance)
    windows, atoms, rows = buffer.windows(slots, 3), th.linspace(-2, 2, 5), range(4)

    def log_probs(network, places):
        streams = network.q_net[:-1](th.tensor(buffer.observations_at(places))).view(4, 4, 5)
        return (streams[:, :1] + streams[:, 1:] - streams[:, 1:].mean(1, keepdim=True)).log_softmax(2)

    best = (log_probs(model.q_net, windows.successors[:, 2]).exp() @ atoms).argmax(1)
    following = log_probs(model.q_net_target, windows.successors[:, 2]).exp()[rows, best].detach()
    discounts = th.tensor(0.5**windows.lengths * ~windows.terminated)
    moved = (th.tensor(windows.rewards @ [1, 0.5, 0.25])[:, None] + discounts[:, None] * atoms).clamp(-2, 2).float()
    target = ((1 - (moved[:, None] - atoms[:, None]).abs()).clamp(0, 1) * following[:, None]).sum(
        2
    )  # Equation 7 of C51.
    predicted = log_probs(model.q_net, slots)[rows, windows.actions[:, 0]]
    divergences = th.nn.functional.kl_div(predicted, target, reduction="none").sum(1)
    gradient = th.autograd.grad((divergences * th.tensor(importance)).mean(), list(model.q_net.parameters()))
    expected = [(weight - slope).detach() for weight, slope in zip(model.q_net.parameters(), gradient, strict=True)]
    model.train(1, 4)
    th.testing.assert_close(list(model.q_net.parameters()), expected)
    assert_allclose(buffer._tree.masses[slots], divergences.detach() ** model.priority_alpha, rtol=1e-3)


def test_the_margin_reaches_a_distributional_head_through_its_mean():
    model = randomize(quick("C51", Noise(), v_min=-3, v_max=5), 0.3)
    outputs = model._online(np.ones((2, 3), np.float32))
    logits, q_gradient = th.tensor(outputs, requires_grad=True), np.random.normal(size=(2, 3))
    (logits.view(2, 3, -1).softmax(2) @ model.q_net.atoms).backward(th.tensor(q_gradient, dtype=th.float32))
    assert_allclose(model._head.output_gradient(outputs, q_gradient), logits.grad, atol=1e-5)


@pytest.mark.parametrize("atoms", [np.linspace(-2, 2, 5), signed_log_atoms(51, 1e4, 1)])
def test_the_projection_keeps_mass_and_mean(atoms):
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.ones(len(atoms)), 200)
    returns = np.r_[atoms[[0, 1, -1]], -1e9, 1e9, rng.normal(0, 2, 195)]
    discounts = np.r_[0, 0, 0, 1, 1, rng.random(195)]
    projected = project(chances, returns, discounts, atoms)
    assert projected.min() >= 0
    assert_allclose(projected.sum(1), 1, atol=1e-6)
    assert_allclose(projected[:5], np.eye(len(atoms))[[0, 1, -1, 0, -1]], atol=1e-6)
    moved = np.clip(returns[:, None] + discounts[:, None] * atoms, atoms[0], atoms[-1])
    assert_allclose(projected @ atoms, (chances * moved).sum(1), atol=1e-6 * atoms[-1])


@pytest.mark.parametrize(("huber_delta", "expected"), [(1, 0.25), (4, 1.0), (20, 2.0)])
def test_a_rare_reward_counts_up_to_huber_delta(huber_delta, expected):
    # The slopes balance where 0.8·Q = 0.2·min(δ, 10 − Q).
    rewards = itertools.cycle([10, 0, 0, 0, 0])
    env = gym.wrappers.TransformReward(Table([[-1]], [[0]]), lambda _: next(rewards))
    model = DoubleDQN(
        "MlpPolicy", env, huber_delta=huber_delta, auto_scale=False, seed=0, policy_kwargs={"net_arch": [128, 128]}
    )
    model.learn(4000)
    assert_allclose(model.q_values(0), expected, rtol=0.1)


@pytest.mark.parametrize("huber_delta", [0, -1, np.nan, "1"])
def test_huber_delta_must_be_positive(huber_delta):
    with pytest.raises(ValueError, match="huber_delta"):
        DoubleDQN("MlpPolicy", Noise(), huber_delta=huber_delta)


@pytest.mark.parametrize("name", ["DoubleDQN", "PrioritizedDQN", "Retrace", "Rainbow"])
def test_by_default_q_is_the_mean(name):
    rewards = itertools.cycle([10, 0, 0, 0, 0])
    env = gym.wrappers.TransformReward(Table([[-1]], [[0]]), lambda _: next(rewards))
    options = {"learning_starts": 100, "policy_kwargs": {"net_arch": []}, "learning_rate": lambda left: 0.1 * left**2}
    assert_allclose(quick(name, env, batch_size=64, **options).learn(2000).q_values(0), 2, rtol=0.05)


def test_c51_recovers_a_two_peaked_return():
    env = gym.wrappers.TransformReward(Table([[-1]], [[0]]), lambda _: 4 if np.random.random() < 0.3 else -2)
    model = C51("MlpPolicy", env, lambda left: 1e-3 * left, n_atoms=11, v_min=-5, v_max=5, seed=0).learn(6000)
    assert_allclose(
        model.q_net.outputs(th.tensor([0])).softmax(1).detach()[0], 0.7 * np.eye(11)[3] + 0.3 * np.eye(11)[9], atol=0.03
    )


@pytest.mark.parametrize("scale", [0.1, 200, -200])
def test_the_default_support_fits_small_and_large_returns(scale):
    env = Table([[1, -1], [-1, -1]], scale * np.array([[1, 2], [2, 2]]))
    assert_allclose(C51("MlpPolicy", env, gamma=1, seed=0).learn(10_000).q_values(0), [3 * scale, 2 * scale], rtol=0.05)


def test_double_q_lowers_overestimation():
    def estimate(agent, seed):
        options = {
            "learning_starts": 0,
            "train_freq": 1,
            "batch_size": 8,
            "target_update_interval": 50,
            "buffer_size": 200,
            "learning_rate": 0.1,
            "auto_scale": False,
        }
        model = agent(
            "MlpPolicy",
            "Grid/MaximizationBias-v0",
            gamma=1,
            exploration_final_eps=1,
            policy_kwargs={"net_arch": []},
            seed=seed,
            **options,
        )
        seen = []
        model.learn(1500, lambda *_: seen.append(model.q_values(2)[3]) or True)
        return np.mean(seen[500:])

    single = np.mean(
        [estimate(lambda *args, **kwargs: DoubleDQN(*args, double=False, **kwargs), seed) for seed in range(3)]
    )
    assert -0.1 < np.mean([estimate(DoubleDQN, seed) for seed in range(3)]) < single - 0.1


def test_noise_varies_collection_but_not_evaluation():
    model = quick("NoisyDQN", Noise(), learning_starts=0, learning_rate=0.0, exploration_final_eps=0)
    observations = np.zeros((1, 3), np.float32)
    model.set_env(gym.wrappers.TransformObservation(Noise(), np.zeros_like, VECTOR))
    assert model.learn(100).exploration_rate == 0
    assert len(set(model.replay_buffer.actions[:100].ravel())) > 1
    assert len({model.predict(observations)[0].item() for _ in range(50)}) > 1
    assert len({model.predict(observations, deterministic=True)[0].item() for _ in range(50)}) == 1
    assert_allclose(model.q_net.q_net[2].weight_sigma.detach(), 0.5 / 64**0.5)


@pytest.mark.parametrize(
    ("length", "steps", "expected"), [(None, 2, 1.5 + 0.25 * 2), (2, 9, 1.5 + 0.25 * 2), (None, 9, 1.75 + 0.125 * 3)]
)
def test_prioritized_n_step_targets_at_the_write_head_and_at_a_time_limit(length, steps, expected):
    options = {"n_steps": 3, "gamma": 0.5, "learning_starts": 100, "train_freq": 1, "policy_kwargs": {"net_arch": []}}
    model = quick("PrioritizedDQN", Clock(length, terminates=False), auto_scale=False, **options).learn(steps)
    set_q_table(model.q_net_target, [[0, 0], [1, 1]])  # V is the time.
    assert model._targets(model._online, model._target, model.replay_buffer.windows(np.array([0]), 3)) == [expected]


class Masked(gym.Wrapper):
    """State 0 allows both actions, and the others only the first."""

    def __init__(self, by_method, legal=(True, False), limit=1):
        super().__init__(gym.wrappers.TimeLimit(branching_mdp(), limit))
        self.legal = legal
        if by_method:
            self.action_masks = self._mask

    def _mask(self):
        return np.array(self.legal if self.unwrapped.state else (True, True))

    def _info(self):
        return {} if hasattr(self, "action_masks") else {"action_mask": self._mask()}

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], self._info()

    def step(self, action):
        assert self._mask()[action]
        return *self.env.step(action)[:4], self._info()


@pytest.mark.parametrize("by_method", [False, True])
@pytest.mark.parametrize("limit", [1, 2])
@pytest.mark.parametrize(("name", "double"), [("DoubleDQN", False), ("DoubleDQN", True), ("Retrace", False)])
def test_masks_apply_in_acting_targets_and_behavior_probabilities(name, double, limit, by_method):
    options = {
        "double": double,
        "dueling": False,
        "n_steps": 1,
        "gamma": 1,
        "learning_rate": 0.0,
        "exploration_final_eps": 1,
        "auto_scale": False,
    }
    model = quick(
        name, make_vec_env(lambda: Masked(by_method, limit=limit), 2), policy_kwargs={"net_arch": []}, **options
    )
    for network in (model.q_net, model.q_net_target):
        set_q_table(network, [[0, 0], [1, 100], [1, 100]])
    model.learn(40).learn(40, reset_num_timesteps=False)
    assert all(type(env) is Monitor for env in model.env.envs)
    windows = model.replay_buffer.windows(np.arange(80), 1)
    assert_allclose(model._targets(model._online, model._target, windows), windows.rewards[:, 0] + ~windows.terminated)
    assert_allclose(windows.probabilities[:, 0], np.where(model.replay_buffer.observations_at(windows.slots), 1, 0.5))
    assert model.predict(np.array([1, 1]), deterministic=True, action_masks=[[1, 0], [1, 1]])[0].tolist() == [0, 1]


def test_a_final_mask_is_known_in_subprocesses_too():
    envs = make_vec_env(
        lambda: Masked(by_method=True), 2, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    buffer = quick("DoubleDQN", envs, learning_starts=30).learn(60).replay_buffer
    envs.close()
    cut = np.flatnonzero(~buffer.windows(np.arange(60), 1).terminated)
    assert buffer.storage.n_filled == 64
    assert buffer.masks_at(cut, after=True).tolist() == [[True, False]] * len(cut) != []


def test_the_margin_ignores_masked_actions():
    demonstrations = Demonstrations.collect(lambda _: 0, Masked(by_method=True, limit=9), 1)
    model = quick(
        "DQfD", Masked(by_method=True), demonstrations=demonstrations, dueling=False, policy_kwargs={"net_arch": []}
    )
    set_q_table(model.q_net, [[5, 0], [1, 100], [1, 100]])
    record_logs(model)
    model.train(1, 30)
    assert model.logger.name_to_value["train/margin_loss"] == 0


def test_no_legal_action_is_an_error():
    with pytest.raises(ValueError, match="no legal action"):
        quick("Rainbow", Masked(by_method=True, legal=(False, False), limit=9)).learn(50)
    with pytest.raises(ValueError, match="no legal action"):
        quick("Rainbow", Noise()).predict(VECTOR.sample(), action_masks=[0, 0, 0])


def test_each_env_flips_its_own_coin():
    model = quick("DoubleDQN", Noise(VECTOR, spaces.Discrete(4)))
    model.exploration_rate, observations = 0.4, np.zeros((4000, 3))
    assert np.mean(
        model.predict(observations)[0] == model.predict(observations, deterministic=True)[0]
    ) == pytest.approx(0.7, abs=0.03)


def test_resuming_restarts_neither_exploration_nor_beta(tmp_path):
    model = quick("PrioritizedDQN", Noise(), exploration_fraction=0.9, priority_beta=0.4)
    model.learn(100, At(1))
    assert model.exploration_rate > 0.95
    model.learn(100).save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", Noise()).learn(10_000, At(9), reset_num_timesteps=False)
    assert loaded.exploration_rate == model.exploration_final_eps
    assert loaded.logger.name_to_value["train/priority_beta"] == 1


def test_the_buffer_saves_with_its_priorities_and_serves_other_settings(tmp_path):
    model = quick("Rainbow", make_vec_env(Noise, 4)).learn(80)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = Rainbow.load(tmp_path / "model", Noise(), n_steps=5, gamma=0.5)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert len(set(model.replay_buffer._tree.masses)) > 10
    assert_array_equal(loaded.replay_buffer._tree.masses, model.replay_buffer._tree.masses)
    assert loaded.learn(20, reset_num_timesteps=False).replay_buffer.storage.n_filled == 100
    with pytest.raises(ValueError, match="was filled on the spaces"):
        quick("Rainbow", Clock()).load_replay_buffer(tmp_path / "buffer")


def test_the_target_network_follows_in_env_transitions():
    model = quick("DoubleDQN", make_vec_env(Noise, 4), target_update_interval=16, tau=0.25, learning_starts=1000)
    online, target = np.split(weights(randomize(model)), 2)
    assert_allclose(np.split(weights(model.learn(32)), 2)[1], online + 0.75**2 * (target - online), atol=1e-6)


def test_a_noisy_target_is_noisy_but_not_too_high():
    model, gaps = quick("NoisyDQN", Noise(), learning_rate=0, gamma=1, policy_kwargs={"net_arch": []}), []

    def td_targets(batch):
        exact = batch.rewards.ravel() + batch.discounts.ravel() * batch.next_target_q_values.max(1).values
        gaps.append((batch.targets - exact).mean().item())
        return batch.targets

    model.td_targets = td_targets
    model.learn(2000)
    assert np.std(gaps) > 0.01 * model.value_scale
    assert abs(np.mean(gaps)) < 4 * np.std(gaps) / len(gaps) ** 0.5
