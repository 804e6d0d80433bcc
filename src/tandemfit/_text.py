"""The one formatter: numbers, names and tables as text that is safe to show."""

import difflib
import html
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date, datetime, time
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from tandemfit._errors import TandemfitError

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

_WIDEST_CELL = 48
_ROWS_SHOWN = 60
_DIRECTION_MARKS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spell out control characters, which could move the cursor or reorder a terminal's line."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1]
        if char in _DIRECTION_MARKS or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")
        else char
        for char in text
    )


def format_number(value: float, digits: int = 4) -> str:
    """About `digits` significant digits: 0.01235, 12.35, 123,457, 1.235e-07. NaN is a dash."""
    if isinstance(value, Integral):
        return f"{value:,}"
    if math.isnan(value):
        return "-"
    if 10 ** (digits - 1) <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:.{digits}g}"


def format_like(value: float, error: float, digits: int = 3) -> str:
    """An estimate, to the decimal at which its error has `digits` digits."""
    if not (1e-7 < error < 1e9 and abs(value) < 1e12):
        return format_number(value)
    decimals = max(digits - 1 - math.floor(math.log10(error)), 0)
    return f"{round(value, decimals) + 0.0:,.{decimals}f}"


def format_percent(share: float, *, signed: bool = False, decimals: int = 1) -> str:
    """A share as a percentage: 0.123 is 12.3%."""
    if math.isnan(share):
        return "-"
    return f"{round(100 * share, decimals) + 0.0:{'+' if signed else ''},.{decimals}f}%"


def format_bytes(size: float) -> str:
    """A size in decimal units: 1.5 GB."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{format_number(size, 3)} TB"


def format_value(value: object) -> str:
    """Any cell as one short, printable line. Whole numbers are often labels, so stay ungrouped."""
    if value is None:
        return "-"
    if isinstance(value, tuple):
        return _shorten(", ".join(map(format_value, value)))
    if isinstance(value, Real) and not isinstance(value, Integral):
        return format_number(float(value))
    return _shorten(printable(str(value)))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """'1 row', '1,200 rows'."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def quoted(value: object) -> str:
    """A user's name or value, for a message. Text gets quotes; numbers do not."""
    if isinstance(value, tuple):
        return f"({', '.join(map(quoted, value))})"
    text = _shorten(printable(str(value)), 80)
    return f"'{text}'" if isinstance(value, str) else text


def listing(values: Iterable[object], limit: int = 5, *, last: str = "and") -> str:
    """Quoted values in a sentence: "'a', 'b' and 'c'", or "'a', 'b' and 98 more"."""
    items = list(values)
    words = [quoted(item) for item in items[:limit]]
    if len(items) > limit:
        words.append(f"{len(items) - limit:,} more")
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def name_words(name: str) -> str:
    """A column's name as words in lower case: ``yearVeh`` and ``Year.Veh`` are "year veh"."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).strip().lower()


def name_key(name: object) -> str:
    """What is left of a column's name without case, spacing, underscores and Unicode spelling."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().replace("_", " ").split())


def _near_names(name: str, names: Iterable[str]) -> list[str]:
    """The names that a mistyped `name` most likely meant, best first."""
    by_key = {name_key(candidate): candidate for candidate in names}
    key = name_key(name)
    close = difflib.get_close_matches(key, by_key, n=3)
    close += [other for other in by_key if len(key) > 2 and key in other and other not in close]
    return [by_key[other] for other in close[:3]]


def match_name(name: str, names: Sequence[str]) -> str | None:
    """`name` itself, or else the only one of `names` that differs just in case or spacing."""
    if name in names:
        return name
    key = name_key(name)
    matches = [other for other in names if name_key(other) == key]
    return matches[0] if len(matches) == 1 else None


def find_name(name: str, names: Sequence[str], where: str = "the data") -> str:
    """As `match_name`, but a miss is an error that lists the near names."""
    if (match := match_name(name, names)) is not None:
        return match
    near = _near_names(name, names)
    hint = (
        f"Did you mean {listing(near, last='or')}?"
        if near
        else f"The columns are {listing(names, 12)}."
    )
    raise TandemfitError(f"There is no column {quoted(name)} in {where}. {hint}")


def jsonable(value: Any) -> Any:
    """Plain lists, dictionaries and scalars for strict JSON. NaN and infinities become null."""
    if isinstance(value, Table):
        return value.to_records()
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    value = _plain(value)
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, date | datetime | time):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)


class Table:
    """Named columns of equal length that print, render in a notebook and convert to frames.

    `formats` maps a column to the function that shows its cells, and `note` follows the rows.
    A long table prints its first rows; conversions hold every row, unrounded.
    """

    def __init__(
        self,
        columns: Mapping[str, Any],
        *,
        title: str = "",
        note: str = "",
        formats: Mapping[str, Callable[[Any], str]] | None = None,
    ) -> None:
        if len({len(values) for values in columns.values()}) > 1:
            raise ValueError("The columns of a table must have one length.")
        self._columns = dict(columns)
        self._formats = dict(formats or {})
        self.title = title
        self.note = note

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return self.to_html()

    def take(self, rows: Iterable[int]) -> "Table":
        """The given rows, in the given order."""
        positions = [int(row) for row in rows]
        columns = {
            name: [_plain(values[row]) for row in positions]
            for name, values in self._columns.items()
        }
        return Table(columns, title=self.title, note=self.note, formats=self._formats)

    def to_records(self) -> list[dict[str, Any]]:
        """A dictionary per row, ready for JSON."""
        cells = [jsonable(list(_plain(values))) for values in self._columns.values()]
        return [dict(zip(self._columns, row, strict=True)) for row in zip(*cells, strict=True)]

    def to_pandas(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._columns)

    def to_polars(self) -> "pl.DataFrame":
        """A polars frame. Tuples, which no column type holds, are joined into text."""
        import polars as pl

        def series(name: str, values: Any) -> pl.Series:
            if getattr(values, "dtype", None) not in (None, object):
                return pl.Series(name, values)
            cells = [", ".join(map(str, v)) if isinstance(v, tuple) else _plain(v) for v in values]
            return pl.Series(name, cells, strict=False)

        return pl.DataFrame([series(name, values) for name, values in self._columns.items()])

    def to_text(self, max_rows: int | None = _ROWS_SHOWN) -> str:
        """Aligned plain text, with numbers to the right."""
        from rich.cells import cell_len

        shown, footer = self._shown(max_rows)
        padded = []
        for name, (cells, numeric) in shown.items():
            cells = [printable(name), *cells]
            width = max(map(cell_len, cells))
            gaps = [" " * (width - cell_len(cell)) for cell in cells]
            padded.append([g + c if numeric else c + g for g, c in zip(gaps, cells, strict=True)])
        rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        lines = [*self.title.splitlines(), *rows, *footer]
        return "\n".join(map(printable, lines))

    def to_html(self, max_rows: int | None = _ROWS_SHOWN) -> str:
        """An HTML table in which every name and cell is escaped."""
        shown, footer = self._shown(max_rows)

        def cell(tag: str, text: str, numeric: bool) -> str:
            side = "right" if numeric else "left"
            return f'<{tag} style="text-align:{side}">{html.escape(text)}</{tag}>'

        head = "".join(cell("th", printable(name), column[1]) for name, column in shown.items())
        columns = [[cell("td", text, right) for text in cells] for cells, right in shown.values()]
        body = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*columns, strict=True))
        return (
            "".join(f"<p>{html.escape(line)}</p>" for line in self.title.splitlines() if line)
            + f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
            + "".join(f"<p>{html.escape(line)}</p>" for line in footer if line)
        )

    def _shown(self, max_rows: int | None) -> tuple[dict[str, tuple[list[str], bool]], list[str]]:
        """Per column, the cells as text and whether they are numbers; and the closing lines."""
        count = len(self) if max_rows is None else min(len(self), max_rows)
        shown = {}
        for name, values in self.take(range(count))._columns.items():
            show = self._formats.get(name, format_value)
            numeric = all(value is None or isinstance(value, Real) for value in values)
            shown[name] = (["-" if v is None else printable(show(v)) for v in values], numeric)
        more = [f"... and {counted(len(self) - count, 'more row')}"] if count < len(self) else []
        return shown, [*more, *self.note.splitlines()]


def _plain(value: Any) -> Any:
    """Python's own objects in place of NumPy's."""
    if not hasattr(value, "tolist"):
        return value
    if getattr(getattr(value, "dtype", None), "kind", "") == "M" and "[ns]" in str(value.dtype):
        value = value.astype("datetime64[us]")  # nanoseconds would come back as integers
    return value.tolist()


def _shorten(text: str, limit: int = _WIDEST_CELL) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
