"""Default schedules go by the work done so far, and not by the length of a call, so `learn` may be called in pieces."""

import math

#: While this many episodes in a row have equalled the best so far, a default rate is cut to this share.
STREAK, RESTING_SHARE = 3, 0.1


class FallingRate:
    """peak / (1 + updates / half_life), and at least a fiftieth of the peak. Saved models name this class."""

    #: The least and the greatest return of an episode, and how many of the latest had the greatest.
    _worst, _best, _streak = math.inf, -math.inf, 0

    def __init__(self, peak: float, half_life: float) -> None:
        self.peak, self.half_life = peak, half_life
        #: The agent counts them, from the last `learn` that reset its timesteps.
        self.n_updates: float = 0

    def restart(self) -> None:
        self.n_updates, self._worst, self._best, self._streak = 0, math.inf, -math.inf, 0

    def follow(self, episode_return: float) -> None:
        self._streak = self._streak + 1 if episode_return == self._best else int(episode_return > self._best)
        self._worst, self._best = min(self._worst, episode_return), max(self._best, episode_return)

    @property
    def is_resting(self) -> bool:
        """An agent that keeps getting full marks has little to gain from large steps, and its policy to lose."""
        return self._streak >= STREAK and self._worst < self._best

    def __call__(self, progress_remaining: float) -> float:
        return self.peak * max((RESTING_SHARE if self.is_resting else 1) / (1 + self.n_updates / self.half_life), 0.02)

    def __repr__(self) -> str:
        return f"FallingRate(peak={self.peak:g}, half_life={self.half_life:g})"
