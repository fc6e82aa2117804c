"""Train on seeds that no setting was tuned on, and rewrite the tables in docs/results.md."""

import argparse
import statistics
import time

import torch
from joblib import Parallel, delayed
from llvmlite.binding import get_host_cpu_name

import learning_cases
import report
import tuned_cases
from runs import workers_seconds

TABLES = {"learning": learning_cases.CASES, "tuned": tuned_cases.CASES}
CASES = learning_cases.CASES | tuned_cases.CASES


def run(case, seed):
    torch.set_num_threads(1)
    start = time.process_time() + workers_seconds()
    outcome = CASES[case].score(seed)
    taken = time.process_time() + workers_seconds() - start
    score, seconds = outcome if isinstance(outcome, tuple) else (outcome, taken)
    return round(float(score), 1), seconds


def row(title, result):
    case, median = CASES[title], statistics.median(result["scores"])
    verdict = "" if case.target is None else f"≥ {case.target:g}" + ("" if median >= case.target else " **missed**")
    each = ", ".join(f"{score:g}" for score in result["scores"])
    if case.n_seeds == 20:
        low, n_seeds = [f"{score:g}" for score in result["scores"] if score < case.target], len(result["scores"])
        each = f"{n_seeds - len(low)} of {n_seeds} meet it" + (f"; not {', '.join(low)}" if low else "")
        verdict = f"19 of 20 ≥ {case.target:g}" + (" **missed**" if len(low) > 1 else "")
    return [
        title,
        f"{median:g}",
        each,
        verdict,
        f"{result['seconds']:.0f} s on {result['cpu']}",
    ]


def write_tables(fresh):
    for table, cases in TABLES.items():
        rows = [row(*item) for item in report.merged_results(table, fresh, cases).items()]
        report.write_table("results.md", table, ["Run", "Median", "Each seed", "Target", "Time a seed"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose title holds one of these")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=20, help="at most this many for a case")
    parser.add_argument("--report", action="store_true", help="run nothing, and rewrite the tables")
    options = parser.parse_args()
    chosen = [title for title in CASES if not options.words or any(word in title for word in options.words)]
    if options.report:
        return write_tables({})
    seeds = {title: range(min(CASES[title].n_seeds, options.seeds)) for title in chosen}
    runs = (delayed(run)(title, seed) for title in chosen for seed in seeds[title])
    finished = Parallel(options.jobs, return_as="generator", batch_size=1)(runs)
    for title in chosen:
        scores, seconds = zip(*(next(finished) for _ in seeds[title]), strict=True)
        result = {"scores": scores, "seconds": round(statistics.median(seconds), 1), "cpu": get_host_cpu_name()}
        print(" | ".join(row(title, result)), flush=True)
        write_tables({title: result})
    return None


if __name__ == "__main__":
    main()
