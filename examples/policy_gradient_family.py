"""Our policy-gradient agents beside SB3's A2C and PPO and sb3-contrib's TRPO, all with default arguments."""

import time

import matplotlib.pyplot as plt
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO

from curves import Curve
from options import parse_options
from sb3_ext import A3C, ACER, NPG, REINFORCE, ActorCritic, LagrangianPG, OffPolicyREINFORCE

options = parse_options(__doc__)
figure, (by_steps, by_time) = plt.subplots(1, 2, figsize=(12, 4), sharey=True, layout="constrained")
for agent in (REINFORCE, OffPolicyREINFORCE, NPG, LagrangianPG, ActorCritic, A3C, ACER, A2C, PPO, TRPO):
    curve, start = Curve(every=100 if options.quick else 2000), time.perf_counter()
    agent("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(200 if options.quick else 80_000, curve)
    print(f"{agent.__name__:20}{curve.returns[-1]:6.0f} after {time.perf_counter() - start:.1f} s")
    style = "--" if agent in (A2C, PPO, TRPO) else "-"
    by_steps.plot(curve.steps, curve.returns, style, label=agent.__name__)
    by_time.plot(curve.seconds, curve.returns, style)
by_steps.set(xlabel="steps", ylabel="training return, mean of 20 episodes", title="CartPole-v1, one seed")
by_time.set(xlabel="seconds", title="The same runs by the clock")
figure.legend(loc="outside right center")
figure.savefig(options.output / "policy_gradient_family.png", dpi=100)
