"""Dask, as it is: connecting, and merging in a tree. Nothing here imports it until it is used."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from tandemfit._engine.parallel import cores
from tandemfit._errors import TandemfitError
from tandemfit._progress import progress

WORKING = "Working on the cluster"
_LOOPBACK = "127.0.0.1"
_CONNECT_SECONDS = 5
_FAN_IN = 4
_GRAPH_WARNING = "distributed.admin.large-graph-warning-threshold"
_PRE_SPAWN = "distributed.nanny.pre-spawn-environ"


def is_dask(value: object) -> bool:
    """Whether this is a Dask collection."""
    return hasattr(value, "__dask_graph__") and not isinstance(value, type)


def dask_module(name: str = "dask") -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise TandemfitError('This needs Dask: pip install "dask[dataframe,distributed]"') from None


@contextmanager
def connect(address: str | None) -> Iterator[Any]:
    """A client of the scheduler at ``address``; ``"local"`` starts one, and ``None`` gives none."""
    if address is None:
        yield None
        return
    distributed = dask_module("distributed")
    with ExitStack() as stack:
        # A client that fails to connect still leaves itself as Dask's default scheduler.
        config = dask_module("dask").config
        stack.enter_context(config.set(scheduler=config.get("scheduler", None)))
        # The client logs a lost connection with tracebacks, besides raising it.
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        target = stack.enter_context(local_cluster()) if address == "local" else address
        try:
            client = distributed.Client(target, timeout=_CONNECT_SECONDS)
        except (OSError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            raise TandemfitError(
                f"Cannot reach a Dask scheduler at {address} ({reason}). Check the address, which "
                "looks like tcp://host:8786, or give 'local' to use this machine's cores."
            ) from None
        with client:
            try:
                client.wait_for_workers(1, timeout=12 * _CONNECT_SECONDS)
            except TimeoutError:
                raise TandemfitError(f"The Dask scheduler at {address} has no workers.") from None
            try:
                yield client
            except Exception as error:
                if client.status == "running" and not _is_about_connection(error):
                    raise
                raise TandemfitError(
                    f"Lost the Dask scheduler at {address} before the work was done. Check that it "
                    "is still running, and try again."
                ) from error


def _is_about_connection(error: Exception) -> bool:
    lost = getattr(error, "reason", None) == "scheduler-connection-lost"
    return lost or isinstance(error, dask_module("distributed.comm").CommClosedError)


def local_cluster(n_workers: int | None = None) -> Any:
    """Single-threaded worker processes, one per core. Every port is on loopback."""
    distributed, config = dask_module("distributed"), dask_module().config
    # polars reads its limit on import, which may come before a worker applies its own ``env``.
    environment = {**config.get(_PRE_SPAWN), "POLARS_MAX_THREADS": "1"}
    # With Dask's trimming, every temporary array is mapped and zeroed afresh: a third of a fit.
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)
    with _environment_restored(), config.set({_PRE_SPAWN: environment}):
        return distributed.LocalCluster(
            n_workers=n_workers or cores(),
            threads_per_worker=1,
            host=_LOOPBACK,
            dashboard_address=f"{_LOOPBACK}:0",
            worker_dashboard_address=f"{_LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            # A worker would log the user's mistakes with tracebacks; the client reports them.
            silence_logs=logging.CRITICAL,
        )


@contextmanager
def _environment_restored() -> Iterator[None]:
    """Dask hands its workers their limits through this process's variables, and leaves them set."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def current_client() -> Any:
    """The client that Dask would compute with, or ``None`` for its schedulers within a process."""
    try:
        return import_module("distributed").default_client()
    except (ImportError, ValueError):
        return None


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """A delayed call. Bind large plain values in ``function``, where Dask will not search them."""
    return dask_module().delayed(_Opaque(function), pure=False)(*arguments)


def submit(client: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """As ``call``, but started at once; arguments may be futures."""
    return client.submit(_Opaque(function), *arguments, pure=False)


def share(client: Any, value: Any) -> Any:
    """A future of a value that many tasks use."""
    with _large_graphs_allowed():
        return submit(client, holding(value))


def _large_graphs_allowed() -> Any:
    """Dask advises scattering large values, but those are lost with a worker, and tasks are not."""
    # Set before distributed is imported, the key would take its defaults with it when unset.
    raised = {_GRAPH_WARNING: "1PB"} if "distributed" in sys.modules else {}
    return dask_module().config.set(raised)


def holding(value: Any) -> Callable[[], Any]:
    """A picklable function that returns ``value``."""
    return partial(_same, value)


def constant(value: Any) -> Any:
    """A value as a task of its own, which is sent once however many tasks use it."""
    return call(holding(value))


def _same(value: Any) -> Any:
    return value


class _Opaque:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = "tandemfit"

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)


def tree(results: Sequence[Any], merge: Callable[[list[Any]], Any]) -> Any:
    """Merge delayed results in order, a few at a time, so that no worker receives them all."""
    merge = partial(_merge_some, merge)
    while len(results) > 1:
        groups = [list(results[i : i + _FAN_IN]) for i in range(0, len(results), _FAN_IN)]
        results = [call(merge, group) if len(group) > 1 else group[0] for group in groups]
    return results[0]


def _merge_some(merge: Callable[[list[Any]], Any], results: list[Any]) -> Any:
    some = [result for result in results if result is not None]
    return merge(some) if len(some) > 1 else next(iter(some), None)


def persist(results: Sequence[Any], client: Any) -> Any:
    """Start computing delayed values, which then stay where they are."""
    with _large_graphs_allowed():
        return dask_module().persist(*results, scheduler=client)


def compute(result: Any, client: Any = None, doing: str = WORKING) -> Any:
    """Compute a delayed value, or a list of them. Workers' errors are raised here as they are."""
    try:
        with progress(doing), _large_graphs_allowed():
            return dask_module().compute(result, scheduler=client)[0]
    except Exception as error:
        # Dask repeats a lost worker's work elsewhere, and gives up only when that dies too.
        if type(error).__name__ != "KilledWorker":
            raise
        raise TandemfitError(
            "Several Dask workers died on the same piece of work, most likely for lack of memory. "
            "Use smaller partitions, or workers with more memory."
        ) from error
