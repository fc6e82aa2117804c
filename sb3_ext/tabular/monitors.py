"""SB3's `Monitor`, kept in step with the compiled loop and from filling the memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

#: A monitor that the user did not ask for keeps this many episodes, and up to a hundredth more.
RECENT_EPISODES = 100_000


class Tally:
    """Stands for the list of an episode's rewards, of which a `Monitor` reads only the length and the sum."""

    def __init__(self, length: int = 0, total: float = 0.0) -> None:
        self.length, self.total = length, total

    def append(self, reward: float) -> None:
        self.length, self.total = self.length + 1, self.total + reward

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[float]:
        return iter([self.total])


class RecentMonitor(Monitor):
    """Takes the same memory however long the run, or an episode, lasts."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = super().reset(**kwargs)
        self.rewards = Tally()  # type: ignore[assignment]
        self.forget()
        return result

    def forget(self) -> None:
        if len(self.episode_returns) > 1.01 * RECENT_EPISODES:
            for record in (self.episode_returns, self.episode_lengths, self.episode_times):
                del record[:-RECENT_EPISODES]


def keep_recent(given: Any, envs: VecEnv) -> VecEnv:
    """Replace the monitor that SB3 has put around the env that it was `given`, if it has."""
    if (
        envs is not given
        and type(envs) is DummyVecEnv
        and type(added := envs.envs[0]) is Monitor
        and added is not given
    ):
        envs.envs[0] = RecentMonitor(added.env)
    return envs


def record(monitor: Monitor, returns: np.ndarray, lengths: np.ndarray, times: np.ndarray) -> None:
    """:param times: when the episodes ended, by `time.time()`."""
    seconds = times - monitor.t_start
    monitor.episode_returns += returns.tolist()
    monitor.episode_lengths += lengths.tolist()
    monitor.episode_times += seconds.tolist()
    if isinstance(monitor, RecentMonitor):
        monitor.forget()
    if (writer := monitor.results_writer) is not None:
        rows = zip(returns.round(6).tolist(), lengths.tolist(), seconds.round(9).tolist(), strict=True)
        writer.logger.writerows({"r": total, "l": length, "t": moment} for total, length, moment in rows)
        writer.file_handler.flush()
