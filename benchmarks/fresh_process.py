"""Seconds from the start of a process until PPO, with SB3's defaults, has taken 100,000 steps on CartPole.

Install Rejax and gymnax 0.0.9 in an environment of their own, and give that one's Python as the argument.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import report

OURS = "import sb3_ext; sb3_ext.PPO('MlpPolicy', 'CartPole-v1', seed=0, device='cpu').learn({})"
REJAX = """
import jax, rejax
ppo = rejax.PPO.create(
    env="CartPole-v1", total_timesteps=100_352, eval_freq=100_352, skip_initial_evaluation=True, num_envs=1,
    num_steps=2048, num_epochs=10, num_minibatches=32, ent_coef=0.0, agent_kwargs={"activation": "tanh"},
).replace(eval_callback=lambda *_: 0.0)
jax.block_until_ready(jax.jit(ppo.train)(jax.random.PRNGKey(0)))
"""


def cold_and_warm(python, code):
    """With empty caches of compiled code, and then the median of three runs with the caches that the first left."""
    with tempfile.TemporaryDirectory() as folder:
        caches = {"NUMBA_CACHE_DIR": folder, "JAX_COMPILATION_CACHE_DIR": folder}
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            subprocess.run([python, "-c", code], env=os.environ | caches, check=True)
            seconds.append(time.perf_counter() - start)
    return [f"{figure:.1f} s" for figure in (seconds[0], statistics.median(seconds[1:]))]


if __name__ == "__main__":
    sides = {
        "sb3-ext, 100,000 steps": (sys.executable, OURS.format(100_000)),
        "Rejax, 100,000 steps": (sys.argv[1], REJAX),
        "sb3-ext, the first update": (sys.executable, OURS.format(1)),
    }
    rows = [[title, *cold_and_warm(*side)] for title, side in sides.items()]
    report.write_table("performance.md", "fresh", ["PPO in a new process", "Empty caches", "Filled caches"], rows)
