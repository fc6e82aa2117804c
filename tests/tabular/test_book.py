"""The scripts that reproduce Sutton and Barto's figures give the book's numbers."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sb3_ext.tabular import policy_evaluation


@pytest.fixture
def run(tmp_path, monkeypatch):
    def script(name):
        path = Path(__file__).parents[2] / "examples" / f"book_{name}.py"
        monkeypatch.setattr(sys, "argv", [str(path), "--quick", "--output", str(tmp_path)])
        found = SimpleNamespace(**runpy.run_path(str(path)))
        assert (tmp_path / f"book_{name}.png").stat().st_size > 1000
        return found

    yield script
    plt.close("all")


def test_gambler(run):
    found = run("gambler")
    assert_allclose(found.planner.values[[25, 50, 75]], [0.16, 0.4, 0.64])
    assert_allclose(found.planner.value_history[0, 1:100], [0] * 49 + [0.4] * 50)
    assert [found.bets[capital] for capital in (12, 13, 25, 49, 50, 51, 75)] == [12, 12, 25, 1, 50, 1, 25]


def test_car_rental(run):
    found = run("car_rental")
    assert len(found.policies) == 5
    assert found.policies[-1][[20, 0, 10], [0, 20, 10]].tolist() == [5, -4, 0]
    assert found.planner.values[0] == pytest.approx(420, abs=2)


def test_blackjack(run):
    found = run("blackjack")
    first_to_stick = np.array([[19, 18, 18, 18, 18, 18, 18, 18, 19, 19], [17, 13, 13, 12, 12, 12, 17, 17, 17, 17]])
    sticks = np.arange(12, 22)[:, None] >= first_to_stick[:, None]
    exact, learned = found.planner.q_table[found.rows], found.learner.q_table[found.rows]
    assert_array_equal(exact.argmax(3), sticks)
    assert (learned.argmax(3) == sticks)[np.ptp(exact, axis=3) > 0.05].all()

    from_twenty = [state != "over" and state[1] >= 20 for state in found.mdp.states]  # Example 5.4
    value = policy_evaluation(found.mdp, from_twenty, 1)[found.mdp.states.index((True, 13, 2))]
    assert value == pytest.approx(-0.27726, abs=1e-4)


def test_n_step_walk(run):
    found = run("n_step_walk")
    assert min((error, n) for n, curve in found.curves.items() for error in curve) == (found.curves[4][1], 4)
    assert found.curves[4][1] == pytest.approx(0.27, abs=0.03)


def test_dyna(run):
    """The book's agents need about 25, 5 and 3 episodes."""
    needed = [1 + np.argmax(curve < 30) for curve in run("dyna").curves.values()]
    assert_allclose(needed, [25, 5, 3], rtol=0.21)


def test_changing_mazes(run):
    curves = run("changing_mazes").curves
    lengths = {key: 1000 / (curve[-1] - curve[-1001]) for key, curve in curves.items()}
    # The way round on the left takes 16 steps, and the shortcut 10.
    assert lengths["Shortcut maze", "Dyna-Q+"] < 14 < 16 < lengths["Shortcut maze", "Dyna-Q"] < 20
    assert lengths["Blocking maze", "Dyna-Q+"] < min(22, lengths["Blocking maze", "Dyna-Q"])


def test_prioritized_sweeping(run):
    curves = run("prioritized_sweeping").curves
    assert (np.array(curves["Dyna-Q"]) > 5 * np.array(curves["Prioritized sweeping"])).all()
