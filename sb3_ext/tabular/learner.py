"""The `learn` of every tabular learner."""

import math
import time
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.utils import FloatSchedule

from sb3_ext.common.checks import check_number, check_schedule
from sb3_ext.common.legacy import Collector
from sb3_ext.common.legacy_masks import MaskTracker
from sb3_ext.common.quiet_callbacks import count_skipped, quiet_steps, watches_every_step
from sb3_ext.tabular import rules
from sb3_ext.tabular.base import TabularAlgorithm
from sb3_ext.tabular.known_envs import KnownEnvs, recognize
from sb3_ext.tabular.loops import Episodes, Schedules, choose_all, learn_from_envs, learn_from_model
from sb3_ext.tabular.policy import TabularPolicy

#: Schedules are sampled at this many points of a run.
N_STAGES = 256
#: Monte Carlo cuts an episode of this many steps, and bootstraps as at a time limit.
MAX_EPISODE_STEPS = 100_000
#: Shorter runs of the compiled loop are not worth bringing the envs in step for.
MIN_COMPILED_STEPS = 8


class Learner(Collector, TabularAlgorithm):
    """Steps that no callback looks at are taken in a compiled loop on the env's model, if the env is known to match it.

    :param learning_rate: a number, a schedule, or None to go by the count of visits.
    :param initial_value: what every estimate starts at.
    """

    def __init__(
        self,
        policy: str | type[TabularPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        gamma: float = 0.99,
        initial_value: float = 0.0,
        **kwargs: Any,
    ) -> None:
        self.initial_value = initial_value
        #: Steps of all runs together; unlike `num_timesteps`, it never restarts.
        self._age = 0
        super().__init__(policy, env, gamma, learning_rate, **kwargs)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_number("initial_value", self.initial_value)
        if self.learning_rate is not None:
            check_schedule("learning_rate", self.learning_rate, 1)

    @abstractmethod
    def _settings(self) -> rules.Settings: ...

    def _epsilons(self, progress_remaining: np.ndarray, restart: bool) -> np.ndarray:
        return np.zeros(len(progress_remaining))

    def _behavior(self) -> np.ndarray:
        return self.policy.table("probabilities")

    def _setup_model(self) -> None:
        super()._setup_model()
        self._generator = np.random.randint(2**63, size=1, dtype=np.uint64)
        self._tables: Any = None

    def _excluded_save_params(self) -> list[str]:
        transient = [
            "_tables",
            "_rule",
            "_schedules",
            "_states",
            "_actions",
            "_mask_tracker",
            "_generator",
            "_finished",
        ]
        return [*super()._excluded_save_params(), *transient]

    @property
    def visits(self) -> np.ndarray:
        """`[S]`: how many steps were taken from each state."""
        return self.policy.table("visits")

    def _on_env_reset(self) -> None:
        self._tables = None

    def _prepare_tables(self) -> None:
        """Traces and unfinished episodes carry over from the last `learn` unless the envs were reset."""
        self._rule, policy = self._settings(), self.policy
        size = policy.n_states * policy.n_actions
        by_episode = self._rule.rule in (rules.MONTE_CARLO, rules.MC_PREDICTION)
        capacity = MAX_EPISODE_STEPS if by_episode else size if self._rule.trace_lambda else 1
        fields = {name: policy.table(name) for name in policy._buffers} | {"behavior": self._behavior()}
        if self._tables is not None and self._tables.memory_places.shape[1] == capacity:
            self._tables = self._tables._replace(**fields)
            return
        self._tables = rules.Tables(
            memory_places=np.zeros((self.n_envs, capacity), np.int64),
            memory_numbers=np.zeros((self.n_envs, capacity)),
            memory_sizes=np.zeros(self.n_envs, np.int64),
            occurrences=np.zeros((size + policy.n_states) * by_episode, np.int32),
            generator=self._generator,
            **fields,
        )
        self._actions: Any = None

    def _prepare_run(self, n_steps: int, restart: bool) -> None:
        assert self.env is not None
        stride = max(math.ceil(n_steps / N_STAGES), 1)
        remaining = 1 - (self.num_timesteps + np.arange(0, max(n_steps, 1), stride)) / max(self._total_timesteps, 1)
        rate = FloatSchedule(rules.COUNT_BASED if self.learning_rate is None else self.learning_rate)
        rates = np.array(list(map(rate, remaining.tolist())))
        self._schedules = Schedules(self._epsilons(remaining, restart), rates, self._age, stride)
        self._prepare_tables()
        self._states = self.policy.states_of(self._last_obs)[0]
        # Masks that came in an info are already in the table, unless the envs were just reset.
        remembered = (
            None if np.all(self._last_episode_starts) and self._actions is None else self._tables.legal[self._states]
        )
        self._mask_tracker = MaskTracker(self.env, self.policy.n_actions, remembered)
        if self._mask_tracker.current is not None:
            self._tables.legal[self._states] = self._mask_tracker.current
        if self._actions is None:
            self._actions = np.zeros(self.n_envs, np.int64)
            choose_all(self._rule, self._tables, self._states, self._schedules.epsilons[0], self._actions)

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        actions = self._actions.copy()
        return actions, actions

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        plain = type(self.observation_space) is spaces.Discrete
        reached = next_states = new_obs.astype(np.int64, copy=False) if plain else self.policy.states_of(new_obs)[0]
        terminated = dones
        if len(ended := dones.nonzero()[0]):
            reached, terminated = next_states.copy(), dones.copy()
            for index in ended.tolist():
                if infos[index].get("TimeLimit.truncated", False):
                    reached[index] = self.policy.states_of(infos[index]["terminal_observation"])[0][0]
                    terminated[index] = False
        if self._mask_tracker.current is not None:
            masks, known = self._mask_tracker.advance(dones, infos)
            if len(ended):
                self._tables.legal[reached[known & ~terminated]] = masks[known & ~terminated]
            self._tables.legal[next_states] = self._mask_tracker.current
        step = self._states, self._actions, rewards, reached, terminated, dones, next_states
        if (index := learn_from_envs(self._rule, self._tables, self._schedules, self._age, *step)) >= 0:
            raise ValueError(
                f"The env returned the observation {next_states[index]}, which is outside {self.observation_space}"
            )
        self._age += len(dones)
        self._episode_num += len(ended)

    def _take_compiled_steps(self, envs: KnownEnvs, max_steps: int, callback: BaseCallback) -> None:
        playing, self._step_pending = envs.read(), True
        state = self._rule, self._tables, self._schedules, self._age, envs.dynamics, playing, self._actions
        n_steps, n_episodes = learn_from_model(*state, self._finished, max_steps)
        finished = Episodes(*(column[:n_episodes] for column in self._finished))
        self.num_timesteps += n_steps * self.n_envs
        self._age += n_steps * self.n_envs
        self._episode_num += n_episodes
        if envs.write(playing, finished, n_steps):
            seconds = round((time.time_ns() - self.start_time) / 1e9, 6)
            recent = zip(*(column[-self._stats_window_size :].tolist() for column in finished[1:]), strict=True)
            self.ep_info_buffer.extend({"r": round(total, 6), "l": length, "t": seconds} for length, total in recent)  # type: ignore[union-attr]
        self._states = playing.places.copy()
        observations = np.column_stack(np.unravel_index(self._states, self.policy.sizes))
        self._last_obs = observations.reshape(self.n_envs, *self.observation_space.shape or ())
        self._last_episode_starts, self._step_pending = playing.lengths == 0, False
        count_skipped(callback, n_steps, self.n_envs)

    def _catch_up(self) -> None:
        """Show callbacks and logs the present stage of the schedules."""
        schedules = self._schedules
        self._stage = min((self._age - schedules.origin) // schedules.stride, len(schedules.rates) - 1)
        self.exploration_rate = schedules.epsilons.item(self._stage)
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._stage_end = schedules.origin + (self._stage + 1) * schedules.stride

    def dump_logs(self) -> None:
        self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        if self.learning_rate is not None:
            self.logger.record("train/learning_rate", self._schedules.rates.item(self._stage))
        super().dump_logs()

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 100,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """:param log_interval: episodes between logs. The compiled loop logs at most about a hundred times a run."""
        n_steps, name = int(total_timesteps), tb_log_name or type(self).__name__
        total_timesteps, callback = self._setup_learn(n_steps, callback, reset_num_timesteps, name, progress_bar)
        assert self.env is not None
        env, n_envs = self.env, self.n_envs
        known = None if watches_every_step(callback) else recognize(env)
        if known is not None:
            self.policy.table("legal")[:] = True if known.mdp.action_masks is None else known.mdp.action_masks
            self._finished = Episodes(*(np.empty(2**16 + n_envs, dtype) for dtype in (np.int64, np.int64, np.float64)))
        self._prepare_run(n_steps, reset_num_timesteps)
        self._catch_up()
        callback.on_training_start(locals(), globals())
        callback.on_rollout_start()

        logged = self.verbose or self.tensorboard_log or self._custom_logger
        # Short enough for Ctrl-C and progress bars to stay lively, and for a log to make a curve.
        longest = max(min(2**20, n_steps // 100 if logged else 2**20) // n_envs, MIN_COMPILED_STEPS)
        going, logged_episodes = True, self._episode_num
        while going and self.num_timesteps < total_timesteps:
            quiet = known and min(
                quiet_steps(callback, self.num_timesteps, n_envs), (total_timesteps - self.num_timesteps) // n_envs
            )
            if known and quiet and quiet >= MIN_COMPILED_STEPS:
                self._take_compiled_steps(known, int(min(quiet, longest)), callback)
            else:
                going = self._collect_step(env, callback)
            if self._age >= self._stage_end:
                self._catch_up()
            if log_interval and self._episode_num // log_interval > logged_episodes // log_interval:
                logged_episodes = self._episode_num
                self.dump_logs()
        callback.on_rollout_end()
        callback.on_training_end()
        if not (np.isfinite(self._tables.estimates).all() and np.isfinite(self._tables.state_values).all()):
            raise ValueError(
                "Training diverged: the table holds NaN or infinite values. Lower learning_rate or trace_lambda."
            )
        return self
