"""What the default preset learns. Finished runs are kept in --out, so this can be resumed.

Each policy is scored on episodes that neither training nor its evaluations have seen.
"""

import argparse
import json
import statistics
from pathlib import Path

from machine import describe

import surefoot as sf

WITH_POSITION = {"exclude_current_positions_from_observation": False}
JOBS = {
    "ppo-walker": ("Walker2d-v5", sf.PPO(), {"steps": 500_000, "env_kwargs": WITH_POSITION}),
    "ppo-cartpole": ("CartPole-v1", sf.PPO(), {"steps": 50_000}),
    "ppo-pendulum": ("Pendulum-v1", sf.PPO(), {"steps": 200_000}),
    "trpo-walker": ("Walker2d-v5", sf.TRPO(), {"steps": 500_000}),
    "trpo-cartpole": ("CartPole-v1", sf.TRPO(), {"steps": 50_000}),
    "pg-cartpole": ("CartPole-v1", sf.PolicyGradient(), {"steps": 100_000}),
    "textbook-cartpole": ("CartPole-v1", sf.PPO(), {"steps": 100_000, "preset": "textbook"}),
    "ppo-lunarlander": ("LunarLander-v3", sf.PPO(), {"steps": 500_000}),
    "trpo-lunarlander": ("LunarLander-v3", sf.TRPO(), {"steps": 500_000}),
    "ppo-taxi": ("Taxi-v4", sf.PPO(), {"steps": 200_000}),
    "trpo-taxi": ("Taxi-v4", sf.TRPO(), {"steps": 200_000}),
}
FRESH = {"episodes": 20, "seed": 1_000}


def scores(job: str, seed: int, out: Path) -> dict[str, float]:
    folder = out / f"{job}-{seed}"
    result = folder / "scores.json"
    if not result.exists():
        env, algorithm, settings = JOBS[job]
        run = sf.train(
            env, algorithm, seed=seed, out=folder, overwrite=True, verbose=False, **settings
        )
        final, best = (sf.evaluate(policy, **FRESH).mean for policy in (run.policy, run.best))
        result.write_text(json.dumps({"final": final, "best": best}))
    return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/returns"))
    options = parser.parse_args()
    print(describe("gymnasium", "mujoco"))
    print("| Job | Steps | Final policy, by seed | Mean | Kept policy, by seed | Mean |")
    print("|---|---|---|---|---|---|")
    for job in options.jobs:
        results = [scores(job, seed, options.out) for seed in options.seeds]
        cells = [job, f"{JOBS[job][2]['steps']:,}"]
        for policy in ("final", "best"):
            means = [result[policy] for result in results]
            cells += [" / ".join(f"{m:,.0f}" for m in means), f"{statistics.fmean(means):,.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
