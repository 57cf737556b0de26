"""mpe2's simple_spread beside SB3 with SuperSuit, as whole processes that do the same work.

Both step 8 copies of the three agents, and make SB3's update of one shared network with no central
critic. Surefoot has its default number of workers. SuperSuit is timed in one process and in two,
and the quicker counts.
"""

import argparse
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from machine import describe, header, row, seconds

OURS = """
import surefoot as sf
from mpe2.simple_spread_v4 import parallel_env

if __name__ == "__main__":
    plain = dict(preset="sb3", central_critic=False, eval_every=0, verbose=False)
    sf.train(parallel_env, sf.PPO(n_steps=256), n_envs=8, steps={steps}, seed={seed}, **plain)
"""
PEER = """
import supersuit
from mpe2.simple_spread_v4 import parallel_env
from stable_baselines3 import PPO

agents = supersuit.pettingzoo_env_to_vec_env_v1(parallel_env())
envs = supersuit.concat_vec_envs_v1(agents, 8, {processes}, base_class="stable_baselines3")
PPO("MlpPolicy", envs, n_steps=256).learn(3 * {steps})  # SB3 counts each agent's step.
envs.close()
"""


def timed(script: str, **values: int) -> float:
    return seconds([sys.executable, "-c", script.format(**values)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=20_480)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # More threads only slow SB3 down.
    print(describe("mpe2", "supersuit", "torch", "stable-baselines3"))
    timed(OURS, steps=2048, seed=0)  # warms the compilation cache
    header("Seed", "SB3, one process", "SB3, two", "Surefoot", "Speed-up")
    for seed in options.seeds:
        peers = [timed(PEER, steps=options.steps, processes=count) for count in (0, 2)]
        ours = timed(OURS, steps=options.steps, seed=seed)
        row(seed, *(f"{time:.1f} s" for time in (*peers, ours)), f"{min(peers) / ours:.1f}×")


if __name__ == "__main__":
    main()
