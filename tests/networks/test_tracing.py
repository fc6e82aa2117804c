"""A user's own network takes the fast path if all that it does is known, and autograd otherwise."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional

from helpers import force_autograd, quick, weights
from sb3_ext.networks.numpy_network import NumpyNetwork
from toy_envs import VECTOR, Noise

MIXED = spaces.Dict(grid=spaces.Box(0, 9, (2, 2)), day=spaces.Discrete(4))
CALLS = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.gain = nn.Linear(6, 6), nn.LayerNorm(6), 0.5

    def forward(self, inputs):
        return self.norm(inputs + self.gain * functional.gelu(self.inner(inputs)))


class Residual(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.first, self.blocks = nn.Linear(3, 6), nn.ModuleList([Block(), Block()])

    def forward(self, observations):
        features = functional.leaky_relu(self.first(observations.view(observations.size(0), -1)), 0.2)
        features = features + th.relu(features)[:, :6]
        for block in self.blocks:
            features = block(features)
        return th.cat([features.reshape(features.shape[0], -1), observations[..., 1:] / 2], dim=1)


class ByKey(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        parts = {key: nn.Sequential(nn.Flatten(), nn.Linear(4, 3), nn.Tanh()) for key in ("grid", "day")}
        self.extractors = nn.ModuleDict(parts)

    def forward(self, observations):
        return th.cat([extractor(observations[key]) for key, extractor in self.extractors.items()], dim=1)


class Trunk(nn.Module):
    latent_dim_pi = latent_dim_vf = 6

    def __init__(self):
        super().__init__()
        self.actor, self.critic = (nn.Sequential(nn.Linear(3, 6), Block()) for _ in range(2))

    def forward(self, features):
        return self.forward_actor(features), self.forward_critic(features)

    def forward_actor(self, features):
        return self.actor(features)

    def forward_critic(self, features):
        return self.critic(features).tanh()


class OwnTrunk(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = Trunk()


def is_fast(model):
    return isinstance(model._online if hasattr(model, "_online") else model._actor.network, NumpyNetwork)


def with_extractor(name, kind, space=VECTOR):
    options = {"features_extractor_class": kind, "net_arch": [5]}
    return quick(name, Noise(space), "MultiInputPolicy" if space is MIXED else "MlpPolicy", policy_kwargs=options)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda name=name: with_extractor(name, Residual) for name in ("PPO", "NPG", "REINFORCE", "Rainbow")),
        *(lambda name=name: with_extractor(name, ByKey, MIXED) for name in ("A2C", "TRPO", "DQN")),
        lambda: quick("PPO", Noise(), OwnTrunk),
    ],
)
def test_known_operations_learn_as_under_autograd(make):
    fast, general = make().learn(48), force_autograd(make()).learn(48)
    assert is_fast(fast)
    assert not is_fast(general)
    assert_allclose(weights(fast), weights(general), atol=1e-3)


def test_a_changed_setting_takes_effect_at_once():
    model, observations = with_extractor("DQN", Residual).learn(20), np.ones((1, 3), "f")
    model.q_net.features_extractor.blocks[0].gain = 30.0
    assert_allclose(model.q_values(observations), model.q_net(th.tensor(observations)).detach(), atol=1e-5)


class Counting(Residual):
    def forward(self, observations):
        CALLS.append(1)
        return Residual.forward(self, observations)


class Plain(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)
        self.layer, self.seen = nn.Linear(3, 3), []


class Remembering(Plain):
    def forward(self, observations):
        self.seen.append(1)
        return self.layer(observations)


class Moody(Plain):
    def forward(self, observations):
        return self.layer(observations) * (2 if self.training else 1)


class Twice(Plain):
    def forward(self, observations):
        return self.layer(self.layer(observations))


class Aliased(Plain):
    def forward(self, observations):
        kept = changed = self.layer(observations)
        changed += observations
        return kept + changed


class Wavy(Plain):
    def forward(self, observations):
        return self.layer(observations).sin()


class Sized(Plain):
    def forward(self, observations):
        return self.layer(observations) * observations.size(0)


class Regrouped(Plain):
    def forward(self, observations):
        return th.cat([self.layer(observations).view(-1, 1)[:, :1].view(-1, 3)[:, :2], observations[:, :1]], 1)


class WithSpare(Plain):
    def __init__(self, space):
        super().__init__(space)
        self.spare = nn.Linear(3, 1)

    def forward(self, observations):
        return self.layer(observations)


@pytest.mark.parametrize("name", ["PPO", "NPG", "REINFORCE", "DQN"])
@pytest.mark.parametrize("kind", [WithSpare, Regrouped])
def test_a_layer_that_forward_leaves_out_and_passing_shapes_change_nothing(name, kind):
    plain, general = with_extractor(name, kind).learn(48), force_autograd(with_extractor(name, kind)).learn(48)
    assert_allclose(weights(plain), weights(general), atol=1e-3)


@pytest.mark.parametrize("kind", [Counting, Remembering, Moody, Twice, Aliased, Wavy, Sized])
def test_anything_else_runs_in_torch(kind):
    assert not is_fast(with_extractor("DQN", kind).learn(20))
