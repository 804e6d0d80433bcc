import io
import json
import zipfile
from contextlib import suppress
from functools import reduce
from operator import getitem

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tandemfit import TandemfitError, TandemRegressor, _limits, load
from tandemfit._io.model_file import FORMAT_VERSION, read_model, write_model

HEADER = {"name": "Genève", "alpha": 2, "part": {"rank": 3}}
ARRAYS = {"coef": np.arange(6.0).reshape(2, 3).T, "part/labels": np.array(["a", "bc"])}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model"
    write_model(path, "Example", HEADER, ARRAYS)
    return path


def write_by_hand(path, version=FORMAT_VERSION, **arrays):
    text = json.dumps({"format": version, "kind": "SharedRidge", "model": {}})
    np.savez(path, tandemfit=np.frombuffer(text.encode(), np.uint8), **arrays)


def test_round_trip_and_checked_access(saved):
    file = read_model(saved)
    assert_array_equal(file.array("coef", (3, None)), ARRAYS["coef"])
    assert_array_equal(np.load(saved, allow_pickle=False)["coef"], ARRAYS["coef"])
    assert file.value("alpha", float) == 2.0
    assert file.optional("absent", str) is None
    assert file.section("part").value("rank", int) == 3
    assert file.section("part").array("labels", kinds="U").tolist() == ["a", "bc"]
    with pytest.raises(TandemfitError, match="damaged: its array 'coef' has the wrong shape"):
        file.array("coef", (2, 3))
    with pytest.raises(TandemfitError, match="damaged: its entry 'name'"):
        file.value("name", int)


def test_foreign_newer_and_unknown_files(saved, tmp_path):
    (tmp_path / "table.csv").write_text("x,y\n1,2\n")
    np.savez(tmp_path / "arrays.npz", x=np.ones(3))
    write_by_hand(tmp_path / "newer.npz", FORMAT_VERSION + 1)
    write_by_hand(tmp_path / "hollow.npz")
    for path, message in {
        tmp_path / "absent.npz": "Cannot open",
        tmp_path / "table.csv": "not a tandemfit model file",
        tmp_path / "arrays.npz": "not a tandemfit model file",
        tmp_path / "newer.npz": "newer release.*Upgrade",
        tmp_path / "hollow.npz": "damaged",
        saved: "kind 'Example'",
    }.items():
        with pytest.raises(TandemfitError, match=message):
            load(path)


def test_a_pickle_inside_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    write_by_hand(tmp_path / "model.npz", coef=np.array([Trap()]))
    with pytest.raises(TandemfitError, match="damaged"):
        load(tmp_path / "model.npz")
    assert not (tmp_path / "ran").exists()


def test_sizes_are_checked_before_memory_is_taken(saved, tmp_path, monkeypatch):
    claim = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        claim, {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    )
    write_by_hand(tmp_path / "model.npz")
    with zipfile.ZipFile(tmp_path / "model.npz", "a") as archive:
        archive.writestr("coef.npy", claim.getvalue())
    with pytest.raises(TandemfitError, match="damaged"):
        read_model(tmp_path / "model.npz")

    monkeypatch.setattr(_limits, "MAX_MODEL_BYTES", 10)
    with pytest.raises(TandemfitError, match="limit of 10 bytes"):
        read_model(saved)


@settings(max_examples=200)
@given(data=st.data(), value=st.integers(0, 255), cut=st.booleans())
def test_damage_is_reported_or_changes_no_value(saved, data, value, cut):
    content = bytearray(saved.read_bytes())
    position = data.draw(st.integers(0, len(content) - 1))
    content[position:] = b"" if cut else bytes([value]) + content[position + 1 :]
    damaged = saved.with_name("damaged")
    damaged.write_bytes(content)
    try:
        file = read_model(damaged)
        arrays = {name: file.array(name, kinds="fU") for name in ARRAYS}
    except TandemfitError as error:
        assert "damaged" in str(error)
    else:
        assert file.header == HEADER
        for name, array in ARRAYS.items():
            assert_array_equal(arrays[name], array)


@pytest.fixture(scope="module")
def real(examples_dir, tmp_path_factory):
    rows = pl.read_csv(examples_dir / "flights.csv", try_parse_dates=True).head(60)
    path = tmp_path_factory.mktemp("real") / "model.npz"
    model = TandemRegressor(task="dest", log="distance", missing="impute")
    model.fit(rows, "air_time").save(path)
    return path, rows.head(5)


def places(node, trail=()):
    """Every position in a JSON value."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield (*trail, key)
            yield from places(child, (*trail, key))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=30)
@given(data=st.data())
def test_a_well_formed_file_with_a_wrong_entry_is_refused_or_works(real, data):
    path, rows = real
    file = read_model(path)
    header, arrays = file.header, dict(file.arrays)
    if data.draw(st.booleans()):
        *trail, key = data.draw(st.sampled_from(list(places(header))))
        wrong = data.draw(st.sampled_from([None, -1, 10**12, 0.5, "x", [], {}, [[]]]))
        reduce(getitem, trail, header)[key] = wrong
    else:
        name = data.draw(st.sampled_from(sorted(arrays)))
        changes = [np.ravel, lambda a: np.full_like(a, -7), lambda a: a.astype(str)]
        changes += [lambda a: np.atleast_1d(a)[:-1], lambda a: np.full_like(a, 10**6)]
        arrays[name] = data.draw(st.sampled_from(changes))(arrays[name])
    write_model(path.with_name("changed.npz"), file.kind, header, arrays)
    with suppress(TandemfitError):
        model = load(path.with_name("changed.npz"))
        assert len(model.predict_table(rows, level=90)) == len(rows)
        assert "TandemRegressor" in f"{model.summary()}{model.inspect()}"
