"""One of A3C's processes, and the memory that they share."""

import io
import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from copy import deepcopy
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext.common.lazy import LazyLocals
from sb3_ext.common.masks import MaskMemory
from sb3_ext.common.observations import select
from sb3_ext.common.vector_env import is_vector_env
from sb3_ext.networks.live import DerivedCache
from sb3_ext.policy_gradient.a3c.mirror import Mirror, dumps, is_env_state, layers_of, loads
from sb3_ext.policy_gradient.base import PolicyGradientAlgorithm

#: The agent's public attributes that each process has its own of.
_OWN = """policy env rollout_buffer num_timesteps start_time ep_info_buffer ep_success_buffer n_envs seed verbose
tensorboard_log learning_rate lr_schedule observation_space action_space policy_class""".split()  # noqa: SIM905


def is_setting(_: Any, name: str) -> bool:
    return not name.startswith("_") and name not in _OWN


class SharedState(NamedTuple):
    """For each parameter of a policy its values and its optimizer state; and the policy's buffers."""

    values: list[th.Tensor]
    statistics: list[dict[str, Any]]
    buffers: list[th.Tensor]

    @classmethod
    def of(cls, policy: Any) -> "SharedState":
        statistics = [policy.optimizer.state.get(parameter, {}) for parameter in policy.parameters()]
        return cls([parameter.data for parameter in policy.parameters()], statistics, list(policy.buffers()))

    def tensors(self) -> list[th.Tensor]:
        statistics = [value for state in self.statistics for value in state.values() if isinstance(value, th.Tensor)]
        return self.values + statistics + self.buffers

    def shared_copy(self) -> "SharedState":
        """A deep copy keeps tensors that lie in one block together, which the fused optimizer needs."""
        copy = deepcopy(self)
        for tensor in copy.tensors():
            tensor.share_memory_()
        return copy

    def lend_to(self, policy: Any) -> None:
        for parameter, values, statistics in zip(policy.parameters(), self.values, self.statistics, strict=True):
            parameter.data, policy.optimizer.state[parameter] = values, statistics
        for buffer, values in zip(policy.buffers(), self.buffers, strict=True):
            buffer.data = values


class Report(NamedTuple):
    n_steps: int
    n_updates: int
    #: By the step's number: the env's place in the worker, and what a callback may read.
    steps: dict[int, tuple[int, dict[str, Any]]]
    returns: list[float]
    logs: dict[str, Any]
    masks: MaskMemory


class Worker:
    """The user's own agent, learning from some envs on the shared weights and optimizer state, without a lock.

    :param sources: for each env, a function that gives it, and the attributes to set on it.
    """

    def __init__(self, lock: Any, agent: Any, sources: list[Any], shared: SharedState, seed: int) -> None:
        self.agent = agent = th.load(io.BytesIO(agent), weights_only=False) if isinstance(agent, bytes) else agent
        self.envs, self.mirrors = [], [Mirror([agent], is_setting)]
        for make, changes, parents_file in loads(sources) if isinstance(sources, bytes) else sources:
            self.envs.append(env := make())
            self.mirrors.append(Mirror(layers_of(env), is_env_state))
            if changes is not None:
                self.mirrors[-1].apply(changes)
            for layer in layers_of(env):
                if (writer := vars(layer).get("results_writer")) and writer.file_handler.name == parents_file:
                    layer.results_writer = None
        shared.lend_to(agent.policy)
        makers: list[Any] = [lambda env=env: env for env in self.envs]
        agent.env = agent._wrap_env(env if is_vector_env(env) else DummyVecEnv(makers))
        agent.n_envs = agent.rollout_buffer.n_envs = agent.env.num_envs
        agent._worker, agent._derived, agent._scaler, agent._log_interval = self, DerivedCache(), None, None
        agent.set_logger(Logger(None, []))
        agent.set_random_seed(seed)
        self._callback = agent._setup_learn(sys.maxsize)[1]
        agent._locals = LazyLocals({})
        if agent._scaler is not None:
            agent._scaler.lock = lock

    def note(self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> None:
        agent, fillers = self.agent, self.agent._stepper.fillers
        counted = list(range(len(dones))) if fillers is None else np.flatnonzero(~fillers).tolist()
        for index in counted if self._detailed else dones.nonzero()[0].tolist():
            step = {"dones": dones, "infos": infos}
            if self._detailed:
                step |= {"observations": agent._last_obs, "chosen": actions, "new_obs": new_obs, "rewards": rewards}
                step |= {} if agent._last_masks is None else {"action_masks": agent._last_masks}
            number = agent.num_timesteps - self._first - len(counted) + counted.index(index)
            self._steps[number] = index, {name: select(part, slice(index, index + 1)) for name, part in step.items()}

    def run(self, n_steps: int, learning_rate: float, detailed: bool) -> Report:
        """:param detailed: whether to report every step, or only those that end an episode."""
        agent, self._detailed, self._first = self.agent, detailed, self.agent.num_timesteps
        self._steps: dict[int, tuple[int, dict[str, Any]]] = {}
        self.returns: list[float] = []
        agent.lr_schedule, n_updates = ConstantSchedule(learning_rate), agent._n_updates
        while agent.num_timesteps < self._first + n_steps:
            PolicyGradientAlgorithm._advance(agent, self._callback)
        masks, agent._mask_memory = agent._mask_memory, MaskMemory(agent.observation_space)
        masks = masks or MaskMemory(agent.observation_space)
        counts = agent.num_timesteps - self._first, agent._n_updates - n_updates
        return Report(*counts, self._steps, self.returns, dict(agent.logger.name_to_value), masks)

    def assign(self, place: int, changes: bytes) -> None:
        self.mirrors[place].apply(changes)

    def call(self, request: bytes) -> bytes:
        """An env's attribute, or the result of calling it."""
        index, name, arguments = loads(request)
        try:
            found = self.envs[index].get_wrapper_attr(name)
            return dumps((found if arguments is None else found(*arguments[0], **arguments[1]), None))
        except Exception as error:
            return dumps((None, error))

    def changes(self) -> bytes:
        return dumps([mirror.changes() for mirror in self.mirrors])


def _listen(connection: Any, commands: SimpleQueue) -> None:
    """In a thread, so that the parent can always send, and its death is noticed even while an env hangs."""
    with suppress(EOFError, OSError):
        while True:
            commands.put(connection.recv())
    commands.put(None)
    threading.Event().wait(2)
    os._exit(0)


def work(connection: Any, inherited: list[Any], *arguments: Any) -> None:
    """Answer each command, or send a traceback, until the parent closes the connection or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    th.set_num_threads(1)
    for other in inherited:
        other.close()
    commands: SimpleQueue = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    try:
        worker = Worker(*arguments)
        try:
            connection.send(b"")
            for name, given in iter(commands.get, None):
                if (answer := getattr(worker, name)(*given)) is not None:
                    connection.send(answer)
        finally:
            worker.agent.env.close()
    except Exception:
        with suppress(OSError):  # The parent may be gone.
            connection.send(traceback.format_exc())
    sys.stdout.flush()
    os._exit(0)  # Unloading torch takes longer than a short run does.
