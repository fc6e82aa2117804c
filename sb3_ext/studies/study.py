"""`compare`: agents × envs × seeds, kept on disk run by run."""

import json
import warnings
from collections.abc import Iterable, Mapping
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec
from joblib import effective_n_jobs
from tqdm import tqdm

from sb3_ext.common.checks import check_count
from sb3_ext.common.files import PathLike, atomic_writer
from sb3_ext.data.demonstrations import as_demonstrations
from sb3_ext.studies.comparison import Comparison
from sb3_ext.studies.names import agent_named, spec_of
from sb3_ext.studies.runs import Curve, Run
from sb3_ext.studies.workers import outcomes


def _agent(given: Any) -> tuple[type, dict[str, Any]]:
    agent, arguments = given if isinstance(given, tuple) else (given, {})
    agent = agent_named(agent) if isinstance(agent, str) else agent
    if not hasattr(agent, "policy_aliases") or not isinstance(agent, type):
        raise ValueError(f"An agent is a name, an SB3 class, or one of these and a dict of arguments, not {given!r}")
    if "demonstrations" in arguments:  # Read here, since a cluster may not see the file, and the file may change.
        arguments = {**arguments, "demonstrations": as_demonstrations(arguments["demonstrations"])}
    return agent, arguments


def _env(given: Any) -> Any:
    if isinstance(given, str):
        return spec_of(given, {})
    if not (callable(given) or isinstance(given, EnvSpec)):
        raise ValueError(f"An env is an id or a function that makes one, not {given!r}")
    return given


def _labelled(what: str, given: Any, resolve: Any, label: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        items = [(str(name), resolve(one)) for name, one in given.items()]
    else:
        single = isinstance(given, str) or callable(given)
        items = [(label(one, resolved := resolve(one)), resolved) for one in ([given] if single else given)]
    if not items or len(dict(items)) < len(items):
        raise ValueError(
            f"Expected {what} with different labels, not {[name for name, _ in items]}. A dict gives labels."
        )
    return dict(items)


def _keep(path: PathLike, text: bytes) -> None:
    with atomic_writer(path, ".json") as file:
        file.write(text)


def _keep_as_now_known(run: Run, path: Path) -> None:
    """Runs in this process may have advanced a counter or a generator of the user's, and that is no edit."""
    name = run.fingerprint()
    if path.exists() and name != path.stem and name.split("-")[1] == path.stem.split("-")[1]:
        _keep(path.with_stem(name), path.read_bytes())


def compare(
    agents: Iterable[Any] | Mapping[str, Any],
    envs: Iterable[Any] | Mapping[str, Any],
    total_timesteps: int,
    seeds: int | Iterable[int] = 5,
    folder: PathLike = "comparison",
    n_evaluations: int = 10,
    n_eval_episodes: int = 20,
    n_jobs: int = -1,
    ray_address: str | None = None,
    progress_bar: bool = True,
) -> Comparison:
    """Train each agent on each env with each seed, and write `summary.csv`, `curves.csv` and `curves.png` in `folder`.

    A run that finished there with the same settings and code is kept. One that fails is reported, and the rest go on.

    :param agents: names or classes of ours, SB3's or sb3-contrib's, each perhaps in a tuple with a dict of arguments.
        The keys of a mapping are labels. The policy is chosen by the observations, unless `policy` is an argument.
    :param envs: ids, or functions that make an env. The keys of a mapping are labels.
    :param seeds: the seeds, or how many from 0.
    :param n_evaluations: how often the deterministic policy is scored, on `n_eval_episodes` fresh episodes.
    :param n_jobs: runs at once; −1 is one a core, and 1 runs them in this process.
    :param ray_address: of a running Ray cluster to use in place of local processes, or `"auto"`.
    """
    counts = {"total_timesteps": total_timesteps, "n_evaluations": n_evaluations, "n_eval_episodes": n_eval_episodes}
    for name, count in counts.items():
        check_count(name, count)
    if n_jobs != -1:
        check_count("n_jobs, unless it is -1,", n_jobs)
    seeds = list(range(seeds) if isinstance(seeds, Integral) else dict.fromkeys(seeds))  # type: ignore[arg-type]
    check_count("The number of seeds", len(seeds))
    for seed in seeds:
        check_count("A seed", seed, 0)
    chosen = _labelled("agents", agents, _agent, lambda _, agent: agent[0].__name__)
    places = _labelled(
        "envs", envs, _env, lambda given, _: getattr(given, "__name__", str(getattr(given, "id", given)))
    )

    runs = {
        (env, agent, int(seed)): Run(kind, arguments, places[env], int(seed), **counts)
        for env, (agent, (kind, arguments)), seed in product(places, chosen.items(), seeds)
    }
    paths = {key: Path(folder, "runs", f"{run.fingerprint()}.json") for key, run in runs.items()}
    Path(folder, "runs").mkdir(parents=True, exist_ok=True)
    pending, errors = {str(path): runs[key] for key, path in paths.items() if not path.exists()}, {}
    try:
        with tqdm(total=len(runs), initial=len(runs) - len(pending), unit="run", disable=not progress_bar) as bar:
            for path, outcome in outcomes(pending, n_jobs, ray_address):
                if isinstance(outcome, str):
                    errors[path] = outcome
                else:
                    _keep(path, json.dumps(outcome._asdict()).encode())
                bar.update()
    finally:
        for key in runs if pending and effective_n_jobs(n_jobs) == 1 else ():
            _keep_as_now_known(runs[key], paths[key])

    failures = {key: errors[str(path)] for key, path in paths.items() if str(path) in errors}
    curves = {key: Curve(**json.loads(path.read_bytes())) for key, path in paths.items() if key not in failures}
    comparison = Comparison(curves, failures)
    if failures:
        warnings.warn(f"{len(failures)} of {len(runs)} runs failed. The result's `failures` says why.", stacklevel=2)
    if curves:
        comparison.save_summary(Path(folder, "summary.csv"))
        comparison.save_curves(Path(folder, "curves.csv"))
        comparison.plot(Path(folder, "curves.png"))
    return comparison
