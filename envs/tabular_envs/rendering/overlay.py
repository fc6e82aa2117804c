"""What an agent has learned, in the form that is drawn."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tabular_envs.grid import Grid


@dataclass(frozen=True)
class Overlay:
    """The heat map shows `q_values` if given, else `values`, else `visits`. NaN and infinite entries stay blank.

    :param values: `[S]` or `[height, width]`.
    :param policy: `[S, A]` probabilities, or `[S]` actions; drawn as arrows.
    :param q_values: `[S, A]`; drawn as a triangle an action.
    :param visits: `[S]` counts.
    """

    values: Any = None
    policy: Any = None
    q_values: Any = None
    visits: Any = None
    title: str = ""

    def fitted(self, grid: Grid, n_actions: int) -> "Overlay":
        """A checked copy, with NaN in the states where nobody acts."""

        def fit(name: str, table: Any, *tail: int) -> np.ndarray | None:
            if table is None:
                return None
            shape = (grid.cells.size, *tail)
            if np.shape(table) not in (shape, (*grid.shape, *tail)):
                raise ValueError(f"{name} must have the shape {shape}, not {np.shape(table)}")
            array = np.array(table, np.float64).reshape(shape)
            array[~np.isfinite(array)] = array[~grid.playable] = np.nan
            return array

        policy = self.policy
        if policy is not None and np.size(policy) == grid.cells.size:
            policy = np.ravel(policy)[:, None] == np.arange(n_actions)
        return replace(
            self,
            values=fit("values", self.values),
            policy=fit("policy", policy, n_actions),
            q_values=fit("q_values", self.q_values, n_actions),
            visits=fit("visits", self.visits),
        )
