"""The parent's side of A3C's envs: sending them to the workers, and standing in for them meanwhile."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from typing import Any, cast

import cloudpickle
import numpy as np
import torch as th
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage

from sb3_ext.common.saving import later_seed
from sb3_ext.common.vector_env import GymVecEnv
from sb3_ext.policy_gradient.a3c.mirror import Mirror, dumps, is_env_state, layers_of, loads
from sb3_ext.policy_gradient.a3c.pool import WorkerPool
from sb3_ext.policy_gradient.a3c.worker import SharedState, is_setting


def _has_own_workers(vector: Any) -> bool:
    """Processes or threads, without which a copy would wait for ever."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(vector).__mro__}
    return isinstance(vector, AsyncVectorEnv) or bool(libraries & {"envpool", "ale_py"})


class Team:
    """Worker w has every `n_workers`-th env from the w-th on or, if there are too few, a copy of one."""

    def __init__(self, agent: Any, pool: WorkerPool) -> None:
        envs: Any = agent.env.venv if type(agent.env) is VecTransposeImage else agent.env
        is_vector = isinstance(envs, GymVecEnv) and not _has_own_workers(envs.vector.unwrapped)
        if not (is_vector or isinstance(envs, DummyVecEnv)):
            kind = type(getattr(envs, "vector", envs)).__name__
            raise ValueError(f"A3C gives each worker its own env, and cannot copy one out of a {kind}")
        self._agent, self._pool, self._envs = agent, pool, envs
        #: A vector env is dealt out whole, as if it were one env.
        self._members: list[Any] = [cast(Any, envs).vector] if is_vector else cast(Any, envs).envs
        self.width: int = envs.num_envs if is_vector else 1
        #: For each worker, the indices of its envs.
        self.shares = [
            list(range(worker, len(self._members), agent.n_workers)) or [worker % len(self._members)]
            for worker in range(agent.n_workers)
        ]
        self._settings = Mirror([agent], is_setting)
        self._mirrors = [Mirror(layers_of(env), is_env_state) for env in self._members]
        self._monitors = [
            next((one for one in layers_of(env) if isinstance(one, Monitor)), None) for env in self._members
        ]

    def _file(self, index: int) -> str | None:
        writer = getattr(self._monitors[index], "results_writer", None)
        return writer and writer.file_handler.name

    def _source(self, index: int, forks: bool) -> tuple[Callable[[], Any], bytes | None, str | None]:
        agent, env = self._agent, self._members[index]
        if agent._factory is not None:
            make, as_made = agent._factory
            wrap = agent._wrap_env
            return lambda: wrap(make()).unwrapped.envs[0], as_made.changes(), self._file(index)
        # Such an env is pickled as its constructor's arguments, without what was set on it since.
        changes = None if forks else self._mirrors[index].changes(lambda layer: isinstance(layer, EzPickle))
        return lambda: env, changes, self._file(index)

    def start(self, shared: SharedState) -> None:
        agent, forks = self._agent, self._agent.start_method == "fork"
        first_seed = np.random.randint(2**30) if agent.seed is None else agent.seed
        first_seed = later_seed(first_seed, agent._n_updates) if agent._n_updates else first_seed
        twin: Any = copy(agent)
        twin.env = twin._logger = twin._locals = twin._stepper = twin._factory = twin._run = twin._scaler = None
        twin.rollout_buffer = copy(agent.rollout_buffer)
        twin.rollout_buffer._agent = None
        # A function may open the same Monitor file anew in each worker, which empties it.
        records = {name: Path(name).read_bytes() for name in [self._file(0)] if name and agent._factory}
        try:
            if not forks:
                th.save(twin, file := io.BytesIO(), pickle_module=cloudpickle)
                twin = file.getvalue()
            sources: list[Any] = [[self._source(index, forks) for index in share] for share in self.shares]
            sources = sources if forks else list(map(dumps, sources))
        except (TypeError, ValueError) as error:
            cure = "Pass a function that makes the env, or start_method='fork'"
            raise ValueError(f"The env or the agent cannot be sent to a worker ({error}). {cure}.") from error
        for worker, own in enumerate(sources):
            self._pool.start(twin, own, shared, (first_seed + worker * len(self.shares[0]) * self.width) % 2**32)
        for worker in range(len(sources)):
            self._pool.answer(worker)
        for name, content in records.items():
            Path(name).write_bytes(content)

    def _holders(self, index: int) -> list[tuple[int, int]]:
        return [(worker, share.index(index)) for worker, share in enumerate(self.shares) if index in share]

    def pass_on_assignments(self) -> None:
        """What a callback has set on the model or on an env, by `set_attr` or directly."""
        if changes := self._settings.assignments():
            for worker in range(len(self.shares)):
                self._pool.send(worker, "assign", 0, changes)
        for index, mirror in enumerate(self._mirrors):
            for worker, place in self._holders(index) if (changes := mirror.assignments()) else ():
                self._pool.send(worker, "assign", 1 + place, changes)

    def _call(self, name: str, arguments: Any, indices: Any) -> list[Any]:
        """On every copy of each env. The first copy answers."""
        self.pass_on_assignments()
        results = []
        for index in self._envs._get_indices(indices):
            holders = self._holders(index % len(self._members))[: 1 if arguments is None else None]
            for worker, place in holders:
                self._pool.send(worker, "call", dumps((place, name, arguments)))
            (result, error), *_ = [loads(self._pool.answer(worker)) for worker, _ in holders]
            if error is not None:
                raise error
            results.append(result)
        return results

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """`get_attr` and `env_method` reach the envs that are really being stepped."""
        vars(self._envs).update(
            get_attr=lambda attr_name, indices=None: self._call(attr_name, None, indices),
            env_method=lambda method_name, *args, indices=None, **kwargs: self._call(
                method_name, (args, kwargs), indices
            ),
        )
        try:
            yield
        finally:
            del self._envs.get_attr, self._envs.env_method

    def record(self, worker: int, place: int, info: dict[str, Any]) -> None:
        """An episode's end, in the monitor of the user's own env."""
        if (monitor := self._monitors[self.shares[worker][place // self.width]]) is not None and (
            episode := info.get("episode")
        ):
            monitor.episode_returns.append(episode["r"])
            monitor.episode_lengths.append(episode["l"])
            monitor.episode_times.append(episode["t"])
            monitor.total_steps += episode["l"]
            if monitor.results_writer is not None:
                monitor.results_writer.write_row(episode)

    def bring_back(self) -> None:
        """Each env takes on the state of its first copy, and the agent that of the first worker."""
        self.pass_on_assignments()
        for worker in reversed(range(len(self.shares))):
            self._pool.send(worker, "changes")
            settings, *envs = loads(self._pool.answer(worker))
            self._settings.apply(settings)
            for index, changes in zip(self.shares[worker], envs, strict=True):
                self._mirrors[index].apply(changes)
