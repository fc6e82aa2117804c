"""The one update loop of the DQN family."""

from collections import defaultdict
from dataclasses import KW_ONLY
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.utils import LinearSchedule, get_parameters_by_name
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_ext.common import interrupts
from sb3_ext.common.agent import Agent
from sb3_ext.common.arguments import Given, with_arguments
from sb3_ext.common.checks import check_count, check_number
from sb3_ext.common.extra_loss import NO_EXTRA_LOSS, ExtraLoss, NoExtraLoss, batch_recipes
from sb3_ext.common.lazy import Batch
from sb3_ext.common.masks import choice_sizes
from sb3_ext.common.schedules import FallingRate
from sb3_ext.networks.live import live
from sb3_ext.networks.modules import NormalizedReLU
from sb3_ext.networks.network import Network, Observations
from sb3_ext.networks.numpy_network import NumpyNetwork
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.q_network import last_layer, q_network
from sb3_ext.networks.stock import is_stock, overridden
from sb3_ext.networks.units import units_of
from sb3_ext.ops.categorical import signed_log_atoms
from sb3_ext.ops.exploration import draw_epsilon_greedy, epsilon_greedy_probabilities, greedy
from sb3_ext.ops.joint_actions import MAX_JOINT_ACTIONS, combinations, joint_masks
from sb3_ext.ops.returns import n_step_returns
from sb3_ext.replay import foreign, off_policy
from sb3_ext.replay.buffer import WindowBuffer, Windows
from sb3_ext.value_based.heads import CategoricalHead, Head, ScalarHead
from sb3_ext.value_based.policies import POLICIES, SB3_POLICIES, MlpPolicy, MultiInputPolicy

#: The atoms when the user gives no ends: out to ±limit, and evenly spaced within ±resolution. By `auto_scale`.
SUPPORTS = {False: (1e4, 1.0), True: (1000.0, 2.0)}
#: Without `exploration_fraction`, ε comes down in the first of these numbers of steps; on images, in the second.
EXPLORATION_STEPS, IMAGE_EXPLORATION_STEPS = 8000, 250_000
#: Noisy targets need small steps, and others gain from large ones. So an update counts in full toward the default
#: rate's half-life only if its mean squared TD error is about this large.
NOISY_ERROR = 8.0
#: Normalizing takes two degrees of freedom from a layer, which a narrower one cannot spare.
NARROWEST_NORMALIZED = 16


@with_arguments
class ValueBasedAlgorithm(Agent, DQN):
    """SB3's DQN with the parts of Rainbow as switches, all off here.

    An update draws windows, forms targets, takes a weighted step on their loss, and renews the priorities.

    :param learning_rate: a number or a schedule. None falls with the number of updates, or on images is SB3's 1e-4.
    :param buffer_size: steps in the replay buffer.
    :param learning_starts: random steps before the first update.
    :param batch_size: windows in an update.
    :param tau: how far the target network moves to the online one at each sync.
    :param train_freq: steps of the envs between rounds of updates, or a tuple such as `(1, "episode")`.
    :param gradient_steps: updates in a round; −1 is one for each step taken.
    :param replay_buffer_class: a subclass of `WindowBuffer`, or one of SB3's buffers, such as `HerReplayBuffer`.
        SB3's serve neither `prioritized` nor `n_steps`.
    :param replay_buffer_kwargs: for the buffer's class.
    :param optimize_memory_usage: each observation is stored once either way.
    :param n_steps: length of the replayed windows.
    :param target_update_interval: steps between syncs of the target network.
    :param exploration_fraction: the share of a run over which ε falls. None goes by the steps taken.
    :param exploration_initial_eps: None is 1; but with `noisy`, the final ε if you gave one.
    :param exploration_final_eps: None is 0.05, or 0 with `noisy`.
    :param double: the online network picks the next action, and the target network values it.
    :param dueling: Q = V + A − mean(A).
    :param prioritized: replay in proportion to |error|^`priority_alpha`.
    :param distributional: learn a distribution of return.
    :param noisy: explore through noise on the weights.
    :param n_atoms: of that distribution.
    :param v_min: the lowest atom, in the env's units. Without it and `v_max`, atoms are spaced by a signed logarithm.
    :param v_max: the highest atom.
    :param priority_alpha: the exponent of the priorities.
    :param priority_beta: None weighs samples by 1/(N·P), which undoes the priorities' bias. A number is the papers'
        exponent of those weights at first, which rises to 1 by the end of `learn`.
    :param huber_delta: None is the loss ½·error². A number, in units of `value_scale`, is where it turns linear.
    """

    __slots__ = "_diagnostics", "_head", "_own_choice", "_own_schedule", "_probabilities", "_sampled", "_sizes"

    policy: Given[str | type[DQNPolicy], DQNPolicy]
    learning_rate: Given[float | Schedule | None, Any] = None  # type: ignore[assignment]
    buffer_size: int = 100_000
    learning_starts: int = 1000
    batch_size: int = 64
    tau: float = 1.0
    gamma: float = 0.99
    train_freq: Given[int | tuple[int, str], Any] = 4  # type: ignore[assignment]
    gradient_steps: int = 1
    replay_buffer_class: type[ReplayBuffer] | None = None
    replay_buffer_kwargs: Given[dict[str, Any] | None, Any] = None  # type: ignore[assignment]
    optimize_memory_usage: bool = False
    n_steps: int = 1
    target_update_interval: int = 250
    exploration_fraction: Given[float | None, Any] = None  # type: ignore[assignment]
    exploration_initial_eps: Given[float | None, float] = None  # type: ignore[assignment]
    exploration_final_eps: Given[float | None, float] = None  # type: ignore[assignment]
    max_grad_norm: Given[float | None, Any] = 10  # type: ignore[assignment]
    _: KW_ONLY
    double: bool = False
    dueling: bool = False
    prioritized: bool = False
    distributional: bool = False
    noisy: bool = False
    n_atoms: int = 51
    v_min: float | None = None
    v_max: float | None = None
    priority_alpha: float = 0.5
    priority_beta: float | None = None
    huber_delta: float | None = None
    auto_scale: bool = True

    policy_aliases = POLICIES
    SB3_BASE, ACTION_SPACES, LOG_INTERVAL = OffPolicyAlgorithm, (spaces.Discrete, spaces.MultiDiscrete), 4
    BUILT_IN = "auto_scale", "buffer_size", "dueling", "distributional", "noisy", "n_atoms", "v_min", "v_max"
    UNUSED_HOOKS = off_policy.UNUSED_HOOKS | {"PRESET": "the arguments' defaults, under @with_arguments,"}
    KEEPS_EVERY_STEP: ClassVar[bool] = False
    #: Whether the loss reads more of a step than SB3's buffers give.
    NEEDS_WINDOWS: ClassVar[bool] = False
    #: The defaults of the learning rate, and of a policy without convolutions.
    PEAK_LEARNING_RATE: ClassVar[float] = 1e-3
    RATE_HALF_LIFE: ClassVar[float] = 4000
    MLP: ClassVar[dict[str, Any]] = {"activation_fn": NormalizedReLU}
    #: What an update without error counts for in that half-life. None counts every update as one.
    QUIET_PACE: ClassVar[float | None] = 0.15
    #: The least that one counts for while episodes get full marks, so that a slip does not bring back large steps.
    RESTING_PACE: ClassVar[float] = 0

    _advance, _on_env_reset, _step_locals = off_policy.advance, off_policy.on_env_reset, off_policy.step_locals
    _store_step, _check_final, collect_rollouts = (
        off_policy.store_step,
        off_policy.check_final,
        off_policy.collect_rollouts,
    )
    save_replay_buffer, load_replay_buffer = off_policy.save_replay_buffer, off_policy.load_replay_buffer

    def __post_init__(self, _init_setup_model: bool) -> None:
        self.policy = SB3_POLICIES.get(self.policy, self.policy)  # type: ignore[assignment]
        self._n_calls, self.exploration_rate = 0, 0.0
        #: How far the run has come, from 0 to 1. SB3's own progress falls back when a run is resumed.
        self._annealing = 0.0
        super().__post_init__(_init_setup_model)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        off_policy.check_arguments(self)
        # Noise alone may leave an action untried for good.
        steady = self.noisy and self.exploration_final_eps is not None
        if self.exploration_final_eps is None:
            self.exploration_final_eps = 0.0 if self.noisy else 0.05
        if self.exploration_initial_eps is None:
            self.exploration_initial_eps = self.exploration_final_eps if steady else 1.0
        check_count("target_update_interval", self.target_update_interval)
        check_number("exploration_fraction", self.exploration_fraction or 0, 0)
        check_number("exploration_initial_eps", self.exploration_initial_eps, 0, 1)
        check_number("exploration_final_eps", self.exploration_final_eps, 0, 1)
        check_count("n_atoms", self.n_atoms, 2)
        check_number("n_atoms", self.n_atoms, 2, 100_000)
        check_number("priority_alpha", self.priority_alpha, 0)
        check_number("priority_beta", self.priority_beta or 0, 0, 1)
        if self.huber_delta is not None:
            check_number("huber_delta", self.huber_delta, 0, above=True)
        if self.v_min is not None or self.v_max is not None:
            check_number("v_min (needed with v_max)", self.v_min)
            check_number("v_max (needed with v_min)", self.v_max, self.v_min or 0, above=True)
        self._sizes = tuple(choice_sizes(self.action_space))
        joint = isinstance(self.action_space, spaces.MultiDiscrete)
        if joint and np.prod(self._sizes, dtype=float) > MAX_JOINT_ACTIONS:
            raise ValueError(
                f"A value-based agent takes MultiDiscrete actions with at most {MAX_JOINT_ACTIONS:,} combinations, and "
                f"{self.action_space} has more. Use a policy-gradient agent."
            )
        if (self.dueling or self.noisy or self.distributional or joint) and not issubclass(
            self.policy_class, MlpPolicy
        ):
            raise ValueError(
                f"dueling, noisy, distributional and MultiDiscrete actions need a subclass of {MlpPolicy.__module__}."
                f"MlpPolicy, and {self.policy_class.__name__} is not one"
            )

    def _idle_arguments(self) -> dict[str, str]:
        needs = {"prioritized": ["priority_alpha", "priority_beta"], "distributional": ["n_atoms", "v_min", "v_max"]}
        lacking = [switch for switch in needs if not (getattr(self, switch) or getattr(type(self), switch))]
        idle = {name: f"without {switch}" for switch in lacking for name in needs[switch]}
        return idle | (
            {"huber_delta": "with distributional"} if self.distributional and type(self).distributional else {}
        )

    def _check_overrides(self) -> None:
        super()._check_overrides()
        if not is_stock(self.policy, "forward"):
            raise ValueError("As in SB3, a DQN never calls its policy's forward. Change _predict, or q_net's forward.")
        if self.distributional and not is_stock(self, "td_targets"):
            raise ValueError("td_targets has no effect with distributional, whose targets are distributions")
        self._online  # noqa: B018

    @property
    def _observation_parts(self) -> list[spaces.Space]:
        return list(space.values()) if isinstance(space := self.observation_space, spaces.Dict) else [space]

    @property
    def _sees_images(self) -> bool:
        unscaled = not self.policy_kwargs.get("normalize_images", True)
        return any(is_image_space(part, normalized_image=unscaled) for part in self._observation_parts)

    def _default_learning_rate(self) -> Any:
        return 1e-4 if self._sees_images else FallingRate(self.PEAK_LEARNING_RATE, self.RATE_HALF_LIFE)

    def _default_policy_kwargs(self) -> dict[str, Any]:
        flat: list[Any] = [MlpPolicy, MultiInputPolicy, DQNPolicy]
        is_flat = any(self.policy_class.__init__ is kind.__init__ for kind in flat)
        # Over standardized features, plain ReLUs give a new state an extreme value. Where rewards are negative, the
        # agent then shuns it. One-hot inputs leave nothing to extrapolate to.
        has_numbers = self.auto_scale and any(isinstance(part, spaces.Box) for part in self._observation_parts)
        is_wide = all(width >= NARROWEST_NORMALIZED for width in self.policy_kwargs.get("net_arch") or ())
        return dict(self.MLP) if is_flat and has_numbers and is_wide else {}

    def _atoms(self) -> np.ndarray:
        if self.v_min is None or self.v_max is None:
            return signed_log_atoms(self.n_atoms, *SUPPORTS[self.auto_scale])
        return np.linspace(self.v_min, self.v_max, self.n_atoms)

    def _setup_model(self) -> None:
        Agent._setup_model(self)
        self.replay_buffer: WindowBuffer = off_policy.make_buffer(self)
        self._head: Head = CategoricalHead(self._atoms()) if self.distributional else ScalarHead(self)
        atoms = self._atoms().tolist() if self.distributional else None
        options = {"dueling": self.dueling, "noisy": self.noisy, "atoms": atoms}
        self.policy = self._make_policy(**{name: value for name, value in options.items() if value})
        if self.distributional and self.v_min is not None and (units := units_of(self.policy)) is not None:
            units.returns.count.fill_(np.inf)  # The user has said what the values' unit is.
        self._create_aliases()
        self.batch_norm_stats, self.batch_norm_stats_target = (
            get_parameters_by_name(network, ["running_"]) for network in (self.q_net, self.q_net_target)
        )
        rates = self.exploration_initial_eps, self.exploration_final_eps
        self.exploration_schedule = self._own_schedule = LinearSchedule(*rates, self.exploration_fraction or 0.1)
        self._exploration_steps = vars(self).get(
            "_exploration_steps", IMAGE_EXPLORATION_STEPS if self._sees_images else EXPLORATION_STEPS
        )
        self._prepare_buffer(self.replay_buffer)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "batch_norm_stats", "batch_norm_stats_target"]

    def _prepare_buffer(self, buffer: WindowBuffer) -> None:
        """Fit a new or loaded buffer to this agent."""
        if not isinstance(buffer, WindowBuffer):
            return foreign.check_fit(self, buffer)
        buffer.set_priority_alpha(self.priority_alpha if self.prioritized else None)
        buffer.horizon, buffer.obeys_masks = (self.n_steps, float(self.gamma)), self.use_masks
        return buffer.withhold(np.zeros(0, np.int64))

    @property
    def _source(self) -> Any:
        """What the present update reads its windows from."""
        return self.replay_buffer if isinstance(self.replay_buffer, WindowBuffer) else self._sampled

    @live
    def _online(self) -> tuple[Network, list[nn.Module]]:
        policy = self.policy
        #: Whether a user's code picks the greedy action.
        self._own_choice = bool(overridden(policy, ["predict", "_predict"]) or overridden(policy.q_net, ["_predict"]))
        return q_network(policy.q_net, policy)

    @live
    def _target(self) -> tuple[Network, list[nn.Module]]:
        return q_network(self.policy.q_net_target, self.policy)

    def _value_layers(self) -> list[nn.Module]:
        return last_layer(self.policy.q_net) + last_layer(self.policy.q_net_target)

    # Acting

    def q_values(self, observation: Observations) -> np.ndarray:
        """Q(s,·) without noise: `[A]` for one observation, `[N, A]` for a batch."""
        batch, is_batch = self._as_batch(observation)
        return (self._head.q_values(self._online(batch)) * self.value_scale)[slice(None) if is_batch else 0]

    def _preferences(self, batch: Observations, noisy: bool) -> np.ndarray:
        """`[N, A]`, greatest at the greedy action."""
        q_values = self._head.q_values(self._online(batch, noisy))
        if self._own_choice:
            chosen = self.policy.predict(batch, deterministic=True)[0].reshape(len(q_values), -1)
            q_values[np.arange(len(q_values)), np.ravel_multi_index(tuple(chosen.T), self._sizes)] = np.inf
        return q_values

    def _joint(self, masks: np.ndarray | None) -> np.ndarray | None:
        return masks if masks is None or len(self._sizes) == 1 else joint_masks(masks, self._sizes)

    def _for_env(self, actions: np.ndarray) -> np.ndarray:
        return combinations(self._sizes)[actions] if self.action_space.shape else actions

    def _explore(self, q_values: np.ndarray, masks: np.ndarray | None, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        """Each row gets its own ε coin."""
        return draw_epsilon_greedy(q_values, self._joint(masks), float(epsilon), np.random.random(len(q_values)))

    def _decide(self, batch: Any, masks: np.ndarray | None, deterministic: bool) -> np.ndarray:
        q_values = self._preferences(batch, self.noisy and not deterministic)
        if deterministic:
            return self._for_env(greedy(q_values, self._joint(masks)))
        return self._for_env(self._explore(q_values, masks, self.exploration_rate)[0])

    def _chances(self, batch: Any, masks: np.ndarray | None) -> np.ndarray:
        return epsilon_greedy_probabilities(
            self._preferences(batch, False), self._joint(masks), float(self.exploration_rate)
        )

    def _act(self) -> tuple[np.ndarray, np.ndarray]:
        masks = self._last_masks
        if self.num_timesteps < self.learning_starts:
            q_values, epsilon = np.zeros((self.n_envs, len(combinations(self._sizes))), np.float32), 1.0
        elif type(self).predict is not Agent.predict or "predict" in vars(self):  # SB3 collects through it.
            options: Any = {} if masks is None else {"action_masks": masks}
            actions, self._probabilities = self.predict(self._last_obs, deterministic=False, **options)[0], np.ones(1)
            return actions, actions
        else:
            q_values, epsilon = self._preferences(self._last_obs, self.noisy), self.exploration_rate
        numbers, self._probabilities = self._explore(q_values, masks, epsilon)
        return (actions := self._for_env(numbers)), actions

    def _anneal(self) -> None:
        self._annealing = max(self._annealing, 1 - self._current_progress_remaining)
        if self.exploration_schedule is not self._own_schedule:
            self.exploration_rate = self.exploration_schedule(1 - self._annealing)
            return
        fraction = self.exploration_fraction
        done, length = (
            (self.num_timesteps, self._exploration_steps) if fraction is None else (self._annealing, fraction)
        )
        first, last = self.exploration_initial_eps, self.exploration_final_eps
        self.exploration_rate = last if done >= length else first + done * (last - first) / length

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any
    ) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)
        self._prepare_buffer(self.replay_buffer)
        if reset_num_timesteps or self.TWIN:
            self._annealing = 0.0
        self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
        self._anneal()
        return result

    # Updating

    def _on_step(self) -> None:
        self._anneal()
        self.logger.record("rollout/exploration_rate", self.exploration_rate)
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._sync_target()

    def _sync_target(self) -> None:
        online, target = self._online, self._target
        if isinstance(online, NumpyNetwork) and isinstance(target, NumpyNetwork):
            return target.parameters.track(online.parameters, self.tau)
        with th.no_grad():  # By name, so that the target follows a weight that only the online network parametrizes.
            for name, weight in self.policy.q_net_target.named_parameters():
                weight.lerp_(attrgetter(name)(self.policy.q_net), self.tau)
            for name, buffer in self.policy.q_net_target.named_buffers():
                buffer.copy_(attrgetter(name)(self.policy.q_net))
        return None

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        if self._scaler is None or self._scaler.is_blank:
            off_policy.prime_scales(self)
        self._diagnostics: dict[str, float] = defaultdict(float)
        online, target, beta = self._online, self._target, self.priority_beta
        if self.prioritized and beta is not None:
            self.logger.record("train/priority_beta", beta := beta + (1 - beta) * self._annealing)
        for index in range(gradient_steps):
            if index:
                interrupts.checkpoint()
            self._update(online, target, batch_size, beta)
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for key, total in self._diagnostics.items():
            self.logger.record(key, float(total) / gradient_steps)

    def _update(self, online: Network, target: Network, batch_size: int, beta: float | None) -> None:
        if not isinstance(self.replay_buffer, WindowBuffer):
            self._sampled = foreign.Sampled(self, batch_size)
        buffer, scale = self._source, self.value_scale
        slots, weights = buffer.draw(batch_size, beta)
        weights = np.full(len(slots), 1 / len(slots)) if weights is None else weights / batch_size
        windows = buffer.windows(slots, self.n_steps, self._vec_normalize_env, scale)
        targets = self._targets(online, target, windows)

        tape = online.record(buffer.observations_at(slots, self._vec_normalize_env), self.noisy)
        losses, gradient, priorities = self._loss(tape.outputs, windows, targets, weights)
        if self.QUIET_PACE and self.auto_scale and type(self.learning_rate) is FallingRate:
            noise = np.square(self._head.value_errors(gradient)).dot(weights)
            pace = min(self.QUIET_PACE + float(noise) / NOISY_ERROR, 1)
            self._count_updates(max(pace, self.RESTING_PACE * self.learning_rate.is_resting) - 1)
        gradient *= weights.astype(np.float32)[:, None]
        extra = self._extra(online, tape.outputs, windows) if self._has_extra_loss else NO_EXTRA_LOSS
        tape.backward(extra.joined("q_values", gradient))
        loss = losses.dot(weights) + self._regularize(online.parameters) + extra.value
        self._diagnostics["train/loss"] += loss * scale**self._head.LOSS_DEGREE
        extra.descend(self.policy.optimizer, [online.parameters], self.max_grad_norm)
        if self.prioritized:
            buffer.update_priorities(slots, priorities)

    def _arrays(self, windows: Windows, n_steps: int) -> dict[str, Any]:
        """For a hook's batch: functions for the transitions of up to `n_steps` steps, in the env's units."""
        buffer, last = self._source, n_steps - 1

        def seen(places: np.ndarray) -> Observations:
            return buffer.observations_at(places, self._vec_normalize_env)

        def values(network: Network, places: np.ndarray) -> np.ndarray:
            return self._head.q_values(network(seen(places))) * self.value_scale

        def sums() -> tuple[np.ndarray, np.ndarray]:
            return n_step_returns(windows.rewards, windows.lengths, windows.terminated, float(self.gamma), n_steps)

        return {
            "observations": lambda: seen(windows.slots[:, 0]),
            "actions": lambda: windows.actions[:, 0].copy(),
            "action_masks": lambda: buffer.masks_at(windows.slots[:, 0], after=False),
            "rewards": lambda: sums()[0] * self.value_scale,
            "discounts": lambda: sums()[1],
            "next_observations": lambda: seen(windows.successors[:, last]),
            "next_action_masks": lambda: buffer.masks_at(windows.slots[:, last], after=True),
            "q_values": lambda: values(self._online, windows.slots[:, 0]),
            "next_q_values": lambda: values(self._online, windows.successors[:, last]),
            "target_q_values": lambda: values(self._target, windows.slots[:, 0]),
            "next_target_q_values": lambda: values(self._target, windows.successors[:, last]),
        }

    def _extra(self, online: Network, outputs: np.ndarray, windows: Windows) -> NoExtraLoss:
        extra, scale = ExtraLoss(self, self._arrays(windows, self.n_steps)), self.value_scale
        extra.offer("q_values", outputs, lambda leaf: self._head.torch_q_values(leaf, scale))
        return extra.run([online.parameters], self.policy.optimizer)

    def td_targets(self, batch: Any) -> th.Tensor:
        """Override this to change what Q(s,a) regresses on: `[N]` values in the env's units."""
        return batch.targets

    def _with_users_targets(self, targets: np.ndarray, windows: Windows, n_steps: int) -> np.ndarray:
        if type(self).td_targets is _OWN_TARGETS and "td_targets" not in vars(self):
            return targets
        with th.no_grad():
            arrays = self._arrays(windows, n_steps) | {"targets": targets * self.value_scale}
            given = self.td_targets(Batch(batch_recipes(self, arrays)))
        if not isinstance(given, th.Tensor) or given.numel() != len(targets):
            raise ValueError(f"td_targets must return a tensor of {len(targets)} values, one for each sample")
        return given.cpu().numpy().ravel().astype(np.float64) / self.value_scale

    def _next_outputs(self, online: Network, target: Network, successors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At the given next states: the target network's outputs, and the Q-values that choose the action."""
        observations = self._source.observations_at(successors, self._vec_normalize_env)
        # The best of several noisy values is too high, so the choice is made without noise. But a value was fitted
        # under noise, and read without it runs away; a distribution does not.
        noisy = self.noisy and self.auto_scale and not self.distributional
        outputs, chooser = target(observations, noisy), online if self.double else target
        return outputs, self._head.q_values(chooser(observations) if self.double or noisy else outputs)

    def _next_masks(self, windows: Windows, n_steps: int) -> np.ndarray | None:
        """The actions that a target may bootstrap from."""
        return self._source.masks_at(windows.slots[:, n_steps - 1], after=True)

    def _n_step_targets(self, online: Network, target: Network, windows: Windows, n_steps: int) -> np.ndarray:
        """Σ_{k<m} γ^k r_k + γ^m Q⁻(s_m, a*), for m = min(n_steps, the window's length)."""
        outputs, q_values = self._next_outputs(online, target, windows.successors[:, n_steps - 1])
        best = greedy(q_values, self._next_masks(windows, n_steps))
        returns, discounts = n_step_returns(
            windows.rewards, windows.lengths, windows.terminated, float(self.gamma), n_steps
        )
        targets = self._head.targets(returns, discounts, self._head.by_action(outputs)[np.arange(len(best)), best])
        return self._with_users_targets(targets, windows, n_steps)

    def _targets(self, online: Network, target: Network, windows: Windows) -> Any:
        return self._n_step_targets(online, target, windows, self.n_steps)

    def _td_loss(
        self, outputs: np.ndarray, windows: Windows, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """Each sample's loss, its gradient in the outputs and, if prioritized, the size of its error."""
        taken = np.arange(len(outputs)), windows.actions[:, 0]
        predictions, gradient = self._head.by_action(outputs)[taken], np.zeros(outputs.shape, np.float32)
        losses, self._head.by_action(gradient)[taken] = self._head.loss(predictions, targets)
        return losses, gradient, self._head.errors(predictions, targets, losses) if self.prioritized else 0.0

    def _loss(
        self, outputs: np.ndarray, windows: Windows, targets: Any, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each sample's loss, its gradient in the outputs, and its new priority. `weights` are for logging."""
        losses, gradient, errors = self._td_loss(outputs, windows, targets)
        # A floor bounds the weight 1/(N·P) of a sample whose priority is out of date.
        return losses, gradient, errors + (1e-2 if self.priority_beta is None else 1e-6)

    def _regularize(self, parameters: ParameterVector) -> float:
        """Add the gradient of a penalty on the weights, and return the penalty."""
        return 0.0


_OWN_TARGETS = ValueBasedAlgorithm.td_targets
