"""Looking at any SB3 agent without disturbing its training env."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.spaces import Discrete
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    StackedObservations,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from sb3_ext.common.grid_vec_env import GridVecEnv
from sb3_ext.common.observations import join
from sb3_ext.pictures.directions import directions, translation
from sb3_ext.policy_gradient.actor_critic import ActorCritic
from sb3_ext.policy_gradient.reinforce import REINFORCE
from sb3_ext.tabular import policy_evaluation
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.planners import Planner
from tabular_envs import GridEnv

_CHUNK = 256


def _empty_stack(wrapper: VecFrameStack, size: int) -> StackedObservations:
    original = wrapper.stacked_obs
    parts = getattr(original, "sub_stacked_observations", {"": original})
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return StackedObservations(size, original.n_stack, wrapper.venv.observation_space, orders.get("", orders))  # type: ignore[arg-type]


def _first_env(envs: Any) -> gym.Env:
    base = envs.unwrapped
    return base.envs[0] if isinstance(base, DummyVecEnv) else base.get_attr("unwrapped", 0)[0]


def _peeled(env: gym.Env) -> tuple[Any, list[gym.Wrapper]]:
    """The bare env, and its wrappers from the inside out."""
    wrappers: list[gym.Wrapper] = []
    while isinstance(env, gym.Wrapper):
        wrappers.insert(0, env)
        env = env.env
    return env, wrappers


class AgentView:
    """`env` is a private copy of the bare env, and `observations` shows its observations as the agent gets them.

    :param env: an env or id to use in place of the agent's own.
    :param actions: the direction of each of the agent's actions.
    """

    def __init__(
        self, model: BaseAlgorithm, env: gym.Env | str | None = None, actions: Sequence[str] | None = None
    ) -> None:
        self.model = model
        given, envs = gym.make(env) if isinstance(env, str) else env, model.get_env()
        if given is not None:
            spec, native_limit = given.spec, None
        elif envs is None:
            raise ValueError("This model has no env. Pass env=, or give it one with set_env().")
        else:
            spec = (base := envs.unwrapped).get_attr("spec", 0)[0]
            native_limit = base.vector.max_episode_steps if isinstance(base, GridVecEnv) else None
        self.time_limit: int | None = native_limit or (spec and spec.max_episode_steps)
        source, self._wrappers = _peeled(_first_env(envs) if given is None else given)
        self._action_wrappers = [one for one in self._wrappers if isinstance(one, gym.ActionWrapper)]
        #: For each action as the wrappers pass it on, the env's. None if they are the same.
        self._translation: np.ndarray | None = None
        if actions is not None:
            self._action_wrappers, self._translation = [], translation(actions, source, model.action_space)
        elif given is not None and envs is not None and directions(source):
            home, wrappers = _peeled(_first_env(envs))
            self._action_wrappers = self._action_wrappers or [
                one for one in wrappers if isinstance(one, gym.ActionWrapper)
            ]
            self._translation = translation(directions(home), source, home.action_space)
        self._vec_wrappers: list[VecEnvWrapper] = []
        while isinstance(envs, VecEnvWrapper):
            self._vec_wrappers.insert(0, envs)
            envs = envs.venv
        # A grid's model can be huge, and is never changed, so the copy shares it.
        self.env: Any = deepcopy(source, {id(source.mdp): source.mdp} if isinstance(source, GridEnv) else None)
        self.env.render_mode = "rgb_array"

    def observations(self, raw: Any, stacks: dict[int, Any] | None = None) -> Any:
        """:param stacks: keeps stacked frames through one episode. Without it, the agent has stood still."""
        for wrapper in self._wrappers:
            if isinstance(wrapper, gym.ObservationWrapper):
                raw = list(map(wrapper.observation, raw))
        batch: Any = join(raw)
        for index, outer in enumerate(self._vec_wrappers):
            if isinstance(outer, VecNormalize):
                batch = outer.normalize_obs(batch)
            elif isinstance(outer, VecTransposeImage):
                batch = outer.transpose_observations(batch)
            elif isinstance(outer, VecFrameStack):
                stack = _empty_stack(outer, len(raw))
                for _ in range(stack.n_stack if stacks is None else 1):
                    stack = stack if stacks is None else stacks.setdefault(index, stack)
                    stacked = stack.update(batch, np.zeros(len(raw), bool), [{}] * len(raw))[0]
                batch = stacked
        return batch

    def action(self, chosen: Any) -> Any:
        """The bare env's action for one of the agent's."""
        for wrapper in reversed(self._action_wrappers):
            chosen = wrapper.action(chosen)
        return chosen if self._translation is None else self._translation[chosen].item()

    def _ask(self, observations: Any, masks: np.ndarray) -> dict[str, np.ndarray]:
        model: Any = self.model
        if hasattr(model, "q_values") and not isinstance(model, ActorCritic):
            answers = {"q_values": model.q_values(observations)}
            acts_greedily = isinstance(model, DQN | Planner) or (isinstance(model, Learner) and not model.PREDICTS)
            return answers if acts_greedily else answers | {"policy": model.action_probabilities(observations)}
        policy = model.policy
        policy.set_training_mode(False)
        with th.no_grad():
            tensors = policy.obs_to_tensor(observations)[0]
            if hasattr(policy, "q_net"):
                return {"q_values": policy.q_net(tensors).cpu().numpy()}
            if hasattr(policy, "quantile_net"):
                return {"q_values": policy.quantile_net(tensors).mean(1).cpu().numpy()}
            maskable = "maskable" in type(policy).__module__
            if maskable or (isinstance(policy, ActorCriticPolicy) and not hasattr(policy, "lstm_actor")):
                distribution: Any = policy.get_distribution(*(tensors, masks) if maskable else (tensors,)).distribution
                answers = {"policy": distribution.probs.cpu().numpy()}
                if isinstance(model, REINFORCE) and not model.has_critic:
                    return answers  # Its critic is never trained.
                return answers | {"values": policy.predict_values(tensors)[:, 0].cpu().numpy()}
        return {"policy": np.eye(masks.shape[1])[model.predict(observations, deterministic=True)[0]]}

    def learned(self) -> dict[str, np.ndarray]:
        """`policy`, `values` and, if the agent has them, `q_values`, for every state of its grid."""
        if not isinstance(self.env, GridEnv):
            raise ValueError(f"Only a gridworld can show a policy, and this agent's env is {self.env}")
        mdp, seen, chosen = self.env.mdp, self.model.observation_space, self.model.action_space
        shown = [self.env, *self._wrappers][-1].observation_space
        if isinstance(seen, Discrete) and isinstance(shown, Discrete) and seen != shown:
            raise ValueError(f"The agent knows {seen.n} states, and this grid has {shown.n}")
        if not isinstance(chosen, Discrete):
            raise ValueError(f"Arrows need Discrete actions, not {chosen}")
        moves = np.array([self.action(action) for action in range(chosen.start, chosen.start + chosen.n)])
        if moves.max() >= mdp.n_actions:
            raise ValueError(f"The agent has {chosen.n} actions, and this grid has {mdp.n_actions}")
        masks = np.ones((mdp.n_states, len(moves)), bool) if mdp.action_masks is None else mdp.action_masks[:, moves]
        chunks = np.array_split(np.arange(mdp.n_states), -(-mdp.n_states // _CHUNK))
        tables: Any = join(
            [self._ask(self.observations(self.env.observe(part)), masks[part]) for part in chunks], np.concatenate
        )
        if "q_values" in tables:
            q_values = tables["q_values"] = np.where(masks, tables["q_values"], -np.inf)
            best = q_values.max(1, keepdims=True)
            ties = np.isclose(q_values, best, rtol=1e-7, atol=0)
            tables.setdefault("policy", ties / ties.sum(1, keepdims=True))
            tables["values"] = self.model.values if isinstance(self.model, Learner | Planner) else best[:, 0]
            tables["q_values"] = np.stack(
                [q_values[:, moves == move].max(1, initial=-np.inf) for move in range(mdp.n_actions)], 1
            )
        tables["policy"] = tables["policy"] @ np.eye(mdp.n_actions)[moves]
        if "values" not in tables:
            tables["values"] = policy_evaluation(
                mdp, tables["policy"], min(getattr(self.model, "gamma", 0.99), 1 - 1e-9)
            )
        return tables
