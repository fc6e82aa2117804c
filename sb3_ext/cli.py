"""The `sb3-ext` command."""

import argparse
import ast
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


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
    from sb3_ext.imitation.keyboard import record  # pygame loads only when something is drawn.

    with closing(gym.make(options.env_id, render_mode="rgb_array", **dict(options.env_kwargs))) as env:
        record(env, options.output, options.keys, options.episodes, options.seed, options.fps)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sb3-ext")
    commands = parser.add_subparsers(required=True)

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
    options = _parser().parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, OSError, ImportError, gym.error.Error) as error:
        raise SystemExit(f"sb3-ext: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit(130) from None
