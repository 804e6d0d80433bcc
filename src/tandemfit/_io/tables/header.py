"""Where the table lies in a text file: its separator, header and footer."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice, pairwise

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.decoding import parse_records
from tandemfit._io.tables.guesses import Guesses
from tandemfit._io.tables.numbers import MISSING_MARKS
from tandemfit._text import listing, name_key

Record = Sequence[str]

SAMPLE_ROWS = 200
_SAMPLE_CELLS = 10_000

# On a tie the earlier wins: a comma is the likeliest of these to stand inside a cell.
_SEPARATORS = "\t;|,"
_VALUE = re.compile(r"[-+−(.,$€£¥ ]*\d[-+−\d\s.,:/'%$€£¥()eETZ]*")
_DATE = re.compile(r"\d+[-/]\d+|\d\d?\.\d\d?\.\d\d")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt|totale|totaal|合计|合計|итого", re.I)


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
    spaced = agreement(" ") >= len(body) and any(map(_is_value, "".join(body[:1]).split()[1:]))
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
    numeric = [j for j, cells in enumerate(zip(*body, strict=True)) if _mostly_values(cells)]

    if stated_row == 0:
        return _name_columns([""] * width, list(filled.values()))[0], 0
    if stated_row is None:
        row = _row_with_names(filled, expected, width)
        row = _guess_row(filled, body, numeric, name) if row is None else row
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
    if units := len(below) > 1 and _is_units(rows[row + 1], numeric):
        guesses.tell("units", f"Row {row + 2} of {name} holds units, and was left out.")
    names, renamed = _name_columns(cells, below[units:])
    if renamed:
        message = f"{name} repeats a column's name; repeats are called {listing(renamed)}."
        guesses.tell("repeats", message)
    return names, row + 1 + units


def count_footer(records: Sequence[Record], width: int) -> int:
    """How many of a file's last rows are blank, notes or a row of totals."""
    rows = [[cell.strip() for cell in record] for record in records]
    end = len(rows)
    while end and not any(rows[end - 1]):
        end -= 1
    if width > 1:
        notes = end
        while notes and _could_be_note(rows[notes - 1]):
            notes -= 1
        # A row with only its first cell filled could be data, unless something sets it apart.
        apart = (i for i in range(notes, end) if len(rows[i]) < 2 or not rows[i][0])
        end = next(apart, end) if notes else end
    if end > 1:
        words = [(j, c) for j, c in enumerate(rows[end - 1]) if c and not _is_value(c)]
        is_dated = any(map(_DATE.match, rows[end - 1]))  # then "Total" is one series of many
        if len(words) == 1 and _TOTAL.fullmatch(words[0][1]) and not is_dated:
            column, word = words[0]
            end -= not any(row[column : column + 1] == [word] for row in rows[: end - 1])
    return len(rows) - end


def _could_be_note(cells: Record) -> bool:
    return not any(cells[1:]) and not any(map(_is_value, cells[:1]))


def _is_value(cell: str) -> bool:
    """Whether a cell looks like a number or a date. Casting decides what it really is."""
    return _VALUE.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING_MARKS and not _is_value(cell)


def _mostly_values(cells: Sequence[str]) -> bool:
    return sum(map(_is_value, cells)) > sum(map(_is_word, cells))


def _row_with_names(rows: dict[int, list[str]], names: Collection[str], width: int) -> int | None:
    keys = {name_key(name) for name in names if not _is_value(name)}
    hits = {
        index: (len(keys.intersection(map(name_key, cells))), sum(map(bool, cells)))
        for index, cells in islice(rows.items(), 50 if keys else 0)
        if 2 * sum(map(bool, cells)) >= width and not _is_detail(cells)
    }
    best = max(hits, key=hits.__getitem__, default=None)
    return best if best is not None and hits[best][0] else None


def _is_detail(cells: Record) -> bool:
    """A row such as "Date, 2024-01-31" above the table, whose key may be a column's name too."""
    return len(cells) > 1 and _is_value(cells[1]) and not any(cells[2:])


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
        return any(map(_is_word, cells)) and not any(map(_is_value, cells))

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
        if j in numeric and _is_word(cell) and all(_DATE.match(cells[j]) for cells in body):
            return first
    cells = under_numbers(first)
    if len(rows) > 1 and _mostly_values(cells) and not _could_be_names(filter(_is_value, cells)):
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
    return years or steps == {1} or (len(cells) > 2 and len(steps) == 1 and min(steps) > 0)


def _is_units(cells: Record, numeric: Sequence[int]) -> bool:
    """Whether the row below the header has units where every other row has numbers."""
    under = [cells[j] for j in numeric if j < len(cells)]
    if len(under) > 1 and set("".join(cells)) == {"-"}:  # no units, or a rule under the header
        return True
    words = [cell for cell in under if _is_word(cell)]
    if any(map(_is_value, under)) or any(re.search(r"\d\d|^\d", word) for word in words):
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
