"""RL Zoo's own `train` and `enjoy`, told about our agents."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# First, so that it is the one to import the Zoo.
from sb3_ext.zoo.patches import Changes, apply, confined, temporarily

# isort: split
import gymnasium as gym
import rl_zoo3
from gymnasium import spaces
from rl_zoo3 import ALGOS
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from rl_zoo3.utils import create_test_env
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.common.arguments import argument_names
from sb3_ext.common.evaluation import following
from sb3_ext.studies.names import agents_of, ensure_registered
from sb3_ext.zoo import search

AGENTS = agents_of("sb3_ext")
LOG_AGENTS = [name for name, agent in AGENTS.items() if "demonstrations" in argument_names(agent)]


def settings_file(name: str) -> Path:
    """The YAML of an agent, or else that of its family. For `ext_ppo` and its kin, the Zoo's own."""
    if name.startswith("ext_"):
        return Path(rl_zoo3.__file__).with_name("hyperparams") / f"{name.removeprefix('ext_')}.yml"
    own = Path(__file__).with_name("hyperparams") / f"{name}.yml"
    return own if own.exists() else own.with_stem(AGENTS[name].__module__.split(".")[1])


class Manager(ExperimentManager):
    """Finds our YAML, and reads `lin_` in `target_kl` as the Zoo does in `learning_rate`."""

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.algo in AGENTS and self.args.conf_file is None:
            self.config = str(settings_file(self.algo))
        return super().read_hyperparameters()

    def _preprocess_action_noise(
        self, hyperparams: dict[str, Any], saved_hyperparams: dict[str, Any], env: VecEnv
    ) -> Any:
        """The Zoo's first step that sees the env. Under our settings, a Dict of observations gets its policy."""
        ours = self.algo in AGENTS and self.args.conf_file is None and "policy" not in (self.custom_hyperparams or {})
        if ours and hyperparams["policy"] == "MlpPolicy" and isinstance(env.observation_space, spaces.Dict):
            hyperparams["policy"] = saved_hyperparams["policy"] = "MultiInputPolicy"
        return super()._preprocess_action_noise(hyperparams, saved_hyperparams, env)

    def _preprocess_schedules(self, hyperparams: dict[str, Any]) -> dict[str, Any]:  # type: ignore[override]
        if self.algo not in AGENTS:
            return super()._preprocess_schedules(hyperparams)
        # The Zoo's class of schedule would be saved with the model, and `load` would import the Zoo.
        linear = {
            name: LinearSchedule(float(hyperparams.pop(name).removeprefix("lin_")), 0, 1)
            for name in ("learning_rate", "target_kl", "clip_range", "clip_range_vf")
            if isinstance(hyperparams.get(name), str)
        }
        return super()._preprocess_schedules(hyperparams) | linear


def _registration() -> Changes:
    changes: Changes = [(vars(import_module("rl_zoo3.train")), "ExperimentManager", Manager)]
    for name, agent in AGENTS.items():
        twin = name.removeprefix("ext_") if name.startswith("ext_") else None
        changes += [
            (ALGOS, name, agent),
            (HYPERPARAMS_SAMPLER, name, HYPERPARAMS_SAMPLER[twin] if twin else partial(search.sample, agent)),
            (HYPERPARAMS_CONVERTER, name, HYPERPARAMS_CONVERTER[twin] if twin else search.convert),
        ]
    return changes


def register() -> None:
    """Make our agents, their settings and their search spaces known to RL Zoo in this process."""
    apply(_registration())


def _run(command: str, arguments: Sequence[str], **replacements: Any) -> None:
    """The Zoo's commands read nothing but `sys.argv`, and the globals of their modules."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--env", default="")
    module, _, env_id = parser.parse_known_args(arguments)[0].env.rpartition(":")
    if module:  # Gymnasium's way to name the module that registers an env, which the Zoo does not know.
        import_module(module)
        arguments = [*arguments, "--env", env_id]
    ensure_registered(env_id)
    with confined([*_registration(), (vars(sys), "argv", [f"sb3-ext {command}", *arguments])]):
        scope = vars(import_module(f"rl_zoo3.{command}"))
        with temporarily([(scope, *replacement) for replacement in replacements.items()]):
            try:
                scope[command]()
            except KeyError as error:
                if error.args == (env_id,):
                    gym.spec(env_id)  # Its error says which ids there are.
                raise


def train(arguments: Sequence[str]) -> None:
    """RL Zoo's `train`, with one more option: `--demonstrations PATH`."""
    parser = argparse.ArgumentParser("sb3-ext train", add_help=False, allow_abbrev=False)
    parser.add_argument("--algo")
    parser.add_argument("--demonstrations")
    parser.add_argument("-params", "--hyperparams", nargs="+", default=[])
    own, rest = parser.parse_known_args(arguments)
    if own.demonstrations is not None:
        if own.algo not in LOG_AGENTS:
            raise ValueError(f"--demonstrations goes with --algo {' or '.join(LOG_AGENTS)}")
        # The Zoo evaluates each value as Python.
        own.hyperparams.append(f"demonstrations:{own.demonstrations!r}")
    rest += ["--algo", own.algo] if own.algo else []
    rest += ["--hyperparams", *own.hyperparams] if own.hyperparams else []
    if {"-h", "--help"} & set(rest):
        print(f"Beside RL Zoo's options below, --demonstrations PATH gives {', '.join(LOG_AGENTS)} their data.\n")
    _run("train", rest)


def enjoy(arguments: Sequence[str]) -> None:
    """RL Zoo's `enjoy`. It looks in `logs`, where `train` writes, unless `--folder` says otherwise."""
    envs: list[VecEnv] = []

    def make_env(*args: Any, **kwargs: Any) -> VecEnv:
        envs.append(create_test_env(*args, **kwargs))
        return envs[-1]

    def load(agent: Any, path: str, custom_objects: dict[str, Any], **options: Any) -> Any:
        if issubclass(agent, OffPolicyAlgorithm):  # The Zoo shrinks the buffers only of the agents that it lists.
            options |= {"buffer_size": 1} | ({} if "env" in options else {"n_envs": 1})
            custom_objects = custom_objects | {"demonstrations": None, "n_steps": 1}
        model = agent.load(path, custom_objects=custom_objects, **options)
        if getattr(model, "use_masks", False):
            stack.enter_context(following(envs[-1]))
        return model

    loaders = {name: SimpleNamespace(load=partial(load, agent)) for name, agent in (ALGOS | AGENTS).items()}
    with ExitStack() as stack:
        _run("enjoy", ["--folder", "logs", *arguments], ALGOS=loaders, create_test_env=make_env)
