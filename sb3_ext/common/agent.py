"""The base of every agent: its shared arguments, the one `learn` loop, the one collector, and `predict`."""

import io
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import KW_ONLY, InitVar
from inspect import isroutine
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EvalCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback
from stable_baselines3.common.utils import safe_mean
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage
from torch import nn

from sb3_ext.common import interrupts, saving, sb3_internals
from sb3_ext.common.arguments import Given, argument_names, check_known, with_arguments
from sb3_ext.common.checks import (
    FORMAT_VERSION,
    check_choice,
    check_count,
    check_finite,
    check_format,
    check_observations,
    check_zero_based,
)
from sb3_ext.common.evaluation import following, offered_masks
from sb3_ext.common.export import export
from sb3_ext.common.files import PathLike, atomic_writer
from sb3_ext.common.grid_vec_env import as_vec_env
from sb3_ext.common.lazy import LazyLocals, Recipes
from sb3_ext.common.masks import MaskMemory, as_masks, choice_sizes, has_mask_key, masks_in
from sb3_ext.common.observations import Action, as_batch
from sb3_ext.common.scaling import Scaler
from sb3_ext.common.schedules import FallingRate
from sb3_ext.common.stepping import Stepper
from sb3_ext.common.vector_env import Infos
from sb3_ext.networks.actor_critic import POLICIES, Actor
from sb3_ext.networks.derive import is_quicker_on_cpu
from sb3_ext.networks.live import DerivedCache, live
from sb3_ext.networks.network import Observations
from sb3_ext.networks.optimizer import optimizers_without_dynamo
from sb3_ext.networks.stock import is_library_module, overridden
from sb3_ext.networks.units import units_of, value_scale, with_units
from tabular_envs import FiniteMDP


@with_arguments
class Agent(BaseAlgorithm):
    """Comes before SB3's own class among an agent's bases.

    :param policy: a policy class, or its name, such as `"MlpPolicy"`.
    :param env: an env, a `VecEnv`, a Gymnasium `VectorEnv`, a registered id, or a `FiniteMDP`.
    :param use_masks: obey the env's action masks, if it has any.
    :param stats_window_size: how many episodes the logged means cover.
    :param tensorboard_log: the folder for TensorBoard, if any.
    :param policy_kwargs: arguments of the policy.
    :param verbose: 1 prints the logs.
    :param seed: seeds the agent and its env. A saved model resumes its random numbers, unless `load` is given a seed.
    :param device: where the networks run. "auto" keeps a small MLP on the CPU, where it is quicker than on a GPU.
    :param learning_rate: a number or a function of the remaining progress.
    :param gamma: the discount.
    :param auto_scale: learn in standardized units, so that those of observations, rewards and actions do not matter.
    :param max_grad_norm: clip the gradient to this norm; None does not clip.
    :param ent_coef: weight of the entropy bonus.
    """

    __slots__ = (
        "_built_with",
        "_derived",
        "_env_streams",
        "_locals",
        "_log_interval",
        "_logged",
        "_passed",
        "_picks_device",
        "_rate_source",
        "_returns",
        "_scaler",
        "_stepper",
        "_waiting",
        "_watched",
    )

    policy: Given[str | type[BasePolicy], Any]
    env: Given[GymEnv | VectorEnv | FiniteMDP | str | None, VecEnv | None]
    _: KW_ONLY
    use_masks: bool = True
    stats_window_size: int = 100
    tensorboard_log: str | None = None
    policy_kwargs: Given[dict[str, Any] | None, dict[str, Any]] = None  # type: ignore[assignment]
    verbose: int = 0
    seed: int | None = None
    device: Given[th.device | str, th.device] = "auto"  # type: ignore[assignment]
    _init_setup_model: InitVar[bool] = True

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = POLICIES
    #: The SB3 class whose constructor runs, and the action spaces that it lets through.
    SB3_BASE: ClassVar[type[BaseAlgorithm]] = BaseAlgorithm  # type: ignore[type-abstract]
    ACTION_SPACES: ClassVar[tuple[type, ...]] = spaces.Discrete, spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary
    #: The SB3 class that this one stands in for, with its arguments, defaults, files and log keys.
    TWIN: ClassVar[Any] = None
    #: Between logs, in the units of `_log_count`.
    LOG_INTERVAL: ClassVar[int] = 1
    #: Methods that SB3, or an earlier release, would call and this agent does not; and what to override instead.
    UNUSED_HOOKS: ClassVar[dict[str, str]] = {}
    #: Arguments that shape what is built at construction, and so cannot change afterwards.
    BUILT_IN: ClassVar[tuple[str, ...]] = ("auto_scale",)
    ON_CPU: ClassVar[bool] = False
    #: False while an agent learns from a log alone.
    _steps_env = True
    #: Whether a `VecNormalize` changed the observations that it last learned from.
    _saw_normalized = False
    #: The env's own, if SB3 moves the channels of its images first.
    _raw_observation_space = cast(Any, None)

    def __post_init__(self, _init_setup_model: bool) -> None:
        given = {name: getattr(self, name) for name in argument_names(self)}
        del self.policy
        self._passed: set[str]
        self._picks_device = given["device"] == "auto"
        for_sb3 = self._sb3_arguments() | given | {"supported_action_spaces": self.ACTION_SPACES}
        sb3_internals.initialize(self, self.SB3_BASE, for_sb3 | ({"device": "cpu"} if self.ON_CPU else {}))
        converted = {"policy", "env", "device", "policy_kwargs", "observation_space", "action_space"}
        vars(self).update({name: given[name] for name in given.keys() - converted})
        vars(self).update({name: given[name] or {} for name in given if name.endswith("_buffer_kwargs")})
        self.format_version = FORMAT_VERSION
        #: True from an action until its result is known. If learning ends in between, the env has moved on unseen.
        self._step_pending = False
        self._last_masks: np.ndarray | None = None
        self._mask_memory = None if self.env is None else MaskMemory(self.observation_space)
        self._policy_defaults: dict[str, Any] | None = None
        self._n_resumptions = 0
        self._last_obs: Any = None
        self._env_streams: saving.Streams | int | None = None
        self._scaler: Scaler | None = None
        #: Of each env's present episode, if schedules follow them. A `Monitor`'s are rounded, and there may be none.
        self._returns: np.ndarray | None = None
        if _init_setup_model:
            self._setup_model()
            self._check_effects()

    def _sb3_arguments(self) -> dict[str, Any]:
        """What SB3's constructor needs that is no argument of ours."""
        return {}

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return BaseAlgorithm._wrap_env(as_vec_env(env), verbose, monitor_wrapper)

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._note_raw_space()

    def _note_raw_space(self) -> None:
        if isinstance(self.env, VecTransposeImage):
            self._raw_observation_space = self.env.venv.observation_space

    # Setting up

    def _check_arguments(self) -> None:
        """Refuse impossible settings. This runs at construction, on `load`, and at each `learn`."""
        check_count("stats_window_size", self._stats_window_size)
        for name, kind in self.__dataclass_fields__.items():
            if kind.type is bool:
                check_choice(name, getattr(self, name), (True, False))
        check_zero_based("The action space", self.action_space)
        check_zero_based("The observation space", self.observation_space)

    def _idle_arguments(self) -> dict[str, str]:
        """The arguments that have no effect beside the others, each with the reason.

        Those of a part that the user switched off are left out, so that an ablation can keep its settings.
        """
        return {}

    def _check_effects(self) -> None:
        """Not on `load`, where whatever was saved must open."""
        for name, reason in self._idle_arguments().items():
            if getattr(self, name) != self.__dataclass_fields__[name].default:
                raise ValueError(f"{name} has no effect {reason}. Leave it out.")
        self._check_overrides()

    def _check_overrides(self) -> None:
        """Refuse a user's code that would never run."""
        for name in overridden(self, self.UNUSED_HOOKS):
            raise ValueError(f"{type(self).__name__} never calls {name}. Override {self.UNUSED_HOOKS[name]} instead.")

    def _setup_model(self) -> None:
        check_format("The model", self.format_version)
        self.format_version = FORMAT_VERSION
        self._algorithm = next(kind.__name__ for kind in type(self).__mro__ if kind.__module__.startswith("sb3_ext."))
        self._check_arguments()
        self._derived = DerivedCache()
        # For a user's own loop, which calls `collect_rollouts` without `learn`.
        self._locals, self._logged = LazyLocals({}), 0
        self._log_interval: int | None = None
        self._note_raw_space()
        if self._picks_device and is_quicker_on_cpu(self.observation_space, self.policy_kwargs):
            self.device = th.device("cpu")
        self._built_with = {name: getattr(self, name, None) for name in self.BUILT_IN}
        self.set_random_seed(self.seed)

    def _make_policy(self, scaled: bool = True, **options: Any) -> Any:
        """A deep policy. `policy_kwargs` stays as the user wrote it, and our own defaults are stored beside it."""
        self._setup_lr_schedule()
        if self._policy_defaults is None:
            self._policy_defaults = self._default_policy_kwargs()
        options = self._policy_defaults | options | self.policy_kwargs
        options = {key: dict(value) if isinstance(value, dict) else value for key, value in options.items()}
        kind: Any = self.policy_class
        if scaled and getattr(self, "auto_scale", False):
            kind, options = with_units(kind), options | {"auto_scale": True}
        with optimizers_without_dynamo():
            return kind(self.observation_space, self.action_space, self.lr_schedule, **options).to(self.device)

    def _default_policy_kwargs(self) -> dict[str, Any]:
        return {}

    def _default_learning_rate(self) -> Any:
        raise ValueError("learning_rate must be a number or a schedule, not None")

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = self._default_learning_rate()
        self._rate_source = self.learning_rate
        super()._setup_lr_schedule()

    def _update_learning_rate(self, optimizers: Any) -> None:
        if self.learning_rate is not self._rate_source:
            self._setup_lr_schedule()
        super()._update_learning_rate(optimizers)

    def _note_return(self, episode_return: float) -> None:
        if type(self.learning_rate) is FallingRate:
            self.learning_rate.follow(episode_return)

    def _count_updates(self, count: float) -> None:
        if type(self.learning_rate) is FallingRate:
            self.learning_rate.n_updates += count

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # The last rollout overshoots the budget, which would turn a linear schedule negative.
        self._current_progress_remaining = max(0.0, 1.0 - num_timesteps / max(total_timesteps, 1))

    # Learning

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = -1,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As in SB3. By default, logs go under the class's name and as often as suits the algorithm."""
        self._waiting, tb_log_name = False, tb_log_name or (self.TWIN or type(self)).__name__
        self._log_interval = log_interval = self.LOG_INTERVAL if log_interval == -1 else log_interval
        with interrupts.deferred(lambda: self._waiting), sb3_internals.env_for_callbacks(self, not self._steps_env):
            total_timesteps, callback = self._setup_learn(
                int(total_timesteps), callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            dones, infos = np.zeros(self.n_envs, bool), [{} for _ in range(self.n_envs)]  # type: ignore[var-annotated]
            self._locals, self._logged = LazyLocals(locals()), self._log_count()
            with self._running(callback), np.errstate(under="ignore"):  # An illegal action's probability underflows.
                callback.on_training_start(self._locals, globals())
                is_ours = is_library_module(self) and not any(
                    isroutine(getattr(type(self), name, None)) for name in vars(self)
                )
                try:
                    while self.num_timesteps < total_timesteps:
                        self._derived.begin(is_ours and not self._watched)
                        if not self._advance(callback):
                            break
                        interrupts.checkpoint()
                finally:
                    self._derived.begin(False)
            callback.on_training_end()
        return self

    @abstractmethod
    def _advance(self, callback: BaseCallback) -> bool:
        """A whole piece of learning, such as a rollout and its update. Returns False if a callback asks to stop."""

    @contextmanager
    def _running(self, callback: BaseCallback) -> Iterator[None]:
        """Holds what lasts for one `learn`."""
        with ExitStack() as stack:
            for one in sb3_internals.nested_callbacks(callback) if self.use_masks else ():
                if isinstance(one, EvalCallback):
                    stack.enter_context(following(one.eval_env))
            yield

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn from. Pass one to load(), or call set_env().")
        for name, value in self._built_with.items():
            if getattr(self, name, None) != value:
                raise ValueError(f"{name} cannot change once the model is built. Make a new model.")
        self._derived.review(self.policy)
        self._check_arguments()
        self._check_overrides()
        if self._step_pending:
            self._last_obs, self._step_pending = None, False
        if reset_num_timesteps and type(self.learning_rate) is FallingRate:
            self.learning_rate.restart()
        self._saw_normalized = getattr(self._vec_normalize_env, "norm_obs", False)
        if not self._steps_env:
            options = callback, reset_num_timesteps, tb_log_name, progress_bar
            self._watched = callback is not None or progress_bar
            return sb3_internals.setup_without_reset(self, total_timesteps, *options)
        resets, streams, self._env_streams = reset_num_timesteps or self._last_obs is None, self._env_streams, None
        if streams is not None and self.seed is not None:
            self._n_resumptions += 1
            if resets:
                self.env.seed(saving.later_seed(self.seed, self._n_resumptions, self.num_timesteps))
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if resets and isinstance(streams, saving.Streams):
            streams.resume_envs(self.env)
        self._watched = not (type(result[1]) is ConvertCallback and result[1].callback is None)
        self._begin(resets)
        return result

    def _begin(self, resets: bool) -> None:
        """Take up the envs where they stand. With `resets`, new episodes begin there."""
        assert self.env is not None
        if self._last_obs is None:
            self._last_obs, self._last_episode_starts = self.env.reset(), np.ones(self.n_envs, bool)
            if self._vec_normalize_env is not None:
                self._last_original_obs = self._vec_normalize_env.get_original_obs()
        self._step_pending, self._last_obs = True, deepcopy(self._last_obs)
        check_observations(self.observation_space, self._last_obs, self.num_timesteps)
        self._stepper = Stepper(self.env, self.use_masks)
        self._stepper.begin(self._last_obs, None if resets else self._last_masks)
        self._step_pending, self._last_masks = False, self._stepper.masks
        if self._last_masks is not None:
            self._mask_memory = self._mask_memory or MaskMemory(self.observation_space)
            self._remember_masks(self._last_obs, self._last_masks)
        if (units := units_of(self.policy)) is not None:
            if self._scaler is None or self._scaler.units is not units:
                self._scaler = Scaler(units, self.n_envs)
            self._scaler.review()
            units.blind()
            if resets:
                self._scaler.break_episodes()
            if self.TWIN is None and (resets or self._returns is None):
                self._returns = np.full(self.n_envs, 0.0 if resets else np.nan)
        if resets:
            self._on_env_reset()

    def _on_env_reset(self) -> None:
        """The envs were reset from outside, so whatever spans steps must break here."""

    def _remember_masks(self, observations: Any, masks: np.ndarray) -> None:
        assert self._mask_memory is not None
        self._mask_memory.note(observations, masks)

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        """The actions for `_last_obs` and `_last_masks`: as the agent chose them, and as the env takes them."""
        raise NotImplementedError

    def _store_step(
        self, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """Keep the step that began at `_last_obs`. `_stepper` has the masks after it, and the fillers to leave out."""
        raise NotImplementedError

    def _step_locals(self, observations: Any, masks: np.ndarray | None, actions: np.ndarray) -> Recipes:
        """The locals that SB3's collector would have at this step, beside those of `_collect_step`."""
        return {}

    def _collect_step(self, callback: BaseCallback) -> bool:
        """Step every env once. Returns False if a callback asks to stop; the step is stored even then.

        If the env or a callback raises, or the env's answer is refused, the step is neither counted nor stored.
        """
        interrupts.checkpoint()
        if self._last_obs is None or self._stepper.env is not self.env:  # A callback set another env.
            self._begin(resets=True)
        observations, stepper, continue_training = self._last_obs, self._stepper, True
        actions, clipped_actions = self._act()
        self._step_pending = self._waiting = True
        new_obs, rewards, dones, infos = stepper.step(clipped_actions)
        before, fillers = self.num_timesteps, stepper.fillers
        now = before + len(dones) - (0 if fillers is None else int(np.count_nonzero(fillers)))
        check_finite("reward", rewards, now)
        check_observations(self.observation_space, new_obs, now)
        for index in (ended := dones.nonzero()[0].tolist()):
            self._check_final(infos[index], now)
        self.num_timesteps = now
        if self._watched:
            self._locals.recipes = self._step_locals(observations, self._last_masks, actions)
            step = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
            step |= {
                "actions": self._shown(actions),
                "clipped_actions": clipped_actions,
                "action_masks": self._last_masks,
            }
            try:
                callback.update_locals(step)
                continue_training = callback.on_step()
            except BaseException:
                self.num_timesteps = before
                raise
        self._step_pending = self._waiting = False
        if self._last_obs is None:
            return bool(continue_training)

        self._update_info_buffer(infos, dones)
        self._store_step(actions, new_obs, rewards, dones, infos)
        if self._scaler is not None:
            self._scaler.add(observations, rewards, dones)
        if self._returns is not None:
            self._returns += rewards if self._vec_normalize_env is None else self._vec_normalize_env.old_reward
            for index in ended:
                self._note_return(self._returns.item(index))
                self._returns[index] = 0
        self._last_obs, self._last_episode_starts, self._last_masks = new_obs, dones, stepper.masks
        if fillers is not None:
            self._last_episode_starts = dones | fillers
        if stepper.masks is not None:
            self._remember_masks(new_obs, stepper.masks)
        return bool(continue_training)

    def _update_info_buffer(self, infos: Any, dones: Any = None) -> None:
        if type(infos) is Infos:  # Only the end of an episode has anything to log.
            infos, dones = [infos[index] for index in dones.nonzero()[0]], dones[dones]
        super()._update_info_buffer(infos, dones)

    def _shown(self, actions: np.ndarray) -> np.ndarray:
        """As a callback sees them."""
        return actions

    def _check_final(self, info: dict[str, Any], now: int) -> None:
        """Nothing is learned of a terminal state, so it may lie outside a discrete space."""
        if info.get("TimeLimit.truncated") and "terminal_observation" in info:
            check_observations(self.observation_space, info["terminal_observation"], now)
        check_finite("observation", info.get("terminal_observation", 0), now)

    def extra_loss(self, batch: Any) -> th.Tensor:
        """Override this to add a scalar term to a deep agent's loss. docs/extending.md lists what `batch` holds."""
        return th.zeros(())

    @property
    def _has_extra_loss(self) -> bool:
        return type(self).extra_loss is not _NO_EXTRA_LOSS or "extra_loss" in vars(self)

    @property
    def value_scale(self) -> float:
        """The size, in the env's units, of the unit in which the networks learn values; 1 without `auto_scale`."""
        return value_scale(self.policy)

    def _value_layers(self) -> list[nn.Module]:
        """The layers that values are linear in, which are rewritten when `value_scale` moves."""
        return []

    def _log_count(self) -> int:
        """What `log_interval` counts."""
        return self._episode_num

    def _log_if_due(self) -> None:
        count, interval = self._log_count(), self._log_interval
        if interval and count // interval > self._logged // interval:
            self._logged = count
            self.dump_logs()

    def dump_logs(self, iteration: int = 0) -> None:
        if type(self.logger) is Logger and not self.logger.output_formats:  # Nothing would read them.
            return self.logger.dump(step=self.num_timesteps)
        seconds = max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        if iteration:
            self.logger.record("time/iterations", iteration, exclude="tensorboard")
        if self._episode_num:
            self.logger.record("time/episodes", self._episode_num, exclude="tensorboard")
        if self.ep_info_buffer:
            self.logger.record("rollout/ep_rew_mean", safe_mean([info["r"] for info in self.ep_info_buffer]))
            self.logger.record("rollout/ep_len_mean", safe_mean([info["l"] for info in self.ep_info_buffer]))
        if self.ep_success_buffer:
            self.logger.record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        return self.logger.dump(step=self.num_timesteps)

    # Acting

    @live
    def _actor(self) -> tuple[Actor, list[nn.Module]]:
        """Agents without an `ActorCriticPolicy` override the two methods that use this."""
        return (actor := Actor(self.policy)), actor.parts

    def _decide(self, batch: Any, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        return self._actor.decide(batch, masks, deterministic)

    def _chances(self, batch: Any, masks: np.ndarray | None) -> np.ndarray:
        return self._actor.probabilities(batch, masks)

    def _as_batch(self, observation: Any) -> tuple[Any, bool]:
        return as_batch(self.policy, observation)

    def _recall_masks(self, batch: Any) -> np.ndarray | None:
        return None if self._mask_memory is None else self._mask_memory.recall(batch)

    def _masks_for(self, observation: Any, batch: Any, given: Any) -> np.ndarray | None:
        """Those given, or else the env's while it is evaluated, the observation's own, or those remembered."""
        if given is None and self.use_masks:
            given = offered_masks(observation)
        if given is None and not (self.use_masks and self._mask_memory and isinstance(batch, dict)):
            return self._recall_masks(batch) if self.use_masks else None
        sizes, n_rows = (
            choice_sizes(self.action_space),
            len(next(iter(batch.values())) if isinstance(batch, dict) else batch),
        )
        if given is not None and not sizes:
            raise ValueError(f"action_masks need discrete actions, not {self.action_space}")
        if given is not None:
            return as_masks(given, n_rows, sizes)
        return (
            masks_in(batch, n_rows, sizes)
            if sizes and has_mask_key(self.observation_space)
            else self._recall_masks(batch)
        )

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, but only legal actions are chosen.

        :param action_masks: true where an action is legal. Without it, a model that was trained with masks takes them
            from the observation, or from what it remembers of a Discrete one, or else raises a `ValueError`.
        """
        batch, is_batch = self._as_batch(observation)
        actions = self._decide(batch, self._masks_for(observation, batch, action_masks), deterministic)
        if is_batch:
            return actions, state
        return actions.reshape(()).view(Action) if actions.ndim == 1 else actions[0], state

    def action_probabilities(self, observation: Observations, action_masks: np.ndarray | None = None) -> np.ndarray:
        """What `predict` draws Discrete actions from: `[A]` for one observation, `[N, A]` for a batch."""
        batch, is_batch = self._as_batch(observation)
        chances = self._chances(batch, self._masks_for(observation, batch, action_masks))
        return chances if is_batch else chances[0]

    def export(self, path: PathLike) -> None:
        """Write the policy as an ONNX file, which takes a batch of raw observations and gives the best `action`s.

        Its inputs are `observation`, or a Dict's keys, and `action_mask` if the model was trained with masks. The
        statistics of the model's `VecNormalize`, if it has one, are built in. This needs the `onnx` extra.
        """
        export(self, path)

    # Saving

    def __getstate__(self) -> Any:
        """A copy leaves out what lasts for one `learn`."""
        state: Any = super().__getstate__()
        return state[0], {name: value for name, value in state[1].items() if name not in ("_locals", "_stepper")}

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        # torch's optimizers keep the tensors that they are given, which may be another model's live state.
        if isinstance(given := load_path_or_dict, dict):
            given = {name: deepcopy(state) if "param_groups" in state else state for name, state in given.items()}
        super().set_parameters(given, exact_match, self.device if device == "auto" else device)

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._env_streams = None

    def save(
        self,
        path: PathLike | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """As in SB3, but a failure part-way leaves an earlier file at `path` whole."""
        if self.seed is not None and self.start_time:
            unused = self._env_streams if isinstance(self._env_streams, saving.Streams) else None
            self._streams = saving.Streams(self, unused)
        try:
            with atomic_writer(path, ".zip") as file:
                super().save(file, exclude, include)
        finally:
            vars(self).pop("_streams", None)

    @classmethod
    def load(
        cls,
        path: PathLike | io.BufferedIOBase,
        env: GymEnv | VectorEnv | FiniteMDP | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3. A seeded model goes on with its random numbers; `seed=` starts them anew."""
        stored, names = saving.stored_settings(path), argument_names(cls)
        saving.check_algorithm(cls, stored)
        check_known(cls, kwargs, [*names, *stored])
        if kwargs.get("auto_scale", scaled := stored.get("auto_scale", False)) != scaled:
            raise ValueError(
                f"auto_scale cannot change on loading: these weights were learned with auto_scale={scaled}"
            )
        settings = saving.migrated(stored, names) | kwargs
        given = settings.pop("policy_kwargs", None)
        if "stats_window_size" in kwargs:
            settings["_stats_window_size"] = kwargs["stats_window_size"]
        later_env, env = (env, None) if stored.get("_made_without_env") else (None, env)  # Its spaces need only fit.
        options: Any = path, env, "cpu" if cls.ON_CPU else device, custom_objects, print_system_info, force_reset
        model = super().load(*options, **settings)
        if "policy_kwargs" in kwargs:
            saving.check_policy_kwargs(given, model.policy_kwargs, stored.get("format_version", 1))
        if saving.algorithm_of(stored) == "MaskablePPO":
            model._mask_memory = MaskMemory(model.observation_space)
            model._mask_memory.met_illegal = True
        if stored.get("format_version", 1) == 1 and "use_masks" not in kwargs:
            model.use_masks |= model._weights_hold_masks()
        streams, seed = vars(model).pop("_streams", None), model.seed
        if seed is not None and model.start_time and "seed" not in kwargs.keys() | (custom_objects or {}).keys():
            model._resume_streams(seed, streams)
        if later_env is not None:
            model.set_env(as_vec_env(later_env), force_reset)
        return model

    def _weights_hold_masks(self) -> bool:
        return False

    def _resume_streams(self, seed: int, streams: saving.Streams | None) -> None:
        """After `_setup_model` has seeded everything as at first."""
        self.set_random_seed(saving.later_seed(seed, self._n_resumptions + 1, self.num_timesteps))
        if self.env is not None:
            self.env._reset_seeds()  # They are given when learning begins, to whatever env the model has by then.
        if streams is not None:
            streams.resume()
        self._env_streams = streams or seed


_NO_EXTRA_LOSS = Agent.extra_loss
