"""Running statistics. No constant here has a unit, so scaling the data by 2^k scales the results exactly."""

import numpy as np

from sb3_ext.ops.jit import compiled, internal, vectorized

#: Nothing seen so far lies more than this many scales from the centre, however rare it was.
LARGEST_SEEN = 5.0


def merge_moments(moments: np.ndarray, count: float, rows: np.ndarray) -> None:
    """Update the `[4, F]` mean, deviation, least and greatest of `count` rows by `[N, F]` more (Chan et al. 1979)."""
    share, columns = len(rows) / (count + len(rows)), rows.T.astype(np.float64, order="C")
    mean, deviation, least, greatest = moments.astype(np.float64)
    shift = columns.mean(1) - mean
    variance = (1 - share) * (deviation**2 + share * shift**2) + share * columns.var(1)
    moments[:2] = mean + share * shift, np.sqrt(variance)
    moments[2:] = np.minimum(least, columns.min(1)), np.maximum(greatest, columns.max(1))


@internal
def mean_and_scatter(values: np.ndarray) -> tuple[float, float]:
    """The second is the sum of squared deviations."""
    total = scatter = 0.0
    for value in values:
        total += value
    mean = total / len(values)
    for value in values:
        scatter += (value - mean) * (value - mean)
    return mean, scatter


def feature_gains(moments: np.ndarray) -> np.ndarray:
    """1 / scale. A feature that has not varied has no unit yet, and is left out by a gain of 0."""
    mean, deviation, least, greatest = moments
    scales = np.maximum(deviation, np.maximum(greatest - mean, mean - least) / LARGEST_SEEN)
    return np.divide(1, scales, out=np.zeros_like(scales), where=(greatest > least) & (scales > 1e-37))


def magnitude(moments: np.ndarray) -> float:
    """The scale about zero of one quantity; 0 if it has only been zero."""
    mean, deviation, least, greatest = moments.ravel().tolist()
    return max((mean * mean + deviation * deviation) ** 0.5, max(greatest, -least) / LARGEST_SEEN)


@vectorized
def standardize(rows: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """clip((x − centre)·gain, ±limit), with those three as the rows of `transform`."""
    result = np.empty(rows.shape, np.float32)
    for row in range(rows.shape[0]):
        for feature in range(rows.shape[1]):
            value = (rows[row, feature] - transform[0, feature]) * transform[1, feature]
            result[row, feature] = min(max(value, -transform[2, feature]), transform[2, feature])
    return result


@compiled
def past_returns(rewards: np.ndarray, dones: np.ndarray, carried: np.ndarray, gamma: float) -> np.ndarray:
    """R ← γR + r within each episode of `[T, envs]` steps: returns with time reversed. `carried` holds each env's R."""
    sums = np.empty(rewards.shape)
    for step in range(len(rewards)):
        for env in range(len(carried)):
            sums[step, env] = gamma * carried[env] + rewards[step, env]
            carried[env] = 0.0 if dones[step, env] else sums[step, env]
    return sums
