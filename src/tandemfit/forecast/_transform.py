"""What is done to a series before its windows are regressed: logarithm, effects, profile."""

from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._sources.shards import Shards
from tandemfit.forecast._windows.panel import Panel, look_back, moving_mean, observed_mean
from tandemfit.forecast._windows.seasons import pattern_drift, repeat_profile, seasonal_profile

_CLEAR_LIFT = 0.2
# A pattern of up to a week may change: a slight change shows in eight cycles, a gross one in three.
_CYCLES, _WEEK = (8, 3), 7


@dataclass(frozen=True)
class Adjusted:
    """A panel's series with the effects taken out."""

    values: Floats
    """(B, n)"""
    effect: Floats | None
    """(B, n + horizon) what the calendar and the known columns add."""
    profile: Floats
    """(B, n + horizon) the series' own fixed seasonal pattern, which ``values`` still hold."""
    change: Floats
    """(B,) the typical change over a season, a unit that makes series comparable."""
    usable: Bools
    """(B,) false where the logarithm cannot be taken."""
    lift: Floats
    """(B,) what the logarithm of a mean has over the mean of the logarithms."""
    season: int
    cycles: tuple[int, ...]

    def drift(self, origins: Ints, ages: Ints) -> Floats | None:
        """(B, m, season) how the pattern has lately left the profile, from each origin's phase."""
        if not self.cycles:
            return None
        left = self.values - self.profile[:, : self.values.shape[1]]
        windows = look_back(left, origins, max(self.cycles) * self.season)
        return pattern_drift(windows, ages, self.season, self.cycles)


@dataclass(frozen=True)
class Transform:
    """What was learned of T series."""

    log: bool
    effects: bool
    usable: Bools
    change: Floats
    profile: Floats
    """(T, season)"""
    lift: Floats
    cycles: tuple[int, ...]
    """The counts of latest seasons in which a change of pattern is looked for."""

    def apply(self, panel: Panel, horizon: int, visible: Ints) -> Adjusted:
        """Series that were not fitted are measured on their first ``visible`` (B,) points."""
        task, unseen, season = panel.task, panel.task < 0, self.profile.shape[1]
        usable, change, profile = self.usable[task], self.change[task], self.profile[task]
        lift = self.lift[task]
        if unseen.any():
            history = panel.take(unseen).head(visible[unseen])
            measured = _measure(history, self.log, self.effects, season)
            usable[unseen], change[unseen], profile[unseen], lift[unseen] = measured
        values, effect = _without_effects(panel, self.log, self.effects)
        profile = repeat_profile(profile, panel.start, values.shape[1] + horizon)
        return Adjusted(values, effect, profile, change, usable, lift, season, self.cycles)


def learn_transform(history: Shards[Panel], season: int, *, log: bool, effects: bool) -> Transform:
    """Learn from panels that hold nothing but the points to learn from."""
    usable, change, profile, lift = history.in_order(
        lambda panel: (panel.task, *_measure(panel, log, effects, season))
    )
    cycles = _CYCLES if 1 < season <= _WEEK else ()
    return Transform(log, effects, usable, change, profile, lift, cycles)


def _without_effects(panel: Panel, log: bool, effects: bool) -> tuple[Floats, Floats | None]:
    values = logged(panel.values, log=log)
    if panel.effects is None:
        return values, None
    effect = panel.effects[..., log + 2 * (not effects)]
    return values - effect[:, : values.shape[1]], effect


def _measure(
    history: Panel, log: bool, effects: bool, season: int
) -> tuple[Bools, Floats, Floats, Floats]:
    """`Transform`'s arrays for a panel."""
    values, _ = _without_effects(history, log, effects)
    # Seasons drift, so the later half of a series counts more.
    later = np.where(np.arange(values.shape[1]) >= history.length[:, None] // 2, values, np.nan)
    profile = seasonal_profile(values, history.start, season)
    recent = seasonal_profile(later, history.start, season)
    profile = np.where(history.length[:, None] >= 8 * season, (profile + recent) / 2, profile)

    # The unit has two jobs. Drift is shared in it, which asks for the change over a season, and
    # it weighs the series' one-step errors, which asks for their noise. It lies between the two.
    stepwise = observed_mean(np.abs(np.diff(values)))
    seasonal = observed_mean(np.abs(values[:, season:] - values[:, :-season]))
    left = values - repeat_profile(profile, history.start, values.shape[1])
    noise = root_mean_square(np.diff(left))
    change = seasonal**0.7 * (1.3 * noise) ** 0.3
    # A series that repeats exactly, or is too short to tell, has only its step-to-step change.
    change = np.where(change > 1e-3 * stepwise, change, stepwise)
    usable = np.asarray(~(log & (history.values <= 0)).any(axis=1))
    return usable, change, profile, _lift(left) if log else np.zeros(len(values))


def _lift(logs: Floats) -> Floats:
    """(B,) by how much the mean of five neighbours exceeds their geometric mean, as a logarithm.

    A slight excess is mostly left out: so near the mean, the median is the safer forecast.
    """
    logs = np.clip(logs - observed_mean(logs)[:, None], -30, 30)
    excess = np.log(np.maximum(moving_mean(np.exp(logs), 5), 1e-300)) - moving_mean(logs, 5)
    lift = np.clip(observed_mean(excess) * 5 / 4, 0, 1)
    return lift * np.minimum(lift / _CLEAR_LIFT, 1) ** 2


def logged(values: Floats, *, log: bool) -> Floats:
    return np.log(np.where(values > 0, values, np.nan)) if log else values


def root_mean_square(values: Floats) -> Floats:
    return np.sqrt(observed_mean(values**2))
