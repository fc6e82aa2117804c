import gymnasium as gym
import pytest
from numpy.testing import assert_array_equal

from sb3_ext.tabular import value_iteration
from tabular_envs.grid import MAX_CELLS

CLEAN = "S.#\n.HC\n..G"
MOVING_AI = "type octile\nheight 3\nwidth 4\nmap\n.GT.\n.S@.\n..WW\n"


def make(**options):
    return gym.make("Grid/Custom-v0", **options).unwrapped


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffS.#\r\n.HC\r\n..G\r\n",
        "s.#\r.hc\rffg",
        "\n\n   S.#  \n   .HC\t\n   ..G\n \n",
        "S . #\n. H C\n. . G",
        "S, ., #,\n., H, C,\n., ., G,\n,,,\n",
        ';"S";".";"#"\n;".";"H";"C"\n;".";".";"G"',
        "S\t.\t#\n.\tH\tC\n.\t.\tG",
    ],
)
def test_untidy_maps_read_as_the_clean_one(text, tmp_path):
    (tmp_path / "map.txt").write_bytes(text.encode())
    for env in (make(layout=text), make(layout=text.splitlines()), make(map_file=tmp_path / "map.txt")):
        assert env.grid.cells.tolist() == [[0, 0, 1], [0, 3, 4], [0, 0, 2]]
        assert env.grid.starts.tolist() == [0]


def test_rows_may_be_lists_of_symbols():
    assert_array_equal(make(layout=list(map(list, CLEAN.split()))).grid.cells, make(layout=CLEAN).grid.cells)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "S..\n.G"}, "Row 1 has 2 cells, but row 0 has 3, so they differ from column 2"),
        ({"layout": "S..\n\n..G"}, "Row 1 has 0 cells"),
        ({"layout": "S..\n.xG"}, "'x' at row 1, column 1"),
        ({"layout": "S..\n.Gé"}, "'é' at row 1, column 2"),
        ({"layout": "S,,.\n.,,G"}, "Row 0, column 1 is empty"),
        ({"layout": "..G"}, "no start"),
        ({"layout": " \n"}, "empty"),
        ({"layout": "S#G"}, "goal at row 0, column 2 cannot be reached"),
        ({"layout": "SHG"}, "goal at row 0, column 2 cannot be reached"),
        ({"layout": "SCG"}, "goal at row 0, column 2 cannot be reached"),
        ({"layout": "SG#S"}, "from the start at row 0, column 3"),
        ({"layout": CLEAN, "start": (0, 2)}, "start at row 0, column 2 is on a wall"),
        ({"layout": CLEAN, "goal": (0, 0)}, "start at row 0, column 0 is on a goal"),
        ({"layout": CLEAN, "goal": (-1, 0)}, "outside the 3×3 map"),
        ({"layout": MOVING_AI}, "no start"),
        ({"layout": MOVING_AI.replace("height 3", "height 5")}, "header says 5 rows"),
        ({"layout": MOVING_AI.replace("height 3", "height 99999999")}, "at most 5,000,000 cells"),
        ({"layout": MOVING_AI, "start": (0, 0), "goal": (0, 3)}, "cannot be reached"),
    ],
)
def test_a_bad_map_is_explained(options, message):
    with pytest.raises(ValueError, match=message):
        make(**options)


def test_a_file_in_another_encoding_is_named(tmp_path):
    (tmp_path / "map.txt").write_text(CLEAN, "utf-16")
    with pytest.raises(ValueError, match=r"map\.txt is not UTF-8"):
        make(map_file=tmp_path / "map.txt")


def test_the_size_limit():
    assert MAX_CELLS >= 2048 * 2048
    with pytest.raises(ValueError, match="at most"):
        make(layout=["S" * 2500] * 2500)


def test_moving_ai_ground_water_and_corners():
    env = make(layout=MOVING_AI, start=(2, 2), goal=(0, 3), king_moves=True)
    assert env.grid.cells.tolist() == [[0, 0, 1, 2], [0, 0, 1, 0], [0, 0, 5, 5]]
    assert value_iteration(env.mdp, 1).values[10] == -3  # Through the water, without cutting the wall's corner.
    assert [env.P[9][action][0][1] for action in (1, 7)] == [9, 4]


def test_rewards_and_a_hole_that_is_no_short_cut():
    table = make(layout=CLEAN, step_reward=-2, goal_reward=10, hole_reward=-5).P
    assert [table[7][1], table[7][0], table[5][2], table[4][0]] == [
        [(1, 8, 8, True)],
        [(1, 4, -7, True)],
        [(1, 8, 8, True)],
        [(1, 4, 0, True)],
    ]
    assert value_iteration(make(layout=CLEAN).mdp, 1).values[0] == -4


@pytest.mark.parametrize(
    "text",
    [
        "#####\n#S  #\n# #G \n#####",
        "#####\n#A  #\n# #B\n#####",
        "\ufeff\r\n    #####  \r\n    #s  #\r\n    # #e\r\n    #####\r\n\r\n",
        "4 5\n#####\n#S  #\n# #E \n#####\n",
        "5x4\n#####\n#A..#\n#.#B.\n#####\n",
        "4\n#####\n#S .#\n# #G.\n#####",
        "# # # # #\n# A     #\n#   # B\n# # # # #",
        "4, 5\n# # # # #\n# A . . #\n# . # B .\n# # # # #",
    ],
)
def test_text_mazes(text, tmp_path):
    (tmp_path / "maze.txt").write_bytes(text.encode())
    for env in (make(layout=text), make(layout=text.splitlines()), make(map_file=tmp_path / "maze.txt")):
        assert env.grid.cells.tolist() == [[1] * 5, [1, 0, 0, 0, 1], [1, 0, 1, 2, 0], [1] * 5]
        assert env.grid.starts.tolist() == [6]


@pytest.mark.parametrize(
    ("layout", "cells"),
    [
        ("S . G", [[0, 0, 2]]),
        ("S G", [[0, 2]]),
        ("A . B", [[0, 0, 2]]),
        ("A  B", [[0, 0, 0, 2]]),
        ("1 3\nS G", [[0, 0, 2]]),
        ("2 3\nA# \n B ", [[0, 1, 0], [0, 2, 0]]),
        ("#A #\n# B#", [[1, 0, 0, 1], [1, 0, 2, 1]]),
        ([list("S G")], [[0, 0, 2]]),
    ],
)
def test_whether_a_space_is_floor(layout, cells):
    assert make(layout=layout).grid.cells.tolist() == cells


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("3 3\nS.G", "first line says 3 by 3, but there are 1 rows of 3"),
        ("S . .\n. G", "Row 1 has 2 cells"),
        ("####\n\n#A B", "Row 1 has 0 cells"),
        ("B..E", "'B' at row 0, column 0"),
        ("SA.G", "'A' at row 0, column 1"),
    ],
)
def test_a_doubtful_maze_is_refused(layout, message):
    with pytest.raises(ValueError, match=message):
        make(layout=layout)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teleports": {(0, 1): ((0, 2), 1)}}, "target in teleports at row 0, column 2 is on a wall"),
        ({"teleports": {(0, 1): ((1, 2), 1)}}, "target in teleports at row 1, column 2 is on a cliff"),
        ({"teleports": {(0, 1): ((0, 3), 1)}}, "target in teleports .* outside the 3×3 map"),
        ({"teleports": {(-1, 0): ((0, 0), 1)}}, "source in teleports .* outside"),
        ({"teleports": {(2, 2): ((0, 0), 1)}}, "source in teleports .* is on a goal"),
        ({"teleports": {(0, 1): (2, 0)}}, "target in teleports must be a pair"),
        ({"teleports": {(0, 1): ((2, 0), float("nan"))}}, "reward in teleports"),
        ({"teleports": [(0, 1), (2, 0)]}, "teleports must be"),
        ({"wind": (0, 1, 0)}, "wind needs a grid without walls"),
        ({"layout": "S.G", "wind": (0, 0.5, 0)}, "wind needs a whole number"),
        ({"layout": "S.G", "wind": 1}, "wind needs a whole number"),
        ({"stochastic_wind": True}, "stochastic_wind needs wind"),
        ({"king_moves": "no"}, "king_moves must be True or False"),
        ({"slip_back": -0.5}, "slip_back must be in"),
        ({"hole_reward": ""}, "hole_reward must be a finite number"),
    ],
)
def test_a_bad_rule_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        make(**{"layout": CLEAN} | options)


def test_teleports_on_a_users_map():
    assert make(layout="S.#G", teleports={(0, 1): [[0, 3], 7]}).P[1][0] == [(1, 3, 7, True)]
    with pytest.raises(ValueError, match="cannot be reached"):
        gym.make("Grid/Random-v0", size=(1, 3), teleports={(0, 1): ((0, 0), 0)})
