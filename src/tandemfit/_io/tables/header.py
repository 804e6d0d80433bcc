"""Where the table lies in a text file: its separator and header."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, chain, islice, pairwise, takewhile

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells.judge import has_digit
from tandemfit._io.tables.cells.numbers import MISSING_MARKS, UNCALCULATED
from tandemfit._io.tables.cells.stacked import months_in
from tandemfit._io.tables.decoding import parse_records
from tandemfit._io.tables.guesses import Guesses
from tandemfit._text import counted, listing, name_key, quoted

Record = Sequence[str]

SAMPLE_ROWS = 200
_SAMPLE_CELLS = 10_000
_MOST_DETAILS = 20

# On a tie the earlier wins: a comma is the likeliest of these to stand inside a cell.
_SEPARATORS = "\t;|,"
_VALUE = re.compile(r"[-+−(.,$€£¥ ]*\d[-+−\d\s.,:/'%$€£¥()eETZ]*")
DATE = re.compile(r"\d+[-/]\d+|\d\d?\.\d\d?\.\d\d")
_COMPACT_DATE = re.compile(r"(19|20)\d\d([1-4]|[0-5]\d|[01]\d[0-3]\d)")
_TIME_NAME = re.compile(rf"{DATE.pattern}|(19|20)\d\d$")
_ROW_NUMBERS = re.compile(r"column_1|Unnamed: 0|\.\.\.1")


def tidy_name(cell: str) -> str:
    """A column's name without padding, a guard against formulas, or the ^ of a polars pattern."""
    name = " ".join(cell.lstrip("\ufeff").split())
    return re.sub(r"^'(?=[-=+@])|^\^+(?=.*\$$)", "", name)


def guess_separator(lines: Sequence[str]) -> str:
    """The mark that cuts the most rows into one and the same number of cells."""
    lines = [line for line in lines if line.strip()]
    if lines and (stated := re.fullmatch(r'"?sep=([ -~\t])"?\r?\n?', lines[0])):
        return stated[1]

    def agreement(separator: str) -> int:
        records = islice(parse_records(lines, separator), SAMPLE_ROWS)
        widths = Counter(len(record) for record in records if len(record) > 1)
        return max(widths.values(), default=0)

    scores = {separator: agreement(separator) for separator in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    body = [line.strip() for line in lines[1:]]
    if body and "," not in lines[0] and all(re.fullmatch(r"-?\d+(,\d+)?", line) for line in body):
        return ";" if scores[","] else ","  # one column, of numbers with decimal commas
    if scores[best]:
        return best
    # Spaces separate cells only if numbers stand among them; else this is one column of phrases.
    spaced = agreement(" ") >= len(body) and any(map(is_value, "".join(body[:1]).split()[1:]))
    return " " if spaced and " " in lines[0].strip() else ","


def find_header(
    records: Sequence[Record],
    name: str,
    stated_row: int | None,
    expected: Collection[str],
    guesses: Guesses,
) -> tuple[list[str], int]:
    """The columns' names, and the first row of data. Names that are `expected` settle doubts."""
    rows = {index: [cell.strip() for cell in record] for index, record in enumerate(records)}
    filled = {index: cells for index, cells in rows.items() if any(cells)}
    if not filled:
        raise TandemfitError(f"{name} is empty.")
    width = Counter(map(len, reversed(filled.values()))).most_common(1)[0][0]
    body = [cells for cells in list(filled.values())[len(filled) // 2 :] if len(cells) == width]
    body = body[: max(_SAMPLE_CELLS // width, 3)]
    numeric = [j for j, cells in enumerate(zip(*body, strict=True)) if mostly_values(cells)]

    if stated_row == 0:
        return _name_columns([""] * width, list(filled.values()))[0], 0
    if stated_row is None and (levels := _levels_of_names(rows, expected)):
        told = f"The names in {name} come from its first {levels[1]} rows"
        guesses.tell("levels", f"{told} (override with --header-row).")
        return _name_columns(levels[0], body)[0], levels[1]
    if stated_row is None:
        row = _row_with_names(filled, expected, width)
        row = _guess_row(filled, body, numeric, name) if row is None else row
        if row - 1 in filled and _joined(rows[row - 1], rows[row], expected, rows[row]):
            row -= 1
        if row > min(filled):
            guesses.tell(
                "header",
                f"The header of {name} is row {row + 1}; what stands above it was left out "
                "(override with --header-row).",
            )
    elif (row := stated_row - 1) not in filled:
        raise TandemfitError(f"Row {stated_row} of {name} is empty, so it cannot be the header.")

    cells, below = rows[row], [cells for index, cells in filled.items() if index > row]
    if _lacks_corner(cells, below):
        cells = ["", *cells]
    extra = _rows_of_notes(rows, row, numeric) if len(below) > 1 else 0
    under = rows.get(row + 1, [])
    is_text = len(below) > 1 and not mostly_values([under[j] for j in numeric if j < len(under)])
    if numeric and is_text and (joined := _joined(cells, under, expected, cells)):
        cells, extra = joined, max(extra, 1)
        guesses.tell(
            "levels", f"The names in {name} join rows {row + 1} and {row + 2}: {quoted(cells[-1])}."
        )
    elif extra:
        which = (
            f"Row {row + 2} of {name} holds units, and was"
            if extra == 1
            else (f"Rows {row + 2} and {row + 3} of {name} describe the columns, and were")
        )
        guesses.tell("units", f"{which} left out.")
    if details := _rows_of_details(rows, row + 1 + extra, len(cells)):
        first = next(filter(None, chain.from_iterable(below[extra:])))
        guesses.tell(
            "details",
            f"Left out {counted(details, 'row')} of details or totals under the header of {name}, "
            f"from {quoted(first)} on.",
        )
        extra += details
    names, renamed = _name_columns(cells, below[extra:])
    if renamed:
        message = f"{name} repeats a column's name; repeats are called {listing(renamed)}."
        guesses.tell("repeats", message)
    return names, row + 1 + extra


def row_number_column(
    names: Sequence[str], above: Sequence[Record], below: Sequence[Record]
) -> str | None:
    """The first column, if it has no name of its own and holds whole numbers, as an index does."""
    if not above or len(names) < 2 or not _ROW_NUMBERS.fullmatch(names[0]):
        return None
    if names[0] == "column_1" and any(cells[:1] == ["column_1"] for cells in above):
        return None
    cells = [row[0].strip() for row in below if any(row[:1])]
    return names[0] if sum(map(str.isdecimal, cells)) > 0.9 * len(cells) else None


def sparse_columns(names: Sequence[str], below: Sequence[Record]) -> tuple[str, ...]:
    """The columns that are blank so often that they may be given only on a group's first row."""
    rows = [row for row in below if len(row) >= len(names) and any(row)]
    return tuple(
        name
        for name, cells in zip(names, zip(*rows, strict=False), strict=False)
        if 4 * sum(map(cells.count, ("", " ", "NA", "."))) >= len(cells)
    )


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number or a date. Casting decides what it really is."""
    return _VALUE.fullmatch(cell) is not None


def is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_MARKS and cell != UNCALCULATED and not is_value(cell)


def mostly_values(cells: Sequence[str]) -> bool:
    return sum(map(is_value, cells)) > sum(map(is_word, cells))


def _row_with_names(rows: dict[int, list[str]], names: Collection[str], width: int) -> int | None:
    keys = {name_key(name) for name in names if not is_value(name)}
    hits = {
        index: (len(keys.intersection(map(name_key, cells))), sum(map(bool, cells)))
        for index, cells in islice(rows.items(), 50 if keys else 0)
        if 2 * sum(map(bool, cells)) >= width and not _is_detail(cells)
    }
    best = max(hits, key=hits.__getitem__, default=None)
    return best if best is not None and hits[best][0] else None


def _is_detail(cells: Record) -> bool:
    """A row such as "Date, 2024-01-31" above the table, whose key may be a column's name too."""
    return len(cells) > 1 and is_value(cells[1]) and not any(cells[2:])


def _guess_row(
    rows: dict[int, list[str]], body: Sequence[Record], numeric: Sequence[int], name: str
) -> int:
    """The header is the row of words, as wide as the data, that stands above the first values."""
    used = sum(any(cells) for cells in zip(*body, strict=True))
    wide = [i for i, cells in rows.items() if sum(map(bool, cells)) >= max(min(used, 2), used / 2)]
    wide = wide or list(rows)

    def under_numbers(index: int) -> list[str]:
        return [rows[index][j] for j in numeric if j < len(rows[index])]

    def is_wordy(index: int) -> bool:
        cells = under_numbers(index)
        return any(map(is_word, cells)) and not any(map(is_value, cells))

    def distinct(index: int) -> int:
        return len(set(rows[index]) - {""})

    # Details of an export (a key and a value on each row) end at a blank row or where the wide
    # rows begin; so look for words first, and only then settle for the first wide row.
    first = next((i for i in wide if sum(map(bool, rows[i])) >= used - 1), wide[0])
    after_gap = [i for i in wide[:20] if i > first and i - 1 not in rows and is_wordy(i)]
    if after_gap and distinct(after_gap[0]) >= distinct(first):
        first = after_gap[0]
    while first + 1 in rows and is_wordy(first + 1) and distinct(first + 1) > distinct(first):
        first += 1  # what stood above was a title, or names for groups of columns

    # A word over a column of dates marks a header, even if series are named by their numbers.
    for j, cell in enumerate(rows[first]):
        if j in numeric and is_word(cell) and all(DATE.match(cells[j]) for cells in body):
            return first
    cells = under_numbers(first)
    # Dates over columns of plain numbers are their names: time runs across the table.
    dated = [j for j in numeric if j < len(rows[first]) and DATE.match(rows[first][j])]
    if len(dated) > len(cells) / 2 and not any(DATE.match(body[-1][j]) for j in dated):
        return first
    if len(rows) > 1 and mostly_values(cells) and not _could_be_names(filter(is_value, cells)):
        if len(above := rows.get(first - 1, [])) == len(rows[first]) == 2 and not above[0]:
            return first - 1  # pandas writes a series so, when its index has no name
        raise TandemfitError(
            f"{name} seems to have no header: row {first + 1} holds values. Pass --header-row 0 "
            "to call the columns column_1, column_2 and so on, or give the header's row."
        )
    return first


def _could_be_names(values: Iterable[str]) -> bool:
    """Numbers that name columns are years, or rise in equal steps: 0, 1, 2 or 400, 410, 420."""
    cells = list(values)
    if not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return False
    steps = {int(b) - int(a) for a, b in pairwise(cells)}
    years = len(cells) > 1 and all(1900 <= int(cell) <= 2100 for cell in cells)
    # Months and weeks as 202401, and days as 20240131, which jump at the turn of a year.
    periods = len(cells) > 2 and min(steps) > 0 and all(map(_COMPACT_DATE.fullmatch, cells))
    return (
        years or periods or steps == {1} or (len(cells) > 2 and len(steps) == 1 and min(steps) > 0)
    )


def _joined(
    upper: Record, lower: Record, expected: Collection[str], alone: Record
) -> list[str] | None:
    """Names from two rows, where neither tells the columns apart and the pair does.

    An `expected` name that the one row `alone` gives shows that the user means that row.
    """
    if len(upper) != len(lower):
        return None
    spread = _spread(upper)
    names = [
        " ".join(dict.fromkeys(filter(None, pair))) for pair in zip(spread, lower, strict=True)
    ]

    def repeats(cells: Record) -> bool:
        return len(set(filter(None, cells))) < sum(map(bool, cells))

    if not (repeats(spread) and repeats(lower)) or repeats(names):
        return None
    lost = set(map(name_key, _name_columns(alone, [])[0])) - set(map(name_key, names))
    return None if lost & set(map(name_key, expected)) else names


def _rows_of_notes(rows: dict[int, list[str]], row: int, numeric: Sequence[int]) -> int:
    """Under the header may stand units; survey exports have the questions, and then their ids."""
    ids = rows.get(row + 2, [])
    if any(ids) and all(cell.startswith('{"') for cell in ids if cell):
        return 0 if any(cell.startswith('{"') for cell in rows[row + 1]) else 2
    return int(_is_units(rows[row + 1], numeric))


def _rows_of_details(rows: dict[int, list[str]], start: int, width: int) -> int:
    """An analytics tool's grand total; or rows such as "Unit, Index" above the times."""
    if [cell.lower() for cell in rows.get(start, [])[width:]] == ["grand total"]:
        return 1
    firsts = [cells[0] if cells else "" for cells in islice(rows.values(), start, None)]
    keys = list(takewhile(lambda cell: is_word(cell) and not has_digit(cell), firsts))
    times = [cell for cell in firsts[len(keys) :][:_MOST_DETAILS] if cell]
    if not 1 < len(set(keys)) == len(keys) <= _MOST_DETAILS or len(times) < 3:
        return 0
    described = not mostly_values([c for i in range(len(keys)) for c in rows[start + i][1:]])
    return len(keys) * (described and all(DATE.match(c) or months_in(c) for c in times))


def _levels_of_names(
    rows: dict[int, list[str]], expected: Collection[str]
) -> tuple[list[str], int] | None:
    """The names and the first row of data, if the header is as pandas writes levels of columns.

    That is a row for each level, and then a row that holds only the names of the index.
    """
    last = next((i for i in (2, 3) if any(rows.get(i, [])[:1]) and not rows[i][-1]), None)
    if last is None or not any(rows.get(last + 1, [])):
        return None
    index = list(takewhile(bool, rows[last]))
    levels = [rows[i][len(index) :] for i in range(last)]
    corner = {name_key(cell) for i in range(last) for cell in rows[i][: len(index)]}
    if (
        not all(map(is_word, index))
        or any(rows[last][len(index) :])
        or any(len(level) != len(rows[last]) - len(index) or not level[0] for level in levels)
        or mostly_values(levels[0])
        or not mostly_values(rows[last + 1][len(index) :])
        or not _are_levels(_spread(levels[0]), levels[-1])
        or corner.intersection(map(name_key, expected))
        # More such rows would be the headings of sections.
        or any(
            i > last and any(map(is_word, r[:1])) and not any(r[1:])
            for i, r in islice(rows.items(), last + 20)
        )
    ):
        return None
    spread = [_spread(level) for level in levels]
    telling = [level for level in spread if len(set(level)) > 1] or spread[:1]
    return [*index, *map(" ".join, zip(*telling, strict=True))], last + 1


def _are_levels(upper: Record, lower: Record) -> bool:
    """One of them repeats its names; and the lower is of words or times, unlike a row of data."""
    if len(set(upper)) < len(upper):
        return not mostly_values(lower) or all(map(_TIME_NAME.match, lower[:-1]))
    return len(lower) > len(set(lower)) == 1 and is_word(lower[0])


def _spread(cells: Record) -> list[str]:
    """In a row of names for groups of columns, a blank continues the name on its left."""
    return list(accumulate(cells, lambda left, cell: cell or left, initial=""))[1:]


def _is_units(cells: Record, numeric: Sequence[int]) -> bool:
    """Whether the row below the header has units where every other row has numbers."""
    under = [cells[j] for j in numeric if j < len(cells)]
    if len(under) > 1 and set("".join(cells)) == {"-"}:  # no units, or a rule under the header
        return True
    words = [cell for cell in under if is_word(cell)]
    if any(map(is_value, under)) or any(re.search(r"\d\d|^\d", word) for word in words):
        return False
    return len(words) > 1 or any(re.match(r"[(\[$€£¥%°]", word) for word in words)


def _lacks_corner(header: Record, below: Sequence[Record]) -> bool:
    """R's write.table names every column but the first, which counts the rows."""
    counts = [str(row) for row in range(1, len(below) + 1)]
    longer = all(len(cells) == len(header) + 1 and cells[-1] for cells in below)
    return len(below) > 1 and longer and [cells[0] for cells in below] == counts


def _name_columns(cells: Record, below: Sequence[Record]) -> tuple[list[str], list[str]]:
    """A name for each column, empty where it has no values either; and those given to repeats."""
    names, renamed, taken = [], [], set[str]()
    written = list(map(tidy_name, cells))
    reserved = set(written)
    for position, name in enumerate(written):
        if not name and any(any(row[position : position + 1]) for row in below):
            name = f"column_{position + 1}"
        if name in taken:
            stem, number = name, 2
            while (name := f"{stem}_{number}") in taken or name in reserved:
                number += 1
            renamed.append(name)
        if name:
            taken.add(name)
        names.append(name)
    return names, renamed
