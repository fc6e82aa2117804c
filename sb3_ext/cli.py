"""The `sb3-ext` command."""

import argparse
import ast
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module, metadata
from typing import Any

import gymnasium as gym

from sb3_ext.studies.names import agent_named, make_env, policy_for, spec_of
from sb3_ext.studies.study import compare
from sb3_ext.tabular.planners import ValueIteration

ZOO_COMMANDS = {"train": "train or tune an agent through RL Zoo", "enjoy": "watch an agent that `train` saved"}


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def _agent(text: str) -> tuple[str, dict[str, Any]]:
    name, *settings = shlex.split(text) or [""]
    return name, dict(map(_keyword, settings))


def _key_map(text: str) -> dict[str, list[float]]:
    try:
        pairs = [entry.split("=") for entry in text.split(",")]
        return {key.strip().lower(): list(map(float, action.split(":"))) for key, action in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected pairs such as left=0,right=2,none=1, not {text!r}") from None


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--env-kwargs", nargs="+", type=_keyword, default=[], metavar="NAME=VALUE", help="for gym.make")


def _record(options: argparse.Namespace) -> None:
    from sb3_ext.data.keyboard import record  # pygame loads only when something is drawn.

    with closing(make_env(options.env_id, {"render_mode": "rgb_array"} | dict(options.env_kwargs))) as env:
        record(env, options.output, options.keys, options.episodes, options.seed, options.fps)


def _show(options: argparse.Namespace) -> None:
    from sb3_ext.pictures.show import drawable_env, show

    env = drawable_env(options.source, dict(options.env_kwargs))

    def make_agent(kind: Any, settings: dict[str, Any]) -> Any:
        if options.agent is not None:
            name, settings = _agent(options.agent)
            kind = agent_named(name)
            settings = {"method": "synchronous"} | settings if kind is ValueIteration else settings
        flatten = isinstance(env.observation_space, gym.spaces.Tuple) and "TabularPolicy" not in kind.policy_aliases
        seen = gym.wrappers.FlattenObservation(env) if flatten else env
        given = {name: value for name in ("gamma", "seed") if (value := getattr(options, name)) is not None}
        try:
            return kind(env=seen, **{"policy": policy_for(kind, seen.observation_space)} | given | settings)
        except (TypeError, AssertionError) as error:
            raise ValueError(f"{kind.__name__} cannot be made for {options.source}: {error}") from error

    show(make_agent, options.output, options.animate, options.steps)


def _compare(options: argparse.Namespace) -> None:
    agents = {text: _agent(text) for text in options.agents}
    envs: Any = options.envs
    if options.env_kwargs:
        envs = {env_id: spec_of(env_id, dict(options.env_kwargs)) for env_id in envs}
    names = "seeds", "folder", "n_evaluations", "n_eval_episodes", "n_jobs", "ray_address"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs failed")  # The table names them.
        comparison = compare(agents, envs, options.steps, **{name: getattr(options, name) for name in names})
    print(comparison)
    if comparison.curves:
        print(f"Wrote summary.csv, curves.csv and curves.png in {options.folder}")
    if comparison.failures:
        raise SystemExit(1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sb3-ext")
    parser.add_argument("--version", action="version", version=f"sb3-ext {metadata.version('sb3-ext')}")
    commands = parser.add_subparsers(required=True)
    for name, summary in ZOO_COMMANDS.items():
        commands.add_parser(name, help=summary)

    show = commands.add_parser("show", help="watch an agent learn on a grid, or see the grid solved")
    show.add_argument("source", metavar="ENV_ID_OR_MAP")
    show.add_argument("--agent", help="a name, or quoted like 'sarsa epsilon=0.2' (default: the optimal policy)")
    show.add_argument("-n", "--steps", type=_positive, help="steps or sweeps to learn for (with -o: 100000 steps)")
    show.add_argument("--seed", type=int)
    show.add_argument("-o", "--output", help="a picture or an animation to write, in place of a window")
    show.add_argument("--gamma", type=float, help="the discount (default: 0.99)")
    show.add_argument("--animate", choices=("sweeps", "episode"), help="learning (a .gif's default), or play after it")
    _add_env_arguments(show)
    show.set_defaults(run=_show)

    study = commands.add_parser("compare", help="train agents on envs over several seeds, and compare them")
    study.add_argument("--agents", nargs="+", required=True, help="names, or quoted like 'npg target_kl=0.02'")
    study.add_argument("--envs", nargs="+", required=True, metavar="ENV_ID")
    study.add_argument("-n", "--steps", type=_positive, default=100_000, help="for each run (default: 100000)")
    study.add_argument("--seeds", type=_positive, default=5, help="how many (default: 5)")
    study.add_argument("-o", "--folder", default="comparison", help="keeps finished runs (default: comparison)")
    study.add_argument("--evaluations", dest="n_evaluations", type=_positive, default=10, help="points on a curve")
    study.add_argument("--episodes", dest="n_eval_episodes", type=_positive, default=20, help="in an evaluation")
    study.add_argument("--jobs", dest="n_jobs", type=int, default=-1, help="runs at once (default: one a core)")
    study.add_argument("--ray", dest="ray_address", metavar="ADDRESS", help="of a running Ray cluster, or auto")
    _add_env_arguments(study)
    study.set_defaults(run=_compare)

    record = commands.add_parser("record", help="record demonstrations from the keyboard")
    record.add_argument("env_id")
    record.add_argument("-o", "--output", default="demos.npz", help="added to if it exists (default: demos.npz)")
    record.add_argument("--keys", type=_key_map, help="such as left=0,right=2,none=1; a vector is written up=0.5:1")
    record.add_argument("--episodes", type=_positive, help="stop after this many")
    record.add_argument("--fps", type=_positive, help="steps a second, for an env that runs in real time")
    record.add_argument("--seed", type=int)
    _add_env_arguments(record)
    record.set_defaults(run=_record)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments and arguments[0] in ZOO_COMMANDS:  # The Zoo has its own parser.
            getattr(import_module("sb3_ext.zoo"), arguments[0])(arguments[1:])
        else:
            options = _parser().parse_args(arguments)
            options.run(options)
    except (ValueError, OSError, ImportError, gym.error.Error, argparse.ArgumentTypeError) as error:
        raise SystemExit(f"sb3-ext: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
