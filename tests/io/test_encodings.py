"""Every encoding that has ever opened still does, wherever its first accent stands."""

import tracemalloc

import pytest
from opening import read_table

from tandemfit import TandemfitError
from tandemfit._io.tables import decoding
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.reading import open_table

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
# Alone in a short file, several of these look as good in one encoding as in another.
WESTERN = ["Genève", "é", "€", "£", "½", "±", "Ñ", "ÿ", "µg/m³", "l’été", "é\0b", "é\x1b[0m\x1a"]


@pytest.fixture
def labels(tmp_path):
    def read(content, **options):
        (tmp_path / "t.csv").write_bytes(content)
        table = read_table(tmp_path / "t.csv", ReadOptions(**options), labels=["store"])
        return table["store"].unique(maintain_order=True).to_list()

    return read


@pytest.mark.parametrize("label", WESTERN)
def test_short_files(labels, label):
    for text in f"store,y\n{label},1\n", f"y,store\r1,{label}":
        for encoding in "utf-8", "cp1252":
            assert labels(text.encode(encoding)) == [label]


@pytest.mark.parametrize("encoding", MARKED)
def test_unicode_by_its_mark_or_by_the_flag(labels, encoding):
    text = "store,y\n東京 😀,1\nGenève,2\n"
    assert labels(f"\ufeff{text}".encode(encoding)) == ["東京 😀", "Genève"]
    assert labels(text.encode(encoding), encoding=encoding) == ["東京 😀", "Genève"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("block", [100, 101, 102])
def test_accents_that_come_late_or_straddle_blocks(labels, monkeypatch, encoding, block):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", block)
    text = "store,y\n" + "Bern,1\n" * 100 + "€€€è,2\n" * 50
    assert labels(text.encode(encoding)) == ["Bern", "€€€è"]


def test_a_file_that_only_begins_as_utf8(labels, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 100)
    content = ("store,y\n" + "è,1\n" * 100).encode() + "Zürich,2\n".encode("cp1252")
    assert labels(content)[-1] == "Zürich"


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_cells_padded_with_nul(labels, encoding):
    assert labels(("store,y\n" + "Genève\0\0,1.125\n" * 50).encode(encoding)) == ["Genève"]


def test_a_file_cut_within_a_character(labels):
    assert len(labels("y,store\n1,Genève\n2,Genè".encode()[:-1])) == 2


def test_other_encodings_are_named(labels):
    content = "store,y\n東京、大阪,1\n".encode("shift_jis")
    assert labels(content, encoding="shift_jis") == ["東京、大阪"]
    with pytest.raises(TandemfitError, match="--encoding"):
        labels(content)
    with pytest.raises(TandemfitError, match="not a text encoding"):
        labels(content, encoding="klingon")
    with pytest.raises(TandemfitError, match="is not utf-8 text"):
        labels(content, encoding="utf-8")


def test_a_large_file_is_never_held_whole(tmp_path, labels):
    labels("store,y\né,1\n".encode("cp1252"))  # imports are not counted
    (tmp_path / "t.csv").write_bytes(b"store,y\n" + b"Bern,1234567.125\n" * 2_000_000 + b"\xe9,1\n")
    tracemalloc.start()
    open_table(tmp_path / "t.csv")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < (tmp_path / "t.csv").stat().st_size / 2
