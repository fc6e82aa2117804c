"""The registered gridworlds. Sources: Sutton and Barto 2018; Russell and Norvig 2010; Sutton, Precup and Singh 1999."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
from scipy import ndimage

from tabular_envs.grid import Cell, Grid, Position, check_size, checked_position
from tabular_envs.legend import Legend
from tabular_envs.maps import parse_map, parse_with_legend, read_map
from tabular_envs.mdp import FiniteMDP


def teleport() -> Grid:
    jumps = {(0, 1): ((4, 1), 10.0), (0, 3): ((2, 3), 5.0)}
    return Grid(*parse_map(["SSSSS"] * 5), step_reward=0, bump_reward=-1, teleports=jumps)


def corners() -> Grid:
    return Grid(*parse_map(["GSSS", "SSSS", "SSSS", "SSSG"]))


def windy(king_moves: bool = False, stochastic_wind: bool = False) -> Grid:
    layout = ["." * 10] * 3 + ["S......G.."] + ["." * 10] * 3
    wind = (0, 0, 0, 1, 1, 1, 2, 2, 1, 0)
    return Grid(*parse_map(layout), wind=wind, king_moves=king_moves, stochastic_wind=stochastic_wind)


def cliff() -> Grid:
    return Grid(*parse_map(["." * 12] * 3 + ["SCCCCCCCCCCG"]))


def dyna_maze() -> Grid:
    layout = """
        .......#G
        ..#....#.
        S.#....#.
        ..#......
        .....#...
        .........
    """
    return Grid(*parse_map(layout), step_reward=0, goal_reward=1)


def four_rooms() -> Grid:
    layout = """
        #############
        #S....#.....#
        #.....#.....#
        #...........#
        #.....#.....#
        #.....#.....#
        ##.####.....#
        #.....###G###
        #.....#.....#
        #.....#.....#
        #...........#
        #.....#.....#
        #############
    """
    return Grid(*parse_map(layout), step_reward=0, goal_reward=1, slip=2 / 9, slip_back=1 / 9)


def russell_norvig() -> Grid:
    return Grid(*parse_map(["...G", ".#.H", "S..."]), step_reward=-0.04, goal_reward=1, hole_reward=-1, slip=0.2)


def random_walk() -> Grid:
    return Grid(*parse_map("H..S..G"), step_reward=0, goal_reward=1)


class MaximizationBias(Grid):
    """The row: end, B, A, end. In A only right and left are legal; in B all ten actions end with N(−0.1, 1)."""

    def __init__(self) -> None:
        super().__init__(*parse_map("H.SG"), step_reward=0)

    def with_walls(self, add: Iterable[Any] = (), remove: Iterable[Any] = ()) -> NoReturn:
        raise ValueError("MaximizationBias is only drawn as a grid, and cannot have walls")

    def compile(self, mask_walls: bool = False) -> FiniteMDP:
        b, a, right, left = 1, 2, 1, 3
        next_states = np.tile([[0], [0], [3], [3]], 10)
        next_states[a, left] = b
        rewards, noise, masks = np.zeros((4, 10)), np.zeros((4, 10)), np.ones((4, 10), bool)
        rewards[b], noise[b], masks[a] = -0.1, 1, np.isin(range(10), (right, left))
        start = np.eye(4)[a]
        return FiniteMDP.from_arrays(
            np.eye(4)[next_states], rewards, [0, 3], initial_distribution=start, action_masks=masks, reward_noise=noise
        )


def custom(
    layout: str | Iterable[Any] | None = None,
    map_file: str | os.PathLike[str] | None = None,
    start: Position | None = None,
    goal: Position | None = None,
    step_reward: float = -1.0,
    hole_reward: float | None = None,
    legend: Mapping[Any, Mapping[str, Any]] | None = None,
    **rules: Any,
) -> Grid:
    """A user's map, or a small example if none is given.

    :param start: replaces the map's starts, as `goal` replaces its goals.
    :param hole_reward: by default the cost of a step for each cell, and of at least 100 steps, so that a hole is no
        short cut.
    :param legend: your own symbols, such as `{"x": dict(reward=5, terminal=True)}`.
    :param rules: `slip`, `goal_reward`, `thin_walls` and the other fields of `Grid`.
    """
    if layout is not None and map_file is not None:
        raise ValueError("Give layout or map_file, not both")
    if map_file is None:
        cells, starts, rewards = parse_with_legend("S..#\n.#..\n.H.G" if layout is None else layout, Legend(legend))
    else:
        cells, starts, rewards = read_map(map_file, Legend(legend))
    refused = Cell.WALL, Cell.HOLE, Cell.CLIFF
    if goal is not None:
        cells[(cells == Cell.GOAL) & (rewards is None or np.isnan(rewards))] = Cell.FLOOR
        cells[goal := checked_position("goal", goal, cells, refused)] = Cell.GOAL
        if rewards is not None:
            rewards[goal] = np.nan
    if start is not None:
        starts = np.array([np.ravel_multi_index(checked_position("start", start, cells, refused), cells.shape)])
    if not len(starts):
        raise ValueError(
            "The map has no start. Mark a cell with S (not in a MovingAI map), or pass start=(row, column)."
        )
    if hole_reward is None and isinstance(step_reward, Real):
        hole_reward = min(step_reward, 0) * max(100, cells.size)
    rules |= {} if rewards is None else {"cell_rewards": rewards}
    grid = Grid(cells, starts, step_reward, hole_reward=0 if hole_reward is None else hole_reward, **rules)
    grid.check_reachable()
    return grid


def random(size: int | tuple[int, int] = 10, map_seed: int = 0, wall_density: float = 0.15, **rules: Any) -> Grid:
    """Random walls, with the start at the top left and the goal at the bottom right. Every open cell leads to the goal.

    :param size: the side, or (height, width).
    """
    shape: Any = size if np.shape(size) == (2,) else (size, size)
    height, width = shape
    if not all(isinstance(side, Integral) for side in shape) or min(height, width) < 1 or height == width == 1:
        raise ValueError(f"size must be an integer of at least 2, or (height, width), not {size!r}")
    if not (isinstance(map_seed, Integral) and map_seed >= 0) and map_seed is not None:
        raise ValueError(f"map_seed must be an integer of at least 0, not {map_seed!r}")
    if not (isinstance(wall_density, Real) and 0 <= float(wall_density) <= 1):
        raise ValueError(f"wall_density must be in [0, 1], not {wall_density!r}")
    height, width = int(height), int(width)
    check_size(height, width)
    rng = np.random.default_rng(map_seed)
    is_open = rng.random((height, width)) >= wall_density
    downward = rng.permutation(np.arange(height + width - 2) < height - 1)
    is_open[0, 0] = is_open[downward.cumsum(), (~downward).cumsum()] = True  # One sure way through.
    regions = ndimage.label(is_open)[0]
    cells = np.where(regions == regions[0, 0], Cell.FLOOR, Cell.WALL).astype(np.uint8)
    cells[-1, -1] = Cell.GOAL
    grid = Grid(cells, np.array([0]), **rules)
    if grid.teleports or grid.wind is not None:  # Either may block the sure way.
        grid.check_reachable()
    return grid
