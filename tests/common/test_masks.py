"""No agent takes an illegal action, in training, evaluation or use."""

import io
import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from numpy.testing import assert_allclose
from sb3_contrib.common.maskable import evaluation
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import sb3_ext
from helpers import DEEP, actor_gradient, quick, randomize, record_logs, rollout_of, weights
from sb3_ext.common.masks import choice_sizes
from sb3_ext.ops.distributions import Bernoulli, Categorical, MultiCategorical
from toy_envs import VECTOR, Noise, Table

ONLINE = [name for name in DEEP if name not in ("BC", "DQfD", "OfflineDQN")]
SOURCES = "method", "info", "observation"


class Strict(gym.Wrapper):
    """Random masks, which the observation does not give away. An illegal action is an error."""

    def __init__(self, source, action_space=None):
        super().__init__(Noise(VECTOR, action_space))
        self.source, self.sizes = source, choice_sizes(self.action_space)
        if source == "method":
            self.action_masks = lambda: self.mask
        if source == "observation":
            self.observation_space = spaces.Dict(observation=VECTOR, action_mask=spaces.MultiBinary(sum(self.sizes)))

    def _with_mask(self, observation, *rest):
        self.mask = np.concatenate([np.arange(size) != self.np_random.integers(size + 1) for size in self.sizes])
        if self.source == "observation":
            observation = {"observation": observation, "action_mask": self.mask.astype(np.int8)}
        return observation, *rest[:-1], {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, **options):
        return self._with_mask(*self.env.reset(**options))

    def step(self, action):
        assert self.mask[np.cumsum([0, *self.sizes[:-1]]) + np.ravel(action).astype(int)].all()
        return self._with_mask(*self.env.step(action))


def agent(name, env, source, **options):
    return quick(name, env, "MultiInputPolicy" if source == "observation" else "MlpPolicy", **options)


@pytest.mark.parametrize(("name", "source"), [(name, SOURCES[index % 3]) for index, name in enumerate(ONLINE)])
def test_training_and_every_evaluator(name, source):
    def envs():
        return make_vec_env(lambda: Strict(source), 2)

    callbacks = [
        kind(envs(), n_eval_episodes=2, eval_freq=8, verbose=0) for kind in (EvalCallback, MaskableEvalCallback)
    ]
    model = agent(name, envs(), source).learn(64, callbacks)
    assert np.isfinite([*weights(model), *(one.best_mean_reward for one in callbacks)]).all()
    model.save(file := io.BytesIO())
    model = type(model).load(file)
    assert np.isfinite(sb3_ext.evaluate_policy(model, envs(), 4, deterministic=False)[0])
    if source == "method":
        assert np.isfinite(evaluation.evaluate_policy(model, envs(), 4)[0])
    if source != "observation":
        with pytest.raises(ValueError, match="action_masks="):
            model.predict(np.zeros(3))


@pytest.mark.parametrize("name", ["PPO", "NPG", "REINFORCE", "Rainbow"])
@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)])
def test_actions_of_several_choices(name, space):
    if name == "Rainbow" and isinstance(space, spaces.MultiBinary):
        with pytest.raises(ValueError, match="combinations"):
            quick(name, Noise(VECTOR, spaces.MultiDiscrete([100] * 4)))
        return
    options = {"ent_coef": 0.1} if name in ("PPO", "REINFORCE") else {}
    model = agent(name, VecNormalize(make_vec_env(lambda: Strict("info", space))), "info", **options).learn(64)
    assert np.isfinite(weights(model)).all()


def test_a_timeout_in_a_subprocess_keeps_its_step_and_its_final_mask():
    envs = SubprocVecEnv([lambda: Strict("method")], "fork")
    steps = quick("Retrace", envs).learn(60).replay_buffer.as_columns()
    envs.close()
    assert len(steps["actions"]) == 60
    assert not steps["next_action_masks"][steps["truncations"]].all()


def test_use_masks_false_ignores_them():
    with pytest.raises(AssertionError):
        quick("PPO", Strict("method"), use_masks=False).learn(64)


@pytest.mark.parametrize(
    ("distribution", "mask", "legal"),
    [
        (Categorical(), [1, 0, 1, 1], [0, 2, 3]),
        (MultiCategorical([2, 3]), [1, 1, 1, 0, 1], [[0, 0], [0, 2], [1, 0], [1, 2]]),
        (Bernoulli(), [1, 1, 0, 1, 1, 0], [[0, 1, 0], [1, 1, 0]]),
    ],
)
def test_a_masked_distribution_against_enumeration(distribution, mask, legal):
    legal, bits = np.array(legal), isinstance(distribution, Bernoulli)
    old, new = np.random.default_rng(0).normal(size=(2, len(mask) // (1 + bits)))

    def log_probs(logits):
        places = legal if legal.ndim == 1 else legal + np.array([0, 2][: legal.shape[1]] * (not bits) or 0)
        totals = th.tensor(legal).double() @ logits if bits else logits[places].reshape(len(legal), -1).sum(1)
        return totals.log_softmax(0)

    def slope(function):
        return th.autograd.functional.jacobian(function, th.tensor(new)).numpy()

    def entropy(logits):
        return -(log_probs(logits).exp() @ log_probs(logits))

    def kl(logits):
        return log_probs(th.tensor(old)).exp() @ (log_probs(th.tensor(old)) - log_probs(logits))

    masks = np.array([mask] * len(legal), bool)
    before, after = (distribution.masked(np.tile(one, (len(legal), 1)), masks) for one in (old, new))
    chances, scores = log_probs(th.tensor(new)).exp().numpy(), slope(log_probs)
    for found, wanted in [
        (distribution.log_prob(after, legal), np.log(chances)),
        (distribution.score(after, legal), scores),
        (distribution.entropy(after)[0], entropy(th.tensor(new))),
        (distribution.entropy_gradient(after)[0], slope(entropy)),
        (distribution.kl(before, after)[0], kl(th.tensor(new))),
        (distribution.kl_gradient(before, after)[0], slope(kl)),
        (distribution.fisher(after)(np.tile(old, (len(legal), 1)))[0], (scores.T * chances) @ scores @ old),
    ]:
        assert_allclose(found, wanted, atol=1e-9)


@pytest.mark.parametrize("baseline", ["optimal", "optimal_timestep", "optimal_state"])
def test_reinforce_is_unbiased_on_a_masked_mdp(baseline):
    env, masks = Table([[1, -1, 1], [-1, -1, -1]], [[1, 6, 2], [3, 0.5, 4]]), np.array([[1, 1, 0], [0, 1, 1]], bool)
    options = {"gamma": 1, "learning_rate": 1.0, "policy_kwargs": {"net_arch": [3], "optimizer_class": th.optim.SGD}}
    model = randomize(quick("REINFORCE", env, baseline=baseline, **options))
    record_logs(model)
    logits = model.policy.get_distribution(th.arange(2)).distribution.logits
    policy, start, mean = logits.masked_fill(~th.tensor(masks), -th.inf).softmax(1), weights(model), 0
    paths = [path for path in env.paths() if all(masks[step[:2]] for step in path)]
    chances = [th.stack([policy[step[:2]] for step in path]).prod() for path in paths]
    wanted = actor_gradient(
        model, sum(p * sum(step[2] for step in path) for p, path in zip(chances, paths, strict=True))
    )
    for (first, one), (second, other) in itertools.product(zip(chances, paths, strict=True), repeat=2):
        rollout, before, model._baseline_sums = rollout_of([one, other]), model._actor.parameters.values.copy(), {}
        rollout.columns["action_masks"] = masks[rollout.observations]
        model._update(rollout)
        mean += (first * second).item() * (model._actor.parameters.values - before)
        model.policy.load_from_vector(start)
    assert_allclose(mean, wanted, atol=2e-5)
