"""What SB3's users expect of any deep agent."""

import io
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3 import DQN
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sb3_ext
from helpers import DEEP, QUICK, WITHOUT_ENV, At, quick, record_logs, weights
from sb3_ext.common.observations import join
from toy_envs import IMAGE, MIXED, VECTOR, Clock, Noise

DIAGNOSTICS = {
    "REINFORCE": ["gradient_variance", "baseline"],
    "OffPolicyREINFORCE": ["effective_sample_size"],
    "LagrangianPG": ["kl_divergence", "multiplier"],
    "ACER": ["q_loss", "mean_trace"],
    "NPG": ["kl_divergence", "value_loss", "explained_variance"],
    "Retrace": ["loss", "mean_trace"],
    "DQfD": ["loss", "one_step_loss", "n_step_loss", "margin_loss", "l2_loss", "demonstration_share"],
}
pytestmark = pytest.mark.parametrize("name", DEEP)


def needs_env_steps(name):
    if name in WITHOUT_ENV:
        pytest.skip("it never steps its env")


def trains(model, steps=48, **kwargs):
    before = weights(model)
    after = weights(model.learn(steps, **kwargs))
    return np.isfinite(after).all() and not np.array_equal(before, after)


def test_it_has_quick_settings(name):
    assert name in QUICK


@pytest.mark.parametrize(
    ("policy", "space"),
    [
        ("MlpPolicy", spaces.Box(-1, 1, (2, 2), np.float64)),
        ("MlpPolicy", spaces.Discrete(4)),
        ("MlpPolicy", spaces.MultiDiscrete([2, 3])),
        ("MlpPolicy", spaces.MultiBinary(3)),
        ("CnnPolicy", IMAGE),
        ("MultiInputPolicy", MIXED),
        ("MultiInputPolicy", spaces.Dict({"image": IMAGE, "vector": VECTOR})),
    ],
)
def test_observation_spaces(name, policy, space, tmp_path):
    model = quick(name, make_vec_env(partial(Noise, space), 2), policy)
    assert trains(model)
    one, batch = space.sample(), join([space.sample() for _ in range(7)])
    assert model.predict(one)[0].shape == ()
    assert model.action_probabilities(one).shape == (3,)
    assert_allclose(model.action_probabilities(batch).sum(1), np.ones(7))
    model.policy.save(tmp_path / "policy")
    alone = type(model.policy).load(tmp_path / "policy", device="cpu")
    assert_array_equal(model.predict(batch, deterministic=True)[0], alone.predict(batch, deterministic=True)[0])


@pytest.mark.parametrize("space", [spaces.Box(-0.1, 0.1, (2, 2)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)])
def test_action_spaces(name, space):
    enumerates = (
        issubclass(getattr(sb3_ext, name), DQN) and isinstance(space, spaces.MultiDiscrete) and name != "OfflineDQN"
    )
    if issubclass(getattr(sb3_ext, name), OffPolicyAlgorithm) and not enumerates:
        with pytest.raises(AssertionError, match="only supports"):
            quick(name, Noise(VECTOR, space))
        return
    model, observation = quick(name, Noise(VECTOR, space)), VECTOR.sample()
    assert trains(model)
    assert space.contains(model.predict(observation)[0])
    assert_allclose(
        model.predict(observation, deterministic=True)[0],
        model.policy.predict(observation, deterministic=True)[0],
        atol=1e-6,
    )


@pytest.mark.parametrize("env", [Noise(VECTOR, spaces.Discrete(3, start=1)), Noise(spaces.Discrete(3, start=-1))])
def test_an_offset_discrete_space_is_refused(name, env):
    with pytest.raises(ValueError, match="start at 0"):
        quick(name, env)


@pytest.mark.parametrize("argument", [{"gamma": 1.5}, {"learning_rate": -1}, {"gamma": float("nan")}])
def test_impossible_arguments_are_named(name, argument):
    if name == "BC" and "gamma" in argument:
        argument = {"held_out": argument["gamma"]}
    with pytest.raises(ValueError, match=f"{next(iter(argument))} must be a number in"):
        quick(name, Noise(), **argument)


@pytest.fixture(scope="module")
def subprocess_env():
    env = VecNormalize(make_vec_env(Noise, 2, vec_env_cls=SubprocVecEnv))
    yield env
    env.close()


def test_subprocesses_under_vec_normalize(name, subprocess_env):
    if name == "A3C":
        pytest.skip("its workers own their envs")
    assert trains(quick(name, subprocess_env))


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adagrad", {}),
        ("AdamW", {}),
    ],
)
def test_optimizers(name, optimizer, options):
    model = quick(
        name, Noise(), policy_kwargs={"optimizer_class": getattr(th.optim, optimizer), "optimizer_kwargs": options}
    )
    assert trains(model)
    assert bool(model.policy.optimizer.state) == bool(options or optimizer != "SGD")


def test_a_schedule_falls_to_zero_and_no_further(name):
    model = quick(name, Noise(), learning_rate=lambda left: 0.01 * left).learn(43)
    assert model.policy.optimizer.param_groups[0]["lr"] == 0


def test_a_seed_repeats_a_run(name):
    first, second, other = (weights(quick(name, Noise(), seed=seed).learn(40)) for seed in (1, 1, 2))
    assert_array_equal(first, second)
    assert not np.array_equal(first, other)


def test_save_load_and_resume(name, tmp_path):
    model = quick(name, make_vec_env(Noise, 4)).learn(80)
    loaded = model
    for _ in range(2):
        loaded.save(tmp_path / "model")
        loaded = type(model).load(tmp_path / "model", device="cpu")
    observations = np.random.normal(size=(20, 3))
    assert_array_equal(loaded.action_probabilities(observations), model.action_probabilities(observations))
    th.testing.assert_close(loaded.policy.optimizer.state_dict()["state"], model.policy.optimizer.state_dict()["state"])
    numbers = {key: value for key, value in vars(model).items() if isinstance(value, int | float | str)}
    assert {key: vars(loaded)[key] for key in numbers} == numbers

    if name not in WITHOUT_ENV:
        with pytest.raises(ValueError, match="no env"):
            loaded.learn(1)
    loaded.set_env(make_vec_env(Noise, 4))
    assert trains(loaded, 80, reset_num_timesteps=False)
    assert loaded.num_timesteps >= model.num_timesteps + 80
    assert trains(type(model).load(tmp_path / "model", Noise(), device="cpu"))


def test_loaded_optimizer_state_is_really_used(name):
    model, file = quick(name, Noise()).learn(40), io.BytesIO()
    model.save(file)
    used = quick(name, Noise()).learn(80)
    used.set_parameters(model.get_parameters())

    def n_steps(agent):
        return max(state["step"].item() for state in agent.policy.optimizer.state.values())

    saved = n_steps(model)
    assert n_steps(used) == saved < n_steps(used.learn(40))
    assert n_steps(type(model).load(file, Noise(), device="cpu").learn(20)) > saved == n_steps(model)


def test_a_failed_save_leaves_the_old_file(name, tmp_path):
    model = quick(name, Noise())
    model.save(tmp_path / "model.zip")
    saved = (tmp_path / "model.zip").read_bytes()
    model.unpicklable = (step for step in ())
    with pytest.raises(TypeError):
        model.save(tmp_path / "model.zip")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [saved]


def test_stock_callbacks_and_tensorboard(name, tmp_path):
    needs_env_steps(name)
    model = quick(name, Noise(), tensorboard_log=str(tmp_path))
    evaluation = callbacks.EvalCallback(Monitor(Noise()), eval_freq=30, best_model_save_path=tmp_path, verbose=0)
    stock = [
        evaluation,
        callbacks.CheckpointCallback(40, tmp_path, save_replay_buffer=True),
        callbacks.LogEveryNTimesteps(20),
    ]
    model.learn(1000, [*stock, callbacks.StopTrainingOnMaxEpisodes(14)], progress_bar=True)
    assert model.num_timesteps == 70
    assert type(model).load(tmp_path / "rl_model_40_steps.zip").num_timesteps == 40
    keys = EventAccumulator(str(tmp_path / f"{name}_1")).Reload().Tags()["scalars"]
    expected = ["rollout/ep_rew_mean", "rollout/ep_len_mean", "time/fps", "eval/mean_reward", "train/learning_rate"]
    assert set(keys) >= {*expected, *(f"train/{key}" for key in DIAGNOSTICS.get(name, []))}


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("how", ["stop", "interrupt", "restart"])
def test_resuming_stores_no_false_transition(name, how):
    if name in ("A3C", *WITHOUT_ENV):
        pytest.skip("it keeps no steps between calls of learn")
    model = quick(name, Clock(9))
    try:
        model.learn(100, At(12, interrupt) if how == "interrupt" else At(12))
    except KeyboardInterrupt:
        assert how == "interrupt"
    model.learn(30, reset_num_timesteps=how == "restart")
    if buffer := getattr(model, "replay_buffer", None):
        windows = buffer.windows(np.arange(buffer.size()), 4)
        before, after = buffer.observations_at(windows.slots), buffer.observations_at(windows.successors)
    else:
        rollout = model.rollout_buffer.rollout()
        before, after = rollout.observations[:-1][~rollout.ends[:-1]], rollout.observations[1:][~rollout.ends[:-1]]
    assert_array_equal(after - before, np.tile([0, 1], (len(before), 1)))


@pytest.mark.parametrize("broken", ["reward", "observation"])
def test_nan_from_the_env_is_named_before_weights_change(name, broken):
    needs_env_steps(name)
    model = quick(name, Noise()).learn(20)
    before = weights(model)
    if broken == "reward":
        model.set_env(gym.wrappers.TransformReward(Noise(), lambda _: np.inf))
    else:
        model.set_env(gym.wrappers.TransformObservation(Noise(), lambda values: values * np.nan, VECTOR))
    with pytest.raises(ValueError, match=f"NaN or infinite {broken}"):
        model.learn(40)
    assert_array_equal(weights(model), before)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("how", ["reward", "Adam", "SGD"])
def test_a_diverged_update_is_never_silent(name, how):
    env = gym.wrappers.TransformReward(Noise(), lambda reward: reward * (1e25 if how == "reward" else 1e3))
    options = (
        {} if how == "reward" else {"learning_rate": 3e37, "policy_kwargs": {"optimizer_class": getattr(th.optim, how)}}
    )
    model = quick(name, env, **options)
    for _ in range(3):
        try:
            model.learn(20)
        except (ValueError, RuntimeError) as error:
            assert "diverged" in str(error) or "overflow" in str(error)
            return
        assert np.isfinite(weights(model)).all()


def test_windows_and_rollouts_of_one_step(name):
    if name in ("REINFORCE", "OffPolicyREINFORCE", "BC"):
        assert trains(quick(name, Noise(length=1), **{"batch_size" if name == "BC" else "n_episodes": 1}))
    else:
        assert trains(quick(name, Noise(), n_steps=1))


def test_what_cannot_fit_in_memory_is_refused(name):
    if name in ("REINFORCE", "OffPolicyREINFORCE", "BC"):
        pytest.skip("it sets no memory aside")
    with pytest.raises(ValueError, match=r"needs .* GB.*Lower .*n_steps"):
        quick(name, Noise(), n_steps=10**13)


def test_the_users_policy_kwargs_are_left_alone(name, tmp_path):
    given = {"net_arch": [5], "optimizer_kwargs": {"eps": 1e-3}}
    model = quick(name, Noise(), policy_kwargs=given).learn(20)
    assert given == {"net_arch": [5], "optimizer_kwargs": {"eps": 1e-3}}
    assert model.policy.optimizer.defaults["eps"] == 1e-3
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", policy_kwargs=model.policy_kwargs, device="cpu")
    assert_array_equal(weights(loaded), weights(model))
    with pytest.raises(ValueError, match="policy kwargs"):
        type(model).load(tmp_path / "model", policy_kwargs={"net_arch": [6]})


def test_monitor_statistics_are_logged(name):
    needs_env_steps(name)
    model = quick(name, Clock(3))
    logs = record_logs(model)
    model.learn(40, log_interval=1)
    assert set(logs.column("rollout/ep_rew_mean")) == {3}


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("policy", "space"), [("MlpPolicy", VECTOR), ("CnnPolicy", IMAGE)])
def test_cuda(name, policy, space, tmp_path):
    model = quick(name, Noise(space), policy, device="cuda")
    assert trains(model)
    model.save(tmp_path / "model")
    assert_array_equal(weights(type(model).load(tmp_path / "model", device="cpu")), weights(model))
