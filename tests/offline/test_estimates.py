import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import quick, record_logs
from sb3_ext import BC, Demonstrations, EstimateCallback, OfflineDQN, QLearning, estimate_return
from sb3_ext.tabular import policy_evaluation
from tabular_envs import FiniteMDP
from toy_envs import IMAGE, MIXED, VECTOR, Noise

METHODS = ["fqe", "importance", "doubly_robust"]


class Fixed:
    """A table of chances. With `as_vector`, the state is the first feature of a noisy Box."""

    device = "cpu"

    def __init__(self, chances, gamma, as_vector=False):
        self.chances, self.gamma, self.action_space = np.array(chances, float), gamma, spaces.Discrete(len(chances[0]))
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,)) if as_vector else spaces.Discrete(len(chances))

    def action_probabilities(self, observations):
        return self.chances[observations.reshape(len(observations), -1)[:, 0].astype(int)]

    def predict(self, observations, deterministic):
        return self.action_probabilities(observations).argmax(1), None


def episode(states, actions, rewards, chances=None, terminated=True):
    last = np.arange(len(actions)) == len(actions) - 1
    flags = {"terminations": last & terminated, "truncations": last & (not terminated)}
    return {"observations": states, "actions": actions, "rewards": rewards, "probabilities": chances} | flags


def random_problem(seed, ends):
    """Five states and two actions. With `ends`, the last state is terminal."""
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(5), (5, 2)), rng.normal(1, 1, (5, 2)), np.arange(5) == (4 if ends else -1)


def sampled(problem, logger, n_episodes, length, seed, as_vector=False):
    (transitions, rewards, terminal), rng = problem, np.random.default_rng(seed)
    states, actions = np.zeros((n_episodes, length + 1), int), np.zeros((n_episodes, length), int)
    for t in range(length):
        actions[:, t] = rng.random(n_episodes) < logger[states[:, t], 1]
        reach = transitions[states[:, t], actions[:, t]].cumsum(1)[:, :-1]
        states[:, t + 1] = (reach < rng.random((n_episodes, 1))).sum(1)
    episodes = []
    for s, a in zip(states, actions, strict=True):
        size = terminal[s].argmax() or length
        s, a, pairs = s[: size + 1], a[:size], (s[:size], a[:size])
        seen = np.c_[s, rng.normal(size=size + 1)] if as_vector else s
        episodes.append(episode(seen, a, rng.normal(rewards[pairs], 0.3), logger[pairs], terminal[s[-1]]))
    return Demonstrations(episodes)


def truth(problem, chances, gamma):
    mdp = FiniteMDP.from_arrays(*problem[:2], terminal=problem[2])
    return policy_evaluation(mdp, np.array(chances, float), gamma)[0]


LOGGER = np.array([[0.7, 0.3], [0.4, 0.6], [0.5, 0.5], [0.7, 0.3], [0.5, 0.5]])
TARGET = np.array([[0.2, 0.8], [0.1, 0.9], [0.9, 0.1], [0.7, 0.3], [0.6, 0.4]])


@pytest.mark.parametrize(
    ("method", "ends", "deterministic"),
    [("fqe", False, True), ("importance", True, False), ("doubly_robust", True, True)],
)
def test_the_interval_holds_the_truth_in_90_of_100_logs(method, ends, deterministic, monkeypatch):
    monkeypatch.setattr("sb3_ext.offline.fitted_q.TableFit.n_fits", 25)
    monkeypatch.setattr("sb3_ext.offline.estimates.N_RESAMPLES", 25)
    problem, model = random_problem(0, ends), Fixed(TARGET, 0.8)
    exact = truth(problem, TARGET.round() if deterministic else TARGET, 0.8)
    logs = (sampled(problem, LOGGER, 40, 8, seed) for seed in range(100))
    found = [estimate_return(model, log, method, deterministic=deterministic) for log in logs]
    assert sum(one.low <= exact <= one.high for one in found) >= 90
    errors = np.array([one.value for one in found]) - exact
    assert abs(errors.mean()) < errors.std() / 2
    assert np.median([one.high - one.low for one in found]) < 12 * errors.std()


def test_each_method_on_a_worked_case():
    log = [
        episode([0, 1, 2], [0, 0], [1, 4], [0.5, 0.25]),
        episode([0, 1, 2], [0, 1], [3, 8], [0.5, 0.75]),
        episode([0, 2], [1], [6], [0.5]),
    ]
    model = Fixed([[0.75, 0.25], [0.5, 0.5], [1, 0]], 0.5)
    # Q(1,·) = 4, 8 and Q(0,·) = 2 + ½·6, 6. The weights are 1.5, 1.5, .5, and then 3, 1 and the ended episode's .5.
    expected = {"fqe": 0.75 * 5 + 0.25 * 6, "importance": (1.5 + 4.5 + 3) / 3.5 + 0.5 * (12 + 8) / 4.5}
    expected["doubly_robust"] = expected["fqe"] + (1.5 * (1 - 5) + 1.5 * (3 - 5)) / 3.5 + 0.5 * 6 * 3 / 3.5
    assert {method: estimate_return(model, log, method, deterministic=False).value for method in METHODS} == (
        pytest.approx(expected)
    )
    assert estimate_return(model, log, gamma=1).value == pytest.approx(2 + 4)


@pytest.mark.parametrize("method", METHODS)
def test_a_cut_episode_goes_on_and_long_products_stay_finite(method):
    log = [episode(np.zeros(size + 1), np.zeros(size), np.ones(size), np.full(size, 0.01), False) for size in (3, 500)]
    assert estimate_return(Fixed([[1, 0]], 0.99), log[:1] * 2, method).value == pytest.approx(100)
    assert estimate_return(Fixed([[1, 0]], 0.99), log[1:] * 2, method).value == pytest.approx(100)


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_actions_that_the_logger_never_takes_leave_no_confidence(method, as_vector):
    problem, logger = random_problem(1, False), np.eye(2)[[0] * 5]
    log = sampled(problem, logger, 30, 10, 0, as_vector)
    found = estimate_return(Fixed(1 - logger, 0.9, as_vector), log, method, n_updates=200)
    assert (found.low, found.high, found.coverage) == (-np.inf, np.inf, 0)
    partly = np.eye(2)[[0, 0, 1, 0, 0]]
    found = estimate_return(Fixed(partly, 0.9, as_vector), log, method, n_updates=200)
    assert found.coverage < 0.6
    assert found.low < truth(problem, partly, 0.9) < found.high


def test_the_importance_interval_shows_that_no_episode_agrees():
    problem = random_problem(2, False)
    log, model = sampled(problem, np.full((5, 2), 0.5), 20, 60, 0), Fixed(TARGET, 0.97)
    fitted, weighted = (estimate_return(model, log, method) for method in METHODS[:2])
    assert weighted.coverage < 0.3 < 0.99 < fitted.coverage
    assert weighted.low < fitted.low < truth(problem, TARGET.round(), 0.97) < fitted.high < weighted.high


@pytest.mark.parametrize("ends", [False, True])
def test_networks_find_the_value_in_any_units(ends):
    problem, model = random_problem(3, ends), Fixed(TARGET, 0.9, as_vector=True)
    log, exact = sampled(problem, LOGGER, 150, 20, 0, as_vector=True), truth(problem, TARGET.round(), 0.9)
    states = np.random.get_state()[1].copy(), th.get_rng_state()
    found = estimate_return(model, log, n_updates=400)
    assert found.low < exact < found.high < found.low + 0.6 * exact
    assert (np.random.get_state()[1] == states[0]).all()
    assert th.equal(th.get_rng_state(), states[1])
    rescaled = [vars(one) | {"observations": one.observations * [1, 4096], "rewards": one.rewards / 64} for one in log]
    small, plain = (estimate_return(model, one, n_updates=20) for one in (rescaled, log))
    assert_allclose([small.value * 64, small.high * 64], [plain.value, plain.high])


@pytest.mark.parametrize(
    "make",
    [
        lambda: sb3.PPO("MlpPolicy", VecNormalize(make_vec_env(Noise), False, clip_obs=0.1), device="cpu"),
        lambda: sb3.DQN("MultiInputPolicy", Noise(MIXED), buffer_size=10, device="cpu"),
        lambda: MaskablePPO("MlpPolicy", Noise(), device="cpu"),
        lambda: quick("DoubleDQN", Noise(IMAGE), "CnnPolicy"),
        lambda: QLearning("TabularPolicy", "Blackjack-v1"),
    ],
)
def test_a_policy_on_its_own_log_gets_its_mean_return(make):
    model = make()
    env = gym.make("Blackjack-v1") if isinstance(model, QLearning) else model.env
    log = Demonstrations.collect(model, env, 6, seed=0, deterministic=False)
    ended = [vars(one) | {"terminations": one.terminations | one.truncations} for one in log]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sb3_ext.offline.fitted_q.NetworkFit.n_fits", 2)
        patch.setattr("sb3_ext.offline.fitted_q.BATCH", 8)
        found = estimate_return(model, ended, "importance", 1, deterministic=False, n_updates=1)
    assert found.value == pytest.approx(log.returns.mean(), rel=1e-4)


def test_masks_limit_the_policy():
    masks = {"action_masks": [[1, 0], [1, 1]]}
    log = [episode([0, 1], [0], [1]) | masks, episode([0, 1], [1], [5]) | {"action_masks": np.ones((2, 2))}]
    model = BC("MlpPolicy", None, demonstrations=log[1:], learning_rate=0.1).learn(640)
    assert estimate_return(model, log).value == pytest.approx(3)
    model.use_masks = False
    assert estimate_return(model, log).value == pytest.approx(5)


def test_refusals_say_why():
    log, model = [episode([0, 1], [0], [1])], Fixed([[1, 0], [1, 0]], 0.9)
    vectors = Demonstrations.collect(lambda _: 0, Noise(), 1)
    for arguments, message in [
        ((model, log, "importance"), "needs the log's probabilities"),
        ((model, log, "doubly_robust"), "needs the log's probabilities"),
        ((model, log, "magic"), "method"),
        ((model, log, "fqe", 1.5), "gamma"),
        ((model, [log[0] | {"rewards": None}]), "no rewards"),
        ((model, [episode([0, 1], [2], [1])]), "episode 0: actions hold 2"),
        ((quick("NPG", Noise(VECTOR, VECTOR)), log), "Discrete actions"),
        ((RecurrentPPO("MlpLstmPolicy", Noise(), device="cpu"), vectors), "recurrent"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimate_return(*arguments)
    assert estimate_return(model, log).low == -np.inf
    with pytest.raises(ValueError, match="Did you mean method"):
        EstimateCallback(log, 10, metod="fqe")


def test_the_callback_keeps_the_best_checkpoint(tmp_path):
    log = sampled(random_problem(0, False), LOGGER, 40, 20, 0)
    model = OfflineDQN("MlpPolicy", None, gamma=0.8, demonstrations=log, seed=0)
    logs, callback = record_logs(model), EstimateCallback(log, 12_800, tmp_path / "best")
    model.learn(40_000, callback)
    model.learning_rate = 10.0
    model.learn(12_800, callback, reset_num_timesteps=False)
    assert list(callback.estimates) == [12_800, 25_600, 38_400, 40_000, 52_800]
    assert list(logs.column("estimate/value")) == [one.value for one in callback.estimates.values()]
    kept = OfflineDQN.load(tmp_path / "best" / "best_model.zip")
    assert kept.num_timesteps == callback.best_timestep < 52_800
    assert estimate_return(kept, log) == callback.best == max(callback.estimates.values(), key=lambda one: one.low)
