"""SB3's `Monitor`, kept in step with the compiled loop and from filling the memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

#: A monitor that the user did not ask for keeps this many episodes, and up to a hundredth more.
RECENT_EPISODES = 100_000
#: It joins the runs of the compiled loop once it has more than this many.
MAX_RUNS = 4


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


def _listed(column: int) -> Any:
    def read(monitor: "RecentMonitor") -> list:
        for run in monitor.runs:
            for record, numbers in zip(monitor.records, run, strict=True):
                record += numbers.tolist()
        monitor.runs.clear()
        for record in monitor.records if len(monitor.records[2]) > 1.01 * RECENT_EPISODES else ():
            del record[:-RECENT_EPISODES]
        return monitor.records[column]

    return property(read, lambda monitor, record: monitor.records.__setitem__(column, record))


class RecentMonitor(Monitor):
    """Takes the same memory however long the run, or an episode, lasts.

    The compiled loop's episodes wait in `runs` until they are read, since listing them takes as long as playing them.
    """

    episode_returns, episode_lengths, episode_times = map(_listed, range(3))

    def __init__(self, env: Any) -> None:
        self.records: list[list] = [[], [], []]
        self.runs: list[tuple[np.ndarray, ...]] = []
        super().__init__(env)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = super().reset(**kwargs)
        self.rewards = Tally()  # type: ignore[assignment]
        return result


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
    if isinstance(monitor, RecentMonitor):
        runs = monitor.runs
        runs.append((returns.copy(), lengths.copy(), seconds))
        if len(runs) > MAX_RUNS:
            runs[:] = [tuple(np.concatenate(column)[-2 * RECENT_EPISODES :] for column in zip(*runs, strict=True))]
        return
    monitor.episode_returns += returns.tolist()
    monitor.episode_lengths += lengths.tolist()
    monitor.episode_times += seconds.tolist()
    if (writer := monitor.results_writer) is not None:
        rows = zip(returns.round(6).tolist(), lengths.tolist(), seconds.round(9).tolist(), strict=True)
        writer.logger.writerows({"r": total, "l": length, "t": moment} for total, length, moment in rows)
        writer.file_handler.flush()
