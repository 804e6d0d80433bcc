"""What ``curves="auto"`` makes of the columns, once they have been surveyed."""

from dataclasses import replace

from tandemfit._columns.dates import CYCLES, find_clock
from tandemfit._columns.encoding import Encoder
from tandemfit._columns.layout import Layout
from tandemfit._columns.survey import Survey, Tally

MOST_INDICATORS = 15
"""Text with more labels becomes a random intercept, whose variance is learned apart."""
_HOLES_FOR_A_FLAG = 5


def becomes_grouping(layout: Layout, name: str, tally: Tally | None) -> bool:
    return name in layout.inferred and tally is not None and len(tally.labels) > MOST_INDICATORS


def settle(layout: Layout, survey: Survey) -> tuple[Layout, Survey]:
    """Choose the random intercepts, the flags of missing values and the dates' cycles."""
    tallies = {
        name: tally
        for name in layout.of_kind("category")
        if (tally := survey.tallies[name]) and becomes_grouping(layout, name, tally)
    }
    features = {name: kind for name, kind in layout.features.items() if name not in tallies}
    holed = {name for name, holes in survey.holes.items() if holes.number >= _HOLES_FOR_A_FLAG}
    cycles = {}
    for name in layout.of_kind("date"):
        low, high = survey.ranges[name]
        if name in layout.cycles:
            cycles[name] = tuple(c for c in CYCLES if survey.calendars[name].shows(c, high - low))
    layout = replace(
        layout,
        features=features,
        curved=tuple(name for name in layout.curved if name in features),
        groupings=(*layout.groupings, *tallies),
        inferred=frozenset(tallies),
        flagged=layout.flagged | {n for n in holed if features.get(n) in ("number", "date")},
        cycles=cycles,
    )
    return layout, replace(survey, levels=(*survey.levels, *(t.labels for t in tallies.values())))


def clock_of(encoder: Encoder, survey: Survey) -> int | None:
    """A column that many rows lack cannot put them in order."""
    lacking = {name for name, holes in survey.holes.items() if holes.number > survey.n_rows / 10}
    features = encoder.layout.features
    ranges = {n: ends for n, ends in survey.ranges.items() if n in features and n not in lacking}
    name = find_clock(features, ranges)
    return None if name is None else encoder.spans[name].start
