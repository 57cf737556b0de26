"""What both export formats share: the policy's numbers, and a check against the policy itself."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from surefoot.core.arrays import MAX_MAGNITUDE, Array
from surefoot.engines.architecture import ACTOR
from surefoot.maths.distributions import ABSENT, HeadKind, spans
from surefoot.policy import acting
from surefoot.policy.actor import Actor
from surefoot.policy.state import PolicyState
from surefoot.spaces import Observations
from surefoot.spaces.actions import ActionLayout
from surefoot.spaces.entities import EntityLayout
from surefoot.spaces.observations import ObservationPart

TOLERANCE = 1e-4  # in the units of the network's outputs

# Sums of float32 differ with their order, and more so where their terms are large. So an export may
# also differ by as much as the policy does from itself, with its weights changed by this share.
_WEIGHT_CHANGE = 1e-5

_WIDEST_BOUNDS = 1e6  # Wider ones say nothing of where the observations are.


class Answers(NamedTuple):
    """What an export computes, with a row for each observation."""

    outputs: Array  # the means and logits, before masks and noise
    noise: Array  # the standard noise that it drew for each, or zeros
    actions: Array  # flat, in the action space's units
    next_states: Array


class ExportCheck:
    """Observations, masks and states to give an export, and what it must make of them.

    The network's outputs are compared first. The actions are then compared with those that
    `predict` takes from the export's own outputs and noise, so a near-tie is no mismatch.
    """

    def __init__(self, policy: PolicyState) -> None:
        rng = np.random.default_rng(0)
        self.raw = _observations(policy, rng)
        shape = (len(self.raw.numbers), policy.architecture.state_size)
        self.states = rng.uniform(-1, 1, shape).astype(np.float32)

        self._actor = Actor(policy)
        self._wanted, self._log_std = self._run_network(self._actor)
        self._rows = np.isfinite(self._wanted).all(axis=1)  # `predict` refuses the others.
        change = rng.normal(1, _WEIGHT_CHANGE, policy.parameters.shape).astype(np.float32)
        changed, _ = self._run_network(
            Actor(replace(policy, parameters=policy.parameters * change))
        )
        sensitivity = np.abs(changed - self._wanted)[self._rows]
        self._tolerance = TOLERANCE + np.nanmax(sensitivity, axis=0, initial=0)

    def describe_mismatch(self, answers: Answers) -> str | None:
        """How the answers differ from those of `predict`, as the end of a sentence."""
        found = np.hstack([_centred(self._actor, answers.outputs), answers.next_states])
        errors = np.abs(found - self._wanted)[self._rows]
        if not (errors <= self._tolerance).all():
            return f"its network's outputs are off by up to {errors.max():.2g}"
        wanted, tolerance = self._choose(answers)
        errors = np.abs(answers.actions - wanted)[self._rows]
        if not (errors <= tolerance[self._rows]).all():
            return f"its actions are off by up to {errors.max():.2g}"
        return None

    def _run_network(self, actor: Actor) -> tuple[Array, Array]:
        """The outputs, with any next state beside them, and log σ."""
        inputs = actor.inputs(self.raw._replace(masks=np.ones((len(self.states), 0), bool)))
        outputs, next_states = actor.engine.forward(ACTOR, inputs, self.states)
        return np.hstack([_centred(actor, outputs), next_states]), actor.log_std

    def _choose(self, answers: Answers) -> tuple[Array, Array]:
        """The actions that `predict` would take from these outputs, and the tolerance for each."""
        layout = self._actor.actions
        samples = np.empty(answers.actions.shape, np.float32)
        actions = np.empty(answers.actions.shape)
        outputs = np.array(np.nan_to_num(answers.outputs), np.float32, order="C")
        noise = np.array(answers.noise, np.float32, order="C")
        choosing = self._actor.choosing(self.raw.masks, noise, samples, actions)
        acting.choose(0, outputs, self._log_std, choosing)

        largest = np.abs(samples[self._rows]).max(axis=0, initial=0)
        tolerance = layout.scale * (TOLERANCE + 1e-6 * largest)
        dtypes = [leaf.space.dtype for leaf in layout.leaves for _ in range(leaf.size)]
        epsilons = np.array([np.finfo(dtype).eps if dtype.kind == "f" else 0 for dtype in dtypes])
        rounding = np.where(epsilons > 0, 2 * epsilons * np.abs(actions), 0.5)
        return actions, tolerance + rounding


def fixed_parts(policy: PolicyState) -> list[ObservationPart]:
    """The arrays of an observation that the actor reads. Of a set, only the context."""
    layout = policy.observations
    parts = layout.context if isinstance(layout, EntityLayout) else layout.parts
    return [part for part in parts if layout.reaches_actor(part.leaf) and part.leaf.size]


def observed_columns(policy: PolicyState) -> Array:
    """For each of their numbers, in order, its column in a raw observation."""
    columns = np.arange(policy.observations.size)
    own = (columns[part.columns] for part in fixed_parts(policy) if not part.in_pixels)
    return np.concatenate([columns[:0], *own])


def observed_mask(policy: PolicyState) -> Array | None:
    """Where the action mask is among those numbers, if it is."""
    mask, columns = policy.mask_columns, observed_columns(policy)
    if mask is None or not np.isin(mask, columns).all():
        return None
    return np.searchsorted(columns, mask)


def between_floats(policy: PolicyState) -> Array:
    """For each observed number, whether it kept nearer to its mean than any float32 values could.

    A constant such as 101325.3 does. Given as float32, it must meet a mean that is rounded alike.
    """
    if policy.normaliser is None:
        return np.zeros(policy.observations.size, bool)
    _, mean, variance = policy.normaliser.moments
    with np.errstate(over="ignore", invalid="ignore"):
        nearest = mean.astype(np.float32)
        between: Array = variance < np.abs(mean - nearest) * np.spacing(np.abs(nearest)) / 4
    return between


def noise_scale(policy: PolicyState) -> Array:
    """What multiplies each output's standard noise: σ for a mean, and 1 for a logit."""
    architecture = policy.architecture
    scale = np.ones(architecture.outputs, np.float32)
    log_std = policy.parameters[architecture.log_std_span]
    scale[architecture.gaussian_outputs] = np.tile(np.exp(log_std), architecture.action_rows)
    return scale


def _centred(actor: Actor, outputs: Array) -> Array:
    """Outputs in which each categorical's logits have mean 0, since only their gaps matter.

    Those of a set's absent rows are left out of that. A choice among only those has no gaps.
    """
    centred = outputs.astype(np.float64)
    is_absent = (centred < ABSENT / 2) & bool(actor.observations.rows)
    for span in spans(actor.actions.heads):
        if span.kind == HeadKind.CATEGORICAL:
            own, counts = centred[:, span.outputs], ~is_absent[:, span.outputs]
            total = own.sum(axis=1, keepdims=True, where=counts)
            own[:] = np.where(counts, own - total / counts.sum(axis=1, keepdims=True).clip(1), 0)
    return centred


def _observations(policy: PolicyState, rng: np.random.Generator) -> Observations:
    """Valid raw observations, with masks if the policy takes them. Fewer if they are large."""
    layout, actions = policy.observations, policy.actions
    size = layout.width + layout.pixel_size + policy.architecture.outputs
    rows = min(max(200_000 // size, 4), 256)
    raw = layout.empty(rows, actions.mask_size if actions.masked else 0)
    raw.pixels[:] = rng.integers(256, size=raw.pixels.shape)
    for part in (part for part in layout.parts if not part.in_pixels):
        leaf = part.leaf
        if isinstance(leaf.space, Box):
            raw.numbers[:, part.columns] = _box_numbers(policy, part, rows, rng)
        else:
            counts = leaf.choices if leaf.one_hot else 2
            raw.numbers[:, part.columns] = leaf.starts + rng.integers(
                counts, size=(rows, leaf.size)
            )
    if layout.rows:
        flags = raw.numbers[:, layout.rows.flags]
        flags[:] = rng.random(flags.shape) < rng.uniform(-0.1, 1.1, (rows, 1))
    if actions.masked:
        raw.masks[:] = _masks(actions, rows, rng)
    if (mask_columns := policy.mask_columns) is not None:
        raw.numbers[:, mask_columns] = raw.masks
    return raw


def _box_numbers(
    policy: PolicyState, part: ObservationPart, rows: int, rng: np.random.Generator
) -> Array:
    """Numbers as training saw them, and up to three times as far out, or else within the bounds."""
    space = part.leaf.space
    low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
    spread = rng.uniform(0, 3, (rows, 1)) * rng.normal(size=(rows, len(low)))
    if policy.normaliser and policy.normaliser.moments.samples:
        mean = policy.normaliser.moments.mean[part.columns]
        std = np.sqrt(policy.normaliser.moments.variance[part.columns])
    else:
        bounded = high / 2 - low / 2 <= _WIDEST_BOUNDS
        std = np.where(bounded, high / 4 - low / 4, 1)
        mean = np.where(bounded, low + 2 * std, np.clip(0, low, high))
    numbers: Array = (mean + std * spread).clip(np.minimum(low, mean), np.maximum(high, mean))
    if space.dtype.kind != "f":
        return np.rint(numbers)
    numbers = numbers.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
    with np.errstate(over="ignore"):
        declared = numbers.astype(space.dtype)
    exceeds_dtype = _finer_than_float32(policy)[part.columns] | np.isinf(declared)
    return np.where(exceeds_dtype, numbers, declared)


def _finer_than_float32(policy: PolicyState) -> Array:
    """For each observed number, whether training saw more digits than a float32 has.

    The space's dtype does not tell: many environments declare float32 and give float64.
    """
    finer = between_floats(policy)  # An older or imported policy has no record but its moments.
    if policy.normaliser:
        finer[list(policy.normaliser.finer_than_float32)] = True
    return finer


def _masks(actions: ActionLayout, rows: int, rng: np.random.Generator) -> Array:
    """Random flags that leave a choice in each categorical, and a value for each bit."""
    masks = rng.random((rows, actions.mask_size)) < 0.7
    for span in spans(actions.heads):
        if span.kind != HeadKind.GAUSSIAN:
            group = 2 if span.kind == HeadKind.BERNOULLI else span.mask.stop - span.mask.start
            firsts = np.arange(span.mask.start, span.mask.stop, group)
            allowed = firsts + rng.integers(group, size=(rows, len(firsts)))
            np.put_along_axis(masks, allowed, True, axis=1)
    return masks
