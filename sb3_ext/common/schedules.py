"""Default schedules go by the work done so far, and not by the length of a call, so `learn` may be called in pieces."""

import math
from collections.abc import Sequence
from typing import Any

#: While this many episodes in a row have equalled the best so far, a default rate is cut to this share.
STREAK, RESTING_SHARE = 3, 0.1


class FallingRate:
    """peak / (1 + updates / half_life), and at least a fiftieth of the peak. Saved models name this class."""

    #: The least and the greatest return of an episode, and whether the latest ones all had the greatest.
    _range, _is_resting = (math.inf, -math.inf), False
    _newest: dict[str, Any] | None = None

    def __init__(self, peak: float, half_life: float) -> None:
        self.peak, self.half_life = peak, half_life
        #: The agent counts them, from the last `learn` that reset its timesteps.
        self.n_updates: float = 0

    def restart(self) -> None:
        self.n_updates, self._range, self._is_resting = 0, FallingRate._range, False

    def follow(self, episodes: Sequence[dict[str, Any]]) -> None:
        """An agent that keeps getting full marks has little to gain from large steps, and its policy to lose."""
        if len(episodes) >= STREAK and episodes[-1] is not self._newest:
            returns, self._newest = [episode["r"] for episode in episodes], episodes[-1]
            self._range = worst, best = min(self._range[0], *returns), max(self._range[1], *returns)
            self._is_resting = worst < best == min(returns[-STREAK:])

    def __call__(self, progress_remaining: float) -> float:
        return self.peak * max((RESTING_SHARE if self._is_resting else 1) / (1 + self.n_updates / self.half_life), 0.02)

    def __repr__(self) -> str:
        return f"FallingRate(peak={self.peak:g}, half_life={self.half_life:g})"
