"""Acts in real envs and learns from their steps, through a user's `predict` and `update` where there are any."""

from inspect import signature
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.networks.stock import is_stock
from sb3_ext.ops.exploration import draw
from sb3_ext.tabular.loops import EXTRAS, UNCHOSEN
from sb3_ext.tabular.policy import remember_masks
from sb3_ext.tabular.tables import uniform

if TYPE_CHECKING:
    from sb3_ext.tabular.learner import Learner

#: What the compiled loop goes without. A subclass that overrides one has its envs stepped.
_STEP_HOOKS = "_collect_step", "_act", "_store_step", "_update_info_buffer", "_update_current_progress_remaining"


class Current(NamedTuple):
    """The step for which `learn` is calling `update`, with what an override may leave out of its own call."""

    state: int
    next_state: int
    env: int
    mask: np.ndarray
    next_mask: np.ndarray
    keywords: dict[str, Any]


class EnvLoop:
    """Lasts as long as the agent's settings stay the same."""

    def __init__(self, agent: "Learner") -> None:
        self._agent, self._no_masks = agent, np.ones((agent.n_envs, agent.policy.n_actions), bool)
        self._mask_tables: Any = None
        self._plain = type(agent.observation_space) is spaces.Discrete
        extra = agent._binding.extra
        #: Those that an override of `update` is given; None without one.
        self._keywords: list[str] | None = None
        if not is_stock(agent, "update"):
            named = signature(agent.update).parameters
            open_ended = any(one.kind is one.VAR_KEYWORD for one in named.values())
            self._keywords = [key for key in ("truncated", *EXTRAS) if key in named or (open_ended and key == extra)]
        self._asks, self._chosen = bool(agent._own_acting()), False
        hooked = not all(is_stock(agent, name) or name in vars(agent) for name in _STEP_HOOKS)
        #: Whether a user's code must run at each step.
        self.is_needed = self._keywords is not None or self._asks or hooked

    def note_masks(self, states: np.ndarray, masks: np.ndarray) -> None:
        if self._mask_tables is None or self._mask_tables[0] is not self._agent.policy.mask_status:
            tables = self._agent.policy.mask_tables()
            self._mask_tables = self._agent.policy.mask_status, tables
        remember_masks(self._mask_tables[1], states, masks)

    def act(self) -> np.ndarray:
        agent = self._agent
        playing, masks = agent._playing, self._no_masks if agent._last_masks is None else agent._last_masks
        if self._chosen:
            self._chosen = False
        elif not self._asks:
            agent._binding.loops.choose(agent._binding.tables, playing, masks, agent._pace.epsilon)
        elif (open_ := (playing.actions == UNCHOSEN) | ~masks[range(len(masks)), playing.actions]).any():
            actions, playing.probabilities[:] = self._ask(agent._last_obs, playing.states, agent._last_masks)
            playing.actions[open_] = actions[open_]
        return playing.actions.copy()

    def _ask(self, observations: Any, states: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Actions by a user's `predict` or policy, and their probabilities if those can be known."""
        agent = self._agent
        if not is_stock(agent, "predict"):
            offered: Any = {} if masks is None else {"action_masks": masks}
            actions = np.reshape(agent.predict(observations, deterministic=False, **offered)[0], -1)
        elif is_stock(agent, "_decide") and is_stock(agent.policy, "decide"):
            return draw(agent._chances(states, masks), np.array([uniform(agent._generator) for _ in states]))
        else:
            actions = agent._decide(states, masks, False)
        if len(actions) != len(states) or not np.isin(actions, range(agent.policy.n_actions)).all():
            raise ValueError(f"For {len(states)} observation(s), your own predict gave the actions {actions}")
        if masks is not None and not masks[range(len(states)), actions].all():
            raise ValueError(f"Your own predict gave the actions {actions}, against the masks {masks}")
        return actions, np.ones(len(states))

    def learn(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        agent = self._agent
        playing, stepper = agent._playing, agent._stepper
        if self.is_needed:
            playing.actions[:] = actions
        states = new_obs if self._plain else agent.policy.states_of(new_obs)[0]
        reached = next_states = np.ascontiguousarray(states, np.int64)
        terminated = cut = dones = np.ascontiguousarray(dones, bool)
        if len(ended := dones.nonzero()[0]):
            reached, terminated = next_states.copy(), dones.copy()
            for env in ended.tolist():
                terminated[env] = not infos[env].get("TimeLimit.truncated")
                reached[env] = self._last_row(infos[env], terminated[env], playing.states[env])
        masks = next_masks = self._no_masks
        if agent._last_masks is not None and stepper.masks is not None:
            masks, next_masks = np.ascontiguousarray(agent._last_masks), np.ascontiguousarray(stepper.reached_masks)
            self.note_masks(next_states, stepper.masks)
            if len(ended):
                seen = dones & stepper.reached_known & ~terminated
                self.note_masks(reached[seen], next_masks[seen])
                next_masks = next_masks & agent.policy.table("legal")[reached]
        if agent.BY_EPISODE and agent.num_timesteps >= agent._total_timesteps and agent._closes_episode():
            cut = np.ones_like(dones)

        binding, pace = agent._binding, agent._pace
        step = np.ascontiguousarray(rewards, np.float64), reached, terminated, cut, masks, next_masks
        if self._keywords is not None or self._asks or stepper.fillers is not None:
            binding.tables.latest[0] = -1
            self._update_each(*step)
        else:
            # One call of compiled code in place of two, if nothing can come between this step and the next.
            self._chosen = agent._only_steps and terminated is dones and agent.num_timesteps < pace.holds_until
            binding.learn_from_envs(pace.now(), playing, step, pace.epsilon if self._chosen else -1.0)
            if self._chosen:
                return
        if len(ended):
            agent._count_episodes(playing.returns[ended], playing.lengths[ended])
            playing.returns[ended] = playing.lengths[ended] = 0
        playing.states[:] = next_states

    def _last_row(self, info: dict[str, Any], terminated: bool, otherwise: int) -> int:
        """Nothing is learned of a terminal state, so it need not be in the table."""
        if terminated and self._keywords is None:
            return otherwise
        try:
            return self._agent.policy.row_of(info.get("terminal_observation"))
        except ValueError:
            if terminated:
                return otherwise
            raise

    def _update_each(self, *columns: np.ndarray) -> None:
        """What `learn_from_envs` does, through `update`."""
        agent, playing, names = self._agent, self._agent._playing, self._keywords or ()
        for env, (reward, reached, terminated, cut, mask, next_mask) in enumerate(zip(*columns, strict=True)):
            if (fillers := agent._stepper.fillers) is not None and fillers[env]:
                playing.actions[env] = UNCHOSEN
                continue
            binding, epsilon = agent._binding, agent._pace.epsilon
            state, action, reached = playing.states.item(env), playing.actions.item(env), int(reached)
            probability, next_action = playing.probabilities.item(env), None
            if "probability" in names and binding.extra != "probability" and not self._asks:
                probability = agent._acting.chance(binding.tables, state, mask, epsilon, action)
            if "next_action" in (binding.extra, *names) and not terminated:
                next_action = self._next_action(reached, next_mask)
            known = {"truncated": bool(cut and not terminated), "probability": probability, "next_action": next_action}
            agent._current = Current(state, reached, env, mask, next_mask, known)
            try:
                agent.update(
                    state, action, float(reward), reached, bool(terminated), **{key: known[key] for key in names}
                )
            finally:
                agent._current = None
            binding.visits[state] += 1
            playing.lengths[env], playing.returns[env] = playing.lengths[env] + 1, playing.returns[env] + float(reward)
            playing.actions[env] = UNCHOSEN if cut or next_action is None else next_action
            agent._binding.tables.sizes[env] *= not cut
        agent._follow_changes()

    def _next_action(self, state: int, mask: np.ndarray) -> int:
        agent, states, masks = self._agent, np.array([state]), mask[None]
        if not self._asks:
            return agent._acting.draw(agent._binding.tables, state, mask, agent._pace.epsilon)
        observations = agent.policy.observations_of(states, masks)
        return self._ask(observations, states, None if agent._last_masks is None else masks)[0].item()
