"""Finds the steps on which SB3's own callbacks would do nothing, so that an agent may take them unobserved."""

import math
from typing import Any

from stable_baselines3.common import callbacks as sb3

UNKNOWN = -1


def _behaves_as(callback: sb3.BaseCallback, kind: type[sb3.BaseCallback]) -> bool:
    hooks = "_on_step", "on_step", "update_locals", "update_child_locals"
    return isinstance(callback, kind) and all(
        getattr(getattr(callback, hook), "__func__", None) is getattr(kind, hook) for hook in hooks
    )


def quiet_steps(callback: Any, timestep: int, n_envs: int) -> float:
    """How many of the coming steps `callback` is sure to ignore; `UNKNOWN` unless it is one of SB3's own."""
    if _behaves_as(callback, sb3.CallbackList):
        return min((quiet_steps(child, timestep, n_envs) for child in callback.callbacks), default=math.inf)
    if _behaves_as(callback, sb3.ProgressBarCallback) or (
        _behaves_as(callback, sb3.ConvertCallback) and callback.callback is None
    ):
        return math.inf
    if _behaves_as(callback, sb3.EveryNTimesteps):
        return max(math.ceil((callback.last_time_trigger + callback.n_steps - timestep) / n_envs) - 1, 0)
    for kind, period in ((sb3.EvalCallback, "eval_freq"), (sb3.CheckpointCallback, "save_freq")):
        if _behaves_as(callback, kind):
            return (-callback.n_calls - 1) % getattr(callback, period) if getattr(callback, period) > 0 else math.inf
    return UNKNOWN


def watches_every_step(callback: sb3.BaseCallback) -> bool:
    return quiet_steps(callback, 0, 1) == UNKNOWN


def count_skipped(callback: sb3.BaseCallback, n_steps: int, n_envs: int) -> None:
    """Leave `callback` as if it had been called on that many quiet steps."""
    callback.n_calls += n_steps
    callback.num_timesteps = callback.model.num_timesteps
    if isinstance(callback, sb3.ProgressBarCallback):
        callback.pbar.update(n_steps * n_envs)
    for child in callback.callbacks if isinstance(callback, sb3.CallbackList) else ():
        count_skipped(child, n_steps, n_envs)
