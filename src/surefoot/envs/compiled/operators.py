"""Two changes to Numba's operators, in the functions of environments only.

Numba reads past the end of `b` in `a += b` if that is the shorter array, so the shapes are compared
first. And its `@` needs SciPy, so that becomes our own `dot`.
"""

import operator
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils, ir, ir_utils, rewrites
from numba.extending import intrinsic

from surefoot.envs.compiled.numpy_calls import dot

# A function is changed if its globals have this as their `__name__`.
MODULE_OF_COPIES = __name__


@intrinsic  # type: ignore[untyped-decorator]
def require_broadcast(typing_context: Any, given: Any, target: Any) -> Any:
    """If both are arrays, raise unless `given` broadcasts to the shape of `target`."""
    if isinstance(target, types.Array) and not target.mutable:
        # After a TypingError Numba would go on, and fail with a message that means nothing.
        raise TypeError("readonly array")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if all(isinstance(kind, types.Array) for kind in signature.args):
            given_shape, target_shape = (
                cgutils.unpack_tuple(
                    builder, context.make_array(kind)(context, builder, array).shape
                )
                for kind, array in zip(signature.args, arguments, strict=True)
            )
            for size, room in zip(given_shape[::-1], target_shape[::-1], strict=False):
                differs = [builder.icmp_signed("!=", size, other) for other in (room, room.type(1))]
                with cgutils.if_unlikely(builder, builder.and_(*differs)):
                    message = "an operand does not have the shape of the array that it changes"
                    context.call_conv.return_user_exc(builder, ValueError, (message,))
        return context.get_dummy_value()

    return types.none(given, target), emit


@rewrites.register_rewrite("before-inference")
class _OperatorRewrite(rewrites.Rewrite):  # type: ignore[misc]
    def __init__(self, state: Any) -> None:
        self._done: set[Any] = set()  # Numba offers a block again after changing it.

    def match(self, code: Any, block: Any, _types: Any, _calls: Any) -> bool:
        self._code, self._block = code, block
        is_ours = code.func_id.func.__globals__.get("__name__") == MODULE_OF_COPIES
        return is_ours and block not in self._done

    def apply(self) -> Any:
        statements, self._block.body = self._block.body, []
        for statement in statements:
            if isinstance(statement, ir.Assign) and isinstance(value := statement.value, ir.Expr):
                if value.op == "binop" and value.fn is operator.matmul:
                    statement.value = self._call(dot, [value.lhs, value.rhs], value.loc)
                for pair in self._inputs_and_outputs(value):
                    self._assign(self._call(require_broadcast, pair, value.loc), value.loc)
            self._block.append(statement)
        self._done.add(self._block)
        self._code._definitions = ir_utils.build_definitions(self._code.blocks)
        return self._block

    def _inputs_and_outputs(self, value: Any) -> list[list[Any]]:
        """Each operand with the array that it is written into, as in `np.add(a, b, out)`."""
        if value.op == "inplace_binop":
            return [[value.rhs, value.lhs]]
        if value.op == "call" and isinstance(ufunc := self._global_value(value.func), np.ufunc):
            outputs = [*value.args[ufunc.nin :], *(variable for _, variable in value.kws)]
            return [[given, output] for given in value.args for output in outputs]
        return []

    def _global_value(self, variable: Any) -> Any:
        found = ir_utils.guard(ir_utils.get_definition, self._code, variable)
        if isinstance(found, ir.Expr) and found.op == "getattr":
            return getattr(self._global_value(found.value), found.attr, None)
        return found.value if isinstance(found, ir.Global | ir.FreeVar) else None

    def _call(self, function: Any, arguments: list[Any], place: Any) -> Any:
        variable = self._assign(ir.Global(function.__name__, function, place), place)
        return ir.Expr.call(variable, arguments, (), place)

    def _assign(self, value: Any, place: Any) -> Any:
        variable = self._block.scope.redefine("$operator", place)
        self._block.append(ir.Assign(value, variable, place))
        return variable
