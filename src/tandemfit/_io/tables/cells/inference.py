"""The rule for a column of text, in a file or a frame, from as few cells as will settle it."""

import re
import zoneinfo
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from tandemfit._engine.arrays import Ints
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells import dates, judge, numbers
from tandemfit._io.tables.cells.judge import Wanted
from tandemfit._io.tables.cells.rules import (
    DayNumber,
    Duration,
    Number,
    Stamp,
    Text,
    Truth,
    ValueRule,
)
from tandemfit._io.tables.cells.stacked import require_one_length
from tandemfit._io.tables.options import NO_HABIT, DateOrder, Habit, ReadOptions
from tandemfit._notices import gathers_notices, notify_of
from tandemfit._text import counted, format_percent, listing, quoted

_ORDER_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_CENSORED_SHARES = {"half": 0.5, "limit": 1.0}
_MARK = r"^\D+$|^\s*[<>≤≥]"
# Finds the numbers that have a mark and are not just like 1.234 or 12,345.
_TELLING = r"[.,]\d{0,2}(\D|$)|[.,]\d{4}|\d{4}[.,]|(^|\D)0?[.,]|[.,].*[.,]|\d\D\d{3}[.,]"
_TIME_OF_DAY = re.compile(r"[T ]\d\d?:.*")

Tell = Callable[..., None]


@dataclass(frozen=True)
class TextColumn:
    """A column, wherever it lies. Nothing is fetched until it is asked for."""

    name: str
    sample: Callable[[], list[str]]
    """About `JUDGED_CELLS` cells, spread over the first batch of rows."""
    search: Callable[[str], Iterator[Iterable[str]]]
    """For each batch of rows in turn, the cells in which a regular expression finds something."""
    wanted: Wanted = None
    plain: bool = False
    """Whether the first batch is known to be numbers as programs write them."""

    @classmethod
    def of(cls, name: str, distinct: Sequence[object], rows: Ints, wanted: Wanted) -> "TextColumn":
        """The cells ``distinct[rows]``, in one batch."""

        cells = np.array([*map(str, distinct)], object)

        def search(pattern: str) -> Iterator[Iterable[str]]:
            found = np.array([*map(re.compile(pattern).search, cells)], bool)
            yield cells[rows[found[rows]]]

        sample = cells[rows[:: len(rows) // judge.JUDGED_CELLS + 1]].tolist()
        plain = bool(sample) and all(map(numbers.is_plain, sample))
        return cls(name, lambda: sample, search, wanted, plain)

    def has(self, pattern: str) -> bool:
        return any(next(self.search(pattern)))


@dataclass(frozen=True)
class Inference:
    """Finds a rule for each column of a table.

    Batches after the first are read only while something is open: the column is empty so far, or
    every cell so far is like 1,234 or 03/04/2024. What they leave open, the ``known`` habits of a
    model's training data may settle. ``features`` are the columns of a model that is to be fitted.
    """

    options: ReadOptions = field(default_factory=ReadOptions)
    table: str = "the data"
    trust_points: bool = True
    tell: Tell = notify_of
    known: Mapping[str, Habit] = field(default_factory=dict)
    features: bool = True

    @gathers_notices
    def rules(self, columns: Sequence[TextColumn]) -> dict[str, Text | ValueRule]:
        rules = {column.name: self._rule(column) for column in columns}
        found = {name: rule for name, rule in rules.items() if isinstance(rule, Number)}
        if self.options.decimal is None:
            found = self._share_decimal([c for c in columns if c.name in found], found)
        for name, own in found.items():
            rules[name] = replace(own, plain=own.plain and own.points_are_decimal)
            if not numbers.same_unit(own.unit, fitted := self._known(name).unit):
                raise TandemfitError(
                    f"Column {quoted(name)} is in {quoted(own.unit)} in {self.table}, but the "
                    f"model was fitted on {quoted(fitted)}. Convert it."
                )
        for unit in dict.fromkeys(rule.unit for rule in found.values() if rule.unit):
            names = listing(name for name, rule in found.items() if rule.unit == unit)
            how = "as shares: 12% is 0.12" if unit == "%" else f"as numbers, without {quoted(unit)}"
            self.tell(f"Read {names} {how}.")
        return rules

    def missing(self, name: str, *, labels: bool = False) -> tuple[str, ...]:
        """The marks that were stated for a column, now or at the fit."""
        stated = self.options.missing_in(name, labels=labels)
        return tuple(dict.fromkeys((*stated, *self._known(name).missing)))

    def _known(self, name: str) -> Habit:
        return self.known.get(name, NO_HABIT)

    def _rule(self, column: TextColumn) -> Text | ValueRule:
        name, missing = column.name, self.missing(column.name)
        is_feature = self.features and column.wanted is None
        censored = _CENSORED_SHARES.get(self.options.censored or "", self._known(name).censored)
        number = Number(self.options.decimal, "", missing, is_feature, self.trust_points)
        number = replace(number, censored=censored)
        if column.plain and column.wanted != "date":
            return replace(number, plain=True)
        sample = column.sample()
        sample = [cell for cell in sample if cell.strip() not in missing] if missing else sample
        if not (cells := judge.present(sample)):
            later = (judge.present(batch, missing) for batch in column.search(r"\S"))
            cells = next(filter(None, later), [])[: judge.JUDGED_CELLS]
        if censored:
            cells = [own["limit"] if (own := numbers.BOUND.fullmatch(c)) else c for c in cells]
        kind = judge.kind_of(cells or sample, column.wanted, features=self.features)
        if kind == "truth":
            return Truth(missing)
        if kind == "duration":
            self.tell(
                f"Read the hours and minutes in {quoted(name)} as days: 12:00 is 0.5.", kind, name
            )
            return Duration(missing)
        if kind == "date":
            return self._stamp(column, cells)
        spelled = list(filter(None, judge.spellings(cells)))
        if kind == "text":
            if spelled and (share := len(spelled) / len(cells)) >= 0.2:
                self.tell(
                    f"Column {quoted(name)} was read as text, although "
                    f"{format_percent(share, decimals=0)} of its cells look like numbers.",
                    kind,
                    name,
                )
            return Text(missing)
        units = Counter(own.unit for own in spelled)
        return replace(
            number,
            decimal=number.decimal or numbers.decimal_mark(spelled),
            unit=max(units, key=lambda unit: (units[unit], unit), default=""),
            missing=missing + self._marks(column, number) if is_feature else missing,
        )

    def _marks(self, column: TextColumn, rule: Number) -> tuple[str, ...]:
        """Limits such as <1, and words that recur among a feature's numbers, so are no typos."""
        counts = Counter(judge.present(next(column.search(_MARK)), rule.missing))
        bounds = [] if rule.censored else list(filter(numbers.BOUND.fullmatch, counts))
        words = [c for c, n in counts.most_common() if n > 1 and not judge.has_digit(c)]
        words = [word for word in words if not numbers.spell(word) and word != numbers.UNCALCULATED]
        if marks := (*words[: judge.MOST_MARKS], *bounds):
            self.tell(
                f"Took {listing(marks)} among the numbers in {quoted(column.name)} as missing, in "
                f"{counted(sum(counts[mark] for mark in marks), 'row')}."
                + " In commands, --censored takes such limits as numbers."
                * bool(bounds),
                "limits" if bounds else "marks",
                column.name,
            )
        return marks

    def _stamp(self, column: TextColumn, cells: Sequence[str]) -> Stamp:
        rule = Stamp(missing=self.missing(column.name))
        if column.wanted == "date":
            require_one_length(cells, column.name)
        distinct = list(dict.fromkeys(cells))
        if any(map(dates.depends_on_order, distinct)):
            rule = replace(rule, order=self.options.date_order or self._order(column), ordered=True)
        elif self.options.date_order:
            rule = replace(rule, order=self.options.date_order)
        if 2 * dates.parse(cells, rule.order).zoned.sum() > len(cells):
            stamps = dates.parse(list(set(next(column.search(r"\d")))), rule.order)
            rule = replace(rule, zone=self._zone(column.name, stamps))
        if dates.short_years(distinct, rule.order):
            rule = replace(rule, first_year=self._first_year(column, rule.order))
        return rule

    def _first_year(self, column: TextColumn, order: DateOrder) -> int:
        if column.name in self.known:
            return self.known[column.name].first_year or dates.FIRST_YEAR
        batches = (dates.short_years(_days(batch), order) for batch in column.search(r"\d"))
        years = list(dict.fromkeys(chain.from_iterable(batches)))
        first = dates.first_year_for(years, column.wanted == "date")
        if first != dates.FIRST_YEAR:
            full = [dates.in_century(year, first) for year in years]
            self.tell(
                f"The two-digit years in {quoted(column.name)} were read as {min(full)} to "
                f"{max(full)}. If they are others, write them in full."
            )
        return first

    def _order(self, column: TextColumn) -> DateOrder:
        def told(order: DateOrder, why: str = "") -> DateOrder:
            self.tell(
                f"The dates in {quoted(column.name)} were read {_ORDER_WORDS[order]}{why} "
                "(override with --date-order).",
                f"dates {order}",
                column.name,
            )
            return order

        seen: list[str] = []
        for batch in column.search(r"\d"):
            seen = _days([*seen, *batch])
            if len(orders := dates.likely_orders(seen)) == 1:
                return told(orders[0])
        for order in filter(self._known(column.name).date_order.__eq__, orders):
            return told(order, ", as in the training data")
        if column.wanted == "date" and column.name not in self.known:
            regular = [order for order in orders if dates.is_regular(seen, order)]
            if len(regular) == 1:
                return told(regular[0], ", since only then are they evenly spaced")
        first, second = (dates.parse(seen, order).local.view("i8") for order in orders[:2])
        choices = " or ".join(f"--date-order {o} ({_ORDER_WORDS[o]})" for o in orders)
        raise TandemfitError(
            f"The dates in column {quoted(column.name)} of {self.table}, such as "
            f"{quoted(seen[(first != second).argmax()])}, can be read in more than one order. Pass "
            f"{choices}; in Python, convert the column to dates."
        )

    def _zone(self, name: str, stamps: dates.Parsed) -> str:
        if stated := self.options.time_zone:
            if stated not in zoneinfo.available_timezones():
                raise TandemfitError(f"{quoted(stated)} is not a time zone, as Europe/Paris is.")
            return stated
        zone = dates.find_zone(stamps) if stamps.zoned.any() else "UTC"
        if zone is None or not zone.startswith(("Etc/", "UTC")):
            why = "which has their offsets" if zone else "since no one zone has their offsets"
            self.tell(
                f"The times in {quoted(name)} are given in {zone or 'UTC'}, {why} (override with "
                "--time-zone)."
            )
        return zone or "UTC"

    def _share_decimal(
        self, columns: Sequence[TextColumn], rules: dict[str, Number]
    ) -> dict[str, Number]:
        """A column's own cells settle its decimal mark; failing that, the other columns' do."""
        if self.trust_points and all(rule.plain for rule in rules.values()):
            # Whole numbers alone leave the mark open, in case a comma comes later.
            mark = "." if any(column.has(r"\.") for column in columns) else None
            return {name: replace(rule, decimal=mark) for name, rule in rules.items()}
        marks = {c.name: rules[c.name].decimal or next(_decimal_marks(c)) for c in columns}
        agreed = set(marks.values()) - {None}
        for column in (column for column in columns if marks[column.name] is None):
            fitted = self._known_decimal(column)
            if not fitted and len(agreed) == 1:
                marks[column.name] = next(iter(agreed))
            elif fitted or column.has(r"\d[.,]\d"):
                marks[column.name] = next(filter(None, _decimal_marks(column)), fitted)
        if commas := [c.name for c in columns if marks[c.name] == "," and c.has("[.,]")]:
            self.tell(f"Read {listing(commas)} with a decimal comma (override with --decimal).")
        if grouped := [c.name for c in columns if marks[c.name] == "." and c.has(",")]:
            self.tell(
                f"Read the commas in {listing(grouped)} as thousands (override with --decimal)."
            )
        # Beside a decimal comma, 1.234 is no longer plainly a little over one.
        trust = self.trust_points and "," not in agreed
        return {n: replace(rule, decimal=marks[n], trust_points=trust) for n, rule in rules.items()}

    def _known_decimal(self, column: TextColumn) -> str | None:
        """The training data's mark, unless this file looks like one from another country."""
        mark, points = self._known(column.name).decimal, self.trust_points
        return mark if mark and (points if mark == "." else not points or column.has(",")) else None


def habit_of(rule: object) -> Habit:
    """What is worth remembering of a rule."""
    habit = Habit(missing=getattr(rule, "missing", ()))
    if isinstance(rule, Number):
        decimal = "" if rule.plain else rule.decimal or ""
        return replace(habit, unit=rule.unit, decimal=decimal, censored=rule.censored)
    if isinstance(rule, Stamp):
        century = 0 if rule.first_year == dates.FIRST_YEAR else rule.first_year
        return replace(habit, date_order=rule.order * rule.ordered, first_year=century)
    return replace(habit, day_numbers=isinstance(rule, DayNumber))


def _decimal_marks(column: TextColumn) -> Iterator[str | None]:
    """For each batch, the mark of the first cell that insists on one."""
    for batch in column.search(_TELLING):
        spelled = filter(None, map(numbers.spell, batch))
        yield next((own.decimal for own in spelled if own.decimal), None)


def _days(stamps: Iterable[str]) -> list[str]:
    """The distinct dates, without their times of day."""
    days = (_TIME_OF_DAY.sub("", cell).strip(" ,") for cell in dict.fromkeys(stamps))
    return list(dict.fromkeys(days))
