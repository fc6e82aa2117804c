"""A colour scale for an agent that is still learning."""

from contextlib import suppress

import numpy as np

from sb3_ext.pictures.agent_view import AgentView, Tables
from sb3_ext.tabular import value_iteration
from tabular_envs.rendering.heat_map import round_numbers


def _rounded_range(numbers: np.ndarray) -> tuple[float, float]:
    low, high = numbers.min(), numbers.max()
    ticks = round_numbers(low, high, 10) if low < high else [low]
    return float(ticks[0]), float(ticks[-1])


class SteadyScale:
    """Spans the first values and those that learning should reach. It widens only if a third lie well outside."""

    def __init__(self, view: AgentView, tables: Tables) -> None:
        model, mdp, self._states = view.model, view.world.mdp, view.world.playable
        known = [tables.get("values", np.zeros(len(self._states)))]
        if mdp is not None and view.copy.is_plain and model.get_vec_normalize_env() is None:
            with suppress(ValueError):  # Without a discount, the values may have no bound.
                predicts, gamma = getattr(model, "PREDICTS", False), getattr(model, "gamma", 0.99)
                known.append(view.exact_values(tables["policy"]) if predicts else value_iteration(mdp, gamma).values)
        self._limits = _rounded_range(self._shown(np.array(known)))

    def _shown(self, values: np.ndarray) -> np.ndarray:
        return np.nan_to_num(values[..., self._states], posinf=0, neginf=0)

    def limits(self, tables: Tables, show: str) -> tuple[float, float] | None:
        """None for counts, which only grow."""
        if show == "visits" or "values" not in tables:
            return None
        (low, high), values = self._limits, self._shown(tables["values"])
        if np.mean(np.abs(values - (low + high) / 2) > 0.6 * (high - low)) > 1 / 3:
            self._limits = _rounded_range(np.r_[low, high, np.quantile(values, (0.05, 0.95))])
        return self._limits
