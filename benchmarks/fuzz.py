"""Feed damaged maps and demonstration files to the readers. Anything but a result or a ValueError is a finding."""

import argparse
import multiprocessing
import os
import random
import shutil
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import datasets
import gymnasium as gym
import h5py
import numpy as np

from sb3_ext import Demonstrations
from sb3_ext.data.transitions import Transitions

ENV = gym.make("CartPole-v1")
TOKENS = [
    b"",
    b"\n",
    b"\r",
    b",",
    b";",
    b'"',
    b"\0",
    b"\xff",
    b"-1",
    b"1e999",
    b"nan",
    b"9" * 30,
    b" ",
    b"\t",
    b"S",
    b"G",
]
TOKENS += [b"null", b"[]", b"{}", b"[", b"]", b"(", b")", "²".encode(), "\ufeff".encode(), "ß".encode()]
ARRAY_DAMAGE = [
    lambda array: array.reshape(-1)[:0],
    lambda array: np.atleast_1d(array)[1:],
    lambda array: array[..., None],
    lambda array: array.T,
    lambda array: np.array(3),
    lambda array: -array.astype(float) - 0.5,
    lambda array: np.full(array.shape, np.nan),
    lambda array: np.full(array.shape, 2**63, np.uint64),
    lambda array: np.zeros((*array.shape[:1], 0)),
    lambda array: np.zeros(array.shape, [("a", "i4"), ("b", "f4")]),
    *(lambda array, kind=kind: array.astype(kind) for kind in ("S3", complex, bool, np.float16, ">f8", np.uint8)),
]


def write_samples(folder):
    """One sound file or folder of each format."""
    demos = Demonstrations.collect(lambda _: 0, ENV, 2, seed=0)
    demos.save(folder / "ours.npz")
    os.environ["MINARI_DATASETS_PATH"] = str(folder)
    demos.to_minari("minari-v0", ENV)
    whole, actions, rewards = (
        [getattr(one, name) for one in demos.episodes] for name in ("observations", "actions", "rewards")
    )
    steps = {"observations": np.concatenate([one[:-1] for one in whole]), "actions": np.concatenate(actions)}
    steps |= {
        "rewards": np.concatenate(rewards),
        "terminals": np.concatenate([one.terminations for one in demos.episodes]),
    }
    with h5py.File(folder / "d4rl.h5", "w") as file:
        file.update(steps)
    header = "obs_0,obs_1,obs_2,obs_3,action,reward,terminated"
    np.savetxt(folder / "table.csv", np.column_stack(list(steps.values())), "%.3g", ",", header=header, comments="")
    flat = {"obs": np.concatenate(whole), "acts": steps["actions"], "rews": steps["rewards"], "terminal": [True, True]}
    np.savez(folder / "imitation.npz", **flat, indices=[len(actions[0])])
    starts = np.roll(steps["terminals"], 1)
    np.savez(folder / "sb2.npz", obs=steps["observations"], actions=steps["actions"], episode_starts=starts)
    columns = {"obs": whole, "acts": actions, "rews": rewards, "terminal": [True, True]}
    datasets.Dataset.from_dict(columns).save_to_disk(folder / "arrow")
    rows = (f'"{state}";{action};1.200,5;[1 1];{end}' for state, action, _, end in zip(*steps.values(), strict=True))
    (folder / "cells.csv").write_text("\n".join(["state;action;reward;action_mask;terminated", *rows]))
    (folder / "maze.map").write_text("4 5\n#####\n#A  #\n# #B\n#####\n")
    (folder / "plain.map").write_text("S..#\n.#H.\nC..G\n")
    (folder / "spaced.map").write_text("S, F, F\nF, H, G\n")
    (folder / "moving.map").write_text("type octile\nheight 3\nwidth 4\nmap\n..@.\n.TW.\n....\n")


def damage_arrays(path, rng):
    with np.load(path) if path.suffix == ".npz" else h5py.File(path) as file:
        arrays = {name: np.array(file[name]) for name in file}
    name = rng.choice(sorted(arrays))
    array = arrays.pop(name)
    if rng.random() < 0.9:
        arrays[rng.choice([name] * 6 + [f"{name}/part", "action_masks"])] = rng.choice(ARRAY_DAMAGE)(array)
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)


def damage(path, rng):
    if path.is_dir():
        path = rng.choice(sorted(one for one in path.rglob("*") if one.is_file()))
    if path.suffix in (".npz", ".h5") and rng.random() < 0.6:
        return damage_arrays(path, rng)
    data = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 1, 2, 5])):
        place = rng.randrange(len(data) + 1)
        if path.suffix in (".csv", ".map", ".json"):
            data[place : place + rng.choice([0, 1, 1, 4, 40])] = rng.choice(TOKENS)
        else:
            data[place : place + 1] = rng.randbytes(1)
    path.write_bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def attempt(sample, seed, scratch):
    """What came of one damaged copy, in a few words."""
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    path = Path((shutil.copytree if sample.is_dir() else shutil.copy)(sample, scratch / sample.name))
    damage(path, random.Random(seed))
    try:
        if path.suffix == ".map":
            places = {"start": (0, 0), "goal": (2, 3)} if path.stem == "moving" else {}
            gym.make("Grid/Custom-v0", map_file=path, **places).reset()
        else:
            Transitions.of(Demonstrations.load(path), ENV.observation_space, ENV.action_space)
    except ValueError:
        return "refused"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"FINDING {type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {str(error)[:60]}"
    return "read"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000, help="damaged copies of each sample")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as samples, tempfile.TemporaryDirectory() as scratch:
        write_samples(Path(samples))
        # In another process, since a library written in C may crash or hang.
        pool = multiprocessing.get_context("fork").Pool(1)
        for sample in sorted(Path(samples).iterdir()):
            counts, first_seeds = Counter(), {}
            for seed in range(options.rounds):
                try:
                    outcome = pool.apply_async(attempt, (sample, seed, Path(scratch, "copy"))).get(10)
                except multiprocessing.TimeoutError:
                    pool.terminate()
                    outcome, pool = "FINDING a crash or a hang", multiprocessing.get_context("fork").Pool(1)
                counts[outcome] += 1
                first_seeds.setdefault(outcome, seed)
            for outcome, count in sorted(counts.items()):
                print(f"{sample.name}: {count} × {outcome} (first at seed {first_seeds[outcome]})", flush=True)
        pool.terminate()


if __name__ == "__main__":
    main()
