"""Learning from SB3's own replay buffers, `HerReplayBuffer` among them."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.common.masks import choice_sizes, has_mask_key, masks_in
from sb3_ext.common.observations import apply, join, select
from sb3_ext.networks.network import Observations
from sb3_ext.ops.joint_actions import joint_masks
from sb3_ext.replay.buffer import Windows


class Sampled:
    """One `sample` of such a buffer, to be read as a `WindowBuffer` is.

    Slot i holds the i-th transition, and slot i + N the observation that it reached.
    """

    def __init__(self, agent: Any, batch_size: int) -> None:
        sample = agent.replay_buffer.sample(batch_size, env=agent._vec_normalize_env)
        arrays = {
            name: apply(lambda part: part.cpu().numpy(), one)
            for name, one in sample._asdict().items()
            if one is not None
        }
        self._observations = join([arrays["observations"], arrays["next_observations"]], np.concatenate)
        self._arrays, self._size, self._gamma = arrays, len(arrays["rewards"]), agent.gamma
        self._sizes = choice_sizes(agent.action_space)
        self._has_masks = agent.use_masks and has_mask_key(agent.observation_space)

    def draw(self, batch_size: int, beta: float | None) -> tuple[np.ndarray, None]:
        return np.arange(self._size), None

    def windows(self, starts: np.ndarray, size: int, env: VecNormalize | None, scale: float) -> Windows:
        """A sample's reward is already the sum over its steps, and its discount tells how many those are."""
        arrays, shape, lengths = self._arrays, (self._size, size), np.ones(self._size, np.int64)
        slots, rewards = np.broadcast_to(starts[:, None], shape), np.zeros(shape, np.float32)
        rewards[:, 0] = arrays["rewards"].ravel() / scale
        if "discounts" in arrays and 0 < self._gamma < 1:
            lengths = np.rint(np.log(arrays["discounts"].ravel()) / np.log(self._gamma)).astype(np.int64)
        actions = np.ravel_multi_index(tuple(arrays["actions"].astype(np.int64).T), self._sizes)[:, None].repeat(
            size, 1
        )
        ended = arrays["dones"].ravel() > 0
        return Windows(slots, slots + self._size, actions, rewards, np.ones(shape, np.float32), lengths, ended)

    def observations_at(self, places: np.ndarray, env: VecNormalize | None = None) -> Observations:
        return select(self._observations, places.ravel())

    def masks_at(self, slots: np.ndarray, after: bool) -> np.ndarray | None:
        if not self._has_masks:
            return None
        observations: Any = self.observations_at(slots + after * self._size)
        ended = self._arrays["dones"].reshape(-1, 1)[slots.ravel()] * after  # A terminal state may allow nothing.
        legal = {key: part.reshape(slots.size, -1) + ended for key, part in observations.items()}
        return joint_masks(masks_in(legal, slots.size, self._sizes), tuple(self._sizes))


def check_fit(agent: Any, buffer: Any) -> None:
    """Such a buffer gives neither the places of its samples nor their neighbours."""
    name = type(buffer).__name__
    cure = "To move its steps into this agent's buffer, use Demonstrations.from_replay_buffer(buffer).fill(model)."
    if agent.NEEDS_WINDOWS:
        raise ValueError(f"{type(agent).__name__} needs its own replay_buffer_class, and cannot use a {name}. {cure}")
    if agent.prioritized:
        raise ValueError(f"prioritized cannot be used with a {name}, which keeps no priorities. {cure}")
    if agent.n_steps != (n_steps := getattr(buffer, "n_steps", 1)):
        raise ValueError(f"n_steps must be {n_steps} with this {name}, not {agent.n_steps}. {cure}")
    if (gamma := getattr(buffer, "gamma", agent.gamma)) != agent.gamma:
        raise ValueError(f"gamma is {agent.gamma}, but this {name} discounts by {gamma}. Set both alike.")
    if agent.env is not None and buffer.n_envs != agent.n_envs:
        raise ValueError(f"This {name} is for {buffer.n_envs} envs, and the model has {agent.n_envs}. {cure}")
    if getattr(agent.env, "has_filler_steps", False):
        raise ValueError(
            f"A {name} cannot leave out the steps of next-step autoreset. Use another autoreset_mode, or "
            "vectorization_mode='sync' with no vector wrapper."
        )
    if agent._last_masks is not None and not has_mask_key(agent.observation_space):
        raise ValueError(
            f"A {name} keeps no action masks. Put them in a Dict observation as 'action_mask', or pass use_masks=False."
        )
