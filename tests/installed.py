"""Install a built wheel, and then this repository's git URL, and run the main commands from each: `make package`.

They run in a folder with an `envs` package of its own. Dependencies come from the present environment.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAIN_JOB = """
import os, envs, gymnasium as gym, sb3_ext, tabular_envs
from sb3_ext import NPG, REINFORCE, Demonstrations, DQfD, Retrace

assert envs.OWN and all(module.__file__.startswith(os.environ["PYTHONPATH"]) for module in (sb3_ext, tabular_envs))
for agent in (REINFORCE, Retrace):
    agent("MlpPolicy", "CartPole-v1").learn(1200)
demos = Demonstrations.collect(NPG("MlpPolicy", "CartPole-v1").learn(1200), gym.make("CartPole-v1"), 2)
DQfD("MlpPolicy", "CartPole-v1", demonstrations=demos, pretrain_steps=10).learn(100).save("dqfd")
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), "--quiet", "--no-deps"], check=True)


def check(source, folder):
    (folder / "envs").mkdir(parents=True)
    (folder / "envs" / "__init__.py").write_text("OWN = True\n")
    pip("install", "--target", site := folder / "site", source)
    script = site / "bin" / "sb3-ext"
    for command, result in [
        (["-c", MAIN_JOB], "dqfd.zip"),
        ([script, "show", "Grid/FourRooms-v0", "-o", "rooms.png"], "rooms.png"),
        (
            [script, "train", "--algo", "npg", "--env", "Pendulum-v1", "-n", "1000"],
            "logs/npg/Pendulum-v1_1/Pendulum-v1.zip",
        ),
    ]:
        environment = os.environ | {"PYTHONPATH": str(site)}
        subprocess.run([sys.executable, *command], cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)
        assert (folder / result).is_file()
    print(f"{source} works")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pip("wheel", "--wheel-dir", scratch, ROOT)
        check(next(Path(scratch).glob("*.whl")), Path(scratch, "wheel"))
        check(f"git+{ROOT.as_uri()}", Path(scratch, "git"))
