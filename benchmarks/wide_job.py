"""The job that legged-robot trainers run, in Surefoot and in rsl_rl, each in its own process.

A round is 24 steps of 4,096 environments, and then 5 epochs of 4 minibatches. The actor and the
critic are 512-256-128 with ELU, for 48 observed numbers and 12 actions. Both get the same
simulator, which costs almost nothing. A time is the median of the rounds after two untimed ones.

It needs the extra rsl: pip install ".[rsl]".
"""

import argparse
import json
import os
import statistics
import sys
import time
import timeit
from itertools import pairwise

import numpy as np
import torch
from machine import describe, header, result_of, row
from tensordict import TensorDict

import surefoot as sf
from surefoot.core.machine import usable_cores

OBSERVED, ACTIONS, LAYERS = 48, 12, (512, 256, 128)
STEPS, EPOCHS, MINIBATCHES, EPISODE_STEPS = 24, 5, 4, 200
UNTIMED_ROUNDS = 2

Times = dict[str, float]


class Springs:
    """rsl_rl's `VecEnv`: the actions push a state that decays, and the reward is for holding it."""

    num_actions, max_episode_length, cfg = ACTIONS, EPISODE_STEPS, None

    def __init__(self, num_envs: int, device: str) -> None:
        torch.manual_seed(0)
        self.num_envs, self.device = num_envs, device
        self.state = torch.randn(num_envs, OBSERVED, device=device)
        self.pushes = 0.05 * torch.randn(ACTIONS, OBSERVED, device=device)
        self.episode_length_buf = torch.arange(num_envs, device=device) % EPISODE_STEPS

    def get_observations(self) -> TensorDict:
        return self._grouped(self.state)

    def step(self, actions: torch.Tensor) -> tuple:
        final = torch.addmm(self.state, actions.clamp(-1, 1), self.pushes, beta=0.98)
        self.episode_length_buf = (self.episode_length_buf + 1) % EPISODE_STEPS
        ended = self.episode_length_buf == 0
        self.state = torch.randn_like(final).where(ended[:, None], final)
        extras = {"time_outs": ended, "final_obs": self._grouped(final)}
        return self.get_observations(), -final.square().mean(dim=1), ended, extras

    def _grouped(self, state: torch.Tensor) -> TensorDict:
        return TensorDict({"policy": state}, [self.num_envs])


def clock(device: str) -> float:
    """The time once the device has done all its work."""
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def typical(seconds: list[float], rounds: int) -> float:
    return statistics.median(seconds[-rounds:])


def time_surefoot(options: argparse.Namespace) -> Times:
    ends, rollouts, updates = [], [], []

    class Stopwatch(sf.Hook):
        def on_rollout(self, event):
            rollouts.append(event.seconds)

        def on_update(self, event):
            updates.append(event.seconds)
            ends.append(clock(options.device))
            if len(ends) == UNTIMED_ROUNDS + options.rounds:
                event.stop()

    rows = options.envs * STEPS
    rsl_rls_loss = {"ent_coef": 0.01, "vf_coef": 1.0, "clip_range_vf": 0.2, "max_grad_norm": 1.0}
    sf.train(
        Springs(options.envs, options.device),
        sf.PPO(n_steps=STEPS, n_epochs=EPOCHS, batch_size=rows // MINIBATCHES, **rsl_rls_loss),
        network=sf.MLP(actor_layers=LAYERS, critic_layers=LAYERS, activation="elu"),
        preset="paper",
        steps=rows * (UNTIMED_ROUNDS + options.rounds + 2),  # so that no timed rollout is short
        engine=options.engine,
        device=options.device,
        eval_every=0,
        hooks=Stopwatch(),
        verbose=False,
    )
    parts = {"round": np.diff(ends).tolist(), "rollout": rollouts, "update": updates}
    return {name: typical(seconds, options.rounds) for name, seconds in parts.items()}


def time_rsl_rl(options: argparse.Namespace) -> Times:
    from rsl_rl.runners import OnPolicyRunner

    critic = {
        "class_name": "MLPModel",
        "hidden_dims": LAYERS,
        "activation": "elu",
        "obs_normalization": True,
    }
    epochs = {"num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES}
    settings = {
        "algorithm": {"class_name": "PPO", **epochs},
        "actor": {**critic, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": critic,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "num_steps_per_env": STEPS,
        "save_interval": sys.maxsize,
    }
    runner = OnPolicyRunner(Springs(options.envs, options.device), settings, None, options.device)
    ends = []
    runner.iteration_callbacks.append(lambda *_: ends.append(clock(options.device)))
    runner.learn(UNTIMED_ROUNDS + options.rounds)
    return {"round": typical(np.diff(ends).tolist(), options.rounds)}


def product_rate(options: argparse.Namespace) -> float:
    """Operations a second in a large float32 product: the better of PyTorch's and NumPy's."""
    size = 4096 if options.device == "cpu" else 8192
    square = torch.randn(size, size, device=options.device)

    def seconds(matrix) -> float:
        def multiply() -> None:
            _ = matrix @ matrix
            clock(options.device)

        return min(timeit.repeat(multiply, number=1, repeat=3))

    forms = [square, square.numpy()] if options.device == "cpu" else [square]
    return 2 * size**3 / min(map(seconds, forms))


def update_operations(envs: int) -> int:
    """The multiplications and additions in the matrix products of one of Surefoot's updates.

    A gradient step has three products for each layer, or two for the first. Besides those, the
    actor runs before and after the epochs, and the critic before them.
    """
    hidden = sum(a * b for a, b in pairwise((OBSERVED, *LAYERS)))
    actor, critic = hidden + LAYERS[-1] * ACTIONS, hidden + LAYERS[-1]
    epoch = 3 * (actor + critic) - 2 * OBSERVED * LAYERS[0]
    return 2 * envs * STEPS * (EPOCHS * epoch + 2 * actor + critic)


JOBS = {"surefoot": time_surefoot, "rsl_rl": time_rsl_rl, "product": product_rate}


def in_own_process(job: str, cores: int):
    os.environ["OMP_NUM_THREADS"] = str(cores)
    return result_of([sys.executable, __file__, *sys.argv[1:], "--job", job], cores)


def compare(options: argparse.Namespace) -> None:
    ours, rate = (in_own_process(job, options.cores) for job in ("surefoot", "product"))
    header("Figure", f"{options.device}, {options.cores} cores")
    row("Surefoot, a round", f"{ours['round']:.3f} s")
    row("Its rollout", f"{ours['rollout']:.3f} s")
    row("Its update", f"{ours['update']:.3f} s")
    row("A large product", f"{rate / 1e9:,.0f} GFLOP/s")
    share = update_operations(options.envs) / ours["update"] / rate
    row("The update, of that rate", f"{share:.0%}")
    if not options.no_peer:
        peer = in_own_process("rsl_rl", options.cores)
        row("rsl_rl, a round", f"{peer['round']:.3f} s")
        row("Against rsl_rl", f"{peer['round'] / ours['round']:.2f}×")


def scale() -> None:
    if usable_cores() < 8 or not hasattr(os, "sched_setaffinity"):
        print(f"2 cores against 8 needs Linux and 8 cores. This machine has {usable_cores()}.")
        return
    two, eight = (in_own_process("surefoot", cores)["update"] for cores in (2, 8))
    header("The update on 2 cores", "On 8", "Speed-up")
    row(f"{two:.3f} s", f"{eight:.3f} s", f"{two / eight:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--engine", default="auto", help="Surefoot's")
    parser.add_argument("--envs", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=usable_cores())
    parser.add_argument("--no-peer", action="store_true", help="leave out rsl_rl")
    parser.add_argument("--scaling", action="store_true", help="only the update, on 2 and 8 cores")
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        torch.backends.cuda.matmul.allow_tf32 = True  # for both, as rsl_rl's users set it
        print(json.dumps(JOBS[options.job](options)))
        return
    peer = [] if options.no_peer or options.scaling else ["rsl-rl-lib"]
    print(describe("torch", *peer, device=options.device))
    if options.scaling:
        scale()
    else:
        compare(options)


if __name__ == "__main__":
    main()
