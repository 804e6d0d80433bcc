"""Kernels and the thread pool, wherever they have to run."""

import errno
import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext

import numba
import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from tandemfit._engine import compiled, compiling_ahead, kernel_cache, parallel
from tandemfit._engine.compiled import Codes, Out, Strided, Vector, kernel, subroutine
from tandemfit._engine.kernels.lines import add_rows


@subroutine
def _square(value):
    return value * value


@kernel
def add_squares(values: Strided, codes: Codes, scale: float, sums: Out[Vector]) -> None:
    for i in range(len(codes)):
        sums[codes[i]] += scale * _square(values[i, 1])


def test_one_compilation_serves_every_layout_and_type():
    values = np.arange(12.0).reshape(4, 3)
    frozen = np.frombuffer(values.tobytes()).reshape(4, 3)
    for given in values, frozen, np.asfortranarray(values), values[:, :2], values.astype(int):
        sums = np.zeros(2)
        add_squares(given, np.array([0, 1, 1, 0], np.int32), 2, sums)
        assert sums.tolist() == [202, 130]
    assert len(add_squares._loaded[0].signatures) == 1


def test_an_output_is_never_copied():
    with pytest.raises(TypeError):
        add_squares(np.ones((1, 2)), [0], 1.0, np.zeros(4)[::2])


def test_threads_do_not_depend_on_seeing_the_blas(monkeypatch):
    monkeypatch.setattr(parallel, "_blas", lambda: ThreadpoolController().select(user_api="none"))
    monkeypatch.setattr(parallel, "cores", lambda: 3)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    together = threading.Barrier(3, timeout=30)
    assert sorted(parallel.parallel_map(lambda _: together.wait(), range(3))) == [0, 1, 2]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert set(parallel.parallel_map(lambda _: threading.get_ident(), range(3))) == {
        threading.get_ident()
    }


def in_child(values):
    def job(scale):
        add_squares(values, [0, 0], scale, sums := np.zeros(1))
        return sums[0]

    return list(parallel.parallel_map(job, [1.0, 2.0, 3.0]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_kernels_and_the_pool_work_after_a_fork():
    assert in_child(np.ones((2, 2))) == [2, 4, 6]
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(in_child(np.ones((2, 2))) != [2, 4, 6])
    assert os.waitpid(child, 0)[1] == 0


def test_a_kernel_says_when_it_compiles_and_works_with_nowhere_to_keep_it(monkeypatch, caplog):
    from numba.core.caching import CacheImpl

    def refuse(locator):
        raise PermissionError

    for locator in CacheImpl._locator_classes:
        monkeypatch.setattr(locator, "ensure_cache_path", refuse)
    compiled._say.cache_clear()
    assert kernel(add_rows.function)([0, 0], np.ones((2, 1)), [], sums := np.zeros((1, 1)))
    assert sums == 2
    assert "Set NUMBA_CACHE_DIR" in caplog.text and "is compiling" in caplog.text


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Whether a new process would compile a kernel, with its cache in `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def run():
        fresh = kernel(add_squares.function)
        fresh(np.ones((1, 2)), [0], 2.0, sums := np.zeros(1))
        assert sums == 2
        return not fresh._loaded[0].stats.cache_hits

    assert run()
    return run


@pytest.mark.parametrize("files", ["*.nbc", "*.nbi"])
def test_a_damaged_cache_is_replaced(compiles, tmp_path, files):
    for file in tmp_path.rglob(files):
        file.write_bytes(file.read_bytes()[:40])
    assert [compiles(), compiles()] == [True, False]


def test_a_change_to_the_lanes_compiles_again_even_on_a_full_disk(compiles, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert not compiles()
    monkeypatch.setattr(kernel_cache, "_shared_digest", lambda: "another")
    monkeypatch.setattr(os, "replace", full)
    assert compiles()


def test_other_cores_fill_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    start, last = compiling_ahead.compile_ahead.__wrapped__, compiling_ahead.USUAL[-1]
    monkeypatch.setattr(compiling_ahead, "one_blas_thread", lambda: nullcontext(1))
    assert last.would_be_stored and not start()
    monkeypatch.setattr(compiling_ahead, "one_blas_thread", lambda: nullcontext(2))
    (process,) = start()
    while last.would_be_stored:
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.1)
    process.kill()
    assert kernel(last.function)._loaded[0].stats.cache_hits
    monkeypatch.setattr(compiling_ahead, "USUAL", (last,))
    assert not start()


def test_scipys_blas_is_held_though_it_is_imported_later():
    script = """
from tandemfit._engine.parallel import one_blas_thread
from threadpoolctl import threadpool_info
with one_blas_thread():
    import scipy.linalg
with one_blas_thread():
    assert all(own["num_threads"] == 1 for own in threadpool_info() if own["user_api"] == "blas")
"""
    threads = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | threads)


def test_the_pool_keeps_to_the_cores_of_a_cpu_quota(monkeypatch):
    monkeypatch.setattr(parallel, "cores", lambda: 1)
    with ThreadpoolController().limit(limits=4), parallel.one_blas_thread() as threads:
        assert threads == 1
