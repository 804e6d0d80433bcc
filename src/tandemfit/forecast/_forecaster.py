"""The closed-form forecaster."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, cast

import numpy as np

from tandemfit._arguments import require_choice, require_count
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import join_terms
from tandemfit._errors import TandemfitError, notify
from tandemfit._io.model_file import ModelFile
from tandemfit._limits import MAX_FEATURES, require_at_most
from tandemfit._sources.shards import Shards
from tandemfit._text import Table, counted, format_number, format_percent
from tandemfit.forecast._base import BaseForecaster
from tandemfit.forecast._blend import ForecastBlend, refit_blend, train_blend
from tandemfit.forecast._candidate import CandidateFitter
from tandemfit.forecast._engine import Engine
from tandemfit.forecast._plan import TrainingShape, plan
from tandemfit.forecast._windows.moments import usable_windows
from tandemfit.forecast._windows.panel import Panel

_SMALLEST_PENALTY = 1e-8


@dataclass(eq=False, repr=False, kw_only=True)
class Forecaster(BaseForecaster, home="tandemfit.forecast"):
    """Forecast many related series with ridge regressions that share their coefficients.

    Each series is a task, and a row is a window of past values. A candidate minimises

        Σ_t ‖Y_t − X_t (B_0 + V_t)‖² + alpha_shared ‖B_0‖² + alpha_task Σ_t ‖V_t‖²

    for one strategy, look-back and transform. The penalties, and the weights with which the
    candidates and the naive forecasts are averaged, are chosen on the end of each series. Then
    everything is fitted again on all the data.

    Parameters
    ----------
    horizon
        The steps to forecast.
    freq
        A pandas frequency such as ``"h"`` or ``"MS"``, or the step of integer time. Inferred if
        not given.
    season_length
        The steps in a season; 1 for none. By default the calendar's shortest cycle, or else what
        the training data shows.
    known
        Columns whose future is known, such as a price. No other column is used as a covariate.
    id_col, time_col, target_col
        The frame's columns, and the result's. ``id_col`` may be a list.
    gaps
        ``"interpolate"`` fills inputs and never scores a missing target, ``"zero"`` takes what is
        missing as zero, and ``"error"`` refuses.
    duplicates
        What to do with a repeated time: ``"error"``, ``"first"`` or ``"mean"``.
    missing_value
        A number that stands for a missing value, such as -9999.
    strategy
        ``"direct"`` fits all steps at once, and ``"recursive"`` iterates one step.
    lookback
        The points in a window: one number, or several to average.
    log
        Whether to model logarithms, for the series that are positive.
    alpha_shared, alpha_task
        The penalties, on series scaled to vary by about 1. An infinite ``alpha_task`` is one pooled
        model, and an infinite ``alpha_shared`` a separate model for each series.

    Attributes
    ----------
    series_
        The sorted ids.
    freq_, season_length_
        The frequency and the season in use. `summary` shows the other choices.
    """

    strategy: str = "auto"
    lookback: int | Sequence[int] | str = "auto"
    log: bool | str = "auto"
    alpha_shared: float | str = "auto"
    alpha_task: float | str = "auto"

    def _check_arguments(self) -> None:
        super()._check_arguments()
        require_choice("strategy", self.strategy, ("auto", "direct", "recursive"))
        if self._lookbacks == []:
            raise TandemfitError("lookback must be 'auto', a number or a list of numbers.")
        for lookback in self._lookbacks or ():
            require_count("lookback", lookback)
            require_at_most(lookback, MAX_FEATURES, "points of look-back")
        if self.log not in ("auto", True, False):
            raise TandemfitError(f"log must be 'auto', True or False, not {self.log!r}.")
        for name in ("alpha_shared", "alpha_task"):
            value = getattr(self, name)
            if value != "auto" and not (isinstance(value, Real) and float(value) >= 0):
                raise TandemfitError(f"{name} must be 'auto' or at least 0, not {value!r}.")

    @property
    def _lookbacks(self) -> list[Any] | None:
        if isinstance(self.lookback, str) and self.lookback == "auto":
            return None
        return list(np.ravel(self.lookback).tolist())

    def _fitter(self, panels: Shards[Panel]) -> CandidateFitter:
        alphas = [
            None if alpha == "auto" else max(float(alpha), _SMALLEST_PENALTY)
            for alpha in (self.alpha_task, self.alpha_shared)
        ]
        return CandidateFitter(panels, len(self.series_), int(self.horizon), 0.0, *alphas)

    def _train(self, panels: Shards[Panel]) -> Engine:
        horizon, season = int(self.horizon), self.season_length_
        shape = _training_shape(panels, horizon, bool(self._style.covariates))
        log = None if self.log == "auto" else bool(self.log)
        if log and not shape.positive:
            raise TandemfitError("log=True needs positive values, and no series has only those.")
        forms = plan(shape, season, horizon, self.strategy, self._lookbacks, log)
        blend = train_blend(self._fitter(panels), forms, season)
        if not blend.candidates and (self._lookbacks or self.strategy == "direct"):
            lookback = min(self._lookbacks or [2])
            needed = (
                lookback + (horizon if forms and forms[0].direct else 1) + max(lookback // 2, 3)
            )
            raise TandemfitError(
                f"A look-back of {lookback:,} needs varying series with about {needed:,} unbroken "
                f"rows before the validation part, and they have {shape.length:,}. Leave lookback "
                "and strategy at 'auto'."
            )
        if not blend.candidates and blend.errors[-1] > 0:
            notify("There are too few unbroken values to fit anything, so forecasts are naive.")
        return blend

    def _refit(self, engine: Engine, panels: Shards[Panel]) -> Engine:
        return refit_blend(self._fitter(panels), cast(ForecastBlend, engine))

    def _restore(self, file: ModelFile) -> Engine:
        sizes = self.horizon, self.season_length_, len(self.series_), len(self._style.covariates)
        return ForecastBlend.from_file(file, *sizes)

    def summary(self) -> Table:
        """What was chosen: a row for each forecast in the average.

        ``error`` is the validation error relative to that of repeating the last value.
        """
        blend = cast(ForecastBlend, self._fitted.engine)
        candidates, blank = blend.candidates, [None, None]
        forms = [candidate.form for candidate in candidates]
        steps = [
            [("log", form.log), ("covariates", form.covariates), ("profile", form.profile)]
            for form in forms
        ]
        columns = {
            "strategy": [form.strategy for form in forms] + ["naive", "seasonal naive"],
            "lookback": [form.lookback for form in forms] + [1, blend.season],
            "transform": [", ".join(n for n, on in s if on) or "none" for s in steps] + blank,
            "alpha_shared": [candidate.alpha_shared for candidate in candidates] + blank,
            "alpha_task": [candidate.alpha_task for candidate in candidates] + blank,
            "error": blend.errors[:-1].tolist(),
            "weight": blend.weights.tolist(),
        }
        season = f"a season of {blend.season:,}" if blend.season > 1 else "no season"
        title = (
            f"{counted(len(self.series_), 'series', 'series')} at frequency {self.freq_}, with "
            f"{season}; {counted(blend.horizon, 'step')} ahead"
        )
        note = (
            f"Errors are relative to the naive forecast's; the weighted average has "
            f"{format_number(float(blend.errors[-1]), 3)} on the data that chose it.\n"
            "The larger alpha_task, the more the series share; at inf they have one model."
        )
        formats = {"weight": format_percent, "error": lambda error: format_number(error, 3)}
        table = Table(columns, title=title, note=note, formats=formats)
        return table.take(range(len(table) - (blend.season == 1)))


def _training_shape(panels: Shards[Panel], horizon: int, covariates: bool) -> TrainingShape:
    def look(panel: Panel) -> tuple[Ints, Ints, Floats]:
        values = panel.head(panel.training).values
        windows = usable_windows(values, 1, horizon, np.zeros_like(panel.training), panel.training)
        return panel.training, windows.sum(axis=1), np.where((values <= 0).any(axis=1), 0.0, 1.0)

    lengths, windows, positive = panels.reduce(look, join_terms)
    length = int(np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf"))
    unbroken = windows.sum() / max(np.maximum(lengths - horizon, 0).sum(), 1)
    return TrainingShape(length, float(unbroken), float(positive.mean()), covariates)
