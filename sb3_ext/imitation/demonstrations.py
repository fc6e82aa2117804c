"""Recorded episodes to learn from."""

import os
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.checks import check_count
from sb3_ext.common.files import PathLike, atomic_writer, with_default_suffix
from sb3_ext.imitation import npz
from sb3_ext.imitation.collect import play
from sb3_ext.imitation.episode import Episode, read_episode


def _layout(episode: Episode) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in episode.arrays().items()}


class Demonstrations:
    """One or more episodes with the same fields and shapes. `len()` counts episodes."""

    def __init__(self, episodes: Iterable[Any]) -> None:
        self.episodes: list[Episode] = []
        for index, source in enumerate(episodes):
            try:
                episode = read_episode(source)
                if index and (layout := _layout(episode)) != (first := _layout(self.episodes[0])):
                    name = min(name for name in layout | first if layout.get(name) != first.get(name))
                    here, there = (f"of shape {one[name]}" if name in one else "missing" for one in (layout, first))
                    raise ValueError(f"{name} is {here} here, but {there} in episode 0")
            except ValueError as error:
                raise ValueError(f"episode {index}: {error}") from None
            self.episodes.append(episode)
        if not self.episodes:
            raise ValueError("Demonstrations need at least one episode")

    @classmethod
    def from_episodes(cls, episodes: Iterable[Any]) -> Self:
        """From mappings or objects with Minari's fields: `observations` (T + 1), `actions`, `rewards`, `terminations`
        and `truncations` (T). `action_masks` (T + 1) is optional.
        """
        return cls(episodes)

    @classmethod
    def collect(
        cls,
        policy: Any,
        env: gym.Env | VecEnv | str,
        n_episodes: int,
        seed: int | None = None,
        deterministic: bool = True,
        max_episode_steps: int = 100_000,
    ) -> Self:
        """Record a policy: anything with SB3's `predict`, or a function from one observation to an action.

        :param seed: seeds the env.
        :param max_episode_steps: an episode that lasts this long is recorded as truncated.
        """
        check_count("n_episodes", n_episodes)
        check_count("max_episode_steps", max_episode_steps)
        if isinstance(env, str):
            with closing(gym.make(env)) as made:
                return cls.collect(policy, made, n_episodes, seed, deterministic, max_episode_steps)
        return cls(play(policy, env, n_episodes, seed, deterministic, max_episode_steps))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote. Nothing in it is unpickled."""
        path = Path(path) if Path(path).is_file() else with_default_suffix(path, ".npz")
        try:
            arrays = npz.read_npz(path)
            if npz.VERSION_KEY not in arrays:
                raise ValueError(f"it is not a demonstrations file; its arrays are {sorted(arrays)}")
            return cls(npz.from_arrays(arrays))
        except ValueError as error:
            raise ValueError(f"Cannot read {path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file. A failure part-way leaves an earlier file at `path` whole."""
        with atomic_writer(path, ".npz") as file:
            np.savez_compressed(file, allow_pickle=False, **npz.to_arrays(self.episodes))

    def __getstate__(self) -> dict[str, np.ndarray]:
        # Inside a saved model, too, they are in the versioned format.
        return npz.to_arrays(self.episodes)

    def __setstate__(self, arrays: dict[str, np.ndarray]) -> None:
        self.episodes = list(map(read_episode, npz.from_arrays(arrays)))

    @property
    def n_transitions(self) -> int:
        return sum(map(len, self.episodes))

    @property
    def returns(self) -> np.ndarray:
        """The undiscounted return of each episode."""
        if self.episodes[0].rewards is None:
            raise ValueError("These demonstrations have no rewards, so they have no returns")
        return np.array([np.sum(episode.rewards) for episode in self.episodes])  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.episodes)

    def __eq__(self, other: object) -> bool:
        return self.episodes == other.episodes if isinstance(other, Demonstrations) else NotImplemented

    def __repr__(self) -> str:
        summary = "no rewards"
        if self.episodes[0].rewards is not None:
            returns = self.returns
            summary = f"return {returns.mean():.1f} (from {returns.min():.1f} to {returns.max():.1f})"
        return f"Demonstrations({len(self):,} episodes, {self.n_transitions:,} steps, {summary})"


def as_demonstrations(source: Any) -> Demonstrations:
    """Whatever a user may pass as `demonstrations=`."""
    if isinstance(source, Demonstrations):
        return source
    if isinstance(source, str | os.PathLike):
        return Demonstrations.load(source)
    if isinstance(source, Iterable):
        return Demonstrations(source)
    raise TypeError(
        f"demonstrations must be a Demonstrations, a path or a list of episodes, not {type(source).__name__}"
    )
