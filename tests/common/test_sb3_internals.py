"""Each thing that we assume of SB3 beyond its documented interface."""

import numpy as np
import pytest
import stable_baselines3 as sb3
from numpy.testing import assert_equal
from stable_baselines3.common.callbacks import CallbackList, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from sb3_ext.common import sb3_internals
from toy_envs import Noise


@pytest.mark.parametrize("kind", [sb3.PPO, sb3.DQN])
def test_the_underscored_names_exist(kind):
    model = kind("MlpPolicy", Noise())
    assert [name for name in sb3_internals.EXTENDED.split() if not callable(getattr(model, name, None))] == []
    assert set(sb3_internals.SHARED.split()) <= vars(model).keys()


@pytest.mark.parametrize(
    "make",
    [DummyVecEnv, lambda envs: SubprocVecEnv(envs, "fork"), lambda envs: VecFrameStack(DummyVecEnv(envs), 2)],
)
def test_our_stepping_gives_what_sb3s_does(make):
    ours, theirs = make([Noise] * 2), make([Noise] * 2)
    step = sb3_internals.exact_stepping(ours, None)
    for envs in (ours, theirs):
        envs.seed(0)
        envs.reset()
    for _ in range(11):
        assert_equal(step(np.zeros(2, int)), theirs.step(np.zeros(2, int)))
    ours.close()
    theirs.close()


def test_callbacks_are_found_wherever_sb3_nests_them():
    inner = StopTrainingOnRewardThreshold(1)
    assert inner in sb3_internals.nested_callbacks(CallbackList([EvalCallback(Noise(), inner)]))
