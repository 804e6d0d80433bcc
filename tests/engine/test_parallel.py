"""Jobs that start jobs of their own."""

import threading

import pytest
from threadpoolctl import ThreadpoolController

from tandemfit._engine import parallel
from tandemfit._engine.parallel import parallel_map


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(parallel, "_blas", lambda: ThreadpoolController().select(user_api="none"))
    monkeypatch.setattr(parallel, "_stated_limits", list)
    monkeypatch.setattr(parallel, "cores", lambda: 3)


def test_more_jobs_than_threads_may_all_wait_for_jobs_of_their_own():
    def row(i):
        return [*parallel_map(lambda j: sum(parallel_map(abs, [-i, -j])), range(5))]

    assert [*parallel_map(row, range(7))] == [[i + j for j in range(5)] for i in range(7)]


def test_idle_threads_help_a_job_and_pass_its_errors_on():
    together = threading.Barrier(3, timeout=30)

    def inner(_):
        return 1 / together.wait()

    with pytest.raises(ZeroDivisionError):
        [*parallel_map(lambda busy: busy and [*parallel_map(inner, range(3))], [True, False])]


def test_of_two_jobs_side_by_side_the_second_stays_in_the_calling_thread():
    together = threading.Barrier(2, timeout=30)

    def job():
        together.wait()
        return threading.get_ident(), sum(parallel_map(abs, [-1, -2]))

    other, own = parallel.beside(job, job)
    assert own == (threading.get_ident(), 3) != other
