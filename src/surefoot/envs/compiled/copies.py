"""Copies of one compiled environment, as an array of records."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.envs.calls import EnvCall, call_env
from surefoot.envs.checks import Scenario, seeded_reset
from surefoot.envs.compiled.base import CompiledEnv
from surefoot.envs.compiled.entry import entry_point_of
from surefoot.envs.compiled.intrinsics import (
    MASK,
    RESET,
    STEP,
    generator_state,
    generator_words,
)
from surefoot.envs.compiled.parts import flat_action, frames_by_leaf, leaf_types
from surefoot.envs.compiled.record import record_layout
from surefoot.envs.compiled.twins.base import NotCompiled, Twin
from surefoot.envs.compiled.twins.calls import call_task, take_over
from surefoot.spaces.observations import ObservationLayout
from surefoot.spaces.tree import leaves_of

if TYPE_CHECKING:
    from surefoot.envs.compiled.physics.simulator import Simulation


class CompiledSource(NamedTuple):
    """What one environment is compiled from: itself or its twin."""

    env: CompiledEnv
    wrappers_limit: int | None  # the shortest of its `TimeLimit` wrappers
    outermost: Any  # the environment that it stands for, with its wrappers
    renew: Callable[[], "CompiledSource"]  # for that environment as it is now


class SavedStates(NamedTuple):
    """All copies at one moment."""

    checksums: Array
    records: Array  # (copies, bytes)
    simulators: list[bytes]

    def of(self, copy: int) -> bytes:
        """All that `EnvCopies.load` needs."""
        simulator = self.simulators[copy] if self.simulators else b""
        return bytes(self.checksums[copy].tobytes() + self.records[copy].tobytes() + simulator)


class EnvCopies:
    """Each copy starts as its source is now. From then on, the source is its Python form."""

    def __init__(self, sources: Sequence[CompiledSource]) -> None:
        self.envs = [source.env for source in sources]
        self.is_twin = isinstance(self.envs[0], Twin)
        self.info_names = self.envs[0].info_names if isinstance(self.envs[0], Twin) else ()
        for env in self.envs:
            env.np_random = np.random.default_rng(0)  # of the kind that a record holds
        self._sources = sources
        self.simulators: list[Simulation] = []  # one for each copy, if they use MuJoCo
        self._write_records()
        self.frames = frames_by_leaf(self.envs[0].observation_space, self.envs[0]._frames_of_copy)
        self._initial = self._states.copy()
        # A saved state must not undo a change of the fields or of the values that they start with.
        kind = zlib.crc32(repr(self.entry.layout.state).encode())
        self._checksums = np.array([zlib.crc32(row.data, kind) for row in self._initial], "<u4")

    def __len__(self) -> int:
        return len(self.records)

    @property
    def words(self) -> Array:
        """The records as rows of float64, as the rollout's kernel takes them."""
        return self.records.view(np.float64).reshape(len(self), -1)

    def columns_for(self, observations: ObservationLayout) -> Array:
        """For each number in a policy's row, where it is in a record's observation."""
        stacks = [self.frames[leaf.label] for leaf in observations.leaves]
        return np.concatenate([np.arange(stack.first, stack.end) for stack in stacks])

    def address(self, copy: int) -> int:
        """Where a copy's record is."""
        return self._first_address + copy * self.records.itemsize

    def seed(self, copy: int, seed: int) -> None:
        """Make a copy as it was at first, with the generator that `reset(seed=seed)` gives."""
        self._states[copy] = self._initial[copy]
        if self.simulators:
            self.simulators[copy].restart()
        self.seed_generator(copy, seed)

    def seed_generator(self, copy: int, seed: int | np.random.SeedSequence) -> None:
        """The same for the generator alone. The fields keep their values."""
        self.records["_generator"][copy] = generator_words(np.random.PCG64(seed).state)

    def start_scenario(self, copy: int, seed: int, scenario: Scenario) -> None:
        """Start an episode in a new copy's Python form, for compiled code to go on with."""
        self.seed(copy, seed)
        env, record = self.python_form(copy), self.records[copy]
        try:
            observation, _ = seeded_reset(env, seed, scenario)
            for field in self.entry.layout.state:
                record[field.name] = getattr(env, field.name)
        finally:
            env._leave_scenario()
        record["_generator"] = generator_words(env.np_random.bit_generator.state)
        record["_episode_steps"] = 0
        for leaf in leaves_of(env.observation_space, "observation"):
            stack, frame = self.frames[leaf.label], np.ravel(leaf.pick(observation))
            record["_observation"][stack.first : stack.end] = np.tile(frame, env._frames_of_copy)

    def state_of(self, copy: int) -> bytes:
        """A copy as it is now, for `load`."""
        simulator = self.simulators[copy].save() if self.simulators else b""
        return bytes(self._checksums[copy].tobytes() + self._states[copy].tobytes() + simulator)

    def fingerprint(self, copy: int) -> bytes:
        """Equal for a copy in equal states. `state_of` is not, since MuJoCo leaves gaps unset."""
        simulator = self.simulators[copy].state() if self.simulators else b""
        return bytes(self._states[copy].tobytes() + simulator)

    def save(self) -> SavedStates:
        simulators = [simulator.save() for simulator in self.simulators]
        return SavedStates(self._checksums, self._states.copy(), simulators)

    def load(self, copy: int, saved: bytes) -> bool:
        """False if the state was saved by an environment with other fields or arguments."""
        end = 4 + self._states.shape[1]
        if len(saved) < end or saved[:4] != self._checksums[copy].tobytes():
            return False
        if not (self.simulators[copy].load(saved[end:]) if self.simulators else len(saved) == end):
            return False
        self._states[copy] = np.frombuffer(saved[4:end], np.uint8)
        return True

    def python_form(self, copy: int) -> CompiledEnv:
        """A copy's source, put into the copy's present state."""
        env, record = self.envs[copy], self.records[copy]
        self.entry.layout.read(record, env)
        env._limit_of_copy = int(record["_time_limit"])
        env.np_random.bit_generator.state = generator_state(record["_generator"])
        return env

    def call(self, call: EnvCall) -> list[Any]:
        """Call a method of each copy's Python form, and go on from what that has changed."""
        before, initial = self.records, self._initial_records()
        simulators_before = [(simulator, simulator.save()) for simulator in self.simulators]
        forms = [self.python_form(copy) for copy in range(len(self))]
        results = [
            call_task(form, source.outermost, call)
            if isinstance(form, Twin)
            else call_env(form, call)
            for form, source in zip(forms, self._sources, strict=True)
        ]
        for simulator, saved in simulators_before:
            simulator.keep_changes_since(saved)
        try:
            if self.is_twin:
                self._renew_twins()
            self._write_records()
        except NotCompiled as reason:
            fix = "Change that" if self.is_twin else "Keep the types equal"
            raise EnvError(
                f"After {call.name}, the environment cannot run compiled, because {reason}. {fix}, "
                "or set compile_env=False (--no-compile-env)."
            ) from None
        self.records["_generator"] = [
            generator_words(env.np_random.bit_generator.state) for env in self.envs
        ]
        for name in ("_episode_steps", "_observation"):
            self.records[name] = before[name]

        # A seeded episode starts from the first values, except for those that the call has set.
        self._initial = self._states.copy()
        updated = self._initial_records()
        for name in updated.dtype.names or ():
            if updated[name].shape == before[name].shape:
                is_unchanged = (updated[name] == before[name]).reshape(len(self), -1).all(axis=1)
                updated[name][is_unchanged] = initial[name][is_unchanged]
        return results

    def reset(self, copy: int) -> Array:
        """Start an episode from Python. Returns the flat observation."""
        self.entry.call(RESET, self.address(copy), 0)
        return np.array(self.records["_observation"][copy])

    def step(self, copy: int, action: Any) -> tuple[Array, float, bool, bool]:
        """One step from Python: the flat observation, the reward, terminated and truncated."""
        return self.step_with_info(copy, action)[:4]

    def step_with_info(
        self, copy: int, action: Any
    ) -> tuple[Array, float, bool, bool, dict[str, float]]:
        """The same with the numbers of a twin's info, which are NaN after an unstable step."""
        numbers = flat_action(self.envs[copy].action_space, action)
        reward, terminated, truncated, unstable = self.entry.call(
            STEP, self.address(copy), numbers.ctypes.data
        )
        record = self.records[copy]
        info = {name: math.nan if unstable else float(record[name]) for name in self.info_names}
        return np.array(record["_observation"]), reward, terminated, truncated, info

    def mask(self, copy: int, size: int) -> Array:
        """The `size` flags of the present state, from Python."""
        flags = np.ones(size, bool)
        self.entry.call(MASK, self.address(copy), flags.ctypes.data)
        return flags

    def _renew_twins(self) -> None:
        """A new twin checks the task's code again, and reads all its constants."""
        sources = [source.renew() for source in self._sources]
        for source, old in zip(sources, self.envs, strict=True):
            take_over(source.env, old, source.outermost)
        self._sources, self.envs = sources, [source.env for source in sources]

    def _write_records(self) -> None:
        """Compile the sources as they are now, and fill new records from them."""
        self.entry = entry_point_of(self.envs[0], is_twin=self.is_twin)
        if not all(map(self._shares_the_code, self.envs[1:])):
            raise NotCompiled("its copies differ in their class, or in their attributes' types")
        layout = self.entry.layout
        self.records = np.zeros(len(self.envs), layout.dtype)
        self._first_address = int(self.records.ctypes.data)
        self._tables = list(map(layout.write, self.envs, self.records))
        self.records["_time_limit"] = [
            min(filter(None, (source.wrappers_limit, source.env.max_episode_steps)), default=0)
            for source in self._sources
        ]
        self._states = self.records.view(np.uint8).reshape(len(self), -1)[:, : layout.state_bytes]
        if layout.structs:
            from surefoot.envs.compiled.physics.simulator import simulators_of  # It imports MuJoCo.

            self.simulators = simulators_of(self.envs, self.simulators, are_twins=self.is_twin)

    def _initial_records(self) -> Array:
        """A view of the first states, by field."""
        return self._initial.view(self.entry.layout.state_dtype)[:, 0]

    def _shares_the_code(self, env: CompiledEnv) -> bool:
        first, entry = self.envs[0], self.entry
        return (
            type(env) is type(first)
            and leaf_types(env) == leaf_types(first)
            and all(hasattr(env, name) for name in entry.attributes)
            and all(getattr(env, name) == value for name, value in entry.frozen.items())
            and record_layout(env, entry.attributes) == entry.layout
        )
