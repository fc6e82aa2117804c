"""An exported policy acts as the model does, under onnxruntime."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import DEEP, quick, randomize
from sb3_ext import A2C, DQN, Demonstrations
from sb3_ext.common.export import Deployed
from sb3_ext.common.masks import choice_sizes
from sb3_ext.common.observations import join
from toy_envs import Noise

MONEY, IMAGE = spaces.Box(5e3, 9e3, (2, 2), np.float64), spaces.Box(0, 255, (36, 36, 3), np.uint8)
MIXED = spaces.Dict(price=MONEY, day=spaces.Discrete(4), flags=spaces.MultiBinary(2))
JOINT, THRUST = spaces.MultiDiscrete([2, 3]), spaces.Box(np.float32([0, -1]), np.float32([900, 1]))
#: Each agent meets another kind of observation or action. The third item says whether the env has masks.
CASES = {
    "PPO": (MIXED, THRUST, False),
    "A2C": (IMAGE, None, False),
    "TRPO": (spaces.Discrete(5), JOINT, True),
    "REINFORCE": (spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(3), True),
    "OffPolicyREINFORCE": (spaces.MultiBinary(4), JOINT, False),
    "NPG": (MONEY, spaces.MultiBinary(3), False),
    "LagrangianPG": (MONEY, spaces.Box(-5, 5, (2, 2)), False),
    "ACER": (MIXED, None, True),
    "Rainbow": (MIXED, JOINT, True),
    "Retrace": (spaces.Discrete(5), None, True),
    "DoubleDQN": (MONEY, JOINT, False),
    "OfflineDQN": (MONEY, None, True),
}


class Masked(gym.Wrapper):
    def action_masks(self):
        return np.concatenate([np.arange(size) != self.env.time % size for size in choice_sizes(self.action_space)])


def run(path, observations, masks=None):
    inputs = observations if isinstance(observations, dict) else {"observation": observations}
    return onnxruntime.InferenceSession(path).run(
        ["action"], inputs | ({} if masks is None else {"action_mask": masks})
    )[0]


@pytest.mark.parametrize("name", DEEP)
def test_the_file_acts_as_the_model(name, tmp_path):
    observation_space, action_space, masked = CASES.get(name, (MONEY, None, False))
    env = Noise(observation_space, action_space)
    policy = (
        "MultiInputPolicy" if observation_space is MIXED else "CnnPolicy" if observation_space is IMAGE else "MlpPolicy"
    )
    options = {}
    if name == "OfflineDQN":
        logger = quick("DQN", Masked(env))
        options["demonstrations"] = Demonstrations.collect(logger, Masked(env), 3)
    model = randomize(quick(name, Masked(env) if masked else env, policy, **options).learn(40), 0.1)
    model.export(tmp_path / "policy")
    sizes = choice_sizes(env.action_space)
    for count in (1, 40):
        observations = join([observation_space.sample() for _ in range(count)])
        masks = (
            np.hstack([np.eye(size)[np.random.randint(size, size=count)] == 0 for size in sizes]) if masked else None
        )
        wanted = model.predict(observations, deterministic=True, action_masks=masks)[0]
        assert_allclose(run(tmp_path / "policy.onnx", observations, masks), wanted, rtol=1e-3, atol=1e-3)


def test_vec_normalize_and_gsde_are_built_in(tmp_path):
    envs = VecNormalize(make_vec_env(lambda: Noise(MONEY, THRUST)))
    model = randomize(quick("PPO", envs, use_sde=True, auto_scale=False).learn(40), 0.1)
    model.export(tmp_path / "policy.onnx")
    observations = np.random.uniform(5e3, 9e3, (9, 2, 2))
    wanted = model.predict(envs.normalize_obs(observations), deterministic=True)[0]
    assert_allclose(run(tmp_path / "policy.onnx", observations), wanted, atol=1e-4)


def test_images_are_taken_as_the_latest_env_gives_them():
    model = quick("A2C", Noise(spaces.Box(0, 255, (3, 36, 36), np.uint8)), "CnnPolicy")
    model.set_env(Noise(IMAGE))
    assert Deployed(model).given == {"observation": IMAGE}


def test_a_policy_that_holds_the_results_of_a_pass_is_exported(tmp_path):
    options = {"use_sde": True, "policy_kwargs": {"squash_output": True}}
    sb3.A2C("MlpPolicy", "Pendulum-v1", **options).learn(10).save(tmp_path / "theirs")
    model, observations = A2C.load(tmp_path / "theirs", device="cpu"), np.float32([[1, 0, 2], [0, 1, -3]])
    model.policy(th.tensor(observations))
    model.export(tmp_path / "policy")
    assert_allclose(
        run(tmp_path / "policy.onnx", observations), model.predict(observations, deterministic=True)[0], 1e-3
    )


def test_an_observation_may_have_the_outputs_name(tmp_path):
    model = randomize(quick("A2C", Noise(spaces.Dict(action=THRUST), THRUST), "MultiInputPolicy"), 0.01)
    model.export(tmp_path / "policy")
    last = np.float32([[3, 1]])
    wanted = model.predict({"action": last}, deterministic=True)[0]
    assert_allclose(run(tmp_path / "policy.onnx", {"observation.action": last}), wanted, 1e-3)


@pytest.mark.parametrize(("trainer", "loader"), [(A2C, A2C), (sb3.A2C, A2C), (DQN, DQN)])
def test_a_model_is_not_exported_without_its_vec_normalize(trainer, loader, tmp_path):
    trainer("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1"))).learn(10).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"env=VecNormalize\.load"):
        loader.load(tmp_path / "model").export(tmp_path / "policy")
