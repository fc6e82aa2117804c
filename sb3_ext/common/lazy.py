"""Values that are worked out only if a user's code reads them."""

from collections.abc import Callable, Iterator
from typing import Any

Recipes = dict[str, Callable[[], Any]]


class LazyLocals(dict):
    """A callback's `locals`. Those in `recipes` are worked out at each reading."""

    def __init__(self, known: dict[str, Any]) -> None:
        super().__init__(known)
        self.recipes: Recipes = {}

    def __missing__(self, name: str) -> Any:
        return self.recipes[name]()

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return (self.recipes | dict(super().items())).keys()

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()


class Batch:
    """The tensors that a hook may read, each made when first read. Values are in the env's units."""

    def __init__(self, recipes: Recipes) -> None:
        self._recipes = recipes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._recipes:
            raise AttributeError(
                f"This agent's batch has no {name}. It has {', '.join(vars(self).get('_recipes', ()))}."
            )
        value = vars(self)[name] = self._recipes[name]()
        return value

    def __dir__(self) -> list[str]:
        return list(self._recipes)
