"""`sb3-ext train`, `enjoy` and `show`."""

import gc
import os
import random
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import optuna
import pytest
import torch as th
from PIL import Image
from stable_baselines3.common.env_util import make_vec_env

import picky
from sb3_ext import ACER, NPG, SARSA, DoubleDQN, DQfD, Rainbow, ValueIteration, plot_policy
from sb3_ext.cli import main
from sb3_ext.studies.names import agents_of
from scripted import demonstrations


def in_process(function, folder):
    paths = [str(Path(__file__).parent), *sys.path]
    code = f"import sys; sys.path[:0] = {paths!r}; import test_commands; test_commands.{function}()"
    result = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-3000:]
    return result.stdout


def options_for(name, agent):
    tabular = "TabularPolicy" in agent.policy_aliases
    small = {"dqfd": "pretrain_steps:2", "a3c": "n_workers:1 start_method:'fork'"}.get(name)
    options = ["--algo", name, "--env", "Grid/Cliff-v0" if tabular else "CartPole-v1"]
    data = ["--demonstrations", "it's: a file.npz"] if name in ("dqfd", "bc", "offlinedqn") else []
    return options, [*data, *(["-params", *small.split()] if small else []), "-n", "60", "--eval-episodes", "1"]


def train_enjoy_and_tune_everything():
    from sb3_ext.zoo.commands import AGENTS

    demonstrations("CartPole-v1", n_episodes=1).save("it's: a file.npz")
    for name, agent in AGENTS.items():
        gc.freeze()  # The Zoo collects garbage after each trial.
        which, how = options_for(name, agent)
        main(["train", *which, *how, "--eval-freq", "50"])
        main(["enjoy", *which, "-n", "5", "--no-render"])
        main(["train", *which, *how, "--eval-freq", "-1", "-i", str(next(Path("logs", name).glob("*/*-v?.zip")))])
        main(
            [
                "train",
                *which,
                *how,
                *["-optimize", "--n-trials", "1", "--no-optim-plots", "--n-evaluations", "1", "--seed", "0"],
            ]
        )


def test_every_agent_trains_plays_resumes_and_tunes(tmp_path):
    output = in_process("train_enjoy_and_tune_everything", tmp_path)
    assert len(list(tmp_path.glob("logs/*/*_2/*-v?.zip"))) == output.count("Best trial") == len(agents_of("sb3_ext"))


def build_every_entry():
    import yaml

    from sb3_ext import zoo
    from sb3_ext.tabular.known_envs import recognize
    from sb3_ext.zoo.commands import Manager, settings_file

    def check(manager, model):
        assert model.observation_space is not None
        print("built", manager.algo, manager.env_name)
        if manager.algo == "qlearning":
            assert recognize(model.env) is not None

    Manager.learn, Manager.save_trained_model = check, lambda *_: None
    zoo.train(["--algo", "qlearning", "--env", "FrozenLake-v1"])
    for name in ("rainbow", "retrace", "npg", "reinforce", "acer"):
        for env_id, settings in yaml.safe_load(settings_file(name).read_text("utf-8")).items():
            # Box2D, MuJoCo and Atari are not among the tests' dependencies, so another env stands in.
            light = env_id.startswith(("Acrobot", "CartPole", "MinAtar", "MountainCar", "Pendulum"))
            if env_id != "atari":
                env_id = env_id if light else "CartPole-v1"
                Path("one.yml").write_text(yaml.dump({env_id: settings}))
                zoo.train(f"--algo {name} --env {env_id} -conf one.yml --eval-freq -1".split())


def test_every_tuned_entry_builds_its_agent(tmp_path):
    assert "built rainbow MinAtar-Breakout-v1" in in_process("build_every_entry", tmp_path)


def global_state():
    limits = [vars(module).get("TimeLimit") for module in (gym.wrappers, gym.wrappers.common, gym.envs.registration)]
    generators = random.getstate(), np.random.get_state()[1].tolist(), th.get_rng_state().tolist()
    return limits, hasattr(np, "bool8"), generators, th.get_num_threads(), list(sys.argv), dict(os.environ)


def test_enjoy_builds_no_buffer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demos, sizes = demonstrations("CartPole-v1", n_episodes=1), []
    for agent, options in [(Rainbow, {}), (ACER, {}), (DQfD, {"demonstrations": demos})]:
        name, envs = agent.__name__.lower(), make_vec_env("CartPole-v1", 2)
        agent("MlpPolicy", envs, **options).save(f"logs/{name}/CartPole-v1_1/CartPole-v1.zip")

        def predict(model, *arguments, original=agent.predict, **keywords):
            sizes.append(len(model.replay_buffer.actions))
            return original(model, *arguments, **keywords)

        monkeypatch.setattr(agent, "predict", predict)
        main(f"enjoy --algo {name} --env CartPole-v1 -n 1 --no-render".split())
    assert len(sizes) == 3
    assert max(sizes) < 10


def test_an_env_is_named_with_its_module_and_a_wrong_id_is_explained(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own_lake.py").write_text("import gymnasium as g; g.register('OwnLake-v0', 'gymnasium.envs.toy_text:TaxiEnv')")
    main("train --algo valueiteration --env own_lake:OwnLake-v0 --eval-freq -1".split())
    main("enjoy --algo valueiteration --env own_lake:OwnLake-v0 -n 30 --no-render".split())
    del gym.registry["OwnLake-v0"]
    assert "Episode Reward" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="doesn't exist"):
        main("enjoy --algo valueiteration --env OwnLake-v0 --no-render".split())


def test_show_draws_what_an_agent_learned(tmp_path):
    main(
        [
            "show",
            "Grid/Cliff-v0",
            "--agent",
            "sarsa epsilon=0.3",
            "-n",
            "900",
            "--seed",
            "4",
            "-o",
            str(tmp_path / "a.png"),
        ]
    )
    model = SARSA("TabularPolicy", "Grid/Cliff-v0", epsilon=0.3, seed=4).learn(900)
    assert np.array_equal(Image.open(tmp_path / "a.png"), plot_policy(model))


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
    assert capsys.readouterr().out == f"sb3-ext {project['version']}\n"


def search():
    before = global_state()
    command = "train --algo sarsa --env Grid/Cliff-v0 -n 300 --storage study.log --study-name shared --eval-episodes 1"
    main(f"{command} -optimize --n-trials 3 --no-optim-plots".split())
    main(f"{command} --trial-id 1 --uuid --num-threads 2".split())
    assert global_state() == before
    assert "sarsa" not in sys.modules["rl_zoo3"].ALGOS


def test_two_workers_share_one_study_and_leave_their_processes_as_they_were(tmp_path):
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(in_process, ["search"] * 2, [tmp_path] * 2))
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(tmp_path / "study.log")))
    trials = optuna.load_study(study_name="shared", storage=storage).trials
    assert len({trial.params["one_minus_gamma"] for trial in trials}) == 6
    assert all(f"('gamma', {1 - trials[1].params['one_minus_gamma']})" in output for output in outputs)


@pytest.mark.parametrize(
    ("module", "command", "extra"),
    [("rl_zoo3", "train", "zoo"), ("ray", "compare --agents sarsa --envs Taxi-v4 --ray auto", "ray")],
)
def test_a_missing_extra_is_named(module, command, extra, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=rf'pip install "\.\[{extra}\]"'):
        main(command.split())


def test_show_saves_the_solved_grid(tmp_path):
    (tmp_path / "map.txt").write_text("S.#\n..G\n")
    main(["show", str(tmp_path / "map.txt"), "-o", str(tmp_path / "map.png"), "--env-kwargs", "slip=0.2"])
    planner = ValueIteration("TabularPolicy", gym.make("Grid/Custom-v0", layout="S.#\n..G", slip=0.2)).learn()
    assert np.array_equal(Image.open(tmp_path / "map.png"), plot_policy(planner))


@pytest.mark.parametrize(("options", "least"), [([], 10), (["--animate", "episode"], 14)])
def test_show_saves_animations(options, least, tmp_path):
    main(["show", "Grid/Cliff-v0", "-o", str(tmp_path / "cliff.gif"), *options])
    assert Image.open(tmp_path / "cliff.gif").n_frames >= least


def test_show_stays_open_until_it_is_closed(monkeypatch):
    frames = []

    def show(window, frame, seconds):
        frames.append(frame)
        window.closed = len(frames) == 20

    monkeypatch.setattr("tabular_envs.rendering.window.Window.show", show)
    main(["show", "Grid/Cliff-v0", "--animate", "episode"])
    assert len({frame.tobytes() for frame in frames}) >= 14
    assert len(frames) == 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt", "neither a map file nor an env id"),
        ("CartPole-v1", "not one of the gridworlds"),
        ("Grid/Clif-v0", "Did you mean: `Cliff`"),
        ("Blackjack-v1", "--agent montecarlo"),
        ("Grid/Cliff-v0 --agent sac", "SAC cannot be made"),
        ("Grid/Cliff-v0 --gamma 2", "gamma must be"),
        ("Grid/Cliff-v0 --env-kwargs colour=1", "colour"),
        ("Grid/Cliff-v0 --animate sweeps -o a.jpg", "saved as a .gif"),
    ],
)
def test_show_explains_bad_input(arguments, message):
    with pytest.raises(SystemExit, match=message):
        main(["show", *arguments.split()])


@pytest.mark.parametrize("source", picky.SOURCES)
@pytest.mark.parametrize(("agent", "options"), [(DoubleDQN, "learning_starts:20"), (NPG, "n_steps:30")])
def test_train_and_enjoy_obey_masks_and_keep_the_best_checkpoint(agent, options, source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    which = f"--algo {agent.__name__.lower()} --env Lottery-{source}-v0"
    main(f"train {which} -n 120 --eval-freq 30 --eval-episodes 3 --seed 0 -params {options}".split())
    (folder,) = Path("logs").glob("*/*_1")
    with np.load(folder / "evaluations.npz") as evaluations:
        best = evaluations["timesteps"][evaluations["results"].mean(1).argmax()]
    assert agent.load(folder / "best_model.zip").num_timesteps == best
    main(f"enjoy {which} -n 20 --no-render --load-best --stochastic".split())
    assert "4 Episodes" in capsys.readouterr().out
