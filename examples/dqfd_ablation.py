"""DQfD, without each of its extra losses, against cloning and against learning from scratch.

LunarLander needs `pip install "gymnasium[box2d]"`.
"""

import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.callbacks import ConvertCallback, EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from options import parse_options
from sb3_ext import BC, DQfD, Rainbow
from scripted import demonstrations

options = parse_options(__doc__)
N_STEPS, EVERY, N_SEEDS = (400, 200, 1) if options.quick else (30_000, 3000, 3)
VARIANTS = {"DQfD": {}, "no margin loss": {"margin_weight": 0}, "no n-step loss": {"n_step_weight": 0}}


def score(model, env_id):
    return evaluate_policy(model, make_vec_env(env_id, 5, seed=1000), 5)[0]


def curve(model, env_id):
    scores = [score(model, env_id)]
    model.learn(
        N_STEPS, EveryNTimesteps(EVERY, ConvertCallback(lambda *_: scores.append(score(model, env_id)) or True))
    )
    return scores


env_ids = ["MountainCar-v0"] if options.quick else ["MountainCar-v0", "LunarLander-v3"]
figure, panels = plt.subplots(1, len(env_ids), figsize=(12, 4), squeeze=False, layout="constrained")
for panel, env_id in zip(panels[0], env_ids, strict=True):
    scripted, steps = demonstrations(env_id), range(0, N_STEPS + 1, EVERY)
    for label, arguments in VARIANTS.items():
        models = (DQfD("MlpPolicy", env_id, demonstrations=scripted, seed=seed, **arguments) for seed in range(N_SEEDS))
        panel.plot(
            steps,
            np.median([curve(model.pretrain(50 if options.quick else None), env_id) for model in models], axis=0),
            label=label,
        )
    models = (
        Rainbow("MlpPolicy", env_id, distributional=False, noisy=False, n_steps=1, seed=seed) for seed in range(N_SEEDS)
    )
    panel.plot(
        steps, np.median([curve(model, env_id) for model in models], axis=0), label="prioritized dueling double DQN"
    )
    clones = (
        BC("MlpPolicy", env_id, demonstrations=scripted, seed=seed).learn(20 * N_STEPS) for seed in range(N_SEEDS)
    )
    panel.axhline(np.median([score(clone, env_id) for clone in clones]), color="C4", linestyle="--", label="BC")
    panel.axhline(scripted.returns.mean(), color="grey", linestyle=":", label="scripted demonstrations")
    panel.set(title=env_id, xlabel="steps in the env", ylabel=f"return, median of {N_SEEDS} seeds")
figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
figure.savefig(options.output / "dqfd_ablation.png", dpi=90)
