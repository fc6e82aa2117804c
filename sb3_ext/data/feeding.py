"""The methods that agents which learn from a log share: doing without an env, and counting samples for callbacks."""

from collections.abc import Callable
from typing import Any

from gymnasium import spaces

from sb3_ext.common.agent import Agent
from sb3_ext.common.quiet_callbacks import count_skipped, quiet_steps
from sb3_ext.common.sb3_internals import stand_in
from sb3_ext.data.demonstrations import as_demonstrations
from sb3_ext.data.spaces import can_act, can_observe, implied_action_space, implied_observation_space


def construct(agent: Any, post_init: Callable[[bool], None], builds: bool) -> None:
    """Run a base's `__post_init__` on the env or, if there is none, on the spaces given or implied."""
    given = {name: getattr(agent, name) for name in ("observation_space", "action_space")}
    agent._made_without_env = builds and agent.env is None
    if builds:
        agent.demonstrations = as_demonstrations(agent.demonstrations)
    for name, space in given.items():
        if space is not None and not isinstance(space, spaces.Space):
            raise ValueError(f"{name} must be a Gymnasium space, not {space!r}")
    if agent._made_without_env:
        log, observed, taken = agent.demonstrations, *given.values()
        observed = implied_observation_space(log) if observed is None else observed
        taken = implied_action_space(log, spaces.Box in agent.ACTION_SPACES) if taken is None else taken
        agent.env = stand_in(observed, taken)
    post_init(builds)
    if agent._made_without_env:
        agent.env = None
    for name, space in given.items() if agent.env is not None else ():
        if space is not None and space not in (getattr(agent.env, name), getattr(agent.env.unwrapped, name)):
            raise ValueError(f"{name} is {space}, but the env has {getattr(agent.env, name)}. Leave one of them out.")


def set_env(agent: Any, env: Any, force_reset: bool = True) -> None:
    """As in SB3. A model that was made without an env keeps its spaces, and takes any env that fits them."""
    if not agent._made_without_env:
        return Agent.set_env(agent, env, force_reset)
    env, own = agent._wrap_env(env, agent.verbose), (agent.observation_space, agent.action_space)
    for name, fits in (("observation_space", can_observe), ("action_space", can_act)):
        if not fits(getattr(agent, name), getattr(env, name)):
            raise ValueError(
                f"This model has the {name} {getattr(agent, name)}, and the env has {getattr(env, name)}. A log may "
                f"not show a whole space: give the env's to the model's constructor as {name}=."
            )
    if agent.env is None and agent.seed is not None and agent._env_streams is None:
        env.seed(agent.seed)
    agent.observation_space, agent.action_space, agent.n_envs = env.observation_space, env.action_space, env.num_envs
    Agent.set_env(agent, env, force_reset)
    agent.observation_space, agent.action_space = own
    return None


def count_samples(agent: Any, size: int, callback: Any) -> bool:
    """Add to `num_timesteps`, with a step of the callbacks for every `n_envs`, and log. False if one asks to stop."""
    end, n_envs, going = agent.num_timesteps + size, agent.n_envs, True
    while going and (due := end // n_envs - agent.num_timesteps // n_envs) > 0:
        quiet = int(max(min(quiet_steps(callback, agent.num_timesteps, n_envs), due), 0)) if agent._watched else due
        agent.num_timesteps = (agent.num_timesteps // n_envs + (quiet or 1)) * n_envs
        if quiet:
            count_skipped(callback, quiet, n_envs)
        else:
            going = bool(callback.on_step())
    if going:
        agent.num_timesteps = end
    if agent._log_interval and end == agent._total_timesteps:
        agent._logged = -agent._log_interval  # The last update is always logged.
    agent._log_if_due()
    return going
