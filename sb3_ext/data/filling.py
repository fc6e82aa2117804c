"""Putting a log into an agent's replay buffer, as if the agent had taken its steps."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_ext.common.observations import select
from sb3_ext.data.transitions import Transitions


def _behavior(data: Transitions, n_actions: int) -> np.ndarray:
    """`[N, A]`: a log has the chance of the taken action only, so the other legal ones share the rest evenly."""
    taken = data.actions[:, None] == np.arange(n_actions)
    others = ~taken if data.masks is None else ~taken & data.masks[:, 0]
    chances = data.chances[:, None]
    return np.where(taken, chances, others * np.maximum(1 - chances, 0) / np.maximum(others.sum(1, keepdims=True), 1))


def fill(model: Any, log: Any) -> None:
    if (buffer := getattr(model, "replay_buffer", None)) is None:
        raise ValueError(f"{type(model).__name__} has no replay buffer to fill")
    is_ours, space = hasattr(buffer, "storage"), model.action_space
    data = Transitions.of(log, model.observation_space, space, is_ours and model.use_masks)
    rewards, reached, size, n_envs = data.rewards, data.reached, len(data.actions), buffer.n_envs
    if (n_rows := -(-size // n_envs)) > buffer.buffer_size:
        room = buffer.buffer_size * n_envs
        raise ValueError(f"The log has {size:,} steps, and the buffer holds {room:,}. Raise buffer_size.")
    actions = (
        model.policy.scale_action(data.actions.clip(space.low, space.high))
        if isinstance(space, spaces.Box)
        else data.actions
    )
    dones, terminated = np.zeros((2, size), bool)
    dones[data.ends], terminated[data.ends] = True, data.terminated
    chances = _behavior(data, space.n) if getattr(model, "NEEDS_BEHAVIOR", False) else data.chances
    if (normalizer := model.get_vec_normalize_env()) is not None and not model.num_timesteps:
        data.prime(normalizer)
    data.teach_masks(model)
    cuts = getattr(buffer, "handle_timeout_termination", False)
    if cuts and not is_ours and buffer.size():  # SB3's n-step returns would run on into the log.
        running = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1

    # Each env gets a stretch of the log. SB3's buffers take whole rows, so there the last repeats a few first steps.
    for row, places in enumerate(np.arange(n_rows * n_envs).reshape(n_envs, n_rows).T):
        rows = places % size
        done = dones[rows] | (cuts and row == n_rows - 1)
        infos = [{"TimeLimit.truncated": cut} for cut in (done & ~terminated[rows]).tolist()]
        ours = (chances[rows], None if data.masks is None else data.masks[rows], places < size) if is_ours else ()
        buffer.add(
            select(data.observations, rows), select(reached, rows), actions[rows], rewards[rows], done, infos, *ours
        )
