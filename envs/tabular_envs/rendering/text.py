"""The `ansi` render mode."""

import numpy as np

from tabular_envs.grid import Grid
from tabular_envs.rendering.overlay import Overlay

_CELLS, _ARROWS = np.array(list(".#GHC~"), object), np.array(list("↑→↓←↗↘↙↖"), object)


def draw_text(grid: Grid, overlay: Overlay, state: int | None) -> str:
    """The map's own symbols, the policy's likeliest moves, `A` for the agent, and the wind under its columns."""
    symbols = _CELLS[grid.cells.ravel()]
    if len(grid.starts) == 1:
        symbols[grid.starts] = "S"
    if overlay.policy is not None:
        moves = np.nan_to_num(overlay.policy[:, : grid.n_actions])
        symbols[moves.any(1)] = _ARROWS[moves.argmax(1)][moves.any(1)]
    for source in grid.teleports:
        symbols[grid.state(source)] = "T"
    if state is not None:
        symbols[state] = "\x1b[7mA\x1b[0m"
    rows = [*symbols.reshape(grid.shape), *([map(str, grid.wind)] if grid.wind else [])]
    return "".join(" ".join(row) + "\n" for row in rows)
