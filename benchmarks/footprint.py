"""Start-up time with and without the compilation cache, and memory in a short and a long run."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from machine import SPEED_JOB, SPEED_STEPS, SUREFOOT, describe


def start_up(folder: Path) -> float:
    """The seconds from launch to exit of a run that collects, updates and saves once."""
    flags = "train Walker2d-v5 --steps 16 --eval-every 0 --quiet --overwrite --out"
    cache = {"NUMBA_CACHE_DIR": str(folder / "cache")}
    began = time.perf_counter()
    subprocess.run([*SUREFOOT, *flags.split(), folder / "run"], env=os.environ | cache, check=True)
    return time.perf_counter() - began


def peak_megabytes(steps: int, folder: Path) -> list[float]:
    """The highest resident memory seen in the trainer, then in each worker."""
    flags = ["--steps", str(steps), "--out", str(folder / str(steps))]
    trainer, peaks = psutil.Popen([*SUREFOOT, *SPEED_JOB.split(), *flags]), {}
    while trainer.poll() is None:
        with suppress(psutil.NoSuchProcess):
            for process in (trainer, *trainer.children()):
                peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss / 1e6)
        time.sleep(0.1)
    if trainer.returncode:
        raise SystemExit("The run failed.")
    return list(peaks.values())[:3]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["start", "memory"])
    only = parser.parse_args().only
    print(describe("gymnasium", "mujoco"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if only != "memory":
            print(f"First start, compiling: {start_up(folder):.1f} s")
            later = [start_up(folder) for _ in range(9)]
            spread = f"{min(later):.2f} to {max(later):.2f}"
            print(f"Later starts: median {statistics.median(later):.2f} s ({spread})", flush=True)
        if only != "start":
            for steps in (SPEED_STEPS, 10 * SPEED_STEPS):
                trainer, *workers = peak_megabytes(steps, folder)
                print(f"{steps:,} steps: trainer {trainer:.0f} MB, worker {max(workers):.0f} MB")


if __name__ == "__main__":
    main()
