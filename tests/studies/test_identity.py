"""A kept run is reused only for the same code."""

import importlib
import sys
import threading
from importlib import metadata

import gymnasium as gym
import pytest
import torch as th
from joblib.externals.loky import get_reusable_executor

from sb3_ext import QLearning, compare
from sb3_ext.studies.identity import _release, identity
from sb3_ext.studies.workers import _retire_outdated_workers

SHORT = {"n_evaluations": 1, "n_eval_episodes": 1, "n_jobs": 1, "progress_bar": False}
STUDY = """
import functools
from dataclasses import dataclass
import gymnasium as gym
import own_settings
from sb3_ext import QLearning

@functools.cache
def pay():
    return 1.0

def unused():
    return "unused"

@dataclass
class Options:
    decay: float = 0.5

class Base(QLearning):
    patience = 3

class Agent(Base):
    @property
    def rates(self):
        from own_lazy import LAZY
        return [own_settings.RATE * Options().decay * LAZY for _ in range(2)]

class World(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 1, pay(), True, False, {}

def make():
    return gym.make("OwnWorld-v0")
"""


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Edits a user's files, and imports them afresh."""
    files = {"own_study": STUDY, "own_settings": "RATE = 0.25\nOTHER = 'other'", "own_lazy": "LAZY = 7"}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(gym.registry, "OwnWorld-v0", gym.envs.registration.EnvSpec("OwnWorld-v0", "own_study:World"))

    def edited(old="", new=""):
        assert any(old in text for text in files.values())
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        return importlib.import_module("own_study")

    yield edited
    for name in files:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("range(2)", "range(3)", "agent"),
        ("patience = 3", "patience = 4", "agent"),
        ("float = 0.5", "float = 0.6", "agent"),
        ("RATE = 0.25", "RATE = 0.5", "agent"),
        ("LAZY = 7", "LAZY = 8", "agent"),
        ("return 1.0", "return 2.0", "id function"),
        ("Discrete(2)", "Discrete(3)", "id function"),
        ('"unused"', '"edited"', ""),
        ("'other'", "'edited'", ""),
        ("class Base", "# A remark.\nclass Base", ""),
    ],
)
def test_an_edit_changes_what_reaches_it_and_nothing_else(old, new, changes, edited):
    def known(module):
        return {
            "agent": identity(module.Agent),
            "id": identity(gym.spec("OwnWorld-v0")),
            "function": identity(module.make),
        }

    before, after = known(edited()), known(edited(old, new))
    assert [name for name in before if before[name] != after[name]] == changes.split()


def test_workers_run_the_edited_code(edited, tmp_path, monkeypatch):
    for pay in (1.0, 20.0):
        edited("return 1.0", f"return {pay}")
        result = compare(["qlearning"], ["OwnWorld-v0"], 5, 3, tmp_path, **SHORT | {"n_jobs": 2})
        assert [curve.scores[-1] for curve in result.curves.values()] == [pay] * 3
    workers = get_reusable_executor(reuse=True)
    for kept in (True, False):
        _retire_outdated_workers()
        assert (get_reusable_executor(reuse=True) is workers) == kept
        monkeypatch.chdir(tmp_path)


def test_two_classes_of_one_name_stay_apart(tmp_path):
    def always(action):
        return type("Same", (QLearning,), {"predict": lambda self, *_, **__: ([action], None)})

    envs = {"cliff": lambda: gym.make("Grid/Cliff-v0", max_episode_steps=2)}
    result = compare({"up": always(0), "right": always(1)}, envs, 5, 1, tmp_path, **SHORT)
    assert [row.iqm for row in result.summary] == [-2, -200]


def test_a_new_version_or_an_edited_map_is_run_anew(tmp_path, monkeypatch):
    def score():
        envs = {"maze": lambda: gym.make("Grid/Custom-v0", map_file=path)}
        return compare(["valueiteration"], envs, 99, 1, tmp_path, **SHORT).summary[0].iqm

    (path := tmp_path / "maze.txt").write_text("S.G")
    first = score()
    path.write_text("S..G")
    assert score() == first - 1
    before = identity(QLearning)
    monkeypatch.setattr(metadata, "version", lambda _: "99.0")
    assert identity(QLearning) != before


def test_a_package_is_a_library_wherever_pip_put_it(tmp_path, monkeypatch):
    for name in ("targeted", "handmade"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    (record := tmp_path / "targeted-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: targeted\nVersion: 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    assert _release("targeted") is not None
    assert _release("handmade") is None


def test_what_the_runs_themselves_change_is_no_edit(tmp_path):
    class Counting(QLearning):
        n_runs, lock = 0, threading.Lock()

        def learn(self, *arguments):
            Counting.n_runs += 1
            return super().learn(*arguments)

    for n_seeds in (1, 2, 2):
        compare([Counting], ["Grid/Corners-v0"], 5, n_seeds, tmp_path, **SHORT)
        assert Counting.n_runs == n_seeds


def test_a_network_is_known_by_its_weights():
    def network(seed):
        th.manual_seed(seed)
        return th.nn.Sequential(th.nn.Linear(2, 2), th.nn.BatchNorm1d(2))

    assert identity(network(0)) == identity(network(0)) != identity(network(1))
