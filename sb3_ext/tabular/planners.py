"""The planners as SB3 algorithms. They read the env's model and never step it."""

from abc import abstractmethod
from dataclasses import KW_ONLY, replace
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback
from tqdm import tqdm

from sb3_ext.common.agent import Agent
from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.tabular import base
from sb3_ext.tabular.known_envs import ModelReader, model_for_planning, same_model
from sb3_ext.tabular.planning import METHODS, Solution, as_probabilities, policy_iteration, value_iteration
from sb3_ext.tabular.policy import TabularPolicy
from tabular_envs import FiniteMDP


@with_arguments
class Planner(Agent):
    """A timestep is a sweep, or a round of policy iteration. `history` holds the largest change of a value in each.

    :param policy: `"TabularPolicy"`.
    :param tol: a bound on the largest error of the values.
    :param keep_sweeps: keep `value_history` and `policy_history`.
    :param device: tables live on the CPU.
    """

    __slots__ = "_read_model", "_shows_bar"

    gamma: float = 0.99
    tol: float = 1e-6
    _: KW_ONLY
    keep_sweeps: bool = False

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TabularPolicy": TabularPolicy}
    ACTION_SPACES = (spaces.Discrete,)
    LOG_INTERVAL = 100
    ON_CPU = True
    BUILT_IN = ()
    UNUSED_HOOKS: ClassVar[dict[str, str]] = dict.fromkeys(
        ["train", "update", "extra_loss", "_policy_options"], "learn"
    )
    exploration_rate = 0.0
    #: Whether the last `learn` met `tol`.
    converged = False

    _get_policy_from_name, _as_batch, _masks_for = base.policy_from_name, base.as_states, base.masks_for
    _decide, _chances, _weights_hold_masks, q_values = base.decide, base.chances, base.has_masks, base.q_values

    @property
    def q_table(self) -> np.ndarray:
        """`[S, A]`, with −∞ for illegal actions."""
        return self.policy.q_rows()

    @property
    def values(self) -> np.ndarray:
        """`[S]`."""
        return self.policy.v_table()

    @property
    def value_history(self) -> np.ndarray:
        """`[sweeps, S]`: the values after each."""
        return self._kept(0)

    @property
    def policy_history(self) -> np.ndarray:
        """`[sweeps, S]`: the actions that are greedy for those values."""
        return self._kept(1)

    def _kept(self, column: int) -> np.ndarray:
        if not self.keep_sweeps:
            raise base.NotKeptError("Sweeps are kept only on request. Pass keep_sweeps=True to the constructor.")
        return np.reshape([sweep[column] for sweep in self._sweeps], (-1, self.policy.n_states))

    def __post_init__(self, _init_setup_model: bool) -> None:
        base.check_device(self.device)
        self.history: list[float] = []
        self._sweeps: list[tuple[np.ndarray, np.ndarray]] = []
        super().__post_init__(_init_setup_model)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("gamma", self.gamma, 0, 1)
        check_number("tol", self.tol, 0, above=True)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.policy, self._read_model = base.make_policy(self, prescribed=True), ModelReader()

    def _present_epsilon(self) -> float:
        return self.exploration_rate

    def _begin(self, resets: bool) -> None:
        """No env is stepped."""

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Plan until `tol` is met, or for `total_timesteps` sweeps if that comes first.

        :param reset_num_timesteps: plan from scratch; or else go on from `values`, on the env as it is now.
        """
        self._shows_bar, n_sweeps = progress_bar, base.NO_LIMIT if total_timesteps is None else total_timesteps
        return super().learn(n_sweeps, callback, log_interval, tb_log_name, reset_num_timesteps)

    @abstractmethod
    def _plan(self, mdp: FiniteMDP, **options: Any) -> Solution: ...

    def _model(self) -> FiniteMDP:
        assert self.env is not None
        return model_for_planning(self.env, self.policy.n_states, self._read_model)

    def _log_count(self) -> int:
        return self.num_timesteps

    def _advance(self, callback: BaseCallback) -> bool:
        """Plans to the end, unless a callback changes the problem. The next call then goes on from there."""
        self._check_arguments()
        mdp, start, settings, going = self._model(), self.num_timesteps, self._settings(), True
        earlier, self._sweeps = (self.history, self._sweeps) if start else ([], [])
        problem = mdp if self.use_masks or mdp.action_masks is None else replace(mdp, action_masks=None)
        self.policy.set_masks(problem.action_masks)

        def adopt(solution: Solution) -> None:
            self.values[:], self.q_table[:], self.converged = solution.values, solution.q_table, solution.converged
            self.policy.table("probabilities")[:] = solution.policy[:, None] == np.arange(self.policy.n_actions)
            self.history, self.num_timesteps = earlier + solution.history, start + len(solution.history)
            self.logger.record("train/largest_change", solution.history[-1])

        def is_changed() -> bool:
            # A toy_text table takes longer to compare than to sweep, so it is looked at only at the end.
            return self._settings() != settings or (self._read_model.is_live and not same_model(self._model(), mdp))

        def watch(solution: Solution) -> bool:
            nonlocal going
            adopt(solution)
            self._sweeps += [(solution.values, solution.policy)] if self.keep_sweeps else []
            bar.update()
            self._log_if_due()
            callback.update_locals({"solution": solution})
            going = bool(callback.on_step())
            return going and not (self._watched and is_changed())

        # Showing a sweep costs more than making it, so it is done only for an audience.
        shown = self._watched or self._shows_bar or self.keep_sweeps or self.tensorboard_log or self._custom_logger
        left = None if self._total_timesteps >= base.NO_LIMIT else self._total_timesteps - start
        options = {"callback": watch if shown else None, "initial_values": self.values if start else None}
        with tqdm(unit=" sweeps", disable=not self._shows_bar) as bar:
            solution = self._plan(problem, max_iterations=left, **options)
        adopt(solution)
        if self._sweeps and self.keep_sweeps:
            self._sweeps[-1] = solution.values, solution.policy
        if self._log_interval:
            self.dump_logs()
        return going and self._watched and (is_changed() or not same_model(self._model(), mdp))

    def _settings(self) -> list[Any]:
        return [
            getattr(self, name, None) for name in ("gamma", "tol", "use_masks", "method", "evaluation_sweeps", "env")
        ]


@with_arguments
class ValueIteration(Planner):
    """Value iteration, until the largest error of the values is at most `tol`.

    :param method: `"synchronous"` is the textbook's sweep from zero, so that `learn(k)` gives its V_k; `"auto"` picks a
        faster order for the model.
    """

    _: KW_ONLY
    method: str = "auto"

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_choice("method", self.method, METHODS)

    def _plan(self, mdp: FiniteMDP, **options: Any) -> Solution:
        return value_iteration(mdp, self.gamma, self.tol, self.method, **options)


@with_arguments
class PolicyIteration(Planner):
    """Policy iteration, until the largest error of the values is at most `tol`.

    :param evaluation_sweeps: None evaluates each policy exactly; a number gives generalized policy iteration.
    :param initial_policy: `[S]` actions or `[S, A]` probabilities; None is greedy for the immediate rewards.
    """

    _: KW_ONLY
    evaluation_sweeps: int | None = None
    initial_policy: Any = None

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if self.evaluation_sweeps is not None:
            check_count("evaluation_sweeps", self.evaluation_sweeps)

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.initial_policy is not None:
            table = self.policy.table("probabilities")
            table[:] = as_probabilities("initial_policy", self.initial_policy, *table.shape)

    def _plan(self, mdp: FiniteMDP, **options: Any) -> Solution:
        first = None if self.num_timesteps else self.initial_policy
        return policy_iteration(mdp, self.gamma, self.tol, self.evaluation_sweeps, initial_policy=first, **options)
