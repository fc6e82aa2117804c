"""The live viewer. It is a callback, so the agent learns by its own `learn`, in the compiled loop if it has one."""

import math
import time
from collections.abc import Callable
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, EveryNTimesteps

from sb3_ext.common import interrupts
from sb3_ext.pictures.agent_view import SHOWN, AgentView
from sb3_ext.pictures.commentary import Move, describe_change, describe_move, describe_update
from sb3_ext.pictures.dashboard import Curve, Dashboard
from sb3_ext.pictures.steady_scale import SteadyScale
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.planners import Planner
from tabular_envs import GridEnv
from tabular_envs.grid import Cell
from tabular_envs.rendering.canvas import Scene
from tabular_envs.rendering.heat_map import count_label
from tabular_envs.rendering.raster import pygame, rasterize
from tabular_envs.rendering.window import Window

#: Steps a second. Up to `SLOW`, the agent can be followed by eye.
SPEEDS, SLOW = (1, 3, 10, 30, 100, 300, 1e3, 1e4, 1e5, 1e6, math.inf), 30
FRAME_SECONDS, LARGEST_WINDOW = 1 / 15, (1280, 760)


class Viewer(EveryNTimesteps):
    """SB3 calls a callback between a step and its update. So it shows the step before, whose update is complete."""

    def __init__(self, model: Any, show: str, speed: float | None, paused: bool) -> None:
        super().__init__(1, ConvertCallback(self._on_look))
        self.agent, self.show, self.paused, self.plans = model, show, paused, isinstance(model, Planner)
        self.speed = speed or (3 if self.plans else 30 if isinstance(model, Learner) else 300)
        self.unit = "sweep" if self.plans else "step"
        self.curve = Curve("Largest change", "sweeps", True) if self.plans else Curve("Mean return", "steps")
        self.timestep, self.message, self.notes = model.num_timesteps, "", list[str]()
        self.state: int | None = None
        self.updated: int | None = None
        self._pending: Move | None = None
        self._last_episode = next(reversed(model.ep_info_buffer or ()), None)
        self._steps_asked, self._finished, self._rate, self._drawing_seconds = 0, False, 0.0, 0.0
        self._due = self._went_on = 0.0
        self._read_agent()
        self.view.overlay(show, tables=self.tables)  # Refuses what this agent does not have.
        self.scale = SteadyScale(self.view, self.tables)
        self.window = Window(type(model).__name__, resizable=True)
        self._first_size = self._dashboard(np.minimum(self.window.room(), LARGEST_WINDOW).tolist()).extent

    def run(self, length: int, callbacks: list[BaseCallback]) -> None:
        """Until the window is closed. After a run has ended, the user may begin another."""
        agent = self.agent
        while not self.window.closed:
            try:
                agent.learn(length, [*callbacks, self], reset_num_timesteps=False)
                done = self.plans and agent.converged
                message = "Converged." if done else "The run has ended. Space begins another."
            except ValueError as error:
                if not (self.plans and self.curve.changes):
                    raise
                done, message = True, str(error)  # Without a discount, a new wall can leave values with no bound.
            if not self.window.closed:
                self._look(None)
                self.paused, self._finished, self.message, self._steps_asked = self.paused or not done, done, message, 0
                self._attend()
                self.message = "" if self.message == message else self.message

    # Following the agent

    def _on_training_start(self) -> None:
        super()._on_training_start()
        self.last_time_trigger, self.n_steps, self._pending, self._finished = self.num_timesteps, 1, None, False
        if not self._went_on:
            self.state = self._env_state()
            self._attend()

    def _env_state(self) -> int | None:
        """That of the last env, since a learner's last update is for that one."""
        if self.plans or self.agent._last_obs is None:
            return None
        return self.view.world.state_of(self.agent.env, self.agent.n_envs - 1)

    def _on_look(self, *_: Any) -> bool:
        if self.window.closed:
            return False
        move, began = None, time.monotonic()
        if "rewards" in self.locals and (state := self._env_state()) is not None:
            action, reward, done = (np.ravel(self.locals[name])[-1].item() for name in ("actions", "rewards", "dones"))
            move = Move(self.num_timesteps, int(action), reward, done, state)
            if self._pending is None:
                self._pending = move
                return True
        learning_seconds, before = max(began - self._went_on, 1e-6), self.timestep
        self._look(move)
        self._drawing_seconds, n_steps = time.monotonic() - began, max(self.timestep - before, 1)
        self._attend()
        self._rate += 0.3 * (n_steps / max(time.monotonic() - began + learning_seconds, 1e-6) - self._rate)
        # Even a slow picture leaves the agent half of the time.
        seconds = max(FRAME_SECONDS, self._drawing_seconds)
        affordable = min(n_steps / learning_seconds * seconds, 8 * n_steps)
        self.n_steps = (
            1 if self.paused or self.speed <= SLOW else int(max(min(self.speed * 2 * seconds, affordable), 1))
        )
        self._due = self._went_on + max(self.n_steps, self.agent.n_envs) / self.speed
        return not self.window.closed

    def _read_agent(self) -> None:
        self.view = AgentView(self.agent)
        self.tables = self.view.learned()

    def _look(self, move: Move | None) -> None:
        """:param move: the step that the envs have taken and the agent has yet to learn from."""
        agent, before, earlier = self.agent, self.tables, self.timestep
        self._read_agent()
        self.timestep = agent.num_timesteps - (agent.n_envs if move else 0)
        last = self._pending if self._pending and self._pending.timestep == self.timestep else None
        self._pending, shown = move, last or move
        self.state = shown.state if shown else self._env_state()
        if last and isinstance(agent, Learner):
            self.notes, self.updated = describe_update(self.view, last)
        elif self.timestep > earlier:
            self.notes, self.updated = describe_change(self.view, before, self.tables)
        self.notes = [*(describe_move(self.view, last) if last else ()), *self.notes]
        if self.plans and self.timestep > earlier:
            self.curve.add(self.timestep, agent.history[-1])
        elif new := list(takewhile(lambda one: one is not self._last_episode, reversed(agent.ep_info_buffer or ()))):
            self._last_episode = new[0]
            self.curve.add(self.timestep, float(np.mean([episode["r"] for episode in new])), len(new))

    # The window

    @property
    def _is_slow(self) -> bool:
        return self.paused or self.speed <= SLOW

    def _dashboard(self, size: Any) -> Dashboard:
        epsilon = getattr(self.agent, "exploration_rate", 0)
        title = f"{type(self.agent).__name__}, {self.unit} {self.timestep:,}" + f", ε = {epsilon:.2f}" * bool(epsilon)
        overlay = self.view.overlay(self.show, title, self.scale.limits(self.tables, self.show), self.tables)
        return Dashboard(self.view.world.board_around(self.state if self._is_slow else None), overlay, size)

    def _draw(self) -> None:
        self.scene = self._describe()
        self.window.show(rasterize(self.scene))

    def _describe(self) -> Scene:
        pace = f"{count_label(self.speed)} {self.unit}{'s' * (self.speed != 1)} a second"
        if self.speed == math.inf or (self.speed > SLOW and not self.paused and self._rate < 0.5 * self.speed):
            pace = "full speed" + f", {count_label(self._rate)} {self.unit}s a second" * (
                not self.paused and self._rate > 2
            )
        heading = f"Paused ({pace})" if self.paused else pace[0].upper() + pace[1:]
        heading = "Waiting for a change" if self._finished else heading
        keys = {"Space": "pause, or go on", "→": f"take one {self.unit}", "↑ ↓": "faster, slower"}
        keys["Tab"] = "show " + ", ".join(name.replace("q_values", "Q") for name in SHOWN if name in self.tables)
        keys |= {"Click": "add or remove a wall"} if isinstance(self.view.env, GridEnv) else {}
        keys |= {"S": "save this picture", "Esc": "close"}
        self.dashboard = self._dashboard(self.window.size or self._first_size)
        marked = (self.state, self.updated) if self._is_slow else (self.state, None)
        return self.dashboard.scene(self.curve, heading, self.notes, self.message, keys, *marked)

    def _attend(self) -> None:
        """Draw, and obey the user, until it is time to learn on."""
        began = time.monotonic()
        self._draw()
        self._drawing_seconds += time.monotonic() - began
        while True:
            # One at a time, so that what is pressed after a step acts on that step's result.
            while not self._steps_asked and (event := self.window.next_event()) is not None:
                if (command := self._command(event)) is not None:
                    command()
                    if not self._steps_asked and not self.window.closed:
                        self._draw()
            going = not self.paused and not self._finished and time.monotonic() >= self._due
            if self.window.closed or self._steps_asked or going:
                break
            interrupts.checkpoint()
            time.sleep(0.005)
        self._steps_asked, self._went_on = 0, time.monotonic()

    def _command(self, event: Any) -> Callable[[], Any] | None:
        if event.type == pygame.MOUSEBUTTONDOWN and event.button == pygame.BUTTON_LEFT:
            return partial(self._toggle_wall, event.pos)
        if event.type == pygame.WINDOWSIZECHANGED:
            return lambda: None  # Every command is followed by a new picture.
        commands: dict[tuple[int, ...], Callable[[], Any]] = {
            (pygame.K_SPACE,): self._toggle_pause,
            (pygame.K_RIGHT, pygame.K_n, pygame.K_PERIOD): self._ask_for_step,
            (pygame.K_UP, pygame.K_PLUS, pygame.K_EQUALS, pygame.K_KP_PLUS): partial(self._change_speed, True),
            (pygame.K_DOWN, pygame.K_MINUS, pygame.K_KP_MINUS): partial(self._change_speed, False),
            (pygame.K_TAB,): self._next_overlay,
            (pygame.K_s,): self._save,
            (pygame.K_ESCAPE, pygame.K_q): self.window.close,
        }
        pressed = event.key if event.type == pygame.KEYDOWN else None
        return next((command for keys, command in commands.items() if pressed in keys), None)

    def _toggle_pause(self) -> None:
        self.paused, self.message = not self.paused, self.message * self._finished

    def _ask_for_step(self) -> None:
        self.paused, self._steps_asked, self.message = True, int(not self._finished), self.message * self._finished

    def _change_speed(self, faster: bool) -> None:
        others = [speed for speed in SPEEDS if (speed > self.speed if faster else speed < self.speed)] or [self.speed]
        self.speed, self._due = others[0 if faster else -1], 0.0

    def _next_overlay(self) -> None:
        names = [name for name in SHOWN if name in self.tables]
        self.show = names[(names.index(self.show) + 1) % len(names)]

    def _save(self) -> None:
        paths = (Path(f"{type(self.agent).__name__}-{number}.png") for number in count(1))
        path = next(path for path in paths if not path.exists())
        self.message = ""
        try:
            Image.fromarray(rasterize(self._describe())).save(path)
            self.message = f"Saved {path}"
        except OSError as error:
            self.message = f"Could not save: {error}"

    def _toggle_wall(self, point: tuple[int, int]) -> None:
        env, position = self.view.env, self.dashboard.picture.position_at(point)
        if position is None or not isinstance(env, GridEnv):
            return
        change = {"remove" if env.grid.cells[position] == Cell.WALL else "add": [position]}
        try:
            env.grid.with_walls(**change)  # An error in another process would end that process.
        except ValueError as error:
            self.message = f"That cell cannot be a wall. {error}."
            return
        if self._is_slow and "add" in change and env.grid.state(position) in (self.state, self._env_state()):
            self.message = "The agent is in that cell, or on its way in."
            return
        self.agent.env.env_method("set_walls", **change)
        self.curve.changes.append(self.timestep)
        self.message, self._finished = "", False
        self._read_agent()
