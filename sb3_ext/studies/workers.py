"""Spreading runs over processes or a Ray cluster, so that no run takes the others down with it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from joblib.externals.loky import get_reusable_executor

from sb3_ext.common.extras import import_extra
from sb3_ext.studies.runs import Curve, Run

#: As of the previous study: when each imported module's file had last been changed, and where files were looked for.
_known: dict[str, Any] = {}


def _retire_outdated_workers() -> None:
    """joblib keeps its processes, which would go on running a module as it was before an edit, or in an old folder."""
    before = dict(_known)
    _known["<paths>"] = os.getcwd(), *sys.path
    for name, module in list(sys.modules.items()):
        with suppress(KeyError, TypeError, OSError):
            _known[name] = os.stat(vars(module)["__file__"]).st_mtime_ns
    if any(_known[name] != earlier for name, earlier in before.items()):
        get_reusable_executor(reuse=True).shutdown()


@contextmanager
def _cluster(address: str) -> Iterator[Any]:
    ray = import_extra("ray", "ray")
    if address.strip() in ("", "local"):  # Ray would start a cluster, with its dashboard and its usage reports.
        raise ValueError("ray_address must be that of a running cluster, or 'auto'. Start one with `ray start --head`.")

    class StreamingBackend(import_extra("ray.util.joblib.ray_backend", "ray").RayBackend):  # type: ignore[misc]
        # Ray's own backend hands results over only at the end, so an interruption would lose them all.
        supports_return_generator = True

    connects = not ray.is_initialized()
    if connects:
        ray.init(address)
    try:
        yield StreamingBackend()
    finally:
        if connects:
            ray.shutdown()


def _attempt(key: str, run: Run) -> tuple[str, Curve | str]:
    return key, run.attempt()


def _outcomes(runs: dict[str, Run], n_jobs: int) -> Iterator[tuple[str, Curve | str]]:
    pending, n_suspects = dict(runs), 0
    while pending:
        batch = list(pending.items())[: 1 if n_suspects else None]
        alone, n_suspects = len(batch) == 1, max(n_suspects - 1, 0)
        try:
            parallel = Parallel(n_jobs, return_as="generator_unordered", batch_size=1)
            for key, outcome in parallel(delayed(_attempt)(*item) for item in batch):
                del pending[key]
                yield key, outcome
        except Exception as error:
            # A process died, or a run could not be sent. Try each run that was under way alone, to find which.
            if alone:
                del pending[batch[0][0]]
                yield batch[0][0], f"{type(error).__name__}: {' '.join(str(error).split())}"
            else:
                n_suspects = effective_n_jobs(n_jobs)


def outcomes(runs: dict[str, Run], n_jobs: int, ray_address: str | None) -> Iterator[tuple[str, Curve | str]]:
    """Each run's key and its curve or error, as soon as it ends."""
    if ray_address is None or not runs:
        if runs and n_jobs != 1:
            _retire_outdated_workers()
        yield from _outcomes(runs, n_jobs)
        return
    with _cluster(ray_address) as backend, parallel_config(backend):
        yield from _outcomes(runs, n_jobs)
