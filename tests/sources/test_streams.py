from functools import partial

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from opening import scan_table

from tandemfit import TandemfitError, _limits
from tandemfit._columns import survey
from tandemfit._columns.roles import Roles
from tandemfit._engine.statistics import merge, summarize
from tandemfit._io.tables import parquet
from tandemfit._sources import files, open_source
from tandemfit._sources.files import Files

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")


@pytest.fixture(autouse=True)
def stream_small_files(monkeypatch):
    monkeypatch.setattr(files, "WHOLE_BYTES", 0)
    monkeypatch.setattr(files, "CHUNK_BYTES", 10_000)


def write(table, folder, cuts, suffix="parquet"):
    frame = pl.DataFrame(table.to_dict("list"), strict=False).fill_nan(None)
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, len(table)], strict=True)):
        getattr(frame[start:stop], f"write_{suffix}")(folder / f"part{number}.{suffix}")
    return Files(scan_table(folder, labels=["store"]))


def open_sales(data, n_folds=0, schema=None, **roles):
    roles = Roles(**{"task": "store", "missing": "impute"} | roles)
    return open_source(data, "sold", None, roles, n_folds=n_folds, seed=0, schema=schema)


def assert_same_statistics(ours, theirs):
    ours, theirs = ours.dense(), theirs.dense()
    spread = np.sqrt(theirs.scatter().max(axis=0)) + 1e-6
    scale = np.outer(spread[: ours.n_features], spread)
    assert_array_equal(ours.count, theirs.count)
    assert_allclose(ours.mean / spread, theirs.mean / spread, rtol=1e-13, atol=1e-10)
    assert_allclose(ours.products / scale, theirs.products / scale, atol=1e-10)
    assert_allclose(ours.squares, theirs.squares, atol=1e-9)


@pytest.mark.parametrize(
    ("suffix", "order"),
    [("csv", "id"), ("csv", "store"), ("parquet", "colour"), ("parquet", "price")],
)
def test_one_pass_over_files_gives_the_statistics_of_memory(sales, tmp_path, suffix, order):
    table = sales.astype({"colour": object}).replace({"colour": {np.nan: None}})
    stream = open_sales(write(table.sort_values(order), tmp_path, [0, 1, 400, 400, 1460], suffix))
    memory = open_sales(sales)
    assert not stream.in_memory
    assert stream.schema.describe().to_records() == memory.schema.describe().to_records()
    assert stream.schema.tasks.equals(memory.schema.tasks)
    assert_allclose(stream.schema.means, memory.schema.means, rtol=1e-12, atol=1e-12)
    assert_same_statistics(stream.statistics(), memory.statistics())


@pytest.fixture
def clean(sales):
    return sales.dropna().assign(block=lambda table: table.id // 400 - 1).sort_values("id")


@pytest.mark.parametrize("roles", [{}, {"cv": 3}, {"cv": "block"}, {"time": "day"}])
def test_folds_do_not_depend_on_the_chunks_or_on_the_pass(clean, tmp_path, roles):
    (tmp_path / "a").mkdir(), (tmp_path / "b").mkdir()
    ours = open_sales(write(clean, tmp_path / "a", [300, 900]), 4, **roles)
    other = open_sales(write(clean[::-1], tmp_path / "b", [7, 600]), 4, **roles)
    if roles.keys() & {"time"} or roles.get("cv") == "block":
        other = open_sales(clean, 4, **roles)

    def held_out(rows, fold):
        return summarize(rows.take(rows.fold == fold), ours.schema.n_tasks)

    for pair in zip(ours.fold_statistics(), other.fold_statistics(), strict=True):
        assert pair[0].count.sum() > 200
        assert_same_statistics(*pair)
    assert_same_statistics(ours.reduce(partial(held_out, fold=1), merge), ours.fold_statistics()[1])


def test_text_with_too_many_labels_leaves_the_statistics(clean, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_CATEGORIES", 20)
    table = clean.assign(note="n" + (clean.id // 50).astype(str))
    stream = open_sales(write(table, tmp_path, [300, 600, 900]))
    assert "note" in stream.schema.layout.left_out
    assert_same_statistics(stream.statistics(), open_sales(clean).statistics())


def test_files_add_tasks_to_a_fitted_schema(clean, tmp_path):
    schema = open_sales(clean[clean.store < 9]).schema
    stream = open_sales(write(clean, tmp_path, [300, 900]), schema=schema)
    memory = open_sales(clean, schema=schema)
    assert_allclose(stream.schema.means, memory.schema.means, rtol=1e-12, atol=1e-12)
    assert_same_statistics(stream.statistics(), memory.statistics())


def test_a_thinned_stream_holds_about_the_rows_asked_for(clean, tmp_path):
    stream = open_sales(write(clean, tmp_path, range(100, 1200, 50)))
    assert stream.thinned(200).reduce(len, sum) == pytest.approx(200, abs=10)
    assert stream.thinned(10_000) is stream


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("suffix", "row"), [("parquet", 101), ("csv", 102)])
def test_a_bad_row_in_a_late_chunk_is_named(clean, tmp_path, monkeypatch, whole, suffix, row):
    monkeypatch.setattr(files, "WHOLE_BYTES", 1e9 * whole)
    monkeypatch.setattr(files, "CHUNK_BYTES", 1e9)
    table = clean.assign(clock=np.where(np.arange(len(clean)) == 1000, -1.0, clean.clock))
    with pytest.raises(TandemfitError, match=rf"'clock' holds -1 in .*part2.{suffix}, row {row}\b"):
        open_sales(write(table, tmp_path, [300, 900], suffix), log="clock")


def test_columns_that_change_between_files_are_named(clean, tmp_path):
    clean[:50].to_parquet(tmp_path / "early.parquet")
    clean[50:].astype({"price": str}).to_parquet(tmp_path / "late.parquet")
    with pytest.raises(TandemfitError, match=r"'price' changes type.*early.parquet.*late.parquet"):
        open_sales(Files(scan_table(tmp_path)))


def test_long_parquet_files_are_read_across_parts_and_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_CELLS", 30_000)
    monkeypatch.setattr(files, "CHUNK_BYTES", 600_000)
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 60_000))
    table = pl.DataFrame({"store": rng.integers(5, size=len(x)), "x": x, "sold": y})
    table.write_parquet(tmp_path / "long.parquet", row_group_size=9000)
    stream = open_sales(Files(scan_table(tmp_path)))
    assert_array_equal(stream.reduce(lambda rows: rows.x[:, 0], np.concatenate), x)
    assert stream.schema.ranges["x"] == (x.min(), x.max())


def test_statistics_that_outgrow_the_machine_are_refused(clean, tmp_path, monkeypatch):
    data = write(clean, tmp_path, [300, 900])
    monkeypatch.setattr(_limits, "total_memory", lambda: 10_000)
    with pytest.raises(TandemfitError, match=r"statistics needs about.*Dask cluster"):
        open_sales(data)


def test_parts_are_mapped_in_order(clean, tmp_path):
    data = write(clean, tmp_path, [300, 900])
    assert_array_equal(np.concatenate([*data.map(lambda frame, _: frame["id"])]), clean.id)
