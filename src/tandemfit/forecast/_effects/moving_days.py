"""Days of trade that move from year to year, found in the data when no calendar names them."""

from collections.abc import Callable
from datetime import date, timedelta

import numpy as np
from dateutil.easter import easter
from dateutil.relativedelta import MO, SU, TH, relativedelta

from tandemfit._engine.arrays import Floats
from tandemfit._sources.shards import Shards
from tandemfit.forecast._effects.days import NamedDays, days_since_1970, years_around
from tandemfit.forecast._effects.design import Times
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._windows.panel import Panel, observed_mean

_STANDS_OUT = 5.0
"""In standard deviations of a day's departure from the same weekday around it."""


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

    def departures(panel: Panel) -> Floats:
        """(2, days) the sum of the series' departures, each in its own unit, and their count."""
        week, width = calendar.week, panel.values.shape[1]
        padded = np.pad(panel.values, ((0, 0), (week, week)), constant_values=np.nan)
        miss = panel.values - (padded[:, :width] + padded[:, -width:]) / 2
        size = observed_mean(np.abs(miss))
        miss /= np.where(size > 0, size, np.nan)[:, None]
        ticks = (panel.first[:, None] + np.arange(width) * calendar.step)[~np.isnan(miss)]
        distinct, place = np.unique(ticks, return_inverse=True)
        day = (Times(calendar, distinct).day - days.start)[place]
        return np.stack([np.bincount(day, own, len(days)) for own in (miss[~np.isnan(miss)], None)])

    total, count = panels.total(departures)
    if not count.any():
        return holidays
    scores = total / np.sqrt(np.where(count, count, np.nan))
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
