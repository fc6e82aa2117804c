"""RL Zoo with our agents and envs. It needs the `zoo` extra."""

from sb3_ext.zoo.commands import enjoy, register, train

__all__ = ["enjoy", "register", "train"]
