"""Modules and tensors among `features_extractor_kwargs`, as data.

A module is stored as its class's name, its plain attributes, its tensors and its children. Reading
one runs no constructor, and takes only a class that the program has already loaded.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import nn

from surefoot.core.arrays import Array
from surefoot.core.errors import FileError

_PREFIX = "kwargs."
_TABLES = ("_parameters", "_buffers", "_modules")
_RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
_FUNCTIONS = {name: getattr(nn.functional, name) for name in ("relu", "gelu", "silu", "elu")}
_FUNCTIONS |= {name: getattr(torch, name) for name in ("tanh", "sigmoid")}


class Writer:
    """Turns values into JSON data, and gathers their arrays in `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, Array] = {}
        self._numbers: dict[int, int] = {}  # of the modules and tensors so far, by their ids

    def write(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) in (list, tuple, torch.Size):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [self.write(part) for part in value]}
        if isinstance(value, dict):
            return {"dict": [[self.write(key), self.write(part)] for key, part in value.items()]}
        if isinstance(value, type) and issubclass(value, nn.Module):
            return {"class": [value.__module__, value.__qualname__]}
        if id(value) in self._numbers:
            return {"again": self._numbers[id(value)]}
        if isinstance(value, nn.Module) and not _has_hooks(value):
            return self._write_module(value)
        if _is_plain_array(value):
            return self._write_array(value)
        for name, function in _FUNCTIONS.items():
            if value is function:
                return {"function": name}
        return {"class": ["", getattr(value, "__name__", type(value).__name__)]}

    def _write_module(self, module: nn.Module) -> Any:
        self._numbers[id(module)] = len(self._numbers)
        usual = vars(nn.Module())
        names = [name for name in vars(module) if name in _TABLES or name not in usual]
        names = [name for name in names if name not in _RNN_CACHES]
        return {
            "module": [type(module).__module__, type(module).__qualname__],
            "attributes": {name: self.write(vars(module)[name]) for name in names},
            "not_stored": sorted(module._non_persistent_buffers_set),
        }

    def _write_array(self, value: Any) -> Any:
        key = f"{_PREFIX}{len(self._numbers)}"
        self._numbers[id(value)] = len(self._numbers)
        if isinstance(value, np.ndarray):
            self.tensors[key] = value
            return {"array": key}
        self.tensors[key] = value.detach().cpu().numpy()
        if isinstance(value, nn.Parameter):
            return {"parameter": key, "requires_grad": value.requires_grad}
        return {"tensor": key}


class Reader:
    """The reverse."""

    def __init__(self, tensors: dict[str, Array]) -> None:
        self._tensors = tensors
        self._made: list[Any] = []

    def read(self, data: Any) -> Any:
        match data:
            case {"list": parts}:
                return [self.read(part) for part in parts]
            case {"tuple": parts}:
                return tuple(self.read(part) for part in parts)
            case {"dict": pairs}:
                return {self.read(key): self.read(part) for key, part in pairs}
            case {"class": [module, name]}:
                return find_layer(module, name)
            case {"function": name}:
                return _FUNCTIONS[name]
            case {"again": number}:
                return self._made[number]
            case {"module": [module, name], "attributes": attributes, "not_stored": not_stored}:
                return self._read_module(find_layer(module, name), attributes, not_stored)
            case {"array": key}:
                return self._keep(self._tensors[key].copy())
            case {"tensor": key}:
                return self._keep(torch.tensor(self._tensors[key]))
            case {"parameter": key, "requires_grad": requires_grad}:
                return self._keep(nn.Parameter(torch.tensor(self._tensors[key]), requires_grad))
        return data

    def _read_module(self, cls: Any, attributes: dict[str, Any], not_stored: list[str]) -> Any:
        module = self._keep(object.__new__(cls))
        nn.Module.__init__(module)
        module._non_persistent_buffers_set.update(not_stored)
        for name, data in attributes.items():
            if callable(getattr(cls, name, None)):
                raise ValueError(f"a module's method {name} is replaced")
            vars(module)[name] = self.read(data)
        if isinstance(module, nn.RNNBase):
            module._init_flat_weights()
        return module

    def _keep(self, value: Any) -> Any:
        self._made.append(value)
        return value


def find_layer(module: str, name: str) -> type[nn.Module]:
    """A module's class, which the program must have loaded. Nothing is imported for it."""
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if isinstance(found, type) and issubclass(found, nn.Module):
        # Some of PyTorch's other modules run code that they hold as text.
        is_pytorchs_other = found.__module__.startswith("torch.") and ".nn.modules." not in module
        if not is_pytorchs_other:
            return found
    raise FileError(
        f"The model was built with {name}, and its file holds no code. Define or import that "
        "before you load it, or give load the same policy_kwargs."
    )


def _is_plain_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    is_tensor = type(value) in (torch.Tensor, nn.Parameter)
    return is_tensor and value.layout == torch.strided and value.dtype != torch.bfloat16


def _has_hooks(module: nn.Module) -> bool:
    return any(table for name, table in vars(module).items() if name.endswith("_hooks"))
