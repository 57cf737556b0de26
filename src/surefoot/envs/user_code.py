"""Code that a user names: a file, as in arm.py:Arm, or a package in the working folder."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from surefoot.core.errors import EnvError, suggestion
from surefoot.core.files import as_path
from surefoot.envs.checks import FAILURES, users_lines


class SourceFile(NamedTuple):
    """A file as it was when the run began. An edit during the run then reaches no worker."""

    path: str  # absolute
    source: bytes


_modules: dict[SourceFile, ModuleType] = {}


class UserCode(NamedTuple):
    """What an environment's name and its wrappers refer to."""

    files: Mapping[str, SourceFile] = {}  # by the path as it was typed
    folders: tuple[str, ...] = ()  # where Python has to look for modules

    def module(self, name: str) -> ModuleType:
        """One of the files, or else an imported module."""
        _search_in(self.folders)
        if name not in self.files:
            return importlib.import_module(name)
        if self.files[name] not in _modules:
            _modules[self.files[name]] = _run_file(self.files[name])
        return _modules[self.files[name]]

    def run_files(self) -> None:
        """Run each file, unless this process has done so."""
        _search_in(self.folders)
        for name in self.files:
            self.module(name)

    def with_imports(self) -> dict[str, bytes]:
        """The files by their paths, and the modules that have been imported from the folders."""
        sources = {}
        for name, module in list(sys.modules.items()):
            file, top = str(getattr(module, "__dict__", {}).get("__file__")), name.partition(".")[0]
            for base in (str(Path(folder, top)) for folder in self.folders):
                is_there = file == f"{base}.py" or file.startswith(base + os.sep)
                if is_there and Path(file).is_file():
                    sources[file] = Path(file).read_bytes()
        return sources | dict(self.files.values())


def find_code(modules: Iterable[str]) -> UserCode:
    """Read these .py files, and see whether the other modules need the working folder."""
    files, folders = {}, []
    importlib.invalidate_caches()  # A package may have been written a moment ago.
    for name in modules:
        if name.endswith(".py"):
            files[name] = _read_file(name)
            folders.append(str(Path(files[name].path).parent))
        elif importlib.machinery.PathFinder.find_spec(name.partition(".")[0], [str(Path.cwd())]):
            folders.append(str(Path.cwd()))
    return UserCode(files, tuple(dict.fromkeys(folders)))


def attribute_of(module: ModuleType, name: str, where: str) -> Any:
    """A module's class or function."""
    if callable(found := getattr(module, name, None)):
        return found
    own = [
        key
        for key, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    hint = suggestion(name, own) if own else "Define it at the top level."
    raise EnvError(f"{where} has no class or function {name!r}. {hint}")


def folders_on_this_node(
    folders: Iterable[str], sources: Mapping[str, bytes], stack: ExitStack
) -> list[str]:
    """Another machine's folders, or temporary copies of them if this one has other files there."""
    if all(Path(p).is_file() and Path(p).read_bytes() == own for p, own in sources.items()):
        return list(folders)
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for path, source in sources.items():
        copy = root.joinpath(*Path(path).parts[1:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source)
    copies = [root.joinpath(*Path(folder).parts[1:]) for folder in folders]
    for folder in copies:
        folder.mkdir(parents=True, exist_ok=True)
    return list(map(str, copies))


def _search_in(folders: Iterable[str]) -> None:
    """They come last, so that a file such as random.py there cannot replace a library."""
    sys.path += [folder for folder in folders if folder not in sys.path]


def _read_file(name: str) -> SourceFile:
    path = Path(os.path.normpath(as_path("A file", name)))
    try:
        return SourceFile(str(path), path.read_bytes())
    except OSError as error:
        raise EnvError(
            f"Cannot read {path}: {error.strerror}. Give the file's path, absolute or from the "
            "working folder."
        ) from error


def _run_file(file: SourceFile) -> ModuleType:
    module = ModuleType(_module_name(file))
    module.__file__ = file.path
    sys.modules[module.__name__] = module  # Dataclasses and pickle look it up there.
    try:
        exec(compile(file.source, file.path, "exec", dont_inherit=True), vars(module))
    except FAILURES as error:
        del sys.modules[module.__name__]
        raise EnvError(
            f"Running {file.path} raised {type(error).__name__}: {error}{users_lines(error)}"
        ) from error
    return module


def _module_name(file: SourceFile) -> str:
    """The name that `import` would give it, unless that belongs to another module."""
    stem = Path(file.path).stem
    if stem.isidentifier() and stem not in sys.modules:
        spec = importlib.util.find_spec(stem)
        if spec is None or spec.origin == file.path:
            return stem
    return "surefoot_file_" + hashlib.sha256(os.fsencode(file.path)).hexdigest()[:12]
