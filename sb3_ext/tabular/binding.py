"""Compiles an agent's rule, and gathers what its loops are called with."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, cast

import numpy as np
from numba import typeof
from numba.core.errors import NumbaError, UnsupportedBytecodeError
from numba.extending import is_jitted

from sb3_ext.tabular.loops import EXTRAS, Now, Playing, loops_for
from sb3_ext.tabular.schedules import EXPLORATION
from sb3_ext.tabular.tables import Tables
from tabular_envs.jit import jit

_CASTS: dict[Any, type] = {float: float, int: int, bool: bool, "float": float, "int": int, "bool": bool}
_CURE = "For plain Python, override update() instead."
#: The attributes that a user may change at any time, beside those that the rule takes.
_WATCHED = (
    *EXPLORATION,
    *("epsilon", "exploration_schedule", "gamma", "learning_rate", "lr_schedule", "initial_value"),
    *("n_steps", "trace_lambda", "target_policy", "behavior_policy", "exploring_starts"),
    *("policy", "rule", "update", "predict"),
)


@lru_cache(64)
def _compiled(function: Any, frozen: tuple) -> Any:
    """:param frozen: what Numba takes for constants, so that a change of it means compiling again."""
    return jit(function, error_model="numpy", _nrt=True, forceinline=True, boundscheck=True, no_cpython_wrapper=True)


def _frozen(function: Any) -> tuple:
    read = inspect.getclosurevars(function)
    values = [*read.nonlocals.values(), *read.globals.values()]
    return tuple(value.tobytes() if isinstance(value, np.ndarray) else repr(value) for value in values)


@lru_cache(256)
def _parameters(function: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def rule_of(agent: Any) -> tuple[Any, list[inspect.Parameter]]:
    """The agent's rule as it was written, and its parameters after the first two."""
    rule, name = getattr(agent.rule, "__func__", agent.rule), type(agent).__name__
    if rule is None:
        raise ValueError(f"{name} has no rule. Define rule(tables, step), or an update() that does not call this one.")
    function = getattr(rule, "py_func", rule)
    parameters = _parameters(function) if inspect.isfunction(function) else []
    if len(parameters) < 2 or parameters[0].name in ("self", "cls"):
        raise ValueError(f"{name}.rule must be a static function of (tables, step) and settings by name. {_CURE}")
    return rule, parameters[2:]


def _tables_of(agent: Any, earlier: Tables | None) -> Tables:
    """Traces and unfinished episodes carry over from `earlier`."""
    policy, (n_envs, capacity, width) = agent.policy, agent._memory_shape()
    if earlier is not None and earlier.masks.shape == (n_envs, capacity, width):
        memory = earlier[-6:]
    else:
        n_places = policy.n_states * (policy.n_actions + 1) * agent.BY_EPISODE
        steps = np.zeros((n_envs, capacity), np.uint32), np.zeros((n_envs, 2, capacity))
        rest = np.zeros((n_envs, capacity, width), bool), np.zeros(n_envs, np.int64), np.zeros(n_places, np.int32)
        memory = np.full(5, -1.0), *steps, *rest
    q, counts, behavior = policy.table("estimates"), policy.table("estimate_weights"), agent._behavior_table()
    predicted = map(policy.table, ("state_values", "state_weights", "probabilities"))
    arrays: Any = q[0], counts[0], q[-1], counts[-1], *predicted, behavior, agent._generator, *memory
    return Tables(*arrays)


class Binding:
    """Holds while nothing that it watches is changed. A copy of the agent has other tables, and so gets none."""

    def __init__(self, agent: Any, earlier: "Binding | None") -> None:
        self.tables: Tables = _tables_of(agent, None if earlier is None else earlier.tables)
        self.visits, self.owner = agent.visits, type(agent).__name__
        rule, parameters = (None, []) if agent.rule is None else rule_of(agent)
        #: What the rule takes of a step beside the `Step`, if anything.
        self.extra = parameters[0].name if parameters and parameters[0].name in EXTRAS else None
        parameters = parameters[bool(self.extra) :]
        for one in parameters:
            if not hasattr(agent, one.name) and one.default is one.empty:
                raise ValueError(f"{self.owner}.rule takes {one.name}, but the agent has no attribute of that name")
        values = [getattr(agent, one.name, one.default) for one in parameters]
        casts: list[Callable[[Any], Any]] = [_CASTS.get(one.annotation, lambda value: value) for one in parameters]
        self.settings = tuple(convert(value) for convert, value in zip(casts, values, strict=True))
        names = {*_WATCHED, *(one.name for one in parameters)}
        self._read = attrgetter(*(name for name in names if hasattr(agent, name)))
        self._seen = self._read(agent)
        function = getattr(rule, "py_func", rule)
        is_ours = rule is None or (is_jitted(rule) and function.__module__.startswith("sb3_ext."))
        compiled = rule if is_ours else _compiled(function, _frozen(function))
        self.loops = loops_for(compiled, self.extra, *agent._acting)
        self._entry: Callable[..., None] | None = None
        self._n_calls = 0

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()

    def holds(self, agent: Any) -> bool:
        try:
            return self._read(agent) == self._seen
        except ValueError:  # An array was replaced.
            return False

    def call(self, loop: Callable[..., Any], *arguments: Any) -> Any:
        """A loop that holds the rule, which is compiled at the first call."""
        try:
            return loop(*arguments)
        except (NumbaError, UnsupportedBytecodeError) as error:
            raise ValueError(f"Numba cannot compile {self.owner}.rule, for the reason above. {_CURE}") from error

    def learn_from_envs(self, now: Now, playing: Playing, steps: tuple[np.ndarray, ...], next_epsilon: float) -> None:
        """:param steps: contiguous, and of the same dtypes at each call."""
        arguments = self.tables, self.settings, now, self.visits, playing, steps, next_epsilon
        if self._entry is not None:
            return self._entry(*arguments)
        self.call(loop := cast(Any, self.loops.learn_from_envs), *arguments)
        self._n_calls += 1
        if self._n_calls > 50 and is_jitted(loop):
            # Checking the types of so many arrays costs more than a step does, so a long run does it once more only.
            self._entry = loop.compile(tuple(map(typeof, arguments)))
        return None
