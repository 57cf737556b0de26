"""The PyTorch engine against Stable-Baselines3, as whole processes: an MLP, and the CNN on Pong."""

import argparse
import tempfile

from machine import PEER, SPEED_FLAGS, SUREFOOT, describe, header, row, seconds

# The environment stays in Python, as in SB3, so that the gain is not a compiled twin's.
WALKER = f"train Walker2d-v5 {SPEED_FLAGS} --engine torch --no-compile-env"
PONG = "train ALE/Pong-v5 --preset atari --eval-every 0 --quiet"
JOBS = {
    "MLP, Walker2d-v5": (WALKER, "ppo", 40_960),
    "CNN, Pong": (PONG, "pong", 10_240),
}
# A GPU takes more steps, or start-up would be most of the time.
GPU_JOBS = {"CNN, Pong": (f"{PONG} --device cuda", "pong-cuda", 102_400)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", choices=["MLP", "CNN"], default="")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    jobs = JOBS if options.device == "cpu" else GPU_JOBS
    print(describe("gymnasium", "torch", "stable-baselines3", "ale-py", device=options.device))
    header("Job", "Steps", "Seed", "SB3", "Surefoot", "Speed-up")
    for label, (job, peer_job, steps) in jobs.items():
        if not label.startswith(options.only):
            continue
        with tempfile.TemporaryDirectory() as folder:
            command = [*SUREFOOT, *job.split(), "--overwrite", "--out", folder]
            seconds([*command, "--steps", 16])  # warms the compilation cache
            for seed in options.seeds:
                ours = seconds([*command, "--steps", steps, "--seed", seed])
                peer = seconds([*PEER, peer_job, steps, seed, folder])
                times = f"{peer:.1f} s", f"{ours:.1f} s"
                row(label, f"{steps:,}", seed, *times, f"{peer / ours:.2f}×")


if __name__ == "__main__":
    main()
