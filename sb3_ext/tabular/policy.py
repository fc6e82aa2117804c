"""A policy that is a table."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.common.checks import check_memory, check_zero_based
from sb3_ext.common.masks import KEY, as_masks, masks_in
from sb3_ext.common.observations import Action
from sb3_ext.ops.exploration import draw, epsilon_greedy_probabilities, greedy
from sb3_ext.ops.jit import inlined

#: What is known of a state's mask. Format 1 kept the last one, or all true, without saying which: those are `ASSUMED`.
UNSEEN, ASSUMED, FIXED, VARIED = range(4)


def _parts(space: spaces.Space) -> dict[Any, Any]:
    """The parts of a Tuple or Dict that make up the state."""
    found = space.spaces if isinstance(space, spaces.Dict) else dict(enumerate(getattr(space, "spaces", ())))
    return {key: part for key, part in found.items() if key != KEY}


def _sizes(space: spaces.Space) -> tuple[int, ...]:
    if isinstance(space, spaces.Discrete):
        return (int(space.n),)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(space.nvec.tolist())
    if parts := _parts(space):
        return tuple(size for part in parts.values() for size in _sizes(part))
    raise ValueError(
        f"TabularPolicy needs Discrete observations, or a MultiDiscrete, Tuple or Dict of them, not {space}"
    )


def _indices(space: spaces.Space, observation: Any) -> list[np.ndarray]:
    if isinstance(space, spaces.Discrete):
        return [np.asarray(observation)]
    if isinstance(space, spaces.Dict) or (isinstance(space, spaces.Tuple) and isinstance(observation, tuple)):
        if isinstance(observation, tuple) and len(observation) != len(space):
            raise ValueError
        return [index for key, part in _parts(space).items() for index in _indices(part, observation[key])]
    return list(np.asarray(observation).T)


@inlined
def remember_masks(tables: tuple, states: np.ndarray, masks: np.ndarray) -> None:
    """`legal` holds the actions that some mask of a state has allowed, and Q is −∞ for just the others."""
    estimates, weights, legal, status, initial_value = tables
    for row in range(len(states)):
        state = states[row]
        before, varied = status[state], status[state] == VARIED
        for action in range(legal.shape[1]):
            earlier = legal[state, action]
            if before <= ASSUMED:
                earlier = masks[row, action] or (before == ASSUMED and weights[0, state, action] > 0)
            varied |= earlier != masks[row, action]
            legal[state, action] = earlier or masks[row, action]
            for table in range(len(estimates)):
                if not legal[state, action]:
                    estimates[table, state, action], weights[table, state, action] = -np.inf, 0
                elif estimates[table, state, action] == -np.inf:
                    estimates[table, state, action] = initial_value
        status[state] = VARIED if varied else FIXED


def _read_only(table: np.ndarray) -> np.ndarray:
    """Writing to a table that is worked out from the others would do nothing."""
    table.flags.writeable = False
    return table


class TabularPolicy(BasePolicy):
    """Holds an agent's tables, as float64 buffers so that SB3 saves them. Several indices are flattened row by row.

    A subclass changes how the agent acts, in training too, by overriding `chances`.

    :param n_estimators: how many Q-tables are averaged.
    :param prescribed: act by the table `probabilities` and keep `state_values`, and not greedily by Q.
    """

    action_space: spaces.Discrete
    mask_status: th.Tensor | None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        n_estimators: int = 1,
        prescribed: bool = False,
        initial_value: float = 0.0,
    ) -> None:
        super().__init__(observation_space, action_space)
        self.sizes, self.n_estimators, self.prescribed = _sizes(observation_space), n_estimators, prescribed
        check_zero_based("The observation space", observation_space)
        check_zero_based("The action space", action_space)
        self.n_states, self.n_actions = shape = math.prod(self.sizes), int(action_space.n)
        check_memory(f"A table of {shape[0]:,} states", 32 * n_estimators * math.prod(shape), "Use a deep agent.")
        self.initial_value = float(initial_value)
        tables = {
            "estimates": np.full((n_estimators, *shape), self.initial_value),
            "estimate_weights": np.zeros((n_estimators, *shape)),
            "state_values": np.full(shape[0] * prescribed, self.initial_value),
            "state_weights": np.zeros(shape[0] * prescribed),
            "probabilities": np.full((shape[0] * prescribed, shape[1]), 1 / shape[1]),
            "legal": np.ones(shape, bool),
            "visits": np.zeros(shape[0], np.int64),
        }
        for name, table in tables.items():
            self.register_buffer(name, th.from_numpy(table))
        self.register_buffer("mask_status", None)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = "observation_space", "action_space", "n_estimators", "prescribed", "initial_value"
        return {name: getattr(self, name) for name in names}

    def _apply(self, *args: Any, **kwargs: Any) -> "TabularPolicy":
        return self  # The tables stay in float64 on the CPU, whatever `.to()` is asked.

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        if "mask_status" not in state_dict and "legal" in state_dict and not state_dict["legal"].all():  # Format 1
            never = ~state_dict["legal"] & (state_dict["estimate_weights"].sum(0) == 0)
            state_dict = {**state_dict, "estimates": state_dict["estimates"].masked_fill(never, -np.inf)}
            state_dict["mask_status"] = th.full((self.n_states,), ASSUMED)
        if "mask_status" in state_dict:
            self.mask_tables()
        elif "legal" in state_dict:
            self.mask_status = None
        return super().load_state_dict(state_dict, strict, assign)

    def table(self, name: str) -> np.ndarray:
        """A live view of a buffer."""
        return self._buffers[name].numpy()  # type: ignore[union-attr]

    def q_rows(self, states: Any = slice(None)) -> np.ndarray:
        estimates = self.table("estimates")
        return estimates[0, states] if self.n_estimators == 1 else _read_only(estimates[:, states].mean(0))

    def v_table(self) -> np.ndarray:
        if self.prescribed:
            return self.table("state_values")
        return _read_only(np.max(self.q_rows(), axis=1, where=self.table("legal"), initial=-np.inf))

    # Observations

    def states_of(self, observation: Any) -> tuple[np.ndarray, bool]:
        """The rows of one observation or of a batch, and whether it was a batch."""
        space = self.observation_space
        try:
            states = np.ravel_multi_index(tuple(_indices(space, observation)), self.sizes)
            if np.ndim(states) > 1 and states.size != len(states):
                raise ValueError
        except (TypeError, ValueError, LookupError):
            raise ValueError(f"{observation!r} is not an observation of {space}, nor a batch of them") from None
        return np.reshape(states, -1), np.ndim(states) > 0

    def row_of(self, state: Any) -> int:
        """From an observation, or from the row itself."""
        if isinstance(state, int | np.integer) and 0 <= state < self.n_states:
            return int(state)
        return self.states_of(state)[0].item()

    def observations_of(self, states: np.ndarray, masks: Any) -> Any:
        """A batch, as a `VecEnv` gives it."""
        indices = iter(np.unravel_index(states, self.sizes))

        def built(space: Any) -> Any:
            if isinstance(space, spaces.Discrete):
                return next(indices)
            if isinstance(space, spaces.MultiDiscrete):
                return np.column_stack([next(indices) for _ in space.nvec])
            parts = {key: built(part) for key, part in _parts(space).items()}
            if isinstance(space, spaces.Tuple):
                return tuple(parts.values())
            return parts | {KEY: masks.astype(space[KEY].dtype)} if KEY in space.spaces else parts

        return built(self.observation_space)

    # Masks

    def mask_tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
        """The first argument of `remember_masks`. From now on, the policy will not act without masks."""
        if self.mask_status is None:
            self.mask_status = th.zeros(self.n_states, dtype=th.int8)
        q, weights, legal, status = map(self.table, ("estimates", "estimate_weights", "legal", "mask_status"))
        return q, weights, legal, status, self.initial_value

    def set_masks(self, masks: np.ndarray | None) -> None:
        """Know `[S, A]` masks in place of any earlier ones, or that there are none."""
        if masks is not None or self.mask_status is not None:
            tables = self.mask_tables()
            tables[3][:] = UNSEEN
            remember_masks(tables, np.arange(self.n_states), np.ones_like(tables[2]) if masks is None else masks)
        if masks is None:
            self.mask_status = None

    def masks_for(self, observation: Any, states: np.ndarray, given: Any, use_masks: bool = True) -> np.ndarray | None:
        """Those given, or else the observation's own, or those remembered."""
        if given is not None:
            return as_masks(given, len(states), [self.n_actions])
        if use_masks and isinstance(observation, dict) and KEY in observation:
            return masks_in(observation, len(states), [self.n_actions])
        if not use_masks or self.mask_status is None:
            return None
        status, legal = self.table("mask_status")[states], self.table("legal")
        if (unsure := (status == UNSEEN) | (status == VARIED)).any():
            if legal.all() and VARIED not in self.table("mask_status"):  # No mask has ruled anything out.
                return None
            why = "was never seen" if status[unsure.argmax()] == UNSEEN else "was seen to vary"
            raise ValueError(
                f"This model was trained with action masks, and that of the state {states[unsure.argmax()]} {why}. "
                "Pass action_masks= to predict(), or evaluate with sb3_ext.evaluate_policy. To act without masks, "
                "set use_masks=False."
            )
        return legal[states]

    # Acting

    def chances(self, states: np.ndarray, masks: np.ndarray | None, epsilon: float | None) -> np.ndarray:
        """`[N, A]` probabilities of acting; an `epsilon` of None asks for the one repeatable best action."""
        q_values = np.array(self.q_rows(states))
        if not self.prescribed:
            if self.mask_status is not None:  # In format 1, an untried action kept its first value whatever its mask.
                assumed = self.table("mask_status")[states, None] == ASSUMED
                q_values[assumed & (q_values == -np.inf)] = self.initial_value
            return epsilon_greedy_probabilities(q_values, masks, float(epsilon or 0))
        chances = self.table("probabilities")[states]
        if masks is not None:
            chances *= masks
            forbidden = ~chances.any(1)
            chances[forbidden, greedy(q_values[forbidden], masks[forbidden])] = 1
        if epsilon is None:
            return epsilon_greedy_probabilities(chances, None, 0.0)
        return chances / chances.sum(1, keepdims=True)

    def decide(self, states: np.ndarray, masks: np.ndarray | None, epsilon: float | None) -> np.ndarray:
        chances = self.chances(states, masks, epsilon)
        return chances.argmax(1) if epsilon is None else draw(chances, np.random.random(len(states)))[0]

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        epsilon: float = 0.0,
    ) -> tuple[np.ndarray, Any]:
        states, is_batch = self.states_of(observation)
        actions = self.decide(
            states, self.masks_for(observation, states, action_masks), None if deterministic else epsilon
        )
        return (actions if is_batch else actions.reshape(()).view(Action)), state

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        return th.as_tensor(np.asarray(self.predict(observation, deterministic=deterministic)[0]))
