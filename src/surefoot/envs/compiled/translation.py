"""Finding all the code and constants that an environment's methods use, and copying it for Numba.

Numba fixes a global's value when it compiles, and cannot call a plain function. So each function is
copied with its own globals, in which the functions that it calls are compiled copies too. The
digest of all this is the key of the cache, which therefore notices an edit in any file.

A copy follows Python's rules, as `language/` has them. A twin keeps Numba's, and so does a
`numba.njit` function, which the Python form runs compiled too.
"""

import dis
import enum
import hashlib
import inspect
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.extending import _Intrinsic
from numba.extending import is_jitted

from surefoot.envs.compiled.base import REQUIRED_METHODS, CompiledEnv
from surefoot.envs.compiled.compile_errors import USE_RNG, advice_on
from surefoot.envs.compiled.language.emitter import OPTIONS, Emitter, Operation, Value, as_function
from surefoot.envs.compiled.language.values import Library, is_library_function
from surefoot.envs.compiled.line_errors import cannot_compile
from surefoot.envs.compiled.physics import objects

_KNOWN_TO_NUMBA = {"numpy", "numba", "math", "cmath", "operator", "builtins", "heapq"}
_INHERITED = set(dir(CompiledEnv)) - {*REQUIRED_METHODS, "max_episode_steps", "in_scenario"}


class Original(NamedTuple):
    function: FunctionType
    follows_python: bool


class _Use(NamedTuple):
    """A use of a global or a closure's variable, with the attributes after it."""

    name: str
    attributes: list[str]
    line: int


class Translation:
    """Copies of the functions that are reached from `copy`, and the attributes that they name."""

    def __init__(self, env: CompiledEnv, *, is_twin: bool) -> None:
        self._is_twin = is_twin
        self._env, self._hash = env, hashlib.sha256()
        self.copies: dict[Original, FunctionType] = {}
        self.methods: dict[str, FunctionType] = {}
        self.properties: dict[str, FunctionType] = {}
        self.attributes: set[str] = set()  # all others
        self.uses_mujoco = bool(objects.structs_of(env))

    def add_attribute(self, name: str) -> None:
        """Include `self.name`, if the environment has that."""
        known = name in self.methods or name in self.properties or name in self.attributes
        found = inspect.getattr_static(self._env, name, _INHERITED)
        if known or name in _INHERITED or found is _INHERITED:
            return
        if isinstance(found, property) and isinstance(found.fget, FunctionType):
            self.properties[name] = found.fget  # for now, since it may name itself
            self.properties[name] = self.copy(found.fget, not self._is_twin)
        elif isinstance(found, FunctionType) and name not in vars(self._env):
            self.methods[name] = found
            self.methods[name] = self.copy(found, not self._is_twin)
        else:
            self.attributes.add(name)
        self.note(name, type(found) is property)

    def copy(self, function: FunctionType, follows_python: bool) -> FunctionType:
        """The function with globals of its own."""
        # Which function this is, since neither its name nor its code need tell it from another.
        original = Original(function, follows_python)
        self.note([*self.copies, original].index(original), follows_python)
        if original in self.copies:
            return self.copies[original]
        code = function.__code__
        cells = tuple(CellType() for _ in code.co_freevars)
        scope = {"__name__": __name__, "__builtins__": __builtins__}
        copied = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
        self.copies[original] = copied
        if code.co_kwonlyargcount:
            cause = "Numba has no keyword-only arguments. Remove the * from the definition."
            raise cannot_compile(code, code.co_firstlineno, cause)
        for default in function.__defaults__ or ():
            if not is_constant(default) or _is_function(default):
                raise cannot_compile(code, code.co_firstlineno, advice_on("a default", default))
        self.note(code, function.__defaults__)

        closure = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for use in _outside_names(code):
            name = use.name
            if name == "super":
                cause = "Numba has no super(). Name the class, as in Base.start(self, rng)."
                raise cannot_compile(code, use.line, cause)
            if name in closure:
                cell = cells[code.co_freevars.index(name)]
                earlier = cell.cell_contents if cell != CellType() else None
                value = closure[name].cell_contents
                cell.cell_contents = self._translate(use, value, earlier, original)
            elif name in function.__globals__:
                value = function.__globals__[name]
                scope[name] = self._translate(use, value, scope.get(name), original)
        for inner in _codes_in(code):
            for step in dis.get_instructions(inner):
                _refuse_unchecked_step(step, code)
                if step.opname.endswith(("_ATTR", "_METHOD")):
                    self.add_attribute(step.argval)
        return copied

    def freeze(self, value: Any, follows_python: bool) -> Any:
        """A value as compiled code will hold it."""
        if is_jitted(value):  # Its own compilation may not check indices.
            value, follows_python = value.py_func, False
        if isinstance(value, FunctionType) and _package_of(value) not in _KNOWN_TO_NUMBA:
            return numba.njit(**OPTIONS)(self.copy(value, follows_python))
        if objects.is_enum_member(value):
            value = int(value)
        self.note(value)
        if objects.is_function(value):
            self.note(value.__name__)
            self.uses_mujoco = True
            if not follows_python:
                return as_function(Operation(_call_mujoco, value.__name__))
        if not follows_python:
            return _clip_number if value is np.clip else value
        return Library(value) if is_library_function(value) else value

    def note(self, *values: Any) -> None:
        """Add to the digest."""
        for value in values:
            self._hash.update(type(value).__name__.encode())
            if isinstance(value, CodeType):
                names = value.co_names, value.co_varnames, value.co_freevars, value.co_argcount
                lines = [line and line - value.co_firstlineno for *_, line in value.co_lines()]
                self.note(*lines)  # An error names its line by these.
                self.note(value.co_code, value.co_exceptiontable, value.co_consts, names)
            elif isinstance(value, np.ndarray):
                self.note(value.dtype, value.shape)
                self._hash.update(value.tobytes())
            elif isinstance(value, tuple):
                self.note(len(value), getattr(value, "_fields", None), *value)
            elif isinstance(value, frozenset):
                self.note(*sorted(value, key=repr))
            elif isinstance(value, enum.EnumMeta):
                self.note(*value.__members__.items())
            elif isinstance(value, type) and hasattr(value, "_fields"):
                self.note(value.__qualname__, value._fields, value.__new__.__defaults__)
            elif isinstance(value, _Intrinsic):
                self.note(value._defn.__code__)
            elif callable(value) and hasattr(value, "__qualname__"):  # Its repr has an address.
                self.note(_package_of(value), value.__qualname__)
            else:
                self._hash.update(repr(value).encode())

    def digest(self) -> str:
        return self._hash.hexdigest()[:16]

    def _translate(self, use: _Use, value: Any, earlier: Any, user: Original) -> Any:
        """A global. For a module, a class or an object, a new module with what is used of it."""
        name, attributes, line = use
        code = user.function.__code__
        if _draws_globally(value):
            raise cannot_compile(code, line, USE_RNG)
        is_namespace = isinstance(value, ModuleType) or (
            not is_constant(value) and not isinstance(value, list | dict | set | tuple | np.ndarray)
        )
        if not (attributes and (is_namespace or objects.is_enum_member(value))):
            if not is_constant(value):
                raise cannot_compile(code, line, advice_on(name, value))
            return self.freeze(value, user.follows_python)
        # Under the name numpy, Numba would rewrite some calls before our rules see them.
        module = earlier if isinstance(earlier, ModuleType) else ModuleType(f"{name} as used")
        first, *rest = attributes
        if not hasattr(value, first):
            raise cannot_compile(code, line, f"{name} has no attribute {first!r}.")
        found, before = getattr(value, first), vars(module).get(first)
        inner = _Use(f"{name}.{first}", rest, line)
        setattr(module, first, self._translate(inner, found, before, user))
        return module


@numba.njit(**OPTIONS)  # type: ignore[untyped-decorator]
def _clip_number(x: float, low: float, high: float) -> Any:
    """`np.clip` for the twins. Numba's takes only arrays."""
    return np.minimum(np.maximum(x, low), high)


def _call_mujoco(emitter: Emitter, name: str, *arguments: Value) -> Any:
    """One of MuJoCo's functions for the twins."""
    from surefoot.envs.compiled.language.mujoco_calls import call_function  # slow to import

    return call_function(name, emitter, *arguments)


def is_constant(value: Any) -> bool:
    """Whether compiled code can hold this, and the digest would notice a change of it."""
    if isinstance(value, tuple):
        if any(_is_function(part) or objects.is_mujocos(part) for part in value):
            return False
        return all(map(is_constant, value))
    if objects.is_function(value) or objects.is_enum_member(value):
        return True
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if isinstance(value, type) and issubclass(value, tuple | enum.Enum | Exception):
        return True
    if callable(value):
        is_known = isinstance(value, _Intrinsic) or _package_of(value) in _KNOWN_TO_NUMBA
        return is_known or _is_function(value)
    plain = int | float | complex | str | bytes | slice | enum.Enum | np.generic | np.dtype
    return value is None or isinstance(value, plain)


def _is_function(value: Any) -> bool:
    return isinstance(getattr(value, "py_func", value), FunctionType)


def _refuse_unchecked_step(step: dis.Instruction, code: CodeType) -> None:
    if step.opname == "PUSH_EXC_INFO":
        cause = "Compiled code cannot catch an error. Test for its cause with `if`."
        raise cannot_compile(code, _line_of(step, code), cause)
    if step.opname == "LOAD_ATTR" and step.argval == "flat":
        cause = "Numba does not check an index into `flat`. Use ravel() or reshape(-1)."
        raise cannot_compile(code, _line_of(step, code), cause)


def _draws_globally(value: Any) -> bool:
    if isinstance(value, ModuleType):
        return value.__name__ in ("random", "numpy.random")
    kinds = ("Random", "RandomState", "Generator")
    return any(type(one).__name__ in kinds for one in (value, getattr(value, "__self__", None)))


def _package_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or type(function).__module__
    return module.partition(".")[0].lstrip("_")  # `operator.add` is in `_operator`.


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _outside_names(code: CodeType) -> list[_Use]:
    found = []
    for inner in _codes_in(code):
        attributes: list[str] = []
        for step in dis.get_instructions(inner):
            is_captured = step.opname == "LOAD_DEREF" and step.argval in code.co_freevars
            if step.opname == "LOAD_GLOBAL" or is_captured:
                attributes = []
                found.append(_Use(step.argval, attributes, _line_of(step, code)))
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                attributes = []
    return found


def _line_of(step: dis.Instruction, code: CodeType) -> int:
    return (step.positions and step.positions.lineno) or code.co_firstlineno
