"""Default agents beside MaskablePPO, on the knapsack and on sb3-contrib's envs with illegal actions."""

import math
from dataclasses import replace
from functools import partial

from sb3_contrib.common import envs as contrib

import report
import runs
from task_envs import ILLEGAL_ACTIONS, CountIllegal, start_counting
from tasks import TASKS, SampledTask

STORE = runs.Store("suite_masked")
RIVALS = ["SB3-PPO+VecNormalize", "SB3-PPO"]


def identity_task(name, kind, size, n_invalid_actions):
    """The action that repeats the observation pays 1, and is always legal."""
    return SampledTask(name, "tuning", 20_000, partial(kind, size, 100, n_invalid_actions), 10, lambda env: env.state)


def counted(make, stage):
    return lambda: CountIllegal(make(), stage)


PLAIN_TASKS = {
    task.name: task
    for task in (
        TASKS["Knapsack"],
        identity_task("Discrete", contrib.InvalidActionEnvDiscrete, 20, 10),
        identity_task("MultiDiscrete", contrib.InvalidActionEnvMultiDiscrete, [4, 5], 3),
        identity_task("MultiBinary", contrib.InvalidActionEnvMultiBinary, 4, 2),
    )
}
MASKED_TASKS = {name: replace(task, make=counted(task.make, "evaluation")) for name, task in PLAIN_TASKS.items()}


def score(agent_name, task_name, seed, curve=True, **arguments):
    """As `suite.score`, with the number of "illegal" actions in training and in evaluation."""
    start_counting()
    make_env = counted(PLAIN_TASKS[task_name].make, "training")
    run = runs.measure(agent_name, MASKED_TASKS[task_name], seed, curve, make_env, **arguments)
    return run | {"illegal": [count.value for count in ILLEGAL_ACTIONS.values()]}


def rows(groups, name):
    """The level to reach is the final score of the better MaskablePPO."""
    level = max((runs.median_score(groups[rival, name]) for rival in RIVALS if groups[rival, name]), default=None)
    for agent in RIVALS + runs.OURS:
        if found := groups[agent, name]:
            illegal = [str(sum(counts)) for counts in zip(*(run["illegal"] for run in found), strict=True)]
            steps = None if level is None else runs.cost_to_reach(found, level)[0]
            reached = "" if steps is None else "never" if math.isinf(steps) else f"{steps:,.0f}"
            title = agent.replace("SB3-", "Maskable")
            yield [name, title, *illegal, f"{runs.median_score(found):.3f}", reached, str(len(found))]


def main():
    options = runs.make_parser(__doc__, MASKED_TASKS).parse_args()
    if options.report:
        groups = STORE.grouped()
        header = ["Task", "Agent", "Illegal in training", "In evaluation", "Score", "Steps to MaskablePPO's", "Seeds"]
        report.write_table("results.md", "masked", header, [row for name in MASKED_TASKS for row in rows(groups, name)])
    else:
        tasks = [MASKED_TASKS[name] for name in options.tasks or MASKED_TASKS]
        runs.run_missing(score, STORE, tasks, options, RIVALS + runs.OURS)


if __name__ == "__main__":
    main()
