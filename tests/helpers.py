"""Ways to build, read and steer agents in tests."""

import os

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter, Logger

import sb3_ext
from sb3_ext.policy_gradient.rollout import Rollout
from sb3_ext.studies.names import agents_of

#: `TEST_DEVICE=cuda pytest` puts the deep agents of most tests on a GPU.
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
QUICK_REPLAY = {"learning_starts": 8, "buffer_size": 200, "batch_size": 8, "target_update_interval": 10}
#: Settings that make each agent update within 40 steps.
QUICK = {
    "REINFORCE": {"n_episodes": 2},
    "OffPolicyREINFORCE": {"replay_episodes": 3},
    "LagrangianPG": {"n_steps": 16, "n_epochs": 2, "batch_size": 8},
    "ActorCritic": {"n_steps": 8},
    "PPO": {"n_steps": 16, "n_epochs": 2, "batch_size": 8},
    "A2C": {},
    "TRPO": {"n_steps": 16, "n_critic_updates": 1, "cg_max_steps": 3},
    "A3C": {"n_steps": 8, "n_workers": 1, "start_method": "fork"},
    "ACER": {"n_steps": 4, "learning_starts": 8, "buffer_size": 200, "replay_ratio": 1},
    "BC": {"batch_size": 4},
    "OfflineDQN": {"batch_size": 4, "target_update_interval": 3},
    "NPG": {"n_steps": 16, "n_critic_updates": 1, "cg_max_steps": 3},
    **dict.fromkeys(
        ["Retrace", "Rainbow", "DoubleDQN", "DuelingDQN", "PrioritizedDQN", "C51", "NoisyDQN", "DQN"], QUICK_REPLAY
    ),
    "DQfD": QUICK_REPLAY | {"pretrain_steps": 3},
}
WITHOUT_ENV = ["BC", "OfflineDQN"]
FROM_LOGS = [*WITHOUT_ENV, "DQfD"]

EXPORTED = agents_of("sb3_ext").values()
#: The conformance tests run over these two, so an agent is covered by being exported.
TABULAR = [agent.__name__ for agent in EXPORTED if "TabularPolicy" in agent.policy_aliases]
DEEP = [agent.__name__ for agent in EXPORTED if agent.__name__ not in TABULAR]


def quick(name, env, policy="MlpPolicy", **kwargs):
    policy = "TabularPolicy" if name in TABULAR else policy
    if name in FROM_LOGS and "demonstrations" not in kwargs:
        env.action_space.seed(0)
        kwargs["demonstrations"] = sb3_ext.Demonstrations.collect(lambda _: env.action_space.sample(), env, 2, seed=0)
    return getattr(sb3_ext, name)(policy, env, **({"seed": 0, "device": DEVICE} | QUICK.get(name, {}) | kwargs))


def weights(model):
    return model.policy.parameters_to_vector()


def force_autograd(model):
    """A hook is something that the fast path cannot honour."""
    for module in model.policy.modules():
        module.register_forward_hook(lambda *_: None)
    return model


class Records(KVWriter):
    def __init__(self):
        self.rows = []

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

    def column(self, key):
        return np.array([row[key] for row in self.rows if key in row])


def record_logs(model):
    records = Records()
    model.set_logger(Logger(None, [records]))
    return records


class At(BaseCallback):
    """Calls `action` on one step; by default, stops there."""

    def __init__(self, step, action=lambda: False):
        super().__init__()
        self.step, self.action = step, action

    def _on_step(self):
        return self.n_calls != self.step or self.action()


def rollout_of(paths):
    """Terminated episodes, each a list of (state, action, reward)."""
    states, actions, rewards = map(np.array, zip(*(step for path in paths for step in path), strict=True))
    ends = np.zeros(len(states), bool)
    ends[np.cumsum(list(map(len, paths))) - 1] = True
    return Rollout(states, actions, rewards, ends, np.zeros(0, int), None)


def path_probability(policy, path):
    """Through SB3's own distribution, so that autograd gives an independent gradient."""
    states, actions, _ = zip(*path, strict=True)
    return policy.get_distribution(th.tensor(states)).log_prob(th.tensor(actions)).sum().exp()


def actor_gradient(model, scalar, **kwargs):
    parts = th.autograd.grad(scalar, model._actor.parameters.tensors, **kwargs)
    return th.cat([part.reshape(-1) for part in parts])


def true_gradient(model, env):
    value = sum(path_probability(model.policy, path) * sum(step[2] for step in path) for path in env.paths())
    return actor_gradient(model, value).numpy()


def randomize(model, scale=0.7, seed=1):
    model.policy.load_from_vector(np.random.default_rng(seed).normal(0, scale, len(weights(model))))
    return model


def set_q_table(network, table):
    """For a Q-network with no hidden layer, on Discrete observations."""
    with th.no_grad():
        network.q_net[0].weight.copy_(th.tensor(table, dtype=th.float32).T)
        network.q_net[0].bias.zero_()
