"""The base of every tabular learner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from sb3_ext.common.agent import Agent
from sb3_ext.common.arguments import argument_names, with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_number, check_schedule
from sb3_ext.common.quiet_callbacks import watches_every_step
from sb3_ext.networks.stock import is_stock, overridden
from sb3_ext.tabular import base
from sb3_ext.tabular.acting import Acting
from sb3_ext.tabular.binding import Binding, rule_of
from sb3_ext.tabular.env_loop import Current, EnvLoop
from sb3_ext.tabular.known_envs import ModelReader, has_time_limit
from sb3_ext.tabular.loops import UNCHOSEN, Playing
from sb3_ext.tabular.model_loop import ModelLoop
from sb3_ext.tabular.monitors import keep_recent
from sb3_ext.tabular.monte_carlo import MAX_STORED_STEPS, horizon
from sb3_ext.tabular.policy import TabularPolicy
from sb3_ext.tabular.schedules import EXPLORATION, Pace
from sb3_ext.tabular.tables import Update


@with_arguments
class Learner(Agent):
    """Acts ε-greedily by a table, and applies its `rule` at each step. A subclass sets `rule`, or overrides `update`.

    Steps that no callback looks at are taken in a compiled loop on the env's model, if the env is known to match it.

    :param policy: `"TabularPolicy"`.
    :param learning_rate: a number, a schedule, `"average"` for 1/n at an entry's n-th update, or None for a size that
        falls more slowly with n.
    :param initial_value: what every estimate starts at.
    :param epsilon: a constant ε, in place of the three `exploration_` arguments.
    :param exploration_fraction: ε falls linearly over this share of the run, as in SB3's DQN. With None it falls as
        1/√t, over a number of steps that suits the size of the table, however many calls of `learn` they take.
    :param exploration_initial_eps: None is 1. An on-policy learner's values depend on ε, and are slow to forget an
        earlier one, so for it None is the final ε.
    :param exploration_final_eps: the last ε.
    :param keep_episodes: keep `episode_returns` and `episode_lengths`.
    :param device: tables live on the CPU.
    """

    __slots__ = (
        "_bar",
        "_binding",
        "_current",
        "_env_loop",
        "_episodes_wanted",
        "_model_loop",
        "_only_steps",
        "_pace",
        "_placed",
        "_playing",
        "_read_model",
        "_saved_generator",
        "_started",
    )

    learning_rate: float | Schedule | str | None = None  # type: ignore[assignment]
    gamma: float = 0.99
    initial_value: float = 0.0
    _: KW_ONLY
    epsilon: float | None = None
    exploration_fraction: float | None = None
    exploration_initial_eps: float | None = None
    exploration_final_eps: float = 0.1
    keep_episodes: bool = False

    #: A static function of `(tables, step)`, then perhaps `next_action` or `probability`, then attributes by name.
    rule: ClassVar[Any] = None
    #: Whether the values that it learns are those of the exploring policy.
    ON_POLICY: ClassVar[bool] = False
    #: The default ε is final after this many steps for each entry of the table.
    EXPLORATION_STEPS: ClassVar[int] = 300
    N_ESTIMATORS: ClassVar[int] = 1
    PREDICTS: ClassVar[bool] = False
    BY_EPISODE: ClassVar[bool] = False
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"TabularPolicy": TabularPolicy}
    ACTION_SPACES = (spaces.Discrete,)
    LOG_INTERVAL = 100
    ON_CPU = True
    BUILT_IN = ("initial_value",)
    UNUSED_HOOKS: ClassVar[dict[str, str]] = (
        dict.fromkeys(["RULE", "train", "extra_loss", "_on_step", "_settings", "_prepare_tables"], "rule or update")
        | dict.fromkeys(["collect_rollouts", "_sample_action", "_behavior", "_prepare_run", "_catch_up"], "predict")
        | {"_policy_options": "the policy's class", "_take_compiled_steps": "rule or update"}
    )
    _acting: ClassVar[Any] = Acting()

    #: Functions of the remaining progress that a user may set, as on SB3's DQN. They come before the arguments.
    lr_schedule = exploration_schedule = None  # type: ignore[assignment]
    exploration_rate = 0.0
    #: Steps of all runs together; unlike `num_timesteps`, it never restarts.
    _age = 0

    _get_policy_from_name, _as_batch, _masks_for = base.policy_from_name, base.as_states, base.masks_for
    _decide, _chances, _weights_hold_masks, q_values = base.decide, base.chances, base.has_masks, base.q_values

    @property
    def q_table(self) -> np.ndarray:
        """`[S, A]`, with −∞ for illegal actions."""
        return self.policy.q_rows()

    @q_table.setter
    def q_table(self, table: Any) -> None:
        self.policy.table("estimates")[:] = np.where(self.policy.table("legal"), table, -np.inf)

    @property
    def values(self) -> np.ndarray:
        """`[S]`. For a control learner, the best entry of each row of `q_table`."""
        return self.policy.v_table()

    @property
    def visits(self) -> np.ndarray:
        """`[S]`: how many steps were taken from each state."""
        return self.policy.table("visits")

    @property
    def episode_returns(self) -> np.ndarray:
        """Undiscounted, in the order in which the episodes ended, since `num_timesteps` was last 0."""
        return self._kept_episodes()[0].copy()

    @property
    def episode_lengths(self) -> np.ndarray:
        return self._kept_episodes()[1].astype(np.int64)

    def _kept_episodes(self) -> np.ndarray:
        if not self.keep_episodes:
            raise base.NotKeptError("Episodes are kept only on request. Pass keep_episodes=True to the constructor.")
        self._episodes[:] = [np.hstack([np.zeros((2, 0)), *self._episodes])]
        return self._episodes[0]

    @property
    def last_update(self) -> Update | None:
        """The numbers of the latest step's update. None if it made none, or was taken in the compiled loop."""
        if self._binding is None or (numbers := self._binding.tables.latest.tolist())[0] < 0:
            return None
        state, action = (int(numbers[0]), None) if self.PREDICTS else divmod(int(numbers[0]), self.policy.n_actions)
        return Update(state, action, *numbers[1:])

    def update(
        self,
        state: Any,
        action: int,
        reward: float,
        next_state: Any,
        terminated: bool,
        *,
        truncated: bool | None = None,
        next_action: int | None = None,
        probability: float | None = None,
    ) -> None:
        """Apply the rule once. `learn` calls an override at each step, and passes the keywords that it names.

        :param state: a row of the table, or an observation.
        :param truncated: a time limit ended the episode. Within `learn`, the keywords default to the step's own.
        :param next_action: for a rule that takes one, as SARSA's does.
        :param probability: with which `action` was chosen, for a rule that corrects for it; None is the agent's own.
        """
        if self._current is not None:
            self._follow_changes()
        elif self._binding is None or not self._binding.holds(self):
            self.exploration_rate = self._present_epsilon()
            self._bind()
        self._make_room(1)
        binding, current, name = self._binding, self._current, type(self).__name__
        if self.rule is None:
            rule_of(self)  # It says what is missing.
        given: Any = {"truncated": truncated, "next_action": next_action, "probability": probability}
        given = {key: value for key, value in given.items() if value is not None}
        for key in given.keys() - {"truncated", binding.extra} if current is None else ():
            raise ValueError(f"The rule of {name} takes no {key}")
        state, action = self.policy.row_of(state), int(action)
        next_state = state if terminated else self.policy.row_of(next_state)
        if current is None or current.state != state or not (terminated or current.next_state == next_state):
            legal = self.policy.table("legal")
            current = Current(state, next_state, 0, legal[state], legal[next_state], {})
        given, (gamma, epsilon, rate, age) = current.keywords | given, self._pace.now()
        epsilon = float(self.exploration_rate) if self.start_time else epsilon
        self._check_action(state, action)
        check_number("reward", float(reward))
        if binding.extra == "next_action" and not terminated:
            if given.get("next_action") is None:
                raise ValueError(f"The rule of {name} needs next_action=")
            self._check_action(next_state, given["next_action"])
        if binding.extra == "probability":
            own = "probability" in given or self._acting.chance(binding.tables, state, current.mask, epsilon, action)
            check_number("probability", given.setdefault("probability", own), 0, 1, above=True)
        step = state, action, float(reward), next_state, bool(terminated), bool(given.get("truncated"))
        rest = current.mask, current.next_mask, int(given.get("next_action") or 0), float(given.get("probability") or 1)
        now, binding.tables.latest[0] = (gamma, epsilon, rate, age), -1
        binding.call(binding.loops.learn, binding.tables, binding.settings, now, current.env, step, *rest)
        self._age += self._current is None

    def _check_action(self, state: int, action: int) -> None:
        if not 0 <= action < self.policy.n_actions or self._binding.tables.q[state, action] == -np.inf:
            raise ValueError(f"The action {action} is not legal in the state {state}")

    # Setting up

    def __post_init__(self, _init_setup_model: bool) -> None:
        base.check_device(self.device)
        self._episodes: list[np.ndarray] = []
        super().__post_init__(_init_setup_model)

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return keep_recent(env, Agent._wrap_env(env, verbose, monitor_wrapper))

    def _check_arguments(self) -> None:
        super()._check_arguments()
        self._check_settings()

    def _check_settings(self) -> None:
        """Those that a callback may change."""
        check_number("gamma", self.gamma, 0, 1)
        check_number("initial_value", self.initial_value)
        check_number("exploration_final_eps", self.exploration_final_eps, 0, 1)
        if isinstance(self.learning_rate, str):
            check_choice("A learning_rate that is no number or schedule", self.learning_rate, ("average", None))
        elif self.learning_rate is not None:
            check_schedule("learning_rate", self.learning_rate, 1)
        if self.exploration_fraction is not None:
            check_number("exploration_fraction", self.exploration_fraction, 0)
        for name in ("epsilon", "exploration_initial_eps", "trace_lambda"):
            if getattr(self, name, None) is not None:
                check_number(name, getattr(self, name), 0, 1)
        check_count("n_steps", n_steps := getattr(self, "n_steps", 1))
        check_number("n_steps", n_steps, 1, MAX_STORED_STEPS)
        if n_steps > 1 and getattr(self, "trace_lambda", 0):
            raise ValueError("n_steps and trace_lambda are two ways to look further ahead. Give one of them.")

    def _idle_arguments(self) -> dict[str, str]:
        idle = {} if self.epsilon is None else dict.fromkeys(EXPLORATION, "beside a constant epsilon")
        if getattr(self, "trace_lambda", None) == 0 and hasattr(self, "accumulating_traces"):
            idle["accumulating_traces"] = "without trace_lambda"
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("sb3_ext."))
        if type(self).rule is not ours.rule:  # type: ignore[attr-defined]
            taken = {one.name for one in rule_of(self)[1]} | {"target_policy", "behavior_policy", "exploring_starts"}
            unused = set(argument_names(ours)) - set(argument_names(Learner)) - taken
            idle |= dict.fromkeys(unused, "on a rule that does not take it")
        return idle

    def _check_overrides(self) -> None:
        super()._check_overrides()
        base.check_policy(self.policy)
        if self.rule is not None or is_stock(self, "update"):
            weighs = "probability" in [one.name for one in rule_of(self)[1][:1]]
            if weighs and set(self._own_acting()) - (set() if self.PREDICTS else {"chances", "q_rows"}):
                raise ValueError(
                    f"{type(self).__name__} needs each action's probability, which a predict of your own would hide"
                )

    def _setup_model(self) -> None:
        self._saved_generator, self._generator = vars(self).get("_generator"), np.zeros(1, np.uint64)
        super()._setup_model()
        options = {"initial_value": self.initial_value, "n_estimators": self.N_ESTIMATORS, "prescribed": self.PREDICTS}
        self.policy = base.make_policy(self, **options)
        self._behavior_table()
        self._rate_source: Any = self.learning_rate
        self._read_model, self._pace = ModelReader(), Pace(self)
        self._binding: Any = None
        self._playing: Any = None
        self._current: Current | None = None
        self._episodes_wanted: int | None = None
        self.exploration_rate = self.exploration_rate if self.epsilon is None else float(self.epsilon)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        self._generator[:] = np.random.randint(2**63, dtype=np.uint64)

    def _resume_streams(self, seed: int, streams: Any) -> None:
        super()._resume_streams(seed, streams)
        if self._saved_generator is not None:
            self._generator[:] = self._saved_generator

    # Following the settings

    @property
    def _horizon(self) -> int:
        return horizon(self.gamma)

    def _memory_shape(self) -> tuple[int, int, int]:
        """The envs, the traces or steps that each may need to keep, and the width of the masks kept with those."""
        capacity = self.policy.n_states * self.policy.n_actions if getattr(self, "trace_lambda", 0) else 1
        return self.n_envs, MAX_STORED_STEPS if self.BY_EPISODE else max(capacity, getattr(self, "n_steps", 1)), 0

    def _behavior_table(self) -> np.ndarray:
        return self.policy.table("probabilities")

    def _make_room(self, n_steps: int) -> int:
        """For a rule whose memory grows by the step. Returns for how many steps there is room; at least one an env."""
        return n_steps

    def _own_acting(self) -> list[str]:
        """The methods by which a user has changed how the agent acts."""
        return overridden(self, ("predict", "_decide")) + overridden(self.policy, ("chances", "decide", "q_rows"))

    def _bind(self) -> None:
        """Take the settings as they are now."""
        self._check_settings()
        if self.initial_value != self._built_with["initial_value"]:
            raise ValueError("initial_value cannot change once the model is built. Set q_table instead.")
        if self.learning_rate is not self._rate_source:
            self._rate_source = self.learning_rate
            vars(self).pop("lr_schedule", None)
        self._binding = Binding(self, self._binding)
        self._pace.read_settings()
        self._env_loop = EnvLoop(self)

    def _present_epsilon(self) -> float:
        """An `epsilon` that was set since the last step counts at once."""
        return self.exploration_rate if self.epsilon in (None, self._pace.constant) else self.epsilon

    @property
    def _explores_by_default(self) -> bool:
        given = self.epsilon, self.exploration_schedule, self.exploration_fraction, self.exploration_initial_eps
        return given == (None,) * 4 and self.exploration_final_eps == Learner.exploration_final_eps

    def _own_epsilon(self) -> float | None:
        """For a learner that does not go by the `exploration_` arguments."""
        return 0.0 if self.PREDICTS else None

    def _follow_changes(self) -> None:
        """After a user's code has run. An `exploration_rate` that it has set holds for the rest of the call."""
        self._model_loop.dynamics = None
        if self.exploration_rate != self._pace.epsilon:
            check_number("exploration_rate", self.exploration_rate, 0, 1)
            self._pace.pinned = self.exploration_rate
        elif self._binding.holds(self):
            return
        self._bind()
        self.exploration_rate = self._pace.epsilon

    # Learning

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: MaybeCallback = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        n_episodes: int | None = None,
    ) -> Self:
        """As in SB3.

        :param log_interval: episodes between logs. The compiled loop logs at most about a hundred times a run.
        :param n_episodes: stop once this many have ended, or at `total_timesteps` if that comes first. With several
            envs, all that end on the last step count.
        """
        if n_episodes is not None:
            check_count("n_episodes", n_episodes)
        elif total_timesteps is None:
            raise ValueError("learn() needs total_timesteps or n_episodes")
        self._episodes_wanted, counted = n_episodes, total_timesteps is not None
        self._bar: Any = tqdm(total=n_episodes, unit=" episodes") if progress_bar and not counted else None
        n_steps = base.NO_LIMIT if total_timesteps is None else total_timesteps
        return super().learn(
            n_steps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar and counted
        )

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        resumes = bool(self.num_timesteps) and not reset_num_timesteps
        self._pace, self._episodes = Pace(self, resumes, self._episodes_wanted), self._episodes if resumes else []
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _begin(self, resets: bool) -> None:
        super()._begin(resets)
        self._model_loop, n_envs = ModelLoop(self), self.n_envs
        self._bind()
        if resets or self._playing is None or len(self._playing.states) != n_envs:
            counts = np.zeros(n_envs, np.int64), np.zeros(n_envs, np.int64), np.zeros(n_envs)
            self._playing = Playing(*counts, np.full(n_envs, UNCHOSEN), np.ones(n_envs))
            self._binding.tables.sizes[:], self._placed = 0, False
        self.exploration_rate, self._playing.states[:] = self._pace.epsilon, self.policy.states_of(self._last_obs)[0]
        if self._last_masks is None:
            self.policy.set_masks(None)
        else:
            self._env_loop.note_masks(self._playing.states, self._last_masks)

    def _remember_masks(self, observations: Any, masks: np.ndarray) -> None:
        """A rule needs them sooner than this is called."""

    @contextmanager
    def _running(self, callback: BaseCallback) -> Iterator[None]:
        self._started, self._only_steps = False, watches_every_step(callback)
        try:
            with super()._running(callback):
                yield
        finally:
            if self._bar is not None:
                self._bar = self._bar.close()
        if self._watched and self._last_masks is not None and self._model_loop.envs is not None:
            self._model_loop.look()
        if self._started:
            callback.on_rollout_end()
        finite = np.isfinite(self.policy.table("estimates")).all(where=self.policy.table("legal"))
        if not (finite and np.isfinite(self._binding.tables.values).all()):
            raise ValueError(
                "Training diverged: the table holds NaN or infinite values. Lower learning_rate or trace_lambda."
            )

    def _advance(self, callback: BaseCallback) -> bool:
        if not self._started:
            callback.on_rollout_start()
            self._started = True
            self._follow_changes()
            self._only_steps |= self._model_loop.envs is None
        stepped = self._only_steps or self._env_loop.is_needed
        going = (not stepped and self._model_loop.play(callback)) or self._collect_step(callback)
        self._pace.follow()
        self._log_if_due()
        return going and self._episode_num < self._pace.last_episode

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        actions = self._env_loop.act()
        return actions, actions

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        self._step_pending = True
        if self._watched:
            self._follow_changes()
        self._make_room(len(dones))
        self._env_loop.learn(actions, new_obs, rewards, dones, infos)
        self._step_pending = self._placed = False
        self._age += len(dones)

    def _count_episodes(self, returns: np.ndarray, lengths: np.ndarray) -> None:
        self._episode_num += len(returns)
        if self.keep_episodes:
            self._episodes.append(np.array([returns, lengths]))
        if self._bar is not None:
            self._bar.update(len(returns))

    def _closes_episode(self) -> bool:
        """Whether this call's last step stands for a time limit, since there might else be no return to learn from."""
        n_steps = (self._total_timesteps - self._num_timesteps_at_start) // self.n_envs
        return self.BY_EPISODE and not self._episode_num and n_steps >= 50 and not has_time_limit(self.env)

    def dump_logs(self, iteration: int = 0) -> None:
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        if self._binding is not None and self._pace.rate >= 0:
            self.logger.record("train/learning_rate", self._pace.rate)
        super().dump_logs()

    def _start_states(self) -> np.ndarray | None:
        """Those in which episodes begin equally often, in place of the env's own."""
        return None

    def _stand_at(self, masks: np.ndarray | None) -> None:
        """After the envs were put in the states of `_playing`."""
        self._last_obs = self.policy.observations_of(self._playing.states.copy(), masks)
        self._last_masks = None if self._last_masks is None else masks
