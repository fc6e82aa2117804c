"""Gymnasium's vector envs, in each of their three ways to reset."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_array_equal
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor

import sb3_ext
from helpers import DEEP, quick, weights
from sb3_ext.pictures.env_copy import EnvCopy
from toy_envs import Noise

ONLINE = [name for name in DEEP if name not in ("BC", "DQfD", "OfflineDQN")]
#: The last cannot reset one env alone, so it takes filler steps.
MODES = ["SameStep", "Disabled", "NextStep", "filler"]


class Counter(gym.Env):
    """Observes its clock, pays 1 a step, and allows only the action of the clock's parity or 2."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(3)

    def __init__(self, length, source=None):
        self.length, self.source, self.n_steps = length, source, 0
        if source == "method":
            self.action_masks = self._mask

    def _mask(self):
        return np.array([self.time % 2 == 0, self.time % 2 == 1, True]) & (self.time < 3 or self.length == 4)

    def _result(self):
        return self.time, {"action_mask": self._mask()} if self.source == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self._result()

    def step(self, action):
        assert self.source is None or self._mask()[action]
        self.time, self.n_steps = self.time + 1, self.n_steps + 1
        (observation, info), over = self._result(), self.time == self.length
        return observation, 1.0, over and self.length == 3, over and self.length == 4, info


def counters(mode, source=None, kind=SyncVectorEnv):
    makers = [lambda length=length: Counter(length, source) for length in (3, 4)]
    envs = kind(makers, autoreset_mode=AutoresetMode("NextStep" if mode == "filler" else mode))
    return VectorWrapper(envs) if mode == "filler" else envs


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", [None, "info", "method"])
def test_replay_holds_each_real_step_and_no_other(mode, source):
    envs = counters(mode, source)
    model = quick("Retrace", envs).learn(60)
    steps = model.replay_buffer.as_columns()
    assert model.num_timesteps == len(steps["rewards"]) or (mode, source) == ("SameStep", "method")
    assert model.num_timesteps == sum(env.n_steps for env in envs.unwrapped.envs)
    assert (steps["rewards"] == 1).all()
    assert_array_equal(steps["next_observations"], steps["observations"] + 1)
    assert set(steps["next_observations"][steps["terminations"]]) == {3}
    assert {(info["r"], info["l"]) for info in model.ep_info_buffer} == {(3, 3), (4, 4)}
    if source:
        assert (steps["next_action_masks"][steps["next_observations"] == 4] == [True, False, True]).all()
        assert model.predict(1, deterministic=True)[0] in (1, 2)
    returns = sb3_ext.evaluate_policy(model, counters(mode, source), 4, return_episode_rewards=True)
    assert list(map(sorted, returns)) == [[3, 3, 4, 4]] * 2


@pytest.mark.parametrize("mode", MODES)
def test_a_rollout_holds_each_real_step_and_its_return_stops_with_its_episode(mode):
    model = quick("PPO", counters(mode), gamma=1, gae_lambda=1, auto_scale=False, learning_rate=0)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(100)
    (batch,) = model.learn(1).rollout_buffer.get()
    assert len(batch.returns) == model.num_timesteps == (25 if mode == "filler" else 32)
    reached = set((batch.returns + batch.observations[:, 0]).tolist())
    assert {3, 104} <= reached <= {3, 101, 102, 104}


@pytest.mark.parametrize("name", ONLINE)
def test_every_agent_learns_from_a_native_vector_env(name):
    model, seen = quick(name, gym.make_vec("CartPole-v1", 3)), []
    before = weights(model)
    model.learn(300, lambda local, _: seen.append(local["rewards"].sum()) or True)
    assert sum(seen) == model.num_timesteps
    assert all(info["r"] == info["l"] for info in model.ep_info_buffer)
    assert not np.array_equal(weights(model), before)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["QLearning", "SARSA", "MonteCarlo"])
def test_tabular_agents_count_real_steps(name, mode):
    envs = counters(mode)
    model = quick(name, envs, gamma=1.0).learn(3000)
    assert model.num_timesteps == sum(env.n_steps for env in envs.unwrapped.envs)
    assert model.q_table[0].max() - model.q_table[1].max() == pytest.approx(1, abs=0.3)
    assert model.q_table[2].max() < 2.5


def test_the_same_envs_give_the_same_model_as_in_sb3s_vec_env():
    envs = make_vec_env("CartPole-v1", 2), gym.make_vec("CartPole-v1", 2, "sync")
    assert_array_equal(*(weights(quick("PPO", one).learn(128)) for one in envs))


def test_processes_attributes_and_evaluation():
    envs = counters("NextStep", "method", AsyncVectorEnv)
    evaluation = EvalCallback(sb3_ext.GymVecEnv(counters("filler", "info")), eval_freq=8, n_eval_episodes=2, verbose=0)
    model = quick("A2C", envs).learn(40, evaluation)
    assert evaluation.best_mean_reward == 3.5
    model.env.set_attr("n_steps", 7)
    assert model.env.get_attr("n_steps") == [7, 7]
    assert not model.env.has_attr("absent")
    model.env.close()


@pytest.mark.parametrize("as_dict", [False, True])
def test_sb3s_monitor_and_frame_stack_skip_filler_steps(as_dict):
    def clock(length):
        box, wrap = spaces.Box(0, 9, (1,)), (lambda part: {"clock": part}) if as_dict else (lambda part: part)
        space = spaces.Dict(wrap(box)) if as_dict else box
        return gym.wrappers.TransformObservation(Counter(length), lambda time: wrap(np.float32([time + 1])), space)

    envs = sb3_ext.GymVecEnv(VectorWrapper(SyncVectorEnv([lambda: clock(3), lambda: clock(4)])))
    model = quick(
        "DQN", VecMonitor(VecFrameStack(envs, 2)), policy="MultiInputPolicy" if as_dict else "MlpPolicy"
    ).learn(40)
    seen = model.replay_buffer.as_columns()["observations"]
    assert set(map(tuple, seen["clock"] if as_dict else seen)) == {(0, 1), (1, 2), (2, 3), (3, 4)}
    assert {(info["r"], info["l"]) for info in model.ep_info_buffer} == {(3, 3), (4, 4)}


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("wrap", [lambda envs: envs, gym.wrappers.vector.DictInfoToList])
def test_gymnasiums_own_statistics_leave_the_logged_episodes_right(mode, wrap):
    envs = SyncVectorEnv([lambda length=length: Noise(length=length) for length in (3, 7)], autoreset_mode=mode)
    model = quick("DQN", wrap(gym.wrappers.vector.RecordEpisodeStatistics(envs))).learn(60)
    assert {episode["l"] for episode in model.ep_info_buffer} == {3, 7}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", [None, "info", "method"])
def test_collected_episodes_hold_each_real_step_and_no_other(mode, source):
    episodes = sb3_ext.Demonstrations.collect(lambda _: 2, counters(mode, source), 7)
    assert len(episodes) == 7
    seen = {(*episode.observations.tolist(), sum(episode.rewards)) for episode in episodes}
    assert seen == {(0, 1, 2, 3, 3), (0, 1, 2, 3, 4, 4)}


def test_a_study_scores_on_a_vector_env(tmp_path):
    options = {"n_evaluations": 1, "n_eval_episodes": 2, "n_jobs": 1, "progress_bar": False}
    result = sb3_ext.compare(["ext_a2c"], {"counters": lambda: counters("filler")}, 20, 1, tmp_path, **options)
    assert result.summary[0].iqm == 3.5


def test_what_cannot_be_stepped_exactly_is_refused():
    (partial := counters("filler")).is_async = True
    with pytest.raises(ValueError, match="batch_size"):
        quick("DQN", partial)
    step = (forgetful := counters("SameStep")).step
    forgetful.step = lambda actions: (*step(actions)[:4], {})
    with pytest.raises(ValueError, match="final_obs"):
        quick("DQN", forgetful).learn(20)


def test_a_vector_env_is_shown_as_the_agent_knows_it():
    def shown(envs):
        return EnvCopy(quick("A2C", envs), None, None)

    assert shown(gym.make_vec("CartPole-v1", 2, sutton_barto_reward=True)).bare._sutton_barto_reward
    doubled = gym.make_vec(
        "CartPole-v1", 2, "sync", wrappers=[lambda env: gym.wrappers.TransformReward(env, (2.0).__mul__)]
    )
    (env := shown(gym.wrappers.vector.RecordEpisodeStatistics(doubled)).wrapped).reset()
    assert env.step(0)[1] == 2
    with pytest.raises(ValueError, match="wrappers cannot be copied"):
        shown(gym.wrappers.vector.NormalizeReward(doubled))


def test_a3c_refuses_a_pool_of_threads():
    pool = type("Pool", (SyncVectorEnv,), {"__module__": "envpool.python"})([lambda: Counter(3)])
    with pytest.raises(ValueError, match="cannot copy one out of a Pool"):
        quick("A3C", pool).learn(10)
