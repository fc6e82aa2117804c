"""The methods that ACER and the DQN family share: filling the replay buffer, and keeping the scales for what it holds.

Each step is stored with its behaviour probability, its action masks and its true successor.
"""

import io
import warnings
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import load_from_pkl, save_to_pkl
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.checks import (
    FORMAT_VERSION,
    check_clipping,
    check_count,
    check_format,
    check_memory,
    check_number,
    check_observations,
    check_schedule,
    observation_bytes,
)
from sb3_ext.common.files import PathLike, atomic_writer
from sb3_ext.common.lazy import Recipes
from sb3_ext.common.observations import apply
from sb3_ext.networks.units import units_of
from sb3_ext.ops.moments import past_returns
from sb3_ext.replay import foreign
from sb3_ext.replay.buffer import WindowBuffer

UNUSED_HOOKS = {"_sample_action": "predict", "_store_transition": "add in a replay_buffer_class", "_choose": "predict"}
#: At most about this many observations of a buffer set the scales.
PRIMING_SIZE = 20_000


def check_arguments(agent: Any) -> None:
    if agent.learning_rate is not None:
        check_schedule("learning_rate", agent.learning_rate)
    check_count("buffer_size", agent.buffer_size)
    check_number("learning_starts", agent.learning_starts, 0)
    check_count("batch_size", agent.batch_size)
    check_count("gradient_steps", agent.gradient_steps, -1)
    check_count("n_steps", agent.n_steps)
    n_bytes = int(agent.batch_size) * (int(agent.n_steps) * 32 + observation_bytes(agent.observation_space))
    check_memory("A batch of windows", n_bytes, "Lower batch_size or n_steps.")
    check_number("gamma", agent.gamma, 0, 1)
    check_number("tau", agent.tau, 0, 1)
    check_clipping(agent.max_grad_norm)
    agent._convert_train_freq()
    check_count("train_freq", agent.train_freq.frequency)
    if not issubclass(agent.replay_buffer_class or WindowBuffer, ReplayBuffer):
        raise ValueError(
            f"replay_buffer_class must subclass SB3's ReplayBuffer, and {agent.replay_buffer_class} does not"
        )


def make_buffer(agent: Any) -> Any:
    kind, options = agent.replay_buffer_class or WindowBuffer, dict(agent.replay_buffer_kwargs or {})
    if issubclass(kind, HerReplayBuffer):
        if agent.env is None:
            raise ValueError("A model with a HerReplayBuffer needs its env, to work out rewards. Pass env= to load().")
        options["env"] = agent.env
    if not issubclass(kind, WindowBuffer):
        options["optimize_memory_usage"] = getattr(agent, "optimize_memory_usage", False)
    shapes = agent.buffer_size, agent.observation_space, agent.action_space
    buffer = agent.replay_buffer or kind(*shapes, device=agent.device, n_envs=agent.n_envs, **options)
    if not isinstance(buffer, WindowBuffer):
        foreign.check_fit(agent, buffer)
    return buffer


def on_env_reset(agent: Any) -> None:
    if isinstance(buffer := agent.replay_buffer, WindowBuffer):
        buffer.storage.break_episodes()
    elif isinstance(buffer, HerReplayBuffer):
        buffer.env = agent.env  # It works out the rewards, and may be another by now.
        with warnings.catch_warnings(action="ignore"):  # It would advise against what has already happened.
            if buffer.size():
                buffer.truncate_last_trajectory()


def check_final(agent: Any, info: dict[str, Any], now: int) -> None:
    """The networks read even a terminal state."""
    if "terminal_observation" in info:
        check_observations(agent.observation_space, info["terminal_observation"], now)


def step_locals(agent: Any, observations: Any, masks: np.ndarray | None, actions: np.ndarray) -> Recipes:
    return {"buffer_actions": lambda: actions}


def store_step(
    agent: Any, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
) -> None:
    normalizer, observations = agent._vec_normalize_env, agent._last_obs
    if normalizer is not None:
        observations, new_obs = agent._last_original_obs, normalizer.get_original_obs()
        agent._last_original_obs, rewards = new_obs, normalizer.get_original_reward()

    reached = new_obs
    if len(ended := dones.nonzero()[0]):
        reached = apply(np.copy, new_obs)
    for index in ended:
        if (final := infos[index].get("terminal_observation")) is not None:
            final = final if normalizer is None else normalizer.unnormalize_obs(final)
            if isinstance(reached, dict):
                for key, part in reached.items():
                    part[index] = final[key]
            else:
                reached[index] = final

    agent._episode_num += len(ended)
    if not isinstance(agent.replay_buffer, WindowBuffer):
        return agent.replay_buffer.add(observations, reached, actions, rewards, dones, infos)
    masks = keep = None
    if agent._last_masks is not None:
        masks = np.stack([agent._last_masks, agent._stepper.reached_masks], axis=1)
        keep = None if agent.KEEPS_EVERY_STEP else agent._stepper.reached_known
    if (fillers := agent._stepper.fillers) is not None:
        keep = ~fillers if keep is None else keep & ~fillers
    chances = agent._probabilities
    return agent.replay_buffer.add(observations, reached, actions, rewards, dones, infos, chances, masks, keep)


def collect_rollouts(
    agent: Any,
    env: VecEnv,
    callback: BaseCallback,
    train_freq: TrainFreq,
    replay_buffer: Any,
    action_noise: Any = None,
    learning_starts: int = 0,
    log_interval: int | None = None,
) -> RolloutReturn:
    shown = agent._locals
    if agent._watched:
        shown.update(env=env, train_freq=train_freq, replay_buffer=replay_buffer, learning_starts=learning_starts)
    callback.on_rollout_start()
    by_steps, first_episode = train_freq.unit is TrainFrequencyUnit.STEP, agent._episode_num
    n_steps, n_episodes, continue_training, first_step = 0, 0, True, agent.num_timesteps
    while continue_training and (n_steps if by_steps else n_episodes) < train_freq.frequency:
        shown["num_collected_steps"] = n_steps = n_steps + 1
        shown["num_collected_episodes"] = n_episodes
        continue_training = agent._collect_step(callback)
        agent._update_current_progress_remaining(agent.num_timesteps, agent._total_timesteps)
        agent._on_step()
        if agent._episode_num > first_episode + n_episodes:
            n_episodes = agent._episode_num - first_episode
            agent._log_if_due()
    if continue_training:
        callback.on_rollout_end()
    return RolloutReturn(agent.num_timesteps - first_step, n_episodes, continue_training)


def advance(agent: Any, callback: BaseCallback) -> bool:
    options = {"learning_starts": agent.learning_starts, "log_interval": agent._log_interval}
    agent._convert_train_freq()
    rollout = agent.collect_rollouts(agent.env, callback, agent.train_freq, agent.replay_buffer, **options)
    gradient_steps = agent.gradient_steps if agent.gradient_steps >= 0 else rollout.episode_timesteps
    if rollout.continue_training and agent.num_timesteps > agent.learning_starts and gradient_steps:
        renew_scales(agent)
        agent.train(gradient_steps=gradient_steps, batch_size=agent.batch_size)
        agent._count_updates(gradient_steps)
    elif agent._scaler is not None and agent._scaler.n_waiting > PRIMING_SIZE:
        renew_scales(agent)
    return rollout.continue_training


def renew_scales(agent: Any) -> None:
    if (scaler := agent._scaler) is not None and (scaler.is_due or scaler.has_first_reward):
        if scaler.is_blank and agent.replay_buffer.size() * agent.replay_buffer.n_envs > scaler.n_waiting:
            prime_scales(agent)
        scaler.renew(agent.gamma, agent._value_layers())


def prime_scales(agent: Any) -> None:
    """A model that has no scales yet takes them from what was put into its buffer, such as demonstrations."""
    units, buffer, normalizer = units_of(agent.policy), agent.replay_buffer, agent._vec_normalize_env
    if not isinstance(buffer, WindowBuffer):
        return
    if units is not None and units.is_blank and len(slots := buffer.storage.in_order_of_episode()):
        steps = buffer.windows(slots, 1, normalizer)
        returns = past_returns(steps.rewards.astype(float), steps.successors < 0, np.zeros(1), float(agent.gamma))
        units.observe_returns(returns, agent._value_layers())
        for some in np.array_split(slots, -(-len(slots) // PRIMING_SIZE)) if units.keys else ():
            units.observe(buffer.observations_at(some, normalizer))
        if agent._scaler is not None:
            agent._scaler.review()


def save_replay_buffer(agent: Any, path: PathLike | io.BufferedIOBase) -> None:
    """As in SB3, priorities included. A failure part-way leaves an earlier file at `path` whole."""
    with atomic_writer(path, ".pkl") as file:
        save_to_pkl(file, agent.replay_buffer, agent.verbose)


def load_replay_buffer(agent: Any, path: Any, truncate_last_traj: bool = True) -> None:
    """Take over a saved buffer: one of ours, which may come from another number of envs, or one of SB3's."""
    buffer = load_from_pkl(path, agent.verbose)
    if not isinstance(buffer, ReplayBuffer):
        raise ValueError(f"{path} holds a {type(buffer).__name__}, not a replay buffer")
    check_format(str(path), getattr(buffer, "format_version", 1))
    if (buffer.observation_space, buffer.action_space) != (agent.observation_space, agent.action_space):
        raise ValueError(
            f"{path} was filled on the spaces {buffer.observation_space} and {buffer.action_space}, but this "
            f"model has {agent.observation_space} and {agent.action_space}"
        )
    buffer.device = agent.device
    if isinstance(buffer, WindowBuffer):
        buffer.format_version = FORMAT_VERSION
        if truncate_last_traj:
            buffer.storage.break_episodes()
        agent._prepare_buffer(buffer)
    else:
        foreign.check_fit(agent, buffer)
    if isinstance(buffer, HerReplayBuffer):
        buffer.set_env(agent.env)
        if truncate_last_traj:
            buffer.truncate_last_trajectory()
    agent.replay_buffer = buffer
