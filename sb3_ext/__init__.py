"""The algorithms that Stable-Baselines3 lacks. Importing this package also registers the `Grid/...` envs."""

import lazy_loader

from sb3_ext.common.saving import alias_moved_modules

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
alias_moved_modules()
