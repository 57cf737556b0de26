"""What the defaults do with a long budget: their speed and their return.

A time is that of `train`, with its evaluations and with everything already compiled. A return is
the final policy's mean over new episodes: 1,000 of the cheap task, or 20 of the robot.
"""

import argparse
import statistics
import time

from machine import describe, env_form, header, row

import surefoot as sf

SHORT, LONG = 200_000, 10_000_000


def train(env: str, steps: int, seed: int, episodes: int = 20) -> tuple[float, float]:
    """The seconds and the return."""
    began = time.perf_counter()
    run = sf.train(env, steps=steps, seed=seed, verbose=False)
    seconds = time.perf_counter() - began
    return seconds, sf.evaluate(run.policy, env, episodes=episodes).mean


def cheap_task(options: argparse.Namespace) -> None:
    env, ratios = options.env or "Acrobot-v1", []
    print(env_form(env))
    train(env, 1_000, 0)
    header("Seed", "Steps a second at 200k", "At 10M", "Ratio", "Return at 200k", "At 10M")
    for seed in options.seeds:
        short_seconds, short_return = train(env, SHORT, seed, episodes=1_000)
        long_seconds, long_return = train(env, LONG, seed, episodes=1_000)
        rates = SHORT / short_seconds, LONG / long_seconds
        ratios.append(rates[1] / rates[0])
        returns = f"{short_return:.1f}", f"{long_return:.1f}"
        row(seed, *(f"{rate:,.0f}" for rate in rates), f"{ratios[-1]:.1f}×", *returns)
    row("Median", "", "", f"{statistics.median(ratios):.1f}×", "", "")


def robot(options: argparse.Namespace) -> None:
    env = options.env or "Humanoid-v5"
    print(env_form(env))
    train(env, 1_000, 0)
    header("Seed", "Steps", "Minutes", "Return")
    for seed in options.seeds:
        seconds, mean = train(env, options.steps, seed)
        row(seed, f"{options.steps:,}", f"{seconds / 60:.1f}", f"{mean:,.0f}")


def main() -> None:
    tables = {"cheap": cheap_task, "robot": robot}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--env", help="in place of Acrobot or Humanoid")
    parser.add_argument("--steps", type=int, default=3_000_000, help="the robot's budget")
    options = parser.parse_args()
    print(describe("gymnasium", "mujoco"))
    for name in options.tables:
        tables[name](options)


if __name__ == "__main__":
    main()
