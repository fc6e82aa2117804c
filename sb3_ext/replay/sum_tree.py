"""Sampling in proportion to priority (Schaul et al. 2016)."""

import numpy as np

from sb3_ext.ops.jit import compiled


@compiled
def _assign(nodes: np.ndarray, slots: np.ndarray, masses: np.ndarray) -> None:
    for index in range(len(slots)):
        node = len(nodes) // 2 + slots[index]
        nodes[node] = masses[index]
        while node > 1:
            node //= 2
            # Summed anew, since adding differences lets rounding errors pile up.
            nodes[node] = nodes[2 * node] + nodes[2 * node + 1]


@compiled
def _draw(nodes: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first_leaf = len(nodes) // 2
    leaves = np.ones(len(uniforms), np.int64)
    left = (np.arange(len(uniforms)) + uniforms) * (nodes[1] / len(uniforms))
    # All draws go down a level together, so that their cache misses overlap.
    while leaves[0] < first_leaf:
        for index in range(len(uniforms)):
            child = 2 * leaves[index]
            # Rounding must never lead into an empty branch.
            right = (left[index] >= nodes[child]) & (nodes[child + 1] > 0)
            left[index] -= right * nodes[child]
            leaves[index] = child + right
    return leaves - first_leaf, nodes[leaves]


class SumTree:
    """Non-negative masses of `size` slots, all 0 at first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._nodes = np.zeros(2 << (size - 1).bit_length())

    @property
    def masses(self) -> np.ndarray:
        return self._nodes[len(self._nodes) // 2 :][: self.size]

    @property
    def total(self) -> float:
        return self._nodes.item(1)

    def assign(self, slots: np.ndarray, masses: np.ndarray) -> None:
        _assign(self._nodes, slots, masses)

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """One slot from each of `count` equal shares of the total mass, and the masses of those slots."""
        return _draw(self._nodes, np.random.random(count))
