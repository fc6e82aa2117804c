"""Our PPO, A2C, TRPO and DQN beside SB3's, with RL Zoo's settings, over ten seeds. Runs are stored as they end."""

import argparse
import statistics

import torch
from scipy.stats import mannwhitneyu

import report
import runs
from tuned_cases import score_and_seconds

STORE, N_SEEDS = runs.Store("parity"), 10
ENVS = "CartPole-v1", "Acrobot-v1", "LunarLander-v3", "Pendulum-v1"
#: Thousands of steps on each env.
BUDGETS = {"ppo": (50, 200, 250, 50), "a2c": (100, 200, 200, 250), "trpo": (25, 50, 100, 50), "dqn": (40, 20, 25)}
CASES = {(algo, env): 1000 * size for algo, sizes in BUDGETS.items() for env, size in zip(ENVS, sizes, strict=False)}


def row(groups, algo, env):
    sides = groups[f"ext_{algo}", env], groups[algo, env]
    ours, theirs = ([run["score"] for run in side] for side in sides)
    chance = mannwhitneyu(ours, theirs).pvalue
    verdict = (
        "alike" if chance >= 0.05 else "better" if statistics.mean(ours) > statistics.mean(theirs) else "**worse**"
    )
    verdict = verdict if min(map(len, sides)) >= N_SEEDS else "too few seeds"
    means = [f"{statistics.mean(one):.0f} ± {statistics.stdev(one) / len(one) ** 0.5:.0f}" for one in (ours, theirs)]
    title = f"{algo.upper()}, {env}, {CASES[algo, env] // 1000}k"
    return [title, *means, verdict, f"{len(ours)}; {len(theirs)}"]


def main():
    names = [*BUDGETS, *(f"ext_{algo}" for algo in BUDGETS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--seeds", nargs="*", type=int, default=range(N_SEEDS), help="with none, only rewrite the table"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    for seed in options.seeds:
        for name in options.algos:
            for (algo, env), n_steps in CASES.items():
                if algo == name.removeprefix("ext_") and (key := f"{name} {env} {seed}") not in STORE.read():
                    score, seconds = score_and_seconds(["--algo", name, "--env", env, "-n", str(n_steps)], seed)
                    STORE.add({key: {"score": round(float(score), 1)}})
                    print(f"{key}: {score:.1f} in {seconds:.0f} s", flush=True)
    groups = STORE.grouped()
    rows = [
        row(groups, algo, env) for algo, env in CASES if min(len(groups[side + algo, env]) for side in ("", "ext_")) > 1
    ]
    report.write_table("results.md", "parity", ["Run", "sb3-ext", "SB3", "Verdict", "Seeds"], rows)


if __name__ == "__main__":
    main()
