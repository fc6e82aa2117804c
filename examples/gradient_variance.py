"""The variance of the policy gradient at a fixed policy, under each baseline and each importance estimator."""

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

from options import parse_options
from sb3_ext import REINFORCE, OffPolicyREINFORCE

options = parse_options(__doc__)
N_EPISODES, N_WARM_UPS, N_BATCHES, N_REPLAYED = (2, 0, 1, 2) if options.quick else (50, 3, 8, 1500)
SETTINGS = {"auto_scale": False, "policy_kwargs": {"net_arch": [32]}, "seed": 0}
KINDS = {
    "constant": ("#0072B2", ["mean", "optimal", "optimal_per_parameter"]),
    "by timestep": ("#E69F00", ["timestep", "optimal_timestep"]),
    "by state": ("#009E73", ["value", "optimal_state"]),
}


def briefly_trained(env):
    """The actor's weights."""
    model = REINFORCE("MlpPolicy", env, 5e-3, 8, baseline="mean", **SETTINGS).learn(1 if options.quick else 4000)
    return {name: weights for name, weights in model.policy.state_dict().items() if "value" not in name}


def variance(model, actor, seed, shift=0.0):
    """In one batch. The actor is put back first, so only the baseline learns, and one seed gives the same episodes."""
    model.policy.load_state_dict(actor, strict=False)
    model.policy.action_net.bias.data[0] += shift
    model.set_random_seed(seed)
    return model.learn(1).logger.name_to_value["train/gradient_variance"]


def with_baseline(env, actor, baseline):
    model = REINFORCE("MlpPolicy", env, 1e-2, N_EPISODES, baseline=baseline, **SETTINGS)
    return np.mean([variance(model, actor, seed) for seed in range(N_WARM_UPS + N_BATCHES)][N_WARM_UPS:])


def with_importance(env, actor, importance, shift):
    arguments = {"importance": importance, "max_weight": None, "n_epochs": 1, "baseline": "none"} | SETTINGS
    model = OffPolicyREINFORCE("MlpPolicy", env, 0.0, N_REPLAYED, replay_episodes=N_REPLAYED, **arguments)
    variance(model, actor, 0, shift)
    return variance(model, actor, 1)


figure = plt.figure(figsize=(7.2, 6.8), layout="constrained")
upper, lower = figure.subfigures(2, height_ratios=[5, 4])
pendulum = gym.make("Pendulum-v1", max_episode_steps=10 if options.quick else 200)
pendulum = gym.wrappers.TransformReward(pendulum, lambda reward: reward / 100)
envs = {"CartPole: episodes end in failure": gym.make("CartPole-v1"), "Pendulum: always 200 steps": pendulum}
for panel, (title, env) in zip(upper.subplots(1, 2, sharey=True), envs.items(), strict=True):
    actor = briefly_trained(env)
    plain = with_baseline(env, actor, "none")
    for kind, (color, names) in KINDS.items():
        shares = [100 * with_baseline(env, actor, name) / plain for name in names]
        print(title, dict(zip(names, np.round(shares, 1).tolist(), strict=True)))
        panel.bar_label(panel.barh(names, shares, color=color, label=kind), fmt=" %.1f")
    panel.set(xlabel="variance, % of that with no baseline", ylim=(6.6, -0.6))
    panel.set_title(title, fontsize=10)
    panel.margins(x=0.2)
upper.legend(*panel.get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False)

# In longer episodes, a sample of this size would miss the rare large weights that make up most of the variance.
env, panel = gym.make("CartPole-v1", max_episode_steps=15), lower.subplots()
actor, shifts = briefly_trained(env), [0, 0.4] if options.quick else [0, 0.2, 0.4, 0.6]
for importance, marker in zip(("trajectory", "per_decision", "prefix", "one_step"), "os^D", strict=True):
    variances = np.array([with_importance(env, actor, importance, shift) for shift in shifts])
    panel.plot(shifts, variances / variances[0], marker=marker, label=importance)
panel.set(xticks=shifts, ylabel="variance, times that on-policy")
panel.set_xlabel("how far one logit was shifted in the policy that played half of the episodes")
panel.set_title("Importance estimators, on CartPole cut at 15 steps", fontsize=10)
panel.legend()
figure.savefig(options.output / "gradient_variance.png", dpi=120)
