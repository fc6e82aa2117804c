"""Many copies of one env, stepped in a single compiled loop."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from tabular_envs.env import FiniteMDPEnv
from tabular_envs.jit import jit
from tabular_envs.mdp import FiniteMDP
from tabular_envs.sampling import draw_outcome, draw_start


@jit
def _step(
    offsets: np.ndarray,
    probabilities: np.ndarray,
    next_states: np.ndarray,
    rewards: np.ndarray,
    terminations: np.ndarray,
    starts: np.ndarray,
    thresholds: np.ndarray,
    n_actions: int,
    time_limit: int,
    states: np.ndarray,
    elapsed: np.ndarray,
    over: np.ndarray,
    actions: np.ndarray,
    uniforms: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Step each env, or restart it if its episode is over."""
    if actions.min() < 0 or actions.max() >= n_actions:
        raise ValueError("An action is outside the action space")
    paid, terminated, truncated = (
        np.zeros(len(states)),
        np.zeros(len(states), np.bool_),
        np.zeros(len(states), np.bool_),
    )
    for env in range(len(states)):
        if over[env]:
            states[env], elapsed[env], over[env] = draw_start(starts, thresholds, uniforms[env]), 0, False
            continue
        row = np.uint64(states[env] * n_actions + actions[env])
        outcome = np.uint64(draw_outcome(probabilities, offsets[row], offsets[row + np.uint64(1)], uniforms[env]))
        states[env], paid[env], terminated[env] = next_states[outcome], rewards[outcome], terminations[outcome]
        elapsed[env] += 1
        truncated[env] = elapsed[env] >= time_limit
        over[env] = terminated[env] | truncated[env]
    return paid, terminated, truncated


class FiniteMDPVectorEnv(VectorEnv):
    """`num_envs` independent copies of `env`, with any of Gymnasium's autoreset modes.

    `reset` takes the options `"state"` (one, or one an env) and `"reset_mask"`. All copies share one random generator.
    """

    def __init__(
        self,
        env: FiniteMDPEnv,
        num_envs: int,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        if not isinstance(num_envs, int | np.integer) or num_envs < 1:
            raise ValueError(f"num_envs must be an integer of at least 1, not {num_envs!r}")
        self.single_env, self.num_envs, self.render_mode = env, num_envs, env.render_mode
        self.max_episode_steps = None if max_episode_steps == -1 else max_episode_steps  # Gymnasium's "no limit"
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = env.metadata | {"autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = env.observation_space, env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)
        self.states, self.elapsed = np.full(num_envs, -1), np.zeros(num_envs, np.int64)
        self._over = np.zeros(num_envs, bool)

    @property
    def mdp(self) -> FiniteMDP:
        return self.single_env.mdp

    def action_masks(self) -> np.ndarray:
        masks = self.mdp.action_masks
        return np.ones((self.num_envs, self.mdp.n_actions), bool) if masks is None else masks[self.states]

    def _info(self) -> dict[str, Any]:
        if self.mdp.action_masks is None:
            return {}
        return {"action_mask": self.action_masks().astype(np.int8), "_action_mask": np.ones(self.num_envs, bool)}

    def _restart(self, envs: np.ndarray) -> None:
        starts, thresholds = self.single_env.arrays[-2:]
        self.states[envs] = starts[np.searchsorted(thresholds[:-1], self.np_random.random(len(envs)), "right")]
        self.elapsed[envs], self._over[envs] = 0, False

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        if np.ndim(seed):
            self.np_random = np.random.default_rng([one for one in seed if one is not None] or self.np_random)
        else:
            super().reset(seed=seed)
        options = options or {}
        chosen = np.asarray(options.get("reset_mask", np.ones(self.num_envs, bool)))
        if chosen.shape != (self.num_envs,) or chosen.dtype != bool:
            raise ValueError(f"reset_mask must be {self.num_envs} booleans")
        envs = chosen.nonzero()[0]
        self._restart(envs)
        if "state" in options:
            self.states[envs] = list(
                map(self.single_env.checked_state, np.broadcast_to(options["state"], self.num_envs)[envs])
            )
        if (self.states < 0).any():
            self.states[:] = -1
            raise gym.error.ResetNeeded("The first reset must reset every env")
        if self.render_mode == "human":
            self.render()
        return self.single_env.observe(self.states), self._info()

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        mdp, actions = self.mdp, np.asarray(actions)
        if actions.shape != (self.num_envs,) or actions.dtype.kind not in "iu":
            raise ValueError(
                f"Expected {self.num_envs} integer actions, not {actions.dtype} of the shape {actions.shape}"
            )
        if self.states[0] < 0 or (self.autoreset_mode is AutoresetMode.DISABLED and self._over.any()):
            raise gym.error.ResetNeeded("Reset every env that has not begun, or has ended, before step()")
        origins = None if mdp.reward_noise is None else (self.states.copy(), ~self._over)
        rewards, terminated, truncated = _step(
            *self.single_env.arrays,
            mdp.n_actions,
            self.max_episode_steps or 2**62,
            self.states,
            self.elapsed,
            self._over,
            actions.astype(np.int64, copy=False),
            self.np_random.random(self.num_envs),
        )
        if origins is not None and mdp.reward_noise is not None:
            rewards += (
                origins[1] * mdp.reward_noise[origins[0], actions] * self.np_random.standard_normal(self.num_envs)
            )
        final = {}
        if self.autoreset_mode is AutoresetMode.SAME_STEP and len(ended := self._over.nonzero()[0]):
            observations = np.full(self.num_envs, None, object)
            observations[ended] = np.fromiter(self.single_env.observe(self.states[ended]), object)
            over = self._over.copy()
            final = {
                "final_obs": observations,
                "_final_obs": over,
                "final_info": self._info(),
                "_final_info": over.copy(),
            }
            self._restart(ended)
        if self.render_mode == "human":
            self.render()
        return self.single_env.observe(self.states), rewards, terminated, truncated, self._info() | final

    def render(self) -> Any:
        """A frame an env. The `"human"` window shows the first."""
        if self.render_mode in ("human", None):
            return self.single_env.render_state(int(self.states[0]))
        return tuple(self.single_env.render_state(state if state >= 0 else None) for state in self.states.tolist())

    def close_extras(self, **kwargs: Any) -> None:
        self.single_env.close()
