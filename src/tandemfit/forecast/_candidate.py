"""One shared ridge on windows: its statistics, its penalties and its forecasts."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, partial

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._limits import require_memory
from tandemfit._sources.shards import Shards
from tandemfit.forecast._ridge import FactoredSeries, SeriesRidge, descend
from tandemfit.forecast._transform import Adjusted, Transform
from tandemfit.forecast._windows import moments
from tandemfit.forecast._windows.panel import (
    Panel,
    interpolate,
    look_ahead,
    look_back,
    moving_sum,
    observed_mean,
    slices,
    validation_origins,
)
from tandemfit.forecast._windows.smoothing import smoothed_forecast

Scorer = Callable[[Floats], Floats]
"""From (B, d, q) coefficients to each series' (B,) root of count × sum of squared errors."""

# Penalties are tried on a ladder around a usual value; the top rung shares everything.
_LADDER = np.r_[5.0 ** np.arange(-6, 4), np.inf]
_USUAL = 6
# Holding out the end of short series costs each its own evidence, so validation there favours more
# sharing than the refit wants. Only a clear gain moves the penalty.
_RECURSIVE_TOLERANCE = 0.01
_HALF_LIVES = 4  # in the look-back of a level
_COMPOUNDING = 0.5  # in logarithms, above the highest value in the window
_FASTEST_GROWTH = 1.5
_TUNING_STEPS = 16
_TUNING_ORIGINS = 1024
# Two numbers need no more than a few thousand short series, or a few dozen long ones.
_TUNING_SERIES = 2048
_TUNING_CELLS = 2**22
_TUNING_LONG_SERIES = 24


@dataclass(frozen=True)
class Form:
    """What a candidate regresses on what."""

    strategy: str
    """``direct``, ``recursive``, ``smoothing``, or ``level``, an exponentially weighted mean."""
    lookback: int
    log: bool = False
    profile: bool = False
    """Whether the fixed seasonal pattern is taken out of the windows."""
    effects: bool = False
    """Whether the calendar's seasons are taken out, beside the known columns and named days."""

    @property
    def view(self) -> tuple[bool, bool]:
        """What tells one `Transform` from another."""
        return self.log, self.effects

    @property
    def direct(self) -> bool:
        return self.strategy == "direct"

    @property
    def regressed(self) -> bool:
        """Whether it has coefficients to fit, which need whole windows."""
        return self.strategy in ("direct", "recursive")

    @property
    def gain(self) -> Floats:
        """(L + 1,) the prior's standard deviation for each feature.

        Far ahead, old lags matter less than recent ones and are as noisy, so the direct strategy
        gives lag k a prior variance of 1 / k. That acts as a soft look-back.
        """
        lags = np.arange(self.lookback, 0, -1.0)
        return np.append(lags**-0.5 if self.direct else np.ones(self.lookback), 1.0)


@dataclass(frozen=True)
class Candidate:
    form: Form
    alpha_task: float
    alpha_shared: float
    coef: Floats
    """(T + 1, L + 1, q), the shared coefficients last; or those alone, if all is shared."""

    def forecast(
        self, panel: Panel, adjusted: Adjusted, origins: Ints, ages: Ints, horizon: int
    ) -> Floats:
        """(B, m, horizon) from origins that have (B, m) ``ages`` points at their level."""
        form, unit = self.form, _positive(adjusted.change)[:, None, None]
        coef = self.coef if len(self.coef) == 1 else self.coef[panel.task]
        windows = _windows(form, adjusted, origins)
        if (drift := adjusted.drift(origins, ages)) is not None:
            windows = windows - drift[..., np.arange(-form.lookback, 0) % drift.shape[2]]
        if form.direct:
            forecast = moments.direct_forecast(windows, coef[..., :horizon])
        elif form.strategy == "level":
            forecast = np.repeat(_level(windows, ages, coef[0, :-1, 0]), horizon, axis=2)
        elif form.strategy == "smoothing":
            forecast = smoothed_forecast(_observed(windows, adjusted, origins, ages), horizon)
        else:
            forecast = moments.held_forecast(windows / unit, coef[..., 0], horizon) * unit
        if form.log:
            _damp(forecast, windows.max(axis=2, keepdims=True) + _COMPOUNDING)
        if drift is not None:
            forecast += drift[..., np.arange(horizon) % drift.shape[2]]
        if form.profile:
            forecast += slices(adjusted.profile, origins, horizon)
        if adjusted.effect is not None:
            forecast += slices(adjusted.effect, origins, horizon)
        if not form.log:
            return forecast
        return np.exp(np.minimum(forecast + adjusted.lift[:, None, None], 250))

    def available(self, panel: Panel, adjusted: Adjusted, origins: Ints, ages: Ints) -> Bools:
        """(B, m) whether the series has a whole look-back, and a positive one if need be."""
        least = self.form.lookback if self.form.regressed else 1
        available = (ages >= least) & adjusted.usable[:, None]
        if self.form.log and (panel.values <= 0).any():
            zeros = moving_sum((panel.values <= 0).astype(np.float64), self.form.lookback)
            available &= np.take_along_axis(zeros, origins - 1, axis=1) == 0
        return available

    def state(self) -> Section:
        alphas = np.array([self.alpha_task, self.alpha_shared])
        return asdict(self.form), {"coef": self.coef, "alphas": alphas}

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int, horizon: int) -> "Candidate":
        flags = [file.value(name, bool) for name in ("log", "profile", "effects")]
        form = Form(file.value("strategy", str), file.value("lookback", int), *flags)
        coef = file.numbers("coef", None, form.lookback + 1, horizon if form.direct else 1)
        if len(coef) not in (1, n_series + 1) or form.lookback < 1:
            raise file.damaged("its coefficients do not match its series")
        alpha_task, alpha_shared = file.array("alphas", (2,)).tolist()
        return cls(form, alpha_task, alpha_shared, coef)


def _damp(logs: Floats, ceiling: Floats) -> None:
    """Above the ceiling, let the values rise along their tangent there."""
    excess = np.maximum(logs - ceiling, 0)
    if excess.any():
        logs += np.log1p(excess) - excess


def _positive(unit: Floats) -> Floats:
    return np.where(unit > 0, unit, 1)


def _windows(form: Form, adjusted: Adjusted, origins: Ints) -> Floats:
    """Gaps are always bridged along the seasonal pattern, even where that then stays in."""
    if not form.profile and not np.isnan(adjusted.values[:, : origins.max()]).any():
        return look_back(adjusted.values, origins, form.lookback)
    profile = adjusted.profile[:, : adjusted.values.shape[1]]
    windows = look_back(adjusted.values - profile, origins, form.lookback)
    return windows if form.profile else windows + look_back(profile, origins, form.lookback)


def _observed(windows: Floats, adjusted: Adjusted, origins: Ints, ages: Ints) -> Floats:
    """The windows with NaN in their gaps, and before their level began."""
    length = windows.shape[2]
    gaps = slices(np.pad(np.isnan(adjusted.values), ((0, 0), (length, 0))), origins, length)
    hidden = gaps | (np.arange(length, 0, -1) > ages[..., None])
    return np.where(hidden & ~hidden.all(axis=2, keepdims=True), np.nan, windows)


def _level(windows: Floats, ages: Ints, weights: Floats) -> Floats:
    """(B, m, 1) weighted means of as much of each window as lies at its last level."""
    if ages.min() >= len(weights):
        return windows @ weights[:, None]
    last = windows[..., -1:]
    weights = weights * (np.arange(len(weights), 0, -1) <= ages[..., None])
    return last + (np.vecdot(windows - last, weights) / weights.sum(axis=2))[..., None]


@dataclass(frozen=True)
class CandidateFitter:
    """Fits candidates on the ``training`` points of panels."""

    panels: Shards[Panel]
    n_series: int
    horizon: int
    tolerance: float = 0.0
    """The share by which validation error must fall before a penalty leaves its usual value."""
    alpha_task: float | None = None
    alpha_shared: float | None = None

    def tuned(self, form: Form, transform: Transform) -> Candidate | None:
        """The candidate at the penalties that validation prefers; None without enough windows."""
        if not form.regressed:
            weights = 0.5 ** (_HALF_LIVES * np.arange(form.lookback)[::-1] / form.lookback)
            return Candidate(form, np.nan, np.nan, np.r_[weights / weights.sum(), 0][None, :, None])
        d, q = form.lookback + 1, self.horizon if form.direct else 1
        held = self.n_series if self.panels.local and self.alpha_task != np.inf else 0
        require_memory(
            8.0 * d * (2 * q * self.n_series + (held + 6) * d),
            f"a look-back of {form.lookback:,} for {self.n_series:,} series",
            "Give a shorter lookback, or a shorter horizon.",
        )
        most = min(_TUNING_SERIES, max(_TUNING_CELLS // form.lookback**2, _TUNING_LONG_SERIES))
        stride = -(-self.n_series // most)

        def sample(panel: Panel) -> list[Panel]:
            chosen = panel.task % stride == 0
            return [panel.take(chosen)] if chosen.any() else []

        panels = self.panels if stride == 1 else self.panels.expand(sample)
        ridge = self._ridge(panels, form, transform, self._origins, self.alpha_task)
        if ridge.count[0] * stride < max(form.lookback // 2, 3):
            return None
        penalties = self._penalties(ridge, form)
        if stride > 1:
            del ridge
            return self.fitted(form, transform, *penalties)
        return self._candidate(form, ridge, *penalties)

    @property
    def _origins(self) -> int:
        return int(np.clip(_TUNING_ORIGINS // self.n_series, 4, 128))

    def fitted(
        self, form: Form, transform: Transform, alpha_task: float, alpha_shared: float
    ) -> Candidate:
        ridge = self._ridge(self.panels, form, transform, 0, alpha_task)
        return self._candidate(form, ridge, alpha_task, alpha_shared)

    def _candidate(
        self, form: Form, ridge: SeriesRidge, alpha_task: float, alpha_shared: float
    ) -> Candidate:
        coef = ridge.solve(alpha_task, alpha_shared, self.n_series)
        if not form.direct:
            _stabilise(coef[..., 0], self.horizon)
        return Candidate(form, alpha_task, alpha_shared, coef)

    def _ridge(
        self,
        panels: Shards[Panel],
        form: Form,
        transform: Transform,
        origins: int,
        alpha_task: float | None,
    ) -> SeriesRidge:
        factor = partial(_factor, form, transform, self.horizon, origins, alpha_task == np.inf)
        return SeriesRidge(panels.map(factor), form.gain)

    def _penalties(self, ridge: SeriesRidge, form: Form) -> tuple[float, float]:
        """Descend the validation error over alpha_task, with the best alpha_shared for each."""
        usual_task, usual_shared = (300.0, 100.0) if form.direct else (0.3 * form.lookback**2, 0.0)
        tasks = usual_task * _LADDER if self.alpha_task is None else np.array([self.alpha_task])
        # One-step errors hardly overlap, so there the likelihood may choose the shared penalty.
        shareds: list[float | None] = [self.alpha_shared]
        if form.direct and self.alpha_shared is None:
            shareds = list(usual_shared * _LADDER[:-1])
        if form.direct:
            steps = _tuning_steps(self.horizon)
            ridge = SeriesRidge(ridge.parts.map(partial(_with_steps, steps)), form.gain)
        latest = min(_USUAL, len(shareds) - 1)

        @cache
        def best(rung: int) -> tuple[float, float]:
            nonlocal latest
            alpha, pooled = float(tasks[rung]), ridge.pool(float(tasks[rung]))

            @cache
            def loss(shared_rung: int) -> float:
                shared = pooled.shared(shareds[shared_rung]).coef
                return ridge.parts.total(
                    lambda p: float(p.held_out(p.coefficients(alpha, shared)).sum())
                )

            latest = descend(loss, latest, len(shareds), self.tolerance)
            return loss(latest), float(pooled.shared(shareds[latest]).alpha)

        start = min(_USUAL, len(tasks) - 1)
        tolerance = self.tolerance if form.direct else max(self.tolerance, _RECURSIVE_TOLERANCE)
        rung = descend(lambda rung: best(rung)[0], start, len(tasks), tolerance)
        return float(tasks[rung]), best(rung)[1]


def _stabilise(coef: Floats, horizon: int) -> None:
    """Shrink those (T, L + 1) recursions under which a shock grows much faster than a trend."""
    rows, allowed = np.arange(len(coef)), _FASTEST_GROWTH * np.arange(1, horizon + 1)
    while len(
        rows := rows[~(np.abs(moments.impulse_response(coef[rows], horizon)) <= allowed).all(1)]
    ):
        coef[rows] = 0.9 * np.nan_to_num(coef[rows])


def _tuning_steps(horizon: int) -> Ints:
    """Errors at neighbouring steps are nearly the same, so a few stand for all."""
    count = min(horizon, _TUNING_STEPS)
    return ((np.arange(count) + 0.5) * horizon / count).astype(np.intp)


def _with_steps(steps: Ints, part: FactoredSeries) -> FactoredSeries:
    blocks = tuple(
        replace(block, response=block.response[..., steps], residual=block.residual[:, steps])
        for block in part.factors.blocks
    )
    return replace(part, factors=replace(part.factors, blocks=blocks))


def _factor(
    form: Form, transform: Transform, horizon: int, origins: int, pooled: bool, panel: Panel
) -> FactoredSeries:
    """Factor a panel's training windows; with ``origins``, prepare its validation too."""
    adjusted = transform.apply(panel, horizon, panel.training)
    profile = adjusted.profile[:, : panel.values.shape[1]]
    values = adjusted.values - profile if form.profile else adjusted.values
    training = np.where(np.arange(values.shape[1]) < panel.training[:, None], values, np.nan)
    centre = observed_mean(training)[:, None]
    spread = np.sqrt(observed_mean((training - centre) ** 2)) if form.direct else adjusted.change
    unit = _positive(spread)[:, None]
    counted = (adjusted.usable & (adjusted.change > 0))[:, None]
    filled = interpolate(adjusted.values - profile) + (0 if form.profile else profile)
    filled = (filled - centre) / unit
    width = horizon if form.direct else 1

    def summed(first: Ints, end: Ints, steps: Ints) -> moments.WindowMoments:
        usable = moments.usable_windows(values, form.lookback, width, first, end) & counted
        if not form.direct and panel.restarts is not None and panel.restarts.any():
            # A step inside a window would pass for a drift.
            within = moving_sum(1.0 * panel.restarts, form.lookback)[:, form.lookback :]
            usable[:, : within.shape[1]] &= within == 0
        return moments.window_moments(filled, usable, form.lookback, steps, spread=form.direct)

    scorer: Scorer | None = None
    if origins and form.direct:
        scorer = partial(
            _direct_score, summed(panel.training, panel.length, _tuning_steps(horizon))
        )
    elif origins:
        at, counts = validation_origins(panel, horizon, origins)
        truth = look_ahead(values, at, horizon) / unit[..., None]
        truth[~(counts & counted & (at >= form.lookback))] = np.nan
        scorer = partial(_recursive_score, _windows(form, adjusted, at) / unit[..., None], truth)
    fitted = summed(np.zeros_like(panel.training), panel.training, np.arange(width))
    if pooled:
        # Where all is shared the series are one task, and one factorisation serves them.
        return FactoredSeries.of(panel.task[:1], fitted.summed(), form.gain, scorer)
    return FactoredSeries.of(panel.task, fitted, form.gain, scorer)


# Series add their root mean squared errors, so that one wild series does not choose for all.
def _direct_score(sums: moments.WindowMoments, coef: Floats) -> Floats:
    return np.sqrt(sums.count * sums.squared_error(coef).sum(axis=1))


def _recursive_score(windows: Floats, truth: Floats, coef: Floats) -> Floats:
    error = moments.held_forecast(windows, coef[..., 0], truth.shape[2]) - truth
    count = (~np.isnan(error)).sum(axis=(1, 2))
    return np.asarray(np.sqrt(count * np.nansum(error**2, axis=(1, 2))))
