"""Time sb3-ext beside its peers, and rewrite the table in docs/performance.md. Run it on an idle machine."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time

import torch
from threadpoolctl import threadpool_limits

import deep_cases
import report
import tabular_cases
import wide_cases

COMPARISONS = {
    comparison.title: comparison
    for comparison in deep_cases.COMPARISONS + tabular_cases.COMPARISONS + wide_cases.COMPARISONS
}
REPEATS = 3
LONG_RUN = 8.0
#: The chart's rows. A comparison goes into the first whose pattern its title holds.
KINDS = {
    "Policy gradient, training": r"REINFORCE|NPG|LagrangianPG|ActorCritic|ACER|A3C, 1|^(Wide: )?(PPO|A2C|TRPO)",
    "DQN family, training": r"^(Wide: )?(Rainbow|Retrace|DQfD|DQN|DoubleDQN)",
    "A3C, two workers against one": r"^A3C",
    "Learning from a log": r"^(BC|OfflineDQN)",
    "predict": r"`predict`",
    "Gridworlds": r"^Gridworld",
    "Planning": r"^Planning",
    "Tabular learning": r"Q-learning|SARSA|DynaMaze",
    "Importing, saving and loading": r"import and|save and load",
}


def timed(side):
    job = side()
    start = time.perf_counter()
    work = job()
    return work, time.perf_counter() - start


def measure(side):
    """Units a second at the better thread count, and how much longer than that the first run took."""
    work, first = timed(side)
    if first > LONG_RUN and (again := timed(side))[1] > LONG_RUN:  # Noise is lost in so long a run.
        return {"rate": round(again[0] / again[1], 4), "startup": round(max(first - again[1], 0), 2)}

    def rate(threads):
        torch.set_num_threads(threads)
        with threadpool_limits(threads):
            done, seconds = timed(side)
        return done / seconds

    trials = {threads: rate(threads) for threads in (1, 2)}
    best = max(trials, key=trials.get)
    median = statistics.median([trials[best], *(rate(best) for _ in range(REPEATS - 1))])
    return {"rate": round(median, 4), "startup": round(max(first - work / trials[2], 0), 2)}


def measure_apart(title, name):
    """In a process of its own, so that no side inherits another's thread pools or caches."""
    result = subprocess.run([sys.executable, __file__, "--side", title, name], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])


def ratios_and_targets(comparison, result):
    fastest = max(comparison.peers, key=lambda name: result[name]["rate"])
    targets = comparison.target if isinstance(comparison.target, dict) else {fastest: comparison.target}
    return {name: result["ours"]["rate"] / result[name]["rate"] for name in targets}, targets


def draw_chart(results):
    """A row for each kind of work and a dot for each comparison, since a label for each could not be read."""
    import matplotlib.pyplot as plt

    rows = {kind: [] for kind in KINDS}
    for title, result in results.items():
        ratios, targets = ratios_and_targets(COMPARISONS[title], result)
        kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, title))
        rows[kind].append((min(ratios.values()), all(ratios[name] >= targets[name] for name in targets)))
    rows = {kind: sorted(dots) for kind, dots in rows.items() if dots}
    figure, panel = plt.subplots(figsize=(7.2, 0.45 * len(rows) + 1.1), layout="constrained")
    for met, marker, color, label in (True, "o", "#0072B2", "meets its target"), (False, "X", "#D55E00", "misses it"):
        points = [
            (ratio, row + 0.18 * ((index + 1) % 3 - 1))
            for row, dots in enumerate(rows.values())
            for index, (ratio, is_met) in enumerate(dots)
            if is_met == met
        ]
        if points:
            panel.scatter(
                *zip(*points, strict=True), 40, color, marker=marker, label=label, edgecolors="white", zorder=3
            )
    panel.axvline(1, color="black", linewidth=1)
    panel.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(rows) - 0.5, -0.5))
    panel.set_yticks(range(len(rows)), list(rows))
    panel.xaxis.set(major_locator=plt.LogLocator(subs=(1, 3)), major_formatter="{x:g}")
    panel.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(report.ROOT / "docs" / "images" / "speed.png", dpi=120)
    plt.close(figure)


def row(comparison, result):
    def shown(name):
        rate = result[name]["rate"]
        return f"{1 / rate:.3g} s" if comparison.unit == "seconds" else f"{rate:,.0f}"

    ratios, targets = ratios_and_targets(comparison, result)
    fastest = min(ratios, key=ratios.get)
    return [
        comparison.title,
        shown("ours") + ("" if comparison.unit == "seconds" else f" {comparison.unit}/s"),
        "; ".join(f"{name} {shown(name)}" for name in comparison.peers),
        "; ".join(f"{ratio:,.1f}× {name}" for name, ratio in ratios.items()),
        "; ".join(f"{want:,g}×" + ("" if ratios[name] >= want else " **missed**") for name, want in targets.items()),
        "; ".join(f"{result[name]['startup']:.1f} s" for name in ("ours", fastest)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the comparisons whose title holds one of these")
    parser.add_argument("--chart", action="store_true", help="only draw the chart, from the stored results")
    parser.add_argument("--side", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.chart:
        draw_chart(report.merged_results("speed", {}, COMPARISONS))
        return
    if options.side:
        comparison = COMPARISONS[options.side[0]]
        print("\n" + json.dumps(measure((comparison.peers | {"ours": comparison.ours})[options.side[1]])))
        return
    for title, comparison in COMPARISONS.items():
        if not options.words or any(word in title for word in options.words):
            result = {name: measure_apart(title, name) for name in ("ours", *comparison.peers)}
            print(" | ".join(row(comparison, result)), flush=True)
            results = report.merged_results("speed", {title: result}, COMPARISONS)
            draw_chart(results)
            header = ["Work", "sb3-ext", "Peers", "Ratio", "Target", "Start-up: ours; fastest peer"]
            report.write_table(
                "performance.md", "speed", header, [row(COMPARISONS[key], results[key]) for key in results]
            )


if __name__ == "__main__":
    main()
