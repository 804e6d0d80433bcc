"""No output destroys an input, and no small input takes the machine."""

import gzip
import os
import subprocess
import sys
import zipfile

import polars as pl
import pytest
import xlsxwriter
from opening import read_table

from tandemfit import SharedRidge, TandemfitError, _limits
from tandemfit._cli import main

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="resource limits need Linux")

ROWS = pl.DataFrame({"g": ["a", "b"] * 20, "x": range(40), "y": [i * i % 17 for i in range(40)]})
FIT = "--task g --target y --model ridge"


@pytest.fixture(scope="module")
def model():
    return SharedRidge(task="g").fit(ROWS, "y")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    model.save("m.npz")
    (tmp_path / "d").mkdir()
    ROWS.write_csv("d/a.csv")
    ROWS.write_csv("d/b.csv")
    (tmp_path / "titled.csv").write_text("The only copy\n\n" + ROWS.write_csv())
    with xlsxwriter.Workbook("book.xlsx") as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([ROWS.columns, *ROWS.rows()]):
            sheet.write_row(index, 0, row)
        book.add_worksheet().write(0, 0, "The only copy")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shell(line):
    # Under a limit on files, Python would write its compiled modules cut short: hence -B.
    command = f'tandemfit() {{ "{sys.executable}" -B -m tandemfit "$@"; }}; {line}'
    return subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    "line",
    [
        f"fit d {FIT} -o d/a.csv",
        f"fit d/*.csv {FIT} --report d/b.csv",
        f"fit d/a.csv {FIT} -o new.npz --report d/../new.npz",
        "evaluate m.npz d -o d/b.csv",
        "adapt m.npz d/* -o d/b.csv",
        "forecast d/*.csv --horizon 3 -o d/a.csv",
        "backtest d --horizon 3 -o d/a.csv",
        "predict m.npz d -o d/a.csv",
        "predict m.npz book.xlsx -o book.xlsx",
        "predict m.npz titled.csv -o titled.csv",
    ],
)
def test_an_output_never_destroys_an_input(cli, folder, line):
    before = contents(folder)
    assert "would destroy" in cli(*line.split(), status=2).stderr
    assert contents(folder) == before


def test_predictions_may_replace_a_file_that_they_repeat_in_full(cli):
    cli("predict", "m.npz", "d/a.csv", "-o", "d/a.csv")
    assert pl.read_csv("d/a.csv")[:, :3].equals(ROWS)


@linux_only
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ulimit -f 1; tandemfit predict m.npz d -o p.parquet", "Cannot write p.parquet: File too"),
        ("ulimit -f 1; tandemfit predict m.npz d -o p.xlsx", "Cannot write p.xlsx: File too"),
        ("tandemfit predict m.npz d >&-", "Standard output is closed"),
        ("tandemfit evaluate m.npz - -o d/a.csv < d/a.csv", "would destroy"),
    ],
)
def test_a_failing_output_is_one_message(folder, line, message):
    before, result = contents(folder), shell(line)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr
    assert contents(folder) == before


def test_patterns_reach_the_command_on_windows_too(monkeypatch):
    monkeypatch.setattr("click.core.os", type("Windows", (), {"name": "nt", "environ": os.environ}))
    monkeypatch.setattr(sys, "argv", ["tandemfit", "inspect", "*.npz"])
    with pytest.raises(SystemExit, match="2"):
        main(prog_name="tandemfit")


@pytest.mark.parametrize("name", ["t.gz", "t.zip", "t.xlsx"])
def test_a_file_that_unpacks_past_the_limit_is_refused(folder, monkeypatch, name):
    monkeypatch.setattr(_limits, "MAX_UNPACKED_BYTES", 10**6)
    text = b"x,y\n" + b"1,1\n" * 10**6
    (folder / "t.gz").write_bytes(gzip.compress(text))
    for archive, member in ("t.zip", "t.csv"), ("t.xlsx", "[Content_Types].xml"):
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
            packed.writestr(member, text)
    with pytest.raises(TandemfitError, match="unpacks to more than 1 MB"):
        read_table(name)


READ_ALL = """
import resource, sys, warnings
from tandemfit import TandemfitError
from tandemfit._io.tables.reading import open_table

warnings.simplefilter("ignore")
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
for name in sys.argv[1:]:
    try:
        print(open_table(name).scan().read().shape)
    except TandemfitError as error:
        print(error)
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10)
"""


@linux_only
def test_small_files_stay_small_under_a_cap_on_memory_and_time(folder):
    wide = (",".join(f"c{i}" for i in range(100)) + "\n" + ("1," * 99 + "2\n") * 300).encode()
    files = {
        "blank.gz": gzip.compress(ROWS.write_csv().encode()) + gzip.compress(b"\n" * 10**7) * 4,
        "two.gz": gzip.compress(b"a,b\n1,2\n3,4\n") + gzip.compress(b"\n" * 10**7) * 4,
        "one.gz": gzip.compress(b"a\n1\n3\n") + gzip.compress(b"\n" * 10**7) * 4,
        "wide.csv": wide + b" \n" * 10**6 + b"1," * 99 + b"x\n",
        "short.csv": wide + b"1\n" * 10**6,
        "line.csv": b"a," * 9_000_000,
        "cells.csv": b"a," * 1_000_000,
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    with xlsxwriter.Workbook("stray.xlsx") as book:
        book.add_worksheet().write_column("XFD1048575", "ab")
    command = [sys.executable, "-c", READ_ALL, *files, "stray.xlsx"]
    environment = os.environ | {"POLARS_MAX_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    *results, megabytes = result.stdout.splitlines()
    expected = [
        "(40, 3)",
        "(2, 2)",
        "(2, 1)",
        "row 1000302",
        "row 302 has 1 cell",
        "row longer",
        "columns",
        "XFD",
    ]
    assert [text for text, part in zip(results, expected, strict=True) if part not in text] == []
    assert int(megabytes) < 700
