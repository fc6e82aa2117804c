"""The base of every tabular learner."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY
from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from tqdm import tqdm

from sb3_ext.common.agent import Agent
from sb3_ext.common.arguments import argument_names, with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_number, check_schedule
from sb3_ext.common.quiet_callbacks import count_skipped, quiet_steps, watches_every_step
from sb3_ext.networks.stock import is_stock, overridden
from sb3_ext.ops.exploration import draw
from sb3_ext.tabular import acting, base, schedules
from sb3_ext.tabular.binding import Binding, rule_of
from sb3_ext.tabular.known_envs import KnownEnvs, ModelReader, has_time_limit, recognize
from sb3_ext.tabular.loops import UNCHOSEN, Dynamics, Finished, Playing
from sb3_ext.tabular.monitors import RecentMonitor
from sb3_ext.tabular.monte_carlo import MAX_STORED_STEPS, horizon
from sb3_ext.tabular.policy import TabularPolicy, remember_masks
from sb3_ext.tabular.tables import AVERAGE, COUNT_BASED, Tables, Update, uniform

#: Shorter runs of the compiled loop are not worth bringing the envs in step for.
MIN_COMPILED_STEPS = 8
#: A run of it is this long at most, so that Ctrl-C and progress bars stay lively.
MAX_COMPILED_STEPS, MAX_COMPILED_EPISODES, MAX_COMPILED_SECONDS = 2**20, 2**16, 0.2
#: The default ε is final after this many steps for each entry of the table.
EXPLORATION_STEPS = 300
EXPLORATION = "exploration_fraction", "exploration_initial_eps", "exploration_final_eps"
#: What the compiled loop goes without. A subclass that overrides one has its envs stepped.
_STEP_HOOKS = "_collect_step", "_act", "_store_step", "_update_info_buffer", "_update_current_progress_remaining"
_WATCHED = *EXPLORATION, "epsilon", "exploration_schedule", "gamma", "learning_rate", "lr_schedule", "initial_value"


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
        "_asks",
        "_bar",
        "_binding",
        "_chosen",
        "_chunk",
        "_context",
        "_dynamics",
        "_env_generator",
        "_episode_span",
        "_episodes_wanted",
        "_epsilon",
        "_epsilons",
        "_follows_episodes",
        "_keywords",
        "_known",
        "_mask_tables",
        "_no_masks",
        "_pinned",
        "_placed",
        "_playing",
        "_quiet_until",
        "_rate",
        "_rates",
        "_reached_epsilon",
        "_read_model",
        "_saved_generator",
        "_stage_ends",
        "_started",
        "_stepped",
        "_visits",
        "_watched_closely",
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
    #: How actions are drawn, with what probability, and whether an episode's first is uniform.
    _acting: ClassVar[Any] = acting.by_q, acting.greedy_chance, False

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
        binding, legal, name = self._bound(), self.policy.table("legal"), type(self).__name__
        state, action = self._row(state), int(action)
        next_state = state if terminated else self._row(next_state)
        env, mask, next_mask, known = 0, legal[state], legal[next_state], {}
        if self._context is not None and self._context[0] == state and (terminated or self._context[1] == next_state):
            env, mask, next_mask, known = self._context[2:]
        given = {"truncated": truncated, "next_action": next_action, "probability": probability}
        given = {key: value for key, value in given.items() if value is not None}
        if self.rule is None:
            rule_of(self)
        for key in given.keys() - {"truncated", binding.extra} if self._context is None else ():
            raise ValueError(f"The rule of {name} takes no {key}")
        given, epsilon = known | given, float(self.exploration_rate if self.start_time else self._epsilon)
        self._check_action(state, action)
        check_number("reward", float(reward))
        if binding.extra == "next_action" and not terminated:
            if given.get("next_action") is None:
                raise ValueError(f"The rule of {name} needs next_action=")
            self._check_action(next_state, given["next_action"])
        if binding.extra == "probability":
            own = "probability" in given or self._acting[1](binding.tables, state, mask, epsilon, action)
            check_number("probability", given.setdefault("probability", own), 0, 1, above=True)
        step = state, action, float(reward), next_state, bool(terminated), bool(given.get("truncated"))
        extras = int(given.get("next_action") or 0), float(given.get("probability") or 1)
        pace = float(self.gamma), epsilon, self._rate, self._age
        self._make_room(1)
        binding, binding.tables.latest[0] = self._binding, -1
        binding.call(binding.loops.learn, binding.tables, binding.settings, pace, env, step, mask, next_mask, *extras)
        self._age += self._context is None

    def _row(self, state: Any) -> int:
        if isinstance(state, int | np.integer) and 0 <= state < self.policy.n_states:
            return int(state)
        return self.policy.states_of(state)[0].item()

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
        envs = Agent._wrap_env(env, verbose, monitor_wrapper)
        if (
            envs is not env
            and type(envs) is DummyVecEnv
            and type(added := envs.envs[0]) is Monitor
            and added is not env
        ):
            envs.envs[0] = RecentMonitor(added.env)
        return envs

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
        self._rate_source, self._read_model = self.learning_rate, ModelReader()
        self._binding: Any = None
        self._context: Any = None
        self._playing: Any = None
        self._episode_span: tuple[int, int] | None = None
        self._pinned: float | None = None
        self._reached_epsilon: dict[tuple, float] = {}
        self._known: KnownEnvs | None = None
        self._chunk, self._episodes_wanted, self._watched_closely = 2**14, 0, False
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

    def _bound(self) -> Binding:
        if self._binding is None or not self._binding.holds(self):
            self._bind()
        return self._binding

    def _bind(self) -> None:
        """Take the settings as they are now. Traces and unfinished episodes carry over."""
        self._check_settings()
        if self.initial_value != self._built_with["initial_value"]:
            raise ValueError("initial_value cannot change once the model is built. Set q_table instead.")
        if self.learning_rate is not self._rate_source:
            self._rate_source = self.learning_rate
            vars(self).pop("lr_schedule", None)
        policy, (n_envs, capacity, width) = self.policy, self._memory_shape()
        if self._binding is not None and self._binding.tables.masks.shape == (n_envs, capacity, width):
            memory = self._binding.tables[-6:]
        else:
            n_places = policy.n_states * (policy.n_actions + 1) * self.BY_EPISODE
            steps = np.zeros((n_envs, capacity), np.int64), np.zeros((n_envs, 2, capacity))
            rest = np.zeros((n_envs, capacity, width), bool), np.zeros(n_envs, np.int64), np.zeros(n_places, np.int32)
            memory = np.full(5, -1.0), *steps, *rest
        q, counts, behavior = policy.table("estimates"), policy.table("estimate_weights"), self._behavior_table()
        predicted = *map(policy.table, ("state_values", "state_weights", "probabilities")), behavior
        arrays: Any = q[0], counts[0], q[-1], counts[-1], *predicted, self._generator, *memory
        own = "n_steps", "trace_lambda", "target_policy", "behavior_policy", "exploring_starts"
        watched = *_WATCHED, "policy", "rule", "update", "predict", *(name for name in own if hasattr(self, name))
        self._binding, self._visits, self._mask_tables = Binding(self, Tables(*arrays), watched), self.visits, None

        self._keywords: list[str] | None = None
        if not is_stock(self, "update"):
            named = signature(self.update).parameters
            open_ended = any(one.kind is one.VAR_KEYWORD for one in named.values())
            self._keywords = [name for name in ("truncated", "next_action", "probability") if name in named]
            self._keywords += [self._binding.extra] if open_ended and self._binding.extra else []
        self._asks = bool(self._own_acting())
        hooked = not all(is_stock(self, name) or name in vars(self) for name in _STEP_HOOKS)
        self._stepped = (
            self._keywords is not None or self._asks or hooked or self._known is None or self._watched_closely
        )

        self._follows_episodes, rate = False, self.lr_schedule or self.learning_rate
        rate = COUNT_BASED if rate is None else AVERAGE if isinstance(rate, str) else rate
        self._rates, self._epsilons = self._staged("learning_rate", rate), self._exploration()
        self._epsilon, self._rate = self._epsilons(self.num_timesteps)[0], self._rates(self.num_timesteps)[0]
        self._stage_ends, self._chosen = 0.0, False

    def _staged(self, name: str, schedule: Any) -> schedules.Staged:
        """Progress goes by timesteps, or by episodes if `learn` has no other count."""
        if not callable(schedule):
            return schedules.constant(schedule)
        if self._episode_span is None or self._total_timesteps < base.NO_LIMIT:
            return schedules.by_progress(name, schedule, self._num_timesteps_at_start, self._total_timesteps)
        staged, self._follows_episodes = schedules.by_progress(name, schedule, *self._episode_span), True
        return lambda _: (staged(self._episode_num)[0], math.inf)

    def _exploration(self) -> schedules.Staged:
        for given in (self._pinned, self.exploration_schedule, self.epsilon, self._own_epsilon()):
            if given is not None:
                return self._staged("exploration_schedule", given)
        fraction, first, last = settings = tuple(getattr(self, name) for name in EXPLORATION)
        if first is None:
            first = last if self.ON_POLICY and fraction is None else 1.0
        if fraction is None:
            return schedules.by_timesteps(first, last, EXPLORATION_STEPS * self.policy.n_states * self.policy.n_actions)
        # A ceiling from the last run would hide what has been changed since.
        linear = schedules.linear(first, last, fraction, self._reached_epsilon.get(settings))
        return self._staged("exploration_rate", linear)

    def _own_epsilon(self) -> float | None:
        """For a learner that does not go by the `exploration_` arguments."""
        return 0.0 if self.PREDICTS else None

    def _follow_changes(self) -> None:
        """After a user's code has run. An `exploration_rate` that it has set holds for the rest of the call."""
        self._dynamics: Dynamics | None = None
        if self.exploration_rate != self._epsilon:
            check_number("exploration_rate", self.exploration_rate, 0, 1)
            self._pinned = self.exploration_rate
        elif self._binding.holds(self):
            return
        self._bind()
        self.exploration_rate = self._epsilon

    def _follow_schedules(self) -> None:
        now = self.num_timesteps
        if self._episode_span is None or self._total_timesteps < base.NO_LIMIT:
            self._update_current_progress_remaining(now, self._total_timesteps)
        else:
            self._update_current_progress_remaining(self._episode_num, self._episode_span[1])
        if now >= self._stage_ends:
            (self._epsilon, end), (self._rate, other_end) = self._epsilons(now), self._rates(now)
            # A user's function may read what a callback changes.
            stateful = self._watched and (callable(self.learning_rate) or self.lr_schedule or self.exploration_schedule)
            self._stage_ends = 0 if stateful or self._follows_episodes else min(end, other_end, self._total_timesteps)
            self.exploration_rate = self._epsilon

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
        :param n_episodes: stop once this many have ended, or at `total_timesteps` if that comes first.
        """
        if n_episodes is not None:
            check_count("n_episodes", n_episodes)
        elif total_timesteps is None:
            raise ValueError("learn() needs total_timesteps or n_episodes")
        self._episodes_wanted, counted = n_episodes or 0, total_timesteps is not None
        self._bar: Any = tqdm(total=n_episodes, unit=" episodes") if progress_bar and not counted else None
        n_steps = base.NO_LIMIT if total_timesteps is None else total_timesteps
        return super().learn(
            n_steps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar and counted
        )

    def _setup_learn(
        self, total_timesteps: int, callback: Any = None, reset_num_timesteps: bool = True, *args: Any, **kwargs: Any
    ) -> tuple[int, BaseCallback]:
        settings, first = (
            tuple(getattr(self, name) for name in EXPLORATION),
            0 if reset_num_timesteps else self._episode_num,
        )
        resumes = self.num_timesteps and not reset_num_timesteps
        self._reached_epsilon, self._pinned = {settings: self.exploration_rate} if resumes else {}, None
        self._episode_span = (first, first + self._episodes_wanted) if self._episodes_wanted else None
        self._episodes, self._watched_closely = self._episodes if resumes else [], False
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args, **kwargs)

    def _begin(self, resets: bool) -> None:
        super()._begin(resets)
        n_envs, fresh = self.n_envs, resets or self._playing is None or len(self._playing.states) != self.n_envs
        self._known = self._recognize()
        self._bind()
        if fresh:
            counts = np.zeros(n_envs, np.int64), np.zeros(n_envs, np.int64), np.zeros(n_envs)
            self._playing = Playing(*counts, np.full(n_envs, UNCHOSEN), np.ones(n_envs))
            self._binding.tables.sizes[:], self._placed = 0, False
        self.exploration_rate, self._playing.states[:] = self._epsilon, self.policy.states_of(self._last_obs)[0]
        self._no_masks, self._quiet_until = np.ones((n_envs, self.policy.n_actions), bool), 0
        self._env_generator: np.ndarray | None = None
        if self._last_masks is None:
            self.policy.set_masks(None)
        else:
            self._note_masks(self._playing.states, self._last_masks)

    def _remember_masks(self, observations: Any, masks: np.ndarray) -> None:
        """A rule needs them sooner than this is called."""

    def _note_masks(self, states: np.ndarray, masks: np.ndarray) -> None:
        self._mask_tables = tables = self._mask_tables or self.policy.mask_tables()
        remember_masks(*tables, states, masks)

    def _recognize(self) -> KnownEnvs | None:
        """The envs' model as it is now, if they are known to follow it. All of its masks are then remembered."""
        assert self.env is not None
        known, self._dynamics, self._mask_tables = recognize(self.env, self._read_model), None, None
        if known is None or (known.mdp.n_states, known.mdp.n_actions) != (self.policy.n_states, self.policy.n_actions):
            return None
        self.policy.set_masks(known.mdp.action_masks if self.use_masks else None)
        return known

    @contextmanager
    def _running(self, callback: BaseCallback) -> Iterator[None]:
        self._started, self._watched_closely = False, watches_every_step(callback)
        self._stepped |= self._watched_closely
        try:
            with super()._running(callback):
                yield
        finally:
            if self._bar is not None:
                self._bar = self._bar.close()
        if self._watched and self._last_masks is not None and self._known is not None:
            self._recognize()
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
        going = (not self._stepped and self._play_model(callback)) or self._collect_step(callback)
        self._follow_schedules()
        self._log_if_due()
        return going and (self._episode_span is None or self._episode_num < self._episode_span[1])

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
        if self._binding is not None and self._rate >= 0:
            self.logger.record("train/learning_rate", self._rate)
        super().dump_logs()

    # The compiled loop

    def _start_states(self) -> np.ndarray | None:
        """Those in which episodes begin equally often, in place of the env's own."""
        return None

    def _play_model(self, callback: BaseCallback) -> bool:
        """Take some of the steps that nobody looks at, if there are any. The clock sets how many, but not which."""
        if self._known is None or self._last_obs is None or self._stepper.env is not self.env:
            return False
        now, n_envs = self.num_timesteps, self.n_envs
        if now >= self._quiet_until:
            left = math.ceil((self._total_timesteps - now) / n_envs)
            if min(quiet := quiet_steps(callback, now, n_envs), left) < MIN_COMPILED_STEPS:
                return False
            self._quiet_until = now + int(min(quiet, left - self._closes_episode())) * n_envs
        if self._dynamics is None:
            self._known = known = self._recognize() if self._watched else self._known
            if known is None:
                return False
            if self._env_generator is None:  # Seeded by the env's own, it goes on, and is saved, as that does.
                self._env_generator = known.rng.integers(2**63, size=1, dtype=np.uint64)
            self._dynamics = known.dynamics(self._env_generator, self._start_states())

        n_steps, n_episodes = min(self._quiet_until - now, self._chunk), MAX_COMPILED_EPISODES
        parts = 100 if self.verbose or self.tensorboard_log or self._custom_logger else 1  # For a log to make a curve.
        n_steps = max(min(n_steps, (self._total_timesteps - self._num_timesteps_at_start) // parts) // n_envs, 1)
        if self._episode_span is not None:
            first, last = self._episode_span
            stride = schedules.stride(first, last) if self._follows_episodes else math.ceil((last - first) / parts)
            n_episodes = min(n_episodes, last - self._episode_num, stride - (self._episode_num - first) % stride)
        count_skipped(callback, self._take_steps(self._known, n_steps, n_episodes), n_envs)
        return True

    def _take_steps(self, envs: KnownEnvs, n_steps: int, n_episodes: int) -> int:
        """At most that many steps of each env, and until that many episodes have ended. Returns the steps taken."""
        n_steps = min(n_steps, self._make_room(n_steps * self.n_envs) // self.n_envs)
        binding, playing, n_envs, legal = self._binding, self._playing, self.n_envs, self.policy.table("legal")
        stages = schedules.stages(self._epsilons, self._rates, self.num_timesteps, n_steps, n_envs)
        finished = Finished(*(np.empty(n_episodes + n_envs - 1, kind) for kind in (np.int64, np.int64, np.float64)))
        envs.read(playing)
        tables, binding.tables.latest[0] = binding.tables._replace(latest=np.zeros(0)), -1
        run = float(self.gamma), stages, self._age, self._visits, legal, self._dynamics, playing, finished
        self._step_pending, began = True, time.time()
        taken, n_episodes = binding.call(binding.loops.learn_from_model, tables, binding.settings, *run)
        seconds, finished = time.time() - began, Finished(*(column[:n_episodes] for column in finished))
        self._chunk = int(min(MAX_COMPILED_STEPS, 8 * self._chunk, MAX_COMPILED_SECONDS * taken / max(seconds, 1e-9)))
        self._chunk = max(self._chunk, 64)
        self.num_timesteps, self._age = self.num_timesteps + taken, self._age + taken
        self._count_episodes(finished.returns, finished.lengths)
        times = began + (finished.moments + 1) * (seconds / taken)
        if envs.write(playing, finished, times, taken // n_envs):
            columns = finished.returns, finished.lengths, times - self.start_time / 1e9
            recent = zip(*(column[-self._stats_window_size :].tolist() for column in columns), strict=True)
            self.ep_info_buffer.extend({"r": round(r, 6), "l": n, "t": round(t, 6)} for r, n, t in recent)  # type: ignore[union-attr]
        self._stand_at(legal[playing.states])
        self._last_episode_starts, self._step_pending, self._placed = playing.lengths == 0, False, True
        return taken // n_envs

    def _stand_at(self, masks: np.ndarray | None) -> None:
        """After the envs were put in the states of `_playing`."""
        self._last_obs = self.policy.observations_of(self._playing.states.copy(), masks)
        self._last_masks = None if self._last_masks is None else masks

    # The loop that steps the envs

    def _ask(self, observations: Any, states: np.ndarray, masks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Actions by a user's `predict` or policy, and their probabilities if those can be known."""
        if not is_stock(self, "predict"):
            offered = {"action_masks": masks} if masks is not None else {}
            actions = np.reshape(self.predict(observations, deterministic=False, **offered)[0], -1)  # type: ignore[arg-type]
        elif is_stock(self, "_decide") and is_stock(self.policy, "decide"):
            return draw(self._chances(states, masks), np.array([uniform(self._generator) for _ in states]))
        else:
            actions = self._decide(states, masks, False)
        if len(actions) != len(states) or not np.isin(actions, range(self.policy.n_actions)).all():
            raise ValueError(f"For {len(states)} observation(s), your own predict gave the actions {actions}")
        if masks is not None and not masks[range(len(states)), actions].all():
            raise ValueError(f"Your own predict gave the actions {actions}, against the masks {masks}")
        return actions, np.ones(len(states))

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        binding, playing = self._binding, self._playing
        masks = self._no_masks if self._last_masks is None else self._last_masks
        if self._chosen:
            self._chosen = False
        elif not self._asks:
            binding.loops.choose(binding.tables, playing, masks, self._epsilon)
        elif (open_ := (playing.actions == UNCHOSEN) | ~masks[range(len(masks)), playing.actions]).any():
            actions, playing.probabilities[:] = self._ask(self._last_obs, playing.states, self._last_masks)
            playing.actions[open_] = actions[open_]
        actions = playing.actions.copy()
        return actions, actions

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        self._step_pending = True
        if self._watched:
            self._follow_changes()
        playing, stepper, plain = self._playing, self._stepper, type(self.observation_space) is spaces.Discrete
        reached = next_states = new_obs.astype(np.int64, copy=False) if plain else self.policy.states_of(new_obs)[0]
        terminated = cut = dones
        if len(ended := dones.nonzero()[0]):
            reached, terminated = next_states.copy(), dones.copy()
            for index in ended.tolist():
                final, terminated[index] = (
                    infos[index].get("terminal_observation"),
                    not infos[index].get("TimeLimit.truncated"),
                )
                reached[index] = self._final_row(final, terminated[index], playing.states[index])
        masks = next_masks = self._no_masks
        if self._last_masks is not None and stepper.masks is not None:
            masks, next_masks = self._last_masks, stepper.reached_masks
            self._note_masks(next_states, stepper.masks)
            if len(ended):
                seen = dones & stepper.reached_known & ~terminated
                self._note_masks(reached[seen], next_masks[seen])
                next_masks = next_masks & self.policy.table("legal")[reached]
        if self.BY_EPISODE and self.num_timesteps >= self._total_timesteps and self._closes_episode():
            cut = np.ones_like(dones)
        self._make_room(len(dones))
        binding, self._binding.tables.latest[0] = self._binding, -1
        if self._keywords is not None or self._asks:
            self._update_each(rewards, reached, terminated, cut, masks, next_masks)
        else:
            pace = float(self.gamma), self._epsilon, self._rate, self._age
            step: tuple = self._visits, playing, rewards, reached, terminated, cut, masks, next_masks
            # One call of compiled code in place of two, if nothing can come between this step and the next.
            self._chosen = self._stepped and terminated is dones and self.num_timesteps < self._stage_ends
            step += (self._epsilon if self._chosen else -1.0,)
            binding.call(binding.loops.learn_from_envs, binding.tables, binding.settings, pace, *step)
        if len(ended):
            self._count_episodes(playing.returns[ended], playing.lengths[ended])
            playing.returns[ended] = playing.lengths[ended] = 0
        playing.states[:], self._step_pending, self._placed = next_states, False, False
        self._age += len(dones)

    def _final_row(self, observation: Any, terminated: bool, otherwise: int) -> int:
        """Nothing is learned of a terminal state, so it need not be in the table."""
        try:
            return self._row(observation) if self._keywords is not None or not terminated else otherwise
        except ValueError:
            if terminated:
                return otherwise
            raise

    def _update_each(self, *columns: np.ndarray) -> None:
        """What `learn_from_envs` does, through `update`."""
        playing, keywords = self._playing, self._keywords or ()
        looks_ahead = self._binding.extra == "next_action" or "next_action" in keywords
        for env, (reward, reached, terminated, cut, mask, next_mask) in enumerate(zip(*columns, strict=True)):
            state, action, next_action = playing.states.item(env), playing.actions.item(env), None
            known: dict[str, Any] = {
                "truncated": bool(cut and not terminated),
                "probability": playing.probabilities.item(env),
            }
            if "probability" in keywords and self._binding.extra != "probability" and not self._asks:
                known["probability"] = self._acting[1](self._binding.tables, state, mask, self._epsilon, action)
            if looks_ahead and not terminated and self._asks:
                offered = None if self._last_masks is None else next_mask[None]
                observations = self.policy.observations_of(reached[None], next_mask[None])
                next_action = self._ask(observations, reached[None], offered)[0].item()
            elif looks_ahead and not terminated:
                next_action = self._acting[0](self._binding.tables, int(reached), next_mask, self._epsilon)
            known["next_action"] = next_action
            self._context = state, reached, env, mask, next_mask, known
            try:
                self.update(
                    state,
                    action,
                    float(reward),
                    int(reached),
                    bool(terminated),
                    **{key: known[key] for key in keywords},
                )
            finally:
                self._context = None
            self._visits[state] += 1
            playing.lengths[env], playing.returns[env] = playing.lengths[env] + 1, playing.returns[env] + float(reward)
            playing.actions[env] = UNCHOSEN if cut or next_action is None else next_action
            self._binding.tables.sizes[env] *= not cut
        self._follow_changes()
