"""What is done to a series before its windows are regressed: logarithm, covariates, profile."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._sources.shards import Shards
from tandemfit.forecast._ridge import FactoredSeries, SeriesRidge, descend
from tandemfit.forecast._windows.moments import WindowMoments
from tandemfit.forecast._windows.panel import Panel, moving_mean, observed_mean
from tandemfit.forecast._windows.seasons import repeat_profile, seasonal_profile

# Covariates and target are centred on their mean over this many points, so that drifting levels,
# which any two series share by chance, do not pass for an effect.
_CENTRING = 26
_EFFECT_PENALTIES = np.r_[4.0 ** np.arange(-6, 8), np.inf]
# The likelihood takes neighbouring errors for independent, and so trusts a series' own effect too
# much. Its penalty is raised by this factor.
_DISTRUST = 4.0


@dataclass(frozen=True)
class Adjusted:
    """A panel's series with the covariates' effect taken out."""

    values: Floats
    """(B, n)"""
    effect: Floats | None
    """(B, n + horizon) what the covariates add."""
    profile: Floats
    """(B, n + horizon) the fixed seasonal pattern, which ``values`` still hold."""
    change: Floats
    """(B,) the typical change over a season, a unit that makes series comparable."""
    usable: Bools
    """(B,) false where the logarithm cannot be taken."""


@dataclass(frozen=True)
class Transform:
    """What was learned of T series."""

    log: bool
    usable: Bools
    change: Floats
    profile: Floats
    """(T, season)"""
    effects: Floats
    """(T + 1, k) of the covariates, in the units of the (logged) series.

    The last row is the shared effect, in units of a series' own variation. k is 0 if unused.
    """

    def apply(self, panel: Panel, horizon: int, visible: Ints) -> Adjusted:
        """Series that were not fitted are measured on their first ``visible`` (B,) points."""
        task, unseen, season = panel.task, panel.task < 0, self.profile.shape[1]
        usable, change = self.usable[task], self.change[task]
        profile, effects = self.profile[task], self.effects[task]
        if unseen.any():
            history = panel.take(unseen).head(visible[unseen])
            shared = np.tile(self.effects[-1], (len(history), 1))
            measured = _measure(history, self.log, season, shared)
            usable[unseen], change[unseen], profile[unseen], effects[unseen] = measured
        values, effect = _logged(panel.values, self.log), None
        if effects.size:
            effect = np.pad(_effect(panel.known, effects), ((0, 0), (0, horizon)), mode="edge")
            values = values - effect[:, :-horizon]
        profile = repeat_profile(profile, panel.start, values.shape[1] + horizon)
        return Adjusted(values, effect, profile, change, usable)


def learn_transform(
    history: Shards[Panel], n_series: int, season: int, *, log: bool, covariates: bool
) -> Transform:
    """Learn from panels that hold nothing but the points to learn from."""
    effects: Floats = np.zeros((n_series + 1, 0))
    if covariates:
        effects = _learn_effects(history, n_series, season, log)
    usable, change, profile, own = history.in_order(
        lambda panel: (panel.task, *_measure(panel, log, season, effects[panel.task]))
    )
    return Transform(log, usable, change, profile, np.r_[own, effects[-1:]])


def _measure(
    history: Panel, log: bool, season: int, effects: Floats
) -> tuple[Bools, Floats, Floats, Floats]:
    """`Transform`'s arrays for a panel, from (B, k) effects in units of each series' variation."""
    values = _logged(history.values, log)
    if effects.size:
        effects = effects * _root_mean_square(_centred(values, history.start, season))[:, None]
        values = values - _effect(history.known, effects)
    # Seasons drift, so the later half of a series counts more.
    later = np.where(np.arange(values.shape[1]) >= history.length[:, None] // 2, values, np.nan)
    profile = seasonal_profile(values, history.start, season)
    recent = seasonal_profile(later, history.start, season)
    profile = np.where(history.length[:, None] >= 8 * season, (profile + recent) / 2, profile)

    # The unit has two jobs. Drift is shared in it, which asks for the change over a season, and
    # it weighs the series' one-step errors, which asks for their noise. It lies between the two.
    stepwise = observed_mean(np.abs(np.diff(values)))
    seasonal = observed_mean(np.abs(values[:, season:] - values[:, :-season]))
    noise = _root_mean_square(
        np.diff(values - repeat_profile(profile, history.start, values.shape[1]))
    )
    change = seasonal**0.7 * (1.3 * noise) ** 0.3
    # A series that repeats exactly, or is too short to tell, has only its step-to-step change.
    change = np.where(change > 1e-3 * stepwise, change, stepwise)
    usable = np.asarray(~(log & (history.values <= 0)).any(axis=1))
    return usable, change, profile, effects


def _logged(values: Floats, log: bool) -> Floats:
    return np.log(np.where(values > 0, values, np.nan)) if log else values


def _effect(known: Floats, effects: Floats) -> Floats:
    return (known @ effects[..., None])[..., 0]


def _root_mean_square(values: Floats) -> Floats:
    return np.sqrt(observed_mean(values**2))


def _centred(values: Floats, start: Ints, season: int) -> Floats:
    """(B, n) departures from the recent mean, without the fixed seasonal pattern."""
    values = values - values[:, :1]
    profile = seasonal_profile(values, start, season)
    values = values - repeat_profile(profile, start, values.shape[1])
    return values - moving_mean(values, _CENTRING)


def _learn_effects(history: Shards[Panel], n_series: int, season: int, log: bool) -> Floats:
    """(T + 1, k) effects in units of each series' variation, shared by the likelihood."""

    def moments(panel: Panel) -> tuple[Ints, WindowMoments]:
        values = _logged(panel.values, log)
        seen = ~np.isnan(values)
        y = _centred(values, panel.start, season)
        spread = _root_mean_square(y)
        seen &= (spread > 0)[:, None]
        columns = [
            _centred(np.where(seen, column, np.nan), panel.start, season)
            for column in np.moveaxis(panel.known, 2, 0)
        ]
        rows = np.nan_to_num(np.stack([*columns, y / np.where(spread > 0, spread, 1)[:, None]], 2))
        products = rows.mT @ rows
        return panel.task, WindowMoments(
            seen.sum(axis=1) * 1.0, products[:, :-1], products[:, -1:, -1]
        )

    found = history.map(moments)
    count, energy = found.total(
        lambda f: (f[1].count.sum(), np.einsum("bdd->d", f[1].products[..., :-1]))
    )
    gain = np.sqrt(np.divide(count, energy, out=np.zeros_like(energy), where=energy > 0))
    if not gain.any():
        return np.zeros((n_series + 1, len(gain)))
    ridge = SeriesRidge(found.map(lambda f: FactoredSeries.of(*f, gain)), gain)

    @cache
    def deviance(rung: int) -> float:
        pooled = ridge.pool(_EFFECT_PENALTIES[rung])
        return float(pooled.deviance(pooled.likeliest_variance()))

    rung = descend(deviance, 9, len(_EFFECT_PENALTIES), 1e-9)
    effects = ridge.solve(_DISTRUST * _EFFECT_PENALTIES[rung], None, n_series)[..., 0]
    return np.broadcast_to(effects, (n_series + 1, len(gain)))
