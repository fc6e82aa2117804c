"""`PPO`, `A2C`, `TRPO` and `DQN` beside the SB3 classes that they stand in for."""

import inspect
import io

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ext
from helpers import QUICK, At, force_autograd, quick, randomize, record_logs, weights
from toy_envs import VECTOR, Noise

TWINS = ["PPO", "A2C", "TRPO", "DQN"]
BOX = spaces.Box(-2, 2, (2,))


def theirs(name, env, policy="MlpPolicy", **options):
    return getattr(sb3_ext, name).TWIN(policy, env, **{"seed": 0, "device": "cpu"} | QUICK[name] | options)


def saved(model):
    model.save(file := io.BytesIO())
    return file


@pytest.mark.parametrize("name", TWINS)
def test_it_has_every_argument_and_default_of_its_twin_in_order(name):
    kind = getattr(sb3_ext, name)
    ours, wanted = inspect.signature(kind).parameters, inspect.signature(kind.TWIN).parameters
    assert {key: ours[key].default for key in wanted} == {key: one.default for key, one in wanted.items()}
    model = kind("MlpPolicy", Noise(), *[one.default for one in wanted.values()][2:-3], 7)
    assert isinstance(model, kind.TWIN)
    assert model.seed == 7


@pytest.mark.parametrize(
    ("name", "actions", "options"),
    [
        ("PPO", None, {}),
        ("PPO", BOX, {"ent_coef": 0.1, "vf_coef": 2.0, "batch_size": 12, "gae_lambda": 0.5, "gamma": 0.8}),
        ("PPO", None, {"clip_range": 0.02, "clip_range_vf": 0.01, "normalize_advantage": False, "max_grad_norm": 50}),
        ("PPO", spaces.MultiDiscrete([2, 3]), {"target_kl": 1e-3, "n_epochs": 5}),
        ("PPO", spaces.MultiBinary(2), {"clip_range": lambda left: 0.1 + left, "ent_coef": 0.1}),
        ("PPO", BOX, {"use_sde": True, "sde_sample_freq": 4, "ent_coef": 0.1}),
        ("PPO", BOX, {"use_sde": True, "policy_kwargs": {"use_expln": True, "full_std": False}}),
        ("A2C", None, {}),
        ("A2C", BOX, {"normalize_advantage": True, "use_rms_prop": False, "ent_coef": 0.1, "gae_lambda": 0.7}),
        ("A2C", BOX, {"use_sde": True, "rms_prop_eps": 1e-2, "vf_coef": 0.1}),
        ("TRPO", None, {}),
        ("TRPO", spaces.MultiBinary(2), {"cg_max_steps": 2}),
        ("TRPO", spaces.MultiDiscrete([2, 3]), {"n_critic_updates": 3}),
        ("TRPO", BOX, {"sub_sampling_factor": 3, "target_kl": 2.0, "line_search_shrinking_factor": 0.5}),
        ("TRPO", BOX, {"use_sde": True, "normalize_advantage": False, "cg_damping": 1.0}),
        ("TRPO", BOX, {"target_kl": 5.0, "line_search_max_iter": 1, "normalize_advantage": False}),
    ],
)
def test_an_update_and_its_logs_equal_sb3s(name, actions, options, monkeypatch):
    """SB3 collects and learns with its own code, on the actions that ours took."""
    monkeypatch.setattr(th, "randn_like", th.zeros_like)  # sb3-contrib starts its solver from noise.
    options = {"learning_rate": 0.003, "batch_size": 8} | options
    options = {key: value for key, value in options.items() if (name, key) != ("A2C", "batch_size")}
    ours, other = (
        randomize(make(name, make_vec_env(lambda: Noise(VECTOR, actions), 2), **options | extra), 0.2)
        for make, extra in ((quick, {"auto_scale": False}), (theirs, {}))
    )
    taken = []

    def seeding(model):
        train = model.train
        model._update = lambda rollout: (np.random.seed(1), type(model)._update(model, rollout))
        return lambda: (np.random.seed(1), train())

    def replay(observations):
        chosen = th.as_tensor(taken.pop(0))
        values, log_probs, _ = other.policy.evaluate_actions(
            observations, chosen.float() if chosen.ndim > 1 else chosen
        )
        return chosen, values, log_probs

    seeding(ours)
    other.train, other.policy.forward = seeding(other), replay
    logs = [record_logs(model) for model in (ours, other)]
    ours.learn(2 * ours.n_steps, lambda local, _: taken.append(local["actions"]) or True)
    other.learn(2 * other.n_steps)
    assert_allclose(weights(ours), weights(other), rtol=1e-3, atol=3e-5)
    for model in (ours, other):
        model.dump_logs()
    own, wanted = (one.rows[-1] for one in logs)
    assert wanted.keys() <= own.keys()
    for key in (key for key in wanted if key.startswith("train/")):
        assert own[key] == pytest.approx(wanted[key], rel=2e-3, abs=1e-5), key


@pytest.mark.parametrize("options", [{}, {"n_steps": 3, "gamma": 0.8}, {"max_grad_norm": 0.01}])
def test_a_dqn_update_equals_sb3s(options):
    other = theirs("DQN", Noise(), learning_starts=99, learning_rate=0.01, **options).learn(40)
    ours = sb3_ext.DQN.load(saved(other), Noise())
    assert (ours.auto_scale, ours.huber_delta) == (False, 1)
    other.save_replay_buffer(file := io.BytesIO())
    ours.load_replay_buffer(io.BytesIO(file.getvalue()))
    record_logs(ours)
    for model in (ours, other):
        np.random.seed(0)
        model.train(5, 16)
    assert_allclose(weights(ours), weights(other), atol=1e-5)
    assert ours.logger.name_to_value["train/loss"] == pytest.approx(other.logger.name_to_value["train/loss"], 1e-4)


@pytest.mark.parametrize("name", TWINS)
def test_sb3s_files_act_the_same_and_train_on(name):
    other = randomize(theirs(name, VecNormalize(make_vec_env(Noise, 2))).learn(32))
    ours = getattr(sb3_ext, name).load(saved(other), other.get_env())
    observations = np.random.normal(size=(50, 3))
    assert_array_equal(*(model.predict(observations, deterministic=True)[0] for model in (ours, other)))
    assert not np.array_equal(weights(ours.learn(32, reset_num_timesteps=False)), weights(other))
    assert ours.num_timesteps >= 64
    assert_array_equal(weights(type(ours).load(saved(ours))), weights(ours))


def test_a_maskable_ppo_file_keeps_its_masks():
    env = InvalidActionEnvDiscrete(6, n_invalid_actions=3)
    other = randomize(sb3_contrib.MaskablePPO("MlpPolicy", env, n_steps=16, batch_size=8).learn(16))
    ours, masks = sb3_ext.PPO.load(saved(other), env), np.tile([False, True, True], (6, 2))
    assert_array_equal(*(one.predict(np.arange(6), None, None, True, masks)[0] for one in (ours, other)))
    with pytest.raises(ValueError, match="needs one to act"):
        ours.predict(0)
    ours.learn(32, lambda local, _: local["action_masks"][0, local["actions"][0]])
    assert ours.num_timesteps == 32


@pytest.mark.parametrize(
    ("make", "opener", "named"),
    [
        (lambda: theirs("A2C", Noise()), "PPO", "sb3_ext.A2C"),
        (lambda: theirs("PPO", Noise()), "NPG", "sb3_ext.PPO"),
        (lambda: theirs("TRPO", Noise()), "DQN", "sb3_ext.TRPO"),
        (lambda: quick("REINFORCE", Noise()), "A2C", "sb3_ext.REINFORCE"),
        (lambda: sb3.SAC("MlpPolicy", Noise(VECTOR, BOX), buffer_size=9), "PPO", "stable_baselines3.SAC"),
        (lambda: sb3.DDPG("MlpPolicy", Noise(VECTOR, BOX), buffer_size=9), "PPO", "stable_baselines3.DDPG"),
        (lambda: sb3_contrib.QRDQN("MlpPolicy", Noise(), buffer_size=9), "DQN", "sb3_contrib.QRDQN"),
        (lambda: sb3_contrib.RecurrentPPO("MlpLstmPolicy", Noise()), "PPO", "sb3_contrib.RecurrentPPO"),
    ],
)
def test_another_algorithms_file_names_its_class(make, opener, named):
    with pytest.raises(ValueError, match=f"{named}.load"):
        getattr(sb3_ext, opener).load(saved(make()))


class Stubborn(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        actions = th.ones(len(obs), dtype=th.long)
        return actions, *self.evaluate_actions(obs, actions)[:2]


@pytest.mark.parametrize("name", TWINS[:3])
def test_what_was_written_for_sb3_runs_in_sb3s_own_loop(name):
    def in_units(size):
        return gym.wrappers.TransformReward(Noise(), lambda reward: size * reward)

    models = [quick(name, in_units(size), Stubborn).learn(48) for size in (1, 1024)]
    assert (models[0].rollout_buffer.actions == 1).all()
    assert models[1].value_scale == pytest.approx(1024 * models[0].value_scale, 0.05)
    assert_allclose(*(model.action_probabilities(np.ones(3)) for model in models), atol=2e-3)

    kind = type("Mine", (getattr(sb3_ext, name),), {"collect_rollouts": OnPolicyAlgorithm.collect_rollouts})
    wanted = weights(theirs(name, Noise()).learn(32))
    options = {"seed": 0, "auto_scale": False} | QUICK[name]
    assert_array_equal(weights(kind("MlpPolicy", Noise(), **options).learn(32)), wanted)
    assert_array_equal(weights(quick(name, Noise(), rollout_buffer_class=RolloutBuffer, **options).learn(32)), wanted)
    squashed = quick(name, Noise(VECTOR, BOX), use_sde=True, policy_kwargs={"squash_output": True}).learn(48)
    assert BOX.contains(squashed.predict(np.ones(3))[0])
    with pytest.raises(ValueError, match=r"forward.*action masks"):
        quick(name, gym.make("Taxi-v4"), Stubborn).learn(32)


@pytest.mark.parametrize("name", ["REINFORCE", "OffPolicyREINFORCE", "NPG", "LagrangianPG", "ActorCritic", "A3C"])
def test_gsde_learns_alike_on_both_paths(name):
    fast, general = (
        change(quick(name, Noise(VECTOR, spaces.Box(0, 800, (2,))), use_sde=True, sde_sample_freq=3)).learn(48)
        for change in (lambda model: model, force_autograd)
    )
    assert type(fast._actor.network) is not type(general._actor.network)
    assert fast.policy.log_std.shape == (64, 2)
    assert fast.policy.log_std.any()
    assert_allclose(weights(fast), weights(general), atol=1e-3)


def test_gsde_noise_is_sb3s_and_lasts_as_long_as_asked():
    still, seen = spaces.Box(1, 1, (3,)), []
    model = quick("PPO", Noise(still, spaces.Box(0, 800, (2,))), use_sde=True, sde_sample_freq=4)
    randomize(model, 0.1).learn(8, lambda local, _: seen.append(local["actions"][0, 0]) or True)
    assert [len(set(seen[start : start + 4])) for start in (0, 4)] == [1, 1]
    assert seen[0] != seen[4]
    assert_allclose(model.predict(np.zeros(3))[0], model.policy.predict(np.zeros(3))[0], rtol=1e-4)


def test_sb3s_own_loop_refuses_a_nan_too():
    env = gym.wrappers.TransformReward(Noise(), lambda _: np.nan)
    with pytest.raises(ValueError, match="NaN or infinite reward at timestep 1:"):
        quick("PPO", env, rollout_buffer_class=RolloutBuffer).learn(16)


@pytest.mark.parametrize("name", ["PPO", "A2C", "TRPO", "NPG", "LagrangianPG", "ActorCritic"])
@pytest.mark.parametrize(
    "layers",
    [{}, {"activation_fn": th.nn.ReLU, "ortho_init": True}, {"net_arch": []}, {"net_arch": {"pi": [], "vf": [8]}}],
)
def test_gsde_explores_from_the_first_step(name, layers):
    seen, model = [], quick(name, Noise(VECTOR, BOX), use_sde=True, sde_sample_freq=1, policy_kwargs=layers)
    model.learn(100, lambda local, _: seen.append(local["actions"][0]) or len(seen) < 4)
    assert np.std(seen, axis=0).min() > 0.2


def test_a_rise_in_all_of_ppos_values_reaches_states_not_yet_seen():
    def rise_far_away(**options):
        policy = sb3_ext.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu", **options).policy
        seen, optimizer = th.randn(128, 4), th.optim.Adam(policy.parameters(), 1e-3)
        for _ in range(40):
            optimizer.zero_grad()
            (policy.predict_values(seen) - 1).square().mean().backward()
            optimizer.step()
        return (
            policy.predict_values(4 * th.cat([th.eye(4), -th.eye(4)])).min() / policy.predict_values(seen).mean()
        ).item()

    assert rise_far_away() > 0.9
    assert rise_far_away(policy_kwargs={"ortho_init": True}) < 0.7


@pytest.mark.parametrize("name", ["PPO", "A2C", "TRPO", "DQN"])
def test_sb3_opens_a_model_without_scales(name, tmp_path):
    model = quick(name, "CartPole-v1", auto_scale=False).learn(20)
    model.save(tmp_path / "ours")
    theirs = model.TWIN.load(tmp_path / "ours", gym.make("CartPole-v1"))
    assert np.array_equal(weights(theirs), weights(model))


def test_a_longer_second_call_explores_again_as_in_sb3():
    def rate(kind):
        model = kind("MlpPolicy", "CartPole-v1", buffer_size=99).learn(20)
        return model.learn(980, At(31), reset_num_timesteps=False).exploration_rate

    assert rate(sb3_ext.DQN) == pytest.approx(rate(sb3_ext.DQN.TWIN), abs=0.01)


def test_a_subclass_logs_under_sb3s_name_and_its_callbacks_count_iterations(tmp_path):
    seen = []
    model = type("Mine", (sb3_ext.A2C,), {})("MlpPolicy", "CartPole-v1", n_steps=2, tensorboard_log=str(tmp_path))
    model.learn(4, lambda names, _: seen.append(names["iteration"]) or True)
    assert (seen, [path.name for path in tmp_path.iterdir()]) == ([0, 0, 1, 1], ["A2C_1"])
