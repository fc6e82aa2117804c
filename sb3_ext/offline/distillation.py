"""Passing a cloned actor to an off-policy agent, whose networks are of another kind and must learn to act like it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.utils import polyak_update
from torch import nn

from sb3_ext.common.masks import choice_sizes
from sb3_ext.common.observations import join, select
from sb3_ext.data.collect import play
from sb3_ext.data.demonstrations import Demonstrations
from sb3_ext.data.transitions import Transitions
from sb3_ext.networks.modules import copy_of
from sb3_ext.networks.torch_network import as_tensors
from sb3_ext.networks.units import RETURN_SIZE, units_of
from sb3_ext.offline.logged_steps import chunks
from sb3_ext.ops.exploration import draw_epsilon_greedy
from sb3_ext.ops.returns import discounted_sums
from sb3_ext.replay.off_policy import prime_scales

N_UPDATES, BATCH, LEARNING_RATE, TAU = 2000, 128, 2e-3, 0.2
#: While the critic's steps are collected, the noise is drawn anew after this many.
NOISE_PERIOD = 50
#: Q-values imitate the clone as logits at this temperature, in units of the returns' size over `RETURN_SIZE`.
TEMPERATURE = 0.2


class _Teacher:
    """The clone, on the model's observations and in the units of the model's networks."""

    def __init__(self, clone: Any, model: Any) -> None:
        self.clone, self.model = clone, model
        self.use_masks, self.n_calls, self.noise = clone.use_masks, 0, 0.0

    def actions(self, raw: Any, masks: np.ndarray | None) -> np.ndarray:
        normalizer, found = self.clone.get_vec_normalize_env(), []
        seen = raw if normalizer is None else normalizer.normalize_obs(raw)
        for rows in chunks(len(next(iter(seen.values())) if isinstance(seen, dict) else seen)):
            found.append(
                self.clone.predict(select(seen, rows), None, None, True, None if masks is None else masks[rows])[0]
            )
        return np.concatenate(found)

    def predict(self, observations: Any, action_masks: np.ndarray | None) -> tuple[np.ndarray, None]:
        """With noise, from none to much, since a critic must see what other actions lead to."""
        normalizer, space = self.model.get_vec_normalize_env(), self.model.action_space
        actions = self.actions(
            observations if normalizer is None else normalizer.unnormalize_obs(observations), action_masks
        )
        self.noise = self.noise if self.n_calls % NOISE_PERIOD else np.random.random() ** 2
        self.n_calls += 1
        if isinstance(space, spaces.Box):
            noisy = np.random.normal(actions, self.noise * (space.high - space.low) / 2)
            return noisy.clip(space.low, space.high).astype(space.dtype), None
        preferred = np.eye(space.n, dtype=np.float32)[actions]
        return draw_epsilon_greedy(preferred, action_masks, self.noise, np.random.random(len(actions)))[0], None

    def collect(self, n_steps: int) -> Demonstrations:
        episodes, left = [], n_steps
        for episode in play(self, self.model.env, n_steps, None, max_episode_steps=n_steps):
            episodes.append(episode)
            if (left := left - len(episode.actions)) <= 0:
                break
        self.model._last_obs = None
        return Demonstrations(episodes)


@contextmanager
def _standardized(layers: nn.Sequential, run: Callable[[], Any]) -> Iterator[None]:
    """Meanwhile, the first layer reads its inputs in the scales that they have in `run`. Those are then folded in."""
    first, seen = layers[0], []
    with first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), th.no_grad():
        run()
    center, spread = seen[0].mean(0), seen[0].std(0, correction=0)
    gain = th.where(spread > 0, 1 / spread.maximum((seen[0] - center).abs().amax(0) / 5), 0)
    with first.register_forward_pre_hook(lambda _, inputs: (inputs[0] - center) * gain):
        yield
    with th.no_grad():
        first.bias.sub_(first.weight.mul_(gain) @ center)  # type: ignore[operator]


class _Lesson:
    """Imitation on every known state and, on the collected steps, TD learning of the clone's own Q."""

    def __init__(self, teacher: _Teacher, shown: Transitions, own: Transitions | None) -> None:
        self.model, self.own, self.is_dqn = teacher.model, own, isinstance(teacher.model, DQN)
        self.critic = self.model.q_net if self.is_dqn else self.model.critic
        both = [shown] if own is None else [shown, own]
        self.states = join([one.observations for one in both], np.concatenate)
        self.masks = None
        if any(one.masks is not None for one in both):
            legal = [
                np.ones((len(one.actions), self.model.action_space.n), bool) if one.masks is None else one.masks[:, 0]
                for one in both
            ]
            self.masks = np.concatenate(legal)
        self.labels, self.scale = (
            self._actions(teacher.actions(self.states, self.masks)),
            getattr(self.model, "value_scale", 1.0),
        )
        if own is not None:
            self.reached, rewards, discounts = own.reached, own.rewards, np.full(len(own.actions), self.model.gamma)
            discounts[own.ends[own.terminated]] = 0
            if (normalizer := self.model.get_vec_normalize_env()) is not None:
                rewards = normalizer.normalize_reward(rewards)
            returns = discounted_sums(rewards, np.isin(np.arange(len(rewards)), own.ends), float(self.model.gamma))
            self.scale = float(np.sqrt(np.mean(returns**2)) / RETURN_SIZE) or 1.0
            self.rewards, self.discounts = (
                self._tensor(one.astype(np.float32)[:, None]) for one in (rewards, discounts)
            )
            following = teacher.actions(self.reached, None if own.masks is None else own.masks[:, 1])
            self.taken, self.following = self._actions(own.actions), self._actions(following)

    def _tensor(self, array: np.ndarray) -> th.Tensor:
        return th.as_tensor(array, device=self.model.device)

    def _actions(self, actions: np.ndarray) -> th.Tensor:
        scaled = actions if self.is_dqn else self.model.policy.scale_action(actions).astype(np.float32)
        return self._tensor(scaled).reshape(len(actions), -1)

    def seen(self, raw: Any, rows: np.ndarray) -> Any:
        raw, normalizer = select(raw, rows), self.model.get_vec_normalize_env()
        return as_tensors(raw if normalizer is None else normalizer.normalize_obs(raw), self.model.device)

    def draw(self, size: int) -> tuple[np.ndarray, Any]:
        return (rows := np.random.randint(len(self.labels), size=size)), self.seen(self.states, rows)

    def q_values(self, critic: Any, observations: Any, actions: th.Tensor) -> th.Tensor:
        return critic(observations).gather(1, actions) if self.is_dqn else th.cat(critic(observations, actions), 1)

    def imitation_loss(self) -> th.Tensor:
        rows, observations = self.draw(BATCH)
        if not self.is_dqn:
            return (self.model.policy._predict(observations, deterministic=True) - self.labels[rows]).square().mean()
        logits = self.critic(observations) / (TEMPERATURE * self.scale)
        logits = logits if self.masks is None else logits.masked_fill(~self._tensor(self.masks[rows]), -th.inf)
        return nn.functional.cross_entropy(logits, self.labels[rows, 0])

    def critic_loss(self, target: Any) -> th.Tensor:
        assert self.own is not None
        rows = np.random.randint(len(self.taken), size=BATCH)
        with th.no_grad():
            following = self.q_values(target, self.seen(self.reached, rows), self.following[rows]).mean(1, True)
        q_values = self.q_values(self.critic, self.seen(self.own.observations, rows), self.taken[rows])
        return ((q_values - self.rewards[rows] - self.discounts[rows] * following) / self.scale).square().mean()

    def learn(self) -> None:
        model, (rows, sample) = self.model, self.draw(4096)
        stacks = (
            {}
            if self.is_dqn or self.own is None
            else {net: lambda: self.critic(sample, self.labels[rows]) for net in self.critic.q_networks}
        )
        first = self.critic.q_net if self.is_dqn else getattr(model.actor, "latent_pi", None) or model.actor.mu
        stacks[first] = lambda: model.policy._predict(sample, deterministic=True)
        plain = units_of(model.policy) is None and not list(
            (self.critic if self.is_dqn else model.actor).features_extractor.parameters()
        )
        with ExitStack() as stack:
            for layers, run in stacks.items() if plain else ():
                if isinstance(layers, nn.Sequential):
                    stack.enter_context(_standardized(layers, run))
            target, optimizer = copy_of(self.critic), th.optim.Adam(model.policy.parameters(), fused=True)
            for done in range(N_UPDATES):
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - done / N_UPDATES)
                optimizer.zero_grad()
                # A DQN has one network for both. It finds the values first, and in the end must act like the clone.
                weight = 30 ** (2 * done / N_UPDATES - 1) if self.is_dqn else 1
                (weight * self.imitation_loss() + (0 if self.own is None else self.critic_loss(target))).backward()
                optimizer.step()
                polyak_update(self.critic.parameters(), target.parameters(), TAU)


def _start_exploring(model: Any, lesson: _Lesson, std: np.ndarray) -> None:
    """Give SAC the clone's deviation, and the weight of entropy at which its critic would keep that."""
    with th.no_grad():
        if not model.use_sde:
            model.actor.log_std.weight.zero_()
            model.actor.log_std.bias.copy_(th.as_tensor(std).ravel().log())
        if model.ent_coef == "auto" and lesson.own is not None:
            rows, seen = lesson.draw(4096)
            actions, best = lesson.labels[rows], lesson.q_values(model.critic, seen, lesson.labels[rows])
            noise = th.randn_like(actions) * actions.new_tensor(std.ravel())
            costs: Any = sum(best - lesson.q_values(model.critic, seen, actions + sign * noise) for sign in (1, -1))
            model.log_ent_coef.fill_((costs.abs().mean() / std.size + 1e-6 * lesson.scale).log())


def _guard(model: Any, lesson: _Lesson, n_updates: int) -> None:
    """Add |Q|·imitation to the actor's loss (TD3+BC, Fujimoto & Gu 2021), fading over the model's next updates.

    An actor that is free at once runs to wherever its young critic errs.
    """
    last = model._n_updates + n_updates

    def add_imitation(*_: Any) -> None:
        if (left := (last - model._n_updates) / n_updates) > 0:
            rows, seen = lesson.draw(BATCH)
            with th.no_grad():
                size = lesson.q_values(model.critic, seen, lesson.labels[rows]).abs().mean()
            with th.enable_grad():
                (left**2 * size * lesson.imitation_loss()).backward()

    model.actor.optimizer.register_step_pre_hook(add_imitation)


def distil(clone: Any, model: Any, n_steps: int, std: np.ndarray | None, guarded_updates: int) -> None:
    """:param std: of Box actions, as a share of half their range."""
    if isinstance(model.action_space, spaces.MultiDiscrete):
        raise ValueError("warm_start hands a DQN only Discrete actions. Use DQfD for MultiDiscrete ones.")
    both = model.observation_space, model.action_space, clone.use_masks and bool(choice_sizes(model.action_space))
    teacher, shown = _Teacher(clone, model), Transitions.of(clone.demonstrations, *both)
    if (normalizer := model.get_vec_normalize_env()) is not None:
        shown.prime(normalizer)
    if getattr(model, "use_masks", False):
        shown.teach_masks(model)
    played = teacher.collect(n_steps) if n_steps else None
    if played is not None:
        room = model.replay_buffer.buffer_size * model.replay_buffer.n_envs
        if count := int(np.searchsorted(np.cumsum(list(map(len, played))), room, "right")):
            played[:count].fill(model)
    lesson = _Lesson(teacher, shown, None if played is None else Transitions.of(played, *both))
    if (units := units_of(model.policy)) is not None:
        prime_scales(model)
        for rows in chunks(len(lesson.labels)) if units.is_blank else ():
            states = select(lesson.states, rows)
            units.observe(states if normalizer is None else normalizer.normalize_obs(states))
    model.policy.set_training_mode(True)
    lesson.learn()
    model.policy.set_training_mode(False)
    if isinstance(model, SAC) and std is not None:
        _start_exploring(model, lesson, std)
    if guarded_updates and not lesson.is_dqn:
        _guard(model, lesson, guarded_updates)
    for name in ("q_net", "critic", "actor"):
        if hasattr(model, f"{name}_target"):
            getattr(model, f"{name}_target").load_state_dict(getattr(model, name).state_dict())
