"""Distributions of return on a fixed, increasing set of atoms (Bellemare et al. 2017)."""

import numpy as np

from sb3_ext.ops.jit import compiled


def signed_log_atoms(n_atoms: int, limit: float, resolution: float) -> np.ndarray:
    """Atoms from −limit to limit: evenly spaced within ±resolution, and in constant ratio beyond."""
    return resolution * np.sinh(np.linspace(-1, 1, n_atoms) * np.arcsinh(limit / resolution))


@compiled
def project(probabilities: np.ndarray, returns: np.ndarray, discounts: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """The distribution of return + discount·Z on the atoms, where Z has the `[B, K]` probabilities.

    Each mass is split between its two neighbours so that the mean is kept; beyond the ends it goes to the end atom.
    """
    projected = np.zeros(probabilities.shape, np.float32)
    for row in range(len(returns)):
        below = 0
        for atom in range(len(atoms)):
            value = min(max(returns[row] + discounts[row] * atoms[atom], atoms[0]), atoms[-1])
            while atoms[below + 1] < value:
                below += 1
            upper_share = (value - atoms[below]) / (atoms[below + 1] - atoms[below])
            projected[row, below] += probabilities[row, atom] * (1 - upper_share)
            projected[row, below + 1] += probabilities[row, atom] * upper_share
    return projected
