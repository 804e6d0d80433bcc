"""The closed-form engine: a weighted average of shared ridges and the naive forecasts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit.forecast._candidate import Candidate, Form
from tandemfit.forecast._effects.adjustment import Adjustment, Prepared
from tandemfit.forecast._effects.learning import is_positive
from tandemfit.forecast._effects.terms import Terms
from tandemfit.forecast._engine import Naive
from tandemfit.forecast._series.calendar import Calendar
from tandemfit.forecast._transform import Adjusted, Transform
from tandemfit.forecast._windows.bands import Outlook
from tandemfit.forecast._windows.panel import Panel, slices

Transforms = Mapping[tuple[bool, bool], Transform]
"""By `Form.view`."""

_TRANSFORM_NAMES = {
    (False, False): "plain",
    (True, False): "log",
    (False, True): "plain-covariates",
    (True, True): "log-covariates",
}


@dataclass(frozen=True)
class ForecastBlend:
    horizon: int
    season: int
    adjustment: Adjustment
    transforms: Transforms
    candidates: Sequence[Candidate]
    weights: Floats
    """(T + 1, C + 2) for each candidate, then the naive and the seasonal naive forecast.

    The last row is for series that were not fitted. It is the only one if all series have it.
    """
    errors: Floats
    """Their validation errors, then the blend's, relative to the naive forecast's; or NaN."""
    terms: Terms | None = None

    @property
    def context(self) -> int:
        lookbacks = (candidate.form.lookback + 1 for candidate in self.candidates)
        own = self.adjustment.context, Naive(self.horizon, self.season).context
        return max([*lookbacks, *own])

    def next_step(self) -> "ForecastBlend":
        """The same blend for one step ahead."""
        candidates = [replace(own, coef=own.coef[..., :1]) for own in self.candidates]
        return replace(self, horizon=1, candidates=candidates)

    def forecast(self, panel: Panel, origins: Ints) -> Floats:
        prepared = self.adjustment.prepare(panel, self.horizon, origins.min(axis=1))
        total = np.zeros((*origins.shape, self.horizon))
        for _, _, share, forecast in self._weighted(prepared.panel, origins):
            forecast *= share
            total += forecast
        return total * self.alive(prepared, origins)

    def outlook(self, panel: Panel, origins: Ints) -> Outlook:
        prepared = self.adjustment.prepare(panel, self.horizon, origins.min(axis=1))
        mean, squares, weight = np.zeros((3, *origins.shape, self.horizon))
        for _, _, share, forecast in self._weighted(prepared.panel, origins):
            weight += share
            forecast -= mean
            squares += share * (1 - share / np.maximum(weight, 1e-300)) * forecast**2
            mean += share / np.maximum(weight, 1e-300) * forecast
        alive, closed = (
            self.alive(prepared, origins),
            slices(prepared.closed, origins, self.horizon),
        )
        return Outlook(mean * alive, prepared.genuine, closed, np.sqrt(squares) * alive)

    def components(self, panel: Panel, origins: Ints) -> dict[str, Floats]:
        """(B, m, horizon) what the season, the named days and each known column add."""
        visible = origins.min(axis=1)
        prepared = self.adjustment.prepare(panel, self.horizon, visible)
        parts = self.adjustment.parts(panel, self.horizon, visible)
        total, positive = np.zeros((*origins.shape, self.horizon)), is_positive(prepared.genuine)
        added = {
            name: np.zeros_like(total) for name in ["season"] * (self.season > 1) + list(parts)
        }
        for form, adjusted, share, forecast in self._weighted(prepared.panel, origins):
            total += share * forecast
            # What reads a whole season without taking it out has that pattern all the same.
            implied = not (form.effects or form.profile) and form.lookback >= self.season > 1
            log = (positive if implied else np.full(len(panel), form.log))[:, None]
            own = {
                name: np.where(log, part[..., 1], part[..., 0])
                for name, part in parts.items()
                if form.effects or (implied and name == "cycle")
            }
            if form.profile and adjusted is not None:
                own["season"] = own.get("season", 0) + adjusted.profile
            own = {name: slices(part, origins, self.horizon) for name, part in own.items()}
            # Factors share what they add together in proportion to their logarithms.
            joint = np.clip(sum(own.values(), np.zeros_like(total)), -250, 250)
            joint = np.where(np.abs(joint) > 1e-12, joint, 1e-12)
            worth = np.where(log[..., None], -forecast * np.expm1(-joint) / joint, 1)
            for name, part in own.items():
                added[name] += share * worth * part
        if "cycle" in added:
            added["season"] += added.pop("cycle")
        if self.adjustment.closures.table.any():
            added["closed"] = -total * slices(prepared.closed, origins, self.horizon)
        living = ~np.take_along_axis(prepared.dead, origins - 1, axis=1)[..., None]
        return {name: part * living for name, part in added.items()}

    def alive(self, prepared: Prepared, origins: Ints) -> Bools:
        """(B, m, horizon) false where the forecast is zero whatever the candidates say."""
        dead = np.take_along_axis(prepared.dead, origins - 1, axis=1)[..., None]
        return ~(dead | slices(prepared.closed, origins, self.horizon))

    def _weighted(
        self, panel: Panel, origins: Ints
    ) -> Iterator[tuple[Form, Adjusted | None, Floats, Floats]]:
        adjusted, available = self._views(panel, origins)
        # Until a series has been through a whole cycle, only its siblings know what comes.
        shared = np.array([own.form.effects for own in self.candidates] + [False, False])
        young = (origins < self.adjustment.design.cycle) & available[shared].any(axis=0)
        available[~shared] &= ~young
        weights = self.weights[panel.task if len(self.weights) > 1 else [0]].T[..., None]
        # The weight of a forecast that a series cannot have goes to the other candidates alike.
        spare, takers = (weights * ~available).sum(axis=0), available[:-2].sum(axis=0)
        shares = available * weights
        shares[:-2] += available[:-2] * spare / np.maximum(takers, 1)
        shares[-2] += spare * (takers == 0)
        forms = [own.form for own in self.candidates] + [Form("naive", n) for n in (1, self.season)]
        for number, (form, view, share) in enumerate(zip_longest(forms, adjusted, shares)):
            if share.any():
                yield form, view, share[..., None], self._one(number, panel, adjusted, origins)

    def _one(self, number: int, panel: Panel, adjusted: list[Adjusted], origins: Ints) -> Floats:
        if number < len(adjusted):
            return self.candidates[number].forecast(panel, adjusted[number], origins, self.horizon)
        season = 1 if number == len(adjusted) else self.season
        return Naive(self.horizon, season).forecast(panel, origins)

    def _views(self, panel: Panel, origins: Ints) -> tuple[list[Adjusted], Bools]:
        """Each candidate's view of a prepared panel, and (C + 2, B, m) where each can forecast."""
        visible = origins.min(axis=1)
        views = {key: t.apply(panel, self.horizon, visible) for key, t in self.transforms.items()}
        adjusted = [views[candidate.form.view] for candidate in self.candidates]
        available = np.ones((len(adjusted) + 2, *origins.shape), dtype=bool)
        for i, candidate in enumerate(self.candidates):
            available[i] = candidate.available(panel, adjusted[i], origins)
        return adjusted, available

    def each(self, panel: Panel, origins: Ints) -> Floats:
        """(C + 2, B, m, horizon) the forecasts that ``weights`` combine, for a prepared panel."""
        adjusted, available = self._views(panel, origins)
        available[-1] = origins >= self.season
        each = np.empty((len(available), *origins.shape, self.horizon))
        for number in range(len(each)):
            each[number] = self._one(number, panel, adjusted, origins)
        if not available.all():
            takers = available[:-2].sum(axis=0)[..., None]
            others = np.einsum("cbm,cbmh->bmh", available[:-2], each[:-2]) / np.maximum(takers, 1)
            np.copyto(each, np.where(takers, others, each[-2]), where=~available[..., None])
        return each

    def state(self) -> Section:
        sections = {} if self.terms is None else {"terms": self.terms.state()}
        arrays: dict[str, NDArray[Any]] = {"weights": self.weights[-1], "errors": self.errors}
        if len(self.weights) > 1:
            arrays["own_weights"] = self.weights[:-1]
        for key, own in self.transforms.items():
            found = {
                "usable": own.usable,
                "change": own.change,
                "profile": own.profile,
                "lift": own.lift,
            }
            arrays |= {f"{_TRANSFORM_NAMES[key]}/{name}": array for name, array in found.items()}
        for i, candidate in enumerate(self.candidates):
            form, alphas = candidate.form, np.array([candidate.alpha_task, candidate.alpha_shared])
            header = {"strategy": form.strategy, "lookback": form.lookback, "log": form.log}
            header |= {"profile": form.profile, "covariates": form.effects}
            sections[f"candidate{i}"] = header, {"coef": candidate.coef, "alphas": alphas}
        sections["adjustment"] = self.adjustment.state()
        header, nested = nest(sections, candidates=len(self.candidates))
        return header, {**arrays, **nested}

    @classmethod
    def from_file(
        cls,
        file: ModelFile,
        calendar: Calendar,
        horizon: int,
        season: int,
        n_series: int,
        sources: tuple[str, ...],
    ) -> "ForecastBlend":
        candidates, transforms = [], {}
        for i in range(file.value("candidates", int)):
            part = file.section(f"candidate{i}")
            flags = [part.value(name, bool) for name in ("log", "profile", "covariates")]
            form = Form(part.value("strategy", str), part.value("lookback", int), *flags)
            coef = part.numbers("coef", None, form.lookback + 1, horizon if form.direct else 1)
            if len(coef) not in (1, n_series + 1) or form.lookback < 1:
                raise file.damaged("its coefficients do not match its series")
            alpha_task, alpha_shared = part.array("alphas", (2,)).tolist()
            candidates.append(Candidate(form, alpha_task, alpha_shared, coef))
            part = file.section(_TRANSFORM_NAMES[form.view])
            transforms[form.view] = Transform(
                *form.view,
                part.array("usable", (n_series,), kinds="b"),
                part.numbers("change", n_series),
                part.numbers("profile", n_series, season),
                part.numbers("lift", n_series),
            )
        weights = file.numbers("weights", len(candidates) + 2)[None]
        if "own_weights" in file.arrays:
            weights = np.r_[file.numbers("own_weights", n_series, weights.size), weights]
        errors = file.array("errors", (len(candidates) + 3,))
        part = file.section("adjustment")
        adjustment = Adjustment.from_file(part, calendar, season, sources, n_series)
        terms = Terms.from_file(file.section("terms")) if file.optional("terms", dict) else None
        return cls(horizon, season, adjustment, transforms, candidates, weights, errors, terms)
