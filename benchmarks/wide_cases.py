"""Inputs that nothing was tuned to, each beside its SB3 counterpart. They look for cliffs, so the target is 1×."""

import io
import subprocess
import sys
import tempfile
from functools import partial

import gymnasium as gym
import numpy as np
import torch

from comparison import Comparison
from deep_cases import A2C, ALL_OFF, DQN, EPOCHS, PPO, REPLAY, ROLLOUT, SMALL, TRPO, build, learning, predicting


def envs_of(make, n_envs=1, normalize=False):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    import tabular_envs  # noqa: F401

    envs = make_vec_env(make, n_envs)
    return VecNormalize(envs) if normalize else envs


def dict_cart():
    env = gym.make("CartPole-v1")
    space = gym.spaces.Dict({key: gym.spaces.Box(-np.inf, np.inf, (2,)) for key in ("cart", "pole")})
    return gym.wrappers.TransformObservation(env, lambda state: {"cart": state[:2], "pole": state[2:]}, space)


def grid(**options):
    return partial(envs_of, lambda: gym.make("Grid/Random-v0", **options))


def case(title, ours, name, peer, unit="steps"):
    return Comparison(f"Wide: {title}", unit, ours, {name: peer}, 1)


def value_based(title, n_steps, **settings):
    settings = SMALL | REPLAY | settings
    return case(
        f"DQN, {title}",
        learning("sb3_ext.Rainbow", n_steps, **ALL_OFF, **settings),
        "SB3",
        learning(DQN, n_steps, **settings),
    )


def natural(title, total, **settings):
    settings = ROLLOUT | {"n_steps": 1024} | settings
    return case(f"NPG, {title}", learning("sb3_ext.NPG", total, **settings), "TRPO", learning(TRPO, total, **settings))


def watched(name, **settings):
    def side():
        from stable_baselines3.common.callbacks import EvalCallback

        folder = tempfile.TemporaryDirectory()
        model = build(name, tensorboard_log=folder.name, **SMALL, **REPLAY, **settings)
        evaluation = EvalCallback(envs_of("CartPole-v1"), eval_freq=500, verbose=0)
        return lambda: folder and model.learn(2000, evaluation, progress_bar=True).num_timesteps

    return side


def saving(name, **settings):
    def side():
        model = build(name, **SMALL, **REPLAY, **settings).learn(200)

        def job():
            for _ in range(20):
                model.save(file := io.BytesIO())
                type(model).load(file, device="cpu")
            return 20

        return job

    return side


def starting(module, agent):
    code = f"from {module} import {agent}; {agent}('MlpPolicy', 'CartPole-v1', learning_starts=0).learn(8)"
    return lambda: lambda: subprocess.run([sys.executable, "-c", code], check=True) and 1


IMAGES = {"env": grid(observation="image"), "policy": "CnnPolicy", "policy_kwargs": {}}
DICT = {"env": partial(envs_of, dict_cart), "policy": "MultiInputPolicy"}
COMPARISONS = [
    value_based("8 envs, replay of 10⁴", 12_000, n_envs=8, buffer_size=10**4),
    value_based("64 envs", 32_000, n_envs=64),
    value_based("layers of 37, 501 and 19", 1600, policy_kwargs={"net_arch": [37, 501, 19]}),
    value_based("layers of 1,024, batch 256", 240, batch_size=256, policy_kwargs={"net_arch": [1024, 1024]}),
    value_based(
        "GELU and AdamW", 1600, policy_kwargs={"activation_fn": torch.nn.GELU, "optimizer_class": torch.optim.AdamW}
    ),
    value_based("SGD, layers of 256", 1600, policy_kwargs={"net_arch": [256, 256], "optimizer_class": torch.optim.SGD}),
    value_based("a custom layer", 1600, policy_kwargs={"net_arch": [256, 256], "activation_fn": torch.nn.Softsign}),
    value_based("2,500 Discrete observations", 1200, env=grid(size=50)),
    value_based("Dict observations", 1600, **DICT),
    value_based("44×44 images", 1000, **IMAGES),
    value_based(
        "VecNormalize, replay of 10⁶", 1600, env=partial(envs_of, "CartPole-v1", normalize=True), buffer_size=10**6
    ),
    case(
        "DQN with `EvalCallback`, TensorBoard and a progress bar",
        watched("sb3_ext.Rainbow", **ALL_OFF),
        "SB3",
        watched(DQN),
    ),
    natural("64 envs", 16_384, n_envs=64, n_steps=32),
    natural("HalfCheetah under VecNormalize", 2048, env=partial(envs_of, "HalfCheetah-v5", normalize=True)),
    natural("44×44 images", 256, n_steps=256, **IMAGES),
    case(
        "ActorCritic, 44×44 images",
        learning("sb3_ext.ActorCritic", 500, n_steps=5, **IMAGES),
        "A2C",
        learning(A2C, 500, **IMAGES),
    ),
    *(
        case(
            f"{agent}, {title}",
            learning(f"sb3_ext.{agent}", total, **settings),
            "A2C",
            learning(A2C, total, **settings),
        )
        for agent, title, total, settings in [
            ("ActorCritic", "64 envs", 32_000, {"n_envs": 64, "n_steps": 5}),
            ("ActorCritic", "Hopper", 1500, {"env": "Hopper-v5", "n_steps": 5}),
            ("REINFORCE", "Hopper, 8 envs", 6000, {"env": "Hopper-v5", "n_envs": 8}),
        ]
    ),
    case(
        "LagrangianPG, Dict observations",
        learning("sb3_ext.LagrangianPG", 2048, **DICT, **EPOCHS),
        "PPO",
        learning(PPO, 2048, **DICT, **EPOCHS),
    ),
    case("`predict` on 256 observations", predicting("sb3_ext.NPG", 256), "A2C", predicting(A2C, 256), "calls"),
    case("save and load", saving("sb3_ext.Rainbow", **ALL_OFF), "SB3", saving(DQN), "rounds"),
    case(
        "import and the first update",
        starting("sb3_ext", "Retrace"),
        "SB3",
        starting("stable_baselines3", "DQN"),
        "seconds",
    ),
]
