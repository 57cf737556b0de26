"""Fill Numba's cache with the engine's kernels. `make test` runs this before pytest.

Kernels share most of their inner functions, and a process compiles each of those once. So one
process compiles them all much sooner than pytest's would, each on its own and often side by side.
"""

import gc

import surefoot as sf

gc.set_threshold(20_000)  # Numba makes many objects, and few become garbage.
for algorithm in (sf.PPO(), sf.TRPO()):
    for compile_env in (True, False):
        sf.train(
            "Pendulum-v1", algorithm, steps=600, compile_env=compile_env, workers=1, verbose=False
        )
sf.train("Pendulum-v1", network=sf.Recurrent(), steps=600, workers=1, verbose=False)
