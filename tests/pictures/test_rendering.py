import gymnasium as gym
import numpy as np
import pygame
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sb3_contrib import ARS, QRDQN, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from helpers import weights
from sb3_ext import (
    NPG,
    REINFORCE,
    GridVecEnv,
    LearningAnimation,
    QLearning,
    Rainbow,
    ValueIteration,
    plot_policy,
    record_gif,
)
from sb3_ext.pictures.agent_view import AgentView
from sb3_ext.tabular import policy_evaluation
from tabular_envs import FiniteMDPEnv
from tabular_envs.rendering import palette
from tabular_envs.rendering.picture import MARGIN

GRID, CELL = "Grid/RussellNorvig-v0", 100


def pixel(frame, row, column, down=0.0, right=0.0):
    return frame[MARGIN + int((row + 0.5 + down) * CELL), MARGIN + int((column + 0.5 + right) * CELL)].astype(int)


def drawn(**layers):
    env = gym.make(GRID, cell_size=CELL).unwrapped
    env.set_overlay(**layers)
    return env.draw()


def test_a_frame_shows_the_world_the_agent_and_its_trail():
    env = gym.make("Grid/Custom-v0", layout=["S.#", "H.G"], render_mode="rgb_array", cell_size=CELL)
    env.reset()
    before = env.render()
    env.step(1)
    frame = env.render()
    for place, color in [
        ((0, 1), palette.AGENT),
        ((0, 0, 0, 0.4), palette.AGENT),
        ((0, 2), palette.GROUND[1]),
        ((1, 2, 0.44, 0.44), palette.GROUND[2]),
    ]:
        assert_allclose(pixel(frame, *place), color, atol=6)
    assert_allclose(pixel(before, 0, 1), palette.GROUND[0], atol=6)


def test_heat_maps_triangles_and_arrows_are_where_they_belong():
    low, high = palette.ramp(np.array([0, 1]))
    for layer in ("values", "visits"):
        frame = drawn(**{layer: np.arange(12)})
        assert_allclose([pixel(frame, 0, 0, 0.4), pixel(frame, 2, 3, 0.4)], [low, high], atol=6)
    frame = drawn(q_values=np.tile([0, 1, 0, 0], (12, 1)))
    assert_allclose([pixel(frame, 0, 0, 0.25, 0.4), pixel(frame, 0, 0, 0.25, -0.4)], [high, low], atol=6)

    frame = drawn(policy=np.tile([0.4, 0.4, 0.2, 0], (12, 1)))
    reach = [
        [pixel(frame, 0, 1, down * far, right * far).sum() < 300 for far in (0.14, 0.33)]
        for down, right in [(-1, 0), (0, 1), (1, 0), (0, -1)]
    ]
    assert reach == [[True, True], [True, True], [True, False], [False, False]]
    with pytest.raises(ValueError, match=r"values must have the shape \(12,\)"):
        drawn(values=np.zeros(5))


@pytest.mark.parametrize("size", [2, (1, 300), 40, 500])
def test_any_size_fits_a_screen(size):
    env = gym.make("Grid/Random-v0", size=size).unwrapped
    env.set_overlay(values=np.zeros(env.mdp.n_states), policy=np.ones(env.mdp.n_states), title="title")
    frame = env.draw(0)
    assert max(frame.shape) < 1200
    assert (frame == palette.AGENT).all(2).sum() > 40


def test_ansi():
    env = gym.make(GRID, render_mode="ansi")
    env.reset(options={"state": 0})
    assert env.render() == "\x1b[7mA\x1b[0m . . G\n. # . H\nS . . .\n"


@pytest.mark.parametrize("other_id", [GRID, "FrozenLake-v1"])
def test_closing_one_window_leaves_another(other_id):
    ours, other = gym.make(GRID, render_mode="human"), gym.make(other_id, render_mode="human")
    for env in (ours, other):
        env.reset()
    other.close()
    ours.step(0)
    shown = pygame.surfarray.array3d(ours.unwrapped._window._window.get_surface()).swapaxes(0, 1)
    assert_array_equal(shown, ours.unwrapped.draw(ours.unwrapped.state, ours.unwrapped._trail))

    window = ours.unwrapped._window
    pygame.event.post(pygame.event.Event(pygame.WINDOWCLOSE, window=window._window))
    ours.step(0)
    assert window.closed
    ours.close()


@pytest.mark.parametrize(
    "build",
    [
        lambda: PPO("CnnPolicy", gym.make(GRID, observation="image")),
        lambda: PPO(
            "MlpPolicy", VecFrameStack(VecNormalize(GridVecEnv(GRID, 2, observation="local"), training=False), 2)
        ),
        lambda: DQN("MlpPolicy", gym.wrappers.FlattenObservation(gym.make(GRID, observation="coordinates"))),
        lambda: MaskablePPO("MlpPolicy", gym.make(GRID, mask_walls=True)),
        lambda: QRDQN("MlpPolicy", GRID),
        lambda: RecurrentPPO("MlpLstmPolicy", GRID),
        lambda: ARS("MlpPolicy", GRID),
        lambda: Rainbow("MlpPolicy", GRID),
        lambda: NPG("MlpPolicy", GRID),
        lambda: QLearning("TabularPolicy", gym.make(GRID, observation="coordinates")).learn(1000),
    ],
)
def test_any_agent_can_be_drawn_and_recorded(build, tmp_path):
    model = build()
    picture = plot_policy(model, tmp_path / "policy.png")
    assert_array_equal(np.array(Image.open(tmp_path / "policy.png")), picture)
    view = AgentView(model)
    for state in (0, 6, 11) if not isinstance(model, MaskablePPO) else ():
        model.env.set_options({"state": state})
        observations = model.env.reset()
        if isinstance(model.env, VecFrameStack):  # It has stood still.
            observations = np.concatenate([np.split(observations, 2, -1)[1]] * 2, -1)
        chances = view.learned()["policy"][state]
        assert chances[model.predict(observations, deterministic=True)[0][0]] == chances.max()
    states = model.env.get_attr("state")
    record_gif(model, tmp_path / "episode", seed=0, deterministic=False, max_steps=6)
    assert Image.open(tmp_path / "episode.gif").n_frames > 1
    assert model.env.get_attr("state") == states


def test_an_agent_without_a_critic_gets_its_true_values():
    model = REINFORCE("MlpPolicy", GRID, gamma=0.9)
    expected = policy_evaluation(gym.make(GRID).unwrapped.mdp, model.action_probabilities(np.arange(12)), 0.9)
    assert_allclose(AgentView(model).learned()["values"], expected, atol=1e-6)


def test_other_envs_record_but_do_not_plot(tmp_path):
    model = NPG("MlpPolicy", make_vec_env("CartPole-v1"), seed=0)
    record_gif(model, tmp_path / "pole.gif", seed=0, max_steps=8)
    assert Image.open(tmp_path / "pole.gif").n_frames > 2
    with pytest.raises(ValueError, match="Only a gridworld, FrozenLake"):
        plot_policy(model)


def test_learning_is_animated_without_being_changed(tmp_path):
    def train(callback):
        return weights(NPG("MlpPolicy", GRID, n_steps=50, seed=0).learn(200, callback))

    assert_array_equal(train(LearningAnimation(tmp_path / "npg.gif", every=70, live=True, fps=100)), train(None))
    assert Image.open(tmp_path / "npg.gif").n_frames == 4
    planner = ValueIteration("TabularPolicy", "Grid/Corners-v0", method="synchronous")
    planner.learn(callback=LearningAnimation(tmp_path / "sweeps.gif"))
    assert Image.open(tmp_path / "sweeps.gif").n_frames == 1 + len(planner.history) == 5


def lake_and_its_grid():
    lake = gym.make("FrozenLake-v1", is_slippery=False)
    return lake, gym.make("Grid/Custom-v0", layout=[row.tobytes().decode() for row in lake.unwrapped.desc])


def cells_visited(view):
    """By following the arrows, which is also what the recorded episode must do."""
    arrows, (state, _) = view.learned()["policy"].argmax(1), view.env.reset()
    cells = [state := view.env.step(arrows[state])[0] for _ in range(6)]
    assert len(list(view.episode())) == 7
    return cells


def test_arrows_follow_the_agents_own_order_of_actions(tmp_path):
    lake, grid = lake_and_its_grid()
    model = ValueIteration("TabularPolicy", lake).learn()
    view = AgentView(model, grid)
    assert cells_visited(view)[-1] == 15
    assert_array_equal(view.learned()["q_values"][:, [3, 2, 1, 0]], model.q_table)
    model.save(tmp_path / "lake")
    loaded = ValueIteration.load(tmp_path / "lake")
    assert_array_equal(
        plot_policy(loaded, env=grid, actions=["left", "down", "right", "up"]), plot_policy(model, env=grid)
    )


def test_arrows_follow_a_wrapper_that_reorders_actions():
    grid = lake_and_its_grid()[1]
    model = QLearning("TabularPolicy", gym.wrappers.TransformAction(grid, lambda action: (action + 1) % 4, None))
    model.q_table[:] = np.roll(ValueIteration("TabularPolicy", lake_and_its_grid()[0]).learn().q_table[:, ::-1], -1, 1)
    assert cells_visited(AgentView(model))[-1] == cells_visited(AgentView(model, grid))[-1] == 15


def test_an_unknown_order_or_another_size_is_refused():
    lake, grid = lake_and_its_grid()
    stranger = QLearning("TabularPolicy", FiniteMDPEnv(grid.unwrapped.mdp))
    for model, options, message in [
        (stranger, {"env": grid}, "actions="),
        (stranger, {"env": grid, "actions": ["up", "down"]}, "Each of the agent's actions"),
        (stranger, {"env": grid, "actions": "NESW"}, "Each of the agent's actions"),
        (QLearning("TabularPolicy", lake), {"env": GRID}, "knows 16 states"),
    ]:
        with pytest.raises(ValueError, match=message):
            plot_policy(model, **options)


def test_an_animation_is_what_its_suffix_says(tmp_path):
    model = ValueIteration("TabularPolicy", gym.make("Grid/Corners-v0", cell_size=20), method="synchronous")
    for suffix in ("gif", "WEBP", "png"):
        model.learn(callback=LearningAnimation(tmp_path / f"learning.{suffix}"))
        record_gif(model, tmp_path / f"episode.{suffix}", seed=0)
        for name in ("learning", "episode"):
            with Image.open(tmp_path / f"{name}.{suffix}") as image:
                assert (image.format, image.is_animated) == (suffix.upper(), True)
    for write in (LearningAnimation, lambda path: record_gif(model, path)):
        with pytest.raises(ValueError, match=r"not as \.mp4"):
            write(tmp_path / "a.mp4")
    assert len(list(tmp_path.iterdir())) == 6
