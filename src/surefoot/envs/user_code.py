"""Code that a user names: a file, as in arm.py:Arm, or a package in the working folder."""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from surefoot.core.errors import EnvError, suggestion
from surefoot.core.files import as_path
from surefoot.envs.checks import FAILURES, users_lines
from surefoot.envs.own_imports import ProjectImports, is_library


class SourceFile(NamedTuple):
    """A file as it was when the run began. An edit during the run then reaches no worker."""

    path: str  # absolute
    source: bytes
    package: str = ""  # the one that it is in, if it imports from that


_modules: dict[SourceFile, ModuleType] = {}
_registered: dict[SourceFile, dict[str, Any]] = {}  # the Gymnasium ids of each file
_projects: dict[tuple[str, ...], ProjectImports] = {}  # by their folders
_copies: dict[str, str] = {}  # on this node, of another machine's folders


class UserCode(NamedTuple):
    """What an environment's name and its wrappers refer to."""

    files: Mapping[str, SourceFile] = {}  # by the path as it was typed
    folders: tuple[str, ...] = ()  # where Python has to look for modules

    def own_imports(self) -> AbstractContextManager[None]:
        """Within this, `import params` finds the params.py in these folders, and no other's."""
        return _project_in(self.folders).preferred() if self.folders else nullcontext()

    def module(self, name: str) -> ModuleType:
        """One of the files, or else an imported module."""
        with self.own_imports():
            if name not in self.files:
                return importlib.import_module(name)
            file = self.files[name]
            if file not in _modules:
                before = dict(gym.registry)
                _modules[file] = _run_file(file)
                specs = gym.registry.items()
                _registered[file] = {id_: s for id_, s in specs if before.get(id_) is not s}
            gym.registry.update(_registered[file])  # Another project may have taken an id since.
            return _modules[file]

    def run_files(self) -> None:
        """Run each file, unless this process has done so."""
        for name in self.files:
            self.module(name)

    def with_imports(self) -> dict[str, bytes]:
        """The files by their paths, and the modules that have been imported from the folders."""
        sources = {}
        with self.own_imports():
            modules = dict(sys.modules)
        for name, module in modules.items():
            file, top = str(getattr(module, "__dict__", {}).get("__file__")), name.partition(".")[0]
            for base in (str(Path(folder, top)) for folder in self.folders):
                is_there = file == f"{base}.py" or file.startswith(base + os.sep)
                if is_there and Path(file).is_file():
                    sources[file] = Path(file).read_bytes()
        return sources | {file.path: file.source for file in self.files.values()}


def find_code(modules: Iterable[str]) -> UserCode:
    """Read these .py files, and see whether the other modules need the working folder."""
    files = {}
    folders: list[str] = []
    importlib.invalidate_caches()  # A package may have been written a moment ago.
    for name in modules:
        if name.endswith(".py"):
            files[name] = _read_file(name)
            folders += map(str, _folders_of(files[name]))
        elif importlib.machinery.PathFinder.find_spec(name.partition(".")[0], [str(Path.cwd())]):
            folders.append(str(Path.cwd()))
    code = UserCode(files, tuple(dict.fromkeys(folders)))
    _project_in(code.folders).look_again()
    return code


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
    folders: Sequence[str], sources: Mapping[str, bytes], stack: ExitStack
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
    for folder, copy in zip(folders, copies, strict=True):
        copy.mkdir(parents=True, exist_ok=True)
        _copies[folder] = str(copy)
        stack.callback(_copies.pop, folder, None)
    return list(map(str, copies))


def _project_in(folders: Iterable[str]) -> ProjectImports:
    here = tuple(_copies.get(folder, folder) for folder in folders)
    if here not in _projects:
        _projects[here] = ProjectImports(here)
    return _projects[here]


def _read_file(name: str) -> SourceFile:
    path = Path(os.path.normpath(as_path("A file", name)))
    try:
        source = path.read_bytes()
    except OSError as error:
        raise EnvError(
            f"Cannot read {path}: {error.strerror}. Give the file's path, absolute or from the "
            "working folder."
        ) from error
    package = path.parts[-1 - _package_depth(path, source) : -1]
    return SourceFile(str(path), source, ".".join(package))


def _package_depth(path: Path, source: bytes) -> int:
    """How many of the folders around a file make up the package that it imports from."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Running it will say so.
        return 0
    depth, names = 0, []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level:
            depth = max(depth, node.level)
        elif isinstance(node, ast.ImportFrom):
            names.append(str(node.module))

    folders = list(path.parents)[:-1]
    for name in {name.partition(".")[0] for name in names}:
        named = [folder for folder in folders if folder.name == name]
        if named and _is_meant_as_package(named[0], path):
            depth = max(depth, folders.index(named[0]) + 1)
    while 0 < depth < len(folders) and (folders[depth] / "__init__.py").is_file():
        depth += 1
    return min(depth, len(folders))


def _is_meant_as_package(folder: Path, file: Path) -> bool:
    """Whether an import of the folder's name means it, and not another module of that name."""
    known = importlib.util.find_spec(folder.name)
    if known and is_library(known):
        return False
    if (folder / "__init__.py").is_file():
        return True
    # It may be a repository that has the name of the package in it.
    places = [str(file.parent), str(Path.cwd())]
    nearby = importlib.machinery.PathFinder.find_spec(folder.name, places)
    has_module = any(spec and spec.has_location for spec in (known, nearby))
    return not (has_module or (file.parent / folder.name).is_dir())


def _folders_of(file: SourceFile) -> list[Path]:
    """Where its imports are: around its package, beside it, and in a working folder above it."""
    parents = Path(file.path).parents
    working = [Path.cwd()] if Path.cwd() in parents else []
    if file.package:
        return [parents[len(file.package.split("."))], *working, parents[0]]
    # Its siblings may import from a package around it, though it does not.
    outside = [folder for folder in parents if not (folder / "__init__.py").is_file()]
    return [parents[0], *outside[:1], *working]


def _run_file(file: SourceFile) -> ModuleType:
    try:
        return _import_package_of(file) or _run_source(file)
    except FAILURES as error:
        raise EnvError(
            f"Running {file.path} raised {type(error).__name__}: {error}{users_lines(error)}"
        ) from error


def _import_package_of(file: SourceFile) -> ModuleType | None:
    """Returns the file's own module, if its package has imported that from the same source."""
    if not file.package:
        return None
    top = importlib.util.find_spec(file.package.partition(".")[0])
    if top and is_library(top) and not _is_within(file, top):
        raise ImportError(
            f"its package has the name of the library {top.name}. Rename that folder, or name the "
            "installed package, as in package.module:Class."
        )
    name = _import_name(file)
    was_imported = name in sys.modules  # perhaps before an edit
    importlib.import_module(file.package)
    module = None if was_imported else sys.modules.get(name)
    if module and Path(str(module.__file__)).read_bytes() == file.source:
        return module
    return None


def _is_within(file: SourceFile, package: importlib.machinery.ModuleSpec) -> bool:
    return any(map(Path(file.path).is_relative_to, package.submodule_search_locations or ()))


def _run_source(file: SourceFile) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_module_name(file), file.path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[module.__name__] = module  # Dataclasses and pickle look it up there.
    try:
        exec(compile(file.source, file.path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[module.__name__]
        raise
    if file.package and module.__name__ == _import_name(file):
        setattr(sys.modules[file.package], Path(file.path).stem, module)  # as `import` does
    return module


def _import_name(file: SourceFile) -> str:
    stem = Path(file.path).stem
    if file.package and stem == "__init__":
        return file.package
    return f"{file.package}.{stem}" if file.package else stem


def _module_name(file: SourceFile) -> str:
    """The name that `import` would give it, unless that belongs to another module."""
    name = _import_name(file)
    if Path(file.path).stem.isidentifier() and name not in sys.modules:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin == file.path or file.package:
            return name
    name = "surefoot_file_" + hashlib.sha256(os.fsencode(file.path)).hexdigest()[:12]
    return f"{file.package}.{name}" if file.package else name
