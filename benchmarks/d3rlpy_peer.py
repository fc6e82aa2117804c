"""d3rlpy's side of logs.py, with its default arguments. It runs in an environment of its own, without sb3-ext.

Usage: d3rlpy_peer.py FOLDER N_UPDATES SEED. It fits `DiscreteFQE` if the folder has `choices.npy`, a policy's action
for each observation of `log.npz`, and otherwise `DiscreteCQL`, whose policy it leaves there.
"""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

folder, n_updates, seed = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(1)
d3rlpy.seed(seed)
log = dict(np.load(folder / "log.npz"))
observations, ends = log["observations"].astype(np.float32), log["episode_lengths"].cumsum()
firsts = np.r_[0, ends[:-1]] + np.arange(len(ends))


def episode(first, end, length):
    """Of an episode that was cut, d3rlpy takes the last row as the final observation alone."""
    terminated, steps = bool(log["terminations"][end - 1]), slice(end - length, end)
    size = length + (not terminated)
    actions, rewards = (np.r_[log[name][steps], 0][:size, None] for name in ("actions", "rewards"))
    return d3rlpy.dataset.Episode(observations[first : first + size], actions, rewards.astype(np.float32), terminated)


def fit(algorithm):
    episodes = list(map(episode, firsts, ends, log["episode_lengths"]))
    dataset = d3rlpy.dataset.ReplayBuffer(d3rlpy.dataset.InfiniteBuffer(), episodes=episodes)
    algorithm.build_with_dataset(dataset)
    start, silent = time.process_time(), d3rlpy.logging.NoopAdapterFactory()
    algorithm.fit(dataset, n_updates, n_updates, logger_adapter=silent, show_progress=False)
    return {"updates_a_second": round(n_updates / (time.process_time() - start))}


if (folder / "choices.npy").exists():
    choices = np.load(folder / "choices.npy")
    table = dict(zip(map(bytes, observations), choices.tolist(), strict=True))
    policy = SimpleNamespace(predict_best_action=lambda x: torch.tensor([table.get(bytes(s), 0) for s in x.numpy()]))
    result = fit(fqe := d3rlpy.ope.DiscreteFQE(SimpleNamespace(impl=policy), d3rlpy.ope.FQEConfig()))
    result["value"] = float(fqe.predict_value(observations[firsts], choices[firsts]).mean())
else:
    result = fit(cql := d3rlpy.algos.DiscreteCQLConfig().create())
    cql.save_policy(str(folder / "policy.pt"))
(folder / "result.json").write_text(json.dumps(result), "utf-8")
