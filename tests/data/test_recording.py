import gymnasium as gym
import numpy as np
import pygame
import pytest

from sb3_ext import Demonstrations
from sb3_ext.cli import main
from sb3_ext.data.keyboard import record

GRID = ["Grid/Custom-v0", "--env-kwargs", "layout=S.G"]


def press(*names, kind=pygame.KEYDOWN, clear=True):
    pygame.display.init()
    if clear:
        pygame.event.clear()
    for name in names:
        pygame.event.post(pygame.event.Event(kind, key=pygame.key.key_code(name)))


def actions(path):
    return [episode.actions.tolist() for episode in Demonstrations.load(path)]


def test_finished_episodes_are_added_and_the_unfinished_one_is_not(tmp_path):
    path = tmp_path / "demos.npz"
    press("right", "x", "up", "right", "right", "escape")
    main(["record", *GRID, "-o", str(path)])
    assert actions(path) == [[1, 0, 1]]
    press("up", "right", "right", "right", "right")
    main(["record", *GRID, "mask_walls=true", "-o", str(path), "--episodes", "2"])
    assert actions(path) == [[1, 0, 1], [1, 1], [1, 1]]


def test_each_episode_is_on_disk_before_the_next_begins(tmp_path):
    rewards = iter([1, 1])
    env = gym.make("Grid/Custom-v0", layout="S.G", render_mode="rgb_array")
    press("right", "right", "right")
    with pytest.raises(ZeroDivisionError):
        record(gym.wrappers.TransformReward(env, lambda _: 1 / next(rewards, 0)), tmp_path / "demos")
    assert actions(tmp_path / "demos.npz") == [[1, 1]]


def test_a_real_time_env_repeats_a_held_key_and_idles_after_it(tmp_path):
    def release_on_the_third_step(reward):
        if next(steps) == 2:
            press("a", kind=pygame.KEYUP, clear=False)
        return reward

    steps, env = iter(range(9)), gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=5)
    press("a")
    record(
        gym.wrappers.TransformReward(env, release_on_the_third_step),
        tmp_path / "demos",
        {"a": 1.5, "none": 0},
        1,
        fps=200,
    )
    assert actions(tmp_path / "demos.npz") == [[[1.5], [1.5], [1.5], [0], [0]]]


def test_files_that_cannot_be_added_to_are_left_alone(tmp_path):
    path = tmp_path / "demos.npz"
    for write, message in [
        (lambda: Demonstrations.collect(lambda _: 0, "CartPole-v1", 1).save(path), "do not fit the env"),
        (lambda: path.write_text("notes"), "not an .npz file"),
        (lambda: np.savez(path, obs=[0], actions=[0], episode_starts=[1]), "another program's format"),
    ]:
        write()
        before = path.read_bytes()
        with pytest.raises(SystemExit, match=message):
            main(["record", *GRID, "-o", str(path)])
        assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("keys", "message"), [("left=7", "not in Discrete"), ("left=0.5", "not in Discrete"), ("lft=0", "no key called")]
)
def test_a_bad_key_map_is_explained(keys, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main(["record", *GRID, "--keys", keys, "-o", str(tmp_path / "demos")])


@pytest.mark.parametrize("use_masks", [True, False])
def test_keys_of_illegal_actions_are_ignored_in_any_discrete_space(tmp_path, use_masks):
    class Switches(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.MultiBinary(2)
        render_mode = "rgb_array"

        def reset(self, *, seed=None, options=None):
            return 0, {"action_mask": [1, 1, 1, 0]}

        def step(self, action):
            return 0, 0.0, True, False, {}

        def render(self):
            return np.zeros((8, 8, 3), np.uint8)

    press("a", "b")
    record(Switches(), tmp_path / "demos", {"a": [0, 1], "b": [1, 0]}, 1, use_masks=use_masks)
    (episode,) = Demonstrations.load(tmp_path / "demos.npz")
    assert episode.actions.tolist() == ([[1, 0]] if use_masks else [[0, 1]])
    assert episode.action_masks[0].tolist() == [1, 1, 1, 0] if use_masks else episode.action_masks is None
