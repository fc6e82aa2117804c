"""The variance of the policy gradient under each baseline, and under each importance estimator, on CartPole."""

import matplotlib.pyplot as plt
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback

from options import parse_options
from sb3_ext import REINFORCE, OffPolicyREINFORCE

options = parse_options(__doc__)
N_EPISODES = 10 if options.quick else 400
trained = REINFORCE("MlpPolicy", "CartPole-v1", baseline="value", seed=0).learn(500 if options.quick else 4000)


def variance(agent, callback=None, **arguments):
    """The logged variance across episodes, at a fixed policy, in the second of two batches."""
    model = agent("MlpPolicy", "CartPole-v1", learning_rate=0.0, n_episodes=N_EPISODES, seed=1, **arguments)
    model.policy.load_state_dict(trained.policy.state_dict())
    return model.learn(1).learn(1, callback).logger.name_to_value["train/gradient_variance"]


class Drift(BaseCallback):
    """Moves the policy away from the one that played the first batch, which is then replayed."""

    def __init__(self, distance):
        super().__init__()
        self.distance = distance

    def _on_training_start(self):
        self.model.policy.action_net.bias.data += torch.tensor([self.distance, -self.distance])

    def _on_step(self):
        return True


figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
baselines = ["none", "mean", "optimal", "optimal_per_parameter", "timestep", "value"]
for offset, reward_to_go in ((-0.2, False), (0.2, True)):
    variances = [variance(REINFORCE, baseline=baseline, reward_to_go=reward_to_go) for baseline in baselines]
    print(
        f"reward_to_go={reward_to_go}:", {name: round(value) for name, value in zip(baselines, variances, strict=True)}
    )
    left.barh(np.arange(6) + offset, variances, 0.4, label="reward to go" if reward_to_go else "total return")
left.set(
    yticks=range(6), yticklabels=baselines, xscale="log", xlabel="variance of one episode's gradient", title="Baselines"
)
left.invert_yaxis()

distances = [0, 0.2] if options.quick else [0, 0.05, 0.1, 0.15, 0.2]
for importance in ("trajectory", "per_decision", "prefix", "one_step"):
    settings = {
        "importance": importance,
        "max_weight": None,
        "n_epochs": 1,
        "replay_episodes": N_EPISODES,
        "baseline": "none",
    }
    right.semilogy(
        distances, [variance(OffPolicyREINFORCE, Drift(far), **settings) for far in distances], "o-", label=importance
    )
right.set(
    xlabel="shift of the logits since half of the episodes were played", title="Importance estimators, no baseline"
)
left.legend()
right.legend()
figure.savefig(options.output / "gradient_variance.png", dpi=100)
