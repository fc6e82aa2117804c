"""Trains one agent on one task, with default arguments, and stores such runs. The suites share this."""

import argparse
import functools
import itertools
import json
import math
import os
import statistics
import tempfile
import time
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from filelock import FileLock
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, EveryNTimesteps
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import report
import sb3_ext

#: The mean and the worst score wanted over the tasks.
TARGETS = (
    dict.fromkeys(["Retrace", "Rainbow", "DoubleDQN", "NPG", "LagrangianPG"], (0.95, 0.85))
    | {"REINFORCE": (0.9, 0.7)}
    | dict.fromkeys(["DuelingDQN", "NoisyDQN", "PrioritizedDQN", "C51", "ACER"], (0.85, 0.5))
    | dict.fromkeys(["ActorCritic", "A3C", "OffPolicyREINFORCE"], (0.85, 0.5))
)
OURS = list(TARGETS)
PEERS = ["SB3-PPO+VecNormalize", "SB3-PPO", "SB3-DQN+VecNormalize", "SB3-DQN"]
FIVE_TIMES_THE_STEPS = {"REINFORCE", "ActorCritic", "A3C", "OffPolicyREINFORCE"}
VALUE_BASED = {"Retrace", "Rainbow", "DoubleDQN", "DuelingDQN", "NoisyDQN", "PrioritizedDQN", "C51"}
#: The shares of the budget at which a curve has a point, before its last. They are closer early, where races are won.
CURVE_SHARES = (0.025, 0.05, 0.1, 0.15, 0.22, 0.3, 0.4, 0.55, 0.75)


def applies(agent, task):
    space = task.env.action_space
    if agent.startswith("SB3-DQN"):
        # SB3's replay fails on Discrete observations under VecNormalize.
        fails = "VecNormalize" in agent and isinstance(task.env.observation_space, spaces.Discrete)
        return isinstance(space, spaces.Discrete) and not task.masked and not fails
    if agent in VALUE_BASED:
        return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    return agent != "ACER" or isinstance(space, spaces.Discrete)


def under_vec_normalize(env):
    space, envs = env.observation_space, DummyVecEnv([lambda: env])
    if isinstance(space, spaces.Dict):
        return VecNormalize(envs, norm_obs_keys=[key for key in space if isinstance(space[key], spaces.Box)])
    return VecNormalize(envs, norm_obs=isinstance(space, spaces.Box))


def build(agent, task, env, seed, arguments):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    if agent in PEERS:
        kind = sb3.DQN if "DQN" in agent else sb3_contrib.MaskablePPO if task.masked else sb3.PPO
        env = under_vec_normalize(env) if "VecNormalize" in agent else env
    else:
        kind = getattr(sb3_ext, agent)
    forked = {"start_method": "fork"} if agent == "A3C" else {}
    return kind(policy, env, **{"seed": seed, "device": "cpu"} | forked | arguments)


def evaluate(model, task):
    normalizer = model.get_vec_normalize_env()

    def act(observations, masks):
        observations = normalizer.normalize_obs(observations) if normalizer else observations
        return model.predict(observations, deterministic=True, **{} if masks is None else {"action_masks": masks})[0]

    # Some envs draw from NumPy's global generator. Each evaluation gets the same draws, and takes none of training's.
    state = np.random.get_state()
    np.random.seed(0)
    result = task.score(act)
    np.random.set_state(state)
    return round(result, 4)


class Curve(BaseCallback):
    """Points of (steps, seconds, score), whose clock stands still during evaluation.

    `trigger` is the callback for `learn`. It is SB3's own, which our agents need not call on every step.
    """

    def __init__(self, task, budget):
        super().__init__()
        self.marks = iter([round(share * budget) for share in CURVE_SHARES] + [100 * budget])
        self.trigger = EveryNTimesteps(next(self.marks), self)
        self.task, self.points, self.start = task, [], time.process_time()

    def add_point(self, model):
        seconds = time.process_time() - self.start
        self.points.append((int(model.num_timesteps), seconds, evaluate(model, self.task)))
        self.start = time.process_time() - seconds

    def _on_step(self):
        self.add_point(self.model)
        self.trigger.n_steps = next(self.marks) - self.model.num_timesteps
        return True


def workers_seconds():
    return os.times().children_user + os.times().children_system


def measure(agent, task, seed, curve=False, make_env=None, **arguments):
    """One run. `make_env` stands in for `task.make` in training. A run with a curve is timed warm."""
    if not applies(agent, task):
        raise ValueError(f"{agent} does not take the actions of {task.name}")
    torch.set_num_threads(1)
    make_env = make_env or task.make
    if curve:
        build(agent, task, make_env(), seed, arguments).learn(1_200)
    budget = task.budget * (5 if agent in FIVE_TIMES_THE_STEPS else 1)
    model = build(agent, task, make_env(), seed, arguments)
    workers_before, recorder = workers_seconds(), Curve(task, budget)
    model.learn(budget, recorder.trigger if curve else None)
    recorder.add_point(model)
    # The time of A3C's workers is known only when they end, so it is spread evenly over the steps.
    a_step = (workers_seconds() - workers_before) / model.num_timesteps
    points = [[steps, round(seconds + steps * a_step, 3), score] for steps, seconds, score in recorder.points]
    return {"score": points[-1][2], "seconds": points[-1][1], "curve": points if curve else None}


def cost_to_reach(runs, level):
    """The median steps and seconds at which the curves of `runs` first reach `level`; infinite if they do not."""
    never = (math.inf, math.inf)
    costs = [next((point for point in run["curve"] if point[2] >= level), never) for run in runs if run["curve"]]
    return tuple(statistics.median(cost[part] for cost in costs) for part in (0, 1)) if costs else None


def median_score(runs):
    return statistics.median(run["score"] for run in runs)


class Store:
    """A file of benchmarks/results with a line for each run, under the key "agent task seed"."""

    def __init__(self, name):
        self.path = report.ROOT / "benchmarks" / "results" / f"{name}.json"

    def read(self):
        return json.loads(self.path.read_text("utf-8")) if self.path.exists() else {}

    def add(self, fresh):
        with FileLock(Path(tempfile.gettempdir()) / f"sb3-ext-{self.path.name}.lock"):
            runs = sorted((self.read() | fresh).items())
            lines = ",\n".join(f"{json.dumps(key)}:{json.dumps(run, separators=(',', ':'))}" for key, run in runs)
            draft = self.path.with_suffix(".draft")
            draft.write_text(f"{{\n{lines}\n}}\n", "utf-8")
            draft.replace(self.path)

    def grouped(self):
        """The runs of each (agent, task)."""
        groups = defaultdict(list)
        for key, run in self.read().items():
            groups[tuple(key.split()[:2])].append(run)
        return groups


def make_parser(description, tasks):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--agents", nargs="+", choices=[*OURS, *PEERS, "ours", "peers"], default=["ours"])
    parser.add_argument("--tasks", nargs="+", choices=list(tasks))
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0; all else is run before the next seed")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--again", action="store_true", help="repeat the runs that are stored")
    parser.add_argument("--report", action="store_true", help="run nothing, and rewrite the tables in docs/results.md")
    return parser


def named_agents(names):
    return [agent for name in names for agent in {"ours": OURS, "peers": PEERS}.get(name, [name])]


def _run_and_store(score, store, key, curve):
    agent, task, seed = key.split()
    try:
        run = score(agent, task, int(seed), curve=curve)
    except Exception:  # Hours of other runs may be waiting.
        print(f"{key} failed\n{traceback.format_exc()}", flush=True)
        return False
    store.add({key: run})
    print(f"{key}: {run['score']:.3f} in {run['seconds']:.1f} s", flush=True)
    return True


def run_missing(score, store, tasks, options, with_curves):
    """Store `score(agent, task, seed, curve=...)` for each run that the options ask for."""
    stored, run = {} if options.again else store.read(), functools.partial(_run_and_store, score, store)
    wanted = {
        f"{agent} {task.name} {seed}": agent in with_curves
        for seed in range(options.seeds)
        for agent in named_agents(options.agents)
        for task in tasks
        if applies(agent, task)
    }
    missing = [
        (key, curve) for key, curve in wanted.items() if key not in stored or (curve and not stored[key]["curve"])
    ]
    if options.jobs == 1:
        done = list(itertools.starmap(run, missing))
    else:  # These workers, unlike those of a multiprocessing.Pool, may start A3C's.
        with ProcessPoolExecutor(options.jobs) as pool:
            done = [future.result() for future in [pool.submit(run, *job) for job in missing]]
    if not all(done):
        raise SystemExit(f"{done.count(False)} of {len(done)} runs failed")
