import os
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from benchmarks.harness import find_data_dir
from tandemfit._cli import main

os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public data sets, which are not part of the project."""
    folder = find_data_dir()
    if folder is None:
        pytest.skip("the public data sets are in neither $TANDEMFIT_DATA nor ../shared/data")
    return folder


@pytest.fixture(scope="session")
def examples_dir():
    return Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="session")
def cli():
    """Run `tandemfit` in this process and check its exit status."""

    def run(*arguments, status=0, stdin=None):
        words = [str(argument) for argument in arguments]
        result = CliRunner().invoke(main, words, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
