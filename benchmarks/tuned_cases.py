"""Tuned agents beside SB3's, all trained by `sb3-ext train`."""

import io
import shlex
import tempfile
import time
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import report
from learning_cases import CAR, CART, LANDER, PENDULUM, Case, n_test_episodes
from sb3_ext import zoo
from sb3_ext.studies.names import agent_named

PEERS = "--conf-file benchmarks/peers.yml"


def score_and_seconds(arguments, seed):
    algo, env_id = arguments[1], arguments[3]
    with tempfile.TemporaryDirectory() as folder, chdir(report.ROOT), redirect_stdout(io.StringIO()):
        start = time.process_time()
        zoo.train([*arguments, *f"--seed {seed} --eval-freq -1 --verbose 0 --device cpu".split(), "-f", folder])
        seconds = time.process_time() - start
        model = agent_named(algo).load(next(Path(folder).rglob("*.zip")), device="cpu")
        envs = make_vec_env(env_id, 10, seed=10_000 + 10 * seed)
        for statistics in Path(folder).rglob("vecnormalize.pkl"):
            envs = VecNormalize.load(statistics, envs)
            envs.training = envs.norm_reward = False
    return evaluate_policy(model, envs, n_test_episodes(env_id))[0], seconds


def tuned(algo, env_id, n_steps, target=None, options="", n_seeds=5):
    command = f"--algo {algo} --env {env_id} -n {n_steps} {options}".strip()
    return {f"`{command}`": Case(partial(score_and_seconds, shlex.split(command)), target, n_seeds)}


CASES = {}
for env_id, n_steps, target in [
    (CART, 25_000, 500),
    ("Acrobot-v1", 50_000, -80),
    (CAR, 60_000, -110),
    (LANDER, 100_000, 200),
]:
    CASES |= tuned("rainbow", env_id, n_steps, target) | tuned("retrace", env_id, n_steps, target)
    CASES |= tuned("dqn", env_id, n_steps)
CASES |= tuned("rainbow", "MinAtar/Breakout-v1", 10**6, 11, n_seeds=3)
CASES |= tuned("dqn", "MinAtar/Breakout-v1", 10**6, options=PEERS, n_seeds=3)
CASES |= tuned("acer", LANDER, 500_000, 200) | tuned("a2c", LANDER, 500_000)
CASES |= tuned("npg", PENDULUM, 100_000, -200) | tuned("trpo", PENDULUM, 100_000)
CASES |= tuned("reinforce", "Hopper-v5", 10**6, 416, n_seeds=3)
for env_id, target in [("Hopper-v5", 1915), ("HalfCheetah-v5", 3485), ("Walker2d-v5", 2503)]:
    CASES |= tuned("npg", env_id, 10**6, target, n_seeds=3) | tuned("trpo", env_id, 10**6, options=PEERS, n_seeds=3)
