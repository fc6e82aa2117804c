"""The replay buffer of every off-policy agent."""

from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.checks import FORMAT_VERSION, check_memory, observation_bytes
from sb3_ext.common.masks import choice_sizes
from sb3_ext.common.observations import apply
from sb3_ext.data.transitions import Transitions
from sb3_ext.networks.network import Observations
from sb3_ext.networks.torch_network import as_tensors
from sb3_ext.ops.joint_actions import combinations, joint_masks
from sb3_ext.ops.returns import n_step_returns
from sb3_ext.replay.storage import STEP, Storage
from sb3_ext.replay.sum_tree import SumTree


class Windows(NamedTuple):
    """B runs of up to n consecutive steps of one episode. Padding repeats the last step, with reward 0.

    A window stops at the end of an episode, at a reset, and at the newest step.
    """

    slots: np.ndarray  #: [B, n], where each step and its observation lie
    successors: np.ndarray  #: [B, n], where the observation after each step lies
    actions: np.ndarray  #: [B, n]
    rewards: np.ndarray  #: [B, n]
    probabilities: np.ndarray  #: [B, n], μ(a|s) when the action was taken
    lengths: np.ndarray  #: [B]
    terminated: np.ndarray  #: [B], whether the last step ended the episode (a time limit does not)


class WindowBuffer(ReplayBuffer):
    """A ring of `buffer_size` transitions with discrete actions, plus permanent ones, sampled as windows.

    It holds raw observations and rewards; a `VecNormalize` is applied on sampling. Each observation is stored once and
    time limits are always handled, so `optimize_memory_usage` has nothing left to switch. A MultiDiscrete action is
    held as the number of its combination.
    """

    #: The `n_steps` and `gamma` of `sample`, which the agent sets.
    horizon = 1, 1.0
    obeys_masks = True
    #: While some slots are withheld, the others.
    _drawable: np.ndarray | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), 1  # type: ignore[assignment]
        self.device, self.n_envs = get_device(device), n_envs
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        n_bytes = int(buffer_size) * (observation_bytes(observation_space) + STEP.itemsize)
        check_memory(f"A replay buffer of {buffer_size:,} transitions", n_bytes, "Lower buffer_size.")
        self.priority_alpha: float | None = None
        self.format_version = FORMAT_VERSION
        self.reset()

    def reset(self) -> None:
        """Forget everything, permanent transitions too."""
        self.storage = Storage(self.buffer_size * self.n_envs, self.observation_space)
        self._tree = None if self.priority_alpha is None else SumTree(self.storage.capacity)
        self._top_mass, self._drawable = 1.0, None
        #: [slots, 2, A]: the forbidden actions before and after each step. None until a mask is seen.
        self._illegal: np.ndarray | None = None
        #: [ring slots, A]: μ(·|s), for agents that need more of it than the taken action's share. NaN if unknown.
        self.behavior: np.ndarray | None = None

    # SB3's attributes, as [rows, n_envs, ...] views of the ring.
    pos = property(lambda self: self.storage.cursor // self.n_envs)
    full = property(lambda self: self.storage.n_filled == self.storage.capacity)
    observations = property(lambda self: apply(self._by_row, self.storage.ring_observations()))
    # A copy, as each observation is stored once.
    next_observations = property(lambda self: apply(self._by_row, self.observations_at(self._field("successor"))))
    actions = property(lambda self: self._field("action")[..., None])
    rewards = property(lambda self: self._field("reward"))
    timeouts = property(lambda self: self._field("truncated"))
    dones = property(lambda self: self._field("terminated") | self._field("truncated"))

    def _by_row(self, array: np.ndarray) -> np.ndarray:
        return array[: self.storage.capacity].reshape(self.buffer_size, self.n_envs, *array.shape[1:])

    def _field(self, name: str) -> np.ndarray:
        return self._by_row(self.storage.steps[name])

    def _numbered(self, actions: np.ndarray, count: int) -> np.ndarray:
        if actions.size == count:
            return actions.reshape(-1)
        return np.ravel_multi_index(tuple(actions.reshape(count, -1).T), choice_sizes(self.action_space))

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
        probability: Any = 1.0,
        masks: np.ndarray | None = None,
        keep: np.ndarray | None = None,
    ) -> None:
        """One transition from each env.

        :param probability: μ(action|obs), or all of μ(·|obs) as `[n_envs, A]`.
        :param masks: `[n_envs, 2, A]`, the legal actions in `obs` and in `next_obs`.
        :param keep: false for an env whose transition is to be left out.
        """
        action, whole = self._numbered(np.asarray(action), len(infos)), getattr(probability, "ndim", 0) == 2
        chance = probability[np.arange(len(action)), action] if whole else probability
        cut: Any = False
        if self.handle_timeout_termination and np.count_nonzero(done):
            cut = np.zeros(len(action), bool)
            for index in np.flatnonzero(done).tolist():
                cut[index] = infos[index].get("TimeLimit.truncated", False)
            done = np.logical_xor(done, cut)
        slots = self.storage.add((action, reward, chance, done, cut), obs, next_obs, keep)
        if keep is not None:
            slots, masks = slots[keep], None if masks is None else masks[keep]
        if whole and self.behavior is None:
            self.behavior = np.full((self.storage.capacity, probability.shape[1]), np.nan, np.float32)
        if self.behavior is not None:
            self.behavior[slots] = probability[... if keep is None else keep] if whole else np.nan
        self._admit(slots, masks)

    def add_permanent(
        self, steps: np.ndarray, observations: Any, ends: np.ndarray, finals: Any, masks: np.ndarray | None
    ) -> None:
        """Episodes that are never overwritten; see `Storage.add_permanent`."""
        slots = self.storage.add_permanent(steps, observations, ends, finals)
        if self._illegal is not None:
            self._illegal = np.pad(self._illegal, ((0, len(slots)), (0, 0), (0, 0)))
        if self._tree is not None:
            masses, self._tree = self._tree.masses, SumTree(len(self.storage.steps))
            self._tree.assign(masses.nonzero()[0], masses[masses > 0])
        self._admit(slots, masks)

    def add_demonstrations(self, demonstrated: Transitions) -> None:
        """For good."""
        steps, ends = np.zeros(len(demonstrated.actions), STEP), demonstrated.ends
        steps["action"], steps["probability"] = self._numbered(demonstrated.actions, len(steps)), demonstrated.chances
        steps["reward"], steps["terminated"][ends] = demonstrated.rewards, demonstrated.terminated
        steps["truncated"][ends] = ~steps["terminated"][ends]
        self.add_permanent(steps, demonstrated.observations, ends, demonstrated.finals, demonstrated.masks)

    def _admit(self, slots: np.ndarray, masks: np.ndarray | None) -> None:
        if masks is not None and self._illegal is None:
            self._illegal = np.zeros((len(self.storage.steps), *masks.shape[1:]), bool)
        if self._illegal is not None:
            self._illegal[slots] = False if masks is None else ~masks
        if self._tree is not None:
            self._tree.assign(slots, np.array([self._top_mass] * len(slots)))

    def set_priority_alpha(self, alpha: float | None) -> None:
        """Sample in proportion to priority^alpha from now on, or uniformly if None. Known priorities are kept."""
        if alpha != self.priority_alpha:
            slots = self.storage.used_slots()
            masses, top_mass = np.ones(len(slots)), 1.0
            if alpha is not None and self._tree is not None and self.priority_alpha:
                power = alpha / self.priority_alpha
                masses, top_mass = self._tree.masses[slots] ** power, self._top_mass**power
            self.priority_alpha, self._top_mass = alpha, top_mass
            self._tree = None if alpha is None else SumTree(len(self.storage.steps))
            if self._tree is not None:
                self._tree.assign(slots, masses)

    def update_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        assert self._tree is not None and self.priority_alpha is not None
        masses = priorities.astype(np.float64, copy=False) ** self.priority_alpha
        self._tree.assign(slots, masses)
        self._top_mass = max(self._top_mass, masses.item(masses.argmax()))

    def withhold(self, slots: np.ndarray) -> None:
        """Draw from the present steps but for these. Withholding none ends that."""
        if self._drawable is not None and self._tree is not None:
            freed = np.setdiff1d(self.storage.used_slots(), self._drawable, assume_unique=True)
            self._tree.assign(freed, np.full(len(freed), self._top_mass))
        self._drawable = np.setdiff1d(self.storage.used_slots(), slots, assume_unique=True) if len(slots) else None
        if self._tree is not None:
            self._tree.assign(slots, np.zeros(len(slots)))

    def draw(self, batch_size: int, beta: float | None = 1.0) -> tuple[np.ndarray, np.ndarray | None]:
        """Random slots and, if prioritized, their weights: (N·P)^−β over the largest in the batch.

        With `beta=None` they are exactly 1/(N·P), which leaves every expectation as under uniform sampling.
        """
        n_used = self.storage.n_filled + self.storage.n_permanent if self._drawable is None else len(self._drawable)
        if self._tree is None or not n_used:
            return self._draw_uniformly(batch_size), None
        slots, masses = self._tree.draw(batch_size)
        return slots, self._tree.total / n_used / masses if beta is None else (masses[masses.argmin()] / masses) ** beta

    def _draw_uniformly(self, batch_size: int) -> np.ndarray:
        n_filled, n_permanent = self.storage.n_filled, self.storage.n_permanent
        if n_filled + n_permanent == 0:
            raise ValueError("The replay buffer is empty")
        if self._drawable is not None:
            return self._drawable[np.random.randint(len(self._drawable), size=batch_size)]
        slots = (np.random.random(batch_size) * (n_filled + n_permanent)).astype(np.int64)
        if n_permanent:
            slots[slots >= n_filled] += self.storage.capacity - n_filled
        return slots

    def windows(self, starts: np.ndarray, size: int, env: VecNormalize | None = None, scale: float = 1.0) -> Windows:
        """:param scale: divides the rewards."""
        windows = Windows(*self.storage.follow(starts, size))
        if env is not None:
            windows.rewards[:] = env.normalize_reward(windows.rewards)
        if scale != 1:
            np.divide(windows.rewards, scale, windows.rewards)
        return windows

    def observations_at(self, places: np.ndarray, env: VecNormalize | None = None) -> Observations:
        """The observations at `slots` or `successors` of windows, as one flat batch."""
        observations = self.storage.observations_at(places.ravel())
        return observations if env is None else env.normalize_obs(observations)

    def flat_masks_at(self, slots: np.ndarray, after: bool) -> np.ndarray | None:
        """The env's masks before or after the steps in `slots`, as one batch; None if all actions are legal."""
        return None if self._illegal is None or not self.obeys_masks else ~self._illegal[slots.ravel(), int(after)]

    def masks_at(self, slots: np.ndarray, after: bool) -> np.ndarray | None:
        """The same, with an entry for each combination of a MultiDiscrete action."""
        masks = self.flat_masks_at(slots, after)
        return None if masks is None else joint_masks(masks, tuple(choice_sizes(self.action_space)))

    def is_permanent(self, slots: np.ndarray) -> np.ndarray:
        return slots >= self.storage.capacity

    def as_columns(self) -> dict[str, Any]:
        """Every step, with those of an episode together, for `Demonstrations.from_replay_buffer`."""
        slots = self.storage.in_order_of_episode()
        steps, space = self.storage.steps[slots], self.action_space
        columns = {"actions": steps["action"], "rewards": steps["reward"], "terminations": steps["terminated"]}
        columns["probabilities"] = steps["probability"]
        columns["truncations"] = (steps["successor"] < 0) & ~steps["terminated"]
        if isinstance(space, spaces.MultiDiscrete):
            columns["actions"] = combinations(tuple(choice_sizes(space)))[steps["action"]]
        if self._illegal is not None:
            columns["action_masks"], columns["next_action_masks"] = ~self._illegal[slots].swapaxes(0, 1)
        places = {"observations": slots, "next_observations": steps["successor"]}
        return columns | {name: self.observations_at(where) for name, where in places.items()}

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Uniform transitions as tensors, as from SB3's buffers; with `discounts` if `n_steps` is over 1."""
        n_steps, gamma = self.horizon
        windows = self.windows(self._draw_uniformly(batch_size), n_steps, env)
        returns = n_step_returns(windows.rewards, windows.lengths, windows.terminated, gamma, n_steps)[0]
        before, after = (
            apply(lambda part: part.reshape(batch_size, *part.shape[1:] or (1,)), self.observations_at(places, env))
            for places in (windows.slots[:, 0], windows.successors[:, -1])
        )
        fields = [before, windows.actions[:, :1], after, windows.terminated[:, None].astype(float), returns[:, None]]
        fields += [gamma ** windows.lengths[:, None]] * (n_steps > 1)
        kind = DictReplayBufferSamples if isinstance(before, dict) else ReplayBufferSamples
        return kind(*(as_tensors(field, self.device) for field in fields))
