"""What the benchmarks share: the commands under test, a timer, the machine's name and tables."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from surefoot import __version__
from surefoot.algorithms import PPO
from surefoot.config.plan import make_plan
from surefoot.core.machine import usable_cores
from surefoot.engines.compiled.intrinsics import REGISTERS

SUREFOOT = [sys.executable, "-m", "surefoot"]
PEER = [sys.executable, Path(__file__).with_name("peer.py")]

# 2 environments × 1,024 steps with the PPO paper's settings.
SPEED_FLAGS = "--preset paper --n-envs 2 --workers 2 --eval-every 0 --quiet"

# The flag for each way to step a task that has a compiled twin.
FORMS = {"Compiled": "--compile-env", "Python": "--no-compile-env"}


def seconds(*commands: list[object]) -> float:
    """The time until all the commands, started together, have ended."""
    began = time.perf_counter()
    processes = [subprocess.Popen(list(map(str, command))) for command in commands]
    if any([process.wait() for process in processes]):  # noqa: C419 (wait for every one)
        sys.exit(f"A command failed: {commands}")
    return time.perf_counter() - began


def result_of(command: list[object], cores: int) -> Any:
    """The JSON on a command's last line of output. On Linux, it is pinned to so many cores."""
    pin = None
    if hasattr(os, "sched_setaffinity"):
        pin = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores])
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, preexec_fn=pin)
    if done.returncode:
        sys.exit(f"{done.stdout.decode()}A command failed: {command}")
    return json.loads(done.stdout.splitlines()[-1])


def env_form(env: Any) -> str:
    """A line that says whether an environment runs compiled, so that a fallback is noticed."""
    plan = make_plan(env, None, {}, PPO(), None)
    return f"By default, {plan.factory.label} runs {plan.env_form}."


def describe(*packages: str, device: str = "cpu") -> str:
    """The processor and the versions, which every script prints before its figures."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("numba", *packages))
    gpu = import_module("torch").cuda.get_device_name(device) + "; " if "cuda" in device else ""
    return (
        f"{gpu}{model[1] if model else platform.processor()}, {usable_cores()} cores, "
        f"{32 * REGISTERS.lanes}-bit vectors; Python {platform.python_version()}, "
        f"surefoot {__version__}, {versions}"
    )


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*names: str) -> None:
    row(*names)
    print("|---" * len(names) + "|", flush=True)


if __name__ == "__main__":
    print(describe("gymnasium", "mujoco"))
