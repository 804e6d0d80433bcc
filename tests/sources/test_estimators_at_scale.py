"""Streamed, distributed and in-memory fits are the same fit."""

import io
import os
import pickle
import socket
import threading
import time

import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from tandemfit import (
    CovarianceRidge,
    SharedRidge,
    SubspaceRegressor,
    TandemfitError,
    TandemfitWarning,
    TandemRegressor,
    load,
)
from tandemfit._models.estimators import base
from tandemfit._models.fitting import candidates
from tandemfit._sources.dask import client as dask_client
from tandemfit._sources.dask import sharded, shards

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

COMMON = {"task": "store", "missing": "impute"}
CUTS = [0, 1, 400, 400, 1460]


def fixed_ridge(**arguments):
    return SharedRidge(alpha_shared=2.0, alpha_task=5.0, alpha_intercept=1.0, **COMMON | arguments)


def pieces(table, cuts=CUTS):
    return [table.iloc[a:b] for a, b in zip([0, *cuts], [*cuts, len(table)], strict=True)]


def streamed(estimator, chunks):
    for chunk in chunks:
        estimator.partial_fit(chunk, "sold")
    return estimator


def dask_frame(chunks):
    dd = pytest.importorskip("dask.dataframe", reason="the dask extra is not installed")
    return dd.from_map(lambda i: chunks[i], range(len(chunks)), meta=chunks[0].iloc[:0])


def assert_same_fit(ours, theirs, table, tolerance=1e-8):
    assert ours.tasks_.tolist() == theirs.tasks_.tolist()
    assert ours.coef_names_ == theirs.coef_names_
    assert_allclose(ours.coef_, theirs.coef_, rtol=tolerance, atol=tolerance)
    assert_allclose(ours.predict(table), theirs.predict(table), atol=tolerance)


@pytest.mark.parametrize(
    ("order", "cuts"),
    [("id", CUTS), ("store", range(100, 1500, 100)), ("colour", CUTS), ("clock", CUTS)],
)
def test_partial_fit_equals_fit_for_any_chunks(sales, order, cuts):
    stream = streamed(fixed_ridge(), pieces(sales.sort_values(order), cuts))
    assert_same_fit(stream, fixed_ridge().fit(sales, "sold"), sales)
    assert stream.risk_.method == "gcv"


def test_partial_fit_on_weighted_arrays_with_groups():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(4, size=(300, 2)), rng.standard_normal((300, 3))])
    y, weight = rng.standard_normal((300, 2)) + X[:, 2:4], rng.integers(3, size=300)
    estimator = fixed_ridge(task=[0, 1], share_within=1, missing="error")
    stream = clone(estimator)
    for rows in np.split(np.arange(300), [2, 2, 50]):
        stream.partial_fit(X[rows], y[rows], weight[rows])
    assert_same_fit(stream, estimator.fit(X, y, weight), X)


def test_partial_fit_solves_once_at_first_use_and_can_go_on(sales, monkeypatch):
    solves, solve = [], base.fit_model
    monkeypatch.setattr(base, "fit_model", lambda *a: solves.append(1) or solve(*a))
    stream = streamed(fixed_ridge(), pieces(sales[:900], [300]))
    assert not solves
    stream.predict(sales), stream.summary()
    assert len(solves) == 1
    stream = pickle.loads(pickle.dumps(stream)).partial_fit(sales[900:], "sold")
    assert_same_fit(stream, fixed_ridge().fit(sales, "sold"), sales)
    assert_same_fit(stream.fit(sales[:500], "sold"), fixed_ridge().fit(sales[:500], "sold"), sales)


def test_partial_fit_goes_on_from_a_saved_model(sales, tmp_path):
    table = sales.dropna().sort_values("colour")
    fixed_ridge(keep_data=True).fit(table[:500], "sold").save(tmp_path / "m.npz")
    resumed = load(tmp_path / "m.npz").partial_fit(table[500:], "sold")
    assert_same_fit(resumed, fixed_ridge().fit(table, "sold"), table)
    folded = CovarianceRidge(**COMMON).fit(table[:500], "sold").partial_fit(table[500:], "sold")
    assert folded.risk_.method == "folds"
    assert folded.score(table, "sold") > 0.85


def test_a_refused_chunk_leaves_the_model_as_it_was(sales):
    table = sales.dropna()
    stream = fixed_ridge(missing="error").partial_fit(table, "sold")
    with pytest.raises(TandemfitError, match="'price' has a missing value"):
        stream.partial_fit(table[:9].assign(price=np.nan), "sold")
    with pytest.raises(TandemfitError, match="no column 'clock'"):
        stream.partial_fit(table.drop(columns="clock"), "sold")
    assert_same_fit(stream, fixed_ridge().fit(table, "sold"), table)
    with pytest.raises(TandemfitError, match="give it as cv"):
        fixed_ridge(time="day").partial_fit(table, "sold")


@pytest.fixture(scope="module")
def train_and_test():
    rng = np.random.default_rng(0)
    x, store = rng.standard_normal((8000, 5)), rng.integers(60, size=8000)
    coef = 1 + rng.standard_normal((60, 5)) * [1, 0.5, 0.2, 0.1, 0]
    sold = (x * coef[store]).sum(axis=1) + rng.standard_normal(8000)
    table = pd.DataFrame(x, columns=list("abcde")).assign(store=store, sold=sold)
    return table[:1500], table[1500:]


@pytest.mark.parametrize(
    ("kind", "tolerance"),
    [
        (SharedRidge, 1e-3),
        (CovarianceRidge, 1e-3),
        (TandemRegressor, 1e-2),
        (SubspaceRegressor, 1e-2),
    ],
)
def test_tuned_fits_agree_in_test_error(train_and_test, kind, tolerance):
    train, test = train_and_test
    chunks = pieces(train.sort_values("store"))

    def error(model):
        return np.mean(np.square(model.predict(test) - test.sold))

    expected = pytest.approx(error(kind(task="store").fit(train, "sold")), rel=tolerance)
    assert error(streamed(kind(task="store"), chunks)) == expected
    assert error(kind(task="store").fit(dask_frame(chunks), "sold")) == expected


def test_a_fit_on_worker_processes_equals_the_fit_in_memory(sales, client):
    table = sales.sort_values("colour")
    frame = dask_frame(pieces(table))
    ours = fixed_ridge().fit(frame.drop(columns="sold"), frame.sold, frame.id % 3)
    theirs = fixed_ridge().fit(sales, "sold", sales.id % 3)
    assert_same_fit(ours, theirs, sales)
    assert_allclose(ours.risk_.test, theirs.risk_.test, rtol=1e-7)

    lazy, (lower, _) = ours.predict(frame), ours.predict_interval(frame)
    assert dask_client.is_dask(lazy) and lazy.npartitions == frame.npartitions
    assert_array_equal(lazy.compute().index, table.index)
    assert_allclose(lazy.compute(), ours.predict(table))
    assert_allclose(lower.compute(), ours.predict_interval(table)[0])


def test_scores_and_several_targets_on_a_dask_frame(train_and_test):
    train, targets = train_and_test[0], ["sold", "a"]
    frame = dask_frame(pieces(train))
    model = SharedRidge(task="store").fit(frame, targets)
    predicted = model.predict(frame).compute()
    assert list(predicted.columns) == targets
    assert_allclose(predicted, model.predict(train))
    assert model.score(frame, targets, frame.b.abs()) == pytest.approx(
        model.score(train, targets, train.b.abs())
    )
    with pytest.raises(TandemfitError, match="a Dask series in the same 6 partitions"):
        model.fit(frame, train.sold)


def test_a_dask_fit_reads_only_the_columns_that_it_uses(train_and_test, tmp_path, monkeypatch):
    dd = pytest.importorskip("dask.dataframe", reason="the dask extra is not installed")
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    train, read, original = train_and_test[0], [], ArrowDatasetEngine.read_partition

    def spy(*arguments, **options):
        read.append(set((part := original(*arguments, **options)).columns))
        return part

    dd.from_pandas(train, npartitions=3).to_parquet(tmp_path)
    monkeypatch.setattr(ArrowDatasetEngine, "read_partition", spy)
    frame, used = dd.read_parquet(tmp_path), ["store", "a"]
    ours = fixed_ridge().fit(frame[used], frame.sold)
    assert read and all(columns == {"store", "a", "sold"} for columns in read)
    assert_same_fit(ours, fixed_ridge().fit(train[used], train.sold), train)


@pytest.fixture
def always_shard(monkeypatch):
    monkeypatch.setattr(sharded, "MAX_MERGED_BYTES", 0)
    monkeypatch.setattr(shards, "_INLINE_BYTES", 3000)


def test_sharded_statistics_stay_on_the_workers(sales, client, always_shard, monkeypatch, tmp_path):
    table = sales.assign(region=sales.store % 2)
    estimator = fixed_ridge(share_within="region")
    with monkeypatch.context() as patch, pytest.warns(TandemfitWarning, match="stay on the work"):
        patch.setattr(sharded, "_fetch", lambda *_: pytest.fail("statistics were fetched"))
        ours = clone(estimator).fit(dask_frame(pieces(table)), "sold")
        theirs = estimator.fit(table, "sold")
        assert_same_fit(ours, theirs, table)
        assert_allclose(ours.risk_.train, theirs.risk_.train, atol=1e-8)
        assert len(ours.predict(dask_frame(pieces(table))).compute()) == len(table)
    ours.save(tmp_path / "m.npz")
    newcomers = table[:20].assign(store=99, region=1)
    grown = (model.adapt(newcomers, "sold") for model in (load(tmp_path / "m.npz"), theirs))
    assert_same_fit(*grown, newcomers)


def test_the_default_model_runs_on_shards(train_and_test, client, always_shard, monkeypatch):
    # The subspace is tried only on tables far too small to be sharded, and fetches their factors.
    monkeypatch.setattr(candidates, "_SUBSPACE_WORK", 0)
    chunks = pieces(train_and_test[0], [700])
    ours = TandemRegressor(task="store", cv=2).fit(dask_frame(chunks), "sold")
    assert_same_fit(ours, streamed(TandemRegressor(task="store", cv=2), chunks), chunks[0], 1e-5)
    client.close()
    assert len(ours.summary()) == 60
    with pytest.raises(TandemfitError, match="save it while the cluster is up"):
        ours.predict_interval(chunks[0])


def test_a_bad_row_in_a_late_partition_is_named(train_and_test, client):
    chunks = pieces(train_and_test[0])
    chunks[4] = chunks[4].assign(c=np.where(np.arange(1060) == 17, np.inf, 1))
    with pytest.raises(TandemfitError, match="'c' holds inf in row 17 of partition 4"):
        SharedRidge(task="store").fit(dask_frame(chunks), "sold")


def test_commands_on_a_cluster_equal_those_without(train_and_test, worker_cluster, cli, tmp_path):
    folder, outputs = tmp_path / "parts", []
    folder.mkdir()
    for number, chunk in enumerate(pieces(train_and_test[0], [0, 400, 900])):
        chunk.to_parquet(folder / f"part{number}.parquet")
    for flags in [], ["--scheduler", worker_cluster.scheduler_address]:
        model = tmp_path / "model.npz"
        cli("fit", folder, "--task=store", "--target=sold", "--model=ridge", "-o", model, *flags)
        outputs.append(pd.read_csv(io.StringIO(cli("predict", model, folder, *flags).stdout)))
    assert len(outputs[0]) == 1500
    pd.testing.assert_frame_equal(*outputs, atol=1e-6)


def test_every_port_of_a_local_cluster_is_on_loopback(client):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    sockets = [s for p in processes for s in p.net_connections() if s.status == psutil.CONN_LISTEN]
    assert len(sockets) >= 3
    assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}


def test_local_workers_have_one_thread_and_the_caller_keeps_its_own(monkeypatch):
    distributed = pytest.importorskip("distributed", reason="the dask extra is not installed")
    for name in "POLARS_MAX_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    before = dict(os.environ)
    with (
        dask_client.local_cluster(1) as local,
        distributed.Client(local, set_as_default=False) as own,
    ):
        assert dict(os.environ) == before
        # The environment at the process's start, which is all that an early import can see.
        (first,) = own.run(lambda: psutil.Process().environ()).values()
    assert first["POLARS_MAX_THREADS"] == first["OMP_NUM_THREADS"] == "1"


@pytest.mark.filterwarnings("error:Sending large graph")
def test_a_large_model_goes_to_the_workers_without_a_warning(client):
    large = np.ones(2_000_000)
    assert dask_client.compute(dask_client.call(np.sum, dask_client.constant(large))) == len(large)
    assert dask_client.submit(client, np.sum, dask_client.share(client, large)).result() == len(
        large
    )


def test_dask_sees_the_size_of_statistics(sales):
    sizeof = pytest.importorskip("dask.sizeof", reason="the dask extra is not installed").sizeof
    (digest,) = streamed(fixed_ridge(), [sales])._chunks.digests
    assert sizeof(digest) == pytest.approx(len(pickle.dumps(digest.statistics)), rel=0.1)


def test_an_unreachable_scheduler_is_named(monkeypatch):
    pytest.importorskip("distributed", reason="the dask extra is not installed")
    monkeypatch.setattr(dask_client, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(TandemfitError, match=address), dask_client.connect(address):
            pass
    assert pytest.importorskip("dask").config.get("scheduler", None) is None


def test_losing_a_worker_in_mid_fit_changes_nothing(sales, client, tmp_path):
    marker = tmp_path / "lost"

    def end_this_worker_once(partition):
        if len(partition) == 40 and not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)
        return partition

    workers = set(client.run(os.getpid).values())
    frame = dask_frame(pieces(sales))
    ours = fixed_ridge().fit(frame.map_partitions(end_this_worker_once, meta=frame._meta), "sold")
    assert int(marker.read_text()) in workers
    assert_same_fit(ours, fixed_ridge().fit(sales, "sold"), sales)


@pytest.mark.filterwarnings("ignore")
def test_a_lost_scheduler_is_named(monkeypatch, capfd):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(dask_client, "_CONNECT_SECONDS", 1)
    own = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        distributed.LocalCluster(n_workers=1, processes=False, **own) as cluster,
        pytest.raises(TandemfitError, match="Lost the Dask scheduler"),
        dask_client.connect(cluster.scheduler_address) as client,
    ):
        threading.Timer(0.2, cluster.sync, [cluster.scheduler.close]).start()
        dask_client.compute(dask_client.call(time.sleep, 2), client)
    assert "Traceback" not in capfd.readouterr().err
