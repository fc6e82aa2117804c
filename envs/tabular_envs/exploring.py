"""Finds the states of a model that is given as functions, for `FiniteMDP.from_function`."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

#: The most pairs of a state and an action, legal or not; and the most outcomes that one pair may list.
MAX_PAIRS, MAX_OUTCOMES = 20_000_000, 2_000_000


def _in_order(labels: Iterable[Any]) -> list[Any]:
    """Sorted within each type where that can be done, so that numbers do not depend on the order of a set."""
    groups: dict[str, list[Any]] = {}
    for label in labels:
        groups.setdefault("" if isinstance(label, int | float | np.number) else type(label).__name__, []).append(label)
    for name, group in groups.items():
        with suppress(TypeError):
            groups[name] = sorted(group)
    return [label for name in sorted(groups) for label in groups[name]]


def _merged(state: Any, action: Any, rows: Any, tolerance: float) -> dict[tuple[Any, float, bool], float]:
    """From each (next state, reward, terminated) to its probability."""
    merged: dict[tuple[Any, float, bool], float] = {}

    def refusal(problem: str) -> ValueError:
        return ValueError(f"outcomes({state!r}, {action!r}) {problem}")

    shape = "must give rows of (probability, next state, reward, terminated) with a hashable next state, not {!r}"
    if not isinstance(rows, Iterable):
        raise refusal(shape.format(rows))
    for count, row in enumerate(rows):
        try:
            chance, reached, reward, ends = row
            outcome, chance = (reached, float(reward), bool(ends)), float(chance)
            earlier = merged.get(outcome, 0.0)
        except (TypeError, ValueError):
            raise refusal(shape.format(row)) from None
        if not (chance >= 0 and math.isfinite(outcome[1]) and ends in (False, True)):
            raise refusal(f"gave {row!r}: it needs a probability, a next state, a finite reward, and True or False")
        if count >= MAX_OUTCOMES:
            raise refusal(f"gave more than {MAX_OUTCOMES:,} rows")
        if chance:
            merged[outcome] = earlier + chance
    if abs((total := sum(merged.values())) - 1) > tolerance:
        raise refusal(f"gave probabilities that sum to {total:.6g}, not 1")
    return merged


def _start_chances(start_states: Any, max_states: int, tolerance: float) -> dict[Any, float]:
    if isinstance(start_states, Mapping):
        if not (min(start_states.values(), default=-1) >= 0 and abs(sum(start_states.values()) - 1) <= tolerance):
            raise ValueError(f"The probabilities in start_states must sum to 1, but they are {start_states}")
        return dict(start_states)
    listed = isinstance(start_states, Iterable) and not isinstance(start_states, str)
    starts = list(islice(start_states, max_states + 1)) if listed else []
    if not starts or not all(isinstance(state, Hashable) for state in starts):
        raise ValueError(f"start_states must list hashable states, as in [(0, 0)], not {start_states!r}")
    return dict.fromkeys(starts, 1.0)


def explore(
    start_states: Any, actions: Callable, outcomes: Callable, max_states: int, tolerance: float
) -> dict[str, Any]:
    """The arguments of `FiniteMDP`. An illegal pair stays put and pays nothing, as does every action of an end."""
    starts = _start_chances(start_states, max_states, tolerance)
    numbers = {state: number for number, state in enumerate(starts)}
    waiting, entered = list(starts), set(starts)
    action_numbers: dict[Any, int] = {}
    entries: list[float] = []

    def check_size() -> None:
        if len(numbers) > max_states:
            raise ValueError(
                f"The model has more than max_states={max_states:,} states, and may have no end: it reaches "
                f"{next(reversed(numbers))!r}. Bound it, or raise max_states."
            )
        if len(numbers) * len(action_numbers) > MAX_PAIRS or len(action_numbers) > max_states:
            raise ValueError(
                f"The model has at least {len(numbers):,} states and {len(action_numbers):,} different actions, "
                "which is too many for a table. Let states share their actions' labels."
            )

    for state in waiting:
        if not isinstance(legal := actions(state), Iterable) or isinstance(legal, str):
            raise ValueError(f"actions({state!r}) must list the legal actions, not {legal!r}")
        taken = set()
        for action in legal:
            if not isinstance(action, Hashable) or action in taken:
                raise ValueError(f"actions({state!r}) must give each action once, and hashable, but gave {action!r}")
            taken.add(action)
            pair = numbers[state], action_numbers.setdefault(action, len(action_numbers))
            for (reached, reward, ends), chance in _merged(state, action, outcomes(state, action), tolerance).items():
                entries += *pair, chance, numbers.setdefault(reached, len(numbers)), reward, ends
                if not ends and reached not in entered:
                    entered.add(reached)
                    waiting.append(reached)
            check_size()
    if not entries:
        raise ValueError("No start state has a legal action")
    states, labels = _in_order(numbers), _in_order(action_numbers)
    new_state, new_action = (
        np.argsort([numbers[one] for one in states]),
        np.argsort([action_numbers[a] for a in labels]),
    )
    origins, chosen, chances, reached, rewards, ends = np.reshape(entries, (-1, 6)).T
    rows = new_state[origins.astype(int)] * len(labels) + new_action[chosen.astype(int)]
    masks = np.bincount(rows, minlength=len(states) * len(labels)).reshape(len(states), -1) > 0
    loops, is_end = np.flatnonzero(~masks), masks.sum(1) == 0
    rows, reached = np.r_[rows, loops], np.r_[new_state[reached.astype(int)], loops // len(labels)]
    order, nothing = np.argsort(rows, kind="stable"), np.zeros(len(loops))
    initial = np.array([starts.get(state, 0.0) for state in states])
    if not isinstance(start_states, Mapping):
        initial[is_end] = 0
    masks[is_end] = True
    return {
        "n_states": len(states),
        "n_actions": len(labels),
        "offsets": np.r_[0, np.bincount(rows).cumsum()],
        "probabilities": np.r_[chances, nothing + 1][order],
        "next_states": reached[order],
        "rewards": np.r_[rewards, nothing][order],
        "terminations": (np.r_[ends, nothing].astype(bool) | is_end[reached])[order],
        "initial_distribution": initial / initial.sum(),
        "action_masks": None if masks.all() else masks,
        "states": states,
        "actions": labels,
    }
