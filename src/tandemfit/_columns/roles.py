"""What the user said about the columns, before any data is seen."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tandemfit._arguments import require_choice
from tandemfit._errors import TandemfitError
from tandemfit._families import DEFAULT_FAMILY, FAMILIES, family_named, names

ColumnKey = str | int
"""A column's name, or its position."""

_CHOICES = {
    "family": tuple(FAMILIES),
    "missing": ("error", "impute"),
    "unseen": ("warn", "error", "ignore"),
    "out_of_range": ("warn", "clip", "error", "ignore"),
}


@dataclass(frozen=True, eq=False)
class Roles:
    """The estimators' arguments that concern columns, as the user gave them."""

    task: Any = None
    share_within: Any = None
    log: Any = None
    time: Any = None
    cv: Any = None
    categorical: Any = None
    cluster: Any = None
    random_intercepts: Any = None
    curves: Any = False
    family: str = DEFAULT_FAMILY
    exposure: Any = None
    missing: str = "error"
    unseen: str = "warn"
    out_of_range: str = "warn"

    def __post_init__(self) -> None:
        for argument, choices in _CHOICES.items():
            require_choice(argument, getattr(self, argument), choices)
        if self.exposure is not None and not family_named(self.family).takes_exposure:
            fitting = names(lambda family: family.takes_exposure)
            raise TandemfitError(
                "exposure is what a count or an amount is proportional to, so it needs "
                f"family={' or '.join(map(repr, fitting))} (--family {fitting[0]} in commands)."
            )
        if isinstance(self.cv, Integral) and int(self.cv) < 2:
            raise TandemfitError(f"cv must be at least 2 folds; got {self.cv!r}.")
        if self.time is not None and not (self.cv is None or isinstance(self.cv, Integral)):
            raise TandemfitError(
                "time and cv both define the folds. Give one of them, or give cv as the number "
                "of blocks of time."
            )

    @property
    def asks_for_folds(self) -> bool:
        """Whether the user chose the folds, so that leave-one-out answers another question."""
        return self.time is not None or self.cv is not None

    @property
    def is_automatic(self) -> bool:
        """Whether the form of the model is left to the rows: ``curves="auto"``."""
        return isinstance(self.curves, str) and self.curves == "auto"

    @property
    def reads_holes(self) -> bool:
        """Whether a hole is information, and a code such as -9999 is a hole."""
        return self.is_automatic and self.missing == "impute"

    @property
    def asks_for_terms(self) -> bool:
        """Whether the model may be more than a line for each task."""
        switch = self.curves is None or isinstance(self.curves, bool | np.bool_)
        curved = self.curves if switch else column_keys(self.curves, "curves")
        return bool(curved or column_keys(self.random_intercepts, "random_intercepts"))


def column_keys(value: Any, argument: str) -> list[ColumnKey]:
    """Read an argument that names no column, one, or several."""
    if value is None:
        return []
    several = isinstance(value, Iterable) and not isinstance(value, str)
    keys: list[ColumnKey] = []
    for key in value if several else [value]:
        if isinstance(key, bool) or not isinstance(key, str | Integral):
            raise TandemfitError(
                f"{argument} must be a column's name or position, or a list of them; got {key!r}."
            )
        keys.append(str(key) if isinstance(key, str) else int(key))
    return keys
