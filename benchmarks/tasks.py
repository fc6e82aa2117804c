"""The tasks of the suite, and the score of a policy on each: 0 for a random policy's return, 1 for the reference's.

A policy is `act(observations, masks)`, on a batch; `masks` is None unless the env has them.
"""

import functools
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

import task_envs as envs

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))
from knapsack import Knapsack

#: The random and reference returns of each task. `python benchmarks/tasks.py` computes them again.
BASELINES = Path(__file__).resolve().parent / "results" / "suite_baselines.json"
#: Far from any seed of training.
FIRST_SEED = 1_000_000


def stack(observations):
    if isinstance(observations[0], dict):
        return {key: np.array([each[key] for each in observations]) for key in observations[0]}
    return np.array(observations)


@dataclass
class Task:
    name: str
    split: str
    budget: int
    make: Callable[[], gym.Env]

    @functools.cached_property
    def env(self):
        """A copy to inspect."""
        return self.make()

    @property
    def masked(self):
        return hasattr(self.env, "action_masks")

    @functools.cached_property
    def baselines(self):
        return json.loads(BASELINES.read_text("utf-8"))[self.name]

    def compute_baselines(self):
        return {"random": round(self.random_return(), 4), "reference": round(self.reference_return(), 4)}

    def score(self, act):
        low, high = self.baselines["random"], self.baselines["reference"]
        return min(max((self.mean_return(act) - low) / (high - low), 0.0), 1.0)


@dataclass
class SampledTask(Task):
    """Every policy plays the same episodes. Where an env gives `info["expected_reward"]`, that is what counts."""

    n_episodes: int
    reference: Callable = lambda env: env.best_action()

    @functools.cached_property
    def _envs(self):
        return [self.make() for _ in range(self.n_episodes)]

    def _play(self, choose):
        playing = [(env, env.reset(seed=FIRST_SEED + number)[0]) for number, env in enumerate(self._envs)]
        total = 0.0
        while playing:
            running, observations = zip(*playing, strict=True)
            playing = []
            for env, action in zip(running, choose(running, observations), strict=True):
                observation, reward, terminated, truncated, info = env.step(action)
                total += float(info.get("expected_reward", reward))
                if not (terminated or truncated):
                    playing.append((env, observation))
        return total / self.n_episodes

    def mean_return(self, act):
        def choose(running, observations):
            return act(stack(observations), np.array([env.action_masks() for env in running]) if self.masked else None)

        return self._play(choose)

    def reference_return(self):
        return self._play(lambda running, _: [self.reference(env.unwrapped) for env in running])

    def random_return(self, repeats=20):
        space, rng = self.env.action_space, np.random.default_rng(0)

        def draw(env):
            if self.masked:
                return np.reshape([rng.choice(legal) for legal in envs.legal_choices(env)], space.shape)[()]
            return rng.uniform(space.low, space.high) if isinstance(space, gym.spaces.Box) else rng.integers(space.n)

        return sum(self._play(lambda running, _: list(map(draw, running))) for _ in range(repeats)) / repeats


@dataclass
class Model:
    """`transitions[s, a, s']` leaves out the chance that the episode ends."""

    observations: np.ndarray | dict
    transitions: np.ndarray
    rewards: np.ndarray
    start: np.ndarray
    horizon: int


class ExactTask(Task):
    """A policy is asked once about every state, and its expected return is computed with no sampling."""

    @functools.cached_property
    def model(self):
        env = self.env.unwrapped
        if isinstance(env, envs.FiniteEnv):
            states, outcomes, observe, horizon = env.STATES, env.outcomes, env.observe, env.HORIZON
            start = np.array([state in env.STARTS for state in states]) / len(env.STARTS)
        else:  # One of Gymnasium's toy texts.
            states, outcomes, observe = list(env.P), lambda state, action: env.P[state][action], int
            start, horizon = env.initial_state_distrib, self.env.spec.max_episode_steps
        rows = {state: row for row, state in enumerate(states)}
        rewards = np.zeros((len(states), env.action_space.n))
        transitions = np.zeros((*rewards.shape, len(states)))
        for row, action in np.ndindex(rewards.shape):
            for chance, following, reward, terminated in outcomes(states[row], action):
                rewards[row, action] += chance * reward
                transitions[row, action, rows[following]] += chance * (not terminated)
        return Model(stack(list(map(observe, states))), transitions, rewards, start, horizon)

    def _expected_return(self, chances):
        model = self.model
        rewards, transitions = (chances * model.rewards).sum(1), np.einsum("sa,sat->st", chances, model.transitions)
        values = np.zeros(len(rewards))
        for _ in range(model.horizon):
            values = rewards + transitions @ values
        return float(model.start @ values)

    def mean_return(self, act):
        return self._expected_return(np.eye(self.env.action_space.n)[act(self.model.observations, None)])

    def best_actions(self):
        """By value iteration. Like the agents, this policy does not see the clock."""
        q_values = self.model.rewards
        for _ in range(1000):
            q_values = self.model.rewards + envs.GAMMA * (self.model.transitions @ q_values.max(1))
        return q_values.argmax(1)

    def reference_return(self):
        return self.mean_return(lambda *_: self.best_actions())

    def random_return(self):
        return self._expected_return(np.full(self.model.rewards.shape, 1 / self.env.action_space.n))


def classic(name):
    return functools.partial(gym.make, name, disable_env_checker=True)


TASKS = {
    task.name: task
    for task in (
        SampledTask("Insurance", "tuning", 20_000, envs.Insurance, 400),
        ExactTask("Inventory", "tuning", 20_000, envs.Inventory),
        SampledTask("Boiler", "tuning", 20_000, envs.Boiler, 100),
        SampledTask("Liquidation", "tuning", 20_000, envs.Liquidation, 200),
        SampledTask("Knapsack", "tuning", 40_000, Knapsack, 1000, lambda env: env.best_load()[1][0]),
        SampledTask("CartPole", "tuning", 40_000, classic("CartPole-v1"), 20, envs.balance_pole),
        ExactTask("FrozenLake", "tuning", 40_000, classic("FrozenLake-v1")),
        SampledTask("Pendulum", "tuning", 100_000, classic("Pendulum-v1"), 30, envs.swing_pendulum),
        SampledTask("Acrobot", "held_out", 40_000, classic("Acrobot-v1"), 20, envs.swing_acrobot),
        ExactTask("Crane", "held_out", 20_000, envs.Crane),
        SampledTask("Fishery", "held_out", 30_000, envs.Fishery, 20),
        ExactTask("Battery", "held_out", 30_000, envs.Battery),
    )
}

if __name__ == "__main__":
    from masked import MASKED_TASKS

    np.random.seed(0)
    baselines = {name: task.compute_baselines() for name, task in (MASKED_TASKS | TASKS).items()}
    BASELINES.write_text(json.dumps(baselines, indent=1) + "\n", "utf-8")
