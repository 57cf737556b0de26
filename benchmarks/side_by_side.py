"""Surefoot, Stable-Baselines3 and the simulator alone, one after another, as whole processes."""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from machine import SPEED_JOB, SPEED_STEPS, SUREFOOT, describe, seconds
from simulator import Recording

import surefoot as sf

HERE = Path(__file__).parent
JOBS = {"ppo": (sf.PPO, {}), "trpo": (sf.TRPO, {"cg_max_steps": 25, "n_critic_updates": 20})}


def compare(algo: str, steps: int, seed: int, folder: Path) -> str:
    algorithm, settings = JOBS[algo]
    # An untimed run of the same job warms the compilation cache and records the actions.
    job = {"preset": "paper", "n_envs": 2, "workers": 2, "eval_every": 0, "verbose": False}
    sf.train(partial(Recording, folder), algorithm(**settings), steps=steps, seed=seed, **job)
    flags = {"algo": algo, "steps": steps, "seed": seed, "out": folder / "run"} | settings
    typed = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]

    ours = seconds([*SUREFOOT, *SPEED_JOB.split(), *typed])
    peer = seconds([sys.executable, HERE / "peer.py", algo, steps, seed, folder])
    limit = seconds(*([sys.executable, HERE / "simulator.py", f] for f in folder.glob("*.npz")))
    return (
        f"| {algo.upper()} | {seed} | {peer:.1f} s | {ours:.1f} s | {limit:.1f} s | "
        f"{peer / ours:.1f}× | {peer / limit:.1f}× |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=SPEED_STEPS)
    options = parser.parse_args()
    print(describe("gymnasium", "mujoco", "torch", "stable-baselines3", "sb3-contrib"))
    print("| Algorithm | Seed | SB3 | Surefoot | Simulator alone | Speed-up | Limit |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for algo in options.algos:
        for seed in options.seeds:
            with tempfile.TemporaryDirectory() as folder:
                print(compare(algo, options.steps, seed, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
