"""A full disk, a kill and a cap on memory, each for real in a child process."""

import multiprocessing
import os
import resource
import signal

import psutil
import pytest
from gymnasium import spaces

from helpers import quick
from sb3_ext import NPG, QLearning, Rainbow
from sb3_ext.common import checks
from toy_envs import Noise


def exit_code(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


@pytest.mark.parametrize("fault", ["full", "killed"])
@pytest.mark.parametrize("what", ["model", "buffer", "demonstrations"])
def test_a_save_that_dies_part_way_leaves_the_previous_file(what, fault, tmp_path):
    model, path = quick("DQfD", Noise()).learn(30), tmp_path / "saved.npz"
    save = {"model": model.save, "buffer": model.save_replay_buffer, "demonstrations": model.demonstrations.save}[what]
    save(path)
    before = path.read_bytes()

    def save_half():
        # Past this size a write fails as on a full disk or, with the signal's default action, ends the process.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN if fault == "full" else lambda *_: os.kill(os.getpid(), 9))
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
        with pytest.raises(OSError, match="too large"):
            save(path)

    assert exit_code(save_half) == (0 if fault == "full" else -signal.SIGKILL)
    assert path.read_bytes() == before
    assert fault == "killed" or list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(not psutil.LINUX, reason="the cap is read on Linux")
def test_under_a_cap_on_memory_large_things_are_refused_at_once():
    def attempts():
        cap = psutil.Process().memory_info().vms + 2**28
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for build in (
            lambda: Rainbow("MlpPolicy", Noise(), buffer_size=cap // 20),
            lambda: QLearning("TabularPolicy", Noise(spaces.Discrete(cap // 20))),
            lambda: NPG("MlpPolicy", Noise(), n_steps=cap // 20),
            lambda: NPG("MlpPolicy", Noise(), solver="exact", policy_kwargs={"net_arch": [200, 200]}),
        ):
            with pytest.raises(ValueError, match=r"but the memory is|at most 10,000"):
                build()

    assert exit_code(attempts) == 0


@pytest.mark.skipif(not psutil.LINUX, reason="the cap is read on Linux")
def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "CONTAINER_LIMIT", tmp_path / "memory.max")
    checks.CONTAINER_LIMIT.write_text("max\n")
    NPG("MlpPolicy", Noise(), solver="exact")
    checks.CONTAINER_LIMIT.write_text("100000000\n")
    with pytest.raises(ValueError, match=r"Fisher matrix needs 0\.2 GB, but the memory is 0\.1 GB"):
        NPG("MlpPolicy", Noise(), solver="exact")
