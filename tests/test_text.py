import json
import threading
from datetime import date

import numpy as np
import pytest

from tandemfit import TandemfitError, _limits
from tandemfit._progress import progress, show_progress
from tandemfit._text import Table, find_name, format_bytes, format_number, listing

TABLE = Table(
    {"task": ["<script>", "\x1b[2J", "東京"], "error": np.array([1.23456, np.nan, 12345.6])},
    title="Errors",
)


def test_numbers_and_lists():
    values = [0.0, -0.0, 0.000012345678, 12.345678, 999.96, 1234567.8, 1234, 1e15]
    shown = ["0", "0", "1.235e-05", "12.35", "1000", "1,234,568", "1,234", "1e+15"]
    assert [format_number(value) for value in values] == shown
    assert format_bytes(1.5e9) == "1.5 GB"
    assert listing(["a", 7, ("b", 2)]) == "'a', 7 and ('b', 2)"
    assert listing(range(100), 2) == "0, 1 and 98 more"


def test_text_is_aligned_and_cannot_steer_the_terminal():
    assert str(TABLE).splitlines() == [
        "Errors",
        "task       error",
        "<script>   1.235",
        "\\x1b[2J        -",
        "東京      12,346",
    ]
    assert TABLE.to_text(max_rows=1).endswith("... and 2 more rows")


def test_html_is_escaped():
    assert "&lt;script&gt;" in TABLE._repr_html_()
    assert "<script>" not in TABLE._repr_html_()


def test_conversions_keep_full_values():
    assert TABLE.to_pandas()["error"][0] == TABLE.to_polars()["error"][0] == 1.23456
    table = Table({"task": [(date(2024, 1, 31), np.int64(7))], "error": np.array([np.inf])})
    assert json.dumps(table.to_records()) == '[{"task": ["2024-01-31", 7], "error": null}]'


def test_finding_names():
    assert find_name("store", ["price", " Store "]) == " Store "
    assert find_name("x", ["X", "x"]) == "x"
    with pytest.raises(TandemfitError, match=r"no column 'stor' .* Did you mean 'Store'"):
        find_name("stor", ["price", "Store"])


def test_work_beyond_all_memory_is_refused(monkeypatch):
    monkeypatch.setattr(_limits, "total_memory", lambda: 8e9)
    _limits.require_memory(7e9, "the fit")
    with pytest.raises(TandemfitError, match=r"The fit needs about 9 GB .* has 8 GB"):
        _limits.require_memory(9e9, "the fit")


def test_progress_shows_only_when_asked(monkeypatch, capsys):
    monkeypatch.setattr("tandemfit._progress._DELAY_SECONDS", 0)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress("Silent", 2) as advance:
        advance()
    with show_progress(), progress("Reading [bold]", 2) as advance:
        advance()
        for timer in [t for t in threading.enumerate() if isinstance(t, threading.Timer)]:
            timer.join()
    shown = capsys.readouterr()
    assert "Reading [bold]" in shown.err
    assert "Silent" not in shown.err
    assert shown.out == ""


@pytest.mark.parametrize(
    ("line", "limit"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_memory_limit_of_a_parent_cgroup_holds(tmp_path, monkeypatch, line, limit):
    (tmp_path / limit).parent.mkdir(parents=True)
    (tmp_path / limit).write_text("1000000\n")
    (tmp_path / "own").write_text(f"2:cpu,cpuacct:/\n{line}\n")
    monkeypatch.setattr(_limits, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(_limits, "_CGROUPS", tmp_path)
    assert _limits.total_memory.__wrapped__() == 1_000_000
