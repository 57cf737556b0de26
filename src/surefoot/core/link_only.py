"""Compiling a function that only other compiled functions call. It uses Numba's private names.

Numba links all that a function calls into it, optimises the whole and makes machine code of it. So
a function that lies ten calls deep is compiled ten times. Here, only the outermost one is.
"""

from typing import Any

from llvmlite import binding
from numba.core import codegen, compiler


class LinkOnlyLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Keeps its LLVM IR for callers to link, and makes machine code of nothing."""

    _final_module: Any

    def _optimize_final_module(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # which keeps a copy
        # Numba stores a pointer in the function's environment, so that must have an address.
        text = str(self._codegen._create_empty_module(self.name))
        for variable in self._final_module.global_variables:
            if variable.name.startswith("_ZN08NumbaEnv"):
                text += f'\n@"{variable.name}" = common global ptr null'
        self._final_module = binding.parse_assembly(text)


class LinkOnlyCompiler(compiler.Compiler):  # type: ignore[misc]
    """Numba's usual pipeline, into such a library."""

    def __init__(self, typing_context: Any, context: Any, library: Any, *others: Any) -> None:
        library = library or LinkOnlyLibrary(context.codegen(), "inner")
        super().__init__(typing_context, context, library, *others)
