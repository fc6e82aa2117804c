import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from numpy.testing import assert_allclose
from scipy import sparse

from tabular_envs import FiniteMDP, FiniteMDPEnv

TRANSITIONS = np.array([[[0.5, 0.5], [1, 0]], [[0, 1], [0.25, 0.75]]])
REWARDS = np.array([[1.0, 2], [3, 4]])


def test_dense_and_sparse_arrays_give_one_model():
    for transitions in (TRANSITIONS, TRANSITIONS.tolist(), sparse.coo_matrix(TRANSITIONS.reshape(4, 2))):
        env = FiniteMDPEnv(FiniteMDP.from_arrays(transitions, REWARDS))
        assert env.P[1] == {0: [(1, 1, 3, False)], 1: [(0.25, 0, 4, False), (0.75, 1, 4, False)]}
        assert list(env.P) == [0, 1]
    check_env(env, skip_render_check=True)


def test_terminal_states_end_the_episode_and_pay_nothing():
    mdp = FiniteMDP.from_arrays(TRANSITIONS, REWARDS, terminal=[1])
    assert sorted(mdp.outcomes(0, 0)) == [(0.5, 0, 1, False), (0.5, 1, 1, True)]
    assert mdp.outcomes(1, 1) == [(1, 1, 0, True)]
    assert mdp.initial_distribution.tolist() == [1, 0]


@pytest.mark.parametrize("env_id", ["FrozenLake8x8-v1", "CliffWalkingSlippery-v1", "Taxi-v4"])
def test_toy_text_is_read_outcome_for_outcome(env_id):
    env = gym.make(env_id).unwrapped
    ours = FiniteMDPEnv(FiniteMDP.from_env(env))
    for state, actions in env.P.items():
        for action, outcomes in actions.items():
            assert_allclose(np.array(ours.P[state][action], float), np.array(outcomes, float))
    assert_allclose(ours.initial_state_distrib, env.initial_state_distrib)
    assert (ours.mdp.action_masks is not None) == (env_id == "Taxi-v4")


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([(0.5, 0, 0, False)], "the probabilities sum to 0.5"),
        ([], "there is no outcome"),
        ([(1.5, 0, 0, False), (-0.5, 1, 0, False)], "the probability -0.5"),
        ([(np.nan, 0, 0, False)], "the probability nan"),
        ([(1, 0, np.inf, False)], "the reward inf"),
        ([(1, 2, 0, False)], "the next state 2"),
        ([(1, 2**32, 0, False)], "the next state 4294967296"),
        ([(1, 0)], "P must list"),
    ],
)
def test_a_bad_model_names_the_state_and_action(outcomes, message):
    good = [(1, 0, 0, False), (0, 1, 0, False)]
    with pytest.raises(ValueError, match=f"State 1, action 0: .*{message}"):
        FiniteMDP.from_table({0: {0: good, 1: good}, 1: {0: outcomes, 1: good}})


def test_wrong_shapes_and_envs_without_a_model_are_refused():
    with pytest.raises(ValueError, match=r"transitions must be \(2, 2, 2\)"):
        FiniteMDP.from_arrays(np.eye(2), REWARDS)
    with pytest.raises(ValueError, match="State 1 has no legal action"):
        FiniteMDP.from_arrays(TRANSITIONS, REWARDS, action_masks=[[1, 0], [0, 0]])
    for env in (gym.make("Blackjack-v1"), gym.make("Taxi-v4", fickle_passenger=True)):
        with pytest.raises(ValueError, match="has no model"):
            FiniteMDP.from_env(env)
