"""Default schedules go by the work done so far, and not by the length of a call, so `learn` may be called in pieces."""


class FallingRate:
    """peak / (1 + updates / half_life), and at least a fiftieth of the peak. Saved models name this class."""

    def __init__(self, peak: float, half_life: float) -> None:
        self.peak, self.half_life = peak, half_life
        #: The agent counts them, from the last `learn` that reset its timesteps.
        self.n_updates = 0

    def __call__(self, progress_remaining: float) -> float:
        return self.peak * max(1 / (1 + self.n_updates / self.half_life), 0.02)

    def __repr__(self) -> str:
        return f"FallingRate(peak={self.peak:g}, half_life={self.half_life:g})"
