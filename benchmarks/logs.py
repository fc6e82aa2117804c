"""Learning from a log, and estimating a return from one, beside d3rlpy.

d3rlpy pins old packages. Install it in an environment of its own, and name that one's Python with `--peer`.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

import report
import runs
import sb3_ext
from sb3_ext.offline.estimates import METHODS
from scripted_logs import LOGGED, make_log
from tasks import FIRST_SEED

AGENTS = ["Logger", "BC", "DQfD", "OfflineDQN", "DiscreteCQL"]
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
    """From the log's own first states, twice over, and with no time limit to speak of."""
    totals, envs = np.zeros(2 * len(log)), [task.make() for _ in range(2 * len(log))]
    playing = {index: env.reset(seed=index % len(log))[0] for index, env in enumerate(envs)}
    for index, env in enumerate(envs):
        env.unwrapped.np_random = np.random.default_rng(FIRST_SEED + index)
    for step in range(500):
        actions = model.predict(np.array(list(playing.values())), deterministic=True)[0] if playing else []
        for index, action in zip(list(playing), actions, strict=True):
            playing[index], reward, terminated, *_ = envs[index].step(action)
            totals[index] += model.gamma**step * reward
            if terminated:
                del playing[index]
    return float(totals.mean())


def estimate(name, methods, peer):
    """Each checkpoint is stored as it arrives."""
    task, log = LOGGED[name.split("/")[0]][0], make_log(*name.split("/"), 0)
    model = sb3_ext.OfflineDQN("MlpPolicy", None, demonstrations=log, seed=0)
    for n_updates in CHECKPOINTS:
        model.learn(n_updates * 128 - model.num_timesteps, reset_num_timesteps=False)
        run = STORE.read().get(key := f"Estimates {name} {n_updates}", {})
        choices = model.predict(np.concatenate([one.observations for one in log]), deterministic=True)[0]
        if run.get("choices") != (checksum := int(choices @ np.arange(len(choices)))):
            run = {"choices": checksum, "truth": discounted_return(model, task, log)}
        for method in methods:
            start, found = time.process_time(), sb3_ext.estimate_return(model, log, method)
            run[method] = [round(one, 2) for one in (found.value, found.low, found.high, time.process_time() - start)]
        STORE.add({key: run})
        if peer and "DiscreteFQE" not in run:
            STORE.add({key: {"DiscreteFQE": run_peer(peer, log, 0, choices)[0]} | STORE.read()[key]})
        print(key, run, flush=True)


def cell(runs_of_log, task):
    if not runs_of_log:
        return ""
    middle = statistics.median(run["return"] for run in runs_of_log)
    if task.name in ("CartPole", "LunarLander"):
        return f"{middle:.0f} ({len(runs_of_log)})"
    low, high = task.baselines["random"], task.baselines["reference"]
    return f"{(middle - low) / (high - low):.2f} ({len(runs_of_log)})"


def estimate_rows(name, checkpoints):
    for method in (*METHODS, "DiscreteFQE"):
        if len(done := [run for run in checkpoints if method in run]) > 1:
            truths, ours = np.array([run["truth"] for run in done]), method in METHODS
            found = np.array([run[method][:3] if ours else [run[method]["value"]] for run in done]).T
            held = f"{((found[1] <= truths) & (truths <= found[2])).sum()}" if ours else ""
            figures = f"{np.abs(found[0] - truths).mean():,.0f}", f"{spearmanr(found[0], truths).statistic:.2f}"
            yield [name, f"`{method}`", str(len(done)), *figures, held]


def write_report():
    groups, page = STORE.grouped(), "algorithms/offline_dqn.md"
    rows = [[name, *(cell(groups[agent, name], LOGGED[name.split("/")[0]][0]) for agent in AGENTS)] for name in LOGS]
    speeds = ([run["updates_a_second"] for name in LOGS for run in groups[agent, name]] for agent in AGENTS[1:])
    rows.append(["Updates a second", "", *(f"{statistics.median(found):,.0f}" if found else "" for found in speeds)])
    report.write_table(page, "logs", ["Log", *AGENTS], rows)
    header = ["Log", "Method", "Checkpoints", "Mean error", "Rank correlation", "Intervals that hold the truth"]
    rows = [row for name in ESTIMATED for row in estimate_rows(name, groups["Estimates", name])]
    report.write_table(page, "estimates", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="*", choices=[*AGENTS, "Estimates"], default=[*AGENTS[:-1], "Estimates"])
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=LOGS)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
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
                        estimate(name, options.methods, options.peer)
                elif options.again or f"{agent} {name} {seed}" not in STORE.read():
                    task, quality = name.split("/")
                    run = learn(agent, LOGGED[task][0], make_log(task, quality, seed), seed, options.peer)
                    STORE.add({f"{agent} {name} {seed}": run | {"return": round(run["return"], 1)}})
                    print(agent, name, seed, run, flush=True)
    write_report()


if __name__ == "__main__":
    main()
