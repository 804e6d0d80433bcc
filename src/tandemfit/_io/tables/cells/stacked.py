"""Periods of several lengths in one column, as statistical offices stack years above months."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tandemfit._errors import TandemfitError
from tandemfit._io.tables.cells.dates import MONTH_NUMBERS
from tandemfit._io.tables.cells.periods import words
from tandemfit._text import listing, quoted

_MONTH_NAMES = "|".join(filter(str.isalpha, MONTH_NUMBERS))
_YEAR = re.compile(r"(?<!\d)(?:1[89]|20)\d\d(?!\d)")
# What a label has beside any year, by the months that it spans. M13 and Q05 are annual averages.
_PARTS = {
    1: re.compile(rf"(?:mm?)?(?:0[1-9]|1[0-2])|m[1-9]|{_MONTH_NAMES}"),
    3: re.compile(r"(?:q|kw)0?[1-4]"),
    6: re.compile(r"[hs]0?[12]"),
    12: re.compile(r"|m13|q0?5|s03|jj00|a|year|annual(?:average)?"),
}
_THIRTEEN = set(map(str, range(1, 14)))
HINT = rf"(?i-u)\b(?:\d{{4}})?(?:mm?\d\d?|q0?\d|{_MONTH_NAMES})\b|\d{{4}}-\d\d[\s,;|\x22]"
"""For polars: finds something in any text that has a month or a quarter."""


def months_in(label: str) -> int | None:
    """The length of a period such as 2024, 2024 Q1, 2024-03, Mar or M13."""
    rest, years = _YEAR.subn("", label.lower())
    rest = re.sub(r"[-/.\s]", "", rest)
    if years > 1 or (not years and (not rest or rest.isdecimal())):
        return None
    return next((months for months, part in _PARTS.items() if part.fullmatch(rest)), None)


def has_year(label: str) -> bool:
    return _YEAR.search(label) is not None


def names_months(name: str) -> bool:
    return bool({"month", "monat", "mois", "mes"}.intersection(words(name)))


def summaries(counts: Mapping[str, int], name: str) -> list[str]:
    """Among a column's labels, with their numbers of rows: those that span the others' periods."""
    if names_months(name) and {label.lstrip("0") for label in counts} == _THIRTEEN:
        return ["13"]
    lengths = {}
    for label in counts:
        if (months := months_in(label)) is None:
            return []
        lengths[label] = months
    finest = min(lengths.values(), default=0)
    longer = [label for label in counts if lengths[label] > finest]
    if not all(map(has_year, counts)):
        return longer
    # A series has one row for a year and one for each of its months. Dates that are merely vague,
    # as some of birth are, do not recur so evenly.
    by_year = defaultdict(list)
    for label in counts:
        if lengths[label] == finest:
            by_year[_YEAR.findall(label)[0]].append(counts[label])
    even = [
        own == [counts[label]] * (12 // finest)
        for label in longer
        if (own := by_year.get(_YEAR.findall(label)[0]))
    ]
    return longer if 2 * sum(even) > len(even) else []


def require_one_length(labels: Iterable[str], name: str) -> None:
    """For a column of times."""
    examples: dict[int, str] = {}
    for label in dict.fromkeys(labels):
        if not has_year(label) or (months := months_in(label)) is None:
            return
        examples.setdefault(months, label)
    if len(examples) > 1:
        shown = listing(" ".join(label.split()) for label in examples.values())
        raise TandemfitError(
            f"The time column {quoted(name)} stacks periods of different lengths, such as {shown}. "
            "The longer ones usually sum or average the others: keep the rows of one length."
        )
