"""Deciding, from a sample of its cells, what a column of text holds, in a file or a frame."""

import zoneinfo
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import polars as pl

from tandemfit._errors import TandemfitError, notify
from tandemfit._io.tables import dates, numbers
from tandemfit._io.tables.casting import (
    TRUTHS,
    DayNumber,
    Duration,
    Number,
    Rule,
    Stamp,
    Text,
    Truth,
)
from tandemfit._io.tables.options import NO_HABIT, DateOrder, Habit, ReadOptions
from tandemfit._text import format_percent, listing, quoted

# Cells spread over the sample, from which a column's kind is judged. Every cell is still checked
# when it is cast.
JUDGED_CELLS = 2_000
_SEASON = r"^\d{4}[-/]\d\d$"  # 2012-13 shows that 2010-11 was no November
_OPEN_ENDED = r"^[<>≤≥]=? ?\d+$|^\d+ ?(\+|(or )?more)$"
_MOST_GRADES = 20
_MOST_MARKS = 3
_MOST_SHIFTS = 24  # so few times of day are labels
_ORDER_WORDS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}

Later = Callable[[str], Iterator[pl.Series]]
Tell = Callable[[str], None]


class Inference:
    """Finds a rule for each column. `later(name)` yields the cells that follow the sample.

    They are read only while something is open: the column is empty so far, or every cell so far
    is like 1,234 or 03/04/2024. What they leave open, the `known` habits of a model's training
    data may settle. Unless the columns are `features`, none is offered as a category.
    """

    def __init__(
        self,
        options: ReadOptions,
        name: str,
        later: Later,
        trust_points: bool,
        tell: Tell = notify,
        *,
        known: Mapping[str, Habit] | None = None,
        features: bool = True,
    ) -> None:
        self._options, self._name, self._later, self._tell = options, name, later, tell
        self._number = Number(options.decimal, "", (), True, trust_points)
        self._known, self._features = known or {}, features
        self._orders: dict[str, DateOrder] = {}

    def habit(self, name: str, rule: Rule) -> Habit:
        """What is worth remembering of a rule that `rules` gave."""
        if isinstance(rule, Number):
            return Habit(rule.unit, "" if rule.plain else rule.decimal or "")
        if isinstance(rule, Stamp):
            century = 0 if rule.first_year == dates.FIRST_YEAR else rule.first_year
            return Habit(date_order=self._orders.get(name, ""), first_year=century)
        return NO_HABIT

    def _missing(self, name: str) -> tuple[str, ...]:
        return (*self._options.missing_in(name), *self._known.get(name, NO_HABIT).missing)

    def rules(
        self,
        sample: pl.DataFrame,
        must_be_numbers: Collection[str],
        times: Collection[str],
        day_numbers: Collection[str] = (),
    ) -> dict[str, Rule]:
        # Clean number columns are found all at once, since a table may have thousands.
        values = sample.cast(pl.Float64, strict=False)
        finite = values.head(JUDGED_CELLS).select(pl.all().is_finite().any()).row(0)
        padded = sample.head(JUDGED_CELLS).select(pl.all().str.contains(r"^0\d+$").any()).row(0)
        rules: dict[str, Rule] = {}
        for cells, cast, has_numbers, has_zeros in zip(sample, values, finite, padded, strict=True):
            name = cells.name
            number = replace(
                self._number,
                missing=self._missing(name),
                could_be_codes=name not in must_be_numbers and name not in times,
                plain=cast.null_count() == cells.null_count(),
            )
            if number.plain and has_numbers and name not in times:
                rules[name] = number
            else:
                rules[name] = self._rule(cells, number, name in must_be_numbers, name in times)
            if not isinstance(rule := rules[name], Number):
                continue
            if name in day_numbers:
                rules[name] = DayNumber(number.missing)
                continue
            rules[name] = replace(rule, could_be_codes=rule.could_be_codes and self._features)
            if has_zeros and number.could_be_codes:
                self._tell(
                    f"Column {quoted(name)} has leading zeros, but was read as numbers."
                    + " If they are codes, fit with --categorical." * self._features
                )
        found = {name: rule for name, rule in rules.items() if isinstance(rule, Number)}
        if self._options.decimal is None:
            rules |= self._share_decimal(sample, found)
        for name, rule in rules.items():
            if isinstance(rule, Number) and not rule.points_are_decimal:
                rules[name] = replace(rule, plain=False)
        for name, own in found.items():
            if not numbers.same_unit(own.unit, fitted := self._known.get(name, NO_HABIT).unit):
                raise TandemfitError(
                    f"Column {quoted(name)} is in {quoted(own.unit)} in {self._name}, but the "
                    f"model was fitted on {quoted(fitted)}. Convert it."
                )
        for unit in dict.fromkeys(rule.unit for rule in found.values() if rule.unit):
            columns = listing(name for name, rule in found.items() if rule.unit == unit)
            how = "as shares: 12% is 0.12" if unit == "%" else f"as numbers, without {quoted(unit)}"
            self._tell(f"Read {columns} {how}.")
        return rules

    def _rule(self, column: pl.Series, number: Number, must_be_number: bool, is_time: bool) -> Rule:
        missing = number.missing
        cells = self._present(column.drop_nulls().gather_every(len(column) // JUDGED_CELLS + 1))
        if cells.is_empty():
            found = (cells for cells in self._whole(column) if len(cells))
            if (cells := next(found, cells).head(JUDGED_CELLS)).is_empty():
                is_category = column.str.strip_chars().is_in(["None", "none"]).any()
                return Text(missing) if is_category and number.could_be_codes else number

        if cells.cast(pl.Float64, strict=False).count() == len(cells):
            compact = is_time and cells.str.contains(r"^(19|20)\d{6}$").all()
            if compact and dates.parse_stamps(cells, "ymd")["local"].count() == len(cells):
                return Stamp("ymd", None, missing)
            return number
        if _share(cells.str.to_lowercase().is_in(list(TRUTHS))) > 0.9:
            return Truth(missing)
        if not must_be_number and not cells.str.contains(r"\d").any():
            return Text(missing)

        if not must_be_number and dates.parse_iso(cells) is not None:
            return Stamp("ymd", None, missing)
        if not is_time and self._are_durations(cells, must_be_number):
            self._tell(
                f"Read the hours and minutes in {quoted(column.name)} as days: 12:00 is 0.5."
            )
            return Duration(missing)
        spelled = numbers.spell(cells)
        share = _share(spelled.is_number)
        if not must_be_number and share <= 0.5 and (stamp := self._stamp(column, cells, is_time)):
            return stamp
        units = spelled.unit.filter(spelled.is_number)
        worded = units.filter((units != "") & (units != "%") & ~units.str.contains(numbers.MONEY))
        one_unit = worded.n_unique() < 2 or _share(units == "") > 0.5
        mostly = share > 0.5 and not _are_grades(cells, spelled)
        if must_be_number or (one_unit and (mostly or _are_marked(cells, spelled))):
            unit = units.mode().sort()[-1] if len(units) else ""
            return replace(number, decimal=number.decimal or spelled.decimal, unit=unit)
        if share >= 0.2:
            self._tell(
                f"Column {quoted(column.name)} was read as text, although "
                f"{format_percent(share, decimals=0)} of its cells look like numbers."
            )
        return Text(missing)

    def _are_durations(self, cells: pl.Series, must_be_number: bool) -> bool:
        """Among series, times of day stay text, since they may complete a column of dates."""
        if _share(cells.str.contains(":", literal=True)) <= 0.5:
            return False
        days = numbers.spell_durations(cells).drop_nulls()
        no_clock = cells.str.contains("day").any() or not days.is_between(0, 1).all()
        many = self._features and days.n_unique() > _MOST_SHIFTS
        return 2 * len(days) > len(cells) and (must_be_number or no_clock or many)

    def _stamp(self, column: pl.Series, cells: pl.Series, is_time: bool) -> Stamp | None:
        stated, missing = self._options.date_order, self._missing(column.name)
        order = stated or dates.likely_orders(cells)[0]
        stamps = dates.parse_stamps(cells, order)
        if _share(stamps["local"].is_not_null()) <= (0 if is_time else 0.5):
            return None
        if not is_time and cells.filter(stamps["local"].is_null()).str.contains(_SEASON).any():
            return None
        if dates.depends_on_order(cells).any():
            order = self._orders[column.name] = stated or self._date_order(column, is_time)
        zone = None
        if 2 * stamps["offset"].count() > len(stamps):
            zone = self._zone(column.name, dates.parse_stamps(self._present(column), order))
        if not dates.short_years(cells, order):
            return Stamp(order, zone, missing)
        return Stamp(order, zone, missing, self._first_year(column, order, is_time))

    def _first_year(self, column: pl.Series, order: DateOrder, is_time: bool) -> int:
        if column.name in self._known:
            return self._known[column.name].first_year or dates.FIRST_YEAR
        years = [year for cells in self._whole(column) for year in dates.short_years(cells, order)]
        first = dates.first_year_for(list(dict.fromkeys(years)), is_time)
        if first != dates.FIRST_YEAR:
            full = [first + (year - first) % 100 for year in years]
            self._tell(
                f"The two-digit years in {quoted(column.name)} were read as {min(full)} to "
                f"{max(full)}. If they are others, write them in full."
            )
        return first

    def _date_order(self, column: pl.Series, is_time: bool) -> DateOrder:
        seen = column.clear()
        for cells in self._whole(column):
            seen = pl.concat([seen, cells]).unique(maintain_order=True)
            if len(orders := dates.likely_orders(seen)) == 1:
                self._tell(
                    f"The dates in {quoted(column.name)} were read {_ORDER_WORDS[orders[0]]} "
                    "(override with --date-order)."
                )
                return orders[0]
        fitted = self._known.get(column.name, NO_HABIT).date_order
        for order in filter(fitted.__eq__, orders):
            self._tell(
                f"The dates in {quoted(column.name)} were read {_ORDER_WORDS[order]}, as in the "
                "training data (override with --date-order)."
            )
            return order
        if (
            is_time
            and column.name not in self._known
            and len(regular := [o for o in orders if dates.is_regular(seen, o)]) == 1
        ):
            self._tell(
                f"The dates in {quoted(column.name)} were read {_ORDER_WORDS[regular[0]]}, since "
                "only then are they evenly spaced (override with --date-order)."
            )
            return regular[0]
        first, second = (dates.parse_stamps(seen, order)["local"] for order in orders[:2])
        example = seen.filter(first.ne_missing(second))[0]
        choices = " or ".join(f"--date-order {o} ({_ORDER_WORDS[o]})" for o in orders)
        raise TandemfitError(
            f"The dates in column {quoted(column.name)} of {self._name}, such as "
            f"{quoted(example)}, can be read in more than one order. Pass {choices}; in "
            "Python, convert the column to dates."
        )

    def _zone(self, name: str, stamps: pl.DataFrame) -> str:
        if stated := self._options.time_zone:
            if stated not in zoneinfo.available_timezones():
                raise TandemfitError(f"{quoted(stated)} is not a time zone, as Europe/Paris is.")
            return stated
        zone = dates.find_zone(stamps)
        if zone is None or not zone.startswith(("Etc/", "UTC")):
            why = "which has their offsets" if zone else "since no one zone has their offsets"
            self._tell(
                f"The times in {quoted(name)} are given in {zone or 'UTC'}, {why} (override with "
                "--time-zone)."
            )
        return zone or "UTC"

    def _share_decimal(self, sample: pl.DataFrame, rules: dict[str, Number]) -> dict[str, Number]:
        """A column's own cells settle its decimal mark; failing that, the other columns' do."""
        if self._number.trust_points and all(rule.plain for rule in rules.values()):
            # Whole numbers alone leave the mark open, in case a comma comes later.
            marked = any(sample[name].head(100).str.contains(r"\.").any() for name in rules)
            return {name: replace(rule, decimal=".") for name, rule in rules.items() if marked}
        marks = {name: rule.decimal or _decimal(sample[name]) for name, rule in rules.items()}
        agreed = set(marks.values()) - {None}
        for name in [name for name, mark in marks.items() if mark is None]:
            if fitted := self._known_decimal(sample[name]):
                marks[name] = next(filter(None, map(_decimal, self._later(name))), fitted)
            elif len(agreed) == 1:
                marks[name] = next(iter(agreed))
            elif sample[name].str.contains(r"\d[.,]\d").any():
                marks[name] = next(filter(None, map(_decimal, self._later(name))), None)
        if commas := [
            n for n, m in marks.items() if m == "," and sample[n].str.contains("[.,]").any()
        ]:
            self._tell(f"Read {listing(commas)} with a decimal comma (override with --decimal).")
        grouped = [n for n, m in marks.items() if m == "." and sample[n].str.contains(",").any()]
        if grouped:
            self._tell(
                f"Read the commas in {listing(grouped)} as thousands (override with --decimal)."
            )
        # Beside a decimal comma, 1.234 is no longer plainly a little over one.
        trust = self._number.trust_points and "," not in agreed
        return {n: replace(rule, decimal=marks[n], trust_points=trust) for n, rule in rules.items()}

    def _known_decimal(self, cells: pl.Series) -> str | None:
        """The training data's mark, unless this file looks like one from another country."""
        mark, points = self._known.get(cells.name, NO_HABIT).decimal, self._number.trust_points
        fits = points if mark == "." else not points or cells.str.contains(",").any()
        return mark if mark and fits else None

    def _whole(self, column: pl.Series) -> Iterator[pl.Series]:
        yield self._present(column)
        yield from map(self._present, self._later(column.name))

    def _present(self, cells: pl.Series) -> pl.Series:
        cells = cells.drop_nulls().str.strip_chars()
        return cells.filter(~numbers.is_missing(cells, self._missing(cells.name)))


def _are_grades(cells: pl.Series, spelled: numbers.Spelled) -> bool:
    """A few whole numbers beside "3+", "<5", a word that recurs or a frequent "7p": no typos."""
    values, others = spelled.point.drop_nulls(), cells.filter(~spelled.is_number)
    word = others.is_duplicated() & ~others.str.contains(r"\d")
    word |= others.to_frame().select(pl.len().over(others.name) > _MOST_GRADES).to_series()
    graded = len(others) > 0 and (word | others.str.contains(_OPEN_ENDED)).all()
    return graded and 0 < values.n_unique() <= _MOST_GRADES and (values % 1 == 0).all()


def _are_marked(cells: pl.Series, spelled: numbers.Spelled) -> bool:
    """Measurements, however few, among a few marks such as X or <0.5 for those withheld."""
    values = spelled.point.fill_null(spelled.comma).drop_nulls()
    varied = values.n_unique() > (_MOST_GRADES if (values % 1 == 0).all() else _MOST_GRADES // 2)
    return varied and cells.filter(~spelled.is_number).n_unique() <= _MOST_MARKS


def _decimal(cells: pl.Series) -> str | None:
    marked = cells.filter(cells.str.contains("[.,]"))
    return (
        numbers.spell(marked.head(JUDGED_CELLS)).decimal or numbers.spell(marked.unique()).decimal
    )


def _share(flags: pl.Series) -> float:
    return int(flags.sum()) / len(flags)
