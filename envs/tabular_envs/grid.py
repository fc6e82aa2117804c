"""A gridworld as data, and its compilation to a model."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order

from tabular_envs.mdp import FiniteMDP

Position = tuple[int, int]
MAX_CELLS = 5_000_000
#: (row, column) steps of the actions: up, right, down, left, and then clockwise from up-right.
MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1), (-1, 1), (1, 1), (1, -1), (-1, -1))


class Cell(IntEnum):
    FLOOR = 0
    WALL = 1
    GOAL = 2
    HOLE = 3
    CLIFF = 4
    WATER = 5


_NEVER_ACTED_IN = (Cell.WALL, Cell.GOAL, Cell.HOLE, Cell.CLIFF)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_CELLS:
        raise ValueError(f"A grid may have at most {MAX_CELLS:,} cells, and {height:,}×{width:,} is more")


def check_finite(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number, not {value!r}")


def checked_position(name: str, position: Any, cells: np.ndarray, refused: Collection[Cell]) -> Position:
    is_pair = isinstance(position, tuple | list | np.ndarray) and len(position) == 2
    if not (is_pair and all(isinstance(index, Integral) for index in position)):
        raise ValueError(f"{name} must be a pair of integers (row, column), not {position!r}")
    row, column = map(int, position)
    if not (0 <= row < cells.shape[0] and 0 <= column < cells.shape[1]):
        raise ValueError(
            f"The {name} at row {row}, column {column} is outside the {cells.shape[0]}×{cells.shape[1]} map"
        )
    if (cell := Cell(cells[row, column])) in refused:
        raise ValueError(f"The {name} at row {row}, column {column} is on a {cell.name.lower()}")
    return row, column


def _checked_thin_wall(wall: Any, cells: np.ndarray) -> tuple[Position, Position]:
    if not (isinstance(wall, tuple | list | np.ndarray) and len(wall) == 2):
        raise ValueError(f"Each of thin_walls must be ((row, column), (row, column)), not {wall!r}")
    first, second = sorted(checked_position("cell in thin_walls", side, cells, ()) for side in wall)
    if abs(first[0] - second[0]) + abs(first[1] - second[1]) != 1:
        raise ValueError(f"Each of thin_walls lies between two neighbours, which {first} and {second} are not")
    return first, second


@dataclass(eq=False, frozen=True)
class Grid:
    """State row·width + column. Walls, goals and holes are states too, in which the episode is over and worth 0.

    A grid cannot be edited. `with_walls` and `dataclasses.replace` make changed copies.

    :param cells: `[height, width]` of `Cell`.
    :param starts: the states in which episodes begin, equally often. A cliff leads to the first.
    :param goal_reward: added to `step_reward` on entry, as is `hole_reward`.
    :param cliff_reward: paid in place of `step_reward`.
    :param bump_reward: added for a move into a wall or the edge.
    :param slip: chance of moving sideways, split evenly between the two sides.
    :param slip_back: chance of moving backwards.
    :param wind: for each column, by how many cells it pushes upward whoever leaves it. Only without walls and water.
    :param stochastic_wind: in windy columns the push is one less, the same or one more, equally often.
    :param teleports: from a cell, where every action leads and what it pays.
    :param thin_walls: each between two neighbouring cells.
    :param cell_rewards: `[height, width]`, added on entry in place of `goal_reward` or `hole_reward`; NaN for none.
    """

    cells: np.ndarray
    starts: np.ndarray
    step_reward: float = -1.0
    goal_reward: float = 0.0
    hole_reward: float = 0.0
    cliff_reward: float = -100.0
    bump_reward: float = 0.0
    slip: float = 0.0
    slip_back: float = 0.0
    king_moves: bool = False
    wind: tuple[int, ...] | None = None
    stochastic_wind: bool = False
    teleports: dict[Position, tuple[Position, float]] = field(default_factory=dict)
    thin_walls: Sequence[tuple[Position, Position]] = ()
    cell_rewards: np.ndarray | None = None

    def __post_init__(self) -> None:
        cells, starts = self._keep("cells"), self._keep("starts")
        if cells.ndim != 2 or cells.dtype.kind not in "iu" or ((cells < 0) | (cells >= len(Cell))).any():
            raise ValueError("cells must be a [height, width] array of Cell")
        check_size(*self.shape)
        if starts.ndim != 1 or not len(starts) or starts.dtype.kind not in "iu":
            raise ValueError(f"starts must list at least one state, as row·width + column, not {starts}")
        if (wrong := (starts < 0) | (starts >= cells.size) | ~self.playable.take(starts, mode="clip")).any():
            checked_position("start", self.position(starts[wrong.argmax()]), cells, _NEVER_ACTED_IN)
        for name in ("step_reward", "goal_reward", "hole_reward", "cliff_reward", "bump_reward", "slip", "slip_back"):
            check_finite(name, getattr(self, name))
        for name, most in (("slip_back", 1), ("slip", 1 - self.slip_back)):
            if not 0 <= getattr(self, name) <= most + 1e-12:
                raise ValueError(f"{name} must be in [0, {most:g}], not {getattr(self, name)}")
        for name in ("king_moves", "stochastic_wind"):
            if getattr(self, name) not in (False, True):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.cell_rewards is not None:
            rewards = self._keep("cell_rewards", float)
            if rewards.shape != self.shape or np.isinf(rewards).any():
                raise ValueError(f"cell_rewards must be finite or NaN, and of the shape {self.shape}")
        if not isinstance(self.thin_walls, Iterable | None):
            raise ValueError(f"thin_walls must be a list of ((row, column), (row, column)), not {self.thin_walls!r}")
        walls = () if self.thin_walls is None else self.thin_walls
        vars(self)["thin_walls"] = tuple(sorted({_checked_thin_wall(wall, cells) for wall in walls}))
        self._check_wind()
        self._check_teleports()

    def _keep(self, name: str, dtype: Any = None) -> np.ndarray:
        array = vars(self)[name] = np.array(getattr(self, name), dtype)
        array.flags.writeable = False  # An edit would not reach the model that was compiled from it.
        return array

    def _check_wind(self) -> None:
        if self.wind is None:
            if self.stochastic_wind:
                raise ValueError("stochastic_wind needs wind")
        elif np.shape(self.wind) != self.shape[1:] or not all(
            isinstance(push, Real) and float(push).is_integer() for push in self.wind
        ):
            raise ValueError(f"wind needs a whole number for each of the {self.shape[1]} columns, not {self.wind!r}")
        elif self.thin_walls or np.isin(self.cells, (Cell.WALL, Cell.WATER)).any():
            raise ValueError("wind needs a grid without walls and water")

    def _check_teleports(self) -> None:
        if not isinstance(self.teleports, Mapping) or not all(
            isinstance(jump, tuple | list) and len(jump) == 2 for jump in self.teleports.values()
        ):
            raise ValueError(f"teleports must be {{(row, column): ((row, column), reward)}}, not {self.teleports!r}")
        checked = {}
        for source, (target, reward) in self.teleports.items():
            source = checked_position("source in teleports", source, self.cells, _NEVER_ACTED_IN)
            target = checked_position("target in teleports", target, self.cells, (Cell.WALL, Cell.CLIFF))
            check_finite("A reward in teleports", reward)
            checked[source] = target, reward
        vars(self)["teleports"] = checked

    def with_walls(self, add: Iterable[Any] = (), remove: Iterable[Any] = ()) -> Self:
        """Each wall is a cell, (row, column), or a thin wall, given as the two cells that it parts."""
        cells, thin_walls = self.cells.copy(), set(self.thin_walls)
        for walls, adding in ((remove, False), (add, True)):
            for wall in walls:
                if isinstance(wall, tuple | list | np.ndarray) and len(wall) and not np.isscalar(wall[0]):
                    (thin_walls.add if adding else thin_walls.discard)(_checked_thin_wall(wall, cells))
                else:
                    place = checked_position("wall", wall, cells, set(Cell) - {Cell.FLOOR, Cell.WALL})
                    cells[place] = Cell.WALL if adding else Cell.FLOOR
        return replace(self, cells=cells, thin_walls=tuple(thin_walls))

    @property
    def shape(self) -> tuple[int, int]:
        return self.cells.shape[0], self.cells.shape[1]

    @property
    def n_actions(self) -> int:
        return 8 if self.king_moves else 4

    @property
    def playable(self) -> np.ndarray:
        """`[S]`: the states in which an agent can find itself acting."""
        return np.isin(self.cells.ravel(), (Cell.FLOOR, Cell.WATER))

    @property
    def entry_rewards(self) -> np.ndarray:
        """`[height, width]`: what entering each cell adds to `step_reward`."""
        by_kind = np.zeros(len(Cell))
        by_kind[[Cell.GOAL, Cell.HOLE]] = self.goal_reward, self.hole_reward
        own = self.cell_rewards
        return by_kind[self.cells] if own is None else np.where(np.isnan(own), by_kind[self.cells], own)

    @property
    def _gusts(self) -> tuple[int, ...]:
        return (-1, 0, 1) if self.stochastic_wind else (0,)

    def state(self, position: Position) -> int:
        return position[0] * self.shape[1] + position[1]

    def position(self, state: int) -> Position:
        return divmod(int(state), self.shape[1])

    def _blocked(self, move: int) -> np.ndarray:
        (height, width), (down, right) = self.shape, MOVES[move]
        padded = np.pad(self.cells, 1, constant_values=Cell.WALL)
        blocked = np.zeros(self.shape, bool)
        # A diagonal move may not cut a corner.
        for row, column in {(down, right), (down, 0), (0, right)}:
            ahead = padded[1 + row : 1 + row + height, 1 + column : 1 + column + width]
            blocked |= (ahead == Cell.WALL) | ((ahead == Cell.WATER) & (self.cells != Cell.WATER))
        # A thin wall stops the straight move across it, and every diagonal move past either of its ends.
        for first, second in self.thin_walls:
            across = second[0] - first[0], second[1] - first[1]
            if ahead_by := down * across[0] + right * across[1]:
                row, column = first if ahead_by > 0 else second
                before = row - down * across[1], column - right * across[0]
                blocked[row, column] = True
                if 0 <= before[0] < height and 0 <= before[1] < width:
                    blocked[before] = True
        return blocked.ravel()

    def _land(self, move: int, gust: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From every state: the next state, the reward, and whether the episode ends."""
        (height, width), (down, right), cells = self.shape, MOVES[move], self.cells.ravel()
        states, blocked = np.arange(cells.size, dtype=np.int32), self._blocked(move)
        if self.wind is None:
            landing = np.where(blocked, states, states + (down * width + right))
        else:
            rows, columns = np.divmod(states, width)
            push = np.array([strength and strength + gust for strength in self.wind], np.int32)[columns]
            landing = np.clip(rows + down - push, 0, height - 1) * width + np.clip(columns + right, 0, width - 1)
        entered = cells[landing]
        rewards = self.step_reward + self.entry_rewards.ravel()[landing] * (landing != states)
        rewards[entered == Cell.CLIFF] = self.cliff_reward
        rewards, ends = rewards + self.bump_reward * blocked, (entered == Cell.GOAL) | (entered == Cell.HOLE)
        landing[entered == Cell.CLIFF] = self.starts[0]
        for source, (target, reward) in self.teleports.items():
            landing[self.state(source)], rewards[self.state(source)] = self.state(target), reward
            ends[self.state(source)] = self.cells[target] in (Cell.GOAL, Cell.HOLE)
        over = (cells == Cell.WALL) | (cells == Cell.GOAL) | (cells == Cell.HOLE)
        landing[over], rewards[over], ends[over] = states[over], 0, True
        return landing, rewards, ends

    def compile(self, mask_walls: bool = False) -> FiniteMDP:
        """:param mask_walls: mask the moves into a wall or the edge, wherever that leaves a move."""
        n_states, n_actions = self.cells.size, self.n_actions
        turns = {0: 1 - self.slip - self.slip_back, 1: self.slip / 2, 3: self.slip / 2, 2: self.slip_back}
        turns = {turn: chance for turn, chance in turns.items() if chance > 0}
        gusts = self._gusts
        # Each (move, gust) is worked out once; an action's outcomes are a choice among those columns.
        landings = zip(*(self._land(move, gust) for move in range(n_actions) for gust in gusts), strict=True)
        choice = [
            (action // 4 * 4 + (action + turn) % 4) * len(gusts) + gust
            for action in range(n_actions)
            for turn in turns
            for gust in range(len(gusts))
        ]
        next_states, rewards, ends = (np.stack(columns, axis=1).take(choice, axis=1).ravel() for columns in landings)
        chances = np.repeat(list(turns.values()), len(gusts)) / len(gusts)
        offsets = np.arange(0, len(ends) + 1, len(chances))
        start = np.bincount(self.starts, minlength=n_states) / len(self.starts)
        masks = None
        if mask_walls:
            masks = ~np.stack([self._blocked(move) for move in range(n_actions)], axis=1)
            masks[~masks.any(1)] = True
        return FiniteMDP(
            n_states,
            n_actions,
            offsets,
            np.tile(chances, n_states * n_actions),
            next_states,
            rewards,
            ends,
            start,
            masks,
        )

    def check_reachable(self) -> None:
        """Every goal must be reachable from a start, and a goal from every start. A legend's exits need not be."""
        own = np.zeros(self.shape, bool) if self.cell_rewards is None else ~np.isnan(self.cell_rewards)
        goals = np.flatnonzero((self.cells == Cell.GOAL) & ~own)
        if not len(goals):
            return
        n_states = self.cells.size
        landings = [self._land(move, gust)[0] for move in range(self.n_actions) for gust in self._gusts]
        edges = np.stack(landings, axis=1).ravel()
        offsets = np.arange(0, len(edges) + 1, len(landings))
        graph = sparse.csr_array((np.ones(len(edges)), edges, offsets), (n_states, n_states))
        if not (reached := _reachable(graph, self.starts)[goals]).all():
            row, column = self.position(goals[reached.argmin()])
            raise ValueError(f"The goal at row {row}, column {column} cannot be reached from a start")
        exits = np.r_[goals, np.flatnonzero(own.ravel() & ~self.playable & (self.cells.ravel() != Cell.WALL))]
        if len(self.starts) > 1 and not (reached := _reachable(graph.T.tocsr(), exits)[self.starts]).all():
            row, column = self.position(self.starts[reached.argmin()])
            raise ValueError(f"No goal can be reached from the start at row {row}, column {column}")


def _reachable(graph: sparse.csr_array, sources: np.ndarray) -> np.ndarray:
    root = graph.shape[0]
    edges, offsets = np.r_[graph.indices, sources], np.r_[graph.indptr, graph.nnz + len(sources)]
    rooted = sparse.csr_array(
        (np.ones(len(edges)), edges.astype(np.int32), offsets.astype(np.int32)), (root + 1, root + 1)
    )
    reached = np.zeros(root + 1, bool)
    reached[breadth_first_order(rooted, root, return_predecessors=False)] = True
    return reached
