from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from references import SHAPES, random_rows

from tandemfit._engine import statistics as module
from tandemfit._engine.batching import stable_order
from tandemfit._engine.statistics import merge, summarize


def assert_describes(statistics, rows, atol=1e-9):
    dense, d = statistics.dense(), rows.x.shape[1]
    count = np.ones(len(rows)) if rows.count is None else rows.count
    for t in np.unique(rows.task):
        own = rows.task == t
        values = np.hstack([rows.x, rows.y])[own].astype(np.longdouble)
        mean = np.average(values, axis=0, weights=count[own])
        scatter = ((values - mean).T * count[own] @ (values - mean)).astype(float)
        assert statistics.count[t] == count[own].sum()
        assert_allclose(statistics.mean[t], mean.astype(float), rtol=1e-14, atol=1e-13)
        assert_allclose(dense.products[t], scatter[:d], atol=atol)
        assert_allclose(dense.squares[t], np.diag(scatter)[d:], atol=atol)
        assert_allclose(statistics.scatter()[t], np.diag(scatter), atol=atol)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_statistics_equal_a_loop_over_tasks(shape, weighted):
    sizes, d = SHAPES[shape]
    rows = random_rows(sizes, d, weighted=weighted)
    assert_describes(summarize(rows, len(sizes)), rows)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 204), max_size=6), st.booleans())
def test_chunks_merge_to_the_whole(cuts, weighted):
    rows = random_rows(*SHAPES["mixed"], weighted=weighted)
    parts = [summarize(rows.take(i), 7) for i in np.split(np.arange(len(rows)), sorted(cuts))]
    assert_describes(merge([parts[0], merge(parts[1:] or [summarize(rows.take([]), 7)])]), rows)


def test_features_far_from_zero_keep_their_digits():
    rows = random_rows(*SHAPES["tall"])
    rows = replace(rows, x=rows.x + 1e9)
    halves = [summarize(rows.take(slice(i, None, 2)), 4) for i in range(2)]
    assert_describes(summarize(rows, 4), rows, atol=1e-8)
    assert_describes(merge(halves), rows, atol=1e-4)


def test_tasks_are_summarized_and_merged_in_several_jobs(monkeypatch):
    monkeypatch.setattr(module, "_JOB_CELLS", 100)
    rows = random_rows(*SHAPES["mixed"])
    assert_describes(summarize(rows, 7), rows)
    assert_describes(merge([summarize(rows.take(slice(i, None, 3)), 7) for i in range(3)]), rows)


def test_many_targets_in_any_layout():
    rows = random_rows([30, 3, 100], 9, q=20)
    assert_describes(summarize(replace(rows, x=np.asfortranarray(rows.x)), 3), rows)


def test_wide_tall_tasks_merge():
    rows = random_rows([250, 90, 30], 85)
    assert_describes(merge([summarize(rows.take(slice(i, None, 2)), 3) for i in range(2)]), rows)


def test_short_tasks_take_no_more_room_than_their_rows():
    rows = random_rows(*SHAPES["wide"])
    statistics = summarize(rows, 4)
    assert statistics.products.size == 0
    assert statistics.values.shape == (14, 122)


def test_tasks_and_features_can_be_added_and_taken():
    rows = random_rows(*SHAPES["mixed"])
    tasks, features = np.array([8, 0, 3, 5, 1, 2, 7]), np.array([0, 1, 3, 4, 6, 7])
    x = np.zeros((len(rows), 8))
    x[:, features] = rows.x
    grown = summarize(rows, 7).expand(tasks, 9, features, 8)
    assert_describes(grown, replace(rows, x=x, task=tasks[rows.task]))
    assert_describes(grown.take(tasks), replace(rows, x=x))


def test_stable_order_beyond_sixteen_bits():
    codes = np.random.default_rng(0).integers(0, 300_000, 5000) // 7 * 7
    assert_array_equal(stable_order(codes), np.argsort(codes, kind="stable"))
