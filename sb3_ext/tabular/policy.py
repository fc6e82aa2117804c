"""A policy that is a table."""

import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_ext.common.checks import check_memory, check_zero_based
from sb3_ext.common.legacy_masks import as_masks
from sb3_ext.ops.exploration import draw, epsilon_greedy_probabilities, greedy


def _sizes(space: spaces.Space) -> tuple[int, ...]:
    if isinstance(space, spaces.Discrete):
        return (int(space.n),)
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(space.nvec.tolist())
    if isinstance(space, spaces.Tuple) and all(isinstance(part, spaces.Discrete) for part in space):
        return tuple(int(part.n) for part in space)
    raise ValueError(f"TabularPolicy needs Discrete observations, or a Tuple or MultiDiscrete of them, not {space}")


class TabularPolicy(BasePolicy):
    """Holds an agent's tables, as float64 buffers so that SB3 saves them. Several indices are flattened row by row.

    :param n_estimators: how many Q-tables are averaged.
    :param prescribed: act by the table `probabilities` and keep `state_values`, and not greedily by Q.
    """

    action_space: spaces.Discrete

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
        tables = {
            "estimates": np.full((n_estimators, *shape), float(initial_value)),
            "estimate_weights": np.zeros((n_estimators, *shape)),
            "state_values": np.full(shape[0] * prescribed, float(initial_value)),
            "state_weights": np.zeros(shape[0] * prescribed),
            "probabilities": np.full((shape[0] * prescribed, shape[1]), 1 / shape[1]),
            "legal": np.ones(shape, bool),
            "visits": np.zeros(shape[0], np.int64),
        }
        for name, table in tables.items():
            self.register_buffer(name, th.from_numpy(table))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = "observation_space", "action_space", "n_estimators", "prescribed"
        return {name: getattr(self, name) for name in names}

    def _apply(self, *args: Any, **kwargs: Any) -> "TabularPolicy":
        return self  # The tables stay in float64 on the CPU, whatever `.to()` is asked.

    def table(self, name: str) -> np.ndarray:
        """A live view of a buffer."""
        return self._buffers[name].numpy()  # type: ignore[union-attr]

    def q_rows(self, states: Any = slice(None)) -> np.ndarray:
        estimates = self.table("estimates")
        return estimates[0, states] if self.n_estimators == 1 else estimates[:, states].mean(0)

    def states_of(self, observation: Any) -> tuple[np.ndarray, bool]:
        """The rows of one observation or of a batch, and whether it was a batch."""
        space = self.observation_space
        try:
            indices = np.asarray(observation)
            if isinstance(space, spaces.Discrete):
                indices = indices[None]
            elif not (isinstance(space, spaces.Tuple) and isinstance(observation, tuple)):
                indices = indices.T
            if indices.ndim > 1 and indices[0].size != indices.shape[1]:
                raise ValueError
            states = np.ravel_multi_index(tuple(indices), self.sizes)
        except (TypeError, ValueError):
            raise ValueError(f"{observation!r} is not an observation of {space}, nor a batch of them") from None
        return np.reshape(states, -1), np.ndim(states) > 0

    def chances(self, states: np.ndarray, action_masks: Any, epsilon: float | None) -> np.ndarray:
        """`[N, A]` probabilities of acting; an `epsilon` of None asks for the one repeatable best action.

        Without `action_masks`, the masks that were last seen in these states apply.
        """
        masks = (
            self.table("legal")[states] if action_masks is None else as_masks(action_masks, len(states), self.n_actions)
        )
        q_values = self.q_rows(states)
        if not self.prescribed:
            return epsilon_greedy_probabilities(q_values, masks, float(epsilon or 0))
        chances = self.table("probabilities")[states] * masks
        forbidden = ~chances.any(1)
        chances[forbidden, greedy(q_values[forbidden], masks[forbidden])] = 1
        return (
            epsilon_greedy_probabilities(chances, None, 0.0)
            if epsilon is None
            else chances / chances.sum(1, keepdims=True)
        )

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
        chances = self.chances(states, action_masks, None if deterministic else epsilon)
        actions = chances.argmax(1) if deterministic else draw(chances, np.random.random(len(states)))[0]
        return (actions if is_batch else actions.squeeze(0)), state

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        return th.as_tensor(self.predict(observation.numpy(), deterministic=deterministic)[0])
