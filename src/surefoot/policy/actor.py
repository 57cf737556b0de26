"""Running a policy's actor: through the compiled step, or through a PyTorch network."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import SettingError
from surefoot.engines.architecture import ACTOR
from surefoot.engines.backend import AUTO_ON_CPU, Backend, make_engine, one_torch_thread
from surefoot.engines.compiled.engine import CompiledEngine
from surefoot.engines.compiled.layout import (
    aligned_zeros,
    head_table,
    layout_of,
    padded,
)
from surefoot.engines.protocol import Engine
from surefoot.maths.distributions import HeadKind
from surefoot.maths.noise import coloured
from surefoot.policy import acting
from surefoot.policy.normaliser import ObservationEncoder
from surefoot.policy.state import Behaviour, PolicyState
from surefoot.spaces import Observations
from surefoot.spaces.masks import describe_invalid_mask

# From so many rows, and rows times parameters, a step is quicker in the engine's blocks of rows.
LEAST_ROWS_FOR_BLOCKS, LEAST_WORK_FOR_BLOCKS = 16, 4_000_000


class BoundActor(NamedTuple):
    """An actor that reads and writes the rows of given arrays."""

    act: Callable[[int, int], int]  # for rows [first, last): the first invalid one, or `ALL_VALID`
    env_actions: Array  # float64: each sampled action, rescaled and clipped to the action space


class Actor:
    """The part of a policy that acts. A large step of a rollout may keep `threads` cores busy."""

    action_dtype: type = np.float32  # of the actions that a rollout records

    def __init__(
        self, policy: PolicyState | Behaviour, backend: Backend = AUTO_ON_CPU, threads: int = 1
    ) -> None:
        self.behaviour = policy if isinstance(policy, Behaviour) else Behaviour(policy)
        state = self.behaviour.policy
        self.observations = state.observations.with_mask_at(state.mask_columns)
        self.actions = state.actions
        self.action_size, self.outputs = state.architecture.action_size, state.architecture.outputs
        self.state_size = state.architecture.state_size
        self._state, self._backend, self._threads = state, backend, threads
        self._compiled = backend.is_compiled(state.architecture)
        self._encoder = ObservationEncoder(self.observations, state.normaliser)
        self.observation_table, self.heads = self._encoder.table, head_table(self.actions.heads)

    @cached_property
    def engine(self) -> Engine:
        """The whole network, which only the compiled step does without."""
        state = self._state
        weights = state.architecture, state.parameters, state.buffers
        return make_engine(*weights, self._backend, threads=self._threads)

    @cached_property
    def log_std(self) -> Array:
        """That of the actor's `Distribution`."""
        return self.engine.log_std()

    def empty_observations(self, rows: int) -> Observations:
        """Room for raw observations, and for masks if the policy uses them."""
        return self.observations.empty(rows, self.actions.mask_size if self.actions.masked else 0)

    def bind(
        self, raw: Observations, rng: np.random.Generator | None, states: Array | None = None
    ) -> BoundActor:
        """Get ready to act once on each row of `raw`. Without `states`, each starts an episode."""
        samples = np.empty((len(raw.numbers), self.action_size), np.float32)
        if states is None:
            states = np.zeros((len(samples), self.state_size), np.float32)
        return self.bind_noise(raw, self.draw_noise(len(samples), rng), samples, states)

    def bind_noise(
        self, raw: Observations, noise: Array, samples: Array, states: Array
    ) -> BoundActor:
        """The same with a caller's arrays, which may change between one act and the next."""
        return self._bind(raw, noise, samples, states, self._compiled)

    def bind_rollout(
        self,
        raw: Observations,
        rng: np.random.Generator | None,
        actions: Array,
        states: Array,
        noise_by_step: bool,
        recorded: Array | None = None,
    ) -> BoundActor:
        """Get ready to act on rows of `raw`, and to put the sampled actions in those of `actions`.

        Row t · n + i is environment i at time t, and acting replaces row i of the n `states`.
        Without `rng`, actions are the likeliest ones. The noise for all rows is drawn now, or with
        `noise_by_step` at each act, so that it is the same however a rollout is cut into pieces.
        A row's action does not matter if it is false in `recorded` when its turn comes.
        """
        n = len(states)
        work = n * self._state.architecture.work
        by_row = self._compiled and (n < LEAST_ROWS_FOR_BLOCKS or work < LEAST_WORK_FOR_BLOCKS)
        if rng is None or not noise_by_step:
            noise, times = self.draw_noise(len(actions), rng), len(actions) // n
            self.correlate([noise[: times * n].reshape(times, n, self.outputs)])
            return self._bind(raw, noise, actions, states, by_row)
        noise = self.draw_noise(len(actions), None)
        act, env_actions = self._bind(raw, noise, actions, states, by_row)

        def draw_and_act(first: int, last: int) -> int:
            noise[first:last] = self.draw_noise(last - first, rng)
            return act(first, last)

        return BoundActor(draw_and_act, env_actions)

    def correlate(self, series: Iterable[Array]) -> None:
        """Correlate the Gaussian columns of each noise (T, environments, outputs), in place."""
        exponent, columns = self.behaviour.noise_exponent, self._state.architecture.gaussian_outputs
        if exponent and columns:
            for noise in series:
                if len(noise) > 1:
                    noise[..., columns] = coloured(noise[..., columns], exponent)

    def choosing(
        self, masks: Array, noise: Array, samples: Array, env_actions: Array
    ) -> acting.Choosing:
        """What the kernels need to turn the actor's outputs into actions."""
        return self.heads, self.actions.table, masks, noise, samples, env_actions

    def repeatable(self) -> AbstractContextManager[None]:
        """Within this, actions are the same in the trainer's process as in a worker's."""
        return nullcontext() if self._compiled else one_torch_thread()

    def warm_up(self) -> None:
        """Compile the step if need be, so that workers find it in the cache."""
        raw = self.empty_observations(1)
        raw.numbers[:] = self.observations.starts
        self.bind(raw, None).act(0, 1)

    def inputs(self, raw: Observations) -> Observations:
        """What the network reads for each row of `raw`."""
        inputs, row = self._encoder.encode(raw)
        self.check(raw, row)
        return inputs

    def check(self, raw: Observations, row: int) -> None:
        """Raise if a kernel returned an invalid `row` of `raw`."""
        if row != acting.ALL_VALID:
            where = f"In row {row}, the" if len(raw.numbers) > 1 else "The"
            raise SettingError(f"{where} {self.describe_invalid(raw, row)}.")

    def describe_invalid(self, raw: Observations, row: int) -> str:
        """Why a row is invalid, as the end of a sentence."""
        return (
            self.observations.describe_invalid(raw.numbers[row])
            or describe_invalid_mask(self.actions, raw.masks[row])
            or "observation makes the network's output overflow (norm_obs prevents that)"
        )

    @cached_property
    def dense_network(self) -> tuple[Any, ...]:
        """An MLP for the kernels: its layers, parameters, where log σ is, and working memory."""
        architecture = self._state.architecture
        layout = layout_of(architecture)
        parameters = padded(layout, self._state.parameters[architecture.spans[ACTOR]])
        log_std = parameters[layout.log_std_positions]  # Sampling reads an entry for each output.
        parameters[layout.log_std_at : layout.log_std_at + len(log_std)] = log_std
        block = aligned_zeros(layout.block_size)
        return layout.paths[ACTOR], parameters, layout.log_std_at, block

    @cached_property
    def sets(self) -> Array | None:
        """What the kernels need besides for `Entities`."""
        return layout_of(self._state.architecture).sets

    def _bind(
        self, raw: Observations, noise: Array, samples: Array, states: Array, by_row: bool
    ) -> BoundActor:
        env_actions = np.empty(samples.shape)
        choosing: Any = self.choosing(raw.masks, noise, samples, env_actions)
        if not by_row:
            return BoundActor(partial(self._act_by_engine, raw, states, choosing), env_actions)
        kernel, own = (acting.act, states) if self.sets is None else (acting.act_on_set, self.sets)
        reading: Any = (*self.dense_network, own, self.observation_table, raw.numbers)
        return BoundActor(_bind_act(kernel, *reading, *choosing), env_actions)

    def _act_by_engine(
        self, raw: Observations, states: Array, choosing: Any, first: int, last: int
    ) -> int:
        inputs, invalid = self._encoder.encode(raw.rows(slice(first, last)))
        if invalid != acting.ALL_VALID:
            return first + invalid
        envs = np.arange(first, last) % len(states)
        forward = self.engine.forward
        if isinstance(self.engine, CompiledEngine):  # for the same bits as `acting.act` gives
            forward = partial(self.engine.forward, logits=True)
        outputs, states[envs] = forward(ACTOR, inputs, states[envs])
        return acting.choose(first, outputs, self.log_std, choosing)

    def draw_noise(self, rows: int, rng: np.random.Generator | None) -> Array:
        """What turns the outputs into samples. Without `rng`, it gives the likeliest actions."""
        if rng is None:
            return np.zeros((rows, self.outputs), np.float32)
        draws = {
            HeadKind.GAUSSIAN: rng.normal,
            HeadKind.CATEGORICAL: rng.gumbel,
            HeadKind.BERNOULLI: rng.logistic,
        }
        parts = [draws[head.kind](size=(rows, head.size)) for head in self.actions.heads]
        return np.concatenate(parts, axis=1, dtype=np.float32)


def _bind_act(dispatcher: Any, *arguments: Any) -> Callable[[int, int], int]:
    """`acting.act` or its like, with all its arguments but the rows.

    Numba looks up the arguments' types at each call, which takes as long as a small network. These
    arguments never change, so it does that once, and later calls go straight to the machine code.
    That code checks no types, so this needs it to be the only version: the one that has just run.
    """
    dispatcher(*arguments, 0, 0)  # no rows
    has_one_version = len(dispatcher.overloads) == 1
    return partial(_first_version(dispatcher) if has_one_version else dispatcher, *arguments)


@cache  # Finding it would almost double the time of `predict`.
def _first_version(dispatcher: Any) -> Any:
    return dispatcher.get_overload(dispatcher.signatures[0])
