"""One 64-sample PPO minibatch with clipping and Adam: the compiled engine against eager PyTorch.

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
from machine import describe
from torch import nn
from torch.distributions import Normal

from surefoot.algorithms.base import shuffled
from surefoot.core.architecture import DenseArchitecture
from surefoot.core.heads import Head, HeadKind
from surefoot.core.network import MLP
from surefoot.core.objective import Objective
from surefoot.core.spaces import Observations
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.initial import initial_parameters
from surefoot.engines.protocol import Batch, Minibatches, StepRule

SAMPLES, BATCH_SIZE, ROUNDS = 2048, 64, 60
AVX2_ONLY = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+avx2,+fma"}


class Eager:
    """A lean PyTorch update, with no logging and no argument validation."""

    def __init__(self, flat: np.ndarray, batch: Batch) -> None:
        self.actor, self.critic = (
            nn.Sequential(
                nn.Linear(18, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
            )
            for outputs in (6, 1)
        )
        self.log_std = nn.Parameter(torch.zeros(6))
        self.parameters = [*self.actor.parameters(), self.log_std, *self.critic.parameters()]
        nn.utils.vector_to_parameters(torch.tensor(flat), self.parameters)
        self.adam = torch.optim.Adam(self.parameters, lr=3e-4, eps=1e-5)
        self.data = [torch.tensor(array) for array in (batch.observations.numbers, *batch[1:4])]
        self.data.append(self.log_prob(*self.data[:2]).detach())

    def log_prob(self, observations: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        policy = Normal(self.actor(observations), self.log_std.exp(), validate_args=False)
        return policy.log_prob(actions).sum(dim=1)

    def epoch(self, minibatches: Minibatches) -> None:
        for rows in torch.from_numpy(minibatches.order).split(BATCH_SIZE):
            observations, actions, advantages, targets, old = (part[rows] for part in self.data)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            ratio = (self.log_prob(observations, actions) - old).exp()
            surrogate = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            value_loss = nn.functional.mse_loss(self.critic(observations)[:, 0], targets)
            self.adam.zero_grad()
            (0.5 * value_loss - surrogate.mean()).backward()
            nn.utils.clip_grad_norm_(self.parameters, 0.5)
            self.adam.step()


def microseconds(epoch: Callable[[], object]) -> float:
    began = time.perf_counter()
    epoch()
    return (time.perf_counter() - began) * 1e6 / (SAMPLES // BATCH_SIZE)


def measure(label: str) -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    mlp = MLP(actor_layers=(64, 64), critic_layers=(64, 64), log_std_init=0)
    architecture = DenseArchitecture(18, (Head(HeadKind.GAUSSIAN, 6),), mlp)
    flat = initial_parameters(architecture, rng)
    engine = CompiledEngine(architecture, flat)
    data = [rng.standard_normal((SAMPLES, *shape), np.float32) for shape in ([18], [6], [], [])]
    seen = Observations.of(data[0])
    batch = Batch(seen, *data[1:], engine.values(seen), engine.distribution(seen), flat)
    eager, cuts = Eager(flat, batch), shuffled(SAMPLES, BATCH_SIZE, rng)
    objective = Objective(clip_range=0.2, vf_coef=0.5, normalize_advantage=True)
    rule = StepRule(3e-4, 3e-4, max_grad_norm=0.5)
    epochs = [lambda: eager.epoch(cuts), lambda: engine.epoch(batch, cuts, objective, rule)]

    for epoch in epochs:
        epoch()
    expected = nn.utils.parameters_to_vector(eager.parameters).detach()
    np.testing.assert_allclose(engine.parameters(), expected, atol=1e-5)
    # The two take turns, so that a change in the machine's speed falls on both.
    times = [[microseconds(epoch) for epoch in epochs] for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    print(f"| {label} | {theirs:,.0f} µs | {ours:.0f} µs | {theirs / ours:.1f}× |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        print(describe("torch"))
        print("| Compiled for | Eager PyTorch | Surefoot | Speed-up |\n|---|---|---|---|")
        measure("This CPU")
        if platform.machine() in ("x86_64", "AMD64"):
            command = [sys.executable, __file__, "AVX2 only"]
            subprocess.run(command, env=os.environ | AVX2_ONLY, check=True)
