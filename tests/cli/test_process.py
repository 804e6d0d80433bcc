"""How the command behaves as a process: help, pipes and signals."""

import os
import signal
import subprocess
import sys

import polars as pl
import pytest

from tandemfit import TandemRegressor
from tandemfit._cli import main

posix_only = pytest.mark.skipif(os.name != "posix", reason="pipes and signals need POSIX")

# A command in the real frame, without the seconds that importing the estimators takes.
FRAME = """
import itertools, sys, time
from tandemfit._cli import inspect, main
from tandemfit._io.atomic import atomic_write

def endless(**_):
    for number in itertools.count():
        print(number)

def slow(model_path, **_):
    with atomic_write(model_path) as file:
        file.write(b"half")
        print("writing", flush=True)
        time.sleep(60)

inspect.command.callback = globals()[sys.argv[1]]
main(["inspect", sys.argv[2]])
"""


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-c", FRAME, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    )


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "tandemfit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "pandas", "polars", "rich", "scipy", "sklearn"}


@pytest.mark.parametrize("name", main.list_commands(None))
def test_every_command_shows_examples(cli, name):
    assert f"tandemfit {name} " in cli(name, "--help").stdout.partition("Examples:")[2]


def test_an_unknown_command_lists_the_known_ones(cli):
    assert "fit, predict" in cli("train", status=2).stderr


@posix_only
def test_a_closed_pipe_ends_the_command_silently():
    with start("endless", "unused") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_output(tmp_path, number):
    (tmp_path / "out").write_text("old")
    with start("slow", tmp_path / "out") as process:
        process.stdout.readline()
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
        assert process.wait() == 128 + number
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


PREDICT = """
import sys
from tandemfit._cli import main

for model in sys.argv[2:]:
    main(["predict", model, sys.argv[1]], standalone_mode=False)
print(*sys.modules)
"""


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_predict_imports_only_what_a_prediction_needs(tmp_path, examples_dir):
    rows = pl.read_csv(examples_dir / "flights.csv").head(300)
    rows.head(1).write_csv(tmp_path / "row.csv")
    TandemRegressor(task="dest", missing="impute").fit(rows, "air_time").save(tmp_path / "a.npz")
    curved = TandemRegressor(task="dest", curves=True).fit(rows, "air_time")
    curved.save(tmp_path / "b.npz")
    command = [sys.executable, "-c", PREDICT, "row.csv", "a.npz", "b.npz"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert result.stdout.count("prediction") == 2
    found = float(result.stdout.splitlines()[-2].split(",")[-4])
    assert found == pytest.approx(curved.predict(rows.head(1))[0], rel=1e-10)
    heavy = {"dask", "matplotlib", "numba", "pandas", "pyarrow", "rich", "sklearn"}
    heavy |= {f"scipy.{part}" for part in ("linalg", "optimize", "sparse", "special", "stats")}
    assert not heavy.intersection(result.stdout.splitlines()[-1].split())
