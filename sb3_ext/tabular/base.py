"""The methods that `Learner` and `Planner` have in common."""

from typing import Any

import numpy as np
import torch as th

from sb3_ext.common.arguments import check_known
from sb3_ext.common.evaluation import offered_masks
from sb3_ext.networks.stock import overridden
from sb3_ext.tabular.policy import TabularPolicy

#: The count of timesteps of a call of `learn` that is given none.
NO_LIMIT = 2**62


class NotKeptError(AttributeError, ValueError):
    """An `AttributeError` for whatever inspects an agent, and a `ValueError` as every refusal is."""


def policy_from_name(agent: Any, policy_name: str) -> Any:
    if policy_name not in agent.policy_aliases:
        raise ValueError(
            f'Policy {policy_name} unknown: {type(agent).__name__} keeps a table. Pass "TabularPolicy", or for a '
            "network use a deep agent, such as DoubleDQN."
        )
    return agent.policy_aliases[policy_name]


def make_policy(agent: Any, **options: Any) -> TabularPolicy:
    kind = agent.policy_class
    if not issubclass(kind, TabularPolicy):
        raise ValueError(f'{type(agent).__name__} keeps a table and cannot use {kind.__name__}. Pass "TabularPolicy".')
    if kind is TabularPolicy:
        check_known(kind, agent.policy_kwargs, options)
    for name in {"n_estimators", "prescribed"} & agent.policy_kwargs.keys():
        if agent.policy_kwargs[name] != options.get(name):
            raise ValueError(f"{name} follows from the algorithm, and cannot be set in policy_kwargs")
    policy = kind(agent.observation_space, agent.action_space, **options | agent.policy_kwargs)
    check_policy(policy)
    return policy


def check_policy(policy: TabularPolicy) -> None:
    for name in overridden(policy, ("predict", "_predict")):
        raise ValueError(f"A tabular agent never calls its policy's {name}. Override the policy's chances instead.")


def check_device(device: th.device | str) -> None:
    if str(device) not in ("auto", "cpu"):
        raise ValueError(f'Tables live on the CPU, so device must be "cpu" or "auto", not {str(device)!r}')


def has_masks(agent: Any) -> bool:
    return agent.policy.mask_status is not None


def q_values(agent: Any, observation: Any) -> np.ndarray:
    """`[A]` for one observation, `[N, A]` for a batch."""
    states, is_batch = agent.policy.states_of(observation)
    return np.array(agent.policy.q_rows(states)[slice(None) if is_batch else 0])


def as_states(agent: Any, observation: Any) -> tuple[np.ndarray, bool]:
    return agent.policy.states_of(observation)


def masks_for(agent: Any, observation: Any, batch: np.ndarray, given: Any) -> np.ndarray | None:
    if given is None and agent.use_masks:
        given = offered_masks(observation)
    return agent.policy.masks_for(observation, batch, given, agent.use_masks)


def decide(agent: Any, batch: np.ndarray, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
    return agent.policy.decide(batch, masks, None if deterministic else agent._present_epsilon())


def chances(agent: Any, batch: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
    return agent.policy.chances(batch, masks, agent._present_epsilon())
