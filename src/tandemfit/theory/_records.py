"""Results that print as tables."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._text import Table, format_number, quoted
from tandemfit.theory._risk.design import as_floats

Penalty = Literal["alpha_shared", "alpha_task"]


class Printable:
    """Prints and renders in a notebook as its `table`, which also converts to a frame."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().to_text()

    def _repr_html_(self) -> str:
        return self.table().to_html()


@dataclass(frozen=True, eq=False, repr=False)
class Risk(Printable):
    """Mean squared errors per row, summed over targets. Each is (T,)."""

    train: Floats
    test: Floats
    """On new rows: ``signal + noise``."""
    signal: Floats
    """What would remain on noiseless data: the part of the coefficients that is not learnt."""
    noise: Floats
    """The new row's own noise, and the training noise that the fit passes on."""

    def table(self) -> Table:
        return Table(
            {"task": np.arange(len(self.test)), **vars(self)},
            title=f"Expected risk. Mean over tasks: train {format_number(self.train.mean())},"
            f" test {format_number(self.test.mean())}.",
        )


@dataclass(frozen=True, eq=False, repr=False)
class RiskCurve(Printable):
    """Risk as one penalty varies and the others stay."""

    over: Penalty
    values: Floats
    """(P,) the penalties, ascending."""
    train: Floats
    """(P,) the mean of `task_train`."""
    test: Floats
    """(P,) the mean of `task_test`."""
    task_train: Floats
    """(P, T)"""
    task_test: Floats
    """(P, T)"""
    fitted: float | None = None
    """The model's own penalty, for a curve estimated from one; the median if it has several."""

    @property
    def best(self) -> float:
        """The value with the lowest test risk."""
        return float(self.values[np.argmin(self.test)])

    def table(self) -> Table:
        return Table(
            {self.over: self.values, "train": self.train, "test": self.test},
            title=f"Risk over {self.over}: lowest at {format_number(self.best)}.",
        )


def curve_values(over: str, values: ArrayLike | None, low: float, high: float) -> Floats:
    """The checked and sorted penalties of a curve; by default 50 from ``low`` to ``high``."""
    if over not in ("alpha_shared", "alpha_task"):
        raise TandemfitError(f"over is {quoted(over)}. Use 'alpha_shared' or 'alpha_task'.")
    if values is None:
        return np.geomspace(low, high, 50)
    penalties = as_floats(values, over, low=0, infinite=True)
    if penalties.ndim != 1 or not penalties.size:
        raise TandemfitError(f"The curve's values have shape {penalties.shape}. Give a flat list.")
    return np.sort(penalties)
