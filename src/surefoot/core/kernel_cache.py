"""A sturdier and quicker form of Numba's cache. It is built on Numba's private names."""

import glob
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import caching
from numba.core.runtime import rtsys


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's cache, where a file that cannot be read or written only costs a compilation."""

    def __init__(self, function: Callable[..., Any], *, quick_load: bool, allocates: bool) -> None:
        super().__init__(function)
        self._allocates = allocates
        self._quick_load = quick_load
        # Looked up here, so that a name that has moved is never taken for a damaged file.
        self._start_allocator = rtsys.initialize
        self._load_quickly = self._load_overload
        self._file_pattern = f"{glob.escape(self._impl.filename_base)}.*"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            if self._quick_load:
                # This skips setting up the whole compiler, at 0.3 s in each process.
                if self._allocates:
                    self._start_allocator(context)
                return self._load_quickly(signature, context)
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise anything.
            self._remove_files()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception as error:
            self._remove_files()  # The index is written first, and may now point at older code.
            _warn_of_no_cache(getattr(error, "strerror", None) or type(error).__name__)

    def _remove_files(self) -> None:
        with suppress(OSError):
            for file in Path(self.cache_path).glob(self._file_pattern):
                file.unlink(missing_ok=True)


@cache  # so that it is said once
def _warn_of_no_cache(cause: str) -> None:
    logging.getLogger("surefoot").warning(
        f"Cannot cache the compiled engine ({cause}), so each process compiles it again. Set "
        "NUMBA_CACHE_DIR to a writable folder with free space."
    )
