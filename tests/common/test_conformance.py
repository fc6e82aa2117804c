"""What SB3's own tests promise of every algorithm, for each exported agent, deep or tabular."""

import io
import json
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from helpers import DEEP, FROM_LOGS, TABULAR, WITHOUT_ENV, At, quick
from toy_envs import VECTOR, Noise

STATES = np.arange(16)
PLANNERS = ["ValueIteration", "PolicyIteration"]
LEARNERS = [name for name in TABULAR if name not in PLANNERS]
every_agent = pytest.mark.parametrize("name", DEEP + TABULAR)


def grid():
    return gym.make("Grid/Corners-v0", max_episode_steps=6)


def assert_same_state(first, second):
    th.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), rtol=0, atol=0)


def reloaded(model, **options):
    model.save(file := io.BytesIO())
    return type(model).load(file, device="cpu", **options)


@every_agent
def test_predict_takes_every_form_of_an_observation(name):
    model = quick(name, grid()).learn(40.0)
    batch, state = model.predict(STATES, deterministic=True)
    assert state is None
    for form in (int, np.int32, np.array):
        assert [model.predict(form(one), deterministic=True)[0].item() for one in STATES] == batch.tolist()
    assert model.predict(np.array([3]))[0].shape == (1,)
    assert_allclose(model.action_probabilities(STATES).sum(1), 1)
    for wrong in (16, -1, np.zeros((2, 3), int), grid().reset()):
        with pytest.raises(ValueError):
            model.predict(wrong)
    assert -6 <= evaluate_policy(model, make_vec_env(grid, 2), 3)[0] <= -1


@every_agent
def test_a_saved_model_and_its_policy_alone_act_as_before(name, tmp_path):
    model = quick(name, grid()).learn(40)
    model.save(tmp_path / "new" / "folder" / "model")
    loaded = type(model).load(str(tmp_path / "new" / "folder" / "model.zip"), make_vec_env(grid, 3), device="cpu")
    assert_same_state(loaded, model)
    assert_array_equal(loaded.action_probabilities(STATES), model.action_probabilities(STATES))
    assert loaded.learn(30, reset_num_timesteps=False).num_timesteps > model.num_timesteps
    model.policy.save(tmp_path / "policy")
    alone = type(model.policy).load(tmp_path / "policy", device="cpu")
    assert_array_equal(alone.predict(STATES, deterministic=True)[0], model.predict(STATES, deterministic=True)[0])


@every_agent
def test_the_options_of_save_and_load(name):
    model = quick(name, grid(), stats_window_size=3).learn(40)
    model.note = "kept"
    assert reloaded(model).note == "kept"
    assert reloaded(model, custom_objects={"note": "replaced"}).note == "replaced"
    assert reloaded(model, verbose=0, seed=7).seed == 7
    assert reloaded(model, env=grid())._last_obs is None
    assert reloaded(model, env=grid(), force_reset=False)._last_obs is not None or name in WITHOUT_ENV
    assert reloaded(model).ep_info_buffer.maxlen == 3
    model.save(file := io.BytesIO(), exclude=["note"])
    data = json.loads(zipfile.ZipFile(file).read("data"))
    assert "note" not in data
    assert data["format_version"] == 2
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        reloaded(model, custom_objects={"format_version": 3})


@every_agent
def test_parameters_move_between_models(name):
    model, other = quick(name, grid()).learn(40), quick(name, grid(), seed=1)
    other.set_parameters(model.get_parameters())
    assert_same_state(other, model)
    assert_array_equal(other.predict(STATES, deterministic=True)[0], model.predict(STATES, deterministic=True)[0])
    with pytest.raises(ValueError, match="Names of parameters"):
        other.set_parameters({})


@every_agent
def test_set_env_takes_only_the_same_spaces(name):
    model = quick(name, grid()).learn(20)
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        model.set_env(gym.make("Grid/Cliff-v0"))
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        reloaded(model, env=gym.make("Grid/Cliff-v0"))
    model.set_env(replacement := Monitor(grid()))
    assert model.learn(20).get_env().envs == [replacement]


@every_agent
def test_a_seed_repeats_a_run_on_a_grid(name):
    assert_same_state(quick(name, grid()).learn(60), quick(name, grid()).learn(60))


@every_agent
def test_an_unknown_policy_or_argument_is_refused(name):
    with pytest.raises(ValueError, match="Policy Nonsense unknown"):
        getattr(sb3_ext, name)(
            "Nonsense", grid(), **{"demonstrations": quick(name, grid()).demonstrations} if name in FROM_LOGS else {}
        )
    with pytest.raises(TypeError, match="gama"):
        quick(name, grid(), gama=0.9)


@every_agent
@pytest.mark.parametrize("how", ["threshold", "plateau", "function", "event"])
def test_stock_callbacks_stop_it(name, how):
    evaluate = {"eval_env": Monitor(grid()), "eval_freq": 1, "n_eval_episodes": 1, "verbose": 0}
    callback = {
        "threshold": callbacks.EvalCallback(
            callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-9), **evaluate
        ),
        "plateau": callbacks.EvalCallback(
            callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(0), **evaluate
        ),
        "function": lambda local, _: "total_timesteps" not in local,
        "event": callbacks.EveryNTimesteps(1, At(1)),
    }[how]
    model = quick(name, grid()).learn(10_000, callback)
    assert 1 <= model.num_timesteps <= (8 if how == "plateau" else 4 if name == "BC" else 1)
    assert_same_state(reloaded(model), model)


@pytest.mark.parametrize("name", TABULAR)
@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (Noise(VECTOR), ValueError, "needs Discrete observations"),
        (Noise(spaces.Discrete(3), VECTOR), AssertionError, "only supports"),
        (Noise(spaces.Discrete(3, start=1)), ValueError, "start at 0"),
        (Noise(spaces.Discrete(3), spaces.Discrete(3, start=1)), ValueError, "start at 0"),
        (Noise(spaces.MultiDiscrete([10**6, 10**6])), ValueError, "table of .* needs .* GB"),
    ],
)
def test_tables_refuse_other_spaces(name, env, error, message):
    with pytest.raises(error, match=message):
        quick(name, env)


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize(
    "space", [spaces.MultiDiscrete([2, 3]), spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])]
)
def test_tables_take_several_indices(name, space):
    model = quick(name, make_vec_env(lambda: Noise(space), 2)).learn(200)
    assert model.visits.sum() == 200
    assert_array_equal(model.q_values((1, 2)), model.q_table[5])


@pytest.mark.parametrize("name", LEARNERS)
def test_tables_learn_normalized_rewards_and_refuse_nan(name):
    model = quick(name, VecNormalize(make_vec_env(grid), norm_obs=False, clip_reward=0.01), gamma=0.5).learn(200)
    assert -0.03 < model.q_table.min() < 0
    before = model.q_table.copy()
    model.set_env(gym.wrappers.TransformReward(grid(), lambda _: np.nan))
    with pytest.raises(ValueError, match="NaN or infinite reward"):
        model.learn(20)
    assert_array_equal(model.q_table, before)


@pytest.mark.parametrize("name", LEARNERS)
def test_tables_resume_after_ctrl_c_with_no_false_step(name):
    """Steps pay by state and lead along a line, so a step across the interruption would show in Q."""

    class Line(gym.Env):
        observation_space, action_space = spaces.Discrete(5), spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            self.state = 0
            return 0, {}

        def step(self, action):
            self.state += 1
            return self.state, 10.0**self.state, self.state == 4, False, {}

    def interrupt():
        raise KeyboardInterrupt

    model = quick(name, Line(), gamma=0.0, learning_rate=0.5)
    with pytest.raises(KeyboardInterrupt):
        model.learn(100, At(2, interrupt))
    model.learn(8, reset_num_timesteps=False)
    assert model.visits.tolist() == [3, 2, 2, 2, 0]
    assert (model.q_table[:4, 0] < [10, 100, 1000, 10_000]).all()
