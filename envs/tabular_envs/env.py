"""Any model as a Gymnasium env."""

from operator import index
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tabular_envs.mdp import FiniteMDP, TransitionTable
from tabular_envs.sampling import draw_outcome, draw_start, start_table


class FiniteMDPEnv(gym.Env):
    """Observes the state's index. `reset(options={"state": s})` starts anywhere.

    If the model has action masks they are in `info["action_mask"]` and `action_masks()`. A masked action still works.
    """

    metadata: dict[str, Any] = {"render_modes": ["ansi"], "render_fps": 8}  # noqa: RUF012
    observation_space: spaces.Space
    action_space: spaces.Discrete

    def __init__(self, mdp: FiniteMDP, render_mode: str | None = None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be None or one of {self.metadata['render_modes']}, not {render_mode!r}")
        self.render_mode = render_mode
        self.observation_space, self.action_space = spaces.Discrete(mdp.n_states), spaces.Discrete(mdp.n_actions)
        self._mdp = mdp
        self._uniforms: list[float] = []
        #: The current state; None before the first reset.
        self.state: int | None = None
        self._view_model()

    def _view_model(self) -> None:
        mdp = self._mdp
        outcomes = mdp.offsets, mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminations
        #: What compiled steps read: the model's outcomes, and the arguments of `draw_start`.
        self.arrays = outcomes + start_table(mdp)
        # Indexing a memoryview is several times faster than indexing an array, and gives Python numbers.
        views: Any = tuple(array.data for array in self.arrays)
        self._views, self._start_views = views[:-2], views[-2:]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_views", "_start_views")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._view_model()

    @property
    def mdp(self) -> FiniteMDP:
        """Set it to change the world, at any time. Episodes that are under way go on."""
        return self._mdp

    @mdp.setter
    def mdp(self, mdp: FiniteMDP) -> None:
        if (mdp.n_states, mdp.n_actions) != (self._mdp.n_states, self._mdp.n_actions):
            raise ValueError(f"{mdp} cannot replace {self._mdp}: the numbers of states and actions must stay")
        self._mdp = mdp
        self._view_model()

    @property
    def P(self) -> TransitionTable:
        return TransitionTable(self._mdp)

    @property
    def initial_state_distrib(self) -> np.ndarray:
        return self._mdp.initial_distribution

    def observe(self, states: np.ndarray) -> np.ndarray:
        """The observations of a batch of states, as a new array."""
        return states.astype(np.int64)

    def checked_state(self, state: Any) -> int:
        if not (isinstance(state, int | np.integer) and 0 <= state < self._mdp.n_states):
            raise ValueError(f"state must be an integer from 0 to {self._mdp.n_states - 1}, not {state!r}")
        return int(state)

    def action_masks(self) -> np.ndarray:
        masks = self._mdp.action_masks
        return np.ones(self._mdp.n_actions, bool) if masks is None or self.state is None else masks[self.state].copy()

    def _draw_uniforms(self) -> list[float]:
        self._uniforms = self.np_random.random(128).tolist()
        return self._uniforms

    def _arrive(self, state: int) -> tuple[Any, dict[str, Any]]:
        """Move to `state`, and return its observation and info."""
        self.state, masks = state, self._mdp.action_masks
        return state, {} if masks is None else {"action_mask": masks[state].astype(np.int8)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            super().reset(seed=seed)
            self._uniforms = []
        if options and "state" in options:
            return self._arrive(self.checked_state(options["state"]))
        starts, thresholds = self._start_views
        return self._arrive(draw_start(starts, thresholds, (self._uniforms or self._draw_uniforms()).pop()))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        mdp, state = self._mdp, self.state
        if state is None:
            raise gym.error.ResetNeeded("Call reset() before step()")
        action = index(action)
        if not 0 <= action < mdp.n_actions:
            raise ValueError(f"The action must be from 0 to {mdp.n_actions - 1}, not {action}")
        offsets, probabilities, next_states, rewards, terminations = self._views
        row = state * mdp.n_actions + action
        outcome, stop = offsets[row], offsets[row + 1]
        if stop - outcome > 1:
            outcome = draw_outcome(probabilities, outcome, stop, (self._uniforms or self._draw_uniforms()).pop())
        reward: float = rewards[outcome]
        if mdp.reward_noise is not None:
            reward += mdp.reward_noise.item(row) * self.np_random.standard_normal()
        observation, info = self._arrive(next_states[outcome])
        return observation, reward, terminations[outcome], False, info

    def render_state(self, state: int | None) -> Any:
        """A frame in this env's `render_mode`, for any state."""
        return None if self.render_mode is None else f"state {state}\n"

    def render(self) -> Any:
        return self.render_state(self.state)
