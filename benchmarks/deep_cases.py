"""Deep agents beside their peers: the same network, batch and number of updates a step on both sides."""

import importlib
from functools import cache

import gymnasium as gym
import numpy as np

from comparison import Comparison

SMALL = {"batch_size": 32, "train_freq": 4, "gradient_steps": 1, "policy_kwargs": {"net_arch": [64, 64]}}
WIDE = {"batch_size": 64, "train_freq": 256, "gradient_steps": 128, "policy_kwargs": {"net_arch": [256, 256]}}
REPLAY = {"learning_starts": 100, "buffer_size": 100_000, "target_update_interval": 500, "learning_rate": 1e-3}
ALL_OFF = dict.fromkeys(["double", "dueling", "prioritized", "distributional", "noisy"], False) | {"n_steps": 1}
ROLLOUT = {"batch_size": 128, "n_critic_updates": 10, "cg_max_steps": 15}
EPOCHS = {"n_steps": 1024, "batch_size": 128, "n_epochs": 10}


def build(name, env="CartPole-v1", n_envs=1, policy="MlpPolicy", **settings):
    """`name` is module.Class, so that a side imports only its own library."""
    from stable_baselines3.common.env_util import make_vec_env

    module, agent = name.split(".")
    envs = make_vec_env(env, n_envs) if isinstance(env, str) else env()
    kind = getattr(importlib.import_module(module), agent)
    if extra_loss := settings.pop("extra_loss", None):
        kind = type(agent, (kind,), {"extra_loss": extra_loss})
    if agent in ("DQfD", "BC"):
        settings["demonstrations"] = demonstrations()
    return kind(policy, envs, **{"seed": 0, "device": "cpu"} | settings)


@cache
def demonstrations():
    from sb3_ext import Demonstrations

    return Demonstrations.collect(lambda state: int(state[2] + state[3] > 0), "CartPole-v1", 10, seed=0)


def learning(name, steps, *args, **settings):
    def side():
        model = build(name, *args, **settings)
        return lambda: model.learn(steps).num_timesteps

    return side


def sbx_learning(steps, **settings):
    """JAX compiles anew for each model, so the timed call resumes one that has run."""

    def side():
        model = build("sbx.DQN", **settings).learn(1024)
        return lambda: model.learn(steps, reset_num_timesteps=False).num_timesteps - 1024

    return side


def predicting(name, batch=None):
    def side():
        model, observation = build(name), np.zeros(4 if batch is None else (batch, 4), np.float32)
        return lambda: len([model.predict(observation, deterministic=True) for _ in range(3000)])

    return side


def atari(n_envs=1):
    import ale_py
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    gym.register_envs(ale_py)
    return VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", n_envs), 4)


def minatar():
    from minatar.gym import BaseEnv
    from stable_baselines3.common.env_util import make_vec_env

    return make_vec_env(lambda: BaseEnv("breakout", use_minimal_action_set=True))


def tianshou(kind, steps, n_envs=1):
    def side():
        from tianshou_peers import prepare

        return prepare(kind, steps, n_envs)

    return side


def torch_cloning():
    """SB3 has no BC, so this is the usual loop on SB3's own policy, as in the imitation library."""
    import torch

    policy, episodes = build("stable_baselines3.PPO").policy, demonstrations().episodes
    observations = torch.tensor(np.concatenate([episode.observations[:-1] for episode in episodes]))
    actions = torch.tensor(np.concatenate([episode.actions for episode in episodes]))

    def job():
        for rows in torch.randint(len(actions), (1000, 64)):
            policy.optimizer.zero_grad()
            (-policy.get_distribution(observations[rows]).log_prob(actions[rows]).mean()).backward()
            policy.optimizer.step()
        return 64_000

    return job


A2C, DQN, PPO, TRPO = "stable_baselines3.A2C", "stable_baselines3.DQN", "stable_baselines3.PPO", "sb3_contrib.TRPO"
SB3_DQN = {"SB3 DQN": learning(DQN, 4000, **SMALL, **REPLAY)}
SB3_A2C = {"SB3 A2C": learning(A2C, 2500)}
CNN = REPLAY | {"env": atari, "policy": "CnnPolicy", "buffer_size": 10_000, "batch_size": 32, "train_freq": 4}


def on_minatar(name, total, **settings):
    def side():
        from sb3_ext import SmallCNN

        network = {"features_extractor_class": SmallCNN, "net_arch": [128]}
        return learning(name, total, **CNN | {"env": minatar, "policy_kwargs": network}, **settings)()

    return side


def steps(title, ours, peers, target):
    return Comparison(title, "steps", ours, peers, target)


def twins(title, name, totals, target, ours=None, **settings):
    """Our class and SB3's, with the same arguments."""
    peer = {"TRPO": TRPO}.get(name, f"stable_baselines3.{name}")
    own = learning(f"sb3_ext.{name}", totals[0], **settings | (ours or {}))
    return steps(title, own, {"SB3": learning(peer, totals[1], **settings)}, target)


def vector(n_envs):
    return {"env": lambda: gym.make_vec("CartPole-v1", n_envs)}


def conservative(_, batch):
    return (batch.q_values.logsumexp(1, keepdim=True) - batch.q_values.gather(1, batch.actions.view(-1, 1))).mean()


def knapsack():
    from tasks import Knapsack

    return Knapsack()


def with_own_extractor(name, total):
    def side():
        from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
        from torch import nn

        class Residual(BaseFeaturesExtractor):
            def __init__(self, space):
                super().__init__(space, 64)
                self.first, self.second = (nn.Sequential(nn.Linear(size, 64), nn.LayerNorm(64)) for size in (4, 64))

            def forward(self, observations):
                features = self.first(observations).relu()
                return features + self.second(features).relu()

        return learning(name, total, policy_kwargs={"features_extractor_class": Residual})()

    return side


#: RL Zoo's settings for PPO on LunarLander.
LANDER = {"n_envs": 16, "n_steps": 1024, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}
COMPARISONS = [
    twins("PPO, SB3's defaults", "PPO", (40_960, 4096), 12),
    twins("PPO, 16 envs, ours on `gym.make_vec`", "PPO", (65_536, 8192), 5, vector(16), n_envs=16, n_steps=256),
    twins("PPO, HalfCheetah", "PPO", (16_384, 2048), 4, env="HalfCheetah-v5"),
    twins("PPO, LunarLander, the Zoo's settings", "PPO", (49_152, 16_384), 4, env="LunarLander-v3", **LANDER),
    twins("A2C, SB3's defaults", "A2C", (20_000, 2500), 8),
    twins("A2C, 64 envs, ours on `gym.make_vec`", "A2C", (192_000, 32_000), 4, vector(64), n_envs=64),
    twins("TRPO, sb3-contrib's defaults", "TRPO", (40_960, 4096), 7),
    twins("DQN, SB3's defaults", "DQN", (20_000, 4000), 6),
    twins("DQN, 64 envs, ours on `gym.make_vec`", "DQN", (192_000, 32_000), 4, vector(64), n_envs=64),
    steps(
        "PPO, masked knapsack",
        learning("sb3_ext.PPO", 20_480, knapsack),
        {"MaskablePPO": learning("sb3_contrib.MaskablePPO", 2048, knapsack)},
        8,
    ),
    steps(
        "PPO, a user's residual extractor with LayerNorm",
        with_own_extractor("sb3_ext.PPO", 16_384),
        {"SB3": with_own_extractor(PPO, 2048)},
        4,
    ),
    steps(
        "DoubleDQN with an `extra_loss`, 64×64, batch 32",
        learning("sb3_ext.DoubleDQN", 12_000, extra_loss=conservative, **SMALL, **REPLAY),
        SB3_DQN,
        3,
    ),
    steps(
        "REINFORCE, optimal baseline, 4 episodes an update",
        learning("sb3_ext.REINFORCE", 20_000, n_episodes=4),
        {"Tianshou": tianshou("reinforce", 3000), **SB3_A2C},
        {"Tianshou": 10, "SB3 A2C": 8},
    ),
    steps(
        "REINFORCE, 8 envs, 32 episodes an update",
        learning("sb3_ext.REINFORCE", 60_000, n_envs=8, n_episodes=32),
        {
            "Tianshou": tianshou("reinforce", 12_000, 8),
            "TRPO": learning(TRPO, 12_288, n_envs=8, n_steps=256, **ROLLOUT),
        },
        3,
    ),
    steps(
        "NPG, 2,048 steps an update",
        learning("sb3_ext.NPG", 20_480, n_steps=2048, **ROLLOUT),
        {"TRPO": learning(TRPO, 4096, **ROLLOUT), "Tianshou": tianshou("npg", 2048)},
        4,
    ),
    steps(
        "NPG, 8 envs",
        learning("sb3_ext.NPG", 40_960, n_envs=8, n_steps=256, **ROLLOUT),
        {"TRPO": learning(TRPO, 12_288, n_envs=8, n_steps=256, **ROLLOUT), "Tianshou": tianshou("npg", 8192, 8)},
        3,
    ),
    steps("Retrace, window 8, 64×64, batch 32", learning("sb3_ext.Retrace", 12_000, **SMALL, **REPLAY), SB3_DQN, 2),
    steps("DQfD, 64×64, batch 32", learning("sb3_ext.DQfD", 12_000, pretrain_steps=0, **SMALL, **REPLAY), SB3_DQN, 2),
    steps(
        "Rainbow, all off, 64×64, batch 32",
        learning("sb3_ext.Rainbow", 16_000, **ALL_OFF, **SMALL, **REPLAY),
        SB3_DQN | {"SBX": sbx_learning(4000, **SMALL, **REPLAY)},
        3,
    ),
    steps(
        "Rainbow, all off, 256×256, batch 64",
        learning("sb3_ext.Rainbow", 5120, **ALL_OFF, **WIDE, **REPLAY),
        {"SB3 DQN": learning(DQN, 2048, **WIDE, **REPLAY), "SBX": sbx_learning(5120, **WIDE, **REPLAY)},
        {"SB3 DQN": 3, "SBX": 2},
    ),
    steps(
        "Rainbow, all on, 64×64, 51 atoms",
        learning("sb3_ext.Rainbow", 8000, **SMALL, **REPLAY),
        {"Tianshou": tianshou("rainbow", 1200)},
        4,
    ),
    steps(
        "Rainbow, all off, Nature CNN, Atari Breakout",
        learning("sb3_ext.Rainbow", 1000, **ALL_OFF, **CNN),
        {"SB3 DQN": learning(DQN, 1000, **CNN)},
        1.5,
    ),
    steps(
        "Rainbow, all off, `SmallCNN`, MinAtar Breakout",
        on_minatar("sb3_ext.Rainbow", 6000, **ALL_OFF),
        {"SB3 DQN": on_minatar(DQN, 2000)},
        1.5,
    ),
    steps(
        "OffPolicyREINFORCE, each step used 10 times",
        learning("sb3_ext.OffPolicyREINFORCE", 20_000, n_episodes=2, replay_episodes=8, n_epochs=2),
        {"SB3 PPO": learning(PPO, 4096, **EPOCHS)},
        3,
    ),
    steps(
        "LagrangianPG, 10 epochs",
        learning("sb3_ext.LagrangianPG", 16_384, **EPOCHS),
        {"SB3 PPO": learning(PPO, 4096, **EPOCHS)},
        3,
    ),
    steps("ActorCritic, 5 steps an update", learning("sb3_ext.ActorCritic", 12_000, n_steps=5), SB3_A2C, 3),
    steps(
        "ACER, 5 steps an update, no replay", learning("sb3_ext.ACER", 10_000, n_steps=5, replay_ratio=0), SB3_A2C, 3
    ),
    steps("A3C, 1 worker, 5 steps an update", learning("sb3_ext.A3C", 100_000, n_steps=5, n_workers=1), SB3_A2C, 3),
    steps(
        "A3C, 2 workers, 600,000 steps with process start-up",
        learning("sb3_ext.A3C", 600_000, n_workers=2),
        {"1 worker": learning("sb3_ext.A3C", 600_000, n_workers=1)},
        1.7,
    ),
    steps(
        "A3C, the same with `start_method='fork'`",
        learning("sb3_ext.A3C", 600_000, n_workers=2, start_method="fork"),
        {"1 worker": learning("sb3_ext.A3C", 600_000, n_workers=1, start_method="fork")},
        1.7,
    ),
    Comparison("BC, batch 64", "samples", learning("sb3_ext.BC", 320_000), {"SB3's policy": torch_cloning}, 3),
    Comparison("`predict`, DQN family", "calls", predicting("sb3_ext.Retrace"), {"SB3 DQN": predicting(DQN)}, 4),
    Comparison("`predict`, policy gradient", "calls", predicting("sb3_ext.NPG"), {"SB3 PPO": predicting(PPO)}, 4),
]
