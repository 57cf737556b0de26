"""What a checkpoint keeps of the user's hooks, and how a resumed run gives it back to them."""

import copy
import inspect
import json
import pickle
import warnings
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from surefoot.core.plain_data import from_json, storable_copies, to_json
from surefoot.envs.calls import EnvCall
from surefoot.policy.container import StoredData, json_tensor
from surefoot.training import hooks

E = TypeVar("E", bound=hooks.Event)


class HookState(NamedTuple):
    """One hook between two updates. A checkpoint has its fields by these names."""

    name: str  # of its class
    source: str | None  # as in file.py:Class, if it was given so
    attributes: dict[str, Any]  # copies of those that have changed since `on_start`
    unsaved: list[str]  # the attributes that are not plain data
    made_calls: bool
    start_calls: list[EnvCall]  # from `on_start`, and with no results


def stored_hooks(states: Sequence[HookState] | None) -> StoredData:
    """The hooks' piece of a checkpoint."""
    if states is None:
        return StoredData({}, {})
    entries = [hook._asdict() | {"attributes": to_json(hook.attributes)} for hook in states]
    return StoredData({}, {"hooks": json_tensor(entries)})


def read_hook_states(checkpoint: StoredData) -> list[HookState] | None:
    """The inverse of `stored_hooks`. None if the checkpoint is from before hooks were stored."""
    if "hooks" not in checkpoint.tensors:
        return None
    states = []
    for entry in json.loads(checkpoint.tensors["hooks"].tobytes()):
        entry["attributes"] = dict(from_json(entry["attributes"]))
        entry["start_calls"] = [EnvCall(*call) for call in entry["start_calls"]]
        states.append(HookState(**entry))
    return states


class TrackedHook(hooks.Hook):
    """Passes each event on to a user's hook, and notes that hook's calls and what changes in it.

    An attribute that never changes is a setting. It is not saved, so a resume may give another.
    """

    def __init__(self, hook: hooks.Hook, source: str | None = None) -> None:
        self._hook = hook
        self.first_state = HookState(type(hook).__name__, source, {}, [], False, [])
        self._at_start: dict[str, bytes] = {}  # pickled, since arrays do not compare with ==
        self._changed: set[str] = set()
        self._unsavable: set[str] = set()  # containers, which would be slow to try every time
        self._made_calls = False
        self._start_calls: list[EnvCall] = []
        self._starting: hooks.StartEvent | None = None  # during `on_start`

    def continue_from(self, earlier: HookState) -> None:
        """Have the hook take this state when the run starts."""
        self.first_state = earlier._replace(source=self.first_state.source)
        self._changed = set(earlier.attributes)
        self._made_calls = earlier.made_calls
        self._start_calls = list(earlier.start_calls)

    def state(self) -> HookState:
        """A copy of the state as it is now."""
        data = _data_of(self._hook)
        copies = storable_copies({name: data[name] for name in data if name not in self._unsavable})
        for name in copies.keys() - self._changed:
            if pickle.dumps(copies[name]) != self._at_start.get(name):
                self._changed.add(name)
        attributes = {name: value for name, value in copies.items() if name in self._changed}
        unsaved = [name for name in data if name not in copies]
        self._unsavable |= {name for name in unsaved if isinstance(data[name], list | dict | set)}
        first, calls = self.first_state, list(self._start_calls)
        return HookState(first.name, first.source, attributes, unsaved, self._made_calls, calls)

    def on_start(self, event: hooks.StartEvent) -> None:
        first = self.first_state
        if first.made_calls and first.unsaved:
            warnings.warn(
                f"The hook {first.name} could not be saved whole, because these are not plain "
                f"data: {', '.join(first.unsaved)}. If they had changed, the run will differ "
                "from an unbroken one.",
                stacklevel=1,
            )
        self._restore_attributes()
        self._starting = event
        self._hook.on_start(self._through_this(event))
        self._starting = None
        self._restore_attributes()  # which `on_start` may have given their first values
        copies = storable_copies(_data_of(self._hook))
        self._at_start = {name: pickle.dumps(value) for name, value in copies.items()}

    def on_rollout(self, event: hooks.RolloutEvent) -> None:
        self._hook.on_rollout(self._through_this(event))

    def on_update(self, event: hooks.UpdateEvent) -> None:
        self._hook.on_update(self._through_this(event))

    def on_evaluation(self, event: hooks.EvaluationEvent) -> None:
        self._hook.on_evaluation(self._through_this(event))

    def on_end(self, event: hooks.EndEvent) -> None:
        self._hook.on_end(self._through_this(event))

    def _call(self, run: hooks.RunControls, call: EnvCall) -> list[Any]:
        """`Event.call`. To set up the environments a second time would undo the later calls."""
        if self._starting and call in self.first_state.start_calls:
            return [None] * self._starting.settings["n_envs"]
        self._made_calls = True
        results = run.call(call)
        is_first_start = self._starting is not None and not self.first_state.made_calls
        if is_first_start and all(result is None for result in results):
            self._start_calls.append(call)
        return results

    def _through_this(self, event: E) -> E:
        """The event, with its calls passing through this object."""
        return replace(event, _run=event._run._replace(call=partial(self._call, event._run)))

    def _restore_attributes(self) -> None:
        """A container is filled in place, since other code may hold it too."""
        present = _data_of(self._hook)
        for name, value in copy.deepcopy(self.first_state.attributes).items():
            old = present.get(name)
            if isinstance(old, list | deque) and isinstance(old, type(value)):
                old.clear()
                old.extend(value)
            elif isinstance(old, set) and isinstance(value, set):
                old.clear()
                old.update(value)
            elif isinstance(old, dict) and isinstance(value, dict):
                _refill(old, value)
            else:
                object.__setattr__(self._hook, name, value)


def _refill(old: dict[Any, Any], stored: dict[Any, Any]) -> None:
    """Stored dicts are plain, so one inside takes the class that `old` has or makes for its key."""
    makes_values = isinstance(old, defaultdict) and old.default_factory is not None
    for key, item in stored.items():
        if isinstance(item, dict) and (key in old or makes_values) and isinstance(old[key], dict):
            stored[key] = copy.copy(old[key])
            _refill(stored[key], item)
    old.clear()
    old.update(stored)


def _data_of(hook: hooks.Hook) -> dict[str, Any]:
    """Its attributes that are not code. Those of its class count, since a list there may grow."""
    named: dict[str, Any] = {}
    for owner in (*reversed(type(hook).__mro__), hook):
        named |= vars(owner)
    slots = [name for name, value in named.items() if inspect.ismemberdescriptor(value)]
    named |= {name: getattr(hook, name) for name in slots if hasattr(hook, name)}
    return {
        name: value
        for name, value in named.items()
        if not (name.startswith(("__", "_abc_")) or _is_code(value))
    }


def _is_code(value: object) -> bool:
    return callable(value) or inspect.isroutine(value) or inspect.isdatadescriptor(value)


def continue_hooks(given: Sequence[TrackedHook], stored: Sequence[HookState]) -> list[HookState]:
    """Give each hook the first state left of its class's name. Returns the states left over."""
    left = list(stored)
    for hook in given:
        if state := next((one for one in left if one.name == hook.first_state.name), None):
            hook.continue_from(state)
            left.remove(state)
    return left
