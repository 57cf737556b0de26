"""The way to a `CompiledEnv`'s machine code. Numba's private names are needed only beyond it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba

from surefoot.core.errors import EnvError
from surefoot.envs.compiled.base import CompiledEnv
from surefoot.envs.compiled.record import RecordLayout
from surefoot.envs.compiled.twins.base import NotCompiled


class EntryPoint(NamedTuple):
    """The compiled code of one class. `intrinsics.py` describes its arguments."""

    call: Callable[[int, int, int], tuple[float, bool, bool, bool]]
    address: int
    layout: RecordLayout
    dispatcher: Any  # which owns the machine code
    attributes: frozenset[str]  # those that the code may read
    frozen: dict[str, Any]  # those whose values are part of the code


def entry_point_of(env: CompiledEnv, *, is_twin: bool = False) -> EntryPoint:
    """The code for this instance, from the cache unless anything that it uses has changed."""
    try:
        from surefoot.envs.compiled.compiler import compile_class
    except (ImportError, AttributeError) as error:
        raise NotCompiled(f"Numba {numba.__version__} lacks what that needs ({error})") from error
    try:
        return EntryPoint(*compile_class(env, is_twin=is_twin))
    except EnvError as error:
        if is_twin:  # The user has no line to mend.
            raise NotCompiled(f"Numba {numba.__version__} cannot compile its twin") from error
        raise
