"""OfflineDQN, and learning without an env for all three agents that take a log."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.callbacks import CheckpointCallback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers import FROM_LOGS, quick, record_logs, set_q_table, weights
from sb3_ext import BC, Demonstrations, DQfD, OfflineDQN
from sb3_ext.tabular import policy_evaluation, value_iteration
from tabular_envs import FiniteMDP, FiniteMDPEnv
from toy_envs import MIXED, VECTOR, Noise

TABLE = {"net_arch": [], "optimizer_class": th.optim.SGD}


def one_step(state, action, reward, reached, **more):
    flags = {"terminations": [False], "truncations": [True]}
    return {"observations": [state, reached], "actions": [action], "rewards": [reward]} | flags | more


def test_the_targets_the_penalty_and_the_clone_on_a_worked_case():
    options = {"gamma": 0.5, "support": 0.3, "conservatism": 2.0, "auto_scale": False, "max_grad_norm": None}
    options |= {"action_space": spaces.Discrete(3), "policy_kwargs": TABLE}
    model = OfflineDQN("MlpPolicy", None, 1.0, demonstrations=[one_step(0, 1, 1, 1)], **options)
    q_table, logits = np.array([[0.0, 1, 2], [1, 2, 9]]), np.log([[0.2, 0.2, 0.6], [0.6, 0.3, 0.1]])
    set_q_table(model.q_net, q_table)
    set_q_table(model.q_net_target, [[0, 0, 0], [7, 4, 9]])
    set_q_table(model.policy.logger_net, logits)
    assert model.predict([0, 1], deterministic=True)[0].tolist() == [2, 1]
    assert model.predict(1, deterministic=True, action_masks=[0, 1, 1])[0] == 2
    model.learn(1)
    # The third action is not supported in state 1, so the online network picks the second: the target is 1 + ½·4.
    taken, softmax = np.eye(3)[1], np.exp(q_table[0]) / np.exp(q_table[0]).sum()
    assert_allclose(
        model.q_net.q_net[0].weight.detach().T[0], q_table[0] + 2 * taken - 2 * (softmax - taken), atol=1e-6
    )
    assert_allclose(model.policy.logger_net.q_net[0].weight.detach().T[0], logits[0] - [0.2, -0.8, 0.6], atol=1e-6)


def test_it_beats_a_poor_logger_and_never_takes_what_the_log_lacks():
    rng = np.random.default_rng(0)
    transitions, rewards = rng.dirichlet(np.ones(6) / 3, (6, 4)), 1000 * rng.random((6, 4))
    mdp, known = (FiniteMDP.from_arrays(transitions[:, :n], rewards[:, :n] - 2000) for n in (4, 3))
    worst, env = rewards[:, :3].argmin(1), gym.wrappers.TimeLimit(FiniteMDPEnv(mdp), 20)
    log = Demonstrations.collect(lambda s: worst[s] if rng.random() < 0.4 else rng.integers(3), env, 100, seed=0)
    options = {"demonstrations": log, "action_space": env.action_space, "policy_kwargs": {"net_arch": [32]}, "seed": 0}
    model = OfflineDQN("MlpPolicy", None, gamma=0.7, **options).learn(200_000)
    chosen = model.predict(np.arange(6), deterministic=True)[0]
    assert chosen.max() < 3
    best, ours, cloned = (
        policy_evaluation(known, one, 0.7).mean() for one in (value_iteration(known, 0.7).policy, chosen, worst)
    )
    assert ours - cloned > 0.95 * (best - cloned)
    assert model.q_values(np.arange(6))[np.arange(6), chosen].mean() == pytest.approx(ours, rel=0.05)


def test_powers_of_two_change_nothing():
    log, found = Demonstrations.collect(lambda state: int(state[0] > 0), Noise(), 8, seed=0), []
    for gains, pay in [(1, 1), (np.float32([1024, 1, 1 / 64]), 4096)]:
        scaled = [vars(one) | {"observations": one.observations * gains, "rewards": one.rewards * pay} for one in log]
        model = OfflineDQN("MlpPolicy", None, demonstrations=scaled, seed=0).learn(3000)
        found.append(model.q_values(scaled[0]["observations"]) / pay)
    assert_array_equal(*found)


def test_the_exported_policy_keeps_to_the_support_and_the_masks(tmp_path):
    runtime, rng = pytest.importorskip("onnxruntime"), np.random.default_rng(0)
    states, masks = rng.normal(size=(201, 3)).astype(np.float32), rng.random((201, 3)) < [1, 0.5, 0.5]
    actions, flags = (masks * rng.random((201, 3))).argmax(1)[:-1], np.zeros(200)
    episode = {"observations": states, "actions": actions, "rewards": actions, "action_masks": masks}
    log = [episode | {"terminations": flags, "truncations": flags}]
    model = OfflineDQN("MlpPolicy", None, demonstrations=log, seed=0).learn(5000)
    free, model.support = model.predict(states, deterministic=True, action_masks=masks)[0], 0.8
    model.export(tmp_path / "policy.onnx")
    exported = runtime.InferenceSession(tmp_path / "policy.onnx").run(
        None, {"observation": states, "action_mask": masks}
    )
    assert_array_equal(exported[0], model.predict(states, deterministic=True, action_masks=masks)[0])
    assert (exported[0] != free).any()


class Untouchable(Noise):
    def reset(self, **_):
        raise AssertionError("The env was reset")


def from_log(model, n_updates, **options):
    if isinstance(model, DQfD):
        return model.pretrain(n_updates, **options)
    return model.learn(n_updates * model.batch_size, **options)


@pytest.fixture
def log():
    return Demonstrations.collect(lambda state: int(state[0] > 0) * 2, Noise(), 10, seed=0)


@pytest.mark.parametrize("env", [None, Untouchable()])
@pytest.mark.parametrize("name", FROM_LOGS)
def test_logs_and_callbacks_need_no_env(name, env, log, tmp_path):
    model = quick(name, env, demonstrations=log, tensorboard_log=str(tmp_path))
    period = 5 if name == "DQfD" else 20
    from_log(model, 10, callback=CheckpointCallback(period, tmp_path), progress_bar=True, log_interval=5)
    keys = EventAccumulator(str(next(tmp_path.glob(f"{name}*_1")))).Reload().Tags()["scalars"]
    assert {"train/loss", "eval/held_out_loss", "eval/held_out_agreement"} <= set(keys)
    loaded = type(model).load(tmp_path / f"rl_model_{2 * period}_steps.zip", Untouchable())
    assert_array_equal(weights(loaded), weights(model))
    assert not np.array_equal(weights(from_log(loaded, 2)), weights(model))
    assert (model.env is None) == (env is None)


@pytest.mark.parametrize("name", FROM_LOGS)
def test_held_out_episodes_are_not_learned_from(name):
    options = {"held_out": 0.5, "action_space": spaces.Discrete(2), "observation_space": spaces.Discrete(2)}
    options |= {"auto_scale": False, "policy_kwargs": TABLE} | ({"l2_weight": 0} if name == "DQfD" else {})
    model = quick(name, None, demonstrations=[one_step(0, 1, 1, 0), one_step(1, 1, 1, 1)], **options)
    layer, logs = model.policy.action_net if name == "BC" else model.q_net.q_net[0], record_logs(model)
    before = layer.weight.detach().clone()
    from_log(model, 5)
    assert (layer.weight != before).any(0).tolist() == [True, False]
    assert logs.column("eval/held_out_loss")[-1] == pytest.approx(model.held_out_loss())


@pytest.mark.parametrize(
    ("observed", "taken"),
    [
        (VECTOR, spaces.Discrete(3)),
        (spaces.Discrete(4), spaces.MultiDiscrete([2, 3])),
        (MIXED, spaces.Box(-2, 5, (2,))),
    ],
)
def test_the_spaces_that_a_log_implies_fit_its_env(observed, taken):
    env, policy = Noise(observed, taken), "MultiInputPolicy" if observed is MIXED else "MlpPolicy"
    taken.seed(0)
    log = Demonstrations.collect(lambda _: taken.sample(), env, 20, seed=0)
    model = BC(policy, None, demonstrations=log).learn(64)
    model.set_env(env)
    assert taken.contains(model.predict(env.reset()[0])[0])


def test_spaces_that_do_not_fit_are_refused(log):
    model = quick("OfflineDQN", None, demonstrations=log)
    with pytest.raises(ValueError, match="action_space="):
        model.set_env(Noise(VECTOR, spaces.Discrete(4)))
    with pytest.raises(ValueError, match="Leave one of them out"):
        quick("OfflineDQN", Noise(), demonstrations=log, action_space=spaces.Discrete(4))
    with pytest.raises(ValueError, match="not numbered 0, 1, 2"):
        quick("OfflineDQN", None, demonstrations=[one_step(0, 0.5, 1, 1)])
    with pytest.raises(ValueError, match="no env"):
        quick("DQfD", None, demonstrations=log).learn(1)


@pytest.mark.parametrize("name", ["DQfD", "OfflineDQN"])
def test_learning_goes_on_in_an_env(name, log):
    model = from_log(quick(name, None, demonstrations=log), 5)
    model.set_env(Noise())
    model.online = True
    model.learn(20)
    assert model.replay_buffer.size() == 20
    assert len(set(model.replay_buffer.draw(20_000)[0])) == 70
