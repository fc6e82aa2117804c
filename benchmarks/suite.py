"""Default agents on twelve tasks in natural units, beside SB3's DQN and PPO."""

import math
import statistics

import report
import runs
from tasks import TASKS

STORE = runs.Store("suite")
SPLITS = ("tuning", "held_out")
RIVAL, LEVEL = "SB3-PPO+VecNormalize", 0.9
#: The shares of the rival's steps and seconds in which our best agent should reach `LEVEL`.
SHARES = (0.5, 0.1)


def score(agent_name, task_name, seed, curve=False, **arguments):
    """Train with `arguments` in place of the defaults, and store nothing.

    Returns the final "score", the process "seconds" of `learn`, and a "curve" of ten [steps, seconds, score] or None.
    """
    return runs.measure(agent_name, TASKS[task_name], seed, curve, **arguments)


def summary(groups, agent, split):
    """The cells for the mean and the worst of the medians. They wait until every task of the split has a run."""
    names = [name for name, task in TASKS.items() if task.split == split and runs.applies(agent, task)]
    if not all(groups[agent, name] for name in names):
        return ["", ""]
    medians = [runs.median_score(groups[agent, name]) for name in names]
    figures = zip((statistics.mean(medians), min(medians)), runs.TARGETS.get(agent, (0, 0)), strict=True)
    return [f"{figure:.3f}" + ("" if figure >= target else " **missed**") for figure, target in figures]


def summary_row(groups, agent):
    seeds = sorted({len(groups[agent, name]) for name in TASKS} - {0})
    target = "{:.2f}; {:.2f}".format(*runs.TARGETS[agent]) if agent in runs.TARGETS else ""
    cells = [cell for split in SPLITS for cell in summary(groups, agent, split)]
    return [agent, *cells, target, f"{seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else str(seeds[0])]


def task_row(groups, agent):
    def cell(task):
        found = groups[agent, task.name]
        return f"{runs.median_score(found):.2f}" if found else "" if runs.applies(agent, task) else "–"

    return [agent, *map(cell, TASKS.values())]


def race_row(groups, name):
    def cells(cost):
        if cost is None:
            return ["", ""]
        return ["never", "never"] if math.isinf(cost[0]) else [f"{cost[0]:,.0f}", f"{cost[1]:.2f}"]

    rival = runs.cost_to_reach(groups[RIVAL, name], LEVEL)
    ours = {agent: cost for agent in runs.OURS if (cost := runs.cost_to_reach(groups[agent, name], LEVEL))}
    if not (ours and rival):
        return [name, "", "", "", *cells(rival), ""]

    def share_of_allowance(agent):
        if math.isinf(ours[agent][0]):
            return math.inf
        return max(own / (share * other) for own, share, other in zip(ours[agent], SHARES, rival, strict=True))

    best = min(ours, key=lambda agent: (share_of_allowance(agent), ours[agent]))
    return [name, best, *cells(ours[best]), *cells(rival), "met" if share_of_allowance(best) <= 1 else "**missed**"]


def write_report():
    groups = STORE.grouped()
    agents = [agent for agent in runs.OURS + runs.PEERS if any(groups[agent, name] for name in TASKS)]
    header = ["Agent", "Tuning: mean", "Worst", "Held out: mean", "Worst", "Targets", "Seeds"]
    report.write_table("results.md", "suite", header, [summary_row(groups, agent) for agent in agents])
    header = ["Agent", *(name if task.split == "tuning" else f"{name} (held out)" for name, task in TASKS.items())]
    report.write_table("results.md", "suite-tasks", header, [task_row(groups, agent) for agent in agents])
    header = ["Task", "Our best", "Steps", "Seconds", "PPO: steps", "Seconds", "Half the steps, a tenth of the time"]
    report.write_table("results.md", "suite-race", header, [race_row(groups, name) for name in TASKS])


def main():
    parser = runs.make_parser(__doc__, TASKS)
    parser.add_argument("--split", choices=[*SPLITS, "all"], help="default: tuning, unless --tasks names them")
    parser.add_argument(
        "--curves",
        nargs="+",
        choices=[*runs.OURS, *runs.PEERS, "ours", "peers"],
        default=[],
        help=f"the agents that also record a curve, besides {RIVAL}",
    )
    options = parser.parse_args()
    if options.report:
        return write_report()
    split = options.split or ("all" if options.tasks else "tuning")
    tasks = [TASKS[name] for name in options.tasks or TASKS if split in ("all", TASKS[name].split)]
    runs.run_missing(score, STORE, tasks, options, [RIVAL, *runs.named_agents(options.curves)])


if __name__ == "__main__":
    main()
