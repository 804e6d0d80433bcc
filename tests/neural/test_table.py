"""The manual's tables are the results file's."""

import pytest

from benchmarks.neural_table import PAGE, paired_p_value, read_results, with_tables


def test_the_page_shows_the_committed_results():
    page = PAGE.read_text("utf-8")
    assert with_tables(page, read_results()) == page != with_tables(page, [])


def test_a_cell_is_the_mean_of_its_seeds():
    cell = {"data": "ETTh1", "horizon": 96, "model": "dlinear-m", "multi_task": False}
    runs = [
        {**cell, "seed": seed, "mse": mse, "cpu_seconds": 1} for seed, mse in [(0, 0.4), (1, 0.5)]
    ]
    table = with_tables("<!-- errors -->\n<!-- end -->", runs)
    assert table.splitlines()[1:-1] == [
        "|  | DLinearM |",
        "| --- | --- |",
        "| ETTh1-96 | 0.450 (+16.6%), 1 s |",
    ]


def test_the_t_test_is_paired():
    # Differences of 1, 2 and 3 give t = 2√3, and on 2 degrees of freedom p = 1 − t / √(2 + t²).
    assert paired_p_value([10, 50, 90], [9, 48, 87]) == pytest.approx(1 - (12 / 14) ** 0.5)
    assert paired_p_value([1.0], [0.5]) is None
