"""Collecting whole episodes, without bias, from any number of envs."""

import numpy as np

from sb3_ext.policy_gradient.rollout import StepBuffer


class EpisodeQuota:
    """A rollout is the first `n_episodes` episodes to *start*, and at least one from each env.

    Taking the first to end would favour short ones. An env with no episode left to play idles until the others finish:
    a `VecEnv` must step it, but those steps are dropped, and the envs are reset before the next policy acts.
    """

    def __init__(self, buffer: StepBuffer, n_episodes: int, max_steps: int) -> None:
        self._buffer, self._max_steps = buffer, max_steps
        self.n_to_start = max(n_episodes, buffer.n_envs)
        #: By env, the step since which it has.
        self.playing: dict[int, int] = {}
        self.idling: dict[int, int] = {}

    def start(self) -> None:
        """In envs that were just reset."""
        n_playing, buffer = min(self.n_to_start, self._buffer.n_envs), self._buffer
        self.n_to_start -= n_playing
        self.playing = dict.fromkeys(range(n_playing), buffer.pos)
        self.idling = dict.fromkeys(range(n_playing, buffer.n_envs), buffer.pos)

    def count(self, dones: np.ndarray) -> None:
        now = self._buffer.pos
        for index, start in list(self.playing.items()):
            if dones[index] and self.n_to_start:
                self.n_to_start -= 1
                self.playing[index] = now
            elif dones[index] or now - start >= self._max_steps:
                self._buffer.cut([index])
                del self.playing[index]
                self.idling[index] = now
        for index, start in () if self.playing else self.idling.items():
            self._buffer.drop(index, start)
