"""A user's own symbols for the cells of a map."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tabular_envs.grid import Cell, check_finite

#: While a map is read, the n-th symbol is the character with this code plus n, which Unicode leaves for private use.
FIRST_CODE = 0xE000
_FLAGS = "terminal", "wall", "start"


class Legend:
    """`cells`, `rewards` and `starts` have an entry for each symbol. An exit is a goal or, if it costs, a hole."""

    def __init__(self, meanings: Mapping[Any, Mapping[str, Any]] | None = None) -> None:
        meanings = {} if meanings is None else meanings
        if not isinstance(meanings, Mapping):
            raise ValueError(f'legend must be like {{"x": dict(reward=5, terminal=True)}}, not {meanings!r}')
        self.symbols = list(map(str, meanings))
        described = [_described(*entry) for entry in zip(self.symbols, meanings.values(), strict=True)]
        self.cells, self.rewards, self.starts = (np.array([one[part] for one in described]) for part in range(3))

    def encoded(self, text: str) -> str:
        """With one character for each symbol. A letter stands for its other case too, if only that is in the map."""
        codes = {symbol: chr(FIRST_CODE + index) for index, symbol in enumerate(self.symbols)}
        codes = {symbol.swapcase(): code for symbol, code in codes.items() if symbol not in text} | codes
        pattern = "|".join(map(re.escape, sorted(codes, key=len, reverse=True)))
        return re.sub(pattern, lambda match: codes[match[0]], text) if codes else text


def _described(symbol: str, meaning: Any) -> tuple[Cell, float, bool]:
    name = f"legend[{symbol!r}]"
    if not re.fullmatch(r'[^\s,;"]+', symbol):
        raise ValueError(f"{name}: a symbol cannot be empty or hold spaces, commas, semicolons or quotes")
    if not isinstance(meaning, Mapping) or not meaning.keys() <= {"reward", *_FLAGS}:
        raise ValueError(f"{name} must be a dict with any of reward, terminal, wall and start, not {meaning!r}")
    check_finite(f"The reward of {name}", reward := meaning.get("reward", 0.0))
    terminal, wall, start = flags = [meaning.get(flag, False) for flag in _FLAGS]
    if any(flag not in (False, True) for flag in flags):
        raise ValueError(f"In {name}, terminal, wall and start must be True or False, not {meaning!r}")
    if terminal + wall + start > 1 or (wall and reward):
        raise ValueError(f"{name} can be only one of terminal, wall and start, and a wall pays no reward")
    exit_ = Cell.HOLE if reward < 0 else Cell.GOAL
    return exit_ if terminal else Cell.WALL if wall else Cell.FLOOR, float(reward), bool(start)
