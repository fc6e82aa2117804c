"""RL Zoo's own `train` and `enjoy`, told about our agents."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import SimpleLinearSchedule

from sb3_ext.studies.names import agents_of, ensure_registered
from sb3_ext.zoo import search

AGENTS = agents_of("sb3_ext")


def settings_file(name: str) -> Path:
    """The YAML of an agent, or else that of its family."""
    own = Path(__file__).with_name("hyperparams") / f"{name}.yml"
    return own if own.exists() else own.with_stem(AGENTS[name].__module__.split(".")[1])


class Manager(ExperimentManager):
    """Finds our YAML, and reads `lin_` in `target_kl` as the Zoo does in `learning_rate`."""

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.algo in AGENTS and self.args.conf_file is None:
            self.config = str(settings_file(self.algo))
        settings, saved = super().read_hyperparameters()
        if self.algo in AGENTS and isinstance(settings.get("target_kl"), str):
            settings["target_kl"] = SimpleLinearSchedule(settings["target_kl"].removeprefix("lin_"))
        return settings, saved


def register() -> None:
    """Make our agents, their settings and their search spaces known to RL Zoo in this process."""
    ALGOS.update(AGENTS)
    for name, agent in AGENTS.items():
        HYPERPARAMS_SAMPLER[name], HYPERPARAMS_CONVERTER[name] = partial(search.sample, agent), search.convert
    import_module("rl_zoo3.train").ExperimentManager = Manager  # type: ignore[attr-defined]


@contextmanager
def _command_line(command: str, arguments: Sequence[str]) -> Iterator[None]:
    """The Zoo's commands read nothing but `sys.argv`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env", default="")
    ensure_registered(parser.parse_known_args(arguments)[0].env)
    register()
    original, sys.argv = sys.argv, [f"sb3-ext {command}", *arguments]
    try:
        yield
    finally:
        sys.argv = original


def train(arguments: Sequence[str]) -> None:
    """RL Zoo's `train`, with one more option: `--demonstrations PATH`."""
    parser = argparse.ArgumentParser("sb3-ext train", add_help=False, allow_abbrev=False)
    parser.add_argument("--algo")
    parser.add_argument("--demonstrations")
    parser.add_argument("-params", "--hyperparams", nargs="+", default=[])
    own, rest = parser.parse_known_args(arguments)
    if own.demonstrations is not None:
        if own.algo not in ("dqfd", "bc"):
            raise ValueError("--demonstrations goes with --algo dqfd or --algo bc")
        # The Zoo evaluates each value as Python.
        own.hyperparams.append(f"demonstrations:{own.demonstrations!r}")
    rest += ["--algo", own.algo] if own.algo else []
    rest += ["--hyperparams", *own.hyperparams] if own.hyperparams else []
    if {"-h", "--help"} & set(rest):
        print("Beside RL Zoo's options below, --demonstrations PATH gives dqfd and bc their data.\n")
    with _command_line("train", rest):
        import_module("rl_zoo3.train").train()


def enjoy(arguments: Sequence[str]) -> None:
    """RL Zoo's `enjoy`. It looks in `logs`, where `train` writes, unless `--folder` says otherwise."""
    with _command_line("enjoy", ["--folder", "logs", *arguments]):
        import_module("rl_zoo3.enjoy").enjoy()
