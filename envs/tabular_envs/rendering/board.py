"""Where in a picture each state of an env lies, and what there is to see before anything is learned."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tabular_envs.grid import Cell, Grid, Position

#: In the order of a grid's actions.
DIRECTIONS = ("up", "right", "down", "left", "up-right", "down-right", "down-left", "up-left")


@dataclass
class Panel:
    """A rectangle of cells.

    :param states: `[height, width]`; −1 where nobody acts.
    :param ground: `[height, width]` of `Cell`.
    :param labels: in the middle of cells where nobody acts.
    :param marks: for the upper corners of a cell, parted by a space.
    :param fences: each between two neighbours.
    :param jumps: from one cell to another.
    :param axes: for the columns and then the rows, a name and a label each.
    """

    states: np.ndarray
    ground: np.ndarray
    title: str = ""
    starts: Sequence[Position] = ()
    labels: dict[Position, str] = field(default_factory=dict)
    marks: dict[Position, str] = field(default_factory=dict)
    fences: Sequence[tuple[Position, Position]] = ()
    jumps: Sequence[tuple[Position, Position]] = ()
    wind: Sequence[int] = ()
    axes: Sequence[tuple[str, Sequence[str]]] = ()


@dataclass
class Board:
    """Panels of one shape. An action that is one of `DIRECTIONS` is drawn as an arrow, and any other by its name."""

    panels: list[Panel]
    actions: Sequence[str]


def board_of(grid: Grid) -> Board:
    states = np.where(grid.playable, np.arange(grid.cells.size), -1).reshape(grid.shape)
    panel = Panel(states, grid.cells.copy(), wind=() if grid.wind is None else [int(push) for push in grid.wind])
    panel.starts = list(map(grid.position, grid.starts)) if len(grid.starts) <= 4 else []
    rewards = np.where(grid.cells == Cell.CLIFF, grid.cliff_reward, grid.entry_rewards)
    for position in map(grid.position, np.flatnonzero(~grid.playable & (grid.cells != Cell.WALL).ravel()).tolist()):
        panel.labels[position] = f"{rewards[position]:+g}" if rewards[position] else Cell(grid.cells[position]).name[0]
    for position in map(grid.position, np.flatnonzero(grid.playable & (rewards != 0).ravel()).tolist()):
        panel.marks[position] = f"{'S' * (position in panel.starts)} {rewards[position]:+g}"
    panel.fences = grid.thin_walls
    panel.jumps = [(source, target) for source, (target, _) in grid.teleports.items()]
    for index, (source, (target, reward)) in enumerate(grid.teleports.items()):
        letter = chr(ord("A") + index % 26)
        panel.marks[source] = f"{letter} {reward:+g}"
        panel.marks.setdefault(target, f"{letter}′")
    return Board([panel], DIRECTIONS[: grid.n_actions])
