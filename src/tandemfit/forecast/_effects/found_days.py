"""What the data show of special days: moving ones that no calendar names, and their weeks."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
from dateutil.easter import easter
from dateutil.relativedelta import MO, SU, TH, relativedelta

from tandemfit._engine.arrays import Floats
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects.days import NamedDays, days_since_1970, years_around
from tandemfit.forecast._effects.design import Design, Times
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._windows.panel import Panel, observed_mean

_STANDS_OUT = 5.0
"""In standard deviations of a day's gap to the same weekday around it."""


def _thanksgiving(year: int) -> date:
    return date(year, 11, 1) + relativedelta(weekday=TH(4))


_DAYS: dict[str, Callable[[int], date]] = {
    "Thanksgiving Day": _thanksgiving,
    "Black Friday": lambda year: _thanksgiving(year) + timedelta(1),
    "Cyber Monday": lambda year: _thanksgiving(year) + timedelta(4),
    "Good Friday": lambda year: easter(year) - timedelta(2),
    "Easter Sunday": easter,
    "Easter Monday": lambda year: easter(year) + timedelta(1),
    "Ascension Day": lambda year: easter(year) + timedelta(39),
    "Whit Monday": lambda year: easter(year) + timedelta(50),
    "Mother's Day": lambda year: date(year, 5, 1) + relativedelta(weekday=SU(2)),
    "Last Monday in May": lambda year: date(year, 5, 31) + relativedelta(weekday=MO(-1)),
    "First Monday in September": lambda year: date(year, 9, 1) + relativedelta(weekday=MO(1)),
}


def with_moving_days(
    holidays: NamedDays, events: NamedDays, panels: Shards[Panel], calendar: Calendar, days: range
) -> NamedDays:
    """The holidays of daily series, and the other days that stood out in each of several years."""
    if not (0.9 <= calendar.mean_days <= 1.5 and len(days) > 364):
        return holidays

    scores = _scores(panels, calendar, days, calendar.week)
    if np.isnan(scores).all():
        return holidays
    scores /= 1.48 * np.nanmedian(np.abs(scores)) or np.inf
    named, found = np.r_[holidays.days, events.days], []
    for name, rule in _DAYS.items():
        every = np.array([days_since_1970(rule(year)) for year in years_around(days[0], days[-1])])
        past = every[(every >= days.start) & (every < days.stop)]
        own = scores[past - days.start]
        own = own[~np.isnan(own)]
        clear = len(own) > 1 and max(own.min(), -own.max()) > _STANDS_OUT
        if clear and not np.isin(past, named).all():
            found += [(day, name) for day in every.tolist()]
    return NamedDays.of([*holidays.pairs(), *found])


def with_weeks_placed(design: Design, panels: Shards[Panel], days: range) -> Design:
    """A week's date may be its start or its end: the one under which named days explain most."""
    named = NamedDays.of([*design.holidays.pairs(), *design.events.pairs()])
    if not (named.names and 1.5 < design.calendar.step_days < 28):
        return design
    scores, width = _scores(panels, design.calendar, days, 1), round(design.calendar.step_days)
    seen = np.flatnonzero(~np.isnan(scores))

    def unexplained(own: Design) -> float:
        before, on, after = (own.in_week(named, days.start + seen + k * width) for k in (-1, 0, 1))
        columns = on - (before + after) / 2
        left = scores[seen] - columns @ np.linalg.lstsq(columns, scores[seen])[0]
        return float(left @ left)

    return min((replace(design, dated_by=end) for end in (None, "start", "end")), key=unexplained)


def _scores(panels: Shards[Panel], calendar: Calendar, days: range, lag: int) -> Floats:
    """(days,) how far the series together lie from the mean of their values ``lag`` steps away."""

    def sums(panel: Panel) -> Floats:
        """(2, days) of the gaps, each in its series' unit, and their count."""
        width = panel.values.shape[1]
        padded = np.pad(panel.values, ((0, 0), (lag, lag)), constant_values=np.nan)
        miss = panel.values - (padded[:, :width] + padded[:, -width:]) / 2
        size = observed_mean(np.abs(miss))
        miss /= np.where(size > 0, size, np.nan)[:, None]
        ticks = (panel.first[:, None] + np.arange(width) * calendar.step)[~np.isnan(miss)]
        distinct, place = np.unique(ticks, return_inverse=True)
        day = (Times(calendar, distinct).day - days.start)[place]
        return np.stack([np.bincount(day, own, len(days)) for own in (miss[~np.isnan(miss)], None)])

    total, count = panels.total(sums)
    return np.asarray(total / np.sqrt(np.where(count, count, np.nan)))
