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
