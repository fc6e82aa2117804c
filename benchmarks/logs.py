"""Learning from a log, and estimating a return from one, beside d3rlpy.

d3rlpy pins old packages. Install it in an environment of its own, and name that one's Python with `--peer`.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import runs
import sb3_ext
from scripted_logs import LOGGED, make_log
from tasks import FIRST_SEED

STORE = runs.Store("logs")
LOGS = [
    f"{task}/{quality}" for task in ("CartPole", "LunarLander", "Boiler") for quality in ("expert", "noisy", "mixed")
]
LOGS += ["Boiler/poor", "Inventory/poor"]
ESTIMATED = ["LunarLander/noisy", "Boiler/mixed"]
#: The updates of OfflineDQN after which it is estimated.
CHECKPOINTS = [50, 100, 200, 400, 700, 1000, 2000, 4000, 8000, 15_000]
PEER_UPDATES = 20_000


def run_peer(python, log, seed, choices=None):
    with tempfile.TemporaryDirectory() as name:
        log.save((folder := Path(name)) / "log.npz")
        if choices is not None:
            np.save(folder / "choices.npy", choices)
        script = Path(__file__).with_name("d3rlpy_peer.py")
        subprocess.run([python, script, folder, str(PEER_UPDATES), str(seed)], check=True, stdout=subprocess.DEVNULL)
        policy = torch.jit.load(folder / "policy.pt") if choices is None else None
        return json.loads((folder / "result.json").read_text("utf-8")), policy


def learn(agent, task, log, seed, peer):
    if agent == "Logger":
        return {"return": float(log.returns.mean())}
    if agent == "DiscreteCQL":
        result, policy = run_peer(peer, log, seed)
        return result | {"return": task.mean_return(lambda seen, _: policy(torch.tensor(seen).float()).numpy())}
    model, start = getattr(sb3_ext, agent)("MlpPolicy", None, demonstrations=log, seed=seed), time.process_time()
    model.pretrain() if agent == "DQfD" else model.learn(300_000 if agent == "BC" else 15_000 * 128)
    speed = round(model._n_updates / (time.process_time() - start))
    return {
        "updates_a_second": speed,
        "return": task.mean_return(lambda seen, _: model.predict(seen, deterministic=True)[0]),
    }


def discounted_return(model, task, log):
    """From the log's own first states, five times over, and with no time limit to speak of."""
    totals, envs = np.zeros(5 * len(log)), [task.make() for _ in range(5 * len(log))]
    playing = {index: env.reset(seed=index % len(log))[0] for index, env in enumerate(envs)}
    for index, env in enumerate(envs):
        env.unwrapped.np_random = np.random.default_rng(FIRST_SEED + index)
    for step in range(600):
        actions = model.predict(np.array(list(playing.values())), deterministic=True)[0] if playing else []
        for index, action in zip(list(playing), actions, strict=True):
            playing[index], reward, terminated, *_ = envs[index].step(action)
            totals[index] += model.gamma**step * reward
            if terminated:
                del playing[index]
    return float(totals.mean())


def estimate(name, peer):
    """Each checkpoint is stored as it arrives."""
    task, log = LOGGED[name.split("/")[0]][0], make_log(*name.split("/"), 0)
    model = sb3_ext.OfflineDQN("MlpPolicy", None, demonstrations=log, seed=0)
    for n_updates in CHECKPOINTS:
        model.learn(n_updates * 128 - model.num_timesteps, reset_num_timesteps=False)
        run = STORE.read().get(key := f"Estimates {name} {n_updates}", {})
        choices = model.predict(np.concatenate([one.observations for one in log]), deterministic=True)[0]
        if run.get("choices") != (checksum := int(choices @ np.arange(len(choices)))):
            run = {"choices": checksum, "truth": discounted_return(model, task, log)}
        for method in ("fqe", "importance", "doubly_robust"):
            start, found = time.process_time(), sb3_ext.estimate_return(model, log, method)
            run[method] = [round(one, 2) for one in (found.value, found.low, found.high, time.process_time() - start)]
        if peer and "DiscreteFQE" not in run:
            run["DiscreteFQE"] = run_peer(peer, log, 0, choices)[0]
        STORE.add({key: run})
        print(key, run, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="*", default=["Logger", "BC", "DQfD", "OfflineDQN", "Estimates"])
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer", help="the Python that has d3rlpy, for the agent DiscreteCQL and for Estimates")
    parser.add_argument("--again", action="store_true", help="repeat the runs that are stored")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for seed in range(options.seeds):
        for name in options.logs:
            for agent in options.agents:
                if agent == "Estimates":
                    if name in ESTIMATED and not seed:
                        estimate(name, options.peer)
                elif options.again or f"{agent} {name} {seed}" not in STORE.read():
                    task, quality = name.split("/")
                    run = learn(agent, LOGGED[task][0], make_log(task, quality, seed), seed, options.peer)
                    STORE.add({f"{agent} {name} {seed}": run | {"return": round(run["return"], 1)}})
                    print(agent, name, seed, run, flush=True)


if __name__ == "__main__":
    main()
