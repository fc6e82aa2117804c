"""What an agent has learned, in the form that is drawn."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Overlay:
    """The heat map shows `q_values` if given, else `values`, else `visits`. NaN and infinite entries stay blank.

    :param values: `[S]` or `[height, width]`.
    :param policy: `[S, A]` probabilities, or `[S]` actions; drawn as arrows.
    :param q_values: `[S, A]`; drawn as a triangle an action.
    :param visits: `[S]` counts.
    :param limits: the two ends of the colour scale; None takes the lowest and the highest number shown.
    """

    values: Any = None
    policy: Any = None
    q_values: Any = None
    visits: Any = None
    title: str = ""
    limits: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        limits = self.limits
        if limits is not None and not (np.shape(limits) == (2,) and -np.inf < limits[0] <= limits[1] < np.inf):
            raise ValueError(f"limits must be two finite numbers, the lower one first, not {limits!r}")

    def fitted(self, world: Any, n_actions: int) -> "Overlay":
        """A checked copy, with NaN in the states where nobody acts.

        :param world: has `playable` and `shape`, as a `Grid` does.
        """
        playable = world.playable

        def fit(name: str, table: Any, *tail: int) -> np.ndarray | None:
            if table is None:
                return None
            shape = (len(playable), *tail)
            if np.shape(table) not in (shape, (*world.shape, *tail)):
                raise ValueError(f"{name} must have the shape {shape}, not {np.shape(table)}")
            array = np.array(table, np.float64).reshape(shape)
            array[~np.isfinite(array)] = array[~playable] = np.nan
            return array

        policy = self.policy
        if policy is not None and np.size(policy) == len(playable):
            policy = np.ravel(policy)[:, None] == np.arange(n_actions)
        return replace(
            self,
            values=fit("values", self.values),
            policy=fit("policy", policy, n_actions),
            q_values=fit("q_values", self.q_values, n_actions),
            visits=fit("visits", self.visits),
        )
