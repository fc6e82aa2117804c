import io
import pickle
import zipfile
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from helpers import quick
from sb3_ext import Demonstrations
from sb3_ext.data.transitions import Transitions
from toy_envs import IMAGE, MIXED, VECTOR, Clock, Noise
from traps import Trap


def episode(**changes):
    fields = {"observations": np.zeros((3, 3)), "actions": [0, 2], "rewards": [1, 0.5]}
    return fields | {"terminations": [False, True], "truncations": [False, False]} | changes


@pytest.mark.parametrize("space", [VECTOR, IMAGE, MIXED, spaces.Discrete(4)])
def test_saving_and_pickling_keep_everything(space, tmp_path):
    demonstrations = Demonstrations.collect(lambda _: 1, Noise(space), 3, seed=0)
    assert (len(demonstrations), demonstrations.n_transitions) == (3, 15)
    assert [one.terminations[-1] for one in demonstrations.episodes] == [False, True, False]
    assert [one.truncations[-1] for one in demonstrations.episodes] == [True, False, True]
    demonstrations.save(tmp_path / "new" / "demos")
    assert Demonstrations.load(str(tmp_path / "new" / "demos")) == demonstrations
    assert pickle.loads(pickle.dumps(demonstrations)) == demonstrations
    assert demonstrations != Demonstrations.collect(lambda _: 1, Noise(space), 3, seed=1)
    with np.load(tmp_path / "new" / "demos.npz", allow_pickle=False) as arrays:
        assert dict(arrays)["sb3_ext_demonstrations"] == 1


def test_collecting_keeps_raw_data_and_true_final_observations():
    env = VecNormalize(DummyVecEnv([lambda: Clock(2), lambda: Clock(5, terminates=False)]))
    demonstrations = Demonstrations.collect(quick("NPG", env), env, 3)
    assert demonstrations.returns.tolist() == [2, 2, 5]
    for one in demonstrations.episodes:
        assert_allclose(one.observations[:, 1], np.arange(len(one) + 1), atol=1e-4)


def test_collecting_cuts_an_endless_episode():
    demonstrations = Demonstrations.collect(lambda _: 0, Clock(), 2, max_episode_steps=3)
    assert [one.truncations.tolist() for one in demonstrations.episodes] == [[False, False, True]] * 2


def test_mappings_and_objects_read_alike_and_are_copied():
    fields = episode()
    demonstrations = Demonstrations.from_episodes([fields, SimpleNamespace(**fields)])
    fields["observations"][0] = 1
    assert demonstrations.episodes[0] == demonstrations.episodes[1] == Demonstrations([episode()]).episodes[0]
    assert repr(demonstrations) == "Demonstrations(2 episodes, 4 steps, return 1.5 (from 1.5 to 1.5))"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((2, 3))}, "observations has 2 entries, but 2 actions need 3"),
        ({"observations": np.zeros((3, 4))}, r"observations is of shape \(4,\) here, but of shape \(3,\) in episode 0"),
        ({"observations": [[0], [0, 1], [0]]}, "observations differ in shape"),
        ({"rewards": [0, np.nan]}, "rewards is NaN or infinite at step 1"),
        ({"rewards": None}, "rewards is missing here"),
        ({"actions": ["left", "right"]}, "actions must be an array of numbers"),
        ({"actions": []}, "actions is empty"),
        ({"terminations": [True, True]}, "terminations is set at step 0"),
        ({"truncations": None}, "truncations is missing"),
    ],
)
def test_a_broken_episode_is_named(changes, message):
    with pytest.raises(ValueError, match=f"episode 1: {message}"):
        Demonstrations.from_episodes([episode(), episode(**changes)])


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([episode(), episode(actions=[0, 3])], r"episode 1: actions hold 3 at step 1, outside .*Discrete\(3\)"),
        ([episode(), episode(actions=[0.5, 1])], "episode 1: actions hold 0.5 at step 0"),
        ([episode(), episode(observations=np.full((3, 3), 255))], "episode 1: observations hold 255"),
        ([episode(observations=np.zeros((3, 4)))], r"episode 0: observations have the shape \(4,\)"),
        ([episode(observations={"x": np.zeros(3)})], "episode 0: observations are dicts"),
        ([episode(action_masks=[[1, 1, 0]] * 3)], "episode 0: the action at step 1 is forbidden"),
    ],
)
def test_episodes_that_do_not_fit_the_env_are_named(episodes, message):
    with pytest.raises(ValueError, match=message):
        quick("DQfD", Noise(), demonstrations=episodes)


def test_damaged_foreign_and_future_files_are_refused(tmp_path):
    path = tmp_path / "demos.npz"
    Demonstrations([episode()]).save(path)
    whole, arrays = path.read_bytes(), dict(np.load(path))

    def refused(message):
        with pytest.raises(ValueError, match=rf"demos\.npz.*{message}"):
            Demonstrations.load(path)

    path.write_bytes(whole[:-40])
    refused("cut off")
    np.savez(path, weights=np.zeros(2))
    refused("not a demonstrations file")
    np.savez(path, **arrays | {"sb3_ext_demonstrations": 2})
    refused("version 2")
    np.savez(path, **arrays | {"episode_lengths": [5]})
    refused("episode_lengths needs")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("actions.npy", header.getvalue())
    refused("too short for its shape")


def test_nothing_is_unpickled(tmp_path):
    path = tmp_path / "demos.npz"
    Demonstrations([episode()]).save(path)
    np.savez(path, **dict(np.load(path)) | {"rewards": np.array([Trap(), Trap()])})
    with pytest.raises(ValueError, match="rewards"):
        Demonstrations.load(path)


def test_episodes_from_an_env_that_reuses_its_array():
    def episodes():
        fields = episode()
        for number in range(2):
            fields["observations"][:] = number
            yield fields

    assert [one.observations[0, 0] for one in Demonstrations.from_episodes(episodes())] == [0, 1]
    with pytest.raises(ValueError, match="episode 0: observations is one object at every step"):
        Demonstrations.from_episodes([episode(observations=[np.zeros(3)] * 3)])


def test_tuple_observations_by_step_or_by_part():
    def read(observations):
        return Demonstrations([episode(observations=observations)])

    assert read([(1, 4), (2, 5), (3, 6)]) == read(([1, 2, 3], [4, 5, 6])) == read([[1, 4], [2, 5], [3, 6]])
    mixed = read([(np.full(3, step / 2), step) for step in range(3)])
    assert mixed == read({"0": np.repeat([[0], [0.5], [1]], 3, axis=1), "1": [0, 1, 2]})
    assert len(Transitions.of(mixed, spaces.Tuple([VECTOR, spaces.Discrete(3)]), spaces.Discrete(3)).actions) == 2
    with pytest.raises(ValueError, match="could hold 3 steps, or the 3 parts"):
        read(tuple(np.eye(3)))


@pytest.mark.parametrize("in_observation", [False, True])
@pytest.mark.parametrize(
    ("space", "actions", "forbidding"),
    [
        (spaces.Discrete(4), [0, 3], 3),
        (spaces.MultiDiscrete([1, 3]), [[0, 0], [0, 1]], 2),
        (spaces.MultiBinary(2), [[0, 1], [1, 0]], 1),
    ],
)
def test_masks_of_every_discrete_space(space, actions, forbidding, in_observation):
    def transitions(masks, **options):
        fields = {"observations": {"action_mask": masks}} if in_observation else {"action_masks": masks}
        ending = [episode(actions=actions, **fields), episode(actions=actions, terminations=[0, 0], **fields)]
        observed = spaces.Dict(action_mask=spaces.MultiBinary(4)) if in_observation else VECTOR
        return Transitions.of(Demonstrations(ending), observed, space, **options)

    first, free, last = masks = np.array([[1, 1, 0, 1], [1, 1, 1, 1], [1, 0, 0, 1]])
    assert_array_equal(transitions(masks).masks, [[first, free], [free, free], [first, free], [free, last]])
    masks[1, forbidding] = 0
    with pytest.raises(ValueError, match="episode 0: the action at step 1 is forbidden"):
        transitions(masks)
    assert transitions(masks, use_masks=False).masks is None
    masks[1], masks[2] = 1, 0
    with pytest.raises(ValueError, match="episode 1: action_masks leave no legal action"):
        transitions(masks)


def test_collecting_hands_the_policy_a_whole_tuple():
    seen = []
    demonstrations = Demonstrations.collect(lambda hand: seen.append(hand) or int(hand[0] < 17), "Blackjack-v1", 9, 0)
    assert [tuple(row) for one in demonstrations for row in one.observations[:-1]] == seen
    assert seen[0] == gym.make("Blackjack-v1").reset(seed=0)[0]
