"""Steps as they were collected, and the same steps in order of episode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictRolloutBufferSamples, RolloutBufferSamples

from sb3_ext.common.observations import apply, join, select
from sb3_ext.networks.network import Observations
from sb3_ext.networks.torch_network import as_tensors
from sb3_ext.ops.returns import generalized_advantages

ESTIMATES = "values", "log_probs", "advantages", "returns"


class Step(NamedTuple):
    """One step of every env, as `extra_columns` gets it."""

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    dones: np.ndarray
    infos: list[dict[str, Any]]


@dataclass
class Rollout:
    """`[N]` steps in scaled units. Each *stretch*, an unbroken piece of one episode, is contiguous.

    :param ends: true at the last step of each stretch.
    :param cuts: the steps at which a stretch ends though its episode did not terminate.
    :param cut_observations: the states that those steps reached.
    :param columns: `action_masks` if the env has them, and the user's own columns.
    :param edits: those of the buffer's estimates that the update must take as they stand.
    """

    observations: Observations
    actions: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray
    cuts: np.ndarray
    cut_observations: Observations | None
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    edits: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rewards)

    def masks(self, rows: Any = slice(None)) -> np.ndarray | None:
        return self.columns["action_masks"][rows] if "action_masks" in self.columns else None

    @classmethod
    def joined(cls, rollouts: Sequence["Rollout"]) -> "Rollout":
        offsets = np.cumsum([0, *map(len, rollouts)])
        reached = [one.cut_observations for one in rollouts if one.cut_observations is not None]
        return cls(
            join([one.observations for one in rollouts], np.concatenate),
            np.concatenate([one.actions for one in rollouts]),
            np.concatenate([one.rewards for one in rollouts]),
            np.concatenate([one.ends for one in rollouts]),
            np.concatenate([one.cuts + offset for one, offset in zip(rollouts, offsets, strict=False)]),
            join(reached, np.concatenate) if reached else None,
            join([one.columns for one in rollouts], np.concatenate),  # type: ignore[arg-type]
        )

    def part(self, steps: slice) -> "Rollout":
        """Some whole stretches."""
        inside = (steps.start <= self.cuts) & (self.cuts < steps.stop)
        reached = select(self.cut_observations, inside) if self.cut_observations is not None and inside.any() else None
        fields = select(self.observations, steps), self.actions[steps], self.rewards[steps], self.ends[steps]
        return Rollout(*fields, self.cuts[inside] - steps.start, reached, select(self.columns, steps))

    def stretches(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise([0, *(self.ends.nonzero()[0] + 1).tolist()])]


class _Samples(RolloutBufferSamples):
    """Has the extra columns as attributes too."""


class _DictSamples(DictRolloutBufferSamples):
    """Has the extra columns as attributes too."""


class StepBuffer(RolloutBuffer):
    """Takes any number of steps, at the cost of a list append each.

    From `on_rollout_end` on it has SB3's `[steps, n_envs, ...]` arrays in the env's units, and any extra columns.
    `values`, `log_probs`, `advantages` and `returns` are worked out when first read.

    A rollout that is filled through SB3's `add` instead is held, and read, by SB3's own code.
    """

    is_sb3s: bool
    #: The names that no extra column may have.
    TAKEN = frozenset([*ESTIMATES, *dir(RolloutBuffer), "action_masks", "distribution", "q_values", "pos", "full"])

    def __init__(self, buffer_size: int, observation_space: Any, action_space: Any, device: Any, n_envs: int) -> None:
        self.observation_space, self.action_space, self.n_envs = observation_space, action_space, n_envs
        self.obs_shape, self.action_dim = get_obs_shape(observation_space), get_action_dim(action_space)  # type: ignore[assignment]
        self.buffer_size, self.device, self._names = buffer_size, device, []  # type: ignore[var-annotated]
        self._sb3: Any = DictRolloutBuffer if isinstance(observation_space, spaces.Dict) else RolloutBuffer
        self.reset()

    def add(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_sb3s:
            self._sb3.reset(self)
            self.is_sb3s, self._names = True, ["observations", "actions", "rewards", "episode_starts"]
        self._sb3.add(self, *args, **kwargs)

    def _get_samples(self, *args: Any, **kwargs: Any) -> Any:
        return self._sb3._get_samples(self, *args, **kwargs)

    def reset(self) -> None:
        self.is_sb3s = False
        for name in (*ESTIMATES, *self._names):
            vars(self).pop(name, None)
        self._steps: list[dict[str, Any]] = []
        self._endings: dict[tuple[int, int], Any] = {}
        self._dropped: list[tuple[int, int, int]] = []
        self._as_estimated: dict[str, np.ndarray] = {}
        self._final_values: np.ndarray | None = None
        self.pos, self.full = 0, False

    def append(self, step: dict[str, Any], reached: Observations) -> None:
        self._steps.append(step)
        self._reached = reached
        self.pos += 1

    def end_stretch(self, env_index: int, cut_observation: Any | None) -> None:
        """End an env's stretch at the newest step: by termination, or else at `cut_observation`."""
        reached = None if cut_observation is None else apply(np.array, cut_observation)
        self._endings.setdefault((env_index, self.pos - 1), reached)

    def cut(self, env_indices: Any) -> None:
        """End these envs' stretches where they stand."""
        for index in env_indices if self._steps else ():
            self.end_stretch(index, select(self._reached, index))

    def drop(self, env_index: int, start: int) -> None:
        """Leave an env's steps, from `start` to the newest, out of the rollout."""
        self._dropped.append((env_index, start, self.pos))

    def finish(self, agent: Any) -> None:
        self._agent, self.gamma, self.gae_lambda = agent, agent.gamma, agent.gae_lambda
        self._names, shape = list(self._steps[0]), (self.pos, self.n_envs)
        columns: Any = {name: join([step[name] for step in self._steps]) for name in self._names}
        columns["observations"] = apply(
            lambda part: part.reshape(*shape, *part.shape[2:] or [1]), columns["observations"]
        )
        columns["actions"] = agent._actor.unscaled(columns["actions"].reshape(*shape, -1))
        columns["rewards"], columns["episode_starts"] = (
            columns["rewards"].astype(float),
            columns["episode_starts"].astype("f"),
        )
        vars(self).update(columns)
        self.buffer_size, self.full, self._steps = self.pos, True, []
        kept = np.ones((self.n_envs, self.pos), bool)
        for env_index, start, stop in self._dropped:
            kept[env_index, start:stop] = False
        #: Of the steps that count, in order of episode.
        self._places = kept.nonzero()[::-1]
        self.n_kept = len(self._places[0])
        rows = kept.cumsum().reshape(kept.shape) - 1
        self._ends = {int(rows[place]): reached for place, reached in self._endings.items() if kept[place]}

    def _observations(self) -> Observations:
        def shaped(part: np.ndarray, space: spaces.Space) -> np.ndarray:
            return part[self._places].reshape(-1, *space.shape or ())

        space: Any = self.observation_space
        if isinstance(self.observations, dict):
            return {key: shaped(part, space[key]) for key, part in self.observations.items()}
        return shaped(self.observations, space)

    def _scaled(self, name: str) -> np.ndarray:
        flat = np.reshape(getattr(self, name), self.rewards.shape)[self._places].astype(float)
        return flat + self._agent._actor.log_volume if name == "log_probs" else flat / self._agent.value_scale

    def edits(self, as_stored: bool) -> dict[str, np.ndarray]:
        """The estimates that a user's code has changed. With `as_stored`, all of them if any was ever read or set."""
        known = [name for name in ESTIMATES if name in vars(self)]
        changed = [
            name for name in known if not np.array_equal(vars(self)[name], self._as_estimated.get(name, ()), True)
        ]
        return {name: self._scaled(name) for name in (ESTIMATES if as_stored and known else changed)}

    def rollout(self) -> Rollout:
        places, scale, actions = self._places, self._agent.value_scale, self.actions[self._places]
        ends = np.zeros(len(actions), bool)
        ends[list(self._ends)] = True
        cuts = {row: reached for row, reached in self._ends.items() if reached is not None}
        return Rollout(
            self._observations(),
            actions[:, 0] if isinstance(self.action_space, spaces.Discrete) else self._agent._actor.scaled(actions),
            self.rewards[places] / scale,
            ends,
            np.array(list(cuts), np.int64),
            join(list(cuts.values())) if cuts else None,
            {name: vars(self)[name][places] for name in self._names[4:]},
        )

    def _keep(self, **estimates: np.ndarray) -> None:
        for name, flat in estimates.items():
            array = self._as_estimated[name] = np.zeros(self.rewards.shape, np.float32)
            array[self._places] = flat
            vars(self).setdefault(name, array.copy())

    def estimate(self) -> None:
        """Work out what depends on the weights, before they change."""
        if self._final_values is None and not self.is_sb3s:
            values, self._final_values, log_probs = self._agent._estimates(self.rollout())
            self._keep(values=values, log_probs=log_probs)

    def __getattr__(self, name: str) -> Any:
        if name not in ESTIMATES or not vars(self).get("full"):
            late = " Its arrays exist from on_rollout_end on." if not vars(self).get("full") else ""
            raise AttributeError(f"The rollout buffer has no {name}.{late}")
        self.estimate()
        if name not in vars(self):
            values, ends = self.values[self._places].astype(float), self.rollout().ends
            settings: Any = self._final_values, ends, self.gamma, self.gae_lambda
            advantages = generalized_advantages(self.rewards[self._places], values, *settings)
            self._keep(advantages=advantages, returns=advantages + values)
        return vars(self)[name]

    def compute_returns_and_advantage(self, last_values: Any = None, dones: Any = None) -> None:
        """From the present `rewards`, when they are next read. The buffer knows how each episode ended."""
        if self.is_sb3s:
            self._sb3.compute_returns_and_advantage(self, last_values, dones)
        for name in () if self.is_sb3s else ("advantages", "returns"):
            vars(self).pop(name, None)

    def get(self, batch_size: int | None = None, with_masks: bool = False) -> Iterator[Any]:  # type: ignore[override]
        """SB3's shuffled minibatches, with the extra columns as further attributes.

        :param with_masks: says that the caller applies `action_masks`, under which `old_log_prob` was taken.
        """
        if self.is_sb3s:
            yield from self._sb3.get(self, batch_size)
            return
        if "action_masks" in self._names and not with_masks:
            raise ValueError(
                "These actions were drawn under masks, which policy.evaluate_actions does not know. Call "
                "get(batch_size, with_masks=True) and apply each minibatch's action_masks, or pass use_masks=False."
            )
        order = np.random.permutation(len(self._places[0]))
        size, kind = batch_size or len(order), _DictSamples if isinstance(self.observations, dict) else _Samples
        for start in range(0, len(order), size):
            places = tuple(axis[order[start : start + size]] for axis in self._places)
            tensor: Callable[[Any], Any] = lambda array, at=places: as_tensors(select(array, at), self.device)  # type: ignore[misc]  # noqa: E731
            estimates = (tensor(getattr(self, name)) for name in ESTIMATES)
            samples = kind(tensor(self.observations), tensor(self.actions).float(), *estimates)
            vars(samples).update({name: tensor(getattr(self, name)) for name in self._names[4:]})
            yield samples
