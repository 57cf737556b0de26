"""Walker2d on a two-node Ray cluster against local workers, and the size of their messages.

Local workers are threads for the compiled twin, and processes for the Python form.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from machine import FORMS, SUREFOOT, describe, env_form, header, row, seconds
from two_nodes import ADDRESS, ISOLATED, Cluster

import surefoot as sf
from surefoot.config.plan import make_plan
from surefoot.config.run import RandomStreams
from surefoot.policy.policy import state_of
from surefoot.policy.state import Behaviour
from surefoot.rollout.collector import Steps
from surefoot.training.metrics_log import read_metrics
from surefoot.workers.local import LocalWorker
from surefoot.workers.server import encode_message

JOB = "train Walker2d-v5 --steps 204800 --workers 2 --eval-every 0 --quiet"


def messages(folder: Path, form: str) -> str:
    """One round of a finished run, as if one worker had all 8 environments."""
    policy = state_of(sf.load(folder))
    plan = make_plan("Walker2d-v5", None, {"compile_env": form == "Compiled"}, sf.PPO(), None)
    worker = LocalWorker(plan.factory, RandomStreams(0).envs(8), None)
    for _ in range(10):
        buffer = worker.collect(Behaviour(policy), Steps(dict.fromkeys(range(8), 256)))
    reply = buffer, worker.snapshots()
    rows = read_metrics(folder / "metrics.csv")
    rollout, update = (
        statistics.median(one[f"{phase}_seconds"] for one in rows)
        for phase in ("rollout", "update")
    )
    return (
        f"{form}. Policy: {len(encode_message(policy)) / 1e3:.0f} kB for each worker. Replies: "
        f"{len(encode_message(reply)) / 1e3:.0f} kB in all. "
        f"Rollout: {1e3 * rollout:.0f} ms on 2 workers. Update: {1e3 * update:.0f} ms."
    )


def compare(form: str, folder: Path) -> str:
    """Print a row for each seed. Returns the sizes of the messages."""
    train = [*SUREFOOT, *JOB.split(), FORMS[form]]
    seconds([*train, "--out", folder / "warm"])
    for seed in range(3):
        here, there = (folder / f"{place}-{seed}" for place in ("local", "ray"))
        command = [*train, "--seed", seed, "--out"]
        local, ray = seconds([*command, here]), seconds([*command, there, "--ray", ADDRESS])
        same = len({(run / "last.safetensors").read_bytes() for run in (here, there)}) == 1
        verdict = "identical" if same else "DIFFERENT"
        row(form, seed, f"{local:.1f} s", f"{ray:.1f} s", f"{ray / local:.2f}", verdict)
    return messages(here, form)


def main() -> None:
    print(describe("gymnasium", "mujoco", "ray"))
    print(env_form("Walker2d-v5"))
    header("Form", "Seed", "Local", "Ray", "Ratio", "Weights")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        Cluster(folder := Path(name))
        print(*[compare(form, folder / form) for form in FORMS], sep="\n")


if __name__ == "__main__":
    if os.getpid() != 1:
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
    main()
