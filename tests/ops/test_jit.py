"""The cache of compiled code. Importing a module afresh is, to the cache, the same as a new process."""

import errno
import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core import caching

import tabular_envs
from sb3_ext.ops.jit import compiled

LOOP = """
import settings
from parts import scaled
from sb3_ext.ops.jit import compiled

@compiled
def loop(pair):
    return scaled(pair.first) + settings.OFFSET
"""
PARTS = """
from typing import NamedTuple
import numpy as np
from numba.extending import register_jitable
from sb3_ext.ops.jit import inlined

TABLE = np.array([2])
UNUSED = 0

class Pair(NamedTuple):
    first: int; second: int

@register_jitable
def shifted(x, shift=0):
    return x + shift

@inlined
def scaled(x):
    return shifted(x) * TABLE[0]
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the result of a user's three files, and whether it came from the cache."""
    for name, text in {"loop": LOOP, "parts": PARTS, "settings": "OFFSET = 100"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def run():
        try:
            loop = importlib.import_module("loop").loop
            return loop(sys.modules["parts"].Pair(first=3, second=4)), bool(loop.stats.cache_hits)
        finally:
            for name in ("loop", "parts", "settings"):
                del sys.modules[name]

    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_an_edit_in_another_file_recompiles_only_what_it_reaches(run, tmp_path):
    assert [run(), run()] == [(106, False), (106, True)]
    for file, old, new, expected in [
        ("parts", "UNUSED = 0", "UNUSED = 1  # A remark.\n", (106, True)),
        ("parts", "* TABLE", "+ TABLE", (105, False)),
        ("parts", "[2]", "[7]", (110, False)),
        ("parts", "x + shift", "-x + shift", (104, False)),
        ("parts", "shift=0", "shift=20", (124, False)),
        ("parts", "first: int; second: int", "second: int; first: int", (124, False)),
        ("settings", "100", "200", (224, False)),
    ]:
        edit(tmp_path / f"{file}.py", old, new)
        assert run() == expected, new
    assert run() == (224, True)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_heals(suffix, run, tmp_path):
    run()
    for damage in (
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"garbage",
        lambda data: data[:-30] + bytes(10) + data[-20:],
    ):
        (path,) = tmp_path.glob(f"__pycache__/loop.*.{suffix}")
        path.write_bytes(damage(path.read_bytes()))
        assert [run(), run()] == [(106, False), (106, True)]


def test_a_full_disk_neither_crashes_nor_leaves_old_code(run, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run()
    edit(tmp_path / "loop.py", "+ settings", "- settings")
    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", full)  # The new index now names the old data.
    assert [run(), run()] == [(-94, False)] * 2


def test_a_function_without_a_file_compiles():
    exec("def double(x): return 2 * x", scope := {})
    double = compiled(scope["double"])
    assert double(4) == 8
    assert double.stats.cache_path is None


def in_a_new_process(code, folder, *arguments, **environment):
    (folder / "script.py").write_text(code)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    command = [sys.executable, "script.py", *arguments]
    return subprocess.check_output(command, cwd=folder, env=inherited | environment, text=True).strip()


def test_closures_cached_by_different_processes_stay_apart(tmp_path):
    code = """
import sys
from tabular_envs.jit import jit

def make(factor):
    def power(x):
        return factor if x < 2 else factor * power(x - 1)

    power = jit(power)
    return jit(lambda x: power(x))

loops = [make(int(factor)) for factor in sys.argv[1:]]
print([loop(3) for loop in loops * 2], sum(len(loop.stats.cache_hits) for loop in loops))
"""
    results = [in_a_new_process(code, tmp_path, *factors) for factors in ("2", "3", "23")]
    cached = "[8, 27, 8, 27] 2"
    # Earlier versions of Numba may compile these recursive closures anew.
    last = [cached] if numba.version_info.short >= (0, 68) else [cached, "[8, 27, 8, 27] 0"]
    assert results[:2] == ["[8, 8] 0", "[27, 27] 0"]
    assert results[2] in last


def test_nothing_needs_to_be_writable(tmp_path):
    """Files stand where the folders would go, which stops root too."""
    source = Path(tabular_envs.__file__).parent
    shutil.copytree(source, tmp_path / "tabular_envs", ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in ("tabular_envs/__pycache__", "home"):
        (tmp_path / blocked).touch()
    code = """
import gymnasium as gym, tabular_envs
envs = gym.make_vec("Grid/Cliff-v0", 2)
envs.reset()
print(envs.step([0, 0])[1], tabular_envs.vector._step.stats.cache_path)
"""
    assert in_a_new_process(code, tmp_path, HOME=str(tmp_path / "home")) == "[-1. -1.] None"
