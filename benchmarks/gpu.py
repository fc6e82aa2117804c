"""Time our classes beside SB3's on a machine with a GPU, and rewrite that table in docs/performance.md."""

import statistics
from functools import partial

import torch

import report
from deep_cases import CNN, atari, twins
from speed import timed

ON_ATARI = {"env": partial(atari, 8), "policy": "CnnPolicy"}
COMPARISONS = [
    twins("DQN, Atari Breakout, batch 32", "DQN", (2000, 2000), 1, **CNN, device="auto"),
    twins(
        "PPO, Breakout, 8 envs, batch 256",
        "PPO",
        (4096, 4096),
        1,
        **ON_ATARI,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        device="auto",
    ),
    twins("A2C, Breakout, 8 envs", "A2C", (3000, 3000), 1, **ON_ATARI, device="auto"),
    twins(
        "DQN, CartPole, layers of 1,024", "DQN", (4000, 4000), 1, policy_kwargs={"net_arch": [1024] * 2}, device="auto"
    ),
    twins("PPO, CartPole, SB3's defaults", "PPO", (20_480, 2048), 1, device="auto"),
]


def rate(side):
    runs = [timed(side) for _ in range(4)]
    return statistics.median(work / seconds for work, seconds in runs[1:])


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    torch.set_num_threads(1)
    rows = []
    for case in COMPARISONS:
        ours, peer = rate(case.ours), rate(case.peers["SB3"])
        rows.append([case.title, f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.1f}×"])
        print(" | ".join(rows[-1]), flush=True)
    report.write_table("performance.md", "gpu", ["Work", "sb3-ext, steps/s", "SB3", "Ratio"], rows)
