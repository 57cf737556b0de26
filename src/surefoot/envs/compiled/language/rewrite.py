"""Replacing each operation in the user's functions by our rule for it, before Numba types them.

A function is rewritten if its globals have `FOLLOWS_PYTHON`. That holds the function's key for
`LineError`.
"""

import dis
import operator
from collections import Counter
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType
from typing import Any

from numba.core import analysis, ir, ir_utils, rewrites
from numba.core.extending import _Intrinsic
from numba.extending import is_jitted

from surefoot.envs.compiled.language import (
    calls,
    indexing,
    numpy_calls,
    operators,
    python_calls,
    values,
)
from surefoot.envs.compiled.language.emitter import Emitter, Operation, Rule, Value
from surefoot.envs.compiled.language.returned_dicts import ReturnedDicts
from surefoot.envs.compiled.language.values import Library, is_library_function
from surefoot.envs.compiled.line_errors import FUNCTIONS

_UNKNOWN = object()
_DISPLAYS: dict[type, str] = {list: "build_list", set: "build_set", dict: "build_map"}

# Numba learns the type of an empty list or set from these calls, so they stay its own. Each
# argument passes through a rule first.
_ADDING_METHODS: dict[str, list[Rule]] = {
    "append": [values.as_item],
    "insert": [values.as_index, values.as_item],
    "extend": [python_calls.RULES[list]],
    "add": [values.as_key],
    "update": [],  # Python builds {1, 2, 3} with this.
}


def follow_python(function: FunctionType, key: str, space_keys: Collection[str] = ()) -> None:
    """Have Numba compile this function by our rules. It must have globals of its own.

    `space_keys` are those of the environment's Dict spaces.
    """
    function.__globals__.update(FOLLOWS_PYTHON=key, SPACE_KEYS=space_keys)


@rewrites.register_rewrite("before-inference")
class _FollowPython(rewrites.Rewrite):  # type: ignore[misc]
    """Numba offers one block at a time. All are rewritten when it offers the first."""

    def __init__(self, state: Any) -> None:
        # An inner function comes without arguments. It is rewritten as a part of its caller.
        is_users = calls.follows_python(state.func_ir.func_id.func)
        self._is_due = is_users and state.args is not None

    def match(self, code: Any, block: Any, _types: Any, _calls: Any) -> bool:
        if self._is_due:
            self._is_due = False
            rewriter = _Rewriter(code)
            rewriter.check_assignments()
            rewriter.apply_rules()
        return False


class _Rewriter:
    def __init__(self, code: Any) -> None:
        self._code = code
        self._key = code.func_id.func.__globals__["FOLLOWS_PYTHON"]
        self._body: list[Any] = []
        ir_utils.remove_dels(code.blocks)

    def check_assignments(self) -> None:
        """Python raises where a variable is read before it is set. Numba would read 0."""
        first = self._code.blocks[min(self._code.blocks)]
        flags = {
            name: first.scope.redefine("is_assigned", first.loc)
            for name in _maybe_unassigned(self._code)
        }

        def assignment(name: str, is_assigned: bool) -> Any:
            constant = ir.Const(is_assigned, first.loc, use_literal_type=False)
            return ir.Assign(constant, flags[name], first.loc)

        def check(statement: Any) -> None:
            for read in _read_by(statement):
                if read.name in flags:
                    self._apply(_require_assigned, read.unversioned_name, on=[flags[read.name]])
            self._body.append(statement)
            if isinstance(statement, ir.Assign) and statement.target.name in flags:
                self._body.append(assignment(statement.target.name, True))

        first.body[:0] = [assignment(name, False) for name in flags]
        self._replace_each_statement(check)

    def apply_rules(self) -> None:
        statements = [statement for block in self._code.blocks.values() for statement in block.body]
        self._methods = self._called_attributes(statements)
        self._returns = sum(isinstance(statement, ir.Return) for statement in statements)
        space_keys = self._code.func_id.func.__globals__.get("SPACE_KEYS", ())
        self._dicts = ReturnedDicts(self._code, self._constant_in, space_keys)
        self._pass_lists_as_tuples(statements)
        self._replace_each_statement(self._rewrite_statement)

    def _replace_each_statement(self, replace: Callable[[Any], None]) -> None:
        """`replace` adds to `_body` what takes a statement's place."""
        for block in self._code.blocks.values():
            self._scope, self._body = block.scope, []
            for statement in block.body:
                self._loc = statement.loc
                replace(statement)
            block.body = self._body
        self._code._definitions = ir_utils.build_definitions(self._code.blocks)

    def _rewrite_statement(self, statement: Any) -> None:
        if assignment := self._dicts.assignments.get(id(statement)):
            target, key, entry = assignment
            changed = self._apply(indexing.with_entry, key, on=[target, entry])
            self._body.append(ir.Assign(changed, target, statement.loc))
        elif isinstance(statement, ir.Assign):
            value = self._rewritten(statement.value)
            if self._meets_other_values(statement) and _kind_of(value) == "cast":
                value.value = self._apply(values.keep_kind, on=[value.value])
            elif self._meets_other_values(statement):
                value = self._apply(values.keep_kind, on=[self._assign(value)])
            self._body.append(ir.Assign(value, statement.target, statement.loc))
        elif isinstance(statement, ir.SetItem | ir.StaticSetItem):
            self._set_item(statement)
        elif isinstance(statement, ir.DelItem):
            self._apply(indexing.delete_item, on=[statement.target, statement.index])
        elif isinstance(statement, ir.SetAttr):
            options = statement.attr, self._is_in_place(statement)
            self._apply(calls.set_attribute, *options, on=[statement.target, statement.value])
        else:
            if isinstance(statement, ir.Print):
                statement.args = [self._apply(values.plain, on=[x]) for x in statement.args]
                statement.consts = {}
            self._body.append(statement)

    def _rewritten(self, value: Any) -> Any:
        if (entries := self._dicts.displays.get(id(value))) is not None:
            return self._apply(values.fixed_dict, tuple(entries), on=list(entries.values()))
        constant = self._constant_of(value)
        if calls.holds_numpy_or_huge_number(constant):
            return self._apply(Emitter.constant, constant, on=[])
        if constant is not _UNKNOWN and not isinstance(value, ir.Const):
            if is_library_function(constant):  # Numba would object to a changed `slice` or `len`.
                return ir.Global("function", Library(constant), value.loc)
            return ir.Global(value.attr if _kind_of(value) else value.name, constant, value.loc)
        match _kind_of(value):
            case "binop" if value.fn is operator.pow and self._is_negation(value.rhs):
                return self._apply(operators.power_of_negation, on=[value.lhs, value.rhs])
            case "binop":
                return self._apply(operators.operate, value.fn, on=[value.lhs, value.rhs])
            case "inplace_binop":
                options = value.fn, value.immutable_fn
                return self._apply(operators.operate_in_place, *options, on=[value.lhs, value.rhs])
            case "unary":
                return self._apply(operators.operate, value.fn, on=[value.value])
            case "getitem":
                return self._apply(indexing.get_item, None, on=[value.value, value.index])
            case "static_getitem":
                index = [] if value.index_var is None else [value.index_var]
                return self._apply(indexing.get_item, value.index, on=[value.value, *index])
            case "getattr" if id(value) in self._methods:
                return value.value  # The call gets the owner, and knows the name.
            case "getattr":
                return self._apply(calls.get_attribute, value.attr, on=[value.value])
            case "call":
                return self._call(value)
            case "getiter":
                return ir.Expr.getiter(self._apply(values.as_iterable, on=[value.value]), value.loc)
            case "pair_first":
                iterator = self._definition(value.value).value
                return self._apply(indexing.loop_item, on=[iterator, self._assign(value)])
            case "exhaust_iter":
                items = self._apply(indexing.unpack, value.count, on=[value.value])
                return ir.Expr.exhaust_iter(items, value.count, value.loc)
            case "build_list":
                items = [self._apply(values.as_item, on=[item]) for item in value.items]
                return ir.Expr.build_list(items, value.loc)
            case "build_set":
                items = [self._apply(values.as_key, on=[item]) for item in value.items]
                return ir.Expr.build_set(items, value.loc)
            case "build_map":
                return self._build_dict(value)
        return value

    def _call(self, call: Any) -> Any:
        names = tuple(name for name, _ in call.kws)
        arguments = [*(variable for _, variable in call.kws), *call.args]
        definition = self._definition(call.func)
        callee = self._constant_of(definition)
        if self._is_adding_method(definition):
            rules = _ADDING_METHODS[definition.attr]
            given = [self._apply(rule, on=[x]) for rule, x in zip(rules, call.args, strict=False)]
            given += call.args[len(given) :]
            method = self._assign(ir.Expr.getattr(call.func, definition.attr, call.loc))
            return ir.Expr.call(method, given, call.kws, call.loc, call.vararg)
        if id(definition) in self._methods:
            on = [call.func, *arguments]
            return self._apply(
                calls.call_method, definition.attr, names, on=on, starred=call.vararg
            )
        if any(self._is_new(call, cls) for cls in _DISPLAYS):
            own = self._assign(ir.Global("empty", callee, call.loc))
            return ir.Expr.call(own, [], call.kws, call.loc)
        if isinstance(callee, type) and issubclass(callee, BaseException):
            call.args = [
                x
                if self._constant_of(self._definition(x)) is not _UNKNOWN
                else self._apply(values.plain, on=[x])
                for x in call.args
            ]
            return call
        # Numba puts calls of its own intrinsics around a comprehension, from Python 3.12 on.
        if isinstance(callee, Operation | _Intrinsic):
            return call
        if is_jitted(callee) and calls.follows_python(callee.py_func):
            return call
        return self._apply(calls.call, names, on=[call.func, *arguments], starred=call.vararg)

    def _set_item(self, statement: Any) -> None:
        target, value = statement.target, statement.value
        index = statement.index if isinstance(statement, ir.SetItem) else statement.index_var
        definition = self._definition(target)
        if self._is_new(definition, dict) and id(definition) not in self._dicts.displays:
            # Numba learns an empty dict's types from this, and our rule then checks them.
            key = self._apply(values.as_key, on=[index])
            item = self._apply(values.as_item, on=[value])
            self._body.append(ir.SetItem(target, key, item, statement.loc))
        self._apply(indexing.set_item, on=[target, index, value])

    def _build_dict(self, value: Any) -> Any:
        items = [
            (self._apply(values.as_key, on=[key]), self._apply(values.as_item, on=[item]))
            for key, item in value.items
        ]
        return ir.Expr.build_map(items, value.size, None, None, value.loc)

    def _called_attributes(self, statements: list[Any]) -> set[int]:
        """The id of the `owner.name` in each `owner.name(...)`. One rule serves both parts."""
        callees = [self._definition(call.func) for call in _calls_in(statements)]
        attributes = [callee for callee in callees if _kind_of(callee) == "getattr"]
        return {id(callee) for callee in attributes if self._constant_of(callee) is _UNKNOWN}

    def _pass_lists_as_tuples(self, statements: list[Any]) -> None:
        """In `np.array([x, y])` each number then has a type of its own, as it has for NumPy."""
        uses = Counter(read.name for statement in statements for read in _read_by(statement))

        def convert(variable: Any) -> None:
            definition = self._definition(variable)
            is_list = _kind_of(definition) == "build_list"
            if is_list and variable.is_temp and uses[variable.name] == 1 and definition.items:
                definition.op = "build_tuple"
                for item in definition.items:
                    convert(item)

        for call in _calls_in(statements):
            callee = self._constant_of(self._definition(call.func))
            function = callee.function if isinstance(callee, Library) else callee
            if numpy_calls.is_numpys(function):
                for argument in call.args:
                    convert(argument)

    def _meets_other_values(self, assignment: Any) -> bool:
        """Whether this is one of several values of a variable, or of the function's result."""
        value = assignment.value
        if _kind_of(value) == "cast":  # It comes before each `return`.
            return self._returns > 1
        source = self._definition(value)
        if source is None or any(self._is_new(source, cls) for cls in _DISPLAYS):
            return False  # An empty list has no type yet.
        is_value = _kind_of(source) not in ("make_function", "undef")
        return is_value and self._definition(assignment.target) is None

    def _is_adding_method(self, attribute: Any) -> bool:
        if _kind_of(attribute) != "getattr" or attribute.attr not in _ADDING_METHODS:
            return False
        owner = self._definition(attribute.value)
        return owner is None or self._is_new(owner, list) or self._is_new(owner, set)

    def _is_new(self, definition: Any, cls: type) -> bool:
        """Whether this is a list, a set or a dict in brackets, or a call such as `list()`."""
        if _kind_of(definition) == "call" and not definition.args and definition.vararg is None:
            return self._constant_of(self._definition(definition.func)) is cls
        return _kind_of(definition) == _DISPLAYS[cls]

    def _is_negation(self, variable: Any) -> bool:
        definition = self._definition(variable)
        if _kind_of(definition) == "unary":
            return definition.fn is operator.neg
        constant = self._constant_of(definition)
        return isinstance(constant, int) and constant < 0

    def _is_in_place(self, assignment: Any) -> bool:
        """Whether this is the assignment at the end of `self.name += ...`."""
        value = self._definition(assignment.value)
        if _kind_of(value) != "inplace_binop":
            return False
        changed = self._definition(value.lhs)
        return _kind_of(changed) == "getattr" and changed.attr == assignment.attr

    def _definition(self, variable: Any) -> Any:
        """What the variable was assigned before the rewrite, or None if that is not one thing."""
        found, seen, waiting = [], set(), [variable]
        while waiting:  # Around `a if b else c`, a value passes through a variable of each branch.
            one = waiting.pop()
            if not isinstance(one, ir.Var):
                found.append(one)
            elif one.name not in seen:
                seen.add(one.name)
                waiting += self._code._definitions.get(one.name, [None])
        return found[0] if len(found) == 1 else None

    def _constant_in(self, variable: Any) -> Any:
        return self._constant_of(self._definition(variable))

    def _constant_of(self, value: Any) -> Any:
        """The value of a constant, a global or a module's attribute, or else `_UNKNOWN`."""
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return value.value
        if _kind_of(value) == "getattr":
            owner = self._constant_of(self._definition(value.value))
            if isinstance(owner, ModuleType):
                return getattr(owner, value.attr, _UNKNOWN)
        return _UNKNOWN

    def _apply(self, rule: Any, *options: Any, on: list[Any], starred: Any = None) -> Any:
        """Add a call of the rule to the block, and return the variable that has its result."""
        key = self._key
        place = (key, self._loc.line - FUNCTIONS[key].co_firstlineno) if key else ()
        operation = Operation(rule, *options, place=place)
        function = self._assign(ir.Global("operation", operation, self._loc))
        return self._assign(ir.Expr.call(function, [function, *on], (), self._loc, starred))

    def _assign(self, value: Any) -> Any:
        variable = self._scope.make_temp(self._loc)
        self._body.append(ir.Assign(value, variable, self._loc))
        return variable


def _kind_of(value: Any) -> str | None:
    """Numba's name for an expression, such as "call". None for anything else."""
    return value.op if isinstance(value, ir.Expr) else None


def _maybe_unassigned(code: Any) -> list[str]:
    """The variables that some path from the function's start reads before it sets them."""
    uses = analysis.compute_use_defs(code.blocks)
    needed, has_grown = uses.usemap, True  # at the start of each block
    while has_grown:
        has_grown = False
        for label, block in code.blocks.items():
            for following in block.terminator.get_targets():
                more = needed[following] - uses.defmap[label] - needed[label]
                needed[label] |= more
                has_grown = has_grown or bool(more)
    # From Python 3.12 on, a comprehension saves and restores its variable, set or not.
    steps = dis.get_instructions(code.func_id.code)
    saved = {step.argval for step in steps if step.opname == "LOAD_FAST_AND_CLEAR"}
    names = sorted(needed[min(code.blocks)])
    return [name for name in names if "$" not in name and name.partition(".")[0] not in saved]


def _read_by(statement: Any) -> list[Any]:
    if not isinstance(statement, ir.Assign):
        return list(statement.list_vars())
    if isinstance(statement.value, ir.Var):
        return [statement.value]
    return list(statement.value.list_vars()) if isinstance(statement.value, ir.Expr) else []


def _calls_in(statements: list[Any]) -> list[Any]:
    assigned = [statement.value for statement in statements if isinstance(statement, ir.Assign)]
    return [value for value in assigned if _kind_of(value) == "call"]


def _require_assigned(emitter: Emitter, name: str, flag: Value) -> None:
    cause = f"the local variable {name!r} has no value yet"
    is_assigned = values.as_bool(emitter, flag)
    emitter.fail_if(emitter.builder.not_(is_assigned.llvm), cause, UnboundLocalError)
