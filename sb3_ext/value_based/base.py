"""The one update loop of the DQN family."""

from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import LinearSchedule, polyak_update
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_ext.common.checks import check_clipping, check_count, check_number
from sb3_ext.networks.live import live
from sb3_ext.networks.network import Network
from sb3_ext.networks.numpy_network import NumpyNetwork
from sb3_ext.networks.optimizer import descend
from sb3_ext.networks.parameters import ParameterVector
from sb3_ext.networks.q_network import q_network
from sb3_ext.ops.categorical import signed_log_atoms
from sb3_ext.ops.exploration import greedy
from sb3_ext.ops.returns import n_step_returns
from sb3_ext.replay.buffer import WindowBuffer, Windows
from sb3_ext.value_based.acting import ValueBasedActing
from sb3_ext.value_based.heads import CategoricalHead, ScalarHead
from sb3_ext.value_based.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

#: The support of the distributional head when the user gives none: ±limit, with even spacing within ±resolution.
SUPPORT_LIMIT, SUPPORT_RESOLUTION = 1e4, 1.0


class ValueBasedAlgorithm(ValueBasedActing):
    """SB3's DQN with the parts of Rainbow as switches, all off here.

    An update draws windows, forms targets, takes a weighted step on their loss, and renews the priorities.

    :param learning_rate: None falls linearly from `PEAK_LEARNING_RATE` to a fiftieth of it, or on images is SB3's 1e-4.
    :param n_steps: length of the replayed windows.
    :param exploration_initial_eps: None is 1, or 0 with `noisy`.
    :param exploration_final_eps: None is 0.05, or 0 with `noisy`.
    :param double: the online network picks the next action, and the target network values it.
    :param dueling: Q = V + A − mean(A).
    :param prioritized: replay in proportion to |error|^`priority_alpha`.
    :param distributional: learn a distribution of return on `n_atoms` atoms.
    :param noisy: explore through noise on the weights.
    :param v_min: the lowest atom. With `v_max` it gives evenly spaced atoms; without both, they are spaced by a signed
        logarithm.
    :param priority_beta: exponent of the importance weights at first. It rises to 1 by the end of `learn`.
    :param huber_delta: the loss is quadratic for errors up to this, and linear beyond. Unused if `distributional`.

    The other arguments are those of SB3's `DQN`.
    """

    PEAK_LEARNING_RATE = 1.5e-3
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 100_000,
        learning_starts: int = 1000,
        batch_size: int = 64,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[WindowBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 250,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double: bool = False,
        dueling: bool = False,
        prioritized: bool = False,
        distributional: bool = False,
        noisy: bool = False,
        n_atoms: int = 51,
        v_min: float | None = None,
        v_max: float | None = None,
        priority_alpha: float = 0.5,
        priority_beta: float = 0.4,
        huber_delta: float = 1.0,
    ) -> None:
        self.double = double
        self.dueling = dueling
        self.prioritized = prioritized
        self.distributional = distributional
        self.noisy = noisy
        self.n_atoms = n_atoms
        self.v_min = v_min
        self.v_max = v_max
        self.priority_alpha = priority_alpha
        self.priority_beta = priority_beta
        self.huber_delta = huber_delta
        if exploration_final_eps is None:
            exploration_final_eps = 0.0 if noisy else 0.05
        if exploration_initial_eps is None:
            exploration_initial_eps = exploration_final_eps if noisy else 1.0
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate=learning_rate,  # type: ignore[arg-type]
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=_init_setup_model,
        )

    def _check_arguments(self) -> None:
        super()._check_arguments()
        check_count("target_update_interval", self.target_update_interval)
        check_number("exploration_fraction", self.exploration_fraction, 0)
        check_number("exploration_initial_eps", self.exploration_initial_eps, 0, 1)
        check_number("exploration_final_eps", self.exploration_final_eps, 0, 1)
        check_clipping(self.max_grad_norm)
        check_count("n_atoms", self.n_atoms, 2)
        check_number("n_atoms", self.n_atoms, 2, 100_000)
        check_number("priority_alpha", self.priority_alpha, 0)
        check_number("priority_beta", self.priority_beta, 0, 1)
        check_number("huber_delta", self.huber_delta, 0, above=True)
        if self.v_min is not None or self.v_max is not None:
            check_number("v_min (needed with v_max)", self.v_min)
            check_number("v_max (needed with v_min)", self.v_max, self.v_min or 0, above=True)
        if (self.dueling or self.noisy or self.distributional) and not issubclass(self.policy_class, MlpPolicy):
            raise ValueError(
                f"dueling, noisy and distributional need a subclass of {MlpPolicy.__module__}.MlpPolicy, and "
                f"{self.policy_class.__name__} is not one"
            )

    def _atoms(self) -> np.ndarray:
        if self.v_min is None or self.v_max is None:
            return signed_log_atoms(self.n_atoms, SUPPORT_LIMIT, SUPPORT_RESOLUTION)
        return np.linspace(self.v_min, self.v_max, self.n_atoms)

    def _default_learning_rate(self) -> float | Schedule:
        space = self.observation_space
        parts = space.values() if isinstance(space, spaces.Dict) else [space]
        if any(is_image_space(part, normalized_image=True) for part in parts):
            return 1e-4
        return LinearSchedule(self.PEAK_LEARNING_RATE, self.PEAK_LEARNING_RATE / 50, 1.0)

    def _setup_model(self) -> None:
        if self.learning_rate is None:
            self.learning_rate = self._default_learning_rate()
        self._check_arguments()
        self._head = CategoricalHead(self._atoms()) if self.distributional else ScalarHead(self.huber_delta)
        atoms = self._atoms().tolist() if self.distributional else None
        options = {"dueling": self.dueling, "noisy": self.noisy, "atoms": atoms}
        # The stored policy_kwargs stay as the user wrote them, since `load` compares them.
        given = self.policy_kwargs
        self.policy_kwargs = given | {name: value for name, value in options.items() if value}
        super()._setup_model()
        self.policy_kwargs = given

    def _prepare_buffer(self, buffer: WindowBuffer) -> None:
        buffer.set_priority_alpha(self.priority_alpha if self.prioritized else None)

    def _excluded_save_params(self) -> list[str]:
        return [
            *super()._excluded_save_params(),
            "_head",
            "_diagnostics",
            "batch_norm_stats",
            "batch_norm_stats_target",
        ]

    @live
    def _target(self) -> tuple[Network, list[nn.Module]]:
        return q_network(self.policy.q_net_target, self.policy)

    def _on_step(self) -> None:
        super()._on_step()
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._sync_target()

    def _sync_target(self) -> None:
        online, target = self._online, self._target
        if isinstance(online, NumpyNetwork) and isinstance(target, NumpyNetwork):
            target.parameters.track(online.parameters, self.tau)
        else:
            polyak_update(self.policy.q_net.parameters(), self.policy.q_net_target.parameters(), self.tau)
            polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        self._diagnostics: dict[str, float] = defaultdict(float)
        online, target = self._online, self._target
        beta = self.priority_beta + (1 - self.priority_beta) * self._annealing
        for _ in range(gradient_steps):
            self._update(online, target, batch_size, beta)
            self._n_updates += 1
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.prioritized:
            self.logger.record("train/priority_beta", beta)
        for key, total in self._diagnostics.items():
            self.logger.record(key, float(total) / gradient_steps)

    def _update(self, online: Network, target: Network, batch_size: int, beta: float) -> None:
        buffer = self.replay_buffer
        slots, weights = buffer.draw(batch_size, beta)
        weights = np.full(batch_size, 1 / batch_size) if weights is None else weights / batch_size
        windows = buffer.windows(slots, self.n_steps, self._vec_normalize_env)
        targets = self._targets(online, target, windows)

        tape = online.record(buffer.observations_at(slots, self._vec_normalize_env), self.noisy)
        losses, gradient, priorities = self._loss(tape.outputs, windows, targets, weights)
        gradient *= weights.astype(np.float32)[:, None]
        tape.backward(gradient)
        self._diagnostics["train/loss"] += losses.dot(weights) + self._regularize(online.parameters)
        descend(self.policy.optimizer, [online.parameters], self.max_grad_norm)
        if self.prioritized:
            buffer.update_priorities(slots, priorities)

    def _next_outputs(self, online: Network, target: Network, successors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At the given next states: the target network's outputs, and the Q-values that choose the action."""
        observations = self.replay_buffer.observations_at(successors, self._vec_normalize_env)
        # Without noise, since the best of several noisy values is too high, and that error compounds.
        outputs = target(observations)
        return outputs, self._head.q_values(online(observations) if self.double else outputs)

    def _n_step_targets(self, online: Network, target: Network, windows: Windows, n_steps: int) -> np.ndarray:
        """Σ_{k<m} γ^k r_k + γ^m Q⁻(s_m, a*), for m = min(n_steps, the window's length)."""
        outputs, q_values = self._next_outputs(online, target, windows.successors[:, n_steps - 1])
        best = greedy(q_values, self.replay_buffer.masks_at(windows.slots[:, n_steps - 1], after=True))
        returns, discounts = n_step_returns(
            windows.rewards, windows.lengths, windows.terminated, float(self.gamma), n_steps
        )
        return self._head.targets(returns, discounts, self._head.by_action(outputs)[np.arange(len(best)), best])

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
        return losses, gradient, errors + 1e-6

    def _regularize(self, parameters: ParameterVector) -> float:
        """Add the gradient of a penalty on the weights, and return the penalty."""
        return 0.0
