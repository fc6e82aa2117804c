"""Gridworlds, planners and tabular learners beside their peers."""

from dataclasses import replace
from functools import cache, partial

import gymnasium as gym
import numpy as np
from scipy import sparse

import plain_rules as plain
from comparison import Comparison
from tabular_envs import FiniteMDP

GAMMA, TOLERANCE = 0.99, 1e-6
LAKE = {
    "layout": ["SFFF", "FHFH", "FFFH", "HFFG"],
    "slip": 2 / 3,
    "step_reward": 0,
    "goal_reward": 1,
    "max_episode_steps": 100,
}


def stepping(env_id, n_steps, draw=False, **options):
    def side():
        env = gym.make(env_id, render_mode="rgb_array" if draw else None, **options)
        actions = np.random.default_rng(0).integers(4, size=n_steps).tolist()
        env.reset(seed=0)
        assert not draw or env.render().shape == (256, 256, 3)

        def job():
            for action in actions:
                _, _, terminated, truncated, _ = env.step(action)
                if draw:
                    env.render()
                if terminated or truncated:
                    env.reset()
            return n_steps

        return job

    return side


def vector_stepping(make, n_steps):
    def side():
        envs, batches = make(), np.random.default_rng(0).integers(4, size=(n_steps, 1024))
        envs.reset()

        def job():
            for actions in batches:
                envs.step(actions)
            return batches.size

        return job

    return side


def envpool_lakes():
    import envpool

    return envpool.make_gymnasium("FrozenLake-v1", num_envs=1024)


def rewards_of(mdp):
    return np.add.reduceat(mdp.probabilities * mdp.rewards, mdp.offsets[:-1])


def matrix_of(mdp, terminating=False):
    """Leaving termination out changes nothing in a grid, whose goal absorbs and pays nothing."""
    chances = mdp.probabilities * ~(mdp.terminations & terminating)
    shape = mdp.n_states * mdp.n_actions, mdp.n_states
    matrix = sparse.csr_matrix((chances, mdp.next_states, mdp.offsets), shape, copy=True)
    matrix.sum_duplicates()
    return matrix


@cache
def slippery_grid(side, shuffled=False):
    """15% walls. Shuffled, its goal is in the middle and its states are numbered at random."""
    env = gym.make("Grid/Random-v0", size=side, slip=0.2).unwrapped
    if not shuffled:
        return env.mdp
    floor = np.flatnonzero(env.grid.playable)
    cells = env.grid.cells.copy()
    cells.flat[[floor[len(floor) // 2 + side // 2], -1]] = 2, 0
    mdp, order = replace(env.grid, cells=cells).compile(), np.random.default_rng(0).permutation(side * side)
    rows = (4 * order[:, None] + np.arange(4)).ravel()
    return FiniteMDP.from_arrays(matrix_of(mdp)[rows][:, order], rewards_of(mdp)[rows].reshape(-1, 4))


@cache
def random_mdp(n_states=50_000):
    rng, n_rows = np.random.default_rng(0), 10 * n_states
    entries = (
        rng.dirichlet(np.ones(10), n_rows).ravel(),
        rng.integers(n_states, size=10 * n_rows),
        np.arange(0, 10 * n_rows + 1, 10),
    )
    return FiniteMDP.from_arrays(sparse.csr_array(entries, (n_rows, n_states)), rng.random((n_states, 10)))


def our_planner(make):
    def side():
        from sb3_ext.tabular import value_iteration

        mdp = make()
        return lambda: value_iteration(mdp, GAMMA, TOLERANCE).converged

    return side


def quantecon(make):
    """Modified policy iteration, its fastest method on all of these. Its ε bounds the error by ε/2."""

    def side():
        from quantecon.markov import DiscreteDP

        mdp = make()
        problem = DiscreteDP(
            rewards_of(mdp), matrix_of(mdp), GAMMA, *np.divmod(np.arange(len(mdp.offsets) - 1), mdp.n_actions)
        )
        return lambda: problem.solve("mpi", epsilon=2 * TOLERANCE, max_iter=100_000).num_iter < 100_000

    return side


def mdpsolver(make):
    def side():
        import mdpsolver

        mdp, solver = make(), mdpsolver.model()
        matrix, n_actions = matrix_of(mdp).tolil(), mdp.n_actions
        chances, columns = (rows.reshape(-1, n_actions).tolist() for rows in (matrix.data, matrix.rows))
        solver.mdp(
            discount=GAMMA,
            rewards=rewards_of(mdp).reshape(-1, n_actions).tolist(),
            tranMatProbs=chances,
            tranMatColumns=columns,
        )
        return lambda: solver.solve(tolerance=TOLERANCE) or 1

    return side


def planning(title, make, target, small=False):
    peers = {"QuantEcon": quantecon(make)} | ({"mdpsolver": mdpsolver(make)} if small else {})
    return Comparison(f"Planning, {title}", "seconds", our_planner(make), peers, target)


def our_learner(env_id, n_steps, callback=None):
    def side():
        from sb3_ext import QLearning

        model = QLearning("TabularPolicy", env_id, seed=0)
        return lambda: model.learn(n_steps, callback).num_timesteps

    return side


def bettermdptools(env_id, n_episodes):
    def side():
        from bettermdptools.algorithms.rl import RL

        learner, steps = RL(gym.make(env_id)), []
        learner.callbacks.on_env_step = steps.append
        return lambda: learner.q_learning(n_episodes=n_episodes, seed=0) and len(steps)

    return side


def learning(title, env_id, n_steps, n_episodes, target, callback=None):
    peers = {"bettermdptools": bettermdptools(env_id, n_episodes)}
    return Comparison(f"Q-learning, {title}", "steps", our_learner(env_id, n_steps, callback), peers, target)


def rule(title, name, plain_rule, env_id="Grid/DynaMaze-v0", count=10_000_000, **arguments):
    """Both sides get the same env, which steps several times as fast as Gymnasium's own."""

    def ours():
        import sb3_ext

        settings = {"learning_rate": plain.ALPHA, "gamma": plain.GAMMA, "epsilon": plain.EPSILON} | arguments
        model = getattr(sb3_ext, name)("TabularPolicy", env_id, seed=0, **settings)
        return lambda: model.learn(count).num_timesteps

    def theirs():
        env = gym.make(env_id)
        return lambda: plain_rule(env, count // 200) or count // 200

    return Comparison(f"{title}, {env_id[5:-3]}", "steps", ours, {"plain Python": theirs}, 200)


def short_runs(n_runs):
    """The book's example 6.6: each run builds its env and agent, and learns for 500 episodes."""

    def ours():
        from sb3_ext import SARSA

        make = partial(SARSA, "TabularPolicy", "Grid/Cliff-v0", 0.5, 1, epsilon=0.1, keep_episodes=True)
        return lambda: len([make(seed=seed).learn(n_episodes=500).episode_returns for seed in range(n_runs)])

    def theirs():
        return lambda: len([plain.n_step(gym.make("Grid/Cliff-v0"), 12_000, 1, "sarsa") for _ in range(10)])

    return Comparison("SARSA, short runs with their construction", "runs", ours, {"plain Python": theirs}, 20)


DYNA = {"planning_steps": 10, "model": "latest"}
RULES = [
    rule("4-step SARSA", "SARSA", partial(plain.n_step, n_steps=4, kind="sarsa"), n_steps=4),
    rule("4-step Expected SARSA", "ExpectedSARSA", partial(plain.n_step, n_steps=4, kind="expected"), n_steps=4),
    rule("4-step TD", "TDPrediction", partial(plain.n_step, n_steps=4, kind="td"), n_steps=4, epsilon=None),
    rule("Tabular Retrace", "TabularRetrace", partial(plain.retrace, n_steps=8), count=2_000_000),
    rule("Dyna-Q", "DynaQ", partial(plain.dyna, planning_steps=10), count=2_000_000, **DYNA),
    rule(
        "Dyna-Q+",
        "DynaQ",
        partial(plain.dyna, planning_steps=10, bonus=1e-3),
        count=2_000_000,
        exploration_bonus=1e-3,
        **DYNA,
    ),
    rule(
        "Prioritized sweeping",
        "DynaQ",
        partial(plain.prioritized_sweeping, planning_steps=10, threshold=1e-4),
        prioritized=True,
        priority_threshold=1e-4,
        **DYNA,
    ),
    *(
        rule(title, "MonteCarlo", partial(plain.monte_carlo, off_policy=off_policy), learning_rate="average", **option)
        for title, off_policy, option in [
            ("Monte Carlo with exploring starts", False, {"exploring_starts": True}),
            ("Off-policy Monte Carlo control", True, {"off_policy": True}),
        ]
    ),
]

COMPARISONS = [
    Comparison(
        "Gridworld `step`, FrozenLake's map",
        "steps",
        stepping("Grid/Custom-v0", 300_000, **LAKE),
        {"FrozenLake": stepping("FrozenLake-v1", 100_000)},
        3,
    ),
    Comparison(
        "Gridworld, 1,024 through `make_vec`",
        "steps",
        vector_stepping(lambda: gym.make_vec("Grid/Custom-v0", 1024, **LAKE), 10_000),
        {"EnvPool": vector_stepping(envpool_lakes, 500)},
        30,
    ),
    Comparison(
        "Gridworld `rgb_array`, 256×256",
        "frames",
        stepping("Grid/Custom-v0", 5000, draw=True, cell_size=56, **LAKE),
        {"FrozenLake": stepping("FrozenLake-v1", 500, draw=True)},
        2,
    ),
    planning("grid of 10⁴ states", lambda: slippery_grid(100), 4, small=True),
    planning("grid of 9·10⁴ states", lambda: slippery_grid(300), 4),
    planning("the same, shuffled, central goal", lambda: slippery_grid(300, shuffled=True), 4),
    planning("grid of 10⁶ states", lambda: slippery_grid(1000), 4),
    planning("random MDP, 50,000 × 10 × 10", random_mdp, 1.5, small=True),
    learning("compiled, FrozenLake8x8", "FrozenLake8x8-v1", 30_000_000, 1000, 1000),
    learning("compiled, Taxi", "Taxi-v4", 30_000_000, 200, 1000),
    learning("a callback on each step, FrozenLake8x8", "FrozenLake8x8-v1", 60_000, 1000, 1.5, lambda *_: True),
    *RULES,
    short_runs(1000),
]
