"""Libraries that come with an extra."""

from importlib import import_module
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(f'This needs {module}. In the sb3-ext folder, run: pip install ".[{extra}]"') from error
