"""Writes the files in tests/stored, once for each format version: `python tests/stored_files.py`.

Never write a released version's files again. They stand for what users have on their disks.
"""

from pathlib import Path

import gymnasium as gym
import numpy as np

from helpers import DEEP, FROM_LOGS, TABULAR, quick
from sb3_ext import Demonstrations
from sb3_ext.common.checks import FORMAT_VERSION

ROOT = Path(__file__).with_name("stored")
STATES = np.arange(12)


def make_env():
    return gym.make("Grid/RussellNorvig-v0", max_episode_steps=6)


def behavior_of(model):
    """What must not change: the policy, and all that learning goes on from."""
    found = {"actions": model.predict(STATES, deterministic=True)[0], "steps": model.num_timesteps}
    found["probabilities"] = model.action_probabilities(STATES)
    if hasattr(model, "q_table") or getattr(model, "q_net", None) is not None:
        found["q_values"] = model.q_values(STATES)
    for name, part in model.get_parameters().items():
        tensors = (
            [value for state in part["state"].values() for value in state.values()]
            if "state" in part
            else part.values()
        )
        found[name] = np.array([tensor.double().abs().sum().item() for tensor in tensors])
    return found


def contents_of(buffer):
    windows = buffer.windows(buffer.storage.used_slots(), 3)
    np.random.seed(0)
    slots, weights = buffer.draw(20, 0.5)
    places = {"before": windows.slots, "after": windows.successors}
    observations = {name: buffer.observations_at(where) for name, where in places.items()}
    return windows._asdict() | observations | {"drawn": slots, "weights": weights}


def write(folder):
    folder.mkdir()
    demos = Demonstrations.collect(lambda state: int(state < 4), make_env(), 3, seed=0)
    demos.save(folder / "demonstrations.npz")
    expected = {f"episode {index}": episode.arrays() for index, episode in enumerate(demos)}
    for name in DEEP + TABULAR:
        options = {} if name in TABULAR else {"policy_kwargs": {"net_arch": [4]}}
        options |= {"demonstrations": demos} if name in FROM_LOGS else {}
        options |= {"n_atoms": 5} if name in ("C51", "Rainbow") else {}
        model = quick(name, make_env(), **options, **{"buffer_size": 30} if name == "DQfD" else {}).learn(50)
        model.save(folder / name)
        expected[name] = behavior_of(model)
        if name == "DQfD":
            model.save_replay_buffer(folder / "buffer")
            expected["buffer"] = contents_of(model.replay_buffer)
    flat = {f"{owner}:{key}": value for owner, values in expected.items() for key, value in values.items()}
    np.savez_compressed(folder / "expected.npz", **flat)


if __name__ == "__main__":
    write(ROOT / f"v{FORMAT_VERSION}")
