import pickle

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from sb3_ext.common.observations import join
from sb3_ext.replay.buffer import WindowBuffer
from sb3_ext.replay.sum_tree import SumTree
from toy_envs import IMAGE, MIXED, VECTOR

NUMBER, ACTIONS = spaces.Box(0, np.inf, (1,), np.float64), spaces.Discrete(5)


def add(buffer, before, after, reward=0.0, done=False, timeout=False):
    infos = [{"TimeLimit.truncated": timeout}]
    buffer.add(np.array([before]), np.array([after]), np.array([0]), np.array([reward]), np.array([done]), infos)


@pytest.mark.parametrize("seed", range(30))
def test_windows_match_a_plain_list(seed):
    """Across wrap-around, terminations, time limits, resets, dropped steps, pickling and several envs."""
    rng = np.random.default_rng(seed)
    n_envs, rows, size = rng.integers(1, 4), rng.integers(1, 12), rng.integers(1, 6)
    buffer = WindowBuffer(rows * n_envs, NUMBER, ACTIONS, n_envs=n_envs)
    history, heads, current = [], [None] * n_envs, rng.random((n_envs, 1))
    for _ in range(60):
        reached, actions, (rewards, chances) = (
            rng.random((n_envs, 1)),
            rng.integers(5, size=n_envs),
            rng.random((2, n_envs)),
        )
        dones, timeouts, keep = rng.random((3, n_envs)) < [[0.25], [0.5], [0.9]]
        infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts & dones]
        buffer.add(current, reached, actions, rewards, dones, infos, chances, keep=keep)
        for env in range(n_envs):
            step = {"values": (current[env, 0], reached[env, 0], actions[env], rewards[env], chances[env])}
            step["terminated"] = dones[env] and not timeouts[env]
            if keep[env]:
                history.append(step)
                if heads[env] is not None:
                    heads[env]["next"] = step
            heads[env] = step if keep[env] and not dones[env] else None
        current = np.where(dones[:, None], rng.random((n_envs, 1)), reached)
        if (event := rng.random()) < 0.05:
            buffer.storage.break_episodes()
            heads = [None] * n_envs
        elif event < 0.1:  # A reset that nobody reports.
            current, heads = rng.random((n_envs, 1)), [None] * n_envs
        elif event < 0.15:
            buffer = pickle.loads(pickle.dumps(buffer))

        for age in range(max(len(history) - rows * n_envs, 0), len(history)):
            expected = [history[age]]
            while len(expected) < size and "next" in expected[-1]:
                expected.append(expected[-1]["next"])
            window = buffer.windows(np.array([age % (rows * n_envs)]), size)
            before, after = (buffer.observations_at(places)[:, 0] for places in (window.slots, window.successors))
            actual = np.array([before, after, window.actions[0], window.rewards[0], window.probabilities[0]]).T
            assert window.lengths[0] == len(expected)
            assert window.terminated[0] == expected[-1]["terminated"]
            assert_allclose(actual[: len(expected)], [step["values"] for step in expected], rtol=1e-6)
            assert after[-1] == expected[-1]["values"][1]
    assert len(buffer.storage._finals) <= 2 * (rows + 1) * n_envs


@pytest.mark.parametrize("space", [VECTOR, IMAGE, MIXED, spaces.Discrete(9), spaces.MultiBinary(3)])
def test_it_samples_what_sb3s_buffer_samples(space):
    theirs = (DictReplayBuffer if space is MIXED else ReplayBuffer)(1, space, ACTIONS, "cpu")
    ours = WindowBuffer(1, space, ACTIONS, "cpu")
    step = join([space.sample()]), join([space.sample()]), np.array([3]), np.array([0.5]), np.array([True]), [{}]
    for buffer in (ours, theirs):
        buffer.add(*step)
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    for actual, expected in zip(ours.sample(4)[:5], theirs.sample(4)[:5], strict=True):
        for key in actual if isinstance(actual, dict) else [...]:
            assert_array_equal(actual[key].numpy(), expected[key].numpy(), strict=True)


def test_images_take_little_over_half_of_sb3s_memory():
    ours, theirs = WindowBuffer(400, IMAGE, ACTIONS), ReplayBuffer(400, IMAGE, ACTIONS)
    frames = [IMAGE.sample() for _ in range(26)]
    for step in range(1000):
        add(ours, frames[step % 25], frames[step % 25 + 1], done=step % 25 == 24, timeout=step % 25 == 24)
    assert ours.storage.nbytes <= 0.55 * (theirs.observations.nbytes + theirs.next_observations.nbytes)
    window = ours.windows(np.array([24]), 3)
    assert not window.terminated[0]
    assert_array_equal(ours.observations_at(window.successors[:, -1])[0], frames[25])


def test_priorities_set_frequencies_and_weights():
    np.random.seed(0)
    buffer = WindowBuffer(10, NUMBER, ACTIONS)
    buffer.set_priority_alpha(0.5)
    for step in range(3):
        add(buffer, step, step + 1)
    buffer.update_priorities(np.arange(3), np.array([1.0, 4.0, 16.0]))
    add(buffer, 3, 4)  # Enters at the top priority.
    chances = np.array([1, 2, 4, 4]) / 11
    slots = np.concatenate([buffer.draw(7)[0] for _ in range(5000)])
    assert_allclose(np.bincount(slots) / len(slots), chances, atol=0.01)
    slots, weights = buffer.draw(64, beta=0.6)
    expected = (4 * chances[slots]) ** -0.6
    assert_allclose(weights, expected / expected.max())
    buffer.set_priority_alpha(1.0)
    assert_allclose(np.bincount(buffer.draw(3700)[0]), [100, 400, 1600, 1600], atol=2)


def test_a_half_full_tree_draws_only_filled_slots():
    rng = np.random.default_rng(0)
    tree = SumTree(1000)
    tree.assign(rng.integers(500, size=100_000), 10 ** rng.uniform(-12, 12, 100_000))
    tree.assign(np.arange(500), np.full(500, 1e-12))
    assert_allclose(np.bincount(tree.draw(50_000)[0]), np.full(500, 100), atol=2)


def test_a_buffer_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="Lower buffer_size"):
        WindowBuffer(10**11, IMAGE, ACTIONS)
