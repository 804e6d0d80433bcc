# mypy: ignore-errors
"""Numba's cache of machine code, made safe to lose and aware of what kernels are built from."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from numba.core.caching import FunctionCache

# Numba watches only the file that defines a kernel.
_SHARED_SOURCES = ("compiled.py", "lanes.py", "lanes_llvm.py")
_NOT_KEPT = (
    "tandemfit cannot keep its compiled loops on disk, so every process compiles them again. Set "
    "NUMBA_CACHE_DIR to a folder that can be written."
)


def keep_on_disk(dispatcher: Any, say: Callable[[str], None]) -> None:
    """As ``cache=True``, but whatever is wrong with the cache costs only a compilation."""
    try:
        dispatcher._cache = _Cache(dispatcher.py_func, say)
    except RuntimeError:  # no folder can be written
        say(_NOT_KEPT)


def lacks(function: Callable[..., Any]) -> bool:
    """False too where there is no cache, or a damaged one."""
    with suppress(Exception):
        keys = FunctionCache(function)._cache_file._load_index()
        return not any(key[-1] == _shared_digest() for key in keys)
    return False


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any], say: Callable[[str], None]) -> None:
        super().__init__(function)
        self._say = say

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return (*super()._index_key(signature, codegen), _shared_digest())

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:  # a full disk, or a damaged index that could not be replaced
            self._say(_NOT_KEPT)


@cache
def _shared_digest() -> str:
    folder = files(__package__)
    return hashlib.sha256(b"".join((folder / n).read_bytes() for n in _SHARED_SOURCES)).hexdigest()
