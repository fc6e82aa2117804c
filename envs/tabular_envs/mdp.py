"""The sparse model that stepping, planning and compiled learning all read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

import gymnasium as gym
import numpy as np
from scipy import sparse

from tabular_envs.exploring import explore

Outcome = tuple[float, int, float, bool]
#: Wide enough for probabilities that were computed in single precision.
PROBABILITY_TOLERANCE = 1e-5


def _indices(name: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "iu" and not (array.dtype.kind == "f" and np.array_equal(array, np.rint(array))):
        raise ValueError(f"{name} must be integers")
    return array


def _terminal_flags(terminal: Any, n_states: int) -> np.ndarray:
    """From state numbers, or from a flag for each state."""
    given = np.ravel([] if terminal is None else list(terminal) if isinstance(terminal, Set) else terminal)
    if given.dtype != bool:
        given = _indices("terminal", given).astype(np.int64)
    binary = np.isin(given, (0, 1)).all()
    could_be_flags = binary and len(given) == n_states
    could_be_states = (
        given.dtype != bool
        and ((-n_states <= given) & (given < n_states)).all()
        and not (binary and len(np.unique(given)) < len(given))
    )
    if could_be_flags and could_be_states:
        raise ValueError(f"terminal={given.tolist()} is ambiguous: it could be flags or state numbers. Pass booleans.")
    if not (could_be_flags or could_be_states):
        raise ValueError(f"terminal must be {n_states} flags, or state numbers below {n_states}, not {given}")
    flags = np.zeros(n_states, bool)
    flags[given.astype(bool) if could_be_flags else given] = True
    return flags


def _is_sparse(array: Any) -> bool:
    """A sparse matrix, or a sequence of them, as pymdptoolbox has one for each action."""
    is_sequence = isinstance(array, list | tuple) or getattr(array, "dtype", None) == np.object_
    return sparse.issparse(array) or (is_sequence and any(map(sparse.issparse, array)))


def _shape(array: Any) -> tuple[int, ...]:
    return (len(array), *array[0].shape) if _is_sparse(array) and not sparse.issparse(array) else np.shape(array)


def _by_pair(array: Any, n_states: int, action_first: bool) -> sparse.csr_array:
    """`[S·A, S]` with row s·A + a."""
    if _is_sparse(array):
        matrix = sparse.csr_array(array if sparse.issparse(array) else sparse.vstack(list(array)))
    else:
        matrix = sparse.csr_array(np.asarray(array, np.float64).reshape(-1, n_states))
    return matrix[np.arange(matrix.shape[0]).reshape(-1, n_states).T.ravel()] if action_first else matrix


@dataclass(eq=False, repr=False)
class FiniteMDP:
    """The outcomes of action a in state s are entries `offsets[row]` to `offsets[row + 1]`, with row = s·n_actions + a.

    Each outcome has a probability, a next state, a reward and a flag that ends the episode. A next state may repeat.

    :param initial_distribution: `[S]`; uniform if None.
    :param action_masks: `[S, A]`, true where an action is legal; None if all are.
    :param reward_noise: `[S, A]`, the deviation of Gaussian noise added to the reward; None for none.
    :param states: a label for each state, by default its number. `actions` is the same for actions.
    """

    n_states: int
    n_actions: int
    offsets: np.ndarray
    probabilities: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    initial_distribution: np.ndarray = None  # type: ignore[assignment]
    action_masks: np.ndarray | None = None
    reward_noise: np.ndarray | None = None
    states: Sequence[Any] = field(default=(), compare=False)
    actions: Sequence[Any] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        self.n_states, self.n_actions = int(self.n_states), int(self.n_actions)
        self.offsets = np.ascontiguousarray(_indices("offsets", self.offsets), np.int64)
        self.probabilities = np.ascontiguousarray(self.probabilities, np.float64)
        self.rewards = np.ascontiguousarray(self.rewards, np.float64)
        self.terminations = np.ascontiguousarray(self.terminations, bool)
        self.next_states = _indices("next states", self.next_states)
        self._check_outcomes()
        self.next_states = np.ascontiguousarray(self.next_states, np.int32)
        self._check_tables()

    def _refuse(self, row: Any, problem: str) -> None:
        state, action = divmod(int(row), self.n_actions)
        raise ValueError(f"State {state}, action {action}: {problem}")

    def _check_outcomes(self) -> None:
        n_rows, size = self.n_states * self.n_actions, self.probabilities.size
        if min(self.n_states, self.n_actions) < 1:
            raise ValueError("A model needs at least one state and one action")
        if self.offsets.shape != (n_rows + 1,) or self.offsets[0] != 0 or self.offsets[-1] != size:
            raise ValueError(f"offsets must be {n_rows + 1} indices that run from 0 to {size}")
        if any(
            array.shape != (size,) for array in (self.probabilities, self.next_states, self.rewards, self.terminations)
        ):
            raise ValueError("probabilities, next_states, rewards and terminations must be flat and of one length")
        if (empty := np.diff(self.offsets) <= 0).any():
            self._refuse(empty.argmax(), "there is no outcome, so the probabilities sum to 0, not 1")
        for values, right, problem in [
            (self.probabilities, self.probabilities >= 0, "the probability {} is negative or NaN"),
            (self.rewards, np.isfinite(self.rewards), "the reward {} is not finite"),
            (
                self.next_states,
                (self.next_states >= 0) & (self.next_states < self.n_states),
                "the next state {} is out of range",
            ),
        ]:
            if not right.all():
                self._refuse(
                    np.searchsorted(self.offsets, right.argmin(), "right") - 1, problem.format(values[right.argmin()])
                )
        totals = np.add.reduceat(self.probabilities, self.offsets[:-1])
        errors = np.abs(totals - 1)
        if errors.max() > PROBABILITY_TOLERANCE:
            row = (errors > PROBABILITY_TOLERANCE).argmax()
            self._refuse(row, f"the probabilities sum to {totals[row]:.6g}, not 1")
        if errors.max() > 1e-14:  # A leak this small would still spoil a planner's error bound.
            self.probabilities = self.probabilities / np.repeat(totals, np.diff(self.offsets))

    def _check_tables(self) -> None:
        shape = self.n_states, self.n_actions
        for name, count in zip(("states", "actions"), shape, strict=True):
            if not len(labels := getattr(self, name)):
                setattr(self, name, range(count))
            elif len(labels) != count:
                raise ValueError(f"{name} must be {count} labels, not {len(labels)}")
        start = np.ones(shape[0]) / shape[0] if self.initial_distribution is None else self.initial_distribution
        start = np.asarray(start, np.float64)
        if start.shape != shape[:1] or not (start >= 0).all() or abs(start.sum() - 1) > PROBABILITY_TOLERANCE:
            raise ValueError(f"initial_distribution must be {shape[0]} probabilities that sum to 1")
        self.initial_distribution = start / start.sum()
        if self.action_masks is not None:
            self.action_masks = np.ascontiguousarray(self.action_masks, bool)
            if self.action_masks.shape != shape:
                raise ValueError(f"action_masks must have the shape {shape}, not {self.action_masks.shape}")
            if not (playable := self.action_masks.any(1)).all():
                raise ValueError(f"State {playable.argmin()} has no legal action")
        if self.reward_noise is not None:
            self.reward_noise = np.ascontiguousarray(self.reward_noise, np.float64)
            if (
                self.reward_noise.shape != shape
                or not (np.isfinite(self.reward_noise) & (self.reward_noise >= 0)).all()
            ):
                raise ValueError(f"reward_noise must be finite, non-negative and of the shape {shape}")

    @classmethod
    def from_arrays(
        cls, transitions: Any, rewards: Any, terminal: Any = None, action_first: bool = False, **tables: Any
    ) -> Self:
        """A reward of −inf, or a row of zeros in `transitions`, marks an illegal pair. It is masked, and stays put.

        :param transitions: dense `[S, A, S]`, or SciPy sparse `[S·A, S]` with row s·A + a.
        :param rewards: `[S, A]`, or `[S, A, S]`.
        :param terminal: `[S]` flags, or state numbers. Entering one ends the episode, and it is worth 0.
        :param action_first: `transitions` and three-dimensional `rewards` are `[A, S, S]`, which may be a list of
            sparse matrices; sparse `transitions` have the row a·S + s.
        :param tables: `initial_distribution`, `action_masks`, `reward_noise`.
        """
        paid, given = _shape(rewards), _shape(transitions)
        hint = "For the layout [A, S, S], pass action_first=True."
        hint = "With action_first=True the layout is [A, S, S]." if action_first else hint
        if len(paid) not in (2, 3) or 0 in paid or (len(paid) == 3 and paid[2] != paid[bool(action_first)]):
            raise ValueError(f"rewards must be [S, A] or [S, A, S], not of the shape {paid}. {hint}")
        n_states, n_actions = paid[1::-1] if action_first and len(paid) == 3 else paid[:2]
        expected: Any = (n_actions, n_states, n_states) if action_first else (n_states, n_actions, n_states)
        expected = (n_states * n_actions, n_states) if sparse.issparse(transitions) else expected
        if given != expected:
            raise ValueError(f"With rewards of the shape {paid}, transitions must be {expected}, not {given}. {hint}")

        matrix = _by_pair(transitions, n_states, action_first).copy()
        matrix.eliminate_zeros()
        counts, reached, chances = np.diff(matrix.indptr), matrix.indices, matrix.data
        rows = np.repeat(np.arange(len(counts), dtype=reached.dtype), counts)
        if len(paid) == 3 and len(rows):
            rewards = _by_pair(rewards, n_states, action_first)[rows, reached]
        else:
            rewards = np.ravel(rewards.toarray() if sparse.issparse(rewards) else np.asarray(rewards, np.float64))
            rewards = np.repeat(rewards, counts)
        ends = _terminal_flags(terminal, n_states)
        legal = counts > 0
        legal[rows[rewards == -np.inf]] = False
        # Whatever was given for a terminal state or an illegal pair, it becomes a loop that pays nothing.
        is_loop = ~legal | np.repeat(ends, n_actions)
        if len(loops := is_loop.nonzero()[0]):
            kept = ~is_loop[rows]
            places = np.searchsorted(rows[kept], loops)
            reached, chances, rewards = (
                np.insert(column[kept], places, of_loops)
                for column, of_loops in [(reached, loops // n_actions), (chances, 1), (rewards, 0)]
            )
        if ends.any() and not ends.all():
            tables.setdefault("initial_distribution", ~ends / (~ends).sum())

        masks = legal.reshape(n_states, n_actions) | ends[:, None]
        chosen: Any = tables.get("action_masks")
        if np.shape(chosen) == masks.shape:
            masks &= np.asarray(chosen, bool)
            masks[ends & ~masks.any(1)] = True
        if not masks.all() and not (playable := masks.any(1)).all():
            raise ValueError(
                f"State {playable.argmin()} has no legal action. If it ends the episode, make it terminal."
            )
        if np.shape(chosen) == masks.shape or (chosen is None and not masks.all()):
            tables["action_masks"] = masks
        offsets = np.r_[0, np.where(is_loop, 1, counts).cumsum()]
        return cls(n_states, n_actions, offsets, chances, reached, rewards, ends[reached], **tables)

    @classmethod
    def from_function(
        cls,
        start_states: Iterable[Any],
        actions: Callable[[Any], Iterable[Any]],
        outcomes: Callable[[Any, Any], Iterable[tuple[float, Any, float, bool]]],
        max_states: int = 200_000,
    ) -> Self:
        """All that can be reached from the start. States and actions are of any hashable kind.

        The model numbers them in sorted order, where they can be sorted. Its `states` and `actions` list them.

        :param start_states: equally likely states, or a dict from states to probabilities.
        :param actions: the legal actions of a state. A state with none ends the episode.
        :param outcomes: for a state and an action, rows of (probability, next state, reward, terminated).
        :param max_states: a model with more is refused, since it may have no end.
        """
        return cls(**explore(start_states, actions, outcomes, max_states, PROBABILITY_TOLERANCE))

    @classmethod
    def from_table(cls, table: Any, **tables: Any) -> Self:
        """From toy_text's `P`, where `P[s][a]` lists (probability, next state, reward, terminated)."""
        outcomes: list[Outcome] = []
        offsets, n_actions = [0], max(map(len, table.values() if isinstance(table, Mapping) else table), default=0)
        for state in range(len(table)):
            for action in range(n_actions):
                try:
                    outcomes += [
                        (chance, to, reward, ends) for chance, to, reward, ends in table[state][action] if chance != 0
                    ]
                except (LookupError, TypeError, ValueError):
                    problem = "P must list (probability, next state, reward, terminated) here"
                    raise ValueError(f"State {state}, action {action}: {problem}") from None
                offsets.append(len(outcomes))
        columns = np.array(outcomes, np.float64).reshape(-1, 4).T
        return cls(len(table), n_actions, np.array(offsets), *columns, **tables)

    @classmethod
    def from_env(cls, env: gym.Env) -> "FiniteMDP":
        """The model of `env.unwrapped`: its `mdp`, or its toy_text `P`. Wrappers are not part of it."""
        base = env.unwrapped
        if isinstance(mdp := getattr(base, "mdp", None), FiniteMDP):
            return mdp
        if not hasattr(base, "P"):
            raise ValueError(f"{base} has no model: it offers neither `mdp` nor a toy_text `P`")
        if getattr(base, "fickle_passenger", False):
            raise ValueError("Taxi with fickle_passenger=True has no model: it departs from its own `P`")
        masks = [base.action_mask(state) for state in range(len(base.P))] if hasattr(base, "action_mask") else None
        return cls.from_table(
            base.P, initial_distribution=getattr(base, "initial_state_distrib", None), action_masks=masks
        )

    def outcomes(self, state: int, action: int) -> list[Outcome]:
        row = state * self.n_actions + action
        span = slice(self.offsets[row], self.offsets[row + 1])
        columns = self.probabilities, self.next_states, self.rewards, self.terminations
        return list(zip(*(column[span].tolist() for column in columns), strict=True))

    def __repr__(self) -> str:
        return f"FiniteMDP({self.n_states:,} states, {self.n_actions} actions, {len(self.rewards):,} outcomes)"


class TransitionTable(Mapping[int, dict[int, list[Outcome]]]):
    """A model as toy_text's `P`, read a state at a time."""

    def __init__(self, mdp: FiniteMDP) -> None:
        self._mdp = mdp

    def __getitem__(self, state: int) -> dict[int, list[Outcome]]:
        if not (isinstance(state, int | np.integer) and 0 <= state < len(self)):
            raise KeyError(state)
        return {action: self._mdp.outcomes(int(state), action) for action in range(self._mdp.n_actions)}

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return self._mdp.n_states
