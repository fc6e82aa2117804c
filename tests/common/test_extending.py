"""What a user writes in torch takes effect, or is refused by name."""

import inspect
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, logsumexp
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import sb3_ext
from extending.constrained import ConstrainedPG
from extending.munchausen import MunchausenDQN
from helpers import DEEP, EXPORTED, QUICK, quick, randomize, record_logs, set_q_table, weights
from toy_envs import VECTOR, Noise, Table, branching_mdp

STEPPING = [
    "REINFORCE",
    "OffPolicyREINFORCE",
    "NPG",
    "LagrangianPG",
    "ActorCritic",
    "A3C",
    "ACER",
    "Retrace",
    "Rainbow",
]
ROOT = Path(sb3_ext.__file__).parent.parent


def subclass(name, env=None, options=None, **methods):
    kind = type("Mine", (getattr(sb3_ext, name),), methods)
    return kind("MlpPolicy", env or Noise(), **{"seed": 0, "device": "cpu"} | QUICK[name] | (options or {}))


def outputs_term(batch):
    if hasattr(batch, "distribution"):
        return -batch.distribution.log_prob(th.zeros_like(batch.actions)).mean()
    return (batch.q_values.logsumexp(1) - batch.q_values[:, 0]).mean() / batch.value_scale


@pytest.mark.parametrize("name", STEPPING)
def test_a_term_on_the_outputs_steers_the_policy_and_a_zero_term_changes_nothing(name):
    rate = {"learning_rate": 0.01} | {"NPG": {"target_kl": 0.03}, "OffPolicyREINFORCE": {"n_episodes": 2}}.get(name, {})
    model = subclass(name, options=rate, extra_loss=lambda _, batch: 1000 * outputs_term(batch))
    model.learn(120 if name == "NPG" else 400)  # Steps of a fixed KL would wander off again once the policy is there.
    assert (model.predict(np.random.uniform(-1, 1, (50, 3)), deterministic=True)[0] == 0).mean() > 0.9
    idle = subclass(name, extra_loss=lambda _, batch: 0 * outputs_term(batch)).learn(40)
    assert_allclose(weights(idle), weights(subclass(name).learn(40)), atol=1e-6)


@pytest.mark.parametrize("name", ["REINFORCE", "ActorCritic", "DoubleDQN", "C51"])
def test_the_terms_gradient_is_autograds(name):
    """With SGD at rate 1, a term moves the weights further by exactly its gradient."""
    expected = []

    def term(network, q_or_distribution, values, batch):
        taken = batch.actions.view(-1, 1)
        if isinstance(q_or_distribution, th.Tensor):
            loss = (q_or_distribution.logsumexp(1, keepdim=True) - q_or_distribution.gather(1, taken)).mean()
        else:
            loss = (q_or_distribution.log_prob(taken[:, 0]) * q_or_distribution.entropy()).mean()
        return loss + (0 if values is None else (values**2).mean()) + next(network.parameters()).square().sum()

    def extra_loss(self, batch):
        twin, critic = deepcopy(self.policy), name == "ActorCritic"
        if name in ("DoubleDQN", "C51"):
            given, plain = (batch.q_values, None), (twin.q_net(batch.observations), None)
        else:
            given = batch.distribution, batch.values if critic else None
            plain = (
                twin.get_distribution(batch.observations),
                twin.predict_values(batch.observations) if critic else None,
            )
        slopes = th.autograd.grad(term(twin, *plain, batch), list(twin.parameters()), materialize_grads=True)
        expected.append(th.cat([slope.ravel() for slope in slopes]).numpy())
        return term(self.policy, *given, batch)

    def one_update(**hook):
        options = {"learning_rate": 1.0, "max_grad_norm": None} | ({"baseline": "mean"} if name == "REINFORCE" else {})
        options["policy_kwargs"] = {"net_arch": [4], "optimizer_class": th.optim.SGD}
        model, updated = randomize(subclass(name, options=options, **hook), 0.3), []
        model._count_updates = lambda _: updated.append(weights(model))  # Before the scales rewrite the last layer.
        model.learn(10**6, lambda *_: not updated)
        return updated[0]

    assert_allclose(one_update() - one_update(extra_loss=extra_loss), expected[0], atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("term", "message"),
    [(lambda batch: batch.q_values, "scalar"), (lambda batch: batch.q_values.sum().detach(), "without a gradient")],
)
def test_a_term_that_cannot_work_is_refused(term, message):
    with pytest.raises(ValueError, match=message):
        subclass("Retrace", extra_loss=lambda _, batch: term(batch)).learn(20)


class Stubborn(ActorCriticPolicy):
    def forward(self, obs, deterministic=False):
        actions, values, log_probs = super().forward(obs, deterministic)
        return th.zeros_like(actions), values, log_probs


class Timid(ActorCriticPolicy):
    def evaluate_actions(self, obs, actions):
        values, log_probs, entropy = super().evaluate_actions(obs, actions)
        return values, log_probs / 2, entropy


class AlwaysLast(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return th.full((len(observation),), 2)


@pytest.mark.parametrize("name", ["REINFORCE", "NPG", "A3C", "ACER", "BC"])
def test_overrides_of_a_policy(name):
    for policy, method in ((Stubborn, "forward"), (Timid, "evaluate_actions")):
        with pytest.raises(ValueError, match=method):
            quick(name, Noise(), policy)
    assert set(quick(name, Noise(), AlwaysLast).predict(np.zeros((9, 3)))[0]) == {2}


def test_a_hook_on_the_whole_network_may_look_but_not_change():
    for model, change in (
        (quick("NPG", Noise()), lambda _, __, result: (result[0], result[1], result[2] + 1)),
        (quick("C51", Noise()), lambda _, __, q_values: q_values + 1),
    ):
        network, seen = getattr(model.policy, "q_net", model.policy), []
        network.register_forward_hook(lambda *_, seen=seen: seen.append(1))
        model.learn(40)
        assert seen
        network.register_forward_hook(change)
        with pytest.raises(ValueError, match="forward hook"):
            model.learn(40)


@pytest.mark.parametrize("name", ["LagrangianPG", "Retrace"])
@pytest.mark.parametrize("change", ["patch", "spectral_norm", "parametrization", "optimizer hook"])
def test_changes_that_torch_allows_take_effect(name, change):
    model, calls = quick(name, Noise()), []
    stack = model.q_net.q_net if name == "Retrace" else model.policy.mlp_extractor.policy_net
    if change == "patch":
        stack[1].forward = th.sin
    elif change == "spectral_norm":
        nn.utils.parametrizations.spectral_norm(stack[0])
    elif change == "parametrization":
        nn.utils.parametrize.register_parametrization(stack[0], "weight", nn.Softplus())
    before = stack[0].weight.detach().clone()
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        model.learn(48)
    observations = np.random.normal(size=(5, 3)).astype("f")
    model.policy.set_training_mode(False)
    if name == "Retrace":
        assert_allclose(model.q_values(observations), model.q_net(th.tensor(observations)).detach(), atol=1e-5)
    else:
        chances = model.policy.get_distribution(th.tensor(observations)).distribution.probs.detach()
        assert_allclose(model.action_probabilities(observations), chances, atol=1e-5)
    assert calls
    assert not th.equal(stack[0].weight, before)


@pytest.mark.parametrize(("name", "hook"), [("REINFORCE", "_weights"), ("Retrace", "_sample_action")])
def test_an_override_that_would_never_run_is_refused(name, hook):
    with pytest.raises(ValueError, match=f"never calls {hook}"):
        subclass(name, **{hook: lambda *_: None})


def test_sb3s_own_train_methods_run_in_a_subclass():
    settings = {"clip_range": lambda *_: 0.2, "clip_range_vf": None, "train": PPO.train}
    settings["options"] = {"max_grad_norm": 0.5}
    for model in (subclass("LagrangianPG", Noise(VECTOR, VECTOR), **settings), subclass("DoubleDQN", train=DQN.train)):
        before = weights(model)
        assert not np.array_equal(weights(model.learn(48)), before)


def test_train_and_callbacks_get_what_sb3_gives():
    seen, checked = [], []

    def watch(local, _):
        seen.append([local[name] for name in ("obs_tensor", "values", "log_probs", "n_steps", "actions")])
        return True

    def train(self):
        buffer, steps = self.rollout_buffer, seen[-16:]
        if len(seen) == 16:  # The first rollout was played before there were scales.
            return
        (batch,) = buffer.get()
        values, log_probs, _ = self.policy.evaluate_actions(batch.observations, batch.actions)
        assert_allclose(batch.old_values, values.detach()[:, 0], atol=1e-4, rtol=1e-4)
        assert_allclose(batch.old_log_prob, log_probs.detach(), atol=1e-4)
        assert_allclose(buffer.returns, buffer.advantages + buffer.values, atol=1e-4)
        for index, name in enumerate(["observations", "values", "log_probs"]):
            assert_allclose(np.ravel([step[index] for step in steps]), getattr(buffer, name).ravel(), atol=1e-4)
        assert [step[3] for step in steps] == list(range(16))
        assert buffer.episode_starts[:, 0].tolist() == [(16 + step) % 5 == 0 for step in range(16)]
        checked.append(1)

    env = make_vec_env(lambda: Noise(VECTOR, gym.spaces.Box(0, 900, (2,))), 2)
    randomize(subclass("LagrangianPG", env, train=train), 0.1).learn(64, watch)
    assert checked == [1]
    counts = []
    quick("Retrace", Noise()).learn(8, lambda at, _: counts.append(at["num_collected_steps"]) or "buffer_actions" in at)
    assert counts == [1, 2, 3, 4] * 2


def test_munchausen_targets_on_a_worked_case():
    options = {"policy_kwargs": {"net_arch": []}, "auto_scale": False, "gamma": 0.5, "temperature": 0.7}
    model, q = (
        MunchausenDQN("MlpPolicy", branching_mdp(), seed=0, **options).learn(40),
        np.array([[1, 4], [2, 1], [0, 0]]),
    )
    set_q_table(model.q_net_target, q)
    windows = model.replay_buffer.windows(np.arange(40), 1)
    states, reached = map(model.replay_buffer.observations_at, (windows.slots, windows.successors))
    bonus = 0.9 * np.maximum(0.7 * log_softmax(q / 0.7, 1), -1)[states, windows.actions[:, 0]]
    expected = windows.rewards[:, 0] + bonus + 0.5 * ~windows.terminated * 0.7 * logsumexp(q / 0.7, 1)[reached]
    assert_allclose(model._targets(model._online, model._target, windows), expected, rtol=1e-5)


def test_the_constrained_policy_meets_its_limit_at_the_exact_price():
    """Action 1 pays 1 and costs 1. With an entropy bonus β, P(1) = σ((1 − price) / β)."""

    class Costly(Table):
        def step(self, action):
            return *super().step(action)[:4], {"cost": float(action)}

    options = {"ent_coef": 0.3, "auto_scale": False, "baseline": "mean", "n_episodes": 20, "seed": 0}
    options["policy_kwargs"] = {"net_arch": [], "optimizer_class": th.optim.SGD}
    model = ConstrainedPG("MlpPolicy", Costly([[-1, -1]], [[0, 1]]), 0.5, cost_limit=0.25, **options)
    record_logs(model)
    model.learn(5000)
    assert model.action_probabilities(0)[1] == pytest.approx(0.25, abs=0.05)
    assert model.price == pytest.approx(1 + 0.3 * np.log(3), abs=0.1)


def test_the_examples_are_short():
    assert all(len(path.read_text("utf-8").splitlines()) < 25 for path in (ROOT / "examples/extending").glob("*.py"))


@pytest.mark.parametrize("agent", EXPORTED)
def test_a_constructor_shows_and_describes_its_arguments_and_stands_near_sb3(agent):
    for name, parameter in inspect.signature(agent).parameters.items():
        assert parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        assert name.startswith("_") or f":param {name}:" in agent.__doc__, name
    assert sum(base.__module__.startswith("sb3_ext") for base in agent.__mro__[1:]) <= 2


def test_a_misspelt_argument_is_a_type_error(tmp_path):
    (tmp_path / "use.py").write_text(
        'import sb3_ext\nsb3_ext.Rainbow("p", "e", gamma=0.9)\nsb3_ext.Rainbow("p", "e", gama=0.9)'
    )
    command = [sys.executable, "-m", "mypy", tmp_path / "use.py"]
    lines = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout.splitlines()
    (error,) = [line for line in lines if "error:" in line and "use.py" in line]
    assert 'Unexpected keyword argument "gama"' in error


#: Another value for each argument, where halving the number or flipping the switch will not do.
OTHER = {
    "learning_rate": 0.02,
    "max_grad_norm": 1e-4,
    "ent_coef": 0.5,
    "baseline": "mean",
    "importance": "one_step",
    "max_weight": 1.0,
    "max_episode_steps": 2,
    "solver": "exact",
    "advantage": "td",
    "trace": "tree_backup",
    "target_epsilon": 0.0,
    "huber_delta": 0.01,
    "priority_beta": 0.1,
    "exploration_fraction": 0.9,
    "exploration_initial_eps": 0.5,
    "v_min": -1.0,
    "v_max": 1.0,
    "buffer_size": 12,
    "gradient_steps": 2,
    "batch_size": 3,
    "n_epochs": 3,
    "n_critic_updates": 2,
    "n_workers": 2,
    "sub_sampling_factor": 2,
    "exploration_final_eps": 0.5,
    "replay_ratio": 3,
    "correction_clip": 0.5,
    "delta": 0.0,
    "sde_sample_freq": 4,
    "target_kl": 1e-5,
    "clip_range": 1e-3,
    "clip_range_vf": 1e-3,
    "rms_prop_eps": 1.0,
    "replay_buffer_class": dict,
    "rollout_buffer_class": dict,
    "replay_buffer_kwargs": {"handle_timeout_termination": False},
    "rollout_buffer_kwargs": {"size": 1},
    "policy_kwargs": {"activation_fn": nn.SiLU},
    "seed": 1,
}
#: These have tests of their own, since they do not change what is learned on this env.
ELSEWHERE = "policy env use_masks stats_window_size tensorboard_log verbose device start_method optimize_memory_usage"
ELSEWHERE += " line_search_shrinking_factor line_search_max_iter"
#: What must be set for an argument to matter within a few steps.
BESIDE = {"exploration_final_eps": {"exploration_fraction": 0}, "tau": {"delta": 0.0}, "trust_region": {"delta": 0.0}}
BESIDE |= {"exploration_fraction": {"learning_starts": 0}, "double": {"learning_rate": 0.1}}
BESIDE |= {"exploration_initial_eps": {"exploration_fraction": 1}, "target_kl": {"n_epochs": 4, "learning_rate": 0.01}}
BESIDE |= {"max_weight": {"n_epochs": 4}}


@pytest.mark.parametrize("name", [name for name in DEEP if name in STEPPING or name in ("PPO", "A2C", "TRPO", "DQN")])
def test_every_argument_changes_something_or_is_refused(name):
    signature, idle, trained = inspect.signature(getattr(sb3_ext, name)).parameters, [], {}

    def learned(**options):
        if str(options) not in trained:
            small = {"policy_kwargs": {"net_arch": [4]} | options.get("policy_kwargs", {})}
            trained[str(options)] = weights(quick(name, Noise(), **options | small).learn(64))
        return trained[str(options)]

    for argument in signature.keys() - {*ELSEWHERE.split(), "_init_setup_model"}:
        usual = QUICK[name].get(argument, signature[argument].default)
        other = not usual if isinstance(usual, bool) else OTHER.get(argument)
        other = type(usual or 1.0)((usual or 1.0) / 2) if other is None else other
        beside = {key: value for key, value in BESIDE.get(argument, {}).items() if key in signature}
        try:
            idle += [argument] * np.array_equal(learned(**beside, **{argument: other}), learned(**beside))
        except ValueError as error:
            assert argument in str(error)
    assert idle == []


@pytest.mark.parametrize("name", ["REINFORCE", "NPG", "ActorCritic", "ACER", "Rainbow"])
def test_a_float64_policy_and_betas_as_tensors(name):
    betas = {"optimizer_class": th.optim.Adam, "optimizer_kwargs": {"betas": (th.tensor(0.9), th.tensor(0.999))}}
    model, single = (quick(name, Noise(), policy_kwargs=betas) for _ in range(2))
    model.policy.double()
    np.random.seed(0)
    model.learn(40)
    np.random.seed(0)
    assert_allclose(weights(model), weights(single.learn(40)), atol=5e-3)


def test_a_policy_by_name_or_by_class_is_the_same_network():
    from stable_baselines3.dqn import MlpPolicy

    assert_array_equal(weights(quick("DoubleDQN", Noise(), MlpPolicy)), weights(quick("DoubleDQN", Noise())))
    cube = quick("DoubleDQN", Noise(gym.spaces.Box(-1, 1, (2, 3, 4))))
    assert cube.lr_schedule(1) == quick("DoubleDQN", Noise()).lr_schedule(1)
