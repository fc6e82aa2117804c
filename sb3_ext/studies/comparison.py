"""What a study found: the table, the CSV files and the curves."""

import csv
import io
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sb3_ext.common.files import PathLike, atomic_writer, with_default_suffix
from sb3_ext.studies.runs import Curve

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Summary(NamedTuple):
    """The interquartile mean of the final scores, its 95% interval, and the median time of training."""

    env: str
    agent: str
    n_runs: int
    iqm: float
    low: float
    high: float
    seconds: float


def interquartile_mean(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Over the runs on the first axis, with a 95% percentile bootstrap interval; NaN for a single run."""
    from scipy import stats  # It takes longer to import than the rest of this package.

    statistic = partial(stats.trim_mean, proportiontocut=0.25)
    center = statistic(scores, axis=0)
    if len(scores) < 2:
        return center, center * np.nan, center * np.nan
    interval = stats.bootstrap((scores,), statistic, vectorized=True, batch=500, method="percentile", rng=0)
    return center, *interval.confidence_interval


def _write_csv(path: PathLike, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    def cell(value: Any) -> Any:
        # A spreadsheet would run such a label as a formula.
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    if (suffix := with_default_suffix(path, ".csv").suffix).lower() not in (".csv", ".txt"):
        raise ValueError(f"A table is saved as .csv, not as {suffix}")
    text = io.StringIO()
    csv.writer(text).writerows([header, *(map(cell, row) for row in rows)])
    with atomic_writer(path, ".csv") as file:
        file.write(text.getvalue().encode("utf-8-sig"))


@dataclass
class Comparison:
    """Printing it gives the table. Both fields are keyed by (env, agent, seed)."""

    curves: dict[tuple[str, str, int], Curve]
    #: The error of each run that did not finish.
    failures: dict[tuple[str, str, int], str]

    def _groups(self) -> dict[tuple[str, str], list[Curve]]:
        groups: dict[tuple[str, str], list[Curve]] = {}
        for (env, agent, _), curve in self.curves.items():
            groups.setdefault((env, agent), []).append(curve)
        return groups

    @property
    def summary(self) -> list[Summary]:
        """A row for each env and agent."""
        rows = []
        for (env, agent), curves in self._groups().items():
            iqm, low, high = map(float, interquartile_mean(np.array([curve.scores[-1] for curve in curves])))
            seconds = float(np.median([curve.seconds[-1] for curve in curves]))
            rows.append(Summary(env, agent, len(curves), iqm, low, high, seconds))
        return rows

    def __str__(self) -> str:
        table = Table("Env", "Agent", "Runs", "IQM", "95% interval", "Seconds", box=None, pad_edge=False)
        for row in self.summary:
            interval = "" if math.isnan(row.low) else f"{row.low:.5g} to {row.high:.5g}"
            cells = row.env, row.agent, str(row.n_runs), f"{row.iqm:.5g}", interval, f"{row.seconds:.1f}"
            table.add_row(*map(Text, cells))
        Console(file=(text := io.StringIO()), width=1000, force_jupyter=False, color_system=None).print(table)
        failed = [
            f"Failed: {agent} on {env}, seed {seed}: {error.strip().splitlines()[-1]}"
            for (env, agent, seed), error in self.failures.items()
        ]
        return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *failed])

    def save_summary(self, path: PathLike) -> None:
        """The table as CSV."""
        _write_csv(path, Summary._fields, self.summary)

    def save_curves(self, path: PathLike) -> None:
        """Every evaluation of every run as CSV."""
        rows = ((*key, *point) for key, curve in self.curves.items() for point in zip(*curve, strict=True))
        _write_csv(path, ("env", "agent", "seed", "steps", "seconds", "score"), rows)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """For each env, the interquartile mean and its interval against steps and against seconds."""
        from matplotlib.figure import Figure

        groups = self._groups()
        envs, agents = (list(dict.fromkeys(key[place] for key in groups)) for place in (0, 1))
        figure = Figure((10, 3 * max(len(envs), 1) + 0.5), layout="constrained")
        panels, lines = figure.subplots(max(len(envs), 1), 2, sharey="row", squeeze=False), {}
        for (env, agent), curves in groups.items():
            grid, color = np.unique(np.concatenate([curve.steps for curve in curves])), f"C{agents.index(agent)}"
            scores = np.array([np.interp(grid, curve.steps, curve.scores) for curve in curves])
            seconds = np.median([np.interp(grid, curve.steps, curve.seconds) for curve in curves], axis=0)
            center, low, high = interquartile_mean(scores)
            for panel, unit, places in zip(panels[envs.index(env)], ("steps", "seconds"), (grid, seconds), strict=True):
                (lines[agent],) = panel.plot(places, center, color=color, marker=".")
                panel.fill_between(places, low, high, color=color, alpha=0.2, linewidth=0)
                panel.set(xlabel=f"{unit} of training", ylabel="return")
                panel.locator_params(axis="x", nbins=5)
                panel.set_title(env, parse_math=False)
        legend = figure.legend(list(lines.values()), list(lines), loc="outside lower center", ncols=6, frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
        if path is not None:
            with atomic_writer(path, ".png") as file:
                figure.savefig(file, format=with_default_suffix(path, ".png").suffix[1:], dpi=110)  # type: ignore[arg-type]
        return figure
