"""The public face of a policy."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Space
from numpy.typing import ArrayLike

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.core.files import PathLike, as_path
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.maths.densities import log_probabilities
from surefoot.policy.actor import Actor
from surefoot.policy.contents import Contents
from surefoot.policy.file import write_policy


class Policy:
    """A trained actor and critic that take raw observations. Get one from `train` or `load`.

    Each method takes one observation or a batch of them, and answers in kind. Nothing changes a
    policy once it exists.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def observation_space(self) -> Space[Any]:
        """The space that it was trained on."""
        return self._contents.observations.space

    @property
    def action_space(self) -> Space[Any]:
        """The space that holds every action from `predict`."""
        return self._contents.actions.space

    @property
    def env_id(self) -> str | None:
        """The id it was trained on, or None if an id and JSON kwargs cannot make that again."""
        return self._contents.env.id if self._contents.env else None

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """The keyword arguments that go with `env_id`."""
        return copy.deepcopy(self._contents.env.kwargs) if self._contents.env else {}

    def predict(
        self,
        observation: ArrayLike,
        deterministic: bool = True,
        *,
        rng: np.random.Generator | None = None,
    ) -> Any:
        """The likeliest action, or with `deterministic=False` one drawn from `rng`."""
        raw, single = self._observations(observation)
        tape = self._actor.tape(len(raw), None if deterministic else np.random.default_rng(rng))
        tape.observations[:] = raw.reshape(tape.observations.shape)
        self._actor.check(raw, tape.act(0, len(raw)))
        actions = self._contents.actions
        if single:
            return actions.reader(tape.mapped)(0)
        return actions.cast(tape.mapped).reshape(len(raw), *actions.shape)

    def value(self, observation: ArrayLike) -> Any:
        """The critic's estimate of the discounted return, in the environment's reward units."""
        raw, single = self._observations(observation)
        values = self._engine.values(self._actor.features(raw)).astype(np.float64)
        values *= self._contents.value_scale
        return float(values[0]) if single else values

    def log_prob(self, observation: ArrayLike, action: ArrayLike) -> Any:
        """log π(action | observation). For a Box: the density before clipping, in its units."""
        raw, single = self._observations(observation)
        layout = self._contents.actions
        actions, _ = _rows("action", action, layout.shape, layout.size)
        if len(actions) != len(raw):
            raise SettingError(f"Got {len(raw)} observations and {len(actions)} actions.")
        samples = (actions - layout.offset) / layout.scale
        if layout.categories and not np.isin(samples, np.arange(layout.categories)).all():
            raise SettingError(f"Every action must be in {layout.space}.")
        outputs, log_std = self._engine.distribution(self._actor.features(raw))
        densities = log_probabilities(layout.heads, outputs, log_std, samples)
        densities -= np.log(layout.scale).sum()
        return float(densities[0]) if single else densities

    def save(self, path: PathLike) -> None:
        """Write the whole policy as one safetensors file."""
        write_policy(as_path("path", path), self._contents)

    def __repr__(self) -> str:
        return f"<Policy from {self.observation_space} to {self.action_space}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self._contents,)  # without the working memory, which is laid out per CPU

    @cached_property
    def _actor(self) -> Actor:
        return Actor(self._contents)

    @cached_property
    def _engine(self) -> CompiledEngine:
        return CompiledEngine(self._contents.architecture, self._contents.parameters)

    def _observations(self, observation: ArrayLike) -> tuple[Array, bool]:
        layout = self._contents.observations
        return _rows("observation", observation, layout.shape, layout.size)


def contents_of(policy: Policy) -> Contents:
    """A policy's data, for the rest of the package."""
    return policy._contents


def _rows(name: str, given: ArrayLike, shape: tuple[int, ...], size: int) -> tuple[Array, bool]:
    """One element or a batch as float64 rows, and whether it was one."""
    try:
        array = np.array(given, np.float64, order="C")
    except (TypeError, ValueError):
        hint = " env.reset() returns (observation, info)." if isinstance(given, tuple) else ""
        raise SettingError(f"The {name} must be numbers of shape {shape}.{hint}") from None
    if shape not in (array.shape, array.shape[1:]):
        raise SettingError(
            f"The {name} must have shape {shape}, or be a batch of those, not {array.shape}."
        )
    return array.reshape(-1, size), array.shape == shape
