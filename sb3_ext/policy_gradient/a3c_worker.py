"""One of A3C's processes, and the memory that they share."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import ConstantSchedule, update_learning_rate

from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.policy_gradient.actor_critic import ActorCritic


class SharedState(NamedTuple):
    """For each parameter of a policy its values and its optimizer state; and the policy's buffers."""

    values: list[th.Tensor]
    statistics: list[dict[str, Any]]
    buffers: list[th.Tensor]

    @classmethod
    def of(cls, agent: ActorCritic) -> "SharedState":
        policy = agent.policy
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


class Job(NamedTuple):
    n_steps: int
    learning_rate: float
    #: Whether to report every step, or only those that end an episode.
    detailed: bool


class Report(NamedTuple):
    n_steps: int
    #: By the step's number, the locals that a callback may read.
    steps: dict[int, dict[str, Any]]
    logs: dict[str, Any]


class Worker(ActorCritic):
    """Takes gradients on its own copy of the weights, applies them to the shared ones without a lock, and re-reads."""

    def connect(self, master: ActorCritic, shared: SharedState) -> None:
        for parameter, values, statistics in zip(master.policy.parameters(), *shared[:2], strict=True):
            parameter.data = values
            master.policy.optimizer.state[parameter] = statistics
        for buffer, values in zip(self.policy.buffers(), shared.buffers, strict=True):
            buffer.data = values
        for parameter, values in zip(self.policy.parameters(), shared.values, strict=True):
            parameter.data.copy_(values)
        self._shared_optimizer = master.policy.optimizer
        self._shared = [master._actor.parameters, master._critic.parameters]
        self.set_logger(Logger(None, []))

    def _apply_gradients(self, vectors: list[ParameterVector]) -> None:
        for own, shared in zip(vectors, self._shared, strict=True):
            shared.set_gradient(own.gradient)
        descend(self._shared_optimizer, self._shared, self.max_grad_norm)
        for own, shared in zip(vectors, self._shared, strict=True):
            own.values[:] = shared.values

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        super()._store_step(actions, new_obs, rewards, dones, infos)
        if self._job.detailed or dones[0]:
            step = {"actions": actions, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
            self._steps[self.num_timesteps - self._num_timesteps_at_start - 1] = step

    def run(self, job: Job) -> Report:
        self._job, self.lr_schedule = job, ConstantSchedule(job.learning_rate)
        self._steps: dict[int, dict[str, Any]] = {}
        update_learning_rate(self._shared_optimizer, job.learning_rate)
        self.learn(job.n_steps, log_interval=None, reset_num_timesteps=False)
        return Report(self.num_timesteps - self._num_timesteps_at_start, self._steps, dict(self.logger.name_to_value))


def work(connection: Any, recipe: bytes, shared: SharedState) -> None:
    """Answer each `Job` with a `Report`, or with a traceback, until the parent closes the connection or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    th.set_num_threads(1)
    try:
        make_env, frozen, arguments = cloudpickle.loads(recipe)
        env = make_env()
        master, worker = ActorCritic(env=env, **arguments), Worker(env=env, **arguments)
        for agent in (master, worker):
            for name, parameter in agent.policy.named_parameters():
                parameter.requires_grad_(name not in frozen)
        worker.connect(master, shared)
        try:
            while True:
                connection.send(worker.run(connection.recv()))
        finally:
            env.close()
    except Exception:
        with suppress(OSError):  # The parent may be gone.
            connection.send(traceback.format_exc())
    sys.stdout.flush()
    os._exit(0)  # Unloading torch takes longer than a short run does.
