"""Generalized state-dependent exploration (Raffin et al. 2021): noise that is a random linear map of the features."""

from typing import Any

import torch as th
from gymnasium import spaces

from sb3_ext.common.checks import check_count

#: For NPG and TRPO. The noise adds up over the features, and at SB3's 0 damping swamps the Fisher matrix.
NATURAL_LOG_STD_INIT = -1.0


def check_arguments(agent: Any) -> None:
    check_count("sde_sample_freq", agent.sde_sample_freq, -1)
    if agent.use_sde and not isinstance(agent.action_space, spaces.Box):
        raise ValueError(f"use_sde needs Box actions, not {agent.action_space}")


def policy_options(agent: Any) -> dict[str, Any]:
    """SB3 always passes `use_sde`, and a policy that was written for SB3 may insist on that."""
    is_ours = agent.policy_class.__module__.startswith(("sb3_ext.", "stable_baselines3."))
    if agent.use_sde and agent.auto_scale and is_ours and hasattr(agent, "cg_damping"):
        return {"use_sde": True, "log_std_init": NATURAL_LOG_STD_INIT}
    return {"use_sde": agent.use_sde} if agent.use_sde or agent.TWIN else {}


def draw_noise(agent: Any, step: int = 0) -> None:
    """If that is due at this step of a rollout."""
    if agent.use_sde and (step == 0 or (agent.sde_sample_freq > 0 and step % agent.sde_sample_freq == 0)):
        with th.no_grad():
            agent.policy.reset_noise(agent.n_envs)
