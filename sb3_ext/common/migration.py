"""What it takes to open the files of earlier formats."""

import sys

#: Pickles name classes by module path. These are the paths in format 1 that have moved since.
MOVED_MODULES = {"sb3_ext.imitation.demonstrations": "sb3_ext.data.demonstrations"}


def alias_moved_modules() -> None:
    sys.modules.update({old: sys.modules[new] for old, new in MOVED_MODULES.items()})
