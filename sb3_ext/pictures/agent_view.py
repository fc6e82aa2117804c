"""What any SB3 agent has learned of each state, and what it does in an episode."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from inspect import signature
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.spaces import Discrete, flatdim
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext.common.checks import check_choice
from sb3_ext.common.masks import METHOD
from sb3_ext.common.observations import join
from sb3_ext.common.stepping import Stepper
from sb3_ext.data.players import Player
from sb3_ext.pictures.env_copy import EnvCopy
from sb3_ext.pictures.worlds import DRAWN, World
from sb3_ext.tabular import policy_evaluation
from sb3_ext.tabular.planners import Planner
from sb3_ext.tabular.policy import TabularPolicy
from tabular_envs import GridEnv
from tabular_envs.rendering.overlay import Overlay

SHOWN = ("values", "q_values", "visits", "policy")
Tables = dict[str, np.ndarray]
#: A network is asked about this many states at a time, or as many as hold this many numbers.
_CHUNK, _CHUNK_NUMBERS = 1024, 2**22


class _Filmed(gym.Wrapper):
    """Renders before a `VecEnv` can reset it."""

    def step(self, action: Any) -> Any:
        results = self.env.step(action)
        self.frame = self.unwrapped.render()
        return results


class AgentView:
    """An agent beside a copy of its env as that is now. The arguments are those of `EnvCopy`."""

    def __init__(
        self, model: BaseAlgorithm, env: gym.Env | str | None = None, actions: Sequence[str] | None = None
    ) -> None:
        self.model: Any = model
        self._arguments = model, env, actions
        self.copy = EnvCopy(model, env, actions)
        self.env = self.copy.bare
        self._uses_masks = getattr(model, "use_masks", METHOD in signature(model.predict).parameters)

    @property
    def world(self) -> World:
        if self.copy.world is None:
            raise ValueError(f"Only {DRAWN} can show a policy, and this agent's env is {self.env}")
        return self.copy.world

    @property
    def cell_size(self) -> int | None:
        return self.env.cell_size if isinstance(self.env, GridEnv) else None

    @cached_property
    def moves(self) -> np.ndarray:
        """The env's action for each of the agent's."""
        chosen, available = self.model.action_space, self.world.env.action_space.n
        if not isinstance(chosen, Discrete):
            raise ValueError(f"Arrows need Discrete actions, not {chosen}")
        moves = np.array([self.copy.action(action) for action in range(chosen.start, chosen.start + chosen.n)])
        if moves.max() >= available:
            raise ValueError(f"The agent has {chosen.n} actions, and this grid has {available}")
        return moves

    def _situations(self, states: np.ndarray) -> Iterator[tuple[Any, np.ndarray | None]]:
        """Batches of their observations and masks. Unless the env is plain, an episode is begun in each state."""
        size = max(min(_CHUNK, _CHUNK_NUMBERS // flatdim(self.model.observation_space)), 1)
        size = len(states) if isinstance(self.model.policy, TabularPolicy) else size
        chunks = [states[start : start + size] for start in range(0, len(states), size)]
        if self.copy.is_plain:
            yield from ((self.world.observe(chunk), self.world.masks(chunk)) for chunk in chunks)
            return
        scratch: Any = EnvCopy(*self._arguments)
        stepper = Stepper(DummyVecEnv([lambda: scratch.wrapped]), self._uses_masks)
        for chunk in chunks:
            rows, masks = [], []
            for state in chunk.tolist():
                scratch.world.start_in(state)
                row = stepper.reset()
                if scratch.world.state_of(stepper.env) != state:
                    raise ValueError(f"{scratch.wrapped} cannot be drawn, since its reset() decides where it starts")
                rows.append(np.column_stack(row) if isinstance(row, tuple) else row)
                masks.append(stepper.masks)
            yield join(rows, np.concatenate), None if masks[0] is None else np.concatenate(masks)  # type: ignore[arg-type]

    def _q_values(self, observations: Any) -> np.ndarray | None:
        model, policy = self.model, self.model.policy
        if hasattr(model, "q_values"):
            return None if getattr(model, "q_net", True) is None else model.q_values(observations)
        if hasattr(policy, "q_net"):
            return policy.q_net(policy.obs_to_tensor(observations)[0]).cpu().numpy()
        if hasattr(policy, "quantile_net"):
            return policy.quantile_net(policy.obs_to_tensor(observations)[0]).mean(1).cpu().numpy()
        return None

    def _ask(self, batch: Any, masks: np.ndarray | None) -> Tables:
        """`policy`, or else the action `chosen` by `q_values`; and whichever other tables the agent has."""
        model, policy = self.model, self.model.policy
        size = len(next(iter(batch.values())) if isinstance(batch, dict) else batch)
        observations = self.copy.as_seen(batch, size)
        masks = masks if self._uses_masks and masks is not None else np.ones((size, len(self.moves)), bool)
        options, tables = {METHOD: masks} if self._uses_masks else {}, {}
        if (q_values := self._q_values(observations)) is not None:
            tables["q_values"] = np.where(masks, q_values, -np.inf)
        predicts = isinstance(policy, TabularPolicy) and policy.prescribed and not isinstance(model, Planner)
        if isinstance(policy, TabularPolicy):
            rows = policy.states_of(observations)[0]
            tables |= {name: getattr(model, name)[rows] for name in ("values", "visits") if hasattr(model, name)}
        if not predicts and (not hasattr(policy, "get_distribution") or hasattr(policy, "lstm_actor")):
            chosen = model.predict(observations, deterministic=True, **options)[0]
            return tables | ({"chosen": chosen} if tables else {"policy": np.eye(len(self.moves))[chosen]})
        player = Player(model, model.action_space, deterministic=False)
        tables["policy"] = chances = player.chances(observations, np.empty(0), options.get(METHOD))  # type: ignore[assignment]
        if q_values is not None:
            tables.setdefault("values", (chances * np.where(masks, q_values, 0)).sum(1))
        elif getattr(model, "has_critic", True):
            tables["values"] = policy.predict_values(policy.obs_to_tensor(observations)[0])[:, 0].cpu().numpy()
        return tables

    def _greedy_policy(self, states: np.ndarray, q_values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """The action that the agent takes, and those that are as good."""
        best, legal = q_values[np.arange(len(chosen)), chosen, None], q_values > -np.inf
        gaps = np.where(legal, np.abs(q_values - np.where(np.isfinite(best), best, 0)), 0)
        spread = gaps.max(1, keepdims=True)
        flat = spread <= 1e-12 * np.abs(best)
        ties = legal & (flat | (gaps <= np.minimum(1e-7 * np.abs(best), 1e-3 * spread)))
        model = self.model
        if isinstance(model, Planner) and model.history and getattr(model, "method", "") != "synchronous":
            # Far from a goal the discount leaves no difference between the values, and a planner still knows the way.
            mdp: Any = self.world.mdp
            leads = mdp.next_states[mdp.offsets[:-1]].reshape(mdp.n_states, -1)[states]
            ties[flat[:, 0] & (np.ptp(leads, axis=1) > 0)] = False
        ties[np.arange(len(chosen)), chosen] = True
        return ties / ties.sum(1, keepdims=True)

    def learned(self) -> Tables:
        """`policy`, and any of `values`, `q_values` and `visits`: by state, and by the env's own actions."""
        world, model, moves = self.world, self.model, self.moves
        seen, shown = model.observation_space, self.copy.wrapped.observation_space
        if isinstance(seen, Discrete) and isinstance(shown, Discrete) and seen != shown:
            raise ValueError(f"The agent knows {seen.n} states, and this grid has {shown.n}")
        states, n_actions, training = np.flatnonzero(world.playable), world.env.action_space.n, model.policy.training
        model.policy.set_training_mode(False)
        with th.no_grad():
            found: Any = join([self._ask(*part) for part in self._situations(states)], np.concatenate)
        model.policy.set_training_mode(training)
        if (chosen := found.pop("chosen", None)) is not None:
            found["policy"] = self._greedy_policy(states, found["q_values"], chosen)
            found.setdefault("values", found["q_values"][np.arange(len(states)), chosen])
        found["policy"] = found["policy"] @ np.eye(n_actions)[moves]
        if (q_values := found.get("q_values")) is not None:
            columns = [q_values[:, moves == move].max(1, initial=-np.inf) for move in range(n_actions)]
            found["q_values"] = np.stack(columns, 1)
        tables = {name: np.zeros((len(world.playable), *part.shape[1:])) for name, part in found.items()}
        for name, part in found.items():
            tables[name][states] = part
        if "values" not in tables and world.mdp is not None:
            tables["values"] = self.exact_values(tables["policy"])
        return tables

    def exact_values(self, policy: np.ndarray) -> np.ndarray:
        mdp: Any = self.world.mdp
        anything = np.ones(policy.shape) if mdp.action_masks is None else mdp.action_masks
        policy = np.where(self.world.playable[:, None], policy, anything)
        gamma = min(getattr(self.model, "gamma", 0.99), 1 - 1e-9)
        return policy_evaluation(mdp, policy / policy.sum(1, keepdims=True), gamma)

    def overlay(self, show: str, title: str = "", limits: Any = None, tables: Tables | None = None) -> Overlay:
        check_choice("show", show, SHOWN)
        tables = tables or self.learned()
        if show not in tables:
            raise ValueError(f"{type(self.model).__name__} has no {show} to show here. show= may be {list(tables)}.")
        layers: Any = {"policy": tables["policy"], show: tables[show]}
        return Overlay(**layers, title=title, limits=limits).fitted(self.world, self.env.action_space.n)

    def episode(self, seed: int | None = None, deterministic: bool = True, max_steps: int = 500) -> Iterator[Any]:
        """Its frames. A grid shows the values and arrows too."""
        if isinstance(self.env, GridEnv):
            self.env.set_overlay(**vars(self.overlay("values")))
        filmed, player = _Filmed(self.copy.wrapped), Player(self.model, self.model.action_space, deterministic)
        stepper, stacks = Stepper(DummyVecEnv([lambda: filmed]), self._uses_masks), dict[int, Any]()
        if seed is not None:
            stepper.env.seed(seed)
        stepper.reset()
        yield self.env.render()
        for step in range(min(max_steps, self.copy.time_limit or max_steps)):
            actions = player(self.copy.as_seen(stepper.observations, 1, stacks), np.array([step == 0]), stepper.masks)[
                0
            ]
            done = stepper.step(actions)[2][0]
            yield filmed.frame
            if done:
                return
