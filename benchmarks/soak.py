"""Two million steps of a value-based and of an on-policy agent, for the table of memory in docs/performance.md."""

import psutil
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env

import report
from sb3_ext import NPG, Rainbow

STEP = 500_000


def resident_megabytes(model):
    sizes = []

    def measure(*_):
        sizes.append(f"{psutil.Process().memory_info().rss / 1e6:,.1f} MB")
        return True

    model.learn(4 * STEP, EveryNTimesteps(STEP, ConvertCallback(measure)))
    return sizes


rows = [
    [agent.__name__, *resident_megabytes(agent("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=0, **options))]
    for agent, options in [(NPG, {"n_steps": 256}), (Rainbow, {})]
]
report.write_table("performance.md", "soak", ["Agent", "0.5M steps", "1M", "1.5M", "2M"], rows)
