"""The policy-gradient agents on CartPole, with default arguments: a panel for each, and a line for each seed."""

import matplotlib.pyplot as plt
import numpy as np

from curves import Curve
from options import parse_options
from sb3_ext import A2C, A3C, ACER, NPG, PPO, REINFORCE, TRPO, ActorCritic, LagrangianPG, OffPolicyREINFORCE

options = parse_options(__doc__)
N_STEPS, N_SEEDS = (200, 1) if options.quick else (60_000, 3)
ROWS = [[NPG, TRPO, PPO, LagrangianPG], [A2C, ActorCritic, A3C, ACER], [REINFORCE, OffPolicyREINFORCE, ".", "."]]

figure, panels = plt.subplot_mosaic(ROWS, figsize=(7.6, 5.6), sharex=True, sharey=True, layout="constrained")
for agent, panel in panels.items():
    for seed in range(N_SEEDS):
        curve = Curve(every=N_STEPS // 40)
        agent("MlpPolicy", "CartPole-v1", seed=seed, device="cpu").learn(N_STEPS, curve)
        print(f"{agent.__name__:20} seed {seed}: best {max(curve.returns):4.0f}, last {curve.returns[-1]:4.0f}")
        panel.plot(np.divide(curve.steps, 1000), curve.returns, color="#0072B2", alpha=0.75, linewidth=1.3)
    panel.set_title(agent.__name__, fontsize=11)
    panel.set(xlim=(0, N_STEPS / 1000), ylim=(0, 520), yticks=(0, 250, 500))
    panel.tick_params(labelbottom=True)
    panel.grid(alpha=0.3)
figure.supxlabel("thousand steps of CartPole-v1; a line for each seed", fontsize=11)
figure.supylabel("training return, mean of 20 episodes", fontsize=11)
figure.savefig(options.output / "policy_gradient_family.png", dpi=120)
