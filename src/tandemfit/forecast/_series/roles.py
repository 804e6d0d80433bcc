"""What the user said about a frame of series."""

import zoneinfo
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from tandemfit._arguments import require_choice
from tandemfit._errors import TandemfitError
from tandemfit._text import listing, quoted

DEFAULT_ID, DEFAULT_TIME, DEFAULT_TARGET = "unique_id", "ds", "y"


@dataclass(frozen=True)
class SeriesRoles:
    ids: tuple[str, ...] = (DEFAULT_ID,)
    times: tuple[str, ...] = (DEFAULT_TIME,)
    target: str = DEFAULT_TARGET
    known: tuple[str, ...] = ()
    freq: str | int | None = None
    gaps: str = "interpolate"
    duplicates: str = "error"
    missing_value: float | None = None
    share_within: tuple[str, ...] = ()
    time_zone: str | None = None
    horizon: int = 1
    hidden_cap: bool = False
    """Whether the last known column is a cap, and no covariate."""
    past: tuple[str, ...] = ()

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "SeriesRoles":
        """From a forecaster's arguments."""
        known, cap = _names(arguments["known"]), arguments.get("cap")
        hidden = isinstance(cap, str) and cap not in known
        return cls(
            _names(arguments["id_col"]),
            _names(arguments["time_col"]),
            str(arguments["target_col"]),
            known + _names(cap if hidden else None),
            arguments["freq"],
            arguments["gaps"],
            arguments["duplicates"],
            arguments["missing_value"],
            _names(arguments.get("share_within")),
            arguments["time_zone"],
            arguments["horizon"],
            hidden,
            _names(arguments.get("past")),
        )

    def check(self) -> None:
        require_choice("gaps", self.gaps, ("interpolate", "zero", "error"))
        require_choice("duplicates", self.duplicates, ("error", "first", "mean", "sum"))
        if self.missing_value is not None and not isinstance(self.missing_value, Real):
            raise TandemfitError(f"missing_value must be a number, not {self.missing_value!r}.")
        if self.time_zone is not None and str(self.time_zone) not in zoneinfo.available_timezones():
            raise TandemfitError(
                f"{quoted(self.time_zone)} is not a time zone, as Europe/Paris is."
            )
        keys = [*self.ids, *self.times]
        names = [*keys, self.target]
        if not (self.ids and self.times) or len(set(names)) < len(names) or "forecast" in keys:
            raise TandemfitError(
                "id_col, time_col and target_col must each name different columns, and the id and "
                f"the time cannot be called 'forecast'. They are {listing(names)}."
            )
        if taken := [
            name for name in self.past if [*names, *self.known, *self.past].count(name) > 1
        ]:
            raise TandemfitError(
                f"past= (--past) names {listing(dict.fromkeys(taken))}, which already has a role. "
                "A past column is a further number, known only up to the origin."
            )


def _names(columns: str | Sequence[str] | None) -> tuple[str, ...]:
    if columns is None:
        return ()
    return (str(columns),) if np.isscalar(columns) else tuple(map(str, columns))
