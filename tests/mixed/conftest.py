import pandas as pd
import pytest

from benchmarks.studies import FOLDER
from tandemfit import MixedModel


@pytest.fixture(scope="session")
def growth(examples_dir):
    """The example study, with weights and trials. Do not change it in place."""
    rows = pd.read_csv(examples_dir / "growth.csv")
    trials = rows.aphids + 3
    return rows.assign(w=1 + rows.week / 2, trials=trials, share=rows.aphids / trials)


@pytest.fixture(scope="session")
def trial():
    """Three arms and four visits, with dropouts and a response of each family."""
    return pd.read_csv(FOLDER / "trial.csv")


@pytest.fixture(scope="session")
def field():
    """An unbalanced split plot."""
    return pd.read_csv(FOLDER / "field.csv")


@pytest.fixture(scope="session")
def complete(growth):
    return growth.dropna().reset_index(drop=True)


@pytest.fixture(scope="session")
def model(complete):
    return MixedModel("height ~ week * feed + (week | plant) + (1 | tray)").fit(complete)
