"""What we assume of SB3 beyond its documented interface. tests/common/test_sb3_internals.py checks each assumption.

Agents also extend the underscored methods and read the underscored attributes in `EXTENDED` and `SHARED`, as every SB3
algorithm does.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from inspect import signature
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import configure_logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack, VecMonitor
from stable_baselines3.common.vec_env.subproc_vec_env import _stack_obs

EXTENDED = """_setup_model _setup_learn _setup_lr_schedule _update_learning_rate _update_current_progress_remaining
_update_info_buffer _wrap_env _get_policy_from_name _get_torch_save_params _excluded_save_params
_init_callback"""
SHARED = """_last_obs _last_original_obs _last_episode_starts _vec_normalize_env _n_updates _episode_num
_total_timesteps _num_timesteps_at_start _current_progress_remaining _stats_window_size _custom_logger"""
#: Where an episode was cut, the key in `info` of the mask of its final state.
FINAL_MASK = "terminal_action_mask"
Results = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]
_UNCHANGING = int, float, str, bool, type(None), np.generic


@cache
def _parameters(base: type) -> list[str]:
    return list(signature(base.__init__).parameters)[1:]  # type: ignore[misc]


def initialize(agent: BaseAlgorithm, base: type[BaseAlgorithm], arguments: dict[str, Any]) -> None:
    """Run the constructor of SB3's class on the arguments that it knows. It only stores them, and wraps the env."""
    fixed = {"support_multi_env": True, "sde_support": False, "use_sde": False, "_init_setup_model": False}
    offered: dict[str, Any] = {"learning_rate": None} | arguments | fixed
    base.__init__(agent, **{name: offered[name] for name in _parameters(base) if name in offered})


def stand_in(observation_space: gym.Space, action_space: gym.Space) -> VecEnv:
    """An env that has only spaces."""
    env: gym.Env = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    return DummyVecEnv([lambda: env])


@contextmanager
def env_for_callbacks(agent: BaseAlgorithm, needed: bool) -> Iterator[None]:
    """SB3's callbacks ask for the model's env, even if it learns without one."""
    lent = stand_in(agent.observation_space, agent.action_space) if needed and agent.env is None else None
    agent.env = lent or agent.env
    try:
        yield
    finally:
        agent.env = None if agent.env is lent else agent.env


def setup_without_reset(
    agent: BaseAlgorithm, total_timesteps: int, callback: Any, anew: bool, tb_log_name: str, progress_bar: bool
) -> tuple[int, BaseCallback]:
    """SB3's `_setup_learn`, but for what it does to the env."""
    agent.start_time, agent.num_timesteps = time.time_ns(), 0 if anew else agent.num_timesteps
    agent._num_timesteps_at_start, agent._total_timesteps = agent.num_timesteps, agent.num_timesteps + total_timesteps
    if agent.ep_info_buffer is None:
        agent.ep_info_buffer, agent.ep_success_buffer = (deque(maxlen=agent._stats_window_size) for _ in range(2))
    if not agent._custom_logger:
        agent._logger = configure_logger(agent.verbose, agent.tensorboard_log, tb_log_name, anew)
    return agent._total_timesteps, agent._init_callback(callback, progress_bar)


def nested_callbacks(callback: BaseCallback) -> Iterator[BaseCallback]:
    """`callback` and all that it holds."""
    yield callback
    held = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    for child in [*held, *getattr(callback, "callbacks", ())]:
        if isinstance(child, BaseCallback):
            yield from nested_callbacks(child)


def prepare_for_fillers(envs: Any, rows: np.ndarray) -> None:
    """The next step only resets these envs, so SB3's wrappers must take its observation for an episode's first."""
    while envs is not envs.unwrapped:
        if isinstance(envs, VecMonitor):
            envs.episode_lengths[rows] = -1
        if isinstance(envs, VecFrameStack):
            for stack in getattr(envs.stacked_obs, "sub_stacked_observations", {"": envs.stacked_obs}).values():
                stack.stacked_obs[rows] = 0
        envs = envs.venv


def _own_copy(info: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value if isinstance(value, _UNCHANGING) else value.copy() if type(value) is np.ndarray else deepcopy(value)
        for key, value in info.items()
    }


def _step_in_process(envs: Any, mask_method: str | None) -> Results:
    """Quicker than SB3's, which spends longer on deep copies than a small env does on its step."""
    buffers, infos = envs.buf_obs, []
    for index, env in enumerate(envs.envs):
        observation, envs.buf_rews[index], terminated, truncated, info = env.step(envs.actions[index])
        infos.append(info := _own_copy(info) if info else {})
        info["TimeLimit.truncated"], envs.buf_dones[index] = truncated and not terminated, terminated or truncated
        if terminated or truncated:
            info["terminal_observation"] = deepcopy(observation)
            if mask_method and not terminated:
                info[FINAL_MASK] = np.array(env.get_wrapper_attr(mask_method)())
            observation, reset_info = env.reset()
            envs.reset_infos[index] = _own_copy(reset_info)
        for key, buffer in buffers.items():
            buffer[index] = observation if key is None else observation[key]
    if None in buffers:
        observations = buffers[None].copy()
    else:
        observations = {key: buffer.copy() for key, buffer in buffers.items()}
        observations = tuple(observations.values()) if 0 in buffers else observations
    return observations, envs.buf_rews.copy(), envs.buf_dones.copy(), infos


def _step_in_workers(envs: Any, mask_method: str | None) -> Results:
    """The workers' own `step` command resets at once, before the final state can be copied or asked for its mask."""
    for remote, action in zip(envs.remotes, envs.actions, strict=True):
        remote.send(("env_method", ("step", (action,), {})))
    observations, rewards, terminated, truncated, infos = map(
        list, zip(*(one.recv() for one in envs.remotes), strict=True)
    )
    dones = np.logical_or(terminated, truncated)
    for index, info in enumerate(infos):
        info["TimeLimit.truncated"] = truncated[index] and not terminated[index]
    if ended := dones.nonzero()[0].tolist():
        cut = [index for index in ended if mask_method and not terminated[index]]
        for index, mask in zip(cut, envs.env_method(mask_method, indices=cut), strict=True):
            infos[index][FINAL_MASK] = mask
        envs.reset_infos = list(envs.reset_infos)
        for index, first in zip(ended, envs.env_method("reset", indices=ended), strict=True):
            infos[index]["terminal_observation"] = observations[index]
            observations[index], envs.reset_infos[index] = first
    return _stack_obs(observations, envs.observation_space), np.stack(rewards), dones, infos


def _with_own_arrays(observations: Any, rewards: np.ndarray, dones: np.ndarray, infos: Any) -> Results:
    """A `VecEnv` may write its next results into the same arrays."""
    copy = observations.copy("K") if isinstance(observations, np.ndarray) else deepcopy(observations)
    return copy, np.array(rewards), np.array(dones), infos


def exact_stepping(envs: VecEnv, mask_method: str | None) -> Callable[[np.ndarray], Results]:
    """`envs.step`, with results that the envs cannot change afterwards, and with `FINAL_MASK`. Every wrapper runs.

    SB3's two `VecEnv`s keep the final observation and `info` by reference across the reset, which an env may reuse.
    """
    base: Any = envs.unwrapped
    step, own = envs.step, vars(base)
    kind = DummyVecEnv if isinstance(base, DummyVecEnv) else SubprocVecEnv
    if any(
        getattr(getattr(base, name), "__func__", None) is not getattr(kind, name)
        for name in ("step_async", "step_wait")
    ):
        return lambda actions: _with_own_arrays(*step(actions))
    step_base = _step_in_process if kind is DummyVecEnv else _step_in_workers

    def directly(actions: np.ndarray) -> Results:
        base.actions = actions
        return step_base(base, mask_method)

    patches = {
        "step_async": lambda actions: own.update(actions=actions),
        "step_wait": lambda: step_base(base, mask_method),
    }

    def through_wrappers(actions: np.ndarray) -> Results:
        own.update(patches)
        try:
            return _with_own_arrays(*step(actions))
        finally:
            del own["step_async"], own["step_wait"]

    return directly if envs is base and getattr(step, "__func__", None) is VecEnv.step else through_wrappers
