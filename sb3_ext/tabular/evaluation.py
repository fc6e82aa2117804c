"""The exact values of a fixed policy."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import bicgstab, splu

#: Up to this many states, factorising is quick however the states are connected.
ALWAYS_FACTORIZE = 1000


def solve(chain: sparse.csr_array, rewards: np.ndarray, gamma: float) -> np.ndarray:
    """V = rewards + γ·chain·V, to rounding error. At γ = 1 the chain must end with probability 1."""
    system = sparse.eye_array(len(rewards), format="csr") - gamma * chain
    if len(rewards) > ALWAYS_FACTORIZE:
        # A well-mixed chain would fill a factorisation in, and is just where a Krylov method needs few steps.
        values = np.zeros(len(rewards))
        with np.errstate(all="ignore"):
            for _ in range(4):
                residual = rewards - system @ values
                if (size := np.abs(residual).max()) <= 2e-15 * np.abs(values).max():
                    return values
                correction = bicgstab(system, residual / size, rtol=1e-9, maxiter=40)[0]
                if not np.abs(residual / size - system @ correction).max() < 1e-3:
                    break
                values += size * correction
    factors = splu(system.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    return factors.solve(rewards)


def can_reach(chain: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """Which states have a path to a state that is true in `targets`. The chain must store no zeros."""
    if not targets.any():
        return targets.copy()
    backward = chain.T.tocsr()
    backward.indices, backward.indptr = backward.indices.astype(np.int32), backward.indptr.astype(np.int32)
    return np.isfinite(dijkstra(backward, indices=targets.nonzero()[0], unweighted=True, min_only=True))


def unbounded(state: int, why: str) -> ValueError:
    return ValueError(f"At gamma=1 the values are unbounded: from state {state}, {why}. Use gamma < 1.")


def solve_undiscounted(
    chain: sparse.csr_array, rewards: np.ndarray, may_end: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """At γ = 1, for a chain that need not end: 0 where nothing more is paid, −∞ where costs may never stop."""
    settled = ~can_reach(chain, rewards != 0)
    trapped = ~can_reach(chain, may_end | settled)
    if (gaining := trapped & (rewards > 0)).any():
        raise unbounded(int(gaining.argmax()), "the policy never ends and is paid on the way")
    doomed = can_reach(chain, trapped)
    if (doomed & starts).any():
        raise unbounded(int((doomed & starts).argmax()), "the policy may never end, and goes on paying costs")
    open_states = ~(settled | doomed)
    values = np.where(doomed, -np.inf, 0.0)
    if open_states.any():
        values[open_states] = solve(chain[open_states][:, open_states], rewards[open_states], 1.0)
    return values
