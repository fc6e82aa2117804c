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


#: Three states in a row. Action 0 stays, and action 1 moves right half of the time.
CHAIN = np.array([[[1, 0, 0], [0.5, 0.5, 0]], [[0, 1, 0], [0, 0.5, 0.5]], [[0, 0, 1], [0, 0, 1]]])
COSTS = -np.arange(1.0, 7).reshape(3, 2)


def table(mdp):
    return dict(FiniteMDPEnv(mdp).P)


@pytest.mark.parametrize("terminal", [[0, 0, 1], [0.0, 0, 1], np.array([False, False, True]), 2, {2}, (-1,), [2, 2]])
def test_terminal_is_flags_or_state_numbers(terminal):
    mdp = FiniteMDP.from_arrays(CHAIN, COSTS, terminal)
    assert mdp.outcomes(1, 1) == [(0.5, 1, -4, False), (0.5, 2, -4, True)]
    assert mdp.initial_distribution.tolist() == [0.5, 0.5, 0]
    assert mdp.action_masks is None


@pytest.mark.parametrize(
    ("terminal", "message"),
    [
        ([0, 1], "ambiguous"),
        ([0, 0, 1], "must be 2 flags"),
        ([True], "must be 2 flags"),
        ([2], "below 2"),
        ([0.5], "int"),
    ],
)
def test_a_doubtful_terminal_is_refused(terminal, message):
    with pytest.raises(ValueError, match=f"terminal.*{message}"):
        FiniteMDP.from_arrays(TRANSITIONS, REWARDS, terminal)


@pytest.mark.parametrize("mark", ["reward", "reward of each outcome", "zeros", "stored zeros"])
def test_an_illegal_pair_is_masked(mark):
    transitions, rewards = CHAIN.copy(), COSTS.copy()
    transitions[2] = 0
    if "reward" in mark:
        transitions[0, 1], rewards[0, 1] = np.nan, -np.inf  # QuantEcon allows anything in such a row.
        rewards = rewards if mark == "reward" else np.where(CHAIN > 0, rewards[..., None], -np.inf)
    elif mark == "zeros":
        transitions[0, 1] = 0
    else:
        transitions = sparse.csr_array(transitions.reshape(6, 3))
        transitions.data[1:3] = 0
    mdp = FiniteMDP.from_arrays(transitions, rewards, [2], action_masks=[[1, 1], [0, 1], [0, 0]])
    assert mdp.action_masks.tolist() == [[True, False], [False, True], [True, True]]
    assert [mdp.outcomes(0, 1), mdp.outcomes(1, 0)] == [[(1, 0, 0, False)], [(1, 1, -3, False)]]
    assert FiniteMDP.from_arrays(transitions, rewards, [2]).action_masks.sum(1).tolist() == [1, 2, 2]
    with pytest.raises(ValueError, match=r"State 2 has no legal action.*terminal"):
        FiniteMDP.from_arrays(transitions, rewards)


def test_pymdptoolboxs_layout_and_a_reward_for_each_outcome():
    by_action, rewards = CHAIN.swapaxes(0, 1), np.arange(18).reshape(3, 2, 3)
    whole = FiniteMDP.from_arrays(CHAIN, rewards)
    assert whole.outcomes(1, 1) == [(0.5, 1, 10, False), (0.5, 2, 11, False)]
    for convert in (np.array, lambda array: list(map(sparse.csr_matrix, array))):
        transitions = convert(by_action)
        assert table(FiniteMDP.from_arrays(transitions, convert(rewards.swapaxes(0, 1)), None, True)) == table(whole)
        for given in (transitions, sparse.csr_array(by_action.reshape(6, 3))):
            mdp = FiniteMDP.from_arrays(given, COSTS, action_first=True)
            assert table(mdp) == table(FiniteMDP.from_arrays(CHAIN, COSTS))
        for paid in (COSTS, rewards.swapaxes(0, 1)):
            with pytest.raises(ValueError, match="pass action_first=True"):
                FiniteMDP.from_arrays(transitions, paid)
