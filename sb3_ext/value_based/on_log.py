"""The methods that DQfD and OfflineDQN share: a log in the replay buffer, and updates on it alone."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_ext.common.agent import Agent
from sb3_ext.data.demonstrations import as_demonstrations
from sb3_ext.data.transitions import Transitions
from sb3_ext.replay.buffer import WindowBuffer
from sb3_ext.value_based.base import ValueBasedAlgorithm

#: At most this many held-out steps are scored.
MAX_SCORED = 4096


def _transitions(agent: Any) -> Transitions:
    agent.demonstrations = as_demonstrations(agent.demonstrations)
    if agent.env is not None and agent.env.has_attr("spec") and (spec := agent.env.get_attr("spec", 0)[0]):
        agent._time_limit = spec.max_episode_steps
    episodes = agent.demonstrations.with_time_limit(agent._time_limit)
    return Transitions.of(episodes, agent.observation_space, agent.action_space, use_masks=agent.use_masks)


def _require_log(agent: Any, buffer: WindowBuffer) -> None:
    if not buffer.storage.n_permanent:
        buffer.add_demonstrations(logged := _transitions(agent))
        logged.teach_masks(agent)


def prepare_buffer(agent: Any, buffer: WindowBuffer) -> None:
    ValueBasedAlgorithm._prepare_buffer(agent, buffer)
    if agent.demonstrations is not None:
        _require_log(agent, buffer)


def _held_out_slots(agent: Any) -> np.ndarray:
    """Evenly spaced episodes, since a log may be in order of quality."""
    storage = agent.replay_buffer.storage
    ends = storage.steps["successor"][storage.capacity :] < 0
    n_episodes = int(ends.sum())
    count = min(int(n_episodes * agent.held_out + 0.5), n_episodes - 1)
    chosen = ((np.arange(count) + 0.5) * n_episodes / max(count, 1)).astype(np.int64)
    return storage.capacity + np.isin(ends.cumsum() - ends, chosen).nonzero()[0]


def setup_learn(agent: Any, *arguments: Any) -> tuple[int, BaseCallback]:
    _require_log(agent, agent.replay_buffer)
    if agent._steps_env:
        return ValueBasedAlgorithm._setup_learn(agent, *arguments)
    result = Agent._setup_learn(agent, *arguments)
    agent._prepare_buffer(agent.replay_buffer)
    agent.replay_buffer.withhold(_held_out_slots(agent))
    if agent._vec_normalize_env is not None and not agent._n_updates:
        _transitions(agent).prime(agent._vec_normalize_env)
    return result


def update(agent: Any, batch_size: int) -> None:
    """The target network lags by as many updates as it would in an env."""
    agent.train(1, batch_size)
    agent._count_updates(1)
    a_step = agent.gradient_steps / (agent.train_freq.frequency * agent.n_envs) if agent.gradient_steps > 0 else 1
    if agent._n_updates % max(round(agent.target_update_interval * a_step), 1) == 0:
        agent._sync_target()


def held_out_scores(agent: Any) -> tuple[float, float]:
    """The mean one-step TD loss of the held-out steps, and the share of their actions that the agent would take."""
    if not len(slots := _held_out_slots(agent)):
        return np.nan, np.nan
    buffer, normalizer, scale, loss, agreed = agent.replay_buffer, agent._vec_normalize_env, agent.value_scale, 0.0, 0
    slots = slots[:: -(-len(slots) // MAX_SCORED)]
    for some in np.array_split(slots, -(-len(slots) // 512)):
        windows, observations = buffer.windows(some, 1, normalizer, scale), buffer.observations_at(some, normalizer)
        targets = agent._n_step_targets(agent._online, agent._target, windows, 1)
        loss += agent._td_loss(agent._online(observations), windows, targets)[0].sum()
        masks = buffer.flat_masks_at(some, after=False)
        same = agent._decide(observations, masks, True) == agent._for_env(windows.actions[:, 0])
        agreed += same.reshape(len(some), -1).all(1).sum()
    return float(loss) * scale**agent._head.LOSS_DEGREE / len(slots), int(agreed) / len(slots)


def held_out_loss(agent: Any) -> float:
    """The mean one-step TD loss of the held-out episodes; NaN if there are none."""
    return held_out_scores(agent)[0]


def record_held_out(agent: Any) -> None:
    loss, agreement = held_out_scores(agent)
    if not np.isnan(loss):
        agent.logger.record("eval/held_out_loss", loss)
        agent.logger.record("eval/held_out_agreement", agreement)
