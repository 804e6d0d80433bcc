"""Rows that are not data: totals, means and notes below a table, and subtotals within it."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._io.tables.casting import sample_of
from tandemfit._io.tables.cells import judge, numbers, stacked
from tandemfit._io.tables.header import DATE, Record, is_value, is_word, mostly_values

_SUMS = "(?:grand |sub-? ?)?totals?|sum|summe|zwischensumme|(?:ins)?gesamt|totale|totaal"
_SUMS += "|合计|合計|итого"
_MEANS = "mean|average|avg|mittelwert|durchschnitt|moyenne|promedio"
# These are also names and codes (Max, SD), so they count only beside a sum or a mean.
_OTHERS = (
    r"median|min(imum)?|max(imum)?|count|n|range|var(iance)?|s\.?[de]m?\.?|\d\d%"
    r"|(std?|standard)\.? ?(dev(iation)?|err(or)?)?\.?"
)
_SUM, _MEAN, _OTHER = (re.compile(f"(?:{words}):?", re.I) for words in (_SUMS, _MEANS, _OTHERS))
_SUBTOTAL = rf"(?i)(?-u:\b)(?:{_SUMS}|{_MEANS}|(?:over)?all)(?-u:\b)|合计|合計|итого"
_NOTE = re.compile(r"(data )?(sources?|notes?|footnotes?|quelle|fuente)\s*:|©", re.I)
_MOST_NOTES = 40
_MOST_KEYS, _MOST_PERIODS = 12, 5_000
# Among fewer rows, a label such as "Average" may well occur only in the last.
_ROWS_TO_JUDGE = 30


def count_footer(records: Sequence[Record], width: int) -> int:
    """How many of a file's last rows are blank, notes, or totals and means."""
    rows = [[cell.strip() for cell in record] for record in records]
    end = _without_blanks(rows, len(rows))
    if width > 1:
        notes = end
        while notes and _could_be_note(rows[notes - 1]):
            notes -= 1
        # A row with only its first cell filled could be data, unless something sets it apart.
        apart = (
            i
            for i in range(notes, end)
            if len(rows[i]) < 2 or not rows[i][0] or _is_marked(rows[i])
        )
        end = _without_blanks(rows, next(apart, end)) if notes else end
        end = _without_blanks(rows, _legend_start(rows[:end], width))
    return len(rows) - _without_blanks(rows, _summary_start(rows[:end], width))


def _without_blanks(rows: Sequence[Record], end: int) -> int:
    while end and not any(rows[end - 1]):
        end -= 1
    return end


def _could_be_note(cells: Record) -> bool:
    is_alone = not any(cells[1:]) and not any(map(is_value, cells[:1]))
    return is_alone or _is_marked(cells)


def _is_marked(cells: Record) -> bool:
    note = _NOTE.match(cells[0])
    if note and note.end() < len(cells[0]):
        return True
    return bool(note or cells[0].startswith(("*", "†", "‡"))) and not any(map(is_value, cells))


def _value_columns(rows: Sequence[Record], width: int) -> list[int]:
    full = [cells for cells in rows if len(cells) == width][-_MOST_NOTES:]
    return [j for j, cells in enumerate(zip(*full, strict=True)) if mostly_values(cells)]


def _legend_start(rows: Sequence[Record], width: int) -> int:
    """The blank row after which no row is like the data; else the number of rows."""
    for gap in range(max(len(rows) - _MOST_NOTES, 2), len(rows)):
        if any(rows[gap]) or not (any(rows[gap - 1]) and any(rows[gap - 2])):
            continue
        numeric, labels = _value_columns(rows[:gap], width), {c[0] for c in rows[:gap] if c}
        if all(_is_legend(cells, width, numeric, labels) for cells in rows[gap:]):
            return gap
    return len(rows)


def _is_legend(cells: Record, width: int, numeric: Sequence[int], labels: set[str]) -> bool:
    if _could_be_note(cells):
        return True
    if cells[0] in labels - {""} or is_value(cells[0]):
        return False
    under = [cells[j] for j in numeric if j < len(cells)]
    if len(cells) != width or (0 in numeric and is_word(cells[0]) and not all(cells)):
        return True
    return any(map(is_word, under)) and not any(map(is_value, under))


def _summary_start(rows: Sequence[Record], width: int) -> int:
    """The first of the closing rows that each hold values and one word, such as Total or SD."""
    block: list[tuple[int, int, str]] = []
    for index in reversed(range(1, len(rows))):
        cells = rows[index]
        if not any(cells):
            continue
        words = [(j, c) for j, c in enumerate(cells) if is_word(c) or (j == 0 and c[2:] == "%")]
        if len(words) != 1 or any(
            map(DATE.match, cells)
        ):  # with a date, Total is one series of many
            break
        column, word = words[0]
        if not any(kind.fullmatch(word) for kind in (_SUM, _MEAN, _OTHER)):
            break
        if any(row[column : column + 1] == [word] for row in rows[:index]):
            break
        block.append((index, column, word))
    while block and block[-1][2].lower() not in ("count", "n") and _OTHER.fullmatch(block[-1][2]):
        start, column, _ = block[-1]
        if len(block) > 2 or column in _value_columns(rows[:start], width):
            break
        block.pop()
    if len(block) > 1 and block[-1][0] < len(block) + 3:  # too few rows to have such a summary
        del block[1:]
    if not block:
        return len(rows)
    start, column, _ = block[-1]
    words_found = [word for *_, word in block]
    has_mean = any(map(_MEAN.fullmatch, words_found))
    is_plain = len(block) > 1 or start >= _ROWS_TO_JUDGE
    among_values = width > 1 and column in _value_columns(rows[:start], width)
    is_summary = any(map(_SUM.fullmatch, words_found)) or (has_mean and is_plain) or among_values
    return start if is_summary else len(rows)


def may_hold_totals(text: str) -> bool:
    return bool(pl.Series([text]).str.contains(_SUBTOTAL)[0])


def may_stack_periods(text: str, names: Sequence[str]) -> bool:
    return any(map(stacked.names_months, names)) or pl.Series([text]).str.contains(stacked.HINT)[0]


def find_subtotals(cells: pl.DataFrame) -> tuple[list[int], bool]:
    """The rows that are called totals or means, and are those of the rows above or below them.

    Also whether they could be a series of their own, as "2020, Total" is beside "2020, North".
    """
    if (closing := _closing_subtotals(cells))[0]:
        return closing
    opening, are_series = _closing_subtotals(cells.reverse())
    return [len(cells) - 1 - row for row in reversed(opening)], are_series


def find_longer_periods(cells: pl.DataFrame, names: Sequence[str]) -> list[int]:
    """The rows for years or quarters among those for the same series' months, and the like."""
    for column, name in zip(cells[:, :_MOST_KEYS], names, strict=False):
        if column.n_unique() > _MOST_PERIODS:
            continue
        longer = stacked.summaries(dict(column.drop_nulls().value_counts().rows()), name)
        if not (rows := column.is_in(longer).fill_null(False)).any():
            continue
        # Q5 may be a question, Annual a plan, and some calendars do have thirteen months.
        dated = all(map(stacked.has_year, column.drop_nulls().unique()))
        if not dated and not _restate_their_runs(cells.drop(column.name), rows.to_numpy()):
            continue
        # Rows with a label of their own, such as a region, are a series that has only years.
        for other in cells.drop(column.name):
            own, usual = (set(other.filter(which).drop_nulls()) for which in (rows, ~rows))
            spells_period = len(usual) >= column.filter(~rows).n_unique()
            if own - usual and not spells_period and judge.kind_of(sample_of(other)) == "text":
                return []
        return rows.arg_true().to_list()
    return []


def _restate_their_runs(cells: pl.DataFrame, called: Bools) -> bool:
    """Whether in some column they are the sums or means of the rows above them, or below."""
    for values in (found for text in cells if (found := _numbers(text)) is not None):
        given = values[np.isfinite(values)]
        decimals = next((d for d in (0, 1) if (given == given.round(d)).all()), 2)
        rounding = min(0.51 / 10**decimals, float(np.ptp(given)) / 100) if len(given) else 0
        for step in 1, -1:
            lengths = np.diff(np.flatnonzero(called[::step]), prepend=-1) - 1
            if _restates(values[::step], called[::step], lengths, rounding).mean() >= 0.75:
                return True
    return False


def _closing_subtotals(cells: pl.DataFrame) -> tuple[list[int], bool]:
    hits = cells.select(pl.all().str.contains(_SUBTOTAL).fill_null(False))
    called = hits.select(pl.any_horizontal(pl.all())).to_series().to_numpy().copy()
    if not called.any():
        return [], False
    column = cells[max(hits, key=pl.Series.sum).name]
    is_other = column.str.contains(f"(?i)^(?:{_OTHERS}):?$").fill_null(False).to_numpy()
    if not (is_other & ~np.append(False, (called | is_other)[:-1])).any():
        called |= is_other
    ends = np.flatnonzero(called)
    lengths = np.diff(ends, prepend=-1) - 1
    if len(ends) > lengths.sum() * 2 or lengths.sum() < max(0.8 * (~called).sum(), 4):
        return [], False
    agree, filled, telling = np.zeros((3, len(ends)), int)
    for values in (found for text in cells if (found := _numbers(text)) is not None):
        restated = _restates(values, called, lengths)
        agree += restated
        filled += ~np.isnan(values[ends]) & (values[ends] != values[ends - 1])
        # Among years or grades, a value is often the mean or sum of a few others by chance.
        telling += restated & ~np.isin(values[ends], values[~called])
    confirmed = (telling > 0) & (2 * agree >= filled)
    # A row that follows no run of its own is a grand total, or a further figure such as SD.
    judged = (lengths > 1) | (np.arange(len(ends)) == 0)
    enough = (
        confirmed.sum() >= 0.8 * judged.sum() and lengths[confirmed].sum() >= 0.8 * lengths.sum()
    )
    if not enough or (confirmed.sum() == 1 and (agree < filled)[confirmed].any()):
        return [], False
    own, above = cells[ends[confirmed]], cells[ends[confirmed] - 1]
    keyed = any(a.equals(b) and is_value(a[0] or "") for a, b in zip(own, above, strict=True))
    complete = own.null_count().row(0) == above.null_count().row(0)
    one_name = own[column.name].n_unique() == 1 and not DATE.match(above[column.name][0] or "")
    return ends.tolist(), keyed and complete and one_name


def _numbers(cells: pl.Series) -> Floats | None:
    values = cells.cast(pl.Float64, strict=False)
    if values.count() < cells.count() and any(map(numbers.spell, cells.head(20).drop_nulls())):
        spelled = {
            cell: own for cell in cells.drop_nulls().unique() if (own := numbers.spell(cell))
        }
        mark = numbers.decimal_mark(spelled.values()) or "."
        read = {cell: own.read(mark) for cell, own in spelled.items()}
        values = cells.replace_strict(read, default=None, return_dtype=pl.Float64)
    return values.to_numpy() if values.count() else None


def _restates(values: Floats, called: Bools, lengths: Ints, rounding: float = 0.0051) -> Bools:
    """For each row that is `called` a total: whether it is the sum or mean of the run above it."""
    ends = np.flatnonzero(called)
    data = np.where(called | ~np.isfinite(values), np.nan, values)[: ends[-1] + 1]
    starts, stated = ends - lengths, values[ends]
    sums = np.add.reduceat(np.nan_to_num(data), starts)
    counts = np.add.reduceat(1.0 * ~np.isnan(data), starts)
    spread = np.fmax.reduceat(data, starts) - np.fmin.reduceat(data, starts)
    # Reports round what they print, commonly to two decimals.
    slack = rounding + spread / 500
    is_sum = (abs(stated - sums) <= slack * np.sqrt(counts)) & (sums != 0)
    is_mean = (abs(stated - sums / np.maximum(counts, 1)) <= slack) & (spread > 0)
    return (counts > 1) & (is_sum | is_mean)
