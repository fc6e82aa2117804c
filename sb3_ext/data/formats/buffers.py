"""Replay buffers, SB3's and ours."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_ext.common.observations import select
from sb3_ext.data.formats.common import Fields, split_steps


def _sb3_env(buffer: ReplayBuffer, env: int) -> Iterator[Fields]:
    # With optimize_memory_usage, the oldest row's observation was overwritten by the newest one's successor.
    oldest = buffer.pos + buffer.optimize_memory_usage - buffer.buffer_size if buffer.full else 0
    rows = np.arange(oldest, buffer.pos) % buffer.buffer_size, env
    space: Any = buffer.action_space
    actions = buffer.actions[rows].reshape(-1, *space.shape)
    if isinstance(space, spaces.Box):  # SB3 stores them scaled to [−1, 1].
        actions = space.low + 0.5 * (actions + 1) * (space.high - space.low)
    dones, timeouts = buffer.dones[rows] > 0, buffer.timeouts[rows] > 0
    columns = {
        "actions": actions,
        "rewards": buffer.rewards[rows],
        "terminations": dones & ~timeouts,
        "truncations": timeouts,
    }
    reached = None if buffer.optimize_memory_usage else select(buffer.next_observations, rows)
    return split_steps(columns | {"observations": select(buffer.observations, rows), "next_observations": reached})


def read(buffer: ReplayBuffer) -> Iterator[Fields]:
    if not isinstance(buffer, ReplayBuffer):
        raise TypeError(f"Expected a ReplayBuffer, such as model.replay_buffer, not {type(buffer).__name__}")
    if hasattr(buffer, "as_columns"):
        for episode in split_steps(buffer.as_columns()):
            # A buffer holds 1 where it does not know.
            yield episode | {"probabilities": None} if (episode["probabilities"] == 1).all() else episode
    else:
        for env in range(buffer.n_envs):
            yield from _sb3_env(buffer, env)
