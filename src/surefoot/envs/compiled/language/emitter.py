"""How a rule, such as that for `a + b`, becomes machine code.

A rule is a Python function from an `Emitter` and `Value`s to a `Value`. It runs twice: once into a
scratch function, to tell Numba the result's type, and once into the user's function.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, errors, registry, typing
from numba.extending import intrinsic, lower_builtin, models, register_model, typeof_impl

from surefoot.envs.compiled.language import numbers
from surefoot.envs.compiled.language.numbers import Kind, Number, kinds_of, machine_type
from surefoot.envs.compiled.line_errors import LineError, Place

# An index is checked, and no sum is reordered or fused, as in Python.
OPTIONS = {"boundscheck": True, "no_cfunc_wrapper": True, "no_cpython_wrapper": True}

Rule = Callable[..., Any]


class Value(NamedTuple):
    """Anything that compiled code holds."""

    type: Any  # Numba's
    llvm: Any


class Scalar(NamedTuple):
    """A number whose kind is known, in that kind's machine type."""

    kind: Kind
    llvm: Any
    in_array: bool = False

    @property
    def plain(self) -> Value:
        """As Numba's own functions take it."""
        return Value(machine_type(self.kind), self.llvm)


class Refusal(errors.TypingError):  # type: ignore[misc, unused-ignore]
    """Why a rule cannot be compiled for these types, with what to write instead."""

    def __init__(self, cause: str, *rest: Any, **keywords: Any) -> None:
        super().__init__(f"⟦{cause}⟧", *rest, **keywords)  # to find it again in Numba's page
        self.cause = cause


def no_such_function(name: object) -> Refusal:
    return Refusal(f"Compiled code has no {name}. Write it with a loop, or with other functions.")


class Emitter:
    """Writes one rule's code. Without a builder, it only works out types."""

    def __init__(self, builder: Any = None, context: Any = None, place: Place = ()) -> None:
        self.is_scratch = builder is None
        self.context = context or registry.cpu_target.target_context
        if builder is None:
            function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "scratch")
            builder = ir.IRBuilder(function.append_basic_block())
        self.builder = builder
        self._place = place
        self._temporaries: list[Value] = []

    def run(self, rule: Rule, arguments: Sequence[Value]) -> Value:
        """The rule's result, with a reference of its own. Its temporary arrays are freed."""
        result = rule(self, *arguments)
        result = self.constant(None) if result is None else self.held(result)
        if not self.is_scratch:
            self.context.nrt.incref(self.builder, *result)
            for temporary in self._temporaries:
                self.context.nrt.decref(self.builder, *temporary)
        return result

    def unknown(self, numba_type: Any) -> Value:
        """A stand-in, for working out types."""
        return Value(numba_type, self.context.get_value_type(numba_type)(ir.Undefined))

    def temporary(self, numba_type: Any, emit: Callable[[], Any]) -> Value:
        """A new reference, which is released at the end of the rule."""
        if self.is_scratch:
            return self.unknown(numba_type)
        value = Value(numba_type, emit())
        if self.context.data_model_manager[numba_type].contains_nrt_meminfo():
            self._temporaries.append(value)
        return value

    def call(self, function: Any, *arguments: Value, **keywords: Value) -> Value:
        """Call one of Numba's functions or a compiled one. A method's receiver comes first."""
        if not isinstance(function, types.Type):
            try:
                function = self.context.typing_context.resolve_value_type(function)
            except ValueError:
                raise no_such_function(function.__name__) from None
        receiver = []
        if isinstance(function, types.BoundFunction):
            receiver, arguments = [arguments[0]], arguments[1:]
        named = tuple((name, value.type) for name, value in keywords.items())
        signature = _signature(function, tuple(value.type for value in arguments), named)

        def emit() -> Any:
            given = [self.cast(owner, signature.recvr).llvm for owner in receiver]
            given += self._in_order(signature, arguments, keywords)
            return self.context.get_function(function, signature)(self.builder, given)

        return self.temporary(signature.return_type, emit)

    def call_method(self, owner: Value, name: str, *arguments: Value, **keywords: Value) -> Value:
        return self.call(self.attribute_type(owner, name), owner, *arguments, **keywords)

    def attribute_type(self, owner: Value, name: str) -> Any:
        found = self.context.typing_context.resolve_getattr(owner.type, name)
        if found is None:
            raise Refusal(f"Compiled code has no attribute {name!r} of {owner.type}.")
        return found

    def attribute(self, owner: Value, name: str) -> Value:
        def emit() -> Any:
            read = self.context.get_getattr(owner.type, name)
            return read(self.context, self.builder, *owner, name)

        return self.temporary(self.attribute_type(owner, name), emit)

    def cast(self, value: Value, wanted: Any) -> Value:
        """Numba's conversion, which checks nothing."""
        if self.is_scratch:
            return self.unknown(wanted)
        return Value(wanted, self.context.cast(self.builder, value.llvm, value.type, wanted))

    def constant(self, constant: Any) -> Value:
        if isinstance(constant, np.generic) and numbers.numpy_kind(numba.typeof(constant)):
            return self.as_numpys(self._plain_constant(constant))
        if isinstance(constant, tuple):
            return self.tuple_of(list(map(self.constant, constant)), type(constant))
        if type(constant) is int and not -(2**63) <= constant < 2**63:
            raise Refusal(f"An int has 64 bits in compiled code, and {constant} needs more.")
        return self._plain_constant(constant)

    def tuple_of(self, parts: Sequence[Value], cls: Any = None) -> Value:
        parts = [self.cast(part, types.unliteral(part.type)) for part in parts]
        kind = types.BaseTuple.from_types([part.type for part in parts], cls)
        return Value(kind, self.context.make_tuple(self.builder, kind, [p.llvm for p in parts]))

    def parts(self, value: Value) -> list[Value]:
        """Of a tuple."""
        return [
            Value(t, self.builder.extract_value(value.llvm, i)) for i, t in enumerate(value.type)
        ]

    def held(self, result: Value | Scalar) -> Value:
        """As a variable of the user's holds it."""
        if isinstance(result, Value):
            return result
        if result.kind in numbers.PYTHON_KINDS:
            return result.plain
        packed = numbers.pack(self.context, self.builder, result.kind, result.llvm)
        return Value(Number([result.kind]), packed)

    def as_numpys(self, value: Value) -> Value:
        """A result of Numba's, where NumPy gives one of its own numbers."""
        kind = numbers.numpy_kind(value.type)
        return self.held(Scalar(kind, value.llvm)) if kind else value

    def present(self, value: Value) -> Value:
        """What a variable holds that is None on some other path."""
        if not isinstance(value.type, types.Optional):
            return value
        optional = self.context.make_helper(self.builder, *value)
        self.fail_if(self.builder.not_(optional.valid), "A value is None.")
        return Value(value.type.type, optional.data)

    def for_each_kind(self, rule: Rule, *values: Value | Scalar) -> Value:
        """Apply a rule to `Scalar`s, in a branch for each mix of kinds that the values may have.

        A mix that the rule refuses is an error if it comes up, or now if there is no other.
        """
        choices = [[v.kind] if isinstance(v, Scalar) else kinds_of(v.type) for v in values]
        mixes = list(itertools.product(*choices))
        if len(mixes) == 1:
            return self.held(rule(self, *map(self._scalar, values, mixes[0])))
        results, refusals = [], []
        for mix in mixes:
            taken, following = self.builder.append_basic_block(), self.builder.append_basic_block()
            self.builder.cbranch(self._has_kinds(values, mix, mix is mixes[-1]), taken, following)
            self.builder.position_at_end(taken)
            try:
                result = self.held(rule(self, *map(self._scalar, values, mix)))
                results.append((result, self.builder.block))
            except Refusal as refusal:
                refusals.append(refusal)
                self.fail_if(cgutils.true_bit, refusal.cause)
                self.builder.unreachable()
            self.builder.position_at_end(following)
        self.builder.unreachable()
        if not results:
            raise refusals[0]
        return self._joined(results)

    def select(self, condition: Any, chosen: Value, other: Value) -> Value:
        """One of two values, which keeps its kind."""
        kind = self.common_type([chosen.type, other.type])
        if kind is None:
            raise Refusal(f"The result would be either {chosen.type} or {other.type}.")
        chosen, other = self.cast(chosen, kind), self.cast(other, kind)
        return Value(kind, self.builder.select(condition, chosen.llvm, other.llvm))

    def common_type(self, given: Sequence[Any]) -> Any:
        """A type that holds each of these, or else None."""
        if len(set(given)) > 1 and all(map(kinds_of, given)):
            return numbers.type_for(kind for one in given for kind in kinds_of(one))
        return self.context.typing_context.unify_types(*given)

    def fail_if(self, condition: Any, cause: str, error: type[Exception] | None = None) -> None:
        """Raise `error` where Python raises it too, or else one that shows the user's line."""
        if not self.is_scratch:
            error = error or LineError
            raised = error, (cause, *(self._place if issubclass(error, LineError) else ()))
            with cgutils.if_unlikely(self.builder, condition):
                self.context.call_conv.return_user_exc(self.builder, *raised)

    def _plain_constant(self, constant: Any) -> Value:
        kind = self.context.typing_context.resolve_value_type(constant)
        if self.is_scratch:
            return self.unknown(kind)
        return Value(kind, self.context.get_constant_generic(self.builder, kind, constant))

    def _scalar(self, value: Value | Scalar, kind: Kind) -> Scalar:
        if isinstance(value, Scalar):
            return value
        if isinstance(value.type, Number):
            return Scalar(kind, numbers.unpack(self.context, self.builder, kind, value.llvm))
        return Scalar(kind, value.llvm)

    def _has_kinds(self, values: Sequence[Any], mix: Sequence[Kind], is_last: bool) -> Any:
        matches = cgutils.true_bit
        for value, kind in zip(values, mix, strict=True):
            if not is_last and isinstance(value, Value) and len(kinds_of(value.type)) > 1:
                held = self.builder.extract_value(value.llvm, 0)
                same = self.builder.icmp_signed("==", held, held.type(numbers.KINDS.index(kind)))
                matches = self.builder.and_(matches, same)
        return matches

    def _joined(self, results: list[tuple[Value, Any]]) -> Value:
        kind = self.common_type([result.type for result, _ in results])
        end = self.builder.append_basic_block()
        self.builder.position_at_end(end)
        joined = self.builder.phi(self.context.get_value_type(kind))
        for result, block in results:
            self.builder.position_at_end(block)
            joined.add_incoming(self.cast(result, kind).llvm, self.builder.block)
            self.builder.branch(end)
        self.builder.position_at_end(end)
        return Value(kind, joined)

    def _in_order(self, signature: Any, arguments: Sequence[Value], keywords: Any) -> list[Any]:
        """The arguments as the callee takes them, with its defaults."""

        def given(index: int, _parameter: Any, value: Value) -> Any:
            return self.cast(value, signature.args[index]).llvm

        def default(index: int, _parameter: Any, value: Any) -> Any:
            return self.context.get_constant_generic(self.builder, signature.args[index], value)

        def starred(index: int, _parameter: Any, values: Sequence[Value]) -> Any:
            casts = map(self.cast, values, signature.args[index])
            return cgutils.make_anonymous_struct(self.builder, [value.llvm for value in casts])

        if signature.pysig is None:
            if keywords:
                raise Refusal("Give this call's arguments by position.")
            return [given(index, None, value) for index, value in enumerate(arguments)]
        handlers = given, default, starred
        return list(typing.fold_arguments(signature.pysig, arguments, keywords, *handlers))


@cache
def _signature(function: Any, arguments: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    context = registry.cpu_target.typing_context
    if isinstance(function, types.Dispatcher):  # It would be compiled anew for each literal.
        arguments = tuple(map(types.unliteral, arguments))
    signature = context.resolve_function_type(function, arguments, dict(keywords))
    if signature is None:
        given = ", ".join(map(str, arguments))
        raise Refusal(f"Compiled code cannot make this call with ({given}).")
    return signature


def _is_known(numba_type: Any) -> bool:
    if isinstance(numba_type, types.BaseTuple):
        return all(map(_is_known, numba_type))
    return bool(numba_type.is_precise())


class Operation(types.Callable, types.Dummy):  # type: ignore[misc]
    """A rule at one line of the user's. Compiled code calls it as `operation(operation, ...)`.

    `options` are constants, which the rule gets before its values.
    """

    _count = itertools.count()

    def __init__(self, rule: Rule, *options: Any, place: Place = ()) -> None:
        self._rule, self._options, self._place = rule, options, place
        self._signatures: dict[tuple[Any, ...], Any] = {}
        super().__init__(f"operation{next(self._count)}")

    def apply(self, emitter: Emitter, *values: Value) -> Any:
        return self._rule(emitter, *self._options, *values)

    def emit(self, context: Any, builder: Any, values: Sequence[Value]) -> Value:
        return Emitter(builder, context, self._place).run(self.apply, values)

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        arguments = tuple(arguments)
        if not all(map(_is_known, arguments)):  # Numba asks again once it has learned more.
            raise Refusal("The type of an empty list is unknown. Start it with an item.")
        if arguments not in self._signatures:
            emitter = Emitter()
            result = emitter.run(self.apply, list(map(emitter.unknown, arguments[1:])))
            self._signatures[arguments] = typing.signature(result.type, *arguments)
        return self._signatures[arguments]

    def get_call_signatures(self) -> Any:
        return [], True

    def get_impl_key(self, signature: Any) -> Any:
        return Operation


register_model(Operation)(models.OpaqueModel)
typeof_impl.register(Operation)(lambda operation, _context: operation)


@lower_builtin(Operation, Operation, types.VarArg(types.Any))  # type: ignore[untyped-decorator]
def _emit_operation(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    operation, *kinds = signature.args
    return operation.emit(context, builder, list(map(Value, kinds, arguments[1:]))).llvm


def as_function(operation: Operation) -> Any:
    """For code that keeps Numba's rules, and calls this as it calls any function."""

    @intrinsic  # type: ignore[untyped-decorator]
    def function(typing_context: Any, *kinds: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = cgutils.unpack_tuple(builder, arguments[0])
            return operation.emit(context, builder, list(map(Value, kinds, given))).llvm

        result = operation.get_call_type(typing_context, (operation, *kinds), {}).return_type
        return result(types.StarArgTuple.from_types(kinds)), emit

    return function
