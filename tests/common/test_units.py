"""Units do not matter, and values come out in the env's own."""

import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import sb3_ext
from helpers import DEEP, quick, randomize, weights
from sb3_ext.networks.units import units_of
from toy_envs import Table

ONLINE = [name for name in DEEP if name not in ("BC", "DQfD", "OfflineDQN")]


class Plant(gym.Env):
    """One feature never moves, and another moves late. It notes the actions that it gets, in its own units."""

    def __init__(self, sizes=1.0, shifts=0.0, pay=1.0, thrust=None):
        self.sizes, self.shifts, self.pay, self.thrust, self.actions = sizes, shifts, pay, thrust, []
        self.observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = spaces.Discrete(3) if thrust is None else spaces.Box(0, thrust, (1,))

    def _observe(self):
        self.state = np.float32([*self.np_random.normal(size=2), 3, len(self.actions) > 50])
        return (self.state * self.sizes + self.shifts).astype("f")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        self.actions.append(float(np.ravel(action)[0]) / (self.thrust or 1))
        reward = self.pay * float(self.state[0] * self.actions[-1]) * (len(self.actions) > 25)
        return self._observe(), reward, len(self.actions) % 7 == 0, False, {}


def actions_of(name, **units):
    model = quick(name, env := Plant(**units)).learn(100)
    return model.env.get_attr("actions")[0] if name == "A3C" else env.actions


@pytest.mark.parametrize("name", ONLINE)
def test_other_units_give_the_same_actions(name):
    usual = actions_of(name)
    assert len(usual) >= 100
    assert actions_of(name, sizes=2.0 ** np.array([20, -20, 5, 12]), pay=2.0**-30) == usual
    assert actions_of(name, shifts=np.array([30, -8, 1000, 2]), pay=2.0**30) == usual


@pytest.mark.parametrize("name", ["REINFORCE", "NPG", "ActorCritic", "PPO"])
def test_the_range_of_an_action_does_not_matter(name):
    assert actions_of(name, thrust=4096) == actions_of(name, thrust=1)


@pytest.mark.parametrize("name", ["DoubleDQN", "PrioritizedDQN", "C51", "Retrace"])
def test_q_is_a_mean_in_the_envs_units(name):
    class Lottery(Table):
        def step(self, action):
            return 0, [1e6, 1e7 * (self.np_random.random() < 0.2)][action], True, False, {}

    options = {"policy_kwargs": {"net_arch": [16]}, "batch_size": 128, "buffer_size": 5000, "learning_starts": 2500}
    model = quick(name, Lottery([[-1, -1]], [[0, 0]]), train_freq=1, learning_rate=0.005, **options).learn(3300)
    assert_allclose(model.q_values(0), [1e6, 2e6], rtol=0.25)


@pytest.mark.parametrize("name", ["NPG", "DuelingDQN", "NoisyDQN"])
def test_a_new_scale_leaves_the_values_as_they_were(name):
    model, observations = randomize(quick(name, Plant()).learn(100)), th.randn(5, 4)
    values = model.policy.predict_values if name == "NPG" else model.q_net
    before, scale = values(observations).detach(), model.value_scale
    units_of(model.policy).observe_returns(np.array([500.0]), model._value_layers())
    assert model.value_scale > 10 * scale
    assert_allclose(values(observations).detach(), before, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["PPO", "Retrace"])
def test_the_policy_alone_acts_on_raw_observations(name, tmp_path):
    model = randomize(quick(name, Plant(1e4, 1e6, thrust=900 if name == "PPO" else None)).learn(100), 0.2)
    model.policy.save(tmp_path / "policy")
    observations, alone = np.random.normal(1e6, 1e4, (30, 4)), type(model.policy).load(tmp_path / "policy")
    assert_allclose(*(one.predict(observations, deterministic=True)[0] for one in (alone, model)), rtol=1e-3)


@pytest.mark.parametrize("name", ["REINFORCE", "LagrangianPG", "ActorCritic", "ACER", "DoubleDQN", "Rainbow"])
def test_learning_in_pieces_is_learning_in_one_call(name):
    model = quick(name, Plant())
    for _ in range(4):
        model.learn(32, reset_num_timesteps=False)
    assert_array_equal(weights(quick(name, Plant()).learn(model.num_timesteps)), weights(model))


@pytest.mark.parametrize("name", ["NPG", "Retrace"])
def test_a_resumed_model_draws_new_numbers_unless_it_is_seeded_again(name):
    def resumed(file, **options):
        file.seek(0)
        model = type(first).load(file, env := Plant(), **options).learn(32, reset_num_timesteps=False)
        model.save(file := io.BytesIO())
        return file, (env.actions, env.state.tolist())

    (first := quick(name, Plant()).learn(32)).save(start := io.BytesIO())
    second, seen = resumed(start)
    assert resumed(start)[1] == seen
    assert all(now != then for now, then in zip(resumed(second)[1], seen, strict=True))
    assert resumed(start, seed=5)[1][1] == resumed(second, seed=5)[1][1] != seen[1]


@pytest.mark.parametrize("name", ["REINFORCE", "OffPolicyREINFORCE", "ActorCritic", "A2C", "A3C"])
def test_the_first_layer_starts_nonlinear_unless_the_user_chose_its_weights(name):
    def first_layer(**options):
        layer = getattr(sb3_ext, name)("MlpPolicy", "Pendulum-v1", seed=0, **options).policy.mlp_extractor.policy_net[0]
        return layer.weight.square().sum(1).mean().item(), layer.bias.square().mean().item()

    assert first_layer() == (pytest.approx(1), pytest.approx(1 / 3, abs=0.1))
    for options in ({"auto_scale": False}, {"policy_kwargs": {"ortho_init": True}}):
        assert first_layer(**options) == (pytest.approx(2 * 3 / 64), 0)


@pytest.mark.parametrize("name", ["REINFORCE", "OffPolicyREINFORCE", "ActorCritic", "NPG", "LagrangianPG", "PPO"])
def test_the_shortest_call_learns(name):
    model = quick(name, "CartPole-v1")
    before = model.policy.action_net.weight.clone()
    assert not model.learn(1).policy.action_net.weight.equal(before)


@pytest.mark.parametrize("name", ["Retrace", "DuelingDQN"])
@pytest.mark.parametrize("n_rows", [1, 4, 100])
def test_normalized_layers_give_torchs_values_in_batches_of_any_size(name, n_rows):
    """A few rows go through one compiled call, and many go layer by layer."""
    model = getattr(sb3_ext, name)("MlpPolicy", "Acrobot-v1", learning_starts=20, seed=0, device="cpu").learn(40)
    assert any(type(module) is sb3_ext.NormalizedReLU for module in model.q_net.modules())
    observations = np.random.default_rng(0).normal(size=(n_rows, 6)).astype(np.float32)
    assert_allclose(model.q_values(observations), model.q_net(th.tensor(observations)).detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["DQN", "Retrace"])
def test_a_q_network_of_the_users_size_does_not_extrapolate(name):
    def growth(**policy_kwargs):
        model = getattr(sb3_ext, name)("MlpPolicy", "Acrobot-v1", policy_kwargs=policy_kwargs, seed=0, device="cpu")
        near, far = np.abs(model.q_values(np.float32([[10] * 6, [1000] * 6]))).max(1)
        return far / near

    assert growth() < 2
    assert growth(net_arch=[256, 256]) < 2
    assert growth(net_arch=[256, 256], activation_fn=th.nn.ReLU) > 20
    assert growth(net_arch=[4]) > 20


@pytest.mark.parametrize("scaled", [True, False])
def test_scaling_cannot_be_switched_on_loading(scaled):
    quick("A2C", Plant(), auto_scale=scaled).save(file := io.BytesIO())
    with pytest.raises(ValueError, match="auto_scale cannot change"):
        sb3_ext.A2C.load(file, auto_scale=not scaled)
