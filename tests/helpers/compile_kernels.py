"""Fill Numba's cache with the engine's kernels, or each of pytest's processes would compile them.

`make test` runs this while pip is still at work, so it imports only Surefoot.
"""

import gc

import surefoot as sf

SHORT = {"steps": 600, "workers": 1, "verbose": False}

gc.set_threshold(20_000)  # Numba makes many objects, and few become garbage.
sf.train("Pendulum-v1", sf.PPO(), **SHORT)
sf.train("Pendulum-v1", sf.TRPO(), compile_env=False, **SHORT)
sf.train("Pendulum-v1", network=sf.Recurrent(), **SHORT)
