"""Finding the dicts that a function builds as an observation or a mask, in Numba's IR of it.

They are those that it returns, if it is `observe` or `action_masks`, or if they have a key of the
environment's spaces. Each becomes a `FixedDict`. Any other dict stays Numba's, which can grow.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from numba.core import ir

from surefoot.envs.compiled.language.dicts import Key


class EntryAssignment(NamedTuple):
    """`target[key] = value`, where the two others are variables."""

    target: Any
    key: str
    value: Any


class ReturnedDicts:
    """`constant_in` gives a variable's value, if that is known when compiling.

    `displays` has the variables in each `{...}` and `dict(...)`, by the id of that expression.
    `assignments` has each statement that adds an entry, by its id.
    """

    def __init__(
        self, code: Any, constant_in: Callable[[Any], Any], space_keys: Collection[Key]
    ) -> None:
        self._definitions, self._constant_in = code._definitions, constant_in
        self._statements = [statement for block in code.blocks.values() for statement in block.body]
        self.displays: dict[int, dict[Key, Any]] = {}
        self.assignments: dict[int, EntryAssignment] = {}
        self._returned: set[str] = set()  # the names of variables
        for statement in self._statements:
            if isinstance(statement, ir.Return):
                self._follow(statement.value)

        keys = {key for entries in self.displays.values() for key in entries}
        keys |= {assignment.key for assignment in self.assignments.values()}
        is_method = code.func_id.func.__name__ in ("observe", "action_masks")
        if not is_method and keys.isdisjoint(space_keys):
            self.displays, self.assignments = {}, {}

    def _follow(self, value: Any) -> None:
        """Note all that a returned value is made of."""
        if isinstance(value, ir.Var):
            if value.name not in self._returned:
                self._returned.add(value.name)
                for definition in self._definitions.get(value.name, []):
                    self._follow(definition)
                self._follow_assignments(value)
        elif _is_expression(value, "cast"):
            self._follow(value.value)
        elif _is_expression(value, "build_tuple"):
            for item in value.items:
                self._follow(item)
        elif (entries := self._entries_in(value)) is not None:
            self.displays[id(value)] = entries
            for item in entries.values():
                self._follow(item)

    def _follow_assignments(self, variable: Any) -> None:
        if not self._is_sole_owner(variable):
            return
        for statement in self._statements:
            assignment = self._as_assignment(statement)
            if assignment and assignment.target.name == variable.name:
                self.assignments[id(statement)] = assignment
                self._follow(assignment.value)

    def _entries_in(self, value: Any) -> dict[Key, Any] | None:
        """Those of a new dict, if its keys are constants."""
        if _is_expression(value, "build_map"):
            entries = [(self._constant_in(key), item) for key, item in value.items]
            return dict(entries) if all(type(key) in (str, int) for key, _ in entries) else None
        if _is_expression(value, "call") and self._constant_in(value.func) is dict:
            return None if value.args or value.vararg or value.varkwarg else dict(value.kws)
        return None

    def _as_assignment(self, statement: Any) -> EntryAssignment | None:
        if isinstance(statement, ir.SetItem):
            target, key, value = statement.target, statement.index, statement.value
        elif isinstance(statement, ir.StaticSetItem):
            target, key, value = statement.target, statement.index_var, statement.value
        elif isinstance(statement, ir.Assign) and _is_expression(call := statement.value, "call"):
            method = self._definitions.get(call.func.name, [None])[0]
            # This is how Python builds a dict of 16 or 17 entries.
            if not (_is_expression(method, "getattr") and method.attr == "__setitem__"):
                return None
            target, (key, value) = method.value, call.args
        else:
            return None
        constant = self._constant_in(key)
        return EntryAssignment(target, constant, value) if type(constant) is str else None

    def _is_sole_owner(self, variable: Any) -> bool:
        """Whether nothing else holds the variable's dict, so that a new one can take its place."""
        if variable.is_temp:
            return True
        for definition in self._definitions.get(variable.name, []):
            is_new = _is_expression(definition, "build_map", "call")
            if not (is_new or (isinstance(definition, ir.Var) and definition.is_temp)):
                return False
        for statement in self._statements:
            value = getattr(statement, "value", None)
            if not _is_expression(value, "getitem", "static_getitem", "cast"):
                passed_on = value.list_vars() if isinstance(value, ir.Expr) else [value]
                if any(getattr(one, "name", None) == variable.name for one in passed_on):
                    return False
        return True


def _is_expression(value: Any, *operations: str) -> bool:
    return isinstance(value, ir.Expr) and value.op in operations
