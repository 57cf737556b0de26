"""One PPO minibatch with clipping and Adam: the compiled engine against eager PyTorch.

Both start from the same weights and must end an epoch with the same weights.
"""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from machine import describe, header, row
from torch import nn
from torch.distributions import Normal

from surefoot.algorithms.epochs import make_minibatches
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture, initial_parameters
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.losses import KL, ClipFraction, Entropy, Regression, Surrogate
from surefoot.engines.networks import MLP
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.protocol import Batch, Distribution, Minibatches
from surefoot.maths.distributions import Head, HeadKind
from surefoot.spaces.observations import Observations

SAMPLES, ROUNDS = 2048, 40
JOBS = [(64, 1), (64, 2), (256, 1), (256, 2)]  # the minibatch's size and the layers' width; threads
AVX2_ONLY = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma"}


class Eager:
    """A lean PyTorch update, with no logging and no argument validation.

    `arrays` are the observations, actions, advantages and targets.
    """

    def __init__(self, flat: np.ndarray, arrays: list[np.ndarray], size: int) -> None:
        self.size = size
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(18, size),
                nn.Tanh(),
                nn.Linear(size, size),
                nn.Tanh(),
                nn.Linear(size, outputs),
            )
            for outputs in (6, 1)
        )
        self.log_std = nn.Parameter(torch.zeros(6))
        self.parameters = [*self.actor.parameters(), self.log_std, *self.critic.parameters()]
        nn.utils.vector_to_parameters(torch.tensor(flat), self.parameters)
        self.adam = torch.optim.Adam(self.parameters, lr=3e-4, eps=1e-5)
        self.data = [torch.tensor(array) for array in arrays]
        self.data.append(self.log_prob(*self.data[:2]).detach())

    def log_prob(self, observations: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        policy = Normal(self.actor(observations), self.log_std.exp(), validate_args=False)
        return policy.log_prob(actions).sum(dim=1)

    def epoch(self, minibatches: Minibatches) -> None:
        for rows in torch.from_numpy(minibatches.order).split(self.size):
            observations, actions, advantages, targets, old = (part[rows] for part in self.data)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratio = (self.log_prob(observations, actions) - old).exp()
            surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            value_loss = nn.functional.mse_loss(self.critic(observations)[:, 0], targets)
            self.adam.zero_grad()
            (0.5 * value_loss - surrogate.mean()).backward()
            nn.utils.clip_grad_norm_(self.parameters, 0.5)
            self.adam.step()


def seconds(epoch: Callable[[], object]) -> float:
    time.sleep(0.02)  # PyTorch's idle threads go on spinning for a while.
    began = time.perf_counter()
    epoch()
    return time.perf_counter() - began


def make_job(
    width: int, size: int, samples: int, threads: int
) -> tuple[CompiledEngine, list[np.ndarray], Minibatches, Callable[[], object]]:
    """An engine, its random data, minibatches of this size, and one epoch over them."""
    rng = np.random.default_rng(0)
    mlp = MLP(actor_layers=(width, width), critic_layers=(width, width), log_std_init=0)
    architecture = DenseArchitecture(18, (Head(HeadKind.GAUSSIAN, 6),), mlp)
    flat = initial_parameters(architecture, rng)
    engine = CompiledEngine(architecture, flat, threads=threads)
    data = [rng.standard_normal((samples, *shape), np.float32) for shape in ([18], [6], [], [])]
    states = Observations(data[0], np.empty((samples, 0), np.uint8), np.empty((samples, 0), bool))
    old = Distribution(engine.forward(ACTOR, states)[0], engine.log_std())
    batch, values = Batch(states, data[1], old), engine.forward(CRITIC, states)[0][:, 0]
    terms = [
        Surrogate(weight=-1.0, advantages=data[2], clip_range=0.2, standardise=True),
        KL(),
        Entropy(),
        Regression(name=CRITIC, network=CRITIC, weight=0.5, targets=data[3], old_values=values),
        ClipFraction(clip_range=0.2),
    ]
    cuts = make_minibatches(samples, size, rng)
    config = OptimizerConfig(dict.fromkeys((ACTOR, CRITIC), StepRule(3e-4)), max_grad_norm=0.5)
    return engine, data, cuts, lambda: engine.epoch(batch, terms, cuts, config)


def measure(label: str, size: int, threads: int) -> None:
    torch.set_num_threads(threads)
    engine, data, cuts, our_epoch = make_job(size, size, SAMPLES, threads)
    eager = Eager(engine.parameters(), data, size)
    epochs = [lambda: eager.epoch(cuts), our_epoch]

    for epoch in epochs:
        epoch()
    expected = nn.utils.parameters_to_vector(eager.parameters).detach()
    np.testing.assert_allclose(engine.parameters(), expected, atol=1e-5)
    # The two take turns, so that a change in the machine's speed falls on both.
    times = [[seconds(epoch) * 1e6 * size / SAMPLES for epoch in epochs] for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    row(
        label,
        f"{size} through {size}-{size}",
        threads,
        f"{theirs:,.0f} µs",
        f"{ours:,.0f} µs",
        f"{theirs / ours:.1f}×",
    )


if __name__ == "__main__":
    label = sys.argv[1] if sys.argv[1:] else "This CPU"
    if not sys.argv[1:]:
        print(describe("torch"))
        header("Compiled for", "Minibatch", "Threads", "Eager PyTorch", "Surefoot", "Speed-up")
    for job in JOBS:
        measure(label, *job)
    if not sys.argv[1:] and platform.machine() in ("x86_64", "AMD64"):
        # MKL does PyTorch's matrix products.
        variables = os.environ | AVX2_ONLY | {"MKL_ENABLE_INSTRUCTIONS": "AVX2"}
        subprocess.run([sys.executable, __file__, "AVX2 only"], env=variables, check=True)
