"""How functions are compiled and cached."""

import ast
import hashlib
import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

import numba
from numba.core import event

from surefoot.core.errors import SettingError

F = TypeVar("F", bound=Callable[..., Any])


_PACKAGE = Path(__file__).parent.parent

# Full fastmath would let LLVM delete the checks for NaN, so only fused multiply-add is allowed.
# Kernels allocate nothing, so they need no reference counts (`_nrt`).
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}

# A cast for compiled code. Without it, Numba compiles a callee anew for each literal argument.
as_int = cast(Callable[[int], int], numba.intp)


def imported_files(file: Path) -> set[Path]:
    """A source file of ours, and all that it imports from this package, directly or not."""
    found, waiting = set(), [file]
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _direct_imports(path)
    return found


@cache
def _direct_imports(file: Path) -> set[Path]:
    files = set()
    for statement in _import_statements(file.read_text(encoding="utf-8")):
        match statement:
            case ast.Import(names):
                files |= {_file_of(alias.name) for alias in names}
            case ast.ImportFrom(module, names):
                files |= {_file_of(f"{module}.{alias.name}") for alias in names}
    return files


@cache
def _file_of(name: str) -> Path:
    """The file of the module with this dotted name, or of the module that holds the name."""
    path = _PACKAGE.parent.joinpath(*name.split("."))
    for file in (path.with_suffix(".py"), path / "__init__.py"):
        if file.is_file():
            return file
    return _file_of(name.rpartition(".")[0])


def _import_statements(source: str) -> Iterator[ast.stmt]:
    """The imports from this package. Parsing whole files would add 0.2 s to every start."""
    lines = iter(source.splitlines())
    for line in lines:
        if "surefoot" in line and line.lstrip().startswith(("from surefoot", "import surefoot")):
            statement = line.lstrip()
            while statement.count("(") > statement.count(")"):
                statement += "\n" + next(lines)
            yield from ast.parse(statement).body


@cache
def _source_digest(file: str) -> str:
    """Numba notices an edit to a kernel's own file only, but a kernel absorbs what it imports."""
    sources = (path.read_bytes() for path in sorted(imported_files(Path(file))))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:8]


def kernel(function: F) -> F:
    """Compile, at its first call, a function that Python calls. The code is cached on disk.

    A kernel keeps the GIL, so threads that share a policy cannot race on its working memory.
    """
    return _compile_kernel(function, _OPTIONS)


def concurrent_kernel(function: F) -> F:
    """Like `kernel`, but other threads run meanwhile."""
    return _compile_kernel(function, _OPTIONS | {"nogil": True})


def _compile_kernel(function: F, options: dict[str, Any]) -> F:
    if numba.config.DISABLE_JIT:
        return cast(F, _refuse_to_interpret)
    return cast(F, cached(function, options | {"no_cfunc_wrapper": True}))


def cached(
    function: Callable[..., Any], options: dict[str, Any], *, quick_load: bool = True
) -> Any:
    """Numba's dispatcher for a function of ours, with a cache on disk."""
    if numba.config.DISABLE_JIT:
        _refuse_to_interpret()
    function.__qualname__ += f"_{_source_digest(inspect.getfile(function))}"
    dispatcher = numba.njit(**options)(function)
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # No folder is writable: compile in every process instead.
        return dispatcher
    with suppress(ImportError, AttributeError):  # If a private name has moved, Numba's own serves.
        from surefoot.core.kernel_cache import KernelCache

        allocates = options.get("_nrt", True)
        dispatcher._cache = KernelCache(function, quick_load=quick_load, allocates=allocates)
    return dispatcher


def _refuse_to_interpret(*_arguments: Any, **_keywords: Any) -> NoReturn:
    raise SettingError(
        "NUMBA_DISABLE_JIT is set, and Surefoot's kernels run only when compiled. Unset it. To "
        "debug a Numba function of your own, call its py_func."
    )


def inner(function: F) -> F:
    """Compile a function that only other compiled functions call."""
    return _compile_inner(function, _OPTIONS)


def inlined(function: F) -> F:
    """Like `inner`, for a function so short that passing its arguments would outweigh it."""
    return _compile_inner(function, _OPTIONS | {"forceinline": True})


def reduction(function: F) -> F:
    """Like `inner`, but sums may be reordered, which lets them use vector instructions."""
    return _compile_inner(function, _OPTIONS | {"fastmath": {"contract", "reassoc"}})


def _compile_inner(function: F, options: dict[str, Any]) -> F:
    options = options | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    with suppress(ImportError, AttributeError):  # as above
        from surefoot.core.link_only import LinkOnlyCompiler

        options["pipeline_class"] = LinkOnlyCompiler
    return cast(F, numba.njit(**options)(function))


@inner
def clamp(x: Any, low: Any, high: Any) -> Any:
    """x held within [low, high]. NaN stays NaN."""
    x = low if x < low else x
    return high if x > high else x


class _CompilationNotice(event.Listener):  # type: ignore[misc]
    """Explains the pause, once, when a kernel is not in the cache."""

    shown = False

    def on_start(self, compilation: event.Event) -> None:
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        is_engine = module.startswith("surefoot.") and not module.startswith("surefoot.envs.")
        if is_engine and not self.shown:
            self.shown = True
            logging.getLogger("surefoot").warning(
                "Compiling Surefoot's engine for this CPU. It takes some seconds and is cached."
            )

    def on_end(self, compilation: event.Event) -> None:
        """The end needs no notice."""


event.register("numba:compile", _CompilationNotice())
