"""Loops that Numba compiles on first use and keeps on disk.

    @kernel
    def add_rows(values: Matrix, codes: Codes, sums: Out[Matrix]) -> None: ...

A kernel has one signature, read from its annotations, so it is compiled once whatever it is given:
inputs are converted, and arrays marked ``Out`` must already be right. It releases the GIL and
starts no threads, so it runs alike on a thread pool, in a forked child or on a Dask worker.

Nothing checks an index. Plain loops over arrays that the caller made compile in a fraction of the
time that array expressions take. Beside this file and the lanes, the cache sees only the kernel's
own file, so the subroutines and constants that it uses belong there. Numba itself is imported by
the first call.
"""

import gc
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial, update_wrapper
from operator import call
from typing import Annotated, Any, Generic, ParamSpec, TypeVar, get_args, get_type_hints

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Array = TypeVar("Array")

# Sums may be reordered and fused, which vectorises them. NaN and infinity keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}, "no_cfunc_wrapper": True}
_MOST_INTERPRETED = 100_000
"""Steps of a few microseconds each."""


@dataclass(frozen=True)
class _Shape:
    dtype: type
    ndim: int
    layout: str = "C"


Vector = Annotated[Floats, _Shape(np.float64, 1)]
Matrix = Annotated[Floats, _Shape(np.float64, 2)]
Stack = Annotated[Floats, _Shape(np.float64, 3)]
Strided = Annotated[Floats, _Shape(np.float64, 2, "A")]
"""A matrix in any layout, such as the user's own, which is read where it lies."""
Codes = Annotated[Ints, _Shape(np.intp, 1)]
CodeMatrix = Annotated[Ints, _Shape(np.intp, 2)]
Slots = Annotated[NDArray[np.uint32], _Shape(np.uint32, 1)]
Bytes = Annotated[NDArray[np.uint8], _Shape(np.uint8, 1)]
ByteMatrix = Annotated[NDArray[np.uint8], _Shape(np.uint8, 2)]
Flags = Annotated[Bools, _Shape(np.bool_, 1)]
Out = Annotated[Array, "written"]


class Kernel(Generic[Arguments, Result]):
    """A function that runs as machine code. Its arguments are positional."""

    __qualname__: str
    _interpreted = 0

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self.function = function
        update_wrapper(self, function)

    def __call__(self, *args: Arguments.args, **_: Arguments.kwargs) -> Result:
        compiled, converters = self._loaded
        return compiled(*map(call, converters, args))

    def __reduce__(self) -> str:
        return self.__qualname__

    @property
    def would_be_stored(self) -> bool:
        """Whether there is a cache on disk, and it lacks this kernel."""
        _numba()
        from tandemfit._engine.kernel_cache import lacks

        return lacks(self.function)

    def for_steps(self, n_steps: int) -> Callable[Arguments, Result]:
        """The plain function, while all such calls together take less time than loading Numba.

        That spares a process which only predicts a few rows. The last digits may differ.
        """
        Kernel._interpreted += n_steps
        waits = Kernel._interpreted < _MOST_INTERPRETED and "numba" not in sys.modules
        return self.function if waits else self

    @property
    def is_loaded(self) -> bool:
        return "_loaded" in vars(self)

    def load(self) -> None:
        """From the cache, or else by compiling it."""
        _ = self._loaded

    @cached_property
    def _loaded(self) -> tuple[Any, tuple[Callable[[Any], Any], ...]]:
        hints = get_type_hints(self.function, include_extras=True)
        del hints["return"]
        signature, converters = zip(*map(_argument, hints.values()), strict=True)
        compiled = _numba().njit(nogil=True, **_OPTIONS)(self.function)
        from tandemfit._engine.kernel_cache import keep_on_disk

        keep_on_disk(compiled, _say)
        with _without_collections():
            compiled.compile(signature)
        compiled.disable_compile()
        return compiled, converters


class Subroutine(Generic[Arguments, Result]):
    """A function that kernels in the same file call. It is compiled into them."""

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        self.function = function
        update_wrapper(self, function)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self.function(*args, **kwargs)

    @cached_property
    def _numba_type_(self) -> Any:
        self._compiled = _numba().njit(no_cpython_wrapper=True, **_OPTIONS)(self.function)
        return _numba().typeof(self._compiled)


kernel, subroutine = Kernel, Subroutine


@contextmanager
def _without_collections() -> Iterator[None]:
    """The compiler's many small objects would set off searches through all that is imported."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _argument(hint: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The Numba type of an annotation, and how a value is made to have it."""
    numba = _numba()
    if hint in (float, int, bool):
        return numba.typeof(hint()), hint
    _, shape, *written = get_args(hint)
    dtype = numba.from_dtype(np.dtype(shape.dtype))
    kind = numba.types.Array(dtype, shape.ndim, shape.layout, readonly=not written, aligned=False)
    if written:
        return kind, np.asarray
    return kind, partial(np.asarray, dtype=shape.dtype, order="C" if shape.layout == "C" else "K")


@cache
def _numba() -> Any:
    import numba
    from numba.core import event

    from tandemfit._engine import lanes_llvm  # noqa: F401

    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise TandemfitError("tandemfit's inner loops run only compiled. Unset NUMBA_DISABLE_JIT.")

    class Announcer(event.Listener):
        def on_start(self, started: Any) -> None:
            if started.data["dispatcher"].py_func.__module__.startswith("tandemfit."):
                _say("tandemfit is compiling its inner loops, which takes some seconds, once.")

        def on_end(self, _: Any) -> None:
            pass

    event.register("numba:compile", Announcer())  # type: ignore[no-untyped-call]
    return numba


@cache
def _say(message: str) -> None:
    """To standard error, unless logging is set up. A warning could be turned into an error."""
    logging.getLogger("tandemfit").warning(message)
