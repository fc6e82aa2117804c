"""What a rule is given, and the pieces that rules are made of. A *row* is one state's `[A]` entries of a table."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from sb3_ext.ops.jit import inlined

#: A trace is dropped once it has decayed to this.
SMALLEST_TRACE = 1e-9
#: Stand for `learning_rate=None` and `"average"` in a `Step`.
COUNT_BASED, AVERAGE = -1.0, -2.0
#: A table's `.flat`, and a place in that, as any kind of integer.
Flat: TypeAlias = Any
Place: TypeAlias = Any
_CEILINGS = np.array([-np.inf, np.inf])


class Step(NamedTuple):
    """One transition, and the settings that hold for it."""

    state: int
    action: int
    reward: float
    next_state: int  #: at a time limit, the episode's last state
    terminated: bool
    truncated: bool
    mask: np.ndarray  #: [A], true for the actions that were legal in `state`
    next_mask: np.ndarray
    gamma: float
    epsilon: float
    learning_rate: float  #: negative if it goes by counts; `step_size` allows for that
    env: int  #: which of the envs took it
    age: int  #: the steps of all runs before it


class Tables(NamedTuple):
    """An agent's arrays, which a rule changes in place. Those that the agent has no use for are empty."""

    q: np.ndarray  #: [S, A], −∞ where an action is illegal
    counts: np.ndarray  #: [S, A], how much data each entry has had
    second_q: np.ndarray  #: for double learning
    second_counts: np.ndarray
    values: np.ndarray  #: [S], for prediction, like the next three
    value_counts: np.ndarray
    target_policy: np.ndarray  #: [S, A]
    behavior_policy: np.ndarray
    generator: np.ndarray  #: for `uniform`
    latest: np.ndarray  #: the fields of the last `Update`; empty in the compiled loop
    places: np.ndarray  #: [envs, capacity], the flat indices of each env's live traces, or of its episode's steps
    numbers: np.ndarray  #: [envs, 2, capacity], the traces; or the steps' rewards and their ratios or probabilities
    masks: np.ndarray  #: [envs, capacity, A], of the steps' states
    sizes: np.ndarray  #: [envs], how many of those are in use; 0 at the start of an episode
    occurrences: np.ndarray  #: [S·A + S], all 0 between steps; for finding first visits


class Update(NamedTuple):
    """new = old + step_size·(target − old), for Q(state, action). In prediction it is V(state), with no action."""

    state: int
    action: int | None
    old: float
    target: float
    step_size: float
    new: float


@inlined
def uniform(generator: np.ndarray) -> float:
    """A random number in [0, 1), by SplitMix64 (Steele et al. 2014). NumPy's generators cost a function call a draw."""
    generator[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = generator[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@inlined
def _if_legal(value: float, legal: bool) -> float:
    """Or else −∞. The compiler would turn a plain choice, with the comparison after it, into a mispredicted branch."""
    return min(value, _CEILINGS[np.uint8(legal)])


@inlined
def best_value(row: np.ndarray, mask: np.ndarray) -> float:
    """The largest legal entry."""
    best = -np.inf
    for action in range(len(row)):
        best = max(best, _if_legal(row[action], mask[action]))
    return best


@inlined
def expected_value(row: np.ndarray, mask: np.ndarray, epsilon: float) -> float:
    """The mean entry under the ε-greedy policy."""
    total, count = 0.0, 0
    for action in range(len(row)):
        total, count = total + (row[action] if mask[action] else 0.0), count + mask[action]
    return epsilon * total / count + (1 - epsilon) * best_value(row, mask)


@inlined
def epsilon_greedy(row: np.ndarray, other: np.ndarray, mask: np.ndarray, epsilon: float, generator: np.ndarray) -> int:
    """A legal action, by the sum of two rows, with ties broken at random. The loops have no branch to mispredict."""
    count = chosen = 0
    drawn = uniform(generator) if epsilon > 0 else 1.0
    if drawn < epsilon:
        for action in range(len(row)):
            count += mask[action]
        skip = int(drawn / epsilon * count)
        for action in range(len(row) - 1):
            skip -= mask[action]
            chosen += skip >= 0
        return chosen
    best = -np.inf
    for action in range(len(row)):
        value = _if_legal(row[action] + other[action], mask[action])
        count = 1 if value > best else count + (mask[action] & (value == best))
        best, chosen = value if value > best else best, action if value > best else chosen
    if count != 1:
        skip, chosen = int(uniform(generator) * count), 0
        for action in range(len(row) - 1):
            skip -= mask[action] & (not row[action] + other[action] < best)
            chosen += skip >= 0
    return chosen


@inlined
def epsilon_greedy_chance(row: np.ndarray, other: np.ndarray, mask: np.ndarray, epsilon: float, action: Place) -> float:
    """The probability with which `epsilon_greedy` takes a legal action."""
    own, n_legal, n_tied, n_better = row[action] + other[action], 0, 0, 0
    for rival in range(len(row)):
        value, legal = row[rival] + other[rival], mask[rival]
        n_legal, n_tied, n_better = (
            n_legal + legal,
            n_tied + (legal & (value == own)),
            n_better + (legal & (value > own)),
        )
    return epsilon / n_legal + (0.0 if n_better else (1 - epsilon) / n_tied)


@inlined
def best_action(row: np.ndarray, mask: np.ndarray, generator: np.ndarray) -> int:
    """The place of the largest legal entry, with ties broken at random."""
    return epsilon_greedy(row, row, mask, 0.0, generator)


@inlined
def chance(row: np.ndarray, mask: np.ndarray, action: int) -> float:
    """A fixed policy's probability once masked actions are taken out; uniform if that leaves nothing."""
    total = 0.0
    for other in range(len(row)):
        total += row[other] * mask[other]
    return mask[action] * (row[action] / total if total > 0 else 1 / mask.sum())


@inlined
def step_size(learning_rate: float, count: float) -> float:
    """The count-based size starts at 1 and falls as count^−0.75, slowly enough to forget early targets."""
    if learning_rate != COUNT_BASED:
        return 1 / count if learning_rate == AVERAGE else learning_rate
    root = math.sqrt(np.float32(10) / np.float32(count + 9))  # Single precision halves the wait for the roots.
    return np.float64(root * math.sqrt(root))


@inlined
def note(tables: Tables, place: int, old: float, target: float, size: float, new: float) -> None:
    if len(tables.latest):
        latest = tables.latest
        latest[0], latest[1], latest[2], latest[3], latest[4] = place, old, target, size, new


@inlined
def move_entry(tables: Tables, values: Flat, counts: Flat, place: Place, target: float, rate: float) -> None:
    """For a flat table."""
    counts[place] += 1
    old, size = values[place], step_size(rate, counts[place])
    values[place] = new = old + size * (target - old)
    note(tables, place, old, target, size, new)


@inlined
def place_of(step: Step) -> Place:
    """Of the step's state and action, in a flat table."""
    return np.uint64(step.state) * np.uint64(len(step.mask)) + np.uint64(step.action)


@inlined
def move_toward(tables: Tables, step: Step, target: float) -> None:
    """Q(s,a) ← Q(s,a) + α·(target − Q(s,a))."""
    move_entry(tables, tables.q.flat, tables.counts.flat, place_of(step), target, step.learning_rate)


@inlined
def move_along_traces(
    tables: Tables,
    values: Flat,
    counts: Flat,
    place: Place,
    step: Step,
    target: float,
    decay: float,
    accumulating: bool,
    ratio: float,
) -> None:
    """z ← ρ·(decay·z + 1 at `place`), then values += α·δ·z. Replacing traces first clear z at `place`."""
    old, size, own = values[place], 0, 1.0
    places, traces = tables.places[step.env], tables.numbers[step.env, 0]
    for entry in range(tables.sizes[step.env]):
        decayed = decay * traces[entry]
        if places[entry] == place:
            own += decayed * accumulating
        elif ratio * decayed > SMALLEST_TRACE:
            places[size], traces[size] = places[entry], ratio * decayed
            size += 1
    places[size], traces[size], tables.sizes[step.env] = place, ratio * own, size + 1
    counts[place] += 1
    for entry in range(size + 1):
        values[places[entry]] += step_size(step.learning_rate, counts[places[entry]]) * (target - old) * traces[entry]
    note(tables, place, old, target, step_size(step.learning_rate, counts[place]) * traces[size], values[place])
