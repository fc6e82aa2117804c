"""Small envs from operations, finance and engineering, in their natural units, and the policies to beat on them."""

import bisect
import functools
import itertools
import math
import multiprocessing

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from scipy.linalg import solve_discrete_are

#: References are optimal for the agents' default discount, so that a perfect learner scores 1.
GAMMA = 0.99


def box(low, high):
    return Box(np.array(low, np.float32), np.array(high, np.float32))


def vector(*numbers):
    return np.array(numbers, np.float32)


class Insurance(gym.Env):
    """Five cargoes sail uninsured (0) or insured (1). The loss of one is rare, and costs 25 premiums."""

    PREMIUM = 0.04

    def __init__(self):
        self.observation_space = box([20_000, 5, 0], [40_000, 45, 5])  # Dollars, knots of wind, cargoes left.
        self.action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 5
        return self._next_cargo(), {}

    def _next_cargo(self):
        self.value, wind = 20_000 + 20_000 * self.np_random.random(), 5 + 40 * self.np_random.random()
        self.risk = 0.15 * ((wind - 5) / 40) ** 2
        return vector(self.value, wind, self.left)

    def step(self, action):
        lost = self.np_random.random() < self.risk
        cost = self.value * (self.PREMIUM if action else lost)
        info = {"expected_reward": -self.value * (self.PREMIUM if action else self.risk)}
        self.left -= 1
        return self._next_cargo(), -cost, self.left == 0, False, info

    def best_action(self):
        return int(self.risk > self.PREMIUM)


class Boiler(gym.Env):
    """Close (0), hold (1) or open (2) a vent by a millimetre, to keep 8 bar while the furnace's heat wanders."""

    PASCALS_A_MM, PASCALS_A_KELVIN, COOLING = 1500, 500, 0.95

    def __init__(self):
        self.observation_space = box([760_000, 435, 36], [840_000, 465, 44])  # Pascals, kelvin, millimetres.
        self.action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        # The state is held as offsets from the working point.
        self.pressure, self.heat = self.np_random.uniform(-25_000, 25_000), self.np_random.uniform(-4, 4)
        self.vent = self.time = 0
        return self._observe(), {}

    def _observe(self):
        return vector(800_000 + self.pressure, 450 + self.heat, 40 + self.vent)

    def step(self, action):
        self.vent = min(max(self.vent + int(action) - 1, -4), 4)
        pressure = self.pressure + self.PASCALS_A_KELVIN * self.heat - self.PASCALS_A_MM * self.vent
        self.pressure = min(max(pressure, -40_000), 40_000)
        self.heat = min(max(self.COOLING * self.heat + self.np_random.standard_normal(), -15), 15)
        self.time += 1
        return self._observe(), -0.5 * abs(self.pressure), False, self.time == 50, {}

    @classmethod
    @functools.cache
    def gain(cls):
        a = np.array([[1, cls.PASCALS_A_KELVIN, -cls.PASCALS_A_MM], [0, cls.COOLING, 0], [0, 0, 1]])
        b, effort = np.array([[-cls.PASCALS_A_MM], [0], [1]]), 3
        cost = solve_discrete_are(a, b, np.diag([1e-6, 0, 0]), effort)
        return (b.T @ cost @ a / (effort + b.T @ cost @ b))[0]

    def best_action(self):
        """LQR, rounded to the nearest move."""
        return 1 + min(max(round(-self.gain() @ (self.pressure, self.heat, self.vent)), -1), 1)


class Liquidation(gym.Env):
    """Sell shares over eight hours. Haste moves the price, holding is a risk, and the rest goes at the close."""

    HOURS, IMPACT, RISK = 8, 1e-4, 2e-6  # Dollars for each squared share sold in an hour, and held for one.

    def __init__(self):
        self.observation_space = box([0, 0], [30_000, self.HOURS])
        self.action_space = box([0], [10_000])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shares, self.hours = self.np_random.uniform(10_000, 30_000), self.HOURS
        return vector(self.shares, self.hours), {}

    def step(self, action):
        sold = min(max(float(action[0]), 0), 10_000, self.shares)
        self.shares -= sold
        self.hours -= 1
        cost = self.IMPACT * sold**2 + (self.RISK if self.hours else self.IMPACT) * self.shares**2
        return vector(self.shares, self.hours), -cost, self.hours == 0, False, {}

    def best_action(self):
        """The Riccati recursion: shares that are kept cost `keeping` times their square, from now to the close."""
        keeping = self.IMPACT
        for _ in range(self.hours - 1):
            keeping = self.RISK + keeping * self.IMPACT / (keeping + self.IMPACT)
        return vector(self.shares * keeping / (keeping + self.IMPACT))


class Fishery(gym.Env):
    """For 500 weeks, catch up to 15% of a stock that regrows slowly, at a price that changes each week."""

    CAPACITY, GROWTH, MOST, PRICES = 20_000, 0.08, 15, (900, 1500)  # Tonnes, a week, per cent, dollars a tonne.

    def __init__(self):
        self.observation_space = box([0, self.PRICES[0]], [self.CAPACITY, self.PRICES[1]])
        self.action_space = box([0], [self.MOST])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.time = self.np_random.uniform(4_000, 16_000), 0
        return self._next_week(), {}

    def _next_week(self):
        self.price = self.PRICES[0] + (self.PRICES[1] - self.PRICES[0]) * self.np_random.random()
        return vector(self.stock, self.price)

    @classmethod
    def regrown(cls, stock):
        return stock + cls.GROWTH * stock * (1 - stock / cls.CAPACITY)

    def step(self, action):
        catch = self.stock * min(max(float(action[0]), 0), self.MOST) / 100
        self.stock, income = self.regrown(self.stock - catch), catch * self.price
        self.time += 1
        return self._next_week(), income, False, self.time == 500, {}

    _STOCKS, _EFFORTS = np.linspace(0, CAPACITY, 201), np.linspace(0, MOST, 16)

    @classmethod
    def _worth_of_efforts(cls, stock, price, values):
        catches = stock * cls._EFFORTS / 100
        return catches * price + GAMMA * np.interp(cls.regrown(stock - catches), cls._STOCKS, values)

    @classmethod
    @functools.cache
    def values(cls):
        """What each stock is worth before the price is known, by value iteration on a grid."""
        prices, values = np.linspace(*cls.PRICES, 21)[1::2, None, None], np.zeros_like(cls._STOCKS)
        for _ in range(400):
            values = cls._worth_of_efforts(cls._STOCKS[:, None], prices, values).max(2).mean(0)
        return values

    def best_action(self):
        return vector(self._EFFORTS[self._worth_of_efforts(self.stock, self.price, self.values()).argmax()])


class FiniteEnv(gym.Env):
    """An env with few enough states to be solved, and scored, exactly.

    A subclass lists its `STATES`, its equally likely `STARTS` and the `CHANCES` of each random event. It defines
    `observe(state)`, and `move(state, action, event)`, which returns the next state, the reward and whether it ends.
    """

    CHANCES = (1.0,)

    def __init__(self):
        self._thresholds = list(itertools.accumulate(self.CHANCES))[:-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.time = self.STARTS[self.np_random.integers(len(self.STARTS))], 0
        return self.observe(self.state), {}

    def step(self, action):
        event = bisect.bisect(self._thresholds, self.np_random.random())
        self.state, reward, terminated = self.move(self.state, int(action), event)
        self.time += 1
        return self.observe(self.state), float(reward), terminated, self.time == self.HORIZON, {}

    def outcomes(self, state, action):
        return [(chance, *self.move(state, action, event)) for event, chance in enumerate(self.CHANCES)]


class Inventory(FiniteEnv):
    """Each week for a year, order 0, 4, 8, 12 or 16 pallets. A delivery has a fixed fee, and unmet demand is lost."""

    STATES, STARTS, HORIZON = range(25), range(13), 52
    CHANCES = tuple(math.comb(10, demand) * 0.4**demand * 0.6 ** (10 - demand) for demand in range(11))

    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = box([0], [24]), Discrete(5)

    def observe(self, state):
        return vector(state)

    def move(self, state, action, event):
        stock = min(state + 4 * action, 24)
        sold = min(stock, event)
        bought = 600 * (stock - state) + 1500 * (action > 0)
        return stock - sold, 1500 * sold - bought - 120 * (stock - sold), False


class Crane(FiniteEnv):
    """Brake (0), coast (1) or drive (2) a gantry. Only a stop over the bay pays, and a buffer ends the attempt."""

    STATES = tuple(itertools.product(range(31), range(-3, 4)))
    STARTS, HORIZON, BAY = tuple((place, 0) for place in range(3, 13)), 40, (21, 22)

    def __init__(self):
        super().__init__()
        self.observation_space = box([0, -0.75], [7500, 0.75])  # Millimetres, metres a second.
        self.action_space = Discrete(3)

    def observe(self, state):
        return vector(250 * state[0], 0.25 * state[1])

    def move(self, state, action, event):
        speed = min(max(state[1] + action - 1, -3), 3)
        place = state[0] + speed
        if not 0 <= place <= 30:
            return state, 0, True
        parked = speed == 0 and place in self.BAY
        return (place, speed), parked, parked


class Battery(FiniteEnv):
    """Each hour for three days, sell (0), keep (1) or buy (2) a megawatt-hour. A tenth of what is sold is lost."""

    TARIFF = (45, 35, 30, 30, 35, 50, 90, 140, 150, 110, 70, 45, 35, 35, 45, 70, 120, 180, 210, 190, 140, 100, 70, 55)
    STATES = tuple(itertools.product(range(24), range(4), range(3)))  # The hour, the charge, the market's mood.
    STARTS, HORIZON, CHANCES = ((0, 0, 0), (0, 0, 1), (0, 0, 2)), 72, (0.25, 0.5, 0.25)

    def __init__(self):
        super().__init__()
        self.observation_space = Dict(hour=Discrete(24), charge_kwh=box([0], [3000]), price=box([0], [300]))
        self.action_space = Discrete(3)

    def _price(self, state):
        return self.TARIFF[state[0]] * (0.8 + 0.2 * state[2])

    def observe(self, state):
        return {"hour": state[0], "charge_kwh": vector(1000 * state[1]), "price": vector(self._price(state))}

    def move(self, state, action, event):
        hour, charge, _ = state
        bought = min(max(charge + action - 1, 0), 3) - charge
        return (
            ((hour + 1) % 24, charge + bought, event),
            -bought * self._price(state) * (0.9 if bought < 0 else 1),
            False,
        )


def swing_acrobot(env):
    """Push against the swing of the upper link, and with that of the lower."""
    _, _, upper, lower = env.state
    return 2 * int(lower > upper)


def balance_pole(env):
    return int(np.dot(env.state, (0.1, 0.5, 10, 2)) > 0)


def swing_pendulum(env):
    """Pump in the energy of the upright position, and catch the pendulum near the top."""
    angle, speed = (env.state[0] + math.pi) % math.tau - math.pi, env.state[1]
    missing = 15 * (1 - math.cos(angle)) - speed**2 / 2
    torque = -12 * angle - 2.5 * speed if abs(angle) < 0.5 else math.copysign(1, speed) * missing
    return vector(min(max(torque, -2), 2))


def legal_choices(env):
    """For each part of the action, its legal values. Masks are flat, in sb3-contrib's layout."""
    space = env.action_space
    if isinstance(space, Discrete):
        return [np.flatnonzero(env.action_masks())]
    sizes = [2] * space.n if isinstance(space, MultiBinary) else space.nvec
    return [np.flatnonzero(part) for part in np.split(np.asarray(env.action_masks()), np.cumsum(sizes)[:-1])]


#: The counts of the run in progress.
ILLEGAL_ACTIONS = {}


def start_counting():
    """In shared memory, which A3C's forked workers inherit. It is made afresh, so that parallel runs share none."""
    ILLEGAL_ACTIONS.update(training=multiprocessing.Value("q"), evaluation=multiprocessing.Value("q"))


class CountIllegal(gym.Wrapper):
    """Counts an illegal action in `ILLEGAL_ACTIONS[stage]`, and ends the episode there with no reward."""

    def __init__(self, env, stage):
        super().__init__(env)
        self.stage = stage

    def action_masks(self):
        return self.env.action_masks()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.action_space.seed(seed)  # sb3-contrib's envs draw their states from it.
        self.observation, info = self.env.reset(seed=seed, options=options)
        return self.observation, info

    def step(self, action):
        if all(part in legal for part, legal in zip(np.ravel(action), legal_choices(self), strict=True)):
            self.observation, *rest = self.env.step(action)
            return self.observation, *rest
        with ILLEGAL_ACTIONS[self.stage].get_lock():
            ILLEGAL_ACTIONS[self.stage].value += 1
        return self.observation, 0.0, True, False, {}
