"""Steps a second on Walker2d, for Pathwise and for SB3's SAC, each with its defaults.

The work is not equal. For each step, SAC trains networks of 256-256 on 256 samples, and Pathwise
networks of 128-128 on 16. Each runs twice, in processes of its own, and the difference between the
two runs leaves out their start.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from machine import PEER, describe, header, row, seconds

# The budget decides the recipe, so the run is stopped early.
OURS = """
import sys, surefoot as sf
class Stop(sf.Hook):
    def on_update(self, event):
        if event.steps >= int(sys.argv[1]):
            event.stop()
folder = {"out": sys.argv[2], "overwrite": True}
sf.train("Walker2d-v5", sf.Pathwise(), hooks=[Stop()], verbose=False, **folder)
"""


def steps_a_second(command_for, few, many):
    return (many - few) / (seconds(command_for(many)) - seconds(command_for(few)))


def main():
    print(describe("stable_baselines3", "torch", "mujoco"))
    with tempfile.TemporaryDirectory() as folder:
        seconds([sys.executable, "-c", OURS, 1000, folder])  # which compiles
        ours = steps_a_second(
            lambda steps: [sys.executable, "-c", OURS, steps, folder], 1024, 101_376
        )
        sac = steps_a_second(lambda steps: [*PEER, "sac", steps, 0, folder], 200, 2200)
    header("SAC", "Pathwise", "Ratio")
    row(f"{sac:.0f}", f"{ours:,.0f}", f"{ours / sac:.0f}×")


if __name__ == "__main__":
    main()
