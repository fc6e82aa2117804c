"""Value iteration in place, as a wave that moves outward from where the reward is.

In a large grid, news of the goal travels a few cells a sweep, so most of a plain sweep changes nothing. Here states are
laid out in order of distance from the *sources*, a front admits them a few layers at a time, and behind the front only
states whose successors moved are looked at again.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sb3_ext.ops.jit import compiled, inlined
from sb3_ext.tabular.model import Model, Rows, best_of, row_product

#: A front that is slow enough for the states behind it to settle has each of them updated the fewest times.
LAYERS_A_PASS = 2


@compiled
def _predecessors(rows: Rows, n_actions: int) -> tuple[np.ndarray, np.ndarray]:
    """For each state, the other states that may lead to it, each once."""
    n_states = (len(rows.offsets) - 1) // n_actions
    offsets, origins = np.zeros(n_states + 2, np.int64), np.empty(0, np.uint32)
    for filling in (False, True):
        latest = np.full(n_states, -1, np.int32)
        for state in range(n_states):
            latest[state] = state
            for entry in range(rows.offsets[state * n_actions], rows.offsets[(state + 1) * n_actions]):
                target = rows.columns[entry]
                if latest[target] != state and rows.weights[entry] > 0:
                    latest[target] = state
                    if filling:
                        origins[offsets[target + 1]] = state
                    offsets[target + (1 if filling else 2)] += 1
        if not filling:
            offsets = offsets.cumsum()
            origins = np.empty(offsets[-1], np.uint32)
    return offsets[:-1], origins


@compiled
def _order(offsets: np.ndarray, origins: np.ndarray, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """States by distance from the sources, and those distances. States that reach no source come last."""
    order, distances = np.empty(len(sources), np.int64), np.where(sources, 0, -1)
    size = sources.sum()
    order[:size] = np.flatnonzero(sources)
    done = 0
    while done < size:
        state, done = order[done], done + 1
        for origin in origins[offsets[state] : offsets[state + 1]]:
            if distances[origin] < 0:
                order[size], distances[origin] = origin, distances[state] + 1
                size += 1
    order[size:] = np.flatnonzero(distances < 0)
    distances[order[size:]] = distances.max() + 1
    return order, distances


@compiled
def _lay_out(
    rows: Rows, rewards: np.ndarray, legal: np.ndarray, gamma: float, order: np.ndarray, rank: np.ndarray
) -> tuple[Rows, np.ndarray]:
    """The discounted model in the new order, with each action's loop back to its own state solved in closed form."""
    n_actions = len(rewards) // len(order)
    offsets, solved = np.zeros(len(rewards) + 1, np.uint32), np.empty(len(rewards))
    columns, weights = np.empty(len(rows.columns), np.uint32), np.empty(len(rows.columns))
    size = 0
    for place, state in enumerate(order):
        for action in range(n_actions):
            row, leaves = state * n_actions + action, 1.0
            for entry in range(rows.offsets[row], rows.offsets[row + 1]):
                leaves -= gamma * rows.weights[entry] * (rows.columns[entry] == state)
            usable = legal[row] and leaves > 1e-12
            scale = 1 / leaves if usable else 0.0
            # Loops stay as zeros, since rows of one length are kinder to branch prediction than short ones.
            for entry in range(rows.offsets[row], rows.offsets[row + 1]):
                columns[size] = rank[rows.columns[entry]]
                weights[size] = scale * gamma * rows.weights[entry] * (rows.columns[entry] != state)
                size += 1
            solved[place * n_actions + action] = rewards[row] * scale if usable else -np.inf
            offsets[place * n_actions + action + 1] = size
    return Rows(offsets, columns, weights), solved


@compiled
def _renumber(
    offsets: np.ndarray, origins: np.ndarray, order: np.ndarray, rank: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    new_offsets, new_origins, size = np.zeros(len(offsets), np.uint32), np.empty_like(origins), 0
    for place, state in enumerate(order):
        for entry in range(offsets[state], offsets[state + 1]):
            new_origins[size] = rank[origins[entry]]
            size += 1
        new_offsets[place + 1] = size
    return new_offsets, new_origins


@inlined
def _relax(
    rows: Rows,
    rewards: np.ndarray,
    offsets: np.ndarray,
    origins: np.ndarray,
    layer_ends: np.ndarray,
    values: np.ndarray,
    stale: np.ndarray,
    first: int,
    layer: int,
    threshold: float,
    only_rise: bool,
    budget: int,
) -> tuple[int, int, float]:
    """Pass over the stale states behind the front for about `budget` updates. Returns the first stale state, the
    front's layer and the largest change.
    """
    n_actions, largest = len(rewards) // len(values), 0.0
    while budget > 0 and first < len(values):
        layer = min(layer + LAYERS_A_PASS, len(layer_ends) - 1)
        earliest = np.uint64(layer_ends[layer])
        budget -= (layer_ends[layer] - first) // 32
        for state in range(np.uint64(first), earliest):
            if not stale[state]:
                continue
            stale[state], best, budget = False, -np.inf, budget - 1
            for row in range(np.int64(state) * n_actions, (np.int64(state) + 1) * n_actions):
                best = max(best, rewards[np.uint64(row)] + row_product(rows, row, values))
            change = best - values[state] if only_rise else abs(best - values[state])
            if change > threshold + 4e-16 * abs(best):
                values[state], largest = best, max(largest, change)
                for entry in range(offsets[state], offsets[state + np.uint64(1)]):
                    stale[origins[entry]] = True
                    earliest = min(earliest, np.uint64(origins[entry]))
        first = np.int64(earliest)  # type: ignore[assignment]
    return first, layer, largest


class Wavefront:
    def __init__(self, model: Model, sources: np.ndarray) -> None:
        self._model = model
        self._predecessors = _predecessors(model.rows, model.n_actions)
        self._order, self.distances = _order(*self._predecessors, sources)

    @classmethod
    def suited_to(cls, model: Model) -> "tuple[Wavefront | None, float]":
        """A wavefront if reward comes from few places, and the value of a typical state that never gets there."""
        best_rewards = best_of(model.only_legal(model.by_state(model.rewards)))[0]
        # Walls and goals are states that nothing leaves; they say nothing about the typical state.
        active = _moves_on(model.rows, model.n_actions)
        sample = best_rewards[active & np.isfinite(best_rewards)]
        usual = float(np.median(sample[:: len(sample) // 1000 + 1])) if len(sample) else 0.0
        if np.count_nonzero(np.abs(sample - usual) <= 1e-12 * abs(usual)) <= 0.6 * len(sample):
            return None, 0.0
        typical = usual / (1 - min(model.gamma, 1 - 1e-9))
        gains = best_of(model.only_legal(model.q_table(np.full(model.n_states, typical))))[0] - typical
        return cls(model, gains > 1e-13 * abs(typical)), typical

    def sweeps(self, values: np.ndarray, stale: np.ndarray, threshold: float) -> Iterator[tuple[float, bool]]:
        """Start from `values`, a lower bound if γ = 1, and go on until no backup would change one by `threshold`.

        Only the `stale` states need a first backup. After each sweep's worth of updates, yields the largest change
        and whether that was the last; `current()` then gives the values.
        """
        model, order = self._model, self._order
        rank = np.empty(model.n_states, np.uint32)
        rank[order] = np.arange(model.n_states)
        graph: Any = (
            *_lay_out(model.rows, model.rewards, model.legal, model.gamma, order, rank),
            *_renumber(*self._predecessors, order, rank),
        )
        graph, stale = (*graph, np.bincount(self.distances).cumsum()), stale[order]
        self._ordered_values, self._rank = values[order], rank
        first = layer = 0
        while first < model.n_states:
            progress: Any = self._ordered_values, stale, first, layer, threshold, model.gamma == 1, model.n_states
            first, layer, change = _relax(*graph, *progress)
            yield change, first >= model.n_states

    def current(self) -> np.ndarray:
        return self._ordered_values[self._rank]


@compiled
def _moves_on(rows: Rows, n_actions: int) -> np.ndarray:
    """Which states may lead to another."""
    moves = np.zeros((len(rows.offsets) - 1) // n_actions, np.bool_)
    for state in range(len(moves)):
        for entry in range(rows.offsets[state * n_actions], rows.offsets[(state + 1) * n_actions]):
            if rows.weights[entry] > 0 and rows.columns[entry] != state:
                moves[state] = True
                break
    return moves
