"""The depot tutorial's policy against its tuned rule, on the test days, for several seeds."""

import argparse
import contextlib
import runpy
from pathlib import Path

from machine import header, row

import surefoot as sf

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/depot"
DEPOT, RULE = f"{EXAMPLE}/depot.py:Depot", f"{EXAMPLE}/rule.py:charge"


def with_interval(mean: float, interval: tuple[float, float]) -> str:
    return f"{mean:.2f} ({interval[0]:.2f} to {interval[1]:.2f})"


def compare_with_rule(seed: int) -> None:
    out = Path(f"seed-{seed}")
    if (out / "last.safetensors").exists():
        run = sf.resume(out, env=DEPOT, workers=1, verbose=False)
    else:
        network = sf.Entities(rows="vans", present="plugged_in", act_on_rows=True)
        task = {"network": network, "limits": {"unmet": 3}, "eval_scenarios": "validation.csv"}
        run = sf.train(DEPOT, seed=seed, out=out, workers=1, verbose=False, **task)
    result = sf.evaluate(run.policy, DEPOT, scenarios="test.csv", seed=1000, baseline=RULE)
    saving, unmet = result.difference, result.limits["unmet"]
    row(
        seed,
        f"{-result.mean:.2f}",
        with_interval(unmet.mean, unmet.interval),
        with_interval(saving.mean, saving.interval),
        f"{saving.won:.0%}",
        f"{-result.baseline.mean:.2f}, with {result.baseline.limits['unmet'].mean:.2f} unmet",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/depot-benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(options.out):
        runpy.run_path(str(EXAMPLE / "make_days.py"))
        header("Seed", "Bill", "Unmet", "Saving", "Nights won", "The rule's bill")
        for seed in options.seeds:
            compare_with_rule(seed)


if __name__ == "__main__":
    main()
