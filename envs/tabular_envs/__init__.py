"""Textbook gridworlds and finite MDPs for Gymnasium. Importing this package registers the `Grid/...` ids."""

from tabular_envs.env import FiniteMDPEnv
from tabular_envs.grid import Cell, Grid
from tabular_envs.grid_env import GridEnv
from tabular_envs.mdp import FiniteMDP
from tabular_envs.registration import register_envs
from tabular_envs.vector import FiniteMDPVectorEnv

register_envs()

__all__ = ["Cell", "FiniteMDP", "FiniteMDPEnv", "FiniteMDPVectorEnv", "Grid", "GridEnv"]
