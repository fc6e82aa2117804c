"""A pickle that shows whether it was loaded."""


class Trap:
    def __reduce__(self):
        return pytest.fail, ("A pickle was loaded",)
