"""Several tables in one file, one below another, as analytics tools export a whole report."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise

from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.header import Record, is_value, is_word
from tandemfit._text import listing, name_key

_FEWEST_ROWS = 3  # fewer are an export's details, or a legend


def choose_table(
    records: Sequence[Record],
    name: str,
    header_row: int | None,
    expected: Collection[str],
    guesses: Guesses,
) -> range | None:
    """If there are several, the rows of that with the stated header, the names, or most cells."""
    rows = [[cell.strip() for cell in record] for record in records]
    starts: list[int] = []
    for index in (index for index in range(len(rows) - 1) if _is_header(rows, index)):
        # The same header again goes on with the same table, unless a comment introduces it.
        again = starts and _names(rows[starts[-1]]) == _names(rows[index])
        if not again or "".join(rows[index - 1]).startswith("#"):
            starts.append(index)
    if len(_sizes(rows, starts)) < 2 or header_row == 0:
        return None
    sizes = _sizes(rows, [0, *starts])  # the first may have a header that is not so plain
    if header_row is not None:
        return next((range(own.stop) for own in sizes if header_row <= own.stop), None)
    wanted = set(map(name_key, expected))
    chosen = max(sizes, key=lambda own: (len(wanted & _names(rows[own.start])), sizes[own]))
    others = listing((own.start + 1 for own in sizes if own != chosen), 10, last="or")
    names = listing(filter(None, rows[chosen.start]))
    guesses.tell(
        "tables",
        f"{name} holds {len(sizes)} tables. Read the one with {names}, in rows {chosen.start + 1} "
        f"to {chosen.stop}; for another, pass --header-row {others}.",
    )
    return chosen


def _sizes(rows: Sequence[Record], starts: Sequence[int]) -> dict[range, int]:
    """The rows of each table, and the number of its cells."""
    sizes = {}
    for start, stop in pairwise([*starts, len(rows)]):
        data = [index for index in range(start + 1, stop) if _is_data(rows[index])]
        if len(data) >= _FEWEST_ROWS:
            sizes[range(start, data[-1] + 1)] = sum(sum(map(bool, rows[index])) for index in data)
    return sizes


def _names(cells: Record) -> set[str]:
    return {name_key(cell) for cell in cells if cell}


def _is_header(rows: Sequence[Record], index: int) -> bool:
    """Different words or years, with a blank row or a title above them and values below."""
    if index and sum(map(bool, rows[index - 1])) > 1 and not rows[index - 1][0].startswith("#"):
        return False
    cells = list(filter(None, rows[index]))
    if not 1 < len(cells) == len(set(cells)) or not is_word(cells[0]) or cells[0].startswith("#"):
        return False
    years = [cell for cell in cells if not is_word(cell)]
    named = len(years) != 1 and all(re.fullmatch(r"(19|20)\d\d", cell) for cell in years)
    return named and _is_data(rows[index + 1])


def _is_data(cells: Record) -> bool:
    return len(cells) > 1 and not cells[0].startswith("#") and any(map(is_value, cells))
