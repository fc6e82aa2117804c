"""`compare`, `sb3-ext compare` and the statistics behind their table."""

import csv
import itertools
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from stable_baselines3 import A2C
from stable_baselines3.common.utils import LinearSchedule

import picky
from sb3_ext import Comparison, Demonstrations, QLearning, compare
from sb3_ext.cli import main
from sb3_ext.studies.comparison import interquartile_mean
from sb3_ext.studies.runs import Curve, Run

CLIFF = "Grid/Cliff-v0"
SHORT = {"n_evaluations": 2, "n_eval_episodes": 2, "n_jobs": 1, "progress_bar": False}


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def kept(folder):
    return {path.name: path.stat().st_mtime_ns for path in (folder / "runs").iterdir()}


def test_the_interval_is_that_of_every_possible_resample():
    scores = np.array([3.0, 100, 4, -50, 8])
    center, low, high = interquartile_mean(scores)
    means = np.sort(list(itertools.product(scores, repeat=5)))[:, 1:4].mean(1)
    assert center == 5
    assert np.quantile(means, 0.015) <= low <= np.quantile(means, 0.035)
    assert np.quantile(means, 0.965) <= high <= np.quantile(means, 0.985)
    assert np.isnan(interquartile_mean(scores[:1])[1])


def test_agents_of_every_library_and_kind(tmp_path):
    Demonstrations.collect(lambda _: 0, gym.make(CLIFF, max_episode_steps=3), 2).save(tmp_path / "demos.npz")
    agents = [
        "ValueIteration",
        QLearning,
        A2C,
        ("trpo", {"n_steps": 32, "batch_size": 32}),
        ("RecurrentPPO", {"n_steps": 32, "batch_size": 32, "n_epochs": 1}),
        ("bc", {"demonstrations": tmp_path / "demos.npz"}),
    ]
    result = compare(agents, {"cliff": lambda: gym.make(CLIFF, max_episode_steps=15)}, 64, 2, tmp_path, **SHORT)
    summary = rows_of(tmp_path / "summary.csv")
    assert [row["agent"] for row in summary] == ["ValueIteration", "QLearning", "A2C", "TRPO", "RecurrentPPO", "BC"]
    assert [float(summary[0][key]) for key in ("n_runs", "iqm", "low", "high")] == [2, -13, -13, -13]
    assert result.curves["cliff", "QLearning", 1].steps == [0, 32, 64]
    assert len(rows_of(tmp_path / "curves.csv")) == sum(len(curve.steps) for curve in result.curves.values())
    assert "-13 to -13" in str(result)
    assert Image.open(tmp_path / "curves.png").width == 1100


def test_a_study_resumes_and_never_mistakes_another_runs_result(tmp_path):
    def study(rate, seeds, slip=0.0):
        agents = {"q": ("qlearning", {"learning_rate": lambda _: rate})}
        envs = {"grid": lambda: gym.make("Grid/Random-v0", slip=slip, max_episode_steps=20)}
        return compare(agents, envs, 50, seeds, tmp_path, **SHORT)

    first, files = study(0.5, 1), kept(tmp_path)
    assert first.curves.items() <= study(0.5, 2).curves.items()
    assert files.items() < kept(tmp_path).items()
    study(0.1, 1)
    study(0.5, 1, slip=0.1)
    assert len(kept(tmp_path)) == 4


def test_a_fingerprint_is_the_same_in_every_process():
    code = (
        "import gymnasium as gym, torch; from sb3_ext import NPG; from sb3_ext.studies.runs import Run;"
        "from stable_baselines3.common.utils import LinearSchedule;"
        "arguments = {'learning_rate': LinearSchedule(1, 0, 1), 'policy_kwargs': {'activation_fn': torch.nn.ELU}};"
        "mark = Run(NPG, arguments, gym.spec('CartPole-v1'), 0, 1, 1, 1).fingerprint()"
    )
    exec(code, scope := {})
    assert subprocess.check_output([sys.executable, "-c", f"{code}; print(mark)"], text=True).strip() == scope["mark"]
    other = scope["arguments"] | {"learning_rate": LinearSchedule(1, 0, 0.5)}
    assert Run(scope["NPG"], other, gym.spec("CartPole-v1"), 0, 1, 1, 1).fingerprint() != scope["mark"]


def test_an_interrupted_study_keeps_what_finished(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(["qlearning"], [CLIFF, interrupt], 50, 2, tmp_path, **SHORT)
    assert len(kept(tmp_path)) == 2


def test_an_error_or_a_killed_process_loses_no_other_run(tmp_path):
    envs = {"killed": lambda: os._exit(3), "unfit": "CartPole-v1", "fine": CLIFF}
    with pytest.warns(match="2 of 3 runs failed"):
        result = compare(["qlearning"], envs, 50, 1, tmp_path, **SHORT | {"n_jobs": 2})
    assert list(result.curves) == [("fine", "QLearning", 0)]
    assert "TerminatedWorkerError" in result.failures["killed", "QLearning", 0]
    assert "Failed: QLearning on unfit, seed 0: ValueError" in str(result)


def test_an_env_without_a_time_limit_is_evaluated(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_ext.studies.runs.MAX_EPISODE_STEPS", 30)
    assert compare("sarsa", "CliffWalking-v1", 5, 1, tmp_path, **SHORT).curves.popitem()[1].scores[0] == -30


def test_labels_stay_text(tmp_path):
    result = Comparison({("$\\oops$", name, 0): Curve([0, 1], [0, 1], [-1, -2]) for name in ("=1+1", "_[red]$^$")}, {})
    result.save_summary(tmp_path / "summary")
    assert rows_of(tmp_path / "summary.csv")[0].items() >= {"agent": "'=1+1", "iqm": "-2.0"}.items()
    assert "_[red]$^$" in str(result)
    assert len(result.plot(tmp_path / "curves").legends[0].get_texts()) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agents": ["npq"]}, "no agent named 'npq'.*npg"),
        ({"agents": ["npg", "NPG"]}, "different labels"),
        ({"agents": [3]}, "An agent is a name"),
        ({"envs": []}, "Expected envs"),
        ({"envs": [gym.make(CLIFF)]}, "An env is an id"),
        ({"seeds": 0}, "number of seeds"),
        ({"total_timesteps": 0}, "total_timesteps"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"ray_address": "local"}, "running cluster"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(change, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        compare(**{"agents": ["sarsa"], "envs": [CLIFF], "total_timesteps": 9, "folder": tmp_path} | change)


def test_the_command(tmp_path, capsys):
    agents = ["--agents", "valueiteration", "sarsa gamma=0.9"]
    main(["compare", *agents, *f"--envs {CLIFF} -n 50 --seeds 1 --episodes 1 --jobs 1 -o".split(), str(tmp_path)])
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:3]] == ["valueiteration", "sarsa"]
    assert rows_of(tmp_path / "summary.csv")[1]["agent"] == "sarsa gamma=0.9"


@pytest.fixture
def ray_address(monkeypatch):
    """A real cluster on loopback, with no dashboard and no usage reports; see also conftest.py."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # Short, since it holds Unix sockets.
        # Without this file Ray asks the clouds' metadata services where it runs, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        options = (
            f"start --head --block --node-ip-address 127.0.0.1 --port {port} --include-dashboard false "
            f"--disable-usage-stats --num-cpus 2 --num-gpus 0 --object-store-memory 100000000 --temp-dir {home}"
        )
        command = [sys.executable, "-um", "ray.scripts.scripts", *options.split()]
        environment = os.environ | {"HOME": home}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as head:
            try:
                assert any("Ray runtime started" in line for line in head.stdout)
                yield f"127.0.0.1:{port}"
            finally:
                for process in [head, *psutil.Process(head.pid).children(recursive=True)]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()


def test_a_ray_cluster_gives_the_local_results(ray_address, tmp_path):
    def env():
        (tmp_path / f"in_ray_{'RAY_RAYLET_PID' in os.environ}").touch()
        return gym.make(CLIFF)

    def late():
        """Finishes only once the other runs are on disk, as they must be while the study is still going."""
        deadline = time.monotonic() + 60
        while len(list((tmp_path / "ray" / "runs").glob("*.json"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return gym.make(CLIFF)

    options = SHORT | {"n_jobs": -1, "ray_address": ray_address}
    remote = compare(["qlearning"], [env, late], 3000, 2, tmp_path / "ray", **options)
    assert [path.name for path in tmp_path.glob("in_ray*")] == ["in_ray_True"]
    assert not remote.failures
    for key, curve in compare(["qlearning"], [env], 3000, 2, tmp_path / "local", **SHORT).curves.items():
        assert_allclose(remote.curves[key].scores, curve.scores)


def test_every_agent_that_knows_masks_is_scored_under_them(tmp_path):
    agents = {"DQN": ("doubledqn", {"learning_starts": 20}), "NPG": ("npg", {"n_steps": 30})}
    envs = [f"Lottery-{source}-v0" for source in picky.SOURCES]
    result = compare(agents, envs, 60, 1, tmp_path, n_evaluations=2, n_eval_episodes=3, n_jobs=1, progress_bar=False)
    assert (result.failures, len(result.curves)) == ({}, 6)
