"""Optuna search spaces. An agent's space is that of its bases, with its own entries on top."""

from typing import Any

from optuna import Trial
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.distributions import CategoricalDistribution as Among

from sb3_ext.common.arguments import argument_names
from sb3_ext.offline.bc import BC
from sb3_ext.offline.offline_dqn import OfflineDQN
from sb3_ext.policy_gradient.a3c.agent import A3C
from sb3_ext.policy_gradient.acer import ACER
from sb3_ext.policy_gradient.actor_critic import ActorCritic
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm
from sb3_ext.policy_gradient.lagrangian import LagrangianPG
from sb3_ext.policy_gradient.npg import NPG
from sb3_ext.policy_gradient.off_policy_reinforce import OffPolicyREINFORCE
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.tabular.dyna import DynaQ
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.planners import Planner
from sb3_ext.value_based.base import ValueBasedAlgorithm
from sb3_ext.value_based.dqfd import DQfD
from sb3_ext.value_based.retrace import Retrace


def _log(low: float, high: float) -> FloatDistribution:
    return FloatDistribution(low, high, log=True)


_DISCOUNT = {"one_minus_gamma": _log(1e-3, 0.1)}
_DEEP = _DISCOUNT | {"learning_rate": _log(1e-4, 1e-2)}
_TRUST = {
    "n_steps": Among([256, 512, 1024, 2048]),
    "target_kl": _log(1e-3, 0.1),
    "gae_lambda": Among([0.8, 0.9, 0.95, 0.98]),
}
_ENTROPY = {"ent_coef": _log(1e-5, 0.05)}
_EPISODES = {"n_episodes": Among([2, 4, 8, 16, 32]), "baseline": Among(["optimal_state", "optimal_timestep", "value"])}
_SHORT_ROLLOUTS = _ENTROPY | {"n_steps": Among([5, 16, 32, 64]), "gae_lambda": Among([0.9, 0.95, 1.0])}

#: The network is left to the YAML: the Zoo would replace all of its `policy_kwargs`.
SPACES: dict[type, dict[str, Any]] = {
    PolicyGradientAlgorithm: _DEEP,
    REINFORCE: _EPISODES,
    OffPolicyREINFORCE: _EPISODES
    | {
        "n_epochs": Among([1, 2, 4]),
        "replay_episodes": Among([4, 10, 30]),
        "max_weight": _log(1, 20),
    },
    NPG: _TRUST | {"cg_damping": _log(1e-3, 1), "n_critic_updates": Among([5, 10, 20])},
    LagrangianPG: _TRUST | {"n_epochs": Among([5, 10, 20]), "dual_learning_rate": _log(1, 100)},
    ActorCritic: _SHORT_ROLLOUTS,
    A3C: _SHORT_ROLLOUTS,
    ACER: _DEEP | _ENTROPY | {"n_steps": Among([8, 20, 40]), "replay_ratio": Among([1, 2, 4, 8])},
    ValueBasedAlgorithm: _DEEP
    | {
        "batch_size": Among([32, 64, 128]),
        "train_freq": Among([1, 2, 4, 8]),
        "target_update_interval": Among([50, 250, 1000, 4000]),
        "n_steps": Among([1, 3, 5, 10]),
        "exploration_fraction": FloatDistribution(0.02, 0.5),
    },
    Retrace: {"n_steps": Among([4, 8, 16]), "retrace_lambda": FloatDistribution(0.7, 1)},
    DQfD: {"n_steps": Among([5, 10, 20]), "margin": _log(0.1, 3), "margin_weight": _log(0.03, 3)},
    OfflineDQN: {"support": _log(0.03, 0.6), "train_freq": Among([1]), "exploration_fraction": Among([None])},
    BC: {"learning_rate": _log(1e-4, 1e-2), "batch_size": Among([32, 64, 128, 256])},
    Planner: _DISCOUNT,
    Learner: _DISCOUNT | {"exploration_fraction": FloatDistribution(0.05, 1), "exploration_final_eps": _log(0.01, 0.3)},
    DynaQ: {"planning_steps": Among([5, 10, 50])},
}


def convert(sampled_params: dict[str, Any]) -> dict[str, Any]:
    """A trial's parameters as an agent's arguments."""
    arguments = dict(sampled_params)
    if "one_minus_gamma" in arguments:
        arguments["gamma"] = 1 - arguments.pop("one_minus_gamma")
    return arguments


def _suggest(trial: Trial, name: str, distribution: BaseDistribution) -> Any:
    if isinstance(distribution, FloatDistribution):
        return trial.suggest_float(name, distribution.low, distribution.high, log=distribution.log)
    assert isinstance(distribution, Among)
    return trial.suggest_categorical(name, distribution.choices)


def sample(agent: type, trial: Trial, *_: Any) -> dict[str, Any]:
    space = {name: values for base in reversed(agent.__mro__) for name, values in SPACES.get(base, {}).items()}
    known = [*argument_names(agent), "one_minus_gamma"] if issubclass(agent, Learner) else space
    return convert({name: _suggest(trial, name, space[name]) for name in space if name in known})
