"""Recorded episodes to learn from."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import compress
from typing import Any, Self

import gymnasium as gym
import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.checks import check_count
from sb3_ext.common.files import PathLike, atomic_writer, with_default_suffix
from sb3_ext.data.collect import play
from sb3_ext.data.episode import Episode, read_episode
from sb3_ext.data.filling import fill
from sb3_ext.data.formats import buffers, detect, minari, npz


def _layout(episode: Episode) -> dict[str, tuple[int, ...]]:
    return {name: array.shape[1:] for name, array in episode.arrays().items() if name != "probabilities"}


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
        and `truncations` (T). `action_masks`, or Minari's `infos["action_mask"]` (T + 1), and `probabilities` (T) are
        optional.
        """
        return cls(episodes)

    @classmethod
    def collect(
        cls,
        policy: Any,
        env: gym.Env | VecEnv | gym.vector.VectorEnv | str,
        n_episodes: int,
        seed: int | None = None,
        deterministic: bool = True,
        max_episode_steps: int = 100_000,
        use_masks: bool = True,
    ) -> Self:
        """Record a policy: anything with SB3's `predict`, or a function from one observation to an action.

        A function with an `action_masks` parameter is given the mask. For Discrete actions it may return
        `(action, probability)`; a model's probabilities are recorded by themselves.

        :param seed: seeds the env.
        :param max_episode_steps: an episode that lasts this long is recorded as truncated.
        :param use_masks: give the env's action masks to the policy, and record them.
        """
        check_count("n_episodes", n_episodes)
        check_count("max_episode_steps", max_episode_steps)
        if isinstance(env, str):
            with closing(gym.make(env)) as made:
                return cls.collect(policy, made, n_episodes, seed, deterministic, max_episode_steps, use_masks)
        return cls(play(policy, env, n_episodes, seed, deterministic, max_episode_steps, use_masks))

    @classmethod
    def load(
        cls,
        source: PathLike,
        max_episode_steps: int | None = None,
        columns: Mapping[str, str | Sequence[str] | None] | None = None,
    ) -> Self:
        """Read our npz, a Minari dataset's id or folder, imitation's npz or folder, Stable-Baselines 2's npz, D4RL's
        HDF5, or CSV. Nothing is unpickled or downloaded.

        :param max_episode_steps: the env's time limit, for sources that record a timeout as a termination, or not
            at all.
        :param columns: for CSV, the column or columns of each field, as in `dict(obs=["x", "v"], action="gear")`.
            Fields left out are found by their usual names, and None leaves one unread.
        """
        if max_episode_steps is not None:
            check_count("max_episode_steps", max_episode_steps)
        path = detect.locate(source)
        try:
            return cls(detect.read(path, max_episode_steps, columns)).with_time_limit(max_episode_steps)
        except (PermissionError, IsADirectoryError, ImportError, MemoryError):
            raise
        except Exception as error:  # HDF5, Arrow and Minari report damage with errors of every kind.
            cause = error if isinstance(error, ValueError | OSError) else f"it is damaged ({error!r})"
            raise ValueError(f"Cannot read {path}: {cause}") from error

    @classmethod
    def from_replay_buffer(cls, buffer: ReplayBuffer) -> Self:
        """From SB3's buffer or ours. An episode that is partly overwritten, or has not ended, is kept in part."""
        return cls(buffers.read(buffer))

    def fill(self, model: Any) -> None:
        """Add every step to the replay buffer of an off-policy model, ours or SB3's, as if it had taken them."""
        fill(model, self)

    def to_minari(self, dataset_id: str, env: gym.Env | str, **metadata: Any) -> Any:
        """Write a new local Minari dataset, and return it. Data that the env's spaces do not contain is refused.

        :param metadata: for `minari.create_dataset_from_buffers`; its `observation_space` replaces the env's.
        """
        if self.episodes[0].rewards is None:
            raise ValueError("Minari needs rewards, and these demonstrations have none")
        return minari.write(self.episodes, dataset_id, env, **metadata)

    def with_time_limit(self, max_episode_steps: int | None) -> Self:
        """The same episodes, but a "termination" after just this many steps is read as the timeout that it was."""
        if max_episode_steps is None:
            return self
        check_count("max_episode_steps", max_episode_steps)
        return self._of(one.as_timed_out() if len(one) == max_episode_steps > 1 else one for one in self.episodes)

    def filter(self, min_return: float = -np.inf, max_return: float = np.inf) -> Self:
        """The episodes whose return lies in a range, ends included."""
        returns = self.returns
        if not (kept := (min_return <= returns) & (returns <= max_return)).any():
            raise ValueError(f"No episode has a return from {min_return} to {max_return}, in {self}")
        return self._of(compress(self.episodes, kept))

    @classmethod
    def _of(cls, episodes: Iterable[Episode]) -> Self:
        """From episodes that are known to be sound and alike, without copying them."""
        demonstrations = cls.__new__(cls)
        demonstrations.episodes = list(episodes)
        return demonstrations if demonstrations.episodes else cls([])

    def __getitem__(self, index: int | slice) -> Any:
        """An `Episode` for an integer, and `Demonstrations` for a slice."""
        return self._of(self.episodes[index]) if isinstance(index, slice) else self.episodes[index]

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.episodes)

    def __add__(self, other: "Demonstrations") -> Self:
        return type(self)([*self, *other])

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file. A failure part-way leaves an earlier file at `path` whole."""
        if with_default_suffix(path, ".npz").suffix.lower() in (".csv", ".tsv", ".txt", ".hdf5", ".h5"):
            raise ValueError(f"save() writes the .npz format, and {path} is named as another")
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


def as_demonstrations(source: Any, max_episode_steps: int | None = None) -> Demonstrations:
    """Whatever a user may pass as `demonstrations=`. A path is loaded with the time limit."""
    if source is None:
        raise ValueError("This model needs demonstrations. Pass demonstrations= to its constructor or to load().")
    if isinstance(source, Demonstrations):
        return source
    if isinstance(source, str | os.PathLike):
        return Demonstrations.load(source, max_episode_steps)
    if hasattr(source, "iterate_episodes"):
        return Demonstrations(minari.read_dataset(source))
    if isinstance(source, Iterable):
        return Demonstrations(source)
    raise TypeError(
        f"demonstrations must be a Demonstrations, a path, a Minari dataset or episodes, not {type(source).__name__}"
    )
