"""Train REINFORCE, NPG, Retrace and DQfD with their default arguments, print their scores and plot their curves."""

import matplotlib.pyplot as plt
import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from options import parse_options
from sb3_ext import NPG, REINFORCE, DQfD, Retrace
from scripted import demonstrations

options = parse_options(__doc__)
scripted = demonstrations("MountainCar-v0")
runs = [
    (REINFORCE, "CartPole-v1", 200_000, {}),
    (NPG, "CartPole-v1", 100_000, {}),
    (Retrace, "CartPole-v1", 100_000, {}),
    (DQfD, "MountainCar-v0", 20_000, {"demonstrations": scripted} | ({"pretrain_steps": 50} if options.quick else {})),
]

figure, axes = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
panels = dict(zip(["CartPole-v1", "MountainCar-v0"], axes, strict=True))
for index, (agent, env_id, steps, arguments) in enumerate(runs):
    print(f"{agent.__name__} on {env_id}")
    model = agent("MlpPolicy", env_id, seed=0, device="cpu", **arguments)
    model.learn(steps // 50 if options.quick else steps, progress_bar=True)
    mean, deviation = evaluate_policy(model, make_vec_env(env_id, 4, seed=1), n_eval_episodes=20)
    print(f"  scores {mean:.0f} ± {deviation:.0f} over 20 fresh episodes\n")

    lengths, returns = (model.env.env_method(f"get_episode_{what}")[0] for what in ("lengths", "rewards"))
    smooth = [np.mean(returns[max(end - 10, 0) : end]) for end in range(1, len(returns) + 1)]
    panels[env_id].plot(np.cumsum(lengths) / 1000, smooth, color=f"C{index}", label=agent.__name__)

panels["MountainCar-v0"].axhline(scripted.returns.mean(), color="grey", linestyle="--", label="scripted demonstrations")
for env_id, panel in panels.items():
    panel.set(title=env_id, xlabel="thousand steps", ylabel="training return, mean of 10 episodes")
    panel.legend()
figure.savefig(options.output / "demo.png", dpi=110)
print(f"Saved {options.output / 'demo.png'}")
