"""The same networks and losses in PyTorch, in float64, with autograd and torch.distributions."""

import math
from collections import namedtuple
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch.distributions import Categorical, Independent, Normal, kl_divergence

from surefoot.algorithms.advantages import REWARD, Experience, RewardChannel, unroll_segments
from surefoot.algorithms.epochs import sequence_starts
from surefoot.engines.architecture import ACTOR, CRITIC, DenseArchitecture
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.losses import KL, ClipFraction, Entropy, Regression, Surrogate
from surefoot.engines.networks import MLP
from surefoot.engines.optimizers import OptimizerConfig, StepRule
from surefoot.engines.protocol import Batch, Distribution
from surefoot.engines.torch.engine import TorchEngine
from surefoot.maths.distributions import Head, HeadKind
from surefoot.spaces.observations import Observations

DEVICES = [
    "cpu",
    *["cuda"] * torch.cuda.is_available(),
    *["mps"] * torch.backends.mps.is_available(),
]
ENGINES = {"compiled": CompiledEngine} | {
    f"torch-{device}": partial(TorchEngine, device=device) for device in DEVICES
}
each_engine = pytest.mark.parametrize("Engine", ENGINES.values(), ids=ENGINES)


def tensor(array):
    return torch.tensor(np.asarray(array), dtype=torch.float64)


def features(architecture, flat, observations, part, inputs_of_activations=None):
    named = architecture.split(flat)
    activation = getattr(torch.nn.functional, architecture.network.activation)
    x = tensor(getattr(observations, "numbers", observations))
    for prefix in ("trunk", part):
        names = [n[:-7] for n in named if n.startswith(prefix) and n.endswith(".weight")]
        for name in names:
            x = torch.nn.functional.linear(x, named[f"{name}.weight"], named[f"{name}.bias"])
            if prefix == "trunk" or name != names[-1]:
                if inputs_of_activations is not None:
                    inputs_of_activations.append(x)
                x = activation(x)
    return x


def near_a_kink(architecture, flats, numbers):
    """The rows in which rounding could put a ReLU on either side of 0, and so change its slope."""
    found = [torch.ones(len(numbers), 1)]
    for flat in flats:
        for part in ("actor", "critic"):
            features(architecture, tensor(flat), numbers, part, found)
    return (torch.cat(found, dim=1).abs().amin(dim=1) < 2e-6).numpy()


def values(architecture, flat, observations):
    return features(architecture, flat, observations, "critic")[:, 0]


def distributions(architecture, flat, observations):
    outputs = features(architecture, flat, observations, "actor")
    log_std, result = architecture.split(flat).get("log_std"), []
    masks = torch.tensor(getattr(observations, "masks", np.zeros((len(outputs), 0), bool)))
    masked = masks.shape[1] > 0
    for head in architecture.heads:
        own, outputs = outputs[:, : head.size], outputs[:, head.size :]
        if head.kind == HeadKind.GAUSSIAN:
            result.append(Independent(Normal(own, log_std[: head.size].exp()), 1))
            log_std = log_std[head.size :]
            continue
        bits = head.kind == HeadKind.BERNOULLI  # each is a choice between the logits 0 and `own`
        logits = torch.stack([torch.zeros_like(own), own], dim=2) if bits else own
        if masked:
            flags, masks = masks[:, : logits[0].numel()], masks[:, logits[0].numel() :]
            logits = logits.masked_fill(~flags.reshape(logits.shape), -1e4)
        result.append(Independent(Categorical(logits=logits), int(bits)))
    return result


def log_prob(dists, actions):
    actions, total = tensor(actions), 0
    for dist in dists:
        size = dist.event_shape[0] if dist.event_shape else 1
        own, actions = actions[:, :size], actions[:, size:]
        total = total + dist.log_prob(own if dist.event_shape else own[:, 0])
    return total


def mean_kl(old, new):
    return sum(kl_divergence(p, q) for p, q in zip(old, new, strict=True)).mean()


class Objective(NamedTuple):
    """The coefficients of `loss`."""

    clip_range: float = math.inf
    kl_coef: float = 0.0
    ent_coef: float = 0.0
    vf_coef: float = 0.0
    clip_range_vf: float = math.inf
    normalize_advantage: bool = False

    def terms(self, batch, max_kl=math.inf):
        """The same loss, as an engine takes it."""
        clipping = {"clip_range": self.clip_range}
        standardise = self.normalize_advantage
        return [
            Surrogate(weight=-1, advantages=batch.advantages, standardise=standardise, **clipping),
            KL(weight=self.kl_coef, limit=max_kl),
            Entropy(weight=-self.ent_coef),
            ClipFraction(**clipping),
            Regression(
                name=CRITIC,
                network=CRITIC,
                weight=self.vf_coef,
                targets=batch.targets,
                old_values=batch.old_values,
                clip_range=self.clip_range_vf,
            ),
        ]


def rates(actor, critic, max_grad_norm=math.inf, weight_decay=0.0, actor_epsilon=1e-5):
    rules = StepRule(actor, weight_decay, actor_epsilon), StepRule(critic, weight_decay)
    return OptimizerConfig(dict(zip((ACTOR, CRITIC), rules, strict=True)), max_grad_norm)


def loss(architecture, flat, old_flat, batch, objective, rows=slice(None)):
    """The loss, and its terms in the order of `Objective.terms`."""
    observations, actions = batch.observations.rows(rows), batch.actions[rows]
    new = distributions(architecture, flat, observations)
    old = distributions(architecture, tensor(old_flat), observations)
    ratio = (log_prob(new, actions) - log_prob(old, actions)).exp()
    advantages = tensor(batch.advantages[rows])
    if objective.normalize_advantage and len(advantages) > 1:
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    held = ratio.clamp(1 - objective.clip_range, 1 + objective.clip_range)
    surrogate = torch.minimum(ratio * advantages, held * advantages).mean()
    kl, entropy = mean_kl(old, new), sum(d.entropy() for d in new).mean()
    before, limit = tensor(batch.old_values[rows]), objective.clip_range_vf
    value = before + (values(architecture, flat, observations) - before).clamp(-limit, limit)
    value_loss = torch.nn.functional.mse_loss(value, tensor(batch.targets[rows]))
    total = (
        -surrogate
        + objective.kl_coef * kl
        + objective.vf_coef * value_loss
        - objective.ent_coef * entropy
    )
    clip_fraction = ((ratio - 1).abs() > objective.clip_range).double().mean()
    return total, [term.item() for term in (surrogate, kl, entropy, clip_fraction, value_loss)]


def gradient(scalar, flat):
    return torch.autograd.grad(scalar, flat)[0].numpy()


def assert_within_share(found, wanted, share=2e-4):
    """Equal to within this share of the largest entry, however small that is."""
    np.testing.assert_allclose(found, wanted, rtol=0, atol=share * np.abs(wanted).max())


def assert_close(actual, expected, tolerance=2e-4):
    """Equal to within `tolerance` of the largest entry."""
    expected = np.asarray(expected)
    margin = tolerance * np.abs(expected).max() + 2e-6
    np.testing.assert_allclose(actual, expected, rtol=0, atol=margin)


_MORE_FIELDS = ("advantages", "targets", "old_values", "segment_ends")


class Samples(namedtuple("Samples", Batch._fields[:-2] + _MORE_FIELDS)):
    """A `Batch` for critics that read no action, with the arrays of its terms."""

    def experience(self):
        """As an algorithm gets it, with the advantages computed."""
        reward = RewardChannel(CRITIC, None, None, self.old_values, self.advantages, self.targets)
        return Experience(self, {REWARD: reward}, self.segment_ends, None)


class Problem(NamedTuple):
    architecture: DenseArchitecture
    old: np.ndarray  # the parameters that made the batch
    new: np.ndarray  # parameters some way off
    batch: Samples


def random_masks(heads, count, rng):
    """Each choice is allowed with a probability of about a half, and one always is."""
    parts = [np.zeros((count, 0), bool)]
    for head in (head for head in heads if head.kind != HeadKind.GAUSSIAN):
        draws = rng.random(
            (count, head.size, 2) if head.kind == HeadKind.BERNOULLI else (count, head.size)
        )
        parts.append(((draws > 0.5) | (draws == draws.max(-1, keepdims=True))).reshape(count, -1))
    return np.concatenate(parts, axis=1)


def as_observations(numbers):
    count = len(numbers)
    return Observations(numbers, np.empty((count, 0), np.uint8), np.empty((count, 0), bool))


def random_problem(architecture, count, seed, masked=False):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    scale = np.empty(architecture.size, np.float32)
    for part in architecture.split(scale).values():
        part[:] = 1 / math.sqrt(part.shape[1]) if part.ndim == 2 else 0.3
    old = scale * normal(architecture.size)
    new = old + np.float32(0.08) * scale * normal(architecture.size)
    observations = as_observations(normal(count, architecture.inputs))
    redrawn = near_a_kink(architecture, (old, new), observations.numbers)
    observations.numbers[redrawn] = normal(redrawn.sum(), architecture.inputs)
    if masked:
        observations = observations._replace(masks=random_masks(architecture.heads, count, rng))
    torch.manual_seed(seed)
    dists = distributions(architecture, tensor(old), observations)
    actions = torch.cat([d.sample().reshape(count, -1).float() for d in dists], dim=1).numpy()
    engine = CompiledEngine(architecture, old)
    batch = Samples(
        observations=observations,
        actions=actions,
        advantages=normal(count) + 0.5,
        targets=normal(count),
        old_values=engine.forward(CRITIC, observations)[0][:, 0],
        old=Distribution(engine.forward(ACTOR, observations)[0], engine.log_std()),
        old_parameters=old,
        starts=None,
        states={},
        segment_ends=np.array([count]),
    )
    return Problem(architecture, old, new, batch)


def random_sequences(architecture, lengths, seed, masked=False):
    """Segments of these lengths, each from a random state."""
    rng, ends = np.random.default_rng(seed), np.cumsum(lengths)
    count = ends[-1]

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    old = normal(architecture.size)
    for part in architecture.split(old).values():
        part *= 1 / math.sqrt(part.shape[1]) if part.ndim == 2 else 0.3
    observations = as_observations(normal(count, architecture.inputs))
    if masked:
        masks = random_masks(architecture.heads, count, rng)
        observations = observations._replace(masks=masks)
    engine = TorchEngine(architecture, old)
    passes = {
        name: unroll_segments(engine, name, observations, ends, normal(len(ends), spec.state_size))
        for name, spec in architecture.networks.items()
    }
    policy = Distribution(passes[ACTOR].outputs, engine.log_std())
    actions, start = [], 0
    for head in architecture.heads:
        own, start = policy.outputs[:, start : start + head.size], start + head.size
        noisy = own + normal(*own.shape)
        choices = {HeadKind.GAUSSIAN: noisy, HeadKind.BERNOULLI: noisy > 0}
        actions.append(choices.get(head.kind, noisy.argmax(axis=1)[:, None]))
    starts = sequence_starts(ends, architecture.network.sequence_length or 1)
    batch = Samples(
        observations=observations,
        actions=np.concatenate(actions, axis=1, dtype=np.float32),
        advantages=normal(count) + 0.5,
        targets=normal(count),
        segment_ends=ends,
        old_values=passes[CRITIC].outputs[:, 0],
        old=policy,
        old_parameters=old,
        starts=starts,
        states={name: one.states for name, one in passes.items()},
    )
    return Problem(architecture, old, old * (1 + 0.05 * normal(len(old))), batch)


def architectures(max_width=70, trunk=True, smooth=False):
    widths = st.integers(1, max_width)
    if max_width > 64:
        widths |= st.sampled_from([64, 128])
    layers = st.lists(widths, max_size=3)
    mlps = st.builds(
        MLP,
        actor_layers=layers,
        critic_layers=layers,
        shared_layers=st.lists(widths, max_size=2 if trunk else 0),
        activation=st.sampled_from(["tanh", "elu"] + ["relu", "leaky_relu"] * (not smooth)),
    )
    heads = st.builds(Head, st.sampled_from(HeadKind), st.integers(1, min(19, max_width)))
    return st.builds(
        DenseArchitecture, widths, st.lists(heads, min_size=1, max_size=3).map(tuple), mlps
    )


def problems(**options):
    counts = st.integers(1, 200)
    return st.builds(
        random_problem, architectures(**options), counts, st.integers(0, 2**31), st.booleans()
    )
