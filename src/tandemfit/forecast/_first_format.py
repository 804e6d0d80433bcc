"""The covariates and bands of files in the first format, which must forecast as they always did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._io.model_file import ModelFile, Section
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._effects.effects import ahead
from tandemfit.forecast._transform import logged, root_mean_square
from tandemfit.forecast._windows.bands import Outlook, band_shares
from tandemfit.forecast._windows.panel import (
    Panel,
    last_observed,
    moving_mean,
    moving_sum,
    staleness,
)
from tandemfit.forecast._windows.seasons import repeat_profile, seasonal_profile

_EDGES = np.geomspace(1e-3, 1e3, 601)
_CENTRING = 26
_SECTIONS = ("plain-covariates", "log-covariates")


@dataclass(frozen=True)
class LinearCovariates:
    sources: tuple[str, ...]
    season: int
    coef: Floats
    """(T + 1, k, 2) on values and on logarithms; the last in units of a series' variation."""

    context = 0

    def prepare(self, panel: Panel, horizon: int, visible: Ints) -> Prepared:
        effects = ahead(panel.known, horizon) @ self._coef(panel, visible)
        none = np.zeros(effects.shape[:2], dtype=bool)
        return Prepared(replace(panel, effects=effects), none, np.zeros(panel.values.shape), none)

    def parts(self, panel: Panel, horizon: int, visible: Ints) -> dict[str, Floats]:
        each = ahead(panel.known, horizon)[..., None] * self._coef(panel, visible)[:, None]
        return {f"known/{name}": each[:, :, j] for j, name in enumerate(self.sources)}

    def _coef(self, panel: Panel, visible: Ints) -> Floats:
        coef, unseen = self.coef[panel.task], panel.task < 0
        for log in (False, True) if unseen.any() and self.sources else ():
            history = panel.take(unseen).head(visible[unseen])
            values = logged(history.values, log=log)
            values = values - values[:, :1]
            profile = seasonal_profile(values, history.start, self.season)
            values = values - repeat_profile(profile, history.start, values.shape[1])
            variation = root_mean_square(values - moving_mean(values, _CENTRING))
            coef[unseen, :, int(log)] *= variation[:, None]
        return coef

    def state(self) -> Section:
        return {}, {f"{name}/effects": self.coef[..., i] for i, name in enumerate(_SECTIONS)}

    @classmethod
    def from_file(
        cls, file: ModelFile, sources: tuple[str, ...], season: int, n_series: int
    ) -> "LinearCovariates":
        coef = np.zeros((n_series + 1, len(sources), 2))
        for i, name in enumerate(_SECTIONS):
            if file.section(name).arrays:
                coef[..., i] = file.numbers(f"{name}/effects", *coef.shape[:2])
        return cls(sources, season, coef)


@dataclass(frozen=True)
class SymmetricBands:
    """Half-widths, in units of a series' mean absolute change."""

    growth: Floats
    """(T + 1, H)"""
    cumulative: Floats
    """The share of absolute errors up to each of ``_EDGES``."""
    memory: int

    @property
    def horizon(self) -> int:
        return int(self.growth.shape[1])

    def extremes(self, task: Ints) -> Floats:
        return np.full((len(task), 2), np.nan)

    def bounds(
        self,
        outlook: Outlook,
        task: Ints,
        origins: Ints,
        levels: Sequence[float],
        quantiles: Sequence[float],
        totals: bool,
    ) -> Floats:
        """As the newer bands', but never of totals."""
        shares = np.r_[band_shares(levels), quantiles]
        steps = np.arange(self.horizon) + staleness(outlook.values, origins)[..., None]
        growth = self.growth[task[:, None, None], np.minimum(steps, self.horizon - 1)]
        growth = growth * np.sqrt(np.maximum((steps + 1) / self.horizon, 1))
        size = self._volatility(outlook.values, origins)[..., None] * growth
        multiple = np.sign(shares - 0.5) * np.interp(
            np.abs(2 * shares - 1), self.cumulative, _EDGES
        )
        return outlook.forecast + np.multiply.outer(multiple, size)

    def _volatility(self, values: Floats, origins: Ints) -> Floats:
        carried = np.take_along_axis(values, last_observed(values), axis=1)
        change = np.abs(values - np.c_[np.full(len(values), np.nan), carried[:, :-1]])

        def before_origin(array: Floats) -> Floats:
            weighted = moving_sum(array, self.memory) + 4 * moving_sum(array, self.memory // 4)
            return np.take_along_axis(weighted, origins - 1, axis=1)

        total, count = before_origin(change), before_origin(1.0 * ~np.isnan(change))
        measured = total / np.maximum(count, 1) * (1 + 5 / np.maximum(count, 1))
        alone = np.abs(np.take_along_axis(carried, origins - 1, axis=1)) / 4
        return np.where(count > 0, measured, alone)

    def state(self) -> Section:
        return {"memory": self.memory}, {"growth": self.growth, "cumulative": self.cumulative}

    @classmethod
    def from_file(cls, file: ModelFile, n_series: int, horizon: int) -> "SymmetricBands":
        if file.value("memory", int) < 4:
            raise file.damaged("its bands look back on nothing")
        return cls(
            file.array("growth", (n_series + 1, horizon), finite=True),
            file.array("cumulative", _EDGES.shape, finite=True),
            file.value("memory", int),
        )
