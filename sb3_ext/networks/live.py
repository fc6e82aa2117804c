"""Keeps what was derived from a policy true to it, whatever the user does to the policy afterwards."""

from collections.abc import Callable, Iterable
from operator import getitem
from typing import Any, Generic, TypeVar

import torch as th
from torch import nn
from torch.nn.modules import module as torch_module

from sb3_ext.networks.stock import is_library_module

Derived = TypeVar("Derived")
#: The attributes of a user's module that have these types are watched, so a traced graph may depend on them.
SETTINGS = int, float, bool, str, tuple, type(None)
_METHODS = (
    "forward",
    "_predict",
    "predict",
    "evaluate_actions",
    "get_distribution",
    "predict_values",
    "extract_features",
    "forward_actor",
    "forward_critic",
)


def hook_tables(modules: Iterable[nn.Module]) -> list[dict]:
    kinds = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
    tables = [getattr(torch_module, f"_global{kind}") for kind in kinds]
    return tables + [getattr(module, kind) for module in modules for kind in kinds]


class Snapshot:
    """Tells in a few microseconds whether layers, methods or hooks were swapped, or weights moved, frozen or hooked.

    A change of the weights' values needs no notice, since networks share their memory.
    """

    def __init__(self, policy: nn.Module, parts: list[nn.Module]) -> None:
        self._policy = policy
        self._modules = modules = list({policy, *(module for part in parts for module in part.modules())})
        self._tables = hook_tables(modules) + [table for one in modules for table in (vars(one), one._parameters)]
        self._sizes = list(map(len, self._tables))
        self._children = [module._modules for module in {*modules, *policy.children()} if module._modules]
        self._children_then = [dict(children) for children in self._children]
        slots = [(m._parameters, name) for m in modules for name, weight in m._parameters.items() if weight is not None]
        self._owners, self._names = [table for table, _ in slots], [name for _, name in slots]
        # The general path depends on the whole policy, and runs its code anew at each call.
        tables = [] if policy in parts else [vars(module) for module in modules if not is_library_module(module)]
        self._settings = [
            (table, name, value)
            for table in tables
            for name, value in table.items()
            if type(value) in SETTINGS and name != "training"
        ]
        self._weights_then, self._code_then = self._weights(), self._code()

    def _weights(self) -> list[tuple[int, bool, Any]]:
        weights: Iterable[th.Tensor] = map(getitem, self._owners, self._names)  # type: ignore[arg-type]
        return [(weight.data_ptr(), weight.requires_grad, not weight._backward_hooks) for weight in weights]

    def _code(self) -> list[Any]:
        methods = [getattr(type(module), name, None) for module in self._modules for name in _METHODS]
        hooked = [not weight._post_accumulate_grad_hooks for weight in self._policy.parameters()]
        return [methods, hooked, [module.extra_repr() for module in self._modules]]

    def holds(self, policy: nn.Module) -> bool:
        return (
            policy is self._policy
            and list(map(len, self._tables)) == self._sizes
            and self._children == self._children_then
            and self._weights() == self._weights_then
            and (not self._settings or all(table.get(name) is value for table, name, value in self._settings))
        )

    def holds_throughout(self, policy: nn.Module) -> bool:
        """Also sees patched classes and the settings of layers, which is too slow for every step."""
        return self.holds(policy) and self._code() == self._code_then


class live(Generic[Derived]):
    """A cached property of an agent, rebuilt when the policy changes under it.

    The method returns the value and the modules that it depends on. The cache is the agent's `_derived`.
    """

    def __init__(self, build: Callable[[Any], tuple[Derived, list[nn.Module]]]) -> None:
        self._build, self._name = build, build.__name__

    def __get__(self, agent: Any, owner: type | None = None) -> Derived:
        if agent is None:
            return self  # type: ignore[return-value]
        derived, name = agent._derived, self._name
        if name in derived.checked:
            return derived.checked[name]
        cached = derived.get(name)
        if cached is None or not cached[1].holds(agent.policy):
            value, parts = self._build(agent)
            cached = derived[name] = value, Snapshot(agent.policy, parts)
        if derived.is_undisturbed:
            derived.checked[name] = cached[0]
        return cached[0]


class DerivedCache(dict):
    """Views of one policy's memory are of no use to a copy, so copies and pickles of the cache are empty."""

    def __init__(self) -> None:
        self.begin(False)

    def begin(self, is_undisturbed: bool) -> None:
        """:param is_undisturbed: no callback or override runs until the next call, so one check of each will do."""
        self.is_undisturbed = is_undisturbed
        self.checked: dict[str, Any] = {}

    def __reduce__(self) -> tuple[type, tuple]:
        return DerivedCache, ()

    def review(self, policy: nn.Module) -> None:
        if not all(snapshot.holds_throughout(policy) for _, snapshot in self.values()):
            self.clear()
