"""Without PyTorch, what to install is named in one line."""

import importlib
import sys

import pytest


@pytest.fixture
def no_torch(monkeypatch):
    importlib.import_module("scipy.stats")  # which cannot be imported beside a torch that is None
    for name in [name for name in sys.modules if name.startswith("tandemfit.neural")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "torch", None)


def test_the_import_names_the_extra(no_torch):
    with pytest.raises(ImportError, match=r"^[^\n]*pip install torch[^\n]*$"):
        importlib.import_module("tandemfit.neural")


def test_the_commands_name_the_extra(no_torch, cli, examples_dir):
    arguments = [examples_dir / "departures.csv", "--horizon", 7, "--model", "patchtst"]
    for command in ("forecast", "backtest"):
        assert "pip install torch" in cli(command, *arguments, status=2).stderr
