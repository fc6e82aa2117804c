"""The variance of the policy gradient under each baseline, and under each importance estimator, on CartPole."""

import matplotlib.pyplot as plt
import numpy as np
import torch

from options import parse_options
from sb3_ext import REINFORCE, OffPolicyREINFORCE

options = parse_options(__doc__)
N_EPISODES = 10 if options.quick else 200
trained = REINFORCE("MlpPolicy", "CartPole-v1", baseline="value", seed=0).learn(500 if options.quick else 4000)


def variance(agent, shift=0.0, **arguments):
    """The logged variance at a fixed policy, in the second of two batches. Its logits were shifted in the first."""
    model = agent("MlpPolicy", "CartPole-v1", learning_rate=0.0, n_episodes=N_EPISODES, seed=1, **arguments)
    for offset in (shift, 0.0):
        model.policy.load_state_dict(trained.policy.state_dict())
        model.policy.action_net.bias.data += torch.tensor([offset, -offset])
        model.learn(1)
    return model.logger.name_to_value["train/gradient_variance"]


figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
baselines = ["none", "mean", "optimal", "optimal_per_parameter", "timestep", "value"]
for offset, reward_to_go in ((-0.2, False), (0.2, True)):
    variances = [variance(REINFORCE, baseline=baseline, reward_to_go=reward_to_go) for baseline in baselines]
    print(
        f"reward_to_go={reward_to_go}:", {name: round(value) for name, value in zip(baselines, variances, strict=True)}
    )
    left.barh(np.arange(6) + offset, variances, 0.4, label="reward to go" if reward_to_go else "total return")
left.set(yticks=range(6), yticklabels=baselines, xlabel="variance of one episode's gradient", title="Baselines")
left.invert_yaxis()
left.ticklabel_format(axis="x", scilimits=(0, 0))

distances = [0, 0.2] if options.quick else [0, 0.05, 0.1, 0.15]
for importance in ("trajectory", "per_decision", "prefix", "one_step"):
    settings = {
        "importance": importance,
        "max_weight": None,
        "n_epochs": 1,
        "replay_episodes": N_EPISODES,
        "baseline": "none",
    }
    right.plot(distances, [variance(OffPolicyREINFORCE, far, **settings) for far in distances], "o-", label=importance)
right.set(
    xlabel="shift of the logits that played half of the episodes",
    ylabel="variance",
    title="Importance estimators, no baseline",
)
left.legend()
right.legend()
figure.savefig(options.output / "gradient_variance.png", dpi=100)
