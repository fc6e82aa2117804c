"""The planners as SB3 algorithms. They read the env's model and never step it."""

from abc import abstractmethod
from typing import Any, Self

import numpy as np
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from tqdm import tqdm

from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.tabular.base import TabularAlgorithm
from sb3_ext.tabular.known_envs import model_for_planning
from sb3_ext.tabular.planning import METHODS, Solution, Watcher, policy_iteration, value_iteration
from sb3_ext.tabular.policy import TabularPolicy
from tabular_envs import FiniteMDP


class Planner(TabularAlgorithm):
    """One timestep is one sweep. `history` holds the largest change of a value in each."""

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        gamma: float = 0.99,
        tol: float = 1e-6,
        **kwargs: Any,
    ) -> None:
        self.tol = tol
        self.history: list[float] = []
        super().__init__(policy, env, gamma, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("tol", self.tol, 0, above=True)

    @abstractmethod
    def _plan(self, mdp: FiniteMDP, watch: Watcher | None) -> Solution: ...

    def _adopt(self, solution: Solution) -> None:
        self.values[:], self.q_table[:], self.history = solution.values, solution.q_table, solution.history
        self.policy.table("probabilities")[:] = solution.policy[:, None] == np.arange(self.policy.n_actions)
        self.num_timesteps = self._num_timesteps_at_start + len(solution.history)
        self.logger.record("train/largest_change", solution.history[-1])

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Plan from scratch until `tol` is met. `total_timesteps` is not a limit; a callback can stop the planner."""
        name = tb_log_name or type(self).__name__
        total_timesteps, callback = self._setup_learn(total_timesteps or 0, callback, reset_num_timesteps, name)
        assert self.env is not None
        mdp = model_for_planning(self.env, self.policy.n_states)
        self.policy.table("legal")[:] = True if mdp.action_masks is None else mdp.action_masks
        dones, infos = np.zeros(self.n_envs, bool), [{} for _ in range(self.n_envs)]  # type: ignore[var-annotated]
        callback.on_training_start(locals(), globals())

        def watch(solution: Solution) -> bool:
            self._adopt(solution)
            bar.update()
            if log_interval and len(self.history) % log_interval == 0:
                self.dump_logs()
            callback.update_locals({"solution": solution})
            return bool(callback.on_step())

        # Showing a sweep costs more than making it, so it is done only for an audience.
        unwatched = type(callback) is ConvertCallback and callback.callback is None
        watched = progress_bar or self.tensorboard_log or self._custom_logger or not unwatched
        with tqdm(unit=" sweeps", disable=not progress_bar) as bar:
            self._adopt(self._plan(mdp, watch if watched else None))
        if log_interval:
            self.dump_logs()
        callback.on_training_end()
        return self


class ValueIteration(Planner):
    """Value iteration with the discount `gamma`, until the largest error of the values is at most `tol`.

    :param method: `"synchronous"` is the textbook's sweep from zero; `"auto"` picks a faster order for the model.
    """

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        *args: Any,
        method: str = "auto",
        **kwargs: Any,
    ) -> None:
        self.method = method
        super().__init__(policy, env, *args, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("method", self.method, METHODS)

    def _plan(self, mdp: FiniteMDP, watch: Watcher | None) -> Solution:
        return value_iteration(mdp, self.gamma, self.tol, self.method, watch)


class PolicyIteration(Planner):
    """Policy iteration with the discount `gamma`, until the largest error of the values is at most `tol`.

    :param evaluation_sweeps: None evaluates each policy exactly; a number gives generalized policy iteration.
    """

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        *args: Any,
        evaluation_sweeps: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.evaluation_sweeps = evaluation_sweeps
        super().__init__(policy, env, *args, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.evaluation_sweeps is not None:
            check_count("evaluation_sweeps", self.evaluation_sweeps)

    def _plan(self, mdp: FiniteMDP, watch: Watcher | None) -> Solution:
        return policy_iteration(mdp, self.gamma, self.tol, self.evaluation_sweeps, watch)
