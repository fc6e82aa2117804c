"""The envs whose states can be drawn: our grids, and Gymnasium's FrozenLake, CliffWalking, Taxi and Blackjack."""

from functools import cached_property, partial
from itertools import product
from typing import Any, ClassVar

import numpy as np
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from tabular_envs import FiniteMDP, GridEnv
from tabular_envs.grid import Cell, Grid
from tabular_envs.rendering.board import DIRECTIONS, Board, Panel, board_of

DRAWN = "a gridworld, FrozenLake, CliffWalking, Taxi or Blackjack"


class World:
    """A bare env, seen as a table of states. The defaults suit Gymnasium's envs."""

    ENV: ClassVar[type]
    #: The attribute that holds the state, and the name or direction of each action.
    STATE = "s"
    actions: tuple[str, ...]

    def __init__(self, env: Any) -> None:
        self.env = env

    @cached_property
    def grid(self) -> Grid:
        raise NotImplementedError

    def board(self, destination: str | None = None) -> Board:
        if destination is not None:
            raise ValueError(f"destination= is for Taxi, not for {self.env}")
        return Board(self._panels(), self.actions)

    def board_around(self, state: int | None) -> Board:
        """The one that shows this state."""
        return self.board()

    def _panels(self) -> list[Panel]:
        return board_of(self.grid).panels

    @cached_property
    def playable(self) -> np.ndarray:
        """`[S]`: the states that a picture may show."""
        return self.grid.playable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.playable.shape

    @cached_property
    def mdp(self) -> FiniteMDP | None:
        try:
            return FiniteMDP.from_env(self.env)
        except ValueError:
            return None

    def observe(self, states: np.ndarray) -> np.ndarray:
        return states

    def masks(self, states: np.ndarray) -> np.ndarray | None:
        return None

    def start_in(self, state: int) -> None:
        """Make the env's `reset` lead there."""
        self.env.initial_state_distrib = np.arange(len(self.playable)) == state

    def state_of(self, envs: Any, index: int = 0) -> int:
        """That of an env in a `VecEnv` of this kind."""
        return int(envs.get_attr(self.STATE, index)[0])

    def name(self, state: int) -> str:
        return str(self.grid.position(state))


class Gridworld(World):
    ENV, STATE = GridEnv, "state"

    def __init__(self, env: GridEnv) -> None:
        self.env, self.grid, self.actions = env, env.grid, DIRECTIONS[: env.grid.n_actions]

    def observe(self, states: np.ndarray) -> np.ndarray:
        return self.env.observe(states)

    def masks(self, states: np.ndarray) -> np.ndarray | None:
        return None if self.env.mdp.action_masks is None else self.env.mdp.action_masks[states]

    def start_in(self, state: int) -> None:
        reset = partial(type(self.env).reset, self.env, options={"state": state})
        self.env.reset = lambda seed=None, options=None: reset(seed=seed)


class FrozenLake(World):
    ENV, actions = FrozenLakeEnv, ("left", "down", "right", "up")

    @cached_property
    def grid(self) -> Grid:
        letters = np.asarray(self.env.desc, "c")
        cells = np.select([letters == b"G", letters == b"H"], [Cell.GOAL, Cell.HOLE], Cell.FLOOR)
        return Grid(cells, np.flatnonzero(letters == b"S"))


class CliffWalking(World):
    ENV, actions = CliffWalkingEnv, DIRECTIONS[:4]

    @cached_property
    def grid(self) -> Grid:
        cells = np.where(self.env._cliff, Cell.CLIFF, Cell.FLOOR)
        cells[-1, -1] = Cell.GOAL
        return Grid(cells, np.array([self.env.start_state_index]))


class Taxi(World):
    ENV, actions = TaxiEnv, ("down", "up", "right", "left", "pick up", "drop off")
    STANDS = "RGYB"
    #: By row, column, the passenger's place (the last is the taxi) and the destination.
    STATES = np.arange(500).reshape(5, 5, 5, 4)
    playable = np.tile(np.arange(5)[:, None] != np.arange(4), (25, 1)).ravel()

    def board(self, destination: str | None = None) -> Board:
        """Nobody waits at their own destination, so that stand's panel is for a trip to the next."""
        if destination not in (None, *self.STANDS):
            raise ValueError(f"destination must be one of {', '.join(self.STANDS)}, not {destination!r}")
        walls = np.argwhere(self.env.desc[1:-1, 2:-2:2] == b"|").tolist()
        fences = [((row, column), (row, column + 1)) for row, column in walls]
        marks, panels = dict(zip(self.env.locs, self.STANDS, strict=True)), []
        for place, where in enumerate([*(f"at {stand}" for stand in self.STANDS), "aboard"]):
            goal = self.STANDS.index(destination or "B")
            goal = (goal + (goal == place)) % 4
            title = f"Passenger {where}, going to {self.STANDS[goal]}"
            panels.append(
                Panel(self.STATES[..., place, goal], np.zeros((5, 5), int), title, marks=marks, fences=fences)
            )
        return Board(panels, self.actions)

    def board_around(self, state: int | None) -> Board:
        return self.board(None if state is None else self.STANDS[state % 4])

    def masks(self, states: np.ndarray) -> np.ndarray | None:
        return np.array(list(map(self.env.action_mask, states.tolist())), bool)

    def name(self, state: int) -> str:
        row, column, place, goal = self.env.decode(state)
        return f"({row}, {column}, {[*self.STANDS, 'aboard'][place]}→{self.STANDS[goal]})"


class Blackjack(World):
    ENV, actions = BlackjackEnv, ("stick", "hit")
    #: By the player's sum, the dealer's card, and whether an ace counts as 11.
    STATES = np.arange(32 * 11 * 2).reshape(32, 11, 2)

    @cached_property
    def playable(self) -> np.ndarray:
        return np.array(
            [11 + ace <= total <= 21 and card > 0 for total, card, ace in product(*map(range, (32, 11, 2)))]
        )

    def _panels(self) -> list[Panel]:
        totals, states = range(21, 10, -1), np.where(self.playable[self.STATES], self.STATES, -1)
        axes = [("Dealer showing", ["A", *map(str, range(2, 11))]), ("Player sum", list(map(str, totals)))]
        return [
            Panel(states[totals, 1:, ace], np.zeros((11, 10), int), title, axes=axes)
            for ace, title in ((1, "Usable ace"), (0, "No usable ace"))
        ]

    def observe(self, states: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(states, self.STATES.shape))

    def start_in(self, state: int) -> None:
        self.env._get_obs = lambda: tuple(self.observe(np.array([state]))[0].tolist())

    def state_of(self, envs: Any, index: int = 0) -> int:
        return int(self.STATES[envs.get_attr("unwrapped", index)[0]._get_obs()])

    def name(self, state: int) -> str:
        total, card, ace = np.unravel_index(state, self.STATES.shape)
        return f"({'soft ' * ace}{total} v {'A' if card == 1 else card})"


def world_of(env: Any) -> World | None:
    kinds: Any = Gridworld, FrozenLake, CliffWalking, Taxi, Blackjack
    return next((kind(env) for kind in kinds if isinstance(env, kind.ENV)), None)
