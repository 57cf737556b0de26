"""The record that holds one copy of a compiled environment."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from surefoot.core.arrays import Array
from surefoot.core.errors import EnvError
from surefoot.envs.compiled.base import CompiledEnv, annotated_fields, as_field, state_bytes
from surefoot.envs.compiled.intrinsics import GENERATOR_WORDS
from surefoot.envs.compiled.parts import flat_size
from surefoot.envs.compiled.physics.objects import DATA, is_view_of, structs_of
from surefoot.envs.instability import bad_number_counts

MAX_STATE_BYTES = 10_000_000

# Every record starts with these 8-byte words, after those of its random generator.
TIME_LIMIT_AT, EPISODE_STEPS_AT, OBSERVATION_AT = range(GENERATOR_WORDS, GENERATOR_WORDS + 3)


class Field(NamedTuple):
    """A number or an array that the record holds itself."""

    name: str
    dtype: str
    shape: tuple[int, ...] | None  # None for a number


class Table(NamedTuple):
    """An array that stays where it is. The record holds its address, shape and strides."""

    name: str
    dtype: str
    ndim: int
    writable: bool
    contiguous: bool


class Struct(NamedTuple):
    """MuJoCo's model or data.

    The record holds its address, that of its model, and that of a data's `bad_number_counts`.
    """

    name: str
    struct: str  # its name in C


@dataclass(frozen=True)
class RecordLayout:
    """What a record holds. It has no values, so other values need no new compilation."""

    observation_size: int
    action_size: int
    state: tuple[Field, ...]
    constants: tuple[Field, ...]
    tables: tuple[Table, ...]
    structs: tuple[Struct, ...]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """First all that a step changes, which is `state_bytes` long."""
        parts = [
            ("_generator", "u8", (GENERATOR_WORDS,)),
            ("_time_limit", "i8", ()),
            ("_episode_steps", "i8", ()),
            ("_observation", "f8", (self.observation_size,)),
            *((name, dtype, shape or ()) for name, dtype, shape in self.state),
            ("_action", "f8", (self.action_size,)),  # a copy, which `advance` may change
            *((name, dtype, ()) for name, dtype, _ in self.constants),
            *((table.name, "i8", (1 + 2 * table.ndim,)) for table in self.tables),
            *((struct.name, "i8", (3,)) for struct in self.structs),
            ("_gap", "u1", (64,)),  # so that two threads never write to one cache line
        ]
        return np.dtype(parts, align=True)

    @cached_property
    def state_dtype(self) -> np.dtype[Any]:
        """Only that first part."""
        names = ["_generator", "_time_limit", "_episode_steps", "_observation"]
        names += [field.name for field in self.state]
        formats, offsets = [self.dtype[name] for name in names], list(map(self.offset, names))
        return np.dtype(
            {"names": names, "formats": formats, "offsets": offsets, "itemsize": self.state_bytes}
        )

    @property
    def state_bytes(self) -> int:
        return self.offset("_action")

    def offset(self, name: str) -> int:
        """In bytes."""
        assert self.dtype.fields is not None
        return int(self.dtype.fields[name][1])

    def bytes_of(self, names: Iterable[str]) -> Array:
        """Where each byte of these fields is, one field after another."""
        spans = (range(self.offset(n), self.offset(n) + self.dtype[n].itemsize) for n in names)
        return np.array([offset for span in spans for offset in span], np.intp)

    def write(self, env: CompiledEnv, record: Any) -> list[Array]:
        """Fill a record from an instance. Returns its tables, which must outlive the record."""
        for field in (*self.state, *self.constants):
            record[field.name] = getattr(env, field.name)
        tables = [np.require(getattr(env, table.name), requirements="A") for table in self.tables]
        for table, array in zip(self.tables, tables, strict=True):
            record[table.name] = (array.ctypes.data, *array.shape, *array.strides)
        for name, struct in self.structs:
            own = getattr(env, name)
            if struct == DATA:
                record[name] = own._address, own.model._address, bad_number_counts(own).ctypes.data
            else:
                record[name] = own._address, own._address, 0
        return tables

    def read(self, record: Any, env: CompiledEnv) -> None:
        """Give an instance the state in a record."""
        env._episode_steps = int(record["_episode_steps"])
        for name, _, shape in self.state:
            setattr(env, name, record[name].item() if shape is None else record[name].copy())


def record_layout(env: CompiledEnv, used: Iterable[str]) -> RecordLayout:
    """The layout for an instance whose compiled methods may read the attributes in `used`."""
    state, constants, tables = [], [], []
    fields, structs = annotated_fields(env), tuple(map(Struct._make, structs_of(env).items()))
    datas = [getattr(env, name) for name, struct in structs if struct == DATA]
    for name in fields:
        if not hasattr(env, name):
            raise EnvError(
                f"{type(env).__name__}.{name} has no value. Give it one, such as np.zeros(3)."
            )
        state.append(_field(name, as_field(env, name, getattr(env, name))))
    for name in sorted(set(used) - set(fields)):
        value = getattr(env, name)
        if isinstance(value, bool | int | float | np.bool_ | np.integer | np.floating):
            constants.append(_field(name, value))
        elif type(value) in (np.ndarray, np.memmap) and value.ndim and _is_plain(value.dtype):
            writable = name in getattr(env, "_writable_tables", ())
            writable |= value.dtype.kind == "f" and any(is_view_of(data, value) for data in datas)
            contiguous = value.flags.c_contiguous
            tables.append(Table(name, value.dtype.str, value.ndim, writable, contiguous))
    observed = env._frames_of_copy * flat_size(env.observation_space, "observation")
    acted = flat_size(env.action_space, "action")
    layout = RecordLayout(observed, acted, tuple(state), tuple(constants), tuple(tables), structs)
    if state_bytes(env) > MAX_STATE_BYTES:
        raise EnvError(
            f"The state of {type(env).__name__} is over {MAX_STATE_BYTES:,} bytes. Remove the "
            "annotation of each array that never changes, so that all copies share it."
        )
    return layout


def _field(name: str, value: Any) -> Field:
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise EnvError(
            f"self.{name} is {value}, and an int has 64 bits in compiled code. Make it a float, or "
            "set compile_env=False (--no-compile-env)."
        )
    array = np.asarray(value, np.int64 if type(value) is int else None)
    return Field(name, array.dtype.str, array.shape if isinstance(value, np.ndarray) else None)


def _is_plain(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.isnative and dtype.char not in "eg"  # 16 and 128 bits
