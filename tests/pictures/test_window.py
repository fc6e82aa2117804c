import os
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pygame
import pytest

from sb3_ext import LearningAnimation, QLearning
from sb3_ext.cli import main
from tabular_envs.rendering.window import Window

GRID = "Grid/Corners-v0"


@pytest.fixture(autouse=True)
def fresh_display():
    pygame.quit()
    yield
    pygame.quit()


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does the environment name the display")
@pytest.mark.parametrize("driver", [None, "x11"])
def test_no_display_is_an_error_that_names_the_way_out(driver, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    if driver:
        monkeypatch.setenv("SDL_VIDEODRIVER", driver)
    for command in ("show", "record"):
        with pytest.raises(SystemExit, match=r"no display.* -o "):
            main([command, GRID])
    with pytest.raises(ValueError, match="no display"):
        gym.make(GRID, render_mode="human").reset()
    with pytest.raises(ValueError, match="no display"):
        QLearning("TabularPolicy", GRID).learn(10, LearningAnimation())
    main(["show", GRID, "-o", "sweeps.gif"])
    assert os.listdir() == ["sweeps.gif"]


def test_sigterm_ends_a_program_with_a_window():
    code = (
        "import gymnasium as gym, signal, tabular_envs;"
        f"gym.make({GRID!r}, render_mode='human').reset(); signal.raise_signal(signal.SIGTERM)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGTERM


def test_escape_closes_its_own_window_and_the_program_still_gets_its_keys():
    envs = [gym.make(GRID, render_mode="human") for _ in range(2)]
    for env in envs:
        env.reset()
    windows = [env.unwrapped._window for env in envs]
    keys = [(pygame.KEYDOWN, pygame.K_a), (pygame.KEYUP, pygame.K_a), (pygame.KEYDOWN, pygame.K_ESCAPE)]
    for kind, key in keys:
        pygame.event.post(pygame.event.Event(kind, key=key, window=windows[1]._window))
    for env in envs:
        env.step(0)
    assert [window.closed for window in windows] == [False, True]
    assert [(event.type, event.key) for event in pygame.event.get() if hasattr(event, "key")] == keys


@pytest.mark.parametrize("shape", [(3000, 1500), (1, 9000)])
def test_a_large_frame_is_shrunk_to_the_screen(shape):
    frame = np.zeros((*shape, 3), np.uint8)
    frame[:, shape[1] // 2 :] = 255
    (window := Window("large")).show(frame)
    shown = pygame.surfarray.array3d(window._window.get_surface())
    assert np.less(shown.shape[:2], pygame.display.get_desktop_sizes()[0]).all()
    assert shown.mean() == pytest.approx(127.5, abs=3)
