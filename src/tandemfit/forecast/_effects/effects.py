"""Fitted effects: what they add to each point of a series, and their place in a model file."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._io.model_file import ModelFile, Section
from tandemfit.forecast._effects.design import Design
from tandemfit.forecast._effects.known import KnownColumns
from tandemfit.forecast._windows.panel import Panel, observed_mean
from tandemfit.forecast._windows.seasons import repeat_profile, seasonal_profile


@dataclass(frozen=True)
class Effects:
    """Two regressions on the same d columns: of the values, and of their logarithms."""

    design: Design
    known: KnownColumns
    kinds: tuple[str, ...]
    """The G labels of ``share_within``, sorted."""
    unit: Floats
    """(T,) what a series' values are divided by in the first."""
    mean: Floats
    """(T, k) of the known columns."""
    coef: Floats
    """(T + G + 1, d, 2) for each series, each kind, and a series of no known kind."""

    def of_series(self, panel: Panel, visible: Ints) -> tuple[Floats, Floats]:
        """(B, d, 2) coefficients in the series' own units, and (B, k) means."""
        unseen = panel.task < 0
        row, unit, mean = panel.task.copy(), self.unit[panel.task], self.mean[panel.task]
        if unseen.any():
            history = panel.take(unseen).head(visible[unseen])
            row[unseen] = len(self.unit) + kind_codes(history.kind, self.kinds)
            unit[unseen], mean[unseen] = series_unit(history.values), known_means(history)
        return self.coef[row] * np.c_[unit, np.ones(len(unit))][:, None], mean

    def total(self, panel: Panel, horizon: int, visible: Ints, inputs: Collection[str]) -> Floats:
        """(B, n + horizon, 4) added to the values, and to their logarithms.

        The first two are of all effects, and the last two of the ``inputs`` alone.
        """
        total = np.zeros((len(panel), panel.values.shape[1] + horizon, 4))
        for name, part in self._parts(panel, horizon, visible):
            total[..., :2] += part
            if name.partition("/")[0] in inputs:
                total[..., 2:] += part
        total[..., :2] += self._own_cycle(panel, total[..., :2], visible)
        return total

    def _own_cycle(self, panel: Panel, shared: Floats, visible: Ints) -> Floats:
        """(B, width, 2) for each series that was not fitted, the season that it has beside."""
        own, unseen = np.zeros_like(shared), panel.task < 0
        if unseen.any():
            history = panel.take(unseen).head(visible[unseen])
            logs = np.log(np.where(history.values > 0, history.values, np.nan))
            for view, values in enumerate((history.values, logs)):
                left = values - shared[unseen, : values.shape[1], view]
                profile = seasonal_profile(left, history.start, self.design.season)
                own[unseen, :, view] = repeat_profile(profile, history.start, shared.shape[1])
        return own

    def parts(self, panel: Panel, horizon: int, visible: Ints) -> dict[str, Floats]:
        """`total`, split into the season, the holidays, the events and each known column."""
        parts: dict[str, Floats] = {}
        for name, part in self._parts(panel, horizon, visible):
            parts[name] = parts[name] + part if name in parts else part
        if "cycle" in parts:
            parts["cycle"] += self._own_cycle(panel, np.sum(list(parts.values()), axis=0), visible)
        return parts

    def _parts(self, panel: Panel, horizon: int, visible: Ints) -> Iterator[tuple[str, Floats]]:
        design, width = self.design, panel.values.shape[1] + horizon
        coef, mean = self.of_series(panel, visible)
        times, places, row = design.times(panel, width)
        table = design.columns(times)
        names = np.repeat([design.component(block) for block in design.blocks], design.sizes)
        for name in dict.fromkeys(names.tolist()):
            own = np.flatnonzero(names == name)
            columns, part = table[:, own], np.empty((len(panel), width, 2))
            for start, at in enumerate(places):
                alike = coef[row == start][:, own]
                product = columns[at] @ alike.swapaxes(0, 1).reshape(len(own), -1)
                part[row == start] = product.reshape(width, -1, 2).swapaxes(0, 1)
            yield name, part
        known, first = ahead(panel.known, horizon), len(names)
        for block, columns in self.known.blocks(known, mean, times, places[row]):
            yield (
                f"known/{self.known.source(block)}",
                columns @ coef[:, first:][:, : columns.shape[2]],
            )
            first += columns.shape[2]

    def state(self) -> Section:
        arrays: dict[str, NDArray[Any]] = {"unit": self.unit, "mean": self.mean, "coef": self.coef}
        for name in "flag", "centred", "relative", "scale", "knots", "limits":
            arrays[f"known/{name}"] = getattr(self.known, name)
        known = {"parts": list(self.known.parts), "lags": list(self.known.lags)}
        return {"kinds": list(self.kinds), "known": known}, arrays

    @classmethod
    def from_file(
        cls, file: ModelFile, design: Design, sources: tuple[str, ...], n_series: int
    ) -> "Effects":
        part, k = file.section("known"), len(sources)
        flag, centred, relative = (
            part.array(name, (k,), kinds="b") for name in ("flag", "centred", "relative")
        )
        sizes = (
            part.numbers("scale", k),
            part.numbers("knots", k, None),
            part.numbers("limits", k, 2),
        )
        parts, lags = tuple(map(str, part.value("parts", list))), part.value("lags", list)
        known = KnownColumns(sources, parts, tuple(map(int, lags)), flag, centred, relative, *sizes)
        kinds = tuple(map(str, file.value("kinds", list)))
        d = sum(design.sizes) + sum(known.sizes(design).values())
        return cls(
            design,
            known,
            kinds,
            file.numbers("unit", n_series),
            file.numbers("mean", n_series, k),
            file.numbers("coef", n_series + len(kinds) + 1, d, 2),
        )


def ahead(known: Floats, horizon: int) -> Floats:
    """(B, n, k) known values, with the last carried ``horizon`` further."""
    return np.pad(known, ((0, 0), (0, horizon), (0, 0)), mode="edge")


def kind_codes(labels: NDArray[np.object_], kinds: tuple[str, ...]) -> Ints:
    """Each label's place among the kinds, or their count."""
    code = {kind: i for i, kind in enumerate(kinds)}
    return np.array([code.get(label, len(kinds)) for label in labels], dtype=np.intp)


def series_unit(values: Floats) -> Floats:
    """(B,) the mean, so that effects are shares; for a series with negative values, its spread."""
    mean = observed_mean(values)
    spread = np.sqrt(observed_mean((values - mean[:, None]) ** 2))
    return np.where((values < 0).any(axis=1), spread, mean)


def known_means(history: Panel) -> Floats:
    """(B, k) over the points that have a value."""
    return observed_mean(np.where(np.isnan(history.values)[..., None], np.nan, history.known))
