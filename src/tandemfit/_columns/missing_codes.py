"""Numbers that stand for "missing", such as -9999: the one detector, for tables and for series.

A code is a number of a customary form that lies apart from all the other values of its column.
Since it could be real, it is read as missing only where that is all but certain; else reported.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._errors import notify
from tandemfit._text import counted, listing, printable, quoted

IN_FRAMES = "replace it with NaN and fit with missing='impute'"

_NINES = [10**digits - 1 for digits in range(2, 11)]
_UNSIGNED = [
    *(nines - less for nines in _NINES for less in (0, 1, 2)),  # surveys: 99, 98, 97
    *(nines // 9 * digit for nines in _NINES[:4] for digit in (7, 8)),
    *(float(f"{nines}.{places}") for nines in _NINES[:5] for places in (9, 99, 999)),
    *(9, 32767, 2**31 - 1, 1e20, 1e30, 1e36, 3.4028235e38),
]
_SIGNED = [-1, -7, -8, -666, -999.25, -32768, -(2**31), 65535, 9.96921e36]
# Keyed in single precision, in which instruments often store them.
_CODES = {
    float(np.float32(code)): float(code)
    for code in (*_UNSIGNED, *(-code for code in _UNSIGNED), *_SIGNED)
}
_FAR_RANGES = 5
"""A row to predict may well lie a few training ranges out, as on a trend."""


def as_code(value: float) -> float | None:
    """The code that a value spells, if it has the form of one."""
    if not abs(value) < 3.4028236e38:
        return None
    single = float(np.float32(value))
    code = _CODES.get(single)
    if code is None or code == value or abs(code) > 1e19:
        return code
    # In single precision 99999.999 is 100000, which is an ordinary number.
    return code if single == value and single % 1 else None


@dataclass(frozen=True)
class Fringe:
    """A column's range, without any values at its ends that have the form of codes. They merge."""

    low: float
    high: float
    codes: Mapping[float, int] = field(default_factory=dict)
    """How often each of those occurs."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Fringe":
        values, codes = values.astype(np.float64, copy=False), Counter[float]()
        while True:
            low, high = (float(end.reduce(values, initial=np.nan)) for end in (np.fmin, np.fmax))
            ends = {end: code for end in (low, high) if (code := as_code(end)) is not None}
            if not ends:
                return cls(low, high, codes)
            for end, code in ends.items():
                others = values[values != end]
                codes[code] += len(values) - len(others)
                values = others

    @classmethod
    def within(cls, ends: Sequence[float], values: Callable[[], NDArray[Any]]) -> "Fringe":
        """As ``of``, for a column whose range is known. Its values are seldom needed."""
        low, high = ends
        plain = low <= high and as_code(low) is None and as_code(high) is None
        return cls(low, high) if plain else cls.of(values())

    @classmethod
    def merge(cls, parts: Sequence["Fringe"]) -> "Fringe":
        low = np.fmin.reduce([part.low for part in parts])
        high = np.fmax.reduce([part.high for part in parts])
        return cls(float(low), float(high), sum((Counter(p.codes) for p in parts), Counter()))

    def suspects(self) -> dict[float, int]:
        """The codes that lie apart, with their counts."""
        low, high, found = self.low, self.high, {}
        for code in sorted(self.codes, key=lambda code: max(self.low - code, code - self.high)):
            if _is_apart(code, self.codes[code], low, high):
                found[code] = self.codes[code]
            else:
                low, high = min(low, code), max(high, code)
        return found

    def certain(self) -> list[float]:
        """The suspects that lie further from the rest than those spread, or alone below zero."""
        suspects = self.suspects()
        rest = [self.low, self.high, *(code for code in self.codes if code not in suspects)]
        low, high = min(rest), max(rest)
        # In a list of prices, 9.99 stands beside 2.99 and 3.99.
        prices = all(f"{end:.6g}".endswith("9") for end in (low, high))
        return [
            code
            for code in sorted(suspects)
            if low < high
            and _is_beyond(code, low, high, 1)
            and not (prices and 0 < code < 5 * high)
        ]


def far_codes(values: NDArray[Any], low: float, high: float) -> list[float]:
    """The codes among some values that a range alone gives away, however seldom they occur."""
    outside = values[(values < low) | (values > high)]
    with np.errstate(over="ignore"):
        outside = np.unique(outside[np.isin(outside.astype(np.float32), [*_CODES])])
    return [
        code
        for code in map(as_code, outside.tolist())
        if code and abs(code) >= 99 and low < high and _is_beyond(code, low, high, _FAR_RANGES)
    ]


def blanked(values: NDArray[Any], codes: Sequence[float]) -> NDArray[Any]:
    """A copy with NaN for the codes, in whichever precision they were stored."""
    values = values.astype(np.float64)
    with np.errstate(over="ignore"):
        near = np.isin(values.astype(np.float32), np.array(codes, np.float32))
    values[np.isin(values, [v for v in np.unique(values[near]) if as_code(v) in codes])] = np.nan
    return values


def _is_beyond(code: float, low: float, high: float, ranges: float) -> bool:
    return max(low - code, code - high) >= ranges * (high - low) or code < 0 <= low


def _is_apart(code: float, count: int, low: float, high: float) -> bool:
    """The shorter a code, the likelier it is to be an ordinary value, and the more it must show."""
    gap, width = max(low - code, code - high), high - low
    if not gap > 0:
        return False
    if abs(code) >= 99.9:
        return gap >= max(width / 4, abs(code) / 20) or code < 0 <= low
    if not width or (abs(code) < 10 and count < 3):
        return False
    if code == -1:
        return low > 0 and high >= 10
    return gap >= max(width, abs(code) / 4) or code < 0 <= low


def report_codes(fringes: Mapping[str, Fringe], in_python: str = IN_FRAMES) -> None:
    """Give a notice for each code found. ``in_python`` is the fix there, with {} for the code."""
    found = {name: fringe.suspects() for name, fringe in fringes.items() if fringe.codes}
    for code in dict.fromkeys(code for suspects in found.values() for code in suspects):
        names = [name for name, suspects in found.items() if code in suspects]
        count, text = sum(found[name][code] for name in names), f"{code:.11g}"
        # The plain flag holds for every column, and would take real values from some.
        is_real_elsewhere = any(
            code in fringe.codes or fringe.low <= code <= fringe.high
            for name, fringe in fringes.items()
            if name not in names
        )
        marks = [quoted(f"{name}={text}") for name in names[:3]] if is_real_elsewhere else [text]
        flags = printable(" ".join(f"--missing-value {mark}" for mark in marks))
        notify(
            f"{text} occurs {counted(count, 'time')} in {listing(names)}, far from the other "
            f"values, and is read as a number. If it marks missing data, "
            f"{in_python.format(text)} (in commands: {flags})."
        )


def as_missing(code: float) -> str:
    """Advice on a single value that has the form of a code."""
    flag = f"--missing-value {code:.11g}"
    return f"If it marks missing data, {IN_FRAMES} (in commands: {flag})."
