"""Reading a pickle as data. What it would import or call becomes an inert record."""

import math
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from surefoot.core.arrays import Array

MAX_OPCODES = 200_000
MAX_NESTING = 100

_LITERAL = re.compile(r"BININT[12]?|LONG[14]|BINFLOAT|BYTEARRAY8|(SHORT_)?BIN(UNICODE|BYTES)8?")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False, repr=False)
class Node:
    """A class or function by its dotted `name`, or the result of calling one with `arguments`."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The name without its module."""
        return self.name.rpartition(".")[2]


def read(content: bytes) -> Any:
    """Plain values, lists, tuples, dicts and `Node`s. A malformed pickle raises an exception."""
    machine = _Machine()
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if count > MAX_OPCODES:
            raise ValueError(f"a pickle has over {MAX_OPCODES:,} instructions")
        machine.apply(opcode.name, argument)
    _check_nesting(machine.stack[-1])
    return machine.stack[-1]


def mapping(value: Any) -> dict[Any, Any]:
    """The entries of a dict or an OrderedDict."""
    if isinstance(value, Node) and value.kind == "OrderedDict":
        return value.items
    if not isinstance(value, dict):
        raise ValueError("a dict was expected")
    return value


def number(value: Any) -> float:
    """A Python or NumPy scalar."""
    return float(value if isinstance(value, int | float | np.number) else array(value).item())


def whole_numbers(value: Any) -> tuple[int, ...]:
    """A shape or the like."""
    if not isinstance(value, tuple | list) or len(value) > 32:
        raise ValueError("a shape was expected")
    numbers = tuple(int(number(entry)) for entry in value)
    if not all(0 <= entry < 2**40 for entry in numbers):
        raise ValueError("a shape is out of range")
    return numbers


def array(value: Any) -> Array:
    """A NumPy array or scalar of numbers, in any of the forms that NumPy pickles."""
    if isinstance(value, int | float):
        return np.array(value)
    shape: Any
    if value.kind == "scalar":
        (dtype, data), shape, order = value.arguments, (), "C"
    elif value.kind == "_frombuffer":
        data, dtype, shape, order = value.arguments
    elif value.kind == "_reconstruct":
        _, shape, dtype, fortran, data = value.state
        order = "F" if fortran else "C"
    else:
        raise ValueError("an array was expected")
    code, byte_order, shape = dtype.arguments[0], dtype.state[1], whole_numbers(shape)
    if not (isinstance(data, bytes) and re.fullmatch(r"[<>|=][biuf][1248]", byte_order + code)):
        raise ValueError("an array does not hold numbers")
    flat = np.frombuffer(data, byte_order + code)
    if len(flat) != math.prod(shape):
        raise ValueError("an array does not fill its shape")
    return flat.reshape(shape, order="F" if order == "F" else "C")


class _Machine:
    """The stack machine of pickle's binary protocols."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def apply(self, opcode: str, argument: Any) -> None:
        push, pop = self._push, self.stack.pop
        match opcode:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case _ if _LITERAL.fullmatch(opcode):
                push(bytes(argument) if isinstance(argument, bytearray) else argument)
            case _ if opcode in _CONSTANTS:
                push(_CONSTANTS[opcode])
            case "EMPTY_LIST" | "EMPTY_SET":
                push([])
            case "EMPTY_DICT":
                push({})
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self._memo[argument])
            case "MARK":
                self._outer.append(self.stack)
                self.stack = []
            case "POP":
                pop()
            case "POP_MARK":
                self._marked()
            case "TUPLE" | "FROZENSET":
                push(tuple(self._marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self._top(int(opcode[-1]))))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                entries = self._top(1) if opcode == "APPEND" else self._marked()
                if not isinstance(self.stack[-1], Node):  # No object's list is of use to us.
                    self.stack[-1].extend(entries)
            case "SETITEM" | "SETITEMS":
                self._set_items(self._top(2) if opcode == "SETITEM" else self._marked())
            case "GLOBAL":
                push(Node(argument.replace(" ", ".")[-200:]))
            case "STACK_GLOBAL":
                push(Node(".".join(part[-200:] for part in self._top(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._top(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(arguments, tuple):
                    raise ValueError("a call has no arguments")
                if function.kind == "_function_setstate":  # how cloudpickle fills in a function
                    arguments[0].state = arguments[1]
                push(Node(function.name, arguments))
            case "BUILD":
                self.stack[-2].state = self.stack[-1]
                pop()
            case "BINPERSID":
                push(Node("stored elsewhere", (pop(),)))
            case _:
                raise ValueError(f"a pickle has the unexpected instruction {opcode}")

    def _push(self, value: Any) -> None:
        self.stack.append(value)

    def _top(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        entries, self.stack = self.stack, self._outer.pop()
        return entries

    def _set_items(self, entries: list[Any]) -> None:
        target = self.stack[-1].items if isinstance(self.stack[-1], Node) else self.stack[-1]
        for key, value in zip(entries[::2], entries[1::2], strict=True):
            # Other keys are never needed, and could be built to take for ever to hash.
            if isinstance(key, str) or (isinstance(key, int) and abs(key) < 2**31):
                target[key] = value


def _check_nesting(root: Any) -> None:
    level, seen = [root], set()
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for value in level:
            if isinstance(value, Node | dict | list | tuple) and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, Node):
                    below += [value.arguments, value.state, value.items]
                else:
                    below += value.values() if isinstance(value, dict) else value
        if not (level := below):
            return
    raise ValueError(f"a pickle is nested over {MAX_NESTING} deep")
