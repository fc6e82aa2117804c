"""A pickle that shows whether it was loaded."""

import pytest


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded",)
