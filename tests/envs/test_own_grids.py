"""Legends, thin walls, and worlds that change."""

import pickle
from dataclasses import FrozenInstanceError, replace
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sb3_ext import GridVecEnv
from sb3_ext.tabular import value_iteration
from tabular_envs import Cell
from tabular_envs.grid import MOVES

UP, RIGHT, DOWN, LEFT = range(4)
EXIT = {"reward": 5, "terminal": True}


def custom(layout, **options):
    return gym.make("Grid/Custom-v0", layout=layout, **options).unwrapped


def test_a_legend_rebuilds_russell_and_norvigs_grid():
    legend = {"+1": {"reward": 1, "terminal": True}, "-1": {"reward": -1, "terminal": True}}
    env = custom(". . . +1\n. # . -1\nS . . .", legend=legend, slip=0.2, step_reward=-0.04)
    book = [0.812, 0.868, 0.918, 0, 0.762, 0, 0.660, 0, 0.705, 0.655, 0.611, 0.388]
    assert_allclose(value_iteration(env.mdp, 1).values, book, atol=5e-4)


def test_a_reward_is_added_on_entry_and_not_for_staying():
    mdp = custom("S~x", legend={"~": {"reward": -3}, "x": EXIT}, goal_reward=100).mdp
    assert mdp.outcomes(0, RIGHT) == [(1, 1, -4, False)]
    assert mdp.outcomes(1, UP) == [(1, 1, -1, False)]
    assert mdp.outcomes(1, RIGHT) == [(1, 2, 4, True)]


@pytest.mark.parametrize(
    ("layout", "legend", "rewards", "start"),
    [
        ("SHG", {"H": {"reward": 2}, "G": EXIT}, [0, 2, 5], 0),
        ("AS#", {"S": {"reward": -2}, "#": EXIT}, [0, -2, 5], 0),
        ("SgG", {"g": {"reward": 2}}, [0, 2, 9], 0),
        ("SxX", {"x": {"reward": 2}, "X": EXIT}, [0, 2, 5], 0),
        ("s.X", {"x": EXIT}, [0, 0, 5], 0),
        ("ASB", {"A": {"reward": 1}, "B": EXIT}, [1, 0, 5], 1),
        ("★ S 💎", {"★": {"reward": 1}, "💎": EXIT}, [1, 0, 5], 1),
        ([[1, 0, 10], [1, 1, 1]], {0: {"start": True}, 1: {"wall": True}, 10: EXIT}, [0, 0, 5, 0, 0, 0], 1),
        ("12\nS.", {"1": {"reward": 1}, "2": EXIT}, [1, 5, 0, 0], 2),
        ("type octile\nheight 1\nwidth 3\nmap\n.pe", {"p": {"start": True}, "e": EXIT}, [0, 0, 5], 1),
    ],
)
def test_any_symbol_can_be_given_a_meaning(layout, legend, rewards, start):
    grid = custom(layout, legend=legend, goal_reward=9).grid
    assert (grid.entry_rewards.ravel().tolist(), grid.starts.tolist()) == (rewards, [start])


def test_exits_need_not_be_reachable_and_outlast_a_new_goal(tmp_path):
    (tmp_path / "map.txt").write_text("S.G#x")
    grid = custom(None, map_file=tmp_path / "map.txt", legend={"x": EXIT}, goal=(0, 1)).grid
    assert grid.cells.tolist() == [[Cell.FLOOR, Cell.GOAL, Cell.FLOOR, Cell.WALL, Cell.GOAL]]
    with pytest.raises(ValueError, match="column 2 cannot be reached"):
        custom("SxG", legend={"x": EXIT})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"legend": {"x": {"rewards": 1}}}, "any of reward, terminal"),
        ({"legend": {"x": 5}}, "must be a dict"),
        ({"legend": {"x": {"reward": np.nan}}}, "finite"),
        ({"legend": {"x": {"terminal": "no"}}}, "True or False"),
        ({"legend": {"x": {"wall": True, "reward": 1}}}, "a wall pays no"),
        ({"legend": {" ": {}}}, "spaces"),
        ({"legend": ["x"]}, "legend must be like"),
        ({"thin_walls": [((0, 0), (1, 1))]}, "two neighbours"),
        ({"thin_walls": [((0, 1), (0, 2))]}, "outside"),
        ({"thin_walls": ((0, 0), (0, 1))}, "pair of integers"),
        ({"thin_walls": [((0, 0), (0, 1)), ((0, 0), (1, 0))]}, "cannot be reached"),
        ({"thin_walls": [((0, 0), (0, 1))], "wind": [0, 0]}, "without walls"),
    ],
)
def test_slips_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        custom("S.\n.G", **options)


@pytest.mark.parametrize("seed", range(5))
def test_a_move_needs_both_ways_round_free_of_thin_walls(seed):
    cells, rng = list(product(range(4), range(5))), np.random.default_rng(seed)
    walls = [(a, b) for a in cells for b in cells if abs(a[0] - b[0]) + abs(a[1] - b[1]) == 1 and rng.random() < 0.1]
    mdp = custom(["SSSSS"] * 4, thin_walls=walls, king_moves=True, mask_walls=True).mdp
    for (state, here), (action, (down, right)) in product(enumerate(cells), enumerate(MOVES)):
        there = here[0] + down, here[1] + right
        legs = [{end, via} for via in ((there[0], here[1]), (here[0], there[1])) for end in (here, there)]
        free = there in cells and not any(set(wall) in legs for wall in walls)
        assert mdp.outcomes(state, action)[0][1] == (cells.index(there) if free else state)
        assert mdp.action_masks[state, action] == free or mdp.action_masks[state].all()


@pytest.mark.parametrize("observation", ["index", "image", "local"])
def test_changed_walls_equal_a_new_env(observation):
    options = {"observation": observation, "mask_walls": True, "render_mode": "rgb_array"}
    env, new = custom("S#.\n..G", **options), custom("S..\n#.G", thin_walls=[((0, 2), (1, 2))], **options)
    env.reset(seed=0)
    env.render()
    env.set_walls(add=[(1, 0), ((1, 2), (0, 2))], remove=[(0, 1)])
    for changed in (env, pickle.loads(pickle.dumps(env))):
        assert dict(changed.P) == dict(new.P)
        assert_array_equal(changed.reset()[0], new.reset()[0])
        assert_array_equal(changed.action_masks(), new.action_masks())
        assert_array_equal(changed.render(), new.render())
    env.set_walls(remove=[((0, 2), (1, 2))])
    assert env.mdp.outcomes(2, DOWN) == [(1, 5, -1, True)]


def test_a_wall_on_the_agent_ends_its_episode():
    env = custom("S..G")
    env.reset(options={"state": 1})
    env.set_walls([(0, 1)])
    assert env.step(RIGHT)[:3] == (1, 0, True)


def test_a_vector_env_follows():
    envs = GridVecEnv("Grid/Custom-v0", 2, layout="S.G")
    envs.reset()
    envs.env_method("set_walls", add=[(0, 1)])
    assert envs.step(np.array([RIGHT, RIGHT]))[0].tolist() == [0, 0]


def test_a_change_takes_effect_or_is_refused_whole():
    env = custom("S..G")
    for walls, message in [([(0, 1), (0, 0)], "start .* on a wall"), ([(0, 3)], "on a goal"), ((0, 1), "pair of")]:
        with pytest.raises(ValueError, match=message):
            env.set_walls(walls)
    with pytest.raises(ValueError, match="cannot replace"):
        env.grid = custom("S.G").grid
    with pytest.raises(ValueError, match="read-only"):
        env.grid.cells[0, 1] = Cell.WALL
    with pytest.raises(FrozenInstanceError):
        env.grid.step_reward = -2
    env.grid = replace(env.grid, step_reward=-2)
    assert env.mdp.outcomes(0, RIGHT) == [(1, 1, -2, False)]
