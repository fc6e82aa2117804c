"""For `PPO`, `A2C` and `TRPO`: running SB3's own code, where a user's policy or buffer was written for it alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_ext.common.checks import check_finite, check_observations
from sb3_ext.common.observations import select
from sb3_ext.networks.actor_critic import has_own_distribution
from sb3_ext.networks.stock import overridden
from sb3_ext.policy_gradient.rollout import StepBuffer


def reason(agent: Any) -> str | None:
    """What only SB3's own loop would honour, if anything."""
    if agent.TWIN is None:
        return None
    if not isinstance(agent.rollout_buffer, StepBuffer):
        return "rollout_buffer_class"
    if has_own_distribution(agent.policy):
        return "the policy's squash_output or action_dist"
    return " and ".join(agent._actor.bypassed()) or None


def check_nothing_is_lost(agent: Any) -> None:
    if agent.TWIN is None:
        raise ValueError(
            f"{type(agent).__name__} learns only from a rollout_buffer that its own collect_rollouts filled"
        )
    lost = overridden(agent, ["extra_loss", "extra_columns"])
    lost += ["action masks"] * (agent._last_masks is not None)
    lost += ["next-step autoreset"] * getattr(agent.env, "has_filler_steps", False)
    if lost:
        cause = reason(agent) or "collect_rollouts"
        raise ValueError(f"Because of {cause}, SB3's own loop must run, and that cannot be used with {', '.join(lost)}")


class _Checked(VecEnvWrapper):
    """Refuses what our own collector would."""

    def __init__(self, venv: VecEnv, agent: Any) -> None:
        super().__init__(venv)
        self._agent = agent

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        observations, rewards, _, _ = results = self.venv.step_wait()
        check_finite("reward", rewards, now := self._agent.num_timesteps + self.num_envs)
        check_observations(self.observation_space, observations, now)
        return results


def collect_rollouts(agent: Any, env: VecEnv, *arguments: Any) -> bool:
    check_nothing_is_lost(agent)
    agent._waiting = agent._step_pending = True
    finished = OnPolicyAlgorithm.collect_rollouts(agent, _Checked(env, agent), *arguments)
    agent._waiting, agent._step_pending = False, not finished
    return finished


def feed_scales(agent: Any) -> None:
    buffer, scaler = agent.rollout_buffer, agent._scaler
    dones = np.vstack([buffer.episode_starts[1:], agent._last_episode_starts]).astype(bool)
    for step in range(buffer.pos):
        scaler.add(select(buffer.observations, step), buffer.rewards[step].copy(), dones[step])
    if scaler.has_first_reward:
        scaler.renew_returns(agent.gamma, agent._value_layers())


@contextmanager
def in_scaled_units(agent: Any) -> Iterator[None]:
    """SB3's `train` reads values in the env's units. Within this, its loss is ours all the same."""
    buffer, scale, vf_coef = agent.rollout_buffer, agent.value_scale, agent.vf_coef
    buffer.advantages /= scale
    agent.vf_coef = vf_coef / scale**2
    try:
        yield
    finally:
        agent.vf_coef = vf_coef
        buffer.advantages *= scale


def train(agent: Any) -> None:
    check_nothing_is_lost(agent)
    with in_scaled_units(agent):
        agent.TWIN.train(agent)
