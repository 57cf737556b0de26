"""PPO and TRPO for Gymnasium, at close to the speed of the simulator alone.

The public interface is the names in `__init__.pyi`, and those in `surefoot.theory.__all__`.
"""

import lazy_loader

__version__ = "0.2.0"

# Each name is imported when it is first used, so that `surefoot --help` and workers start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
