"""The manual's tables are the results file's."""

import pytest

from benchmarks.neural_table import PAGE, paired_p_value, read_results, with_tables


def test_the_page_shows_the_committed_results():
    page = PAGE.read_text("utf-8")
    assert with_tables(page, read_results()) == page != with_tables(page, [])


def test_a_cell_is_the_mean_of_its_seeds():
    cell = {"data": "ETTh1", "horizon": 96, "model": "dlinear-m", "multi_task": False}
    runs = [{**cell, "seed": seed, "mse": mse} for seed, mse in [(0, 0.4), (1, 0.5)]]
    table = with_tables("<!-- errors -->\n<!-- end -->", runs)
    (row,) = table.splitlines()[3:-1]
    assert row.startswith("| ETTh1-96 | – (.397) |") and "| .450 (.386) |" in row


def test_the_oracle_is_told_from_the_choice_on_validation():
    cell = {"data": "ETTh1", "horizon": 96, "model": "transformer", "seed": 0}
    joint = {**cell, "multi_task": True, "joint": True, "base_penalty": 0}
    runs = [
        {**cell, "multi_task": False, "mse": 0.5},
        {**joint, "correction_penalty": 1, "mse": 0.55, "validation": [2, 0.7]},
        {**joint, "correction_penalty": 9, "mse": 0.45, "validation": [2, 0.8]},
    ]
    table = with_tables("<!-- joint -->\n<!-- end -->", runs)
    assert "| .500 | .550, +10.0% (λ 1, γ 0) | .450, -10.0% (λ 9, γ 0) |" in table


def test_the_t_test_is_paired():
    # Differences of 1, 2 and 3 give t = 2√3, and on 2 degrees of freedom p = 1 − t / √(2 + t²).
    assert paired_p_value([10, 50, 90], [9, 48, 87]) == pytest.approx(1 - (12 / 14) ** 0.5)
    assert paired_p_value([1.0], [0.5]) is None
