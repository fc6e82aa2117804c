"""Action masks: a default agent packs a knapsack, and is only ever offered the items that still fit."""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from options import parse_options


class Knapsack(gym.Env):
    """A 0/1 knapsack with fresh items each episode. Action i packs item i, and earns its value in dollars.

    The observation is the weights, the values (both 0 once an item is packed) and the kilograms that are free.
    """

    N_ITEMS, CAPACITY = 6, 30

    def __init__(self):
        high = np.array([16] * self.N_ITEMS + [1000] * self.N_ITEMS + [self.CAPACITY], np.float32)
        self.observation_space = gym.spaces.Box(np.zeros_like(high), high)
        self.action_space = gym.spaces.Discrete(self.N_ITEMS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        draws = self.np_random.random((2, self.N_ITEMS)).tolist()
        self.weights = [5 + int(12 * draw) for draw in draws[0]]
        self.values = [round(50 * 20**draw) for draw in draws[1]]  # Most are cheap, and a few are precious.
        self.free = self.CAPACITY
        return self._observe(), {}

    def action_masks(self):
        """This method is all that an agent needs. There is no wrapper to add."""
        return np.array([0 < weight <= self.free for weight in self.weights])

    def step(self, action):
        weight, value = self.weights[action], self.values[action]
        if not 0 < weight <= self.free:
            raise ValueError(f"Item {action} is already packed, or does not fit")
        self.weights[action] = self.values[action] = 0
        self.free -= weight
        full = not any(0 < weight <= self.free for weight in self.weights)
        return self._observe(), float(value), full, False, {}

    def _observe(self):
        return np.array([*self.weights, *self.values, self.free], np.float32)

    def best_load(self):
        """The most value that can still be added, and the items that give it, by dynamic programming."""
        best = [(0, ())] * (self.free + 1)
        for item, (weight, value) in enumerate(zip(self.weights, self.values, strict=True)):
            for room in range(self.free, weight - 1, -1) if weight else ():
                worth, items = best[room - weight]
                best[room] = max(best[room], (worth + value, (*items, item)))
        return best[-1]


def main():
    import sb3_ext

    options = parse_options(__doc__)
    model = sb3_ext.DoubleDQN("MlpPolicy", Knapsack(), seed=0).learn(1_200 if options.quick else 40_000)
    model.save(options.output / "knapsack.zip")

    env, optima = Knapsack(), []
    for seed in range(1000):
        env.reset(seed=seed)
        optima.append(env.best_load()[0])
    packed, _ = sb3_ext.evaluate_policy(model, Monitor(Knapsack()), n_eval_episodes=1000)
    print(f"The agent packs ${packed:.0f} on average. The best load is worth ${np.mean(optima):.0f}.")


if __name__ == "__main__":
    main()
