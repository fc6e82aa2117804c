"""Recording demonstrations from the keyboard."""

import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_ext.common.files import PathLike, with_default_suffix
from sb3_ext.data.collect import play
from sb3_ext.data.demonstrations import Demonstrations
from sb3_ext.data.episode import Episode, read_episode
from sb3_ext.data.formats import npz
from sb3_ext.data.transitions import Transitions, allowed
from tabular_envs import GridEnv
from tabular_envs.rendering.raster import pygame
from tabular_envs.rendering.window import Window

#: The key map's entry for the action that is taken while no key is down. With it, the env runs in real time.
IDLE = "none"
_ARROWS = {"up": 0, "right": 1, "down": 2, "left": 3}
KEY_MAPS: dict[str, dict[str, Any]] = {
    "CartPole": {"left": 0, "right": 1},
    "MountainCar": {"left": 0, IDLE: 1, "right": 2},
    "Acrobot": {"left": 0, IDLE: 1, "right": 2},
    "Pendulum": {"left": -2, IDLE: 0, "right": 2},
    "LunarLander": {IDLE: 0, "left": 1, "up": 2, "right": 3},
    "CliffWalking": _ARROWS,
    "FrozenLake": {"left": 0, "down": 1, "right": 2, "up": 3},
    "Taxi": {"down": 0, "up": 1, "right": 2, "left": 3, "p": 4, "d": 5},
}


def _default_keys(env: gym.Env) -> dict[str, Any]:
    if isinstance(grid_env := env.unwrapped, GridEnv):
        return _ARROWS | ({"e": 4, "c": 5, "z": 6, "q": 7} if grid_env.grid.king_moves else {})
    if (name := env.spec.name.removesuffix("8x8") if env.spec else "") not in KEY_MAPS:
        raise ValueError(f"There is no built-in key map for {env}. Give one, such as left=0,right=2,{IDLE}=1")
    return KEY_MAPS[name]


def _as_action(key: str, value: Any, space: spaces.Space) -> Any:
    numbers = np.asarray(value, np.float64)
    if numbers.size == np.prod(space.shape or ()):
        action = numbers.reshape(space.shape or ()).astype(space.dtype)
        if space.contains(action) and np.allclose(action.ravel(), numbers.ravel()):
            return action[()]
    raise ValueError(f"The key {key!r} has the action {value}, which is not in {space}")


class _Quit(Exception):
    pass


class _Keyboard:
    """A policy that shows the env and asks the player."""

    def __init__(self, window: Window, keys: Mapping[str, Any], env: gym.Env, fps: float) -> None:
        pygame.display.init()
        self._window, self._env, self._seconds, self._actions = window, env, 1 / fps, {}
        for name, value in keys.items():
            try:
                code = None if name == IDLE else pygame.key.key_code(name)
            except ValueError:
                raise ValueError(f"There is no key called {name!r}") from None
            self._actions[code] = _as_action(name, value, env.action_space)
        self.real_time = None in self._actions
        self._held: list[int] = []

    def predict(self, _: Any, episode_start: np.ndarray, action_masks: np.ndarray | None) -> tuple[np.ndarray, None]:
        """In real time, the newest key that is down or was tapped. Otherwise, and at first, the next key pressed."""
        frame: Any = self._env.render()
        self._window.show(frame, self._seconds if self.real_time else 0)
        while not self._window.closed:
            tapped = None
            while tapped is None and (event := pygame.event.poll()):
                if event.type == pygame.WINDOWCLOSE or (event.type == pygame.KEYDOWN and event.key == pygame.K_ESCAPE):
                    raise _Quit
                if event.type == pygame.KEYDOWN and event.key in self._actions:
                    self._held.append(tapped := event.key)
                elif event.type == pygame.KEYUP:
                    self._held = [key for key in self._held if key != event.key]
                elif event.type == pygame.WINDOWEXPOSED:
                    self._window.show(frame)
            if tapped is not None or (self.real_time and not episode_start[0]):
                actions = np.array([self._actions[self._held[-1] if self._held else None]])
                if action_masks is None or allowed(action_masks, actions, self._env.action_space)[0]:
                    return actions, None
            pygame.time.wait(5)
        raise _Quit


def _existing(path: Path, env: gym.Env) -> list[Any]:
    if not path.exists():
        return []
    demonstrations = Demonstrations.load(path)
    if path.suffix != ".npz" or npz.VERSION_KEY not in npz.read_npz(path, unused=["infos"]):
        raise ValueError(f"{path} is in another program's format, so it cannot be added to. Choose a new file.")
    Transitions.of(demonstrations, env.observation_space, env.action_space, use_masks=False)
    return demonstrations.episodes


def _masked_alike(episodes: list[Episode]) -> list[Episode]:
    """If some have masks, the others get ones that allow everything."""
    if not (shapes := [one.action_masks.shape[1:] for one in episodes if one.action_masks is not None]):
        return episodes
    return [
        replace(one, action_masks=np.ones((len(one) + 1, *shapes[0]), bool)) if one.action_masks is None else one
        for one in episodes
    ]


def record(
    env: gym.Env,
    path: PathLike,
    keys: Mapping[str, Any] | None = None,
    n_episodes: int | None = None,
    seed: int | None = None,
    fps: float | None = None,
    use_masks: bool = True,
) -> int:
    """Play `env`, made with `render_mode="rgb_array"`, until Esc. Returns how many episodes were added to `path`.

    The file is rewritten atomically after each episode. An unfinished episode is not kept.

    :param keys: from pygame's key names, and `"none"`, to actions.
    :param use_masks: ignore the keys of illegal actions, and record the masks.
    """
    if env.render_mode != "rgb_array":
        raise ValueError('Recording needs an env made with render_mode="rgb_array"')
    path, n_added = with_default_suffix(path, ".npz"), 0
    if path.suffix != ".npz":
        raise ValueError(f"Recordings are saved as .npz, not as {path.suffix}")
    _existing(path, env)
    keys = keys or _default_keys(env)
    with (
        closing(Window(f"{', '.join(key for key in keys if key != IDLE)} to play; Esc to stop")) as window,
        suppress(_Quit),
    ):
        keyboard = _Keyboard(window, keys, env, fps or env.metadata.get("render_fps", 30))
        for episode in play(
            keyboard, env, sys.maxsize if n_episodes is None else n_episodes, seed, use_masks=use_masks
        ):
            # Read again each time, in case another program has added to the file.
            recorded = Demonstrations(_masked_alike([*_existing(path, env), read_episode(episode)]))
            recorded.save(path)
            n_added += 1
            print(f"Saved episode {len(recorded)} to {path}, with a return of {sum(episode.rewards):g}", flush=True)
    return n_added
