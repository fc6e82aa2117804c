"""Gymnasium's envs, vector graphics, notebooks, and what a picture must not hide."""

import base64
import io
import re
import sys
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

from sb3_ext import NPG, REINFORCE, LearningAnimation, QLearning, ValueIteration, plot_policy, record_gif
from sb3_ext.pictures.agent_view import AgentView
from tabular_envs.rendering import palette
from tabular_envs.rendering.canvas import DIGIT_HEIGHT, Polygons, Text, text_width
from tabular_envs.rendering.picture import Picture


def solved(env_id, gamma=0.9, **arguments):
    return ValueIteration("TabularPolicy", gym.make(env_id, **arguments), gamma).learn()


def described(model, show="values", destination=None, **options):
    view = AgentView(model)
    return Picture(view.world.board(destination), view.overlay(show), **options)


def shapes(picture, kind):
    return [shape for shape in picture.scene.shapes if isinstance(shape, kind)]


def in_cell(picture, state):
    """Its texts, and the way (x, y) that each of its arrows points."""

    def near(point):
        return np.abs(point - picture.center(state)).max() < picture.cell_size / 2

    arrows = [one for group in shapes(picture, Polygons) for one in group.points if len(one) == 7 and near(one.mean(0))]
    ways = {tuple(np.sign(np.round(one[3] - (one[0] + one[6]) / 2, 6))) for one in arrows}
    return [text.text for text in shapes(picture, Text) if near(text.point)], ways


@pytest.mark.parametrize(("env_id", "options"), [("FrozenLake-v1", {"is_slippery": False}), ("CliffWalking-v1", {})])
def test_arrows_lead_where_gymnasiums_actions_do(env_id, options):
    model, env = solved(env_id, **options), gym.make(env_id, **options)
    picture, (state, _), done = described(model), env.reset(), False
    while not done:
        reached, _, done, *_ = env.step(int(model.predict(state)[0]))
        texts, ways = in_cell(picture, state)
        assert tuple(np.sign(picture.center(reached) - picture.center(state))) in ways
        assert float(texts[0]) == pytest.approx(model.values[state], abs=0.006)
        state = reached
    assert in_cell(picture, state) == (["G"], set())


def test_taxi_has_a_panel_for_each_place_of_the_passenger():
    model, taxi = solved("Taxi-v4"), gym.make("Taxi-v4").unwrapped
    picture = described(model, destination="G")
    assert [panel.title[10:] for panel in picture.board.panels] == [
        *("at R, going to G", "at G, going to Y", "at Y, going to G", "at B, going to G", "aboard, going to G")
    ]
    assert in_cell(picture, taxi.encode(0, 0, 0, 1))[0][1:] == ["pick up", "R"]
    assert in_cell(picture, taxi.encode(0, 4, 4, 1))[0] == ["20.0", "drop off", "G"]
    assert in_cell(picture, taxi.encode(2, 1, 4, 1))[1] == {(1, 0)}
    blocked = [
        (row, column)
        for row, column in product(range(5), range(4))
        if not taxi.action_mask(taxi.encode(row, column, 0, 1))[2]
    ]
    assert [first for first, _ in picture.board.panels[0].fences] == blocked
    for other, destination in (model, "X"), (solved("Grid/Corners-v0"), "R"):
        with pytest.raises(ValueError, match="destination"):
            plot_policy(other, destination=destination)


def test_blackjack_has_the_books_two_charts():
    model = QLearning("TabularPolicy", "Blackjack-v1")
    table = model.q_table.reshape(32, 11, 2, 2)
    table[:17, :, 0, 1] = table[:19, :, 1, 1] = table[17:, :, 0, 0] = table[19:, :, 1, 0] = 0.5
    picture = described(model)
    for total, card, ace in product((12, 16, 17, 18, 19, 21), (1, 10), (0, 1)):
        center = picture.center(state := np.ravel_multi_index((total, card, ace), (32, 11, 2)))
        assert in_cell(picture, state)[0] == ["0.500", "hit" if total < 17 + 2 * ace else "stick"]
        assert (center[0] < picture.scene.width / 2 - 20) == ace
        assert any(text.text == str(total) and text.point[1] == center[1] for text in shapes(picture, Text))

    deep = NPG("MlpPolicy", flat := gym.wrappers.FlattenObservation(gym.make("Blackjack-v1")))
    expected = deep.action_probabilities(flat.observation((21, 10, 1)))
    assert_allclose(AgentView(deep).learned()["policy"][state], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="no values"):
        plot_policy(REINFORCE("MlpPolicy", flat, baseline="mean"))


@pytest.mark.parametrize("env_id", ["FrozenLake8x8-v1", "Taxi-v4", "Blackjack-v1", "Grid/MaximizationBias-v0"])
def test_everything_can_be_shown_of_every_world(env_id):
    model = QLearning("TabularPolicy", env_id, seed=0).learn(300)
    assert len({plot_policy(model, show=show).tobytes() for show in ("values", "q_values", "visits", "policy")}) == 4


def test_a_legend_and_thin_walls_are_drawn():
    legend = {"x": {"reward": 5, "terminal": True}, "~": {"reward": -3}}
    model = solved("Grid/Custom-v0", layout=["S~x", "..G"], legend=legend, thin_walls=[((0, 0), (1, 0))])
    picture = described(model)
    assert [in_cell(picture, state)[0][-1] for state in (1, 2, 5)] == ["-3", "+5", "G"]
    assert picture.board.panels[0].fences == (((0, 0), (1, 0)),)
    model.env.env_method("set_walls", add=[(1, 1)])
    assert in_cell(described(model), 4) == ([], set())


def test_svg_and_pdf_are_vectors(tmp_path):
    model = solved("Grid/Teleport-v0")
    for suffix in ("svg", "pdf"):
        assert_array_equal(plot_policy(model, tmp_path / f"a.{suffix}", title="$<&"), plot_policy(model, title="$<&"))
    svg, pdf = (tmp_path / "a.svg").read_text("utf-8"), (tmp_path / "a.pdf").read_bytes()
    assert "<image" not in svg and "24.4" in svg
    assert pdf.startswith(b"%PDF") and b"/Subtype /Image" not in pdf and b"/Type3" not in pdf


@pytest.mark.parametrize("show", ["values", "q_values"])
def test_both_back_ends_draw_the_same_picture(show):
    figure = Figure((5, 4), dpi=100)
    pixels = plot_policy(solved("Grid/RussellNorvig-v0"), show=show, ax=(ax := figure.add_axes((0, 0, 1, 1))))
    figure.set_size_inches(pixels.shape[1] / 100, pixels.shape[0] / 100)
    (canvas := FigureCanvasAgg(figure)).draw()
    drawn = np.asarray(canvas.buffer_rgba())[..., :3]
    blurred = [np.array(Image.fromarray(one).resize((100, 80), Image.Resampling.BOX), int) for one in (pixels, drawn)]
    assert np.abs(np.subtract(*blurred)).mean() < 4
    x, y = ax.transData.transform((1, 1)).astype(int)
    assert_array_equal(drawn[-y, x], palette.GROUND[1])


def test_notebooks_show_pictures_animations_and_envs(monkeypatch):
    model = solved("Grid/Corners-v0", cell_size=20)
    picture, env = plot_policy(model), gym.make("Grid/Corners-v0").unwrapped
    assert_array_equal(Image.open(io.BytesIO(picture._repr_png_())), picture)
    assert_array_equal(Image.open(io.BytesIO(env._repr_png_())), env.draw())
    assert isinstance(picture, np.ndarray) and type(picture + 1) is np.ndarray and picture[0]._repr_png_() is None
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    QLearning("TabularPolicy", model.env, seed=0).learn(100, animation := LearningAnimation(every=40))
    for shown in (animation, record_gif(model, seed=0)):
        assert Image.open(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', shown._repr_html_())[1]))).is_animated


def test_an_animation_keeps_one_colour_scale(tmp_path):
    env = gym.make("Grid/Custom-v0", layout="S....G", cell_size=50)
    ValueIteration("TabularPolicy", env, method="synchronous").learn(callback=LearningAnimation(tmp_path / "a.png"))
    frames = [np.array(frame.convert("RGB"), int) for frame in ImageSequence.Iterator(Image.open(tmp_path / "a.png"))]
    assert len(frames) > 5
    for frame in frames[2:]:  # The cell next to the goal is worth −1 from the first sweep on.
        assert_allclose(frame[53, 221], frames[1][53, 221], atol=12)
        assert np.abs(frame[50:, -84:] - frames[0][50:, -84:]).mean() < 1


def test_limits_set_the_scale():
    model = solved("Grid/Custom-v0", 1, layout="S.G")
    assert_allclose(plot_policy(model, limits=(-3, -1))[30, 130], palette.ramp(np.array(0.5)), atol=2)
    with pytest.raises(ValueError, match="limits"):
        plot_policy(model, limits=(1, 0))


def test_no_value_looks_like_a_wall():
    brightness = palette.ramp(np.linspace(0, 1, 50)) @ [0.299, 0.587, 0.114]
    assert (np.diff(brightness) < 0).all()
    assert brightness.min() > palette.GROUND[1] @ [0.299, 0.587, 0.114] + 40


@pytest.mark.parametrize(("show", "size"), [("values", 34), ("values", 128), ("q_values", 56), ("q_values", 128)])
def test_numbers_and_marks_keep_clear_of_the_arrows(show, size):
    model = QLearning("TabularPolicy", "Grid/Teleport-v0", initial_value=-12.3)
    picture = described(model, show, cell_size=size)
    arrows = max(shapes(picture, Polygons), key=lambda group: group.points.size).points
    assert arrows.shape == (100, 7, 2)
    texts = [text for text in shapes(picture, Text) if show == "values" or text.text == "-12.3"]
    assert len(texts) > 25
    for text in texts:
        half = np.array([text_width(text.text), DIGIT_HEIGHT]) * text.size / 2
        center = np.add(text.point, (half[0] * (1 - 2 * text.anchor), 0))
        assert not (np.abs(arrows - center) < (half[::-1] if text.upward else half)).all(2).any()


def test_arrows_reach_the_far_end_of_a_large_map():
    model = solved("Grid/Custom-v0", 0.5, layout=["S" + "." * 299, *["." * 300] * 98, "." * 299 + "G"])
    picture = described(model)
    arrows = shapes(picture, Polygons)[1].points
    ways = arrows[:, 3] - (arrows[:, 0] + arrows[:, 6]) / 2
    assert len(arrows) == (300 * picture.cell_size // 30) * (100 * picture.cell_size // 30)
    assert (ways > -1e-9).all() and (ways.sum(1) > 15).all()
