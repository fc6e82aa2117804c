"""What a policy would earn, estimated from another's log."""

import math
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy.special import stdtrit
from stable_baselines3.common.callbacks import BaseCallback, EveryNTimesteps

from sb3_ext.common.arguments import check_known
from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.common.files import PathLike
from sb3_ext.data.demonstrations import Demonstrations, as_demonstrations
from sb3_ext.offline.fitted_q import NetworkFit, TableFit, Values, recurring_states
from sb3_ext.offline.logged_steps import LoggedSteps
from sb3_ext.ops.returns import discounted_sums

METHODS = ("fqe", "importance", "doubly_robust")
N_RESAMPLES = 200


@dataclass(frozen=True)
class Estimate:
    """An expected discounted return, and its 95% interval.

    :param coverage: the share of the policy's discounted future that the log speaks for. The interval widens as this
        falls, and has no bounds at 0.
    """

    value: float
    low: float
    high: float
    coverage: float

    def __str__(self) -> str:
        return f"{self.value:.4g} (95% interval {self.low:.4g} to {self.high:.4g}, coverage {self.coverage:.0%})"


class _Weights:
    """w_t = Π_{j≤t} π/μ, as a share of the sum over episodes at t. An episode that is over keeps its last weight."""

    def __init__(self, steps: LoggedSteps) -> None:
        self.steps, ratios = steps, steps.taken(steps.policy) / steps.logged_chances
        self.logs = np.log(np.where(ratios > 0, ratios, 1))
        self.logs, n_zeros = (self._so_far(terms) for terms in (self.logs, (ratios == 0).astype(float)))
        self.logs[n_zeros > 0] = -np.inf
        self.n_times, self.lasts = steps.times.max() + 1, steps.ends.nonzero()[0]
        # Sums are taken relative to the largest weight of their time, since weights pass the range of a float.
        self.peaks = np.full(self.n_times, -1e300)
        np.maximum.at(self.peaks, steps.times, self.logs)
        self.relative = np.exp(self.logs - self.peaks[steps.times])

    def _so_far(self, terms: np.ndarray) -> np.ndarray:
        return discounted_sums(terms[::-1].copy(), (self.steps.times == 0)[::-1].copy(), 1.0)[::-1].copy()

    def _by_time(self, terms: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        return np.bincount(self.steps.times[rows], terms[rows], self.n_times)

    def shares(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each step's share before its action and after it."""
        steps, weights = self.steps, counts[self.steps.episodes] * self.relative
        with np.errstate(divide="ignore"):
            running, ending = (np.log(self._by_time(weights, rows)) + self.peaks for rows in (slice(None), self.lasts))
        totals = np.logaddexp(running, np.r_[-np.inf, np.logaddexp.accumulate(ending)[:-1]])
        after = weights * np.exp(np.minimum(self.peaks - totals, 700))[steps.times]
        before = np.roll(after, 1)
        before[steps.firsts] = counts / counts.sum()
        return before, after

    def estimate(self, counts: np.ndarray, values: Values, doubly_robust: bool) -> float:
        """Σ_t γ^t Σ_i [w_t·(r − Q̂) + w_{t−1}·V̂] (Thomas & Brunskill 2016), or only Σ_t γ^t Σ_i w_t·r.

        The reward of a step at which an episode was cut includes γV̂ of what follows. So does the sum of w_t·r, from
        the time at which no running episode agrees with the policy any more.
        """
        steps, (before, after) = self.steps, self.shares(counts)
        rewards = steps.rewards + steps.ends * steps.discounts * values.expected[steps.successors]
        expected = before * values.expected[: len(before)]
        if doubly_robust:
            terms = after * (rewards - values.taken) + expected
        else:
            terms = after * rewards + expected * (self._by_time(after) == 0)[steps.times]
        return float(self._by_time(terms) @ steps.gamma ** np.arange(self.n_times))

    def doubt(self) -> float:
        """The discounted share of the future that rests on few episodes, or none, of those that were running."""
        before = self.shares(np.ones(self.steps.n_episodes))[0]
        running, squares = self._by_time(np.ones(len(before))), self._by_time(self.relative**2)
        effective = self._by_time(self.relative) ** 2 / np.maximum(squares, 1)
        doubts = np.maximum.accumulate(np.maximum(1 - effective / running, 0) / (1 + effective) ** 2)
        return float(np.diff(doubts, prepend=0) * self._by_time(before) @ self.steps.gamma ** np.arange(self.n_times))


def _check(model: Any, log: Demonstrations, method: str) -> None:
    check_choice("method", method, METHODS)
    if not isinstance(space := getattr(model, "action_space", None), spaces.Discrete):
        raise ValueError(f"estimate_return needs a model with Discrete actions, and this one has {space}")
    if log[0].rewards is None:
        raise ValueError("This log has no rewards, so no return can be estimated from it")
    unknown = [index for index, episode in enumerate(log) if episode.probabilities is None]
    if unknown and method != "fqe":
        raise ValueError(
            f"method={method!r} needs the log's probabilities, the chance with which the logger took each action, and "
            f"episode {unknown[0]} has none. Record them, or use method='fqe'."
        )


def estimate_return(
    model: Any,
    log: Any,
    method: str = "fqe",
    gamma: float | None = None,
    deterministic: bool = True,
    *,
    n_updates: int = 8000,
    seed: int | None = 0,
) -> Estimate:
    """The model's expected discounted return from the log's first states, with no time limit, and without an env.

    :param model: any agent with Discrete actions, ours or SB3's.
    :param log: a `Demonstrations`, or what `Demonstrations.load` takes.
    :param method: `"fqe"`, fitted Q evaluation; `"importance"`, weighted per-decision importance sampling; or
        `"doubly_robust"`. The last two need the log's `probabilities`.
    :param gamma: None is the model's, or 0.99 if it has none.
    :param deterministic: as in `predict`.
    :param n_updates: of each network. Where the log's states recur, a table is solved exactly instead.
    :param seed: of the bootstrap and the networks. No other random numbers are drawn.
    """
    _check(model, log := as_demonstrations(log), method)
    check_number("gamma", gamma := getattr(model, "gamma", 0.99) if gamma is None else gamma, 0, 1)
    check_count("n_updates", n_updates)
    steps, rng, size = LoggedSteps(model, log, float(gamma), deterministic), np.random.default_rng(seed), len(log)
    states = recurring_states(steps)
    fit = NetworkFit(steps, n_updates, rng) if states is None else TableFit(steps, states)
    weights = None if method == "fqe" else _Weights(steps)

    def estimate(counts: np.ndarray, values: Values) -> float:
        if weights is None:
            return float(counts @ values.expected[steps.firsts] / size)
        return weights.estimate(counts, values, method == "doubly_robust")

    # Networks are too slow to fit to every resample, so each serves several, and their mean gives the value.
    resamples, found, whole = rng.multinomial(size, np.full(size, 1 / size), N_RESAMPLES), [], []
    for first in range(fit.n_fits):
        values = fit.values(resamples[first])
        found += [estimate(counts, values) for counts in resamples[first :: fit.n_fits]]
        whole += [estimate(np.ones(size), values)] if states is None else []
    if states is not None:
        whole = [estimate(np.ones(size), values := fit.values(np.ones(size, int)))]
    value, gaps = float(np.mean(whole)), fit.gaps(values)

    uncovered, freedom = round(min(gaps.uncovered, 1), 9), min(fit.n_fits, size) - 1
    if not freedom or uncovered == 1 or (uncovered and not steps.return_size):
        return Estimate(value, -math.inf, math.inf, 1 - uncovered)
    variance = np.mean(np.square(np.subtract(found, value))) * (1 + 1 / freedom) + gaps.variance
    reach = stdtrit(freedom, 0.975) * math.sqrt(variance) + steps.return_size * uncovered / (1 - uncovered)
    if weights is not None:  # Where few episodes carry the weight, a bootstrap does not show what the others hide.
        reach += weights.doubt() * (steps.return_size if method == "importance" else values.errors(steps).std())
        uncovered = max(uncovered, weights.doubt() * (method == "importance"))
    return Estimate(value, float(value - reach), float(value + reach), 1 - uncovered)


class _Estimator(BaseCallback):
    def _on_step(self) -> bool:
        self.parent.evaluate()  # type: ignore[union-attr]
        return True


class EstimateCallback(EveryNTimesteps):
    """Estimates the model's return now and then, and when learning ends, and keeps the best checkpoint.

    `estimates` maps each timestep to its `Estimate`, and `best_timestep` is the best one's key.

    :param eval_freq: timesteps between estimates.
    :param best_model_save_path: a folder for `best_model.zip`.
    :param options: for `estimate_return`, such as `method`.
    """

    def __init__(self, log: Any, eval_freq: int, best_model_save_path: PathLike | None = None, **options: Any) -> None:
        check_count("eval_freq", eval_freq)
        check_known(EstimateCallback, options, list(signature(estimate_return).parameters)[2:])
        super().__init__(eval_freq, _Estimator())
        self.log, self.best_model_save_path, self.options = as_demonstrations(log), best_model_save_path, options
        self.estimates: dict[int, Estimate] = {}
        self.best: Estimate | None = None
        self.best_timestep: int | None = None

    def _on_training_start(self) -> None:
        _check(self.model, self.log, self.options.get("method", "fqe"))
        self.last_time_trigger = self.model.num_timesteps

    def _on_training_end(self) -> None:
        if self.model.num_timesteps > self.last_time_trigger:
            self.evaluate()

    def evaluate(self) -> None:
        timestep = self.model.num_timesteps
        found = self.estimates[timestep] = estimate_return(self.model, self.log, **self.options)
        for name, figure in vars(found).items():
            self.logger.record(f"estimate/{name}", figure)
        self.logger.dump(timestep)
        if self.best is None or _merit(found) > _merit(self.best):
            self.best, self.best_timestep = found, timestep
            if self.best_model_save_path is not None:
                Path(self.best_model_save_path).mkdir(parents=True, exist_ok=True)
                self.model.save(Path(self.best_model_save_path, "best_model.zip"))


def _merit(estimate: Estimate) -> tuple[float, float]:
    """A value that the log does not vouch for must not win, so the lower end of the interval decides."""
    return estimate.low, estimate.value
