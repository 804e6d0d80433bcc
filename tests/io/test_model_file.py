import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tandemfit import TandemfitError, _limits, load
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


@settings(max_examples=400)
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
