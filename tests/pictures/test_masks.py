"""Pictures show what the agent does in its env as that is wrapped and masked, and leave the env alone."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

from picky import SOURCES, Masked, lottery
from sb3_ext import ACER, NPG, DoubleDQN, QLearning, plot_policy, record_gif
from sb3_ext.pictures.agent_view import AgentView

GRID = "Grid/RussellNorvig-v0"
MASKS = np.random.default_rng(0).permuted(np.tile([True, True, False, False], (12, 1)), axis=1)


def built(agent, env, **arguments):
    return agent(
        "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy", env, **arguments
    )


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("agent", [NPG, DoubleDQN, MaskablePPO])
def test_a_recording_takes_no_illegal_action(agent, source, tmp_path):
    record_gif(built(agent, lottery(source)), tmp_path / "a.gif", seed=0, deterministic=False)
    assert Image.open(tmp_path / "a.gif").n_frames == 6


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("agent", [NPG, DoubleDQN, ACER])
def test_no_arrow_is_an_illegal_action(agent, source):
    env = gym.make("FrozenLake-v1", desc=["SFFF", "FFFF", "FFFG"])
    policy = AgentView(built(agent, Masked(env, source, lambda lake: MASKS[lake.s]))).learned()["policy"][:11]
    assert not policy[~MASKS[:11]].any()
    assert_allclose(policy.sum(1), 1, rtol=1e-5)


def test_an_agent_that_ignores_masks_is_drawn_so():
    env = gym.make(GRID, mask_walls=True)
    for use_masks in (True, False):
        up = AgentView(NPG("MlpPolicy", env, use_masks=use_masks)).learned()["policy"][0, 0]
        assert (up == 0) == use_masks


def test_masks_follow_another_order_of_actions():
    model = QLearning("TabularPolicy", gym.make("FrozenLake-v1", desc=["SF", "FG"]))
    grid = gym.make("Grid/Custom-v0", layout=["S.", ".G"], mask_walls=True)
    assert_array_equal(AgentView(model, grid).learned()["policy"][0], [0, 0.5, 0.5, 0])


class Logged(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.lock, self.actions = threading.Lock(), []

    def step(self, action):
        self.actions.append(action)
        return self.env.step(action)


def test_wrappers_with_a_memory_are_followed_and_not_disturbed(tmp_path):
    def wrapped(env):
        env = gym.wrappers.NormalizeObservation(gym.wrappers.FlattenObservation(env))
        return Logged(gym.wrappers.FrameStackObservation(env, 3))

    envs = make_vec_env(GRID, wrapper_class=wrapped, monitor_dir=str(tmp_path))
    model, env = NPG("MlpPolicy", envs, n_steps=30).learn(30), envs.envs[0]

    def memory():
        return len(env.actions), env.get_wrapper_attr("obs_rms").count, np.array(env.env.obs_queue).tolist()

    before = memory()
    plot_policy(model)
    record_gif(model, max_steps=5)
    assert memory() == before
    env.set_wrapper_attr("update_running_mean", False)
    observation = env.env.env.reset(options={"state": 6})[0]
    assert_allclose(AgentView(model).learned()["policy"][6], model.action_probabilities([observation] * 3), rtol=1e-5)
