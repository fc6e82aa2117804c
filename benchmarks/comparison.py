"""How a speed comparison is stated."""

from collections.abc import Callable
from dataclasses import dataclass

#: Does the untimed set-up and returns the job to time. The job returns how many units of work it did.
Side = Callable[[], Callable[[], float]]


@dataclass
class Comparison:
    """`target` is the ratio wanted over the fastest peer, or a ratio for each peer."""

    title: str
    unit: str
    ours: Side
    peers: dict[str, Side]
    target: float | dict[str, float]
