"""The NumPy path against autograd, and against whatever a user does to the policy."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from helpers import QUICK, force_autograd, quick, randomize, weights
from sb3_ext import SmallCNN
from sb3_ext.common.observations import join
from sb3_ext.networks import numpy_convolution
from sb3_ext.networks.actor_critic import JointTape
from sb3_ext.networks.numpy_network import NumpyNetwork
from sb3_ext.networks.optimizer import is_fused
from sb3_ext.networks.torch_network import TorchNetwork
from sb3_ext.policy_gradient.rollout import Rollout
from toy_envs import IMAGE, MIXED, VECTOR, Noise


def policy_for(space):
    return "MultiInputPolicy" if isinstance(space, spaces.Dict) else "MlpPolicy"


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU])
@pytest.mark.parametrize(
    "space",
    [
        VECTOR,
        spaces.Discrete(5),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(4),
        MIXED,
        spaces.Box(0, 255, (1, 2, 2), np.uint8),
    ],
)
def test_both_paths_give_the_same_outputs_and_derivatives(space, activation):
    options = {"policy_kwargs": {"activation_fn": activation, "net_arch": [7, 5]}}
    model = randomize(quick("NPG", Noise(space, VECTOR), policy_for(space), **options), 0.4)
    observations = join([space.sample() for _ in range(6)])
    rng = np.random.default_rng(0)
    direction, output_gradient = rng.normal(size=model._actor.parameters.size), rng.normal(size=(6, 6))

    def results(kind):
        assert type(model._actor.network) is kind
        tape = model._actor.record(observations)
        return model._actor(observations), tape.outputs, tape.pull_back(output_gradient), tape.push_forward(direction)

    fast = results(NumpyNetwork)
    force_autograd(model)
    for actual, expected in zip(fast, results(TorchNetwork), strict=True):
        assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)


BOARD = spaces.Box(0, 1, (5, 7, 2), bool)
SMALL_CNN = {"features_extractor_class": SmallCNN, "features_extractor_kwargs": {"n_filters": 3}, "net_arch": [6]}


@pytest.mark.parametrize(
    ("space", "options"),
    [
        (spaces.Box(0, 255, (3, 39, 46), np.uint8), {}),
        (spaces.Box(0, 255, (37, 41, 4), np.uint8), {"net_arch": [5]}),
        (spaces.Box(0, 1, (2, 36, 36)), {"normalize_images": False}),
        (spaces.Box(0, 255, (6, 8, 1), np.uint8), SMALL_CNN),
        (BOARD, SMALL_CNN),
    ],
)
def test_convolutions_are_torchs(space, options, monkeypatch):
    monkeypatch.setattr(numpy_convolution, "PATCH_BYTES", 2**17)  # Several chunks, the last one short.
    model = randomize(quick("NPG", Noise(space, VECTOR), "CnnPolicy", policy_kwargs=options), 0.05)
    model.observation_space.seed(0)
    observations, rng = join([model.observation_space.sample() for _ in range(7)]), np.random.default_rng(0)
    direction, output_gradient = rng.normal(0, 0.05, model._actor.parameters.size), rng.normal(size=(7, 6))

    def results(kind):
        assert type(model._actor.network) is type(model._critic) is kind
        tape, joint = (
            model._actor.record(observations),
            JointTape(model._actor, model._critic, observations, None),
        )
        joint.backward(output_gradient, output_gradient[:, 0])
        both = [vector.copy_of_gradient() for vector in joint.vectors]
        return (
            *both,
            model._critic(observations),
            tape.outputs,
            tape.pull_back(output_gradient),
            tape.push_forward(direction),
        )

    fast = results(NumpyNetwork)
    force_autograd(model)
    for actual, expected in zip(fast, results(TorchNetwork), strict=True):
        assert_allclose(actual, expected, atol=5e-5, rtol=1e-3)
    assert_allclose(fast[2], model.policy.predict_values(th.tensor(observations)).detach(), atol=1e-5)


@pytest.mark.parametrize("shape", [(84, 84, 4), (4, 10)])
def test_large_images_and_flat_boards(shape):
    env = Noise(spaces.Box(0, 255, shape, np.uint8))
    if len(shape) == 2:
        with pytest.raises(ValueError, match="SmallCNN needs a board"):
            quick("Retrace", env, policy_kwargs=SMALL_CNN)
        return
    model = quick("Retrace", env, "CnnPolicy")
    observations = join([model.observation_space.sample() for _ in range(2)])
    assert type(model._online) is TorchNetwork
    assert_allclose(model.q_values(observations), model.q_net(th.tensor(observations)).detach(), atol=1e-5)


def test_a_wide_network_never_alternates_between_numpy_and_torch():
    model = quick("Retrace", Noise(), policy_kwargs={"net_arch": [256, 256], "optimizer_class": th.optim.Adagrad})
    assert type(model._online) is type(model._target) is TorchNetwork


@pytest.mark.parametrize("name", ["Rainbow", "ActorCritic", "ACER", "LagrangianPG"])
def test_both_paths_learn_the_same_on_a_board(name):
    fast = quick(name, Noise(BOARD), "CnnPolicy", policy_kwargs=dict(SMALL_CNN)).learn(40)
    general = force_autograd(quick(name, Noise(BOARD), "CnnPolicy", policy_kwargs=dict(SMALL_CNN))).learn(40)
    assert_allclose(weights(fast), weights(general), atol=2e-4)


@pytest.mark.parametrize("name", QUICK)
def test_both_paths_learn_the_same_weights(name):
    fast = quick(name, Noise()).learn(60)
    general = force_autograd(quick(name, Noise()))
    general.policy.optimizer.register_step_post_hook(lambda *_: None)  # torch's own Adam
    assert_allclose(weights(fast), weights(general.learn(60)), atol=2e-4)
    states = [model.policy.optimizer.state_dict()["state"] for model in (fast, general)]
    th.testing.assert_close(*states, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [(kind, {"eps": 1e-5}) for kind in (th.optim.Adam, th.optim.AdamW, th.optim.RMSprop)]
    + [(th.optim.SGD, {"momentum": momentum}) for momentum in (0, 0.9)],
)
@pytest.mark.parametrize("decay", [0, 0.5])
def test_the_fused_step_is_torchs_and_each_goes_on_from_the_others_state(optimizer, settings, decay):
    def trained(*fused):
        options = {"optimizer_class": optimizer, "optimizer_kwargs": {"weight_decay": decay, **settings}}
        model = quick("Retrace", Noise(), learning_rate=0.003, policy_kwargs=options)
        for now in fused:
            with nullcontext() if now else model.policy.optimizer.register_step_post_hook(lambda *_: None):
                assert is_fused(model.policy.optimizer) == now
                model.learn(16, reset_num_timesteps=False)
        return weights(model)

    for fused in (True, True, True), (True, False, True), (False, True, False):
        assert_allclose(trained(*fused), trained(False, False, False), atol=2e-5)


@pytest.mark.parametrize("action_space", [VECTOR, spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)])
@pytest.mark.parametrize("name", ["NPG", "REINFORCE"])
def test_both_paths_learn_the_same_on_other_actions(name, action_space):
    fast = quick(name, Noise(VECTOR, action_space)).learn(30)
    general = force_autograd(quick(name, Noise(VECTOR, action_space))).learn(30)
    assert_allclose(weights(fast), weights(general), atol=2e-4)


class Doubling(nn.Linear):
    def forward(self, inputs):
        return 2 * super().forward(inputs)


@pytest.mark.parametrize(
    "change",
    [
        lambda policy: policy.action_net.bias.data.add_(th.tensor([1.0, 0, 0])),
        lambda policy: policy.load_from_vector(policy.parameters_to_vector() * 3),
        lambda policy: setattr(policy.action_net, "bias", nn.Parameter(th.tensor([1.0, 0, 0]))),
        lambda policy: setattr(policy, "action_net", nn.Linear(64, 3)),
        lambda policy: setattr(policy, "action_net", Doubling(64, 3)),
        lambda policy: setattr(policy.mlp_extractor, "policy_net", nn.Linear(3, 64)),
        lambda policy: policy.mlp_extractor.policy_net.append(nn.Softplus()),
        lambda policy: policy.action_net.register_forward_hook(lambda _, __, output: 100 * output),
        lambda policy: policy.features_extractor.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
    ],
)
def test_acting_follows_changes_to_the_policy(change):
    model, observation = quick("NPG", Noise()), np.ones((1, 3), np.float32)
    before = model.action_probabilities(observation)
    change(model.policy)
    expected = model.policy.get_distribution(th.tensor(observation)).distribution.probs.detach()
    assert_allclose(model.action_probabilities(observation), expected, atol=1e-6)
    assert np.abs(before - expected.numpy()).max() > 1e-4


@pytest.mark.parametrize("name", QUICK)
def test_frozen_weights_stay_and_the_rest_learn(name):
    model = quick(name, Noise()).learn(20)
    frozen, before = next(model.policy.parameters()).requires_grad_(False), weights(model)
    kept = frozen.clone()
    model.learn(40)
    assert th.equal(frozen, kept)
    assert not np.array_equal(weights(model), before)


@pytest.mark.parametrize("name", QUICK)
def test_a_copy_learns_on_its_own_weights(name):
    model = quick(name, Noise()).learn(20)
    twin, before = copy.deepcopy(model), weights(model)
    twin.learn(40)
    assert np.array_equal(weights(model), before)
    assert not np.array_equal(weights(twin), before)


class Normalized(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.layers = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5))

    def forward(self, observations):
        return self.layers(observations)


@pytest.mark.parametrize("name", QUICK)
def test_batch_norm_learns_in_updates_and_not_in_predictions(name):
    model = quick(name, Noise(), policy_kwargs={"features_extractor_class": Normalized}).learn(60)
    means = [module.running_mean for module in model.policy.modules() if isinstance(module, nn.BatchNorm1d)]
    assert all(mean.any() for mean in means)
    before, observations = th.cat(means), np.ones((4, 3), np.float32)
    assert np.array_equal(model.action_probabilities(observations), model.action_probabilities(observations))
    assert th.equal(th.cat(means), before)


def test_the_critic_leaves_shared_features_to_the_actor():
    model = quick("NPG", Noise(IMAGE), "CnnPolicy", learning_rate=0.1)
    model.learn(0)
    observations = np.stack([model.observation_space.sample() for _ in range(4)])
    policy, values = model.action_probabilities(observations), model._critic(observations)
    model._fit_critic(Rollout(observations, *[None] * 5), np.full(4, 5.0), 2, 4)
    assert np.array_equal(model.action_probabilities(observations), policy)
    assert not np.allclose(model._critic(observations), values)
