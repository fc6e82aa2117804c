"""Time and peak memory of the largest jobs, at two sizes, for the table in docs/performance.md."""

import tempfile
import time
import tracemalloc
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np

import report
from sb3_ext import Demonstrations, DQfD
from sb3_ext.tabular import value_iteration


def measured(job):
    """Timed apart from the memory, since tracing slows it."""
    start = time.perf_counter()
    job()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds:.2f} s, {peak / 1e6:,.0f} MB"


def build_grid(size, _):
    return lambda: gym.make("Grid/Random-v0", size=round(size**0.5), slip=0.2).unwrapped.mdp


def solve_grid(size, folder):
    return lambda: value_iteration(build_grid(size, folder)())


def steps_file(size, path):
    """CartPole's shapes, in episodes of 200 steps."""
    rng = np.random.default_rng(0)
    columns = {"observations": rng.normal(0, 0.1, (size, 4)).astype(np.float32), "actions": rng.integers(2, size=size)}
    columns |= {"rewards": np.ones(size), "terminals": np.arange(size) % 200 == 199}
    if path.suffix == ".csv":
        header = "obs_0,obs_1,obs_2,obs_3,action,reward,terminated"
        np.savetxt(path, np.column_stack(list(columns.values())), "%.7g", ",", header=header, comments="")
        return path
    with h5py.File(path.with_suffix(".h5"), "w") as file:
        file.update(columns)
    if path.suffix == ".npz":
        Demonstrations.load(path.with_suffix(".h5")).save(path)
    return path


def into_dqfd(suffix):
    def prepare(size, folder):
        path = steps_file(size, Path(folder, f"steps{suffix}"))
        return lambda: DQfD("MlpPolicy", "CartPole-v1", demonstrations=path, device="cpu")

    return prepare


JOBS = {
    "Build a slippery grid": (build_grid, "3 s"),
    "Build and solve it": (solve_grid, "1,500 MB"),
    **{
        f"Load `{suffix}` transitions into DQfD's buffer": (into_dqfd(suffix), target)
        for suffix, target in ((".npz", "3 s"), (".h5", "3 s"), (".csv", "1.5 s"))
    },
}

with tempfile.TemporaryDirectory() as scratch:
    rows = []
    for title, (prepare, target) in JOBS.items():
        prepare(1000, scratch)()
        rows.append([title, *(measured(prepare(size, scratch)) for size in (10**5, 10**6)), target])
        print(" | ".join(rows[-1]), flush=True)
report.write_table("performance.md", "scale", ["Job", "10⁵ states or steps", "10⁶", "Target at 10⁶"], rows)
