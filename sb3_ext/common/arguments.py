"""An agent's arguments are its dataclass fields: each has one default and one description, and is in the signature."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import wraps
from inspect import cleandoc, signature
from typing import TYPE_CHECKING, Any, Generic, TypeVar, dataclass_transform

Argument = TypeVar("Argument")
Attribute = TypeVar("Attribute")
Class = TypeVar("Class", bound=type)

if TYPE_CHECKING:

    class Given(Generic[Argument, Attribute]):
        """An argument of one type, which SB3 replaces by an attribute of another."""

        def __get__(self, agent: Any, owner: Any) -> Attribute: ...

        def __set__(self, agent: Any, value: Argument | Attribute) -> None: ...

else:

    class Given:
        def __class_getitem__(cls, types: tuple[Any, Any]) -> Any:
            return types[0]


#: The names that textbooks and other libraries use.
_SYNONYMS = {
    "learning_rate": "alpha lr step_size",
    "gamma": "discount discount_factor",
    "exploration_final_eps": "epsilon eps",
    "trace_lambda": "lambda_ lam lmbda",
    "gae_lambda": "lambda_ lam lmbda",
    "retrace_lambda": "lambda_ lam lmbda",
    "ent_coef": "entropy_coef",
    "auto_scale": "normalize",
    "tol": "theta tolerance",
}
_PARAM = re.compile(r"^:param (\w+):(.*(?:\n {4}.*)*)\n?", re.MULTILINE)


class UnknownArgumentError(TypeError, ValueError):
    """A `TypeError` as from any function, and a `ValueError` as every refusal is."""


def check_known(kind: type, given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            meant = [ours for ours, others in _SYNONYMS.items() if ours in known and name in others.split()]
            meant = meant or get_close_matches(name, known, 1, 0.75)
            cure = f"Did you mean {meant[0]}?" if meant else f"help({kind.__name__}) lists those that it takes."
            raise UnknownArgumentError(f"{kind.__name__} has no argument {name!r}. {cure}")


def argument_names(kind: Any) -> list[str]:
    return [one.name for one in fields(kind) if one.init]


def _describe(kind: type) -> str:
    """Its docstring, with each argument's description from itself, the sibling that it is `LIKE`, or a base."""
    described: dict[str, str] = {}
    for source in [*kind.__mro__[:0:-1], vars(kind).get("LIKE", object), kind]:
        described |= dict(_PARAM.findall(vars(source).get("_own_doc", "")))
    lines = [f":param {name}:{described[name]}" for name in argument_names(kind) if name in described]
    return "\n".join([_PARAM.sub("", vars(kind)["_own_doc"]).strip(), "", *lines])


def _refusing_unknown(owner: Any, known: Collection[str]) -> Callable[..., None]:
    init = owner.__init__

    @wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        check_known(type(self), kwargs, known)
        if len(args) > 2 and getattr(self, "TWIN", None) and "TWIN" in vars(owner):  # In the order of SB3's class.
            named = signature(self.TWIN).bind_partial(*args).arguments
            return checked(self, **named, **kwargs)
        self._passed = set(kwargs)
        return init(self, *args, **kwargs)

    return checked


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def with_arguments(kind: Class) -> Class:
    """Makes an agent's annotated attributes arguments of its constructor, beside those that it inherits."""
    agent: Any = kind
    agent._own_doc = cleandoc(kind.__doc__ or "")
    dataclass(agent, eq=False, repr=False, match_args=False)
    known = [*argument_names(agent), "_init_setup_model"]
    agent.__init__, agent.__doc__ = _refusing_unknown(agent, known), _describe(agent)
    return kind
