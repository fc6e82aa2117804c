"""The live viewer, driven by posted events, and judged by what its window says."""

import math
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import pygame
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps

import sb3_ext
from sb3_ext import (
    ACER,
    REINFORCE,
    SARSA,
    DoubleDQN,
    GridVecEnv,
    MonteCarlo,
    PolicyIteration,
    QLearning,
    TDPrediction,
    ValueIteration,
    watch,
)
from sb3_ext.cli import main
from sb3_ext.pictures.dashboard import MAX_POINTS, Curve
from sb3_ext.pictures.viewer import Viewer
from tabular_envs.rendering.canvas import Text, text_width


class User:
    """Does one thing at each picture: presses a key, clicks on a cell, or waits for a text. Then closes the window."""

    def __init__(self):
        self.script, self.seen, self.viewer = [], [], None

    def will(self, *script):
        self.script = list(script)

    def look(self, viewer):
        self.viewer, self.texts = viewer, [shape for shape in viewer.scene.shapes if isinstance(shape, Text)]
        self.seen.append(" | ".join(text.text.strip() for text in self.texts))
        assert len(self.seen) < 300, (self.script, self.seen[-1])
        while self.script and isinstance(wish := self.script[0], str) and wish.startswith("see "):
            if wish[4:] not in self.seen[-1]:
                assert not viewer.paused and not viewer._finished, f"{wish}: {self.seen[-1]}"
                return
            self.script.pop(0)
        if isinstance(wish := self.script.pop(0) if self.script else "escape", str):
            pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=pygame.key.key_code(wish)))
        elif isinstance(wish, tuple):
            point = viewer.dashboard.picture.center(viewer.view.world.grid.state(wish))
            pygame.event.post(pygame.event.Event(pygame.MOUSEBUTTONDOWN, button=1, pos=tuple(point.astype(int))))
        else:
            wish()


@pytest.fixture
def user(monkeypatch, tmp_path):
    pygame.quit()
    monkeypatch.chdir(tmp_path)
    user, draw = User(), Viewer._draw

    def drawn(viewer):
        draw(viewer)
        if not pygame.event.peek((pygame.KEYDOWN, pygame.MOUSEBUTTONDOWN)):
            user.look(viewer)

    monkeypatch.setattr(Viewer, "_draw", drawn)
    monkeypatch.setattr("sb3_ext.pictures.viewer.FRAME_SECONDS", 0.005)
    yield user
    assert not user.script
    pygame.quit()


def corridor(**options):
    return gym.make("Grid/Custom-v0", **{"layout": "S.G", "mask_walls": True} | options)


def test_a_step_shows_the_numbers_of_its_update(user):
    model = QLearning("TabularPolicy", corridor(), 0.5, gamma=0.9, epsilon=0)
    model.learn(0).q_table = [[0, 2, 0, 0], [0, 4, 0, 1], [0] * 4]
    user.will(
        *("see QLearning, step 0", "see Paused", "right", "see step 1", "see Chose right, reward -1. Now in (0, 1)."),
        *("see Update of Q in (0, 0), right:", "see target = -1 + 0.9 × 4 = 2.6", "see = 2 + 0.5 × (2.6 − 2) | = 2.3"),
        *("see 2.30", "right", "see The episode ends.", "see target = -1 + 0.9 × 0 = -1", "see = 1.5"),
        "see Mean return: -2",
    )
    assert watch(model, paused=True) is model
    assert model.num_timesteps == 3 and user.viewer.window.closed


@pytest.mark.parametrize(
    ("agent", "options", "wishes"),
    [
        (MonteCarlo, {}, ["right", "see No update at this step."]),
        (TDPrediction, {}, ["right", "see Update of V in (0, 0):", "see target = -1 + 0.99 × 0 = -1"]),
        (SARSA, {"n_steps": 2}, ["right", "right", "see Update of Q in (0, 0), right: | target = -1.99 |"]),
    ],
)
def test_other_rules_are_not_shown_as_one_step_of_q_learning(agent, options, wishes, user):
    user.will(*wishes)
    watch(agent("TabularPolicy", corridor(layout="S..G"), **options), paused=True)


def test_watching_does_not_change_what_is_learned(user):
    watched, plain = (SARSA("TabularPolicy", "Grid/Cliff-v0", exploration_fraction=0.5, seed=3) for _ in range(2))
    user.will("right", "tab", "space", *["up"] * 7, "see The run has ended", "see step 5,000")
    watch(watched, 5000, paused=True)
    assert_array_equal(watched.q_table, plain.learn(5000).q_table)


def test_full_speed_is_the_compiled_loop(user):
    model, done = QLearning("TabularPolicy", "Grid/Cliff-v0", seed=0), []
    model._collect_step = lambda callback: done.append(1) or QLearning._collect_step(model, callback)
    user.will("see Full speed", "see The run has ended", "space", "see step 2,000,000")
    watch(model, 1_000_000, speed=math.inf)
    assert len(done) < 300 and user.viewer.curve.scores[-1] > -100


def test_a_planner_sweeps_and_plans_again_around_a_new_wall(user):
    model = ValueIteration("TabularPolicy", corridor(layout=["S.G", "..."]), gamma=1, method="synchronous")
    user.will(
        *("right", "see sweep 1", "see Values that changed: 5", "see from 0 to -1", "space", "see Converged"),
        *("see -2.00", (0, 1), "see -4.00", "see Converged", (0, 0), "see cannot be a wall", (0, 2), "see on a goal"),
    )
    assert_allclose(watch(model, speed=1000, paused=True).values[[0, 3, 4, 5]], [-4, -3, -2, -1])
    user.will("see Converged", (1, 1), "see gamma", (0, 1), "see Converged")  # For a while there is no way to the goal.
    assert watch(model, speed=1000).values[0] == -2


def test_a_learner_adapts_to_a_wall_in_every_env(user):
    envs = GridVecEnv("Grid/Custom-v0", 4, layout=["S#G", "..."])
    model = QLearning("TabularPolicy", envs, 0.5, gamma=1, seed=0)
    user.will("see The run has ended", "see -4.00", (0, 1), "space", "see step 8,000")
    assert watch(model, 4000, speed=math.inf).values[0] == pytest.approx(-2)


def test_no_wall_is_built_on_the_agent(user):
    user.will("right", (0, 1), "see The agent is in that cell")
    assert not watch(QLearning("TabularPolicy", corridor()), paused=True).env.get_attr("grid")[0].cells[0, 1]


def test_overlays_and_saving(user):
    Path("SARSA-1.png").write_text("mine")
    user.will("see | value |", "tab", "see | Q-value |", "tab", "see | visits |", "tab", "tab", "see | value |", "s")
    watch(SARSA("TabularPolicy", "Grid/Corners-v0"), paused=True)
    assert "Saved SARSA-2.png" in user.seen[-1] and Path("SARSA-1.png").read_text() == "mine"
    assert Image.open("SARSA-2.png").size == user.viewer.scene[:2]


@pytest.mark.parametrize(
    ("agent", "options"),
    [
        (DoubleDQN, {"learning_starts": 4}),
        (DQN, {"learning_starts": 4}),
        (PPO, {"n_steps": 8, "batch_size": 8, "n_epochs": 1}),
        (ACER, {"n_steps": 4}),
        (sb3_ext.PPO, {"n_steps": 8, "batch_size": 8, "n_epochs": 1}),
        (REINFORCE, {"n_episodes": 1, "baseline": "mean"}),
    ],
)
def test_deep_agents(agent, options, user):
    model = agent("MlpPolicy", corridor(layout=["S.", ".G"], observation="local", mask_walls=False), seed=0, **options)
    user.will("right", "see step 1", "see Chose", "space", "see The run has ended")
    watch(model, 40, speed=math.inf, paused=True)
    assert any("The largest change" in seen for seen in user.seen) and user.viewer.curve.steps


@pytest.mark.parametrize(
    "arguments",
    [
        "Taxi-v4 --agent qlearning",
        "Blackjack-v1 --agent doubledqn",
        "FrozenLake8x8-v1 --agent valueiteration",
        "Grid/Random-v0 --env-kwargs size=(3,400)",
        "Grid/MaximizationBias-v0 --agent doubleqlearning",
    ],
)
def test_the_command_and_all_of_its_window_fit_the_screen(arguments, user):
    user.will("right", "right", "see Keys")
    main(["show", *arguments.split()])
    scene = user.viewer.scene
    assert np.less(scene[:2], pygame.display.get_desktop_sizes()[0]).all()
    for text in user.texts:
        right = text.point[0] + (1 - text.anchor) * text_width(text.text) * text.size
        assert right <= scene.width and 0 < text.point[1] < scene.height
    assert ("Click" in user.seen[-1]) == arguments.startswith("Grid")


def test_the_command_passes_its_settings(user):
    main(["show", "Grid/Cliff-v0", "--agent", "sarsa epsilon=0.25", "--gamma", "0.5", "--seed", "7"])
    model = user.viewer.agent
    assert (type(model), model.epsilon, model.gamma, model.seed) == (SARSA, 0.25, 0.5, 7)


def test_a_users_callback_runs_and_its_walls_are_shown(user):
    model = QLearning("TabularPolicy", corridor(layout=["S#G", "..."]))
    opens = ConvertCallback(lambda *_: bool(model.env.env_method("set_walls", remove=[(0, 1)])))
    user.will("see The run has ended")
    watch(model, 50, EveryNTimesteps(30, opens), speed=math.inf)
    assert user.viewer.view.world.playable[1]


def test_the_window_closes_by_its_button_and_by_ctrl_c(user):
    user.will(lambda: pygame.event.post(pygame.event.Event(pygame.QUIT)))
    watch(PolicyIteration("TabularPolicy", "Grid/Cliff-v0"), paused=True)
    user.will(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        watch(PolicyIteration("TabularPolicy", "Grid/Cliff-v0"), paused=True)
    assert user.viewer.window.closed


@pytest.mark.parametrize(
    ("options", "message"),
    [({"speed": 0}, "speed"), ({"show": "visits"}, "no visits"), ({"total_timesteps": 0}, "total")],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        watch(ValueIteration("TabularPolicy", "Grid/Cliff-v0"), **options)


def test_a_long_curve_stays_short_and_true():
    curve = Curve("", "")
    for step in range(5000):
        curve.add(step, 7.0)
    assert len(curve.steps) <= MAX_POINTS and curve.steps[-1] == 4999 and set(curve.scores) == {7}
