"""Letting a user's file import the modules beside it, whatever else has their names.

Python keeps one module for each name. So after a/env.py has imported its params.py, b/env.py would
get that one too. Here, the names that clash are swapped while a project's code runs.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any


class ProjectImports:
    """The imports of the code in some folders. As a finder, it serves the names that clash."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = list(folders)
        self._clashes: dict[str, list[str]] = {}  # where the project's module of each name is
        self._modules: dict[str, ModuleType] = {}  # those that it has imported under such names
        self._path: list[str] = []  # `sys.path`, when the clashes were found

    def look_again(self) -> None:
        """Files may have been written, and modules imported, since the clashes were found."""
        self._path = []

    @contextmanager
    def preferred(self) -> Iterator[None]:
        """Within this, the project's modules replace those of any other, but never a library."""
        sys.path += [folder for folder in self._folders if folder not in sys.path]
        if self._path != sys.path:
            self._find_clashes()
        names = {
            name
            for name, places in self._clashes.items()
            if _places_of(getattr(sys.modules.get(name), "__spec__", None)) != places
        }
        others = _take_modules(names)
        for name, module in self._modules.items():
            if _top(name) in names:
                sys.modules[name] = module
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._modules |= _take_modules(names)
            sys.modules.update(others)

    def find_spec(self, name: str, *_arguments: Any, **_keywords: Any) -> ModuleSpec | None:
        return _find(name, self._folders) if name in self._clashes else None

    def _find_clashes(self) -> None:
        self._path = list(sys.path)
        for name in _names_in(self._folders):
            own = _find(name, self._folders)
            loaded = getattr(sys.modules.get(name), "__spec__", None)
            others = [spec for spec in (loaded, _find(name, sys.path)) if spec]
            if own is None or any(map(is_library, others)):
                continue
            # As in Python, a folder with no __init__.py gives way to a module.
            rivals = [spec for spec in others if own.has_location or not spec.has_location]
            if any(_places_of(spec) != _places_of(own) for spec in rivals):
                self._clashes[name] = _places_of(own)


def is_library(spec: ModuleSpec) -> bool:
    """Whether a top-level module is Python's, Surefoot or an installed package."""
    if spec.name in sys.stdlib_module_names or spec.name in ("surefoot", "__main__"):
        return True
    folders = {folder for place in _places_of(spec) for folder in Path(place).parts}
    return bool(folders & {"site-packages", "dist-packages"})


def _names_in(folders: Sequence[str]) -> set[str]:
    names = set()
    for folder in folders:
        with suppress(OSError):
            names |= {entry.name.removesuffix(".py") for entry in Path(folder).iterdir()}
    return {name for name in names if "." not in name}


def _find(name: str, folders: list[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, folders)
    if spec and not spec.has_location:
        # Python's own list for a package with no __init__.py would grow to all of `sys.path`.
        places = (str(Path(folder, name)) for folder in folders)
        spec.submodule_search_locations = list(filter(os.path.isdir, places))
    return spec


def _places_of(spec: ModuleSpec | None) -> list[str]:
    """A module's file, or the folders of a package with no __init__.py."""
    if spec is None:
        return []
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return list(map(os.path.realpath, places))


def _take_modules(names: set[str]) -> dict[str, ModuleType]:
    """Remove these modules and their submodules from `sys.modules`."""
    if not names:
        return {}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in names}


def _top(name: str) -> str:
    return name.partition(".")[0]
