"""ε and the learning rate, each constant for a stage at a time, so that both loops see the same values."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_ext.common.checks import check_number
from sb3_ext.tabular.base import NO_LIMIT
from sb3_ext.tabular.tables import AVERAGE, COUNT_BASED

if TYPE_CHECKING:
    from sb3_ext.tabular.learner import Learner

#: From a timestep, the value there and the timestep at which it may change.
Staged = Callable[[int], tuple[float, float]]
#: A function of the remaining progress is sampled at this many points of a call of `learn`.
N_STAGES = 256
EXPLORATION = "exploration_fraction", "exploration_initial_eps", "exploration_final_eps"


def constant(value: float) -> Staged:
    return lambda _: (float(value), math.inf)


def stride(start: int, total: int) -> int:
    return max(math.ceil((total - start) / N_STAGES), 1)


def by_progress(name: str, schedule: Callable[[float], float], start: int, total: int) -> Staged:
    """:param schedule: a function of the remaining progress of the call from `start` to `total`."""
    length = stride(start, total)

    def staged(now: int) -> tuple[float, float]:
        began = now - (now - start) % length
        value = float(schedule(max(1 - began / max(total, 1), 0.0)))
        check_number(name, value, 0, 1)
        return value, began + length

    return staged


def by_timesteps(first: float, last: float, n_steps: int) -> Staged:
    """From `first` to `last` over `n_steps`, as 1/√t, however they are split among calls of `learn`."""

    def staged(timestep: int) -> tuple[float, float]:
        length = 1 << max(timestep.bit_length() - 4, 7)
        began = timestep - timestep % length
        left = (1 / math.sqrt(1 + 99 * began / n_steps) - 0.1) / 0.9
        return (last + (first - last) * left, began + length) if left > 0 else (float(last), math.inf)

    return constant(last) if first == last else staged


def linear(first: float, last: float, fraction: float, reached: float | None) -> Any:
    """SB3's schedule of ε, except that a resumed run does not climb back above the value that it had `reached`."""
    low, high = sorted([first if reached is None else reached, last])

    def schedule(progress_remaining: float) -> float:
        done = 1 - progress_remaining
        return min(max(last if done >= fraction else first + (last - first) * done / fraction, low), high)

    return last if low == high else schedule


class Pace:
    """An agent's `epsilon` and `rate` through one call of `learn`.

    :param n_episodes: if the call ends after so many. Progress goes by them, unless it has a count of timesteps too.
    """

    def __init__(self, agent: "Learner", resumes: bool = False, n_episodes: int | None = None) -> None:
        self._agent, self._first = agent, agent._episode_num if resumes else 0
        self.last_episode = math.inf if n_episodes is None else self._first + n_episodes
        # Kept by its settings, since a ceiling from the last run would hide what has been changed since.
        self._reached = {self._exploration_settings(): agent.exploration_rate} if resumes else {}
        #: An ε that a user has set by hand, which holds for the rest of the call.
        self.pinned: float | None = None
        #: The agent's `epsilon` when its settings were last read.
        self.constant = agent.epsilon

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads its own agent's settings."""
        return {name: value for name, value in vars(self).items() if name not in ("_rates", "_epsilons")}

    def _exploration_settings(self) -> tuple:
        return tuple(getattr(self._agent, name) for name in EXPLORATION)

    def read_settings(self) -> None:
        agent = self._agent
        if agent.epsilon != self.constant:
            self.constant, self.pinned = agent.epsilon, None
        self._by_episodes = self.last_episode < math.inf and agent._total_timesteps >= NO_LIMIT
        self._follows_episodes, rate = False, agent.lr_schedule or agent.learning_rate
        rate = COUNT_BASED if rate is None else AVERAGE if isinstance(rate, str) else rate
        self._rates, self._epsilons = self._staged("learning_rate", rate), self._exploration()
        self.epsilon, self.rate = self._epsilons(agent.num_timesteps)[0], self._rates(agent.num_timesteps)[0]
        #: The timestep before which neither changes.
        self.holds_until = 0.0

    def _staged(self, name: str, schedule: Any) -> Staged:
        agent = self._agent
        if not callable(schedule):
            return constant(schedule)
        if not self._by_episodes:
            return by_progress(name, schedule, agent._num_timesteps_at_start, agent._total_timesteps)
        staged, self._follows_episodes = by_progress(name, schedule, self._first, int(self.last_episode)), True
        return lambda _: (staged(agent._episode_num)[0], math.inf)

    def _exploration(self) -> Staged:
        agent = self._agent
        for given in (self.pinned, agent.exploration_schedule, agent.epsilon, agent._own_epsilon()):
            if given is not None:
                return self._staged("exploration_schedule", given)
        fraction, first, last = settings = self._exploration_settings()
        if first is None:
            first = last if agent.ON_POLICY and fraction is None else 1.0
        if fraction is None:
            return by_timesteps(first, last, agent.EXPLORATION_STEPS * agent.policy.n_states * agent.policy.n_actions)
        return self._staged("exploration_rate", linear(first, last, fraction, self._reached.get(settings)))

    def now(self) -> tuple[float, float, float, int]:
        """As the compiled loops take it."""
        return float(self._agent.gamma), self.epsilon, self.rate, self._agent._age

    def follow(self) -> None:
        """After some steps."""
        agent, now = self._agent, self._agent.num_timesteps
        if self._by_episodes:
            agent._update_current_progress_remaining(agent._episode_num, int(self.last_episode))
        else:
            agent._update_current_progress_remaining(now, agent._total_timesteps)
        if now >= self.holds_until:
            (self.epsilon, end), (self.rate, other_end) = self._epsilons(now), self._rates(now)
            # A user's function may read what a callback changes.
            own = callable(agent.learning_rate) or agent.lr_schedule or agent.exploration_schedule
            steady = not (self._follows_episodes or (own and agent._watched))
            self.holds_until = min(end, other_end, agent._total_timesteps) if steady else 0
            agent.exploration_rate = self.epsilon

    def episodes_ahead(self, parts: int) -> float:
        """How many may end before a stage does, or one of so many parts of the call."""
        if self.last_episode == math.inf:
            return math.inf
        first, now, last = self._first, self._agent._episode_num, int(self.last_episode)
        length = stride(first, last) if self._follows_episodes else math.ceil((last - first) / parts)
        return min(last - now, length - (now - first) % length)

    def stages(self, n_steps: int) -> np.ndarray:
        """The next `n_steps` steps of each env, as rows of a number of steps, their ε and their learning rate."""
        rows, timestep, n_envs = [], self._agent.num_timesteps, self._agent.n_envs
        while n_steps > 0:
            (epsilon, end), (rate, other_end) = self._epsilons(timestep), self._rates(timestep)
            length = math.ceil(min((min(end, other_end) - timestep) / n_envs, n_steps))
            rows.append((length, epsilon, rate))
            timestep, n_steps = timestep + length * n_envs, n_steps - length
        return np.array(rows, np.float64)
