"""The eight grouped-regression tables, with their fixed training rows."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.harness import data_dir


@dataclass(frozen=True)
class Table:
    """Numeric features behind a ``task`` column of codes."""

    name: str
    X: pd.DataFrame
    y: np.ndarray
    train: np.ndarray

    @property
    def X_train(self):
        return self.X[self.train]

    @property
    def y_train(self):
        return self.y[self.train]

    @property
    def X_test(self):
        return self.X[~self.train]

    @property
    def y_test(self):
        return self.y[~self.train]

    def error(self, prediction):
        """Test mean squared error over the test target's variance."""
        return float(np.mean((self.y_test - prediction) ** 2) / self.y_test.var())


def load_tables(names=None):
    """Read the tables that ``reference/tables.json``, beside the data folder, describes."""
    folder = data_dir()
    specifications = json.loads((folder.parent / "reference" / "tables.json").read_text())
    masks = np.load(folder.parent / "reference" / "train_rows.npz")
    tables = []
    for name in names or specifications:
        specification = specifications[name]
        frame = pd.read_csv(folder / specification["file"], keep_default_na=False)
        frame[specification["log"]] = np.log(frame[specification["log"]])
        X = pd.get_dummies(frame[specification["features"]], drop_first=True).astype(float)
        X.insert(0, "task", frame.groupby(specification["task"]).ngroup())
        tables.append(Table(name, X, frame[specification["target"]].to_numpy(float), masks[name]))
    return tables
