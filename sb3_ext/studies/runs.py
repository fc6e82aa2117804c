"""One agent on one env with one seed."""

import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps

from sb3_ext.data.collect import play
from sb3_ext.studies.identity import identity
from sb3_ext.studies.names import policy_for

#: An evaluation episode in an env without a time limit is cut here.
MAX_EPISODE_STEPS = 10_000
#: Keeps the evaluation's starts apart from those of training.
EVALUATION_SEED_OFFSET = 1_000_003


class Curve(NamedTuple):
    """At each evaluation: the steps and the seconds of training so far, and the mean return."""

    steps: list[int]
    seconds: list[float]
    scores: list[float]


@dataclass
class Run:
    agent: type
    arguments: dict[str, Any]
    env: EnvSpec | Callable[[], gym.Env]
    seed: int
    total_timesteps: int
    n_evaluations: int
    n_eval_episodes: int

    def fingerprint(self) -> str:
        return identity(vars(self))

    def _make_env(self) -> gym.Env:
        return gym.make(self.env) if isinstance(self.env, EnvSpec) else self.env()

    def _train(self) -> Curve:
        curve, excluded = Curve([], [], []), time.perf_counter()

        def evaluate(*_: Any) -> bool:
            nonlocal excluded
            if curve.steps[-1:] == [model.num_timesteps]:  # An update may have come since.
                for column in curve:
                    column.pop()
            began = time.perf_counter()
            seed = self.seed + EVALUATION_SEED_OFFSET
            episodes = play(model, test_env, self.n_eval_episodes, seed, True, limit or MAX_EPISODE_STEPS)
            curve.scores.append(float(np.mean([sum(episode.rewards) for episode in episodes])))
            curve.steps.append(int(model.num_timesteps))
            curve.seconds.append(began - excluded)
            excluded += time.perf_counter() - began
            return True

        with closing(self._make_env()) as env, closing(self._make_env()) as test_env:
            limit = getattr(test_env.spec, "max_episode_steps", None)
            space = getattr(env, "single_observation_space", env.observation_space)
            defaults = {"policy": policy_for(self.agent, space)}
            model = self.agent(env=env, seed=self.seed, **defaults | self.arguments)
            evaluate()
            period = -(-self.total_timesteps // self.n_evaluations)
            model.learn(self.total_timesteps, EveryNTimesteps(period, ConvertCallback(evaluate)))
            evaluate()
        return curve

    def attempt(self) -> Curve | str:
        """The curve, or the traceback of what went wrong."""
        try:
            return self._train()
        except Exception:
            return traceback.format_exc()
