"""Many small matrix jobs on a thread pool, with BLAS held to one thread."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")


class _BlasHold:
    """BLAS's thread count is global, so overlapping holders share one limit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limit = ExitStack()
        self._threads = 1

    @contextmanager
    def __call__(self) -> Iterator[int]:
        """Hold BLAS to one thread, and yield the number of threads that it had cores for."""
        with self._lock:
            if not self._holders:
                counts = [library.num_threads for library in _blas().lib_controllers]
                self._threads = min([cores(), *(counts or _stated_limits())])
                self._limit.enter_context(_blas().limit(limits=1))
            self._holders += 1
        try:
            yield self._threads
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.close()


one_blas_thread = _BlasHold()
_worker = threading.local()
"""Its ``pool`` is the size of the one whose jobs this thread shares, if any."""


@cache
def cores() -> int:
    """Those that this process may use, given its affinity and a container's CPU quota."""
    import joblib

    return joblib.cpu_count()


def _stated_limits() -> list[int]:
    """For a BLAS that cannot be asked, like Apple's."""
    limits = (os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"))
    return [max(int(limit), 1) for limit in limits if limit.isdecimal()]


def _blas() -> ThreadpoolController:
    return _libraries("scipy.linalg" in sys.modules)


@cache
def _libraries(with_scipy: bool) -> ThreadpoolController:
    """SciPy brings a BLAS of its own, which cannot be found until it is imported."""
    return ThreadpoolController().select(user_api="blas")


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    # Keyed by process, because a forked child inherits the pool but not its threads.
    return ThreadPoolExecutor(threads, "tandemfit", partial(setattr, _worker, "pool", threads))


def parallel_map(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Yield ``function(item)`` in order, on as many threads as BLAS is allowed.

    A lone item keeps BLAS's own threads.
    """
    if len(items) < 2:
        yield from map(function, items)
        return
    with one_blas_thread() as threads:
        if threads == 1:
            yield from map(function, items)
        elif pool := getattr(_worker, "pool", 0):
            yield from _with_any_help(function, items, pool)
        else:
            yield from _pool(threads, os.getpid()).map(function, items)


def beside(other: Callable[[], Item], own: Callable[[], Result]) -> tuple[Item, Result]:
    """Both results. ``own`` runs in this thread, so it may read, report and be interrupted."""
    with one_blas_thread() as threads:
        if threads == 1 or getattr(_worker, "pool", 0) > 0:
            return other(), own()
        future, _worker.pool = _pool(threads - 1, os.getpid()).submit(other), threads - 1
        try:
            result = own()
        finally:
            _worker.pool, is_left = 0, future.cancel()
        return other() if is_left else future.result(), result


def _with_any_help(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> list[Result]:
    """A job must not wait for a free thread. It works through its items, and idle ones join."""
    results: list[Any] = [None] * len(items)
    waiting = deque(partial(_store, results, i, function, item) for i, item in enumerate(items))
    helpers = [_pool(threads, os.getpid()).submit(_drain, waiting) for _ in range(threads)]
    try:
        _drain(waiting)
    finally:
        waiting.clear()
        begun = wait([helper for helper in helpers if not helper.cancel()]).done
    for helper in begun:
        helper.result()
    return results


def _store(results: list[Result], i: int, function: Callable[[Item], Result], item: Item) -> None:
    results[i] = function(item)


def _drain(waiting: deque[Any]) -> None:
    while True:
        try:
            job = waiting.popleft()
        except IndexError:
            return
        job()


def parallel_each(function: Callable[[Item], object], items: Sequence[Item]) -> None:
    """As ``parallel_map``, for jobs that write their results in place."""
    for _ in parallel_map(function, items) if len(items) > 1 else map(function, items):
        pass
