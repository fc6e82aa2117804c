"""Imports run one way, from the commands down to the mathematics."""

import ast
from pathlib import Path

import pytest

import sb3_ext

#: Each package may import those before it.
ORDER = "ops networks common data replay policy_gradient tabular value_based offline pictures studies zoo".split()


@pytest.mark.parametrize("package", ORDER)
def test_a_package_imports_only_lower_ones(package):
    imported = {
        node.module
        for path in Path(sb3_ext.__file__).with_name(package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom)
    }
    ours = {module.split(".")[1] for module in imported if module.startswith("sb3_ext.")}
    assert ours <= set(ORDER[: ORDER.index(package) + 1])
    assert package != "ops" or not any(module.startswith("stable_baselines3") for module in imported)
