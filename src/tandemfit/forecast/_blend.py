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
from tandemfit.forecast._trees import TreeCandidate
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
    candidates: Sequence[Candidate | TreeCandidate]
    weights: Floats
    """(T + 1, C + 2) for each candidate, then the naive and the seasonal naive forecast.

    The last row is for series that were not fitted. It is the only one if all series have it.
    """
    errors: Floats
    """Their validation errors, then the blend's, relative to the naive forecast's; or NaN."""
    terms: Terms | None = None

    @property
    def context(self) -> int:
        lookbacks = [candidate.form.lookback + 1 for candidate in self.candidates]
        lookbacks += [n * self.season for own in self.transforms.values() for n in own.cycles]
        own = self.adjustment.context, Naive(self.horizon, self.season).context
        return max([*lookbacks, *own]) + self.adjustment.lead_in

    def next_step(self) -> "ForecastBlend":
        """The same blend for one step ahead."""
        return replace(self, horizon=1)

    def forecast(self, panel: Panel, origins: Ints) -> Floats:
        prepared = self.adjustment.prepare(panel, self.horizon, origins.min(axis=1))
        total = np.zeros((*origins.shape, self.horizon))
        for _, _, share, forecast in self._weighted(prepared, origins):
            forecast *= share
            total += forecast
        return prepared.unshifted(total) * prepared.on_sale(origins, self.horizon)

    def outlook(self, panel: Panel, origins: Ints) -> Outlook:
        prepared = self.adjustment.prepare(panel, self.horizon, origins.min(axis=1))
        mean, squares, weight = np.zeros((3, *origins.shape, self.horizon))
        for _, _, share, forecast in self._weighted(prepared, origins):
            weight += share
            forecast -= mean
            squares += share * (1 - share / np.maximum(weight, 1e-300)) * forecast**2
            mean += share / np.maximum(weight, 1e-300) * forecast
        mean = prepared.unshifted(mean)
        chance = prepared.on_sale(origins, self.horizon)
        doubt = np.sqrt(chance * squares + chance * (1 - chance) * mean**2)
        closed = slices(prepared.closed, origins, self.horizon)
        return Outlook(mean * chance, prepared.genuine, closed, doubt, prepared.steps)

    def components(self, panel: Panel, origins: Ints) -> dict[str, Floats]:
        """(B, m, horizon) what the season, the named days and each known column add."""
        visible = origins.min(axis=1)
        prepared = self.adjustment.prepare(panel, self.horizon, visible)
        parts = self.adjustment.parts(prepared, self.horizon, visible)
        total, shift = np.zeros((*origins.shape, self.horizon)), prepared.shift[:, None]
        positive, inputs = is_positive(prepared.genuine + shift), self.adjustment.inputs
        added = {
            name: np.zeros_like(total) for name in ["season"] * (self.season > 1) + list(parts)
        }
        for form, adjusted, share, forecast in self._weighted(prepared, origins):
            total += share * prepared.unshifted(forecast)
            # What reads a whole season without taking it out has that pattern all the same.
            implied = not (form.effects or form.profile) and form.lookback >= self.season > 1
            log = (positive if implied else np.full(len(panel), form.log))[:, None]
            own = {
                name: np.where(log, part[..., 1], part[..., 0])
                for name, part in parts.items()
                if form.effects or name.partition("/")[0] in inputs or (implied and name == "cycle")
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
        never_closed = replace(prepared, closed=np.zeros_like(prepared.closed))
        living = never_closed.on_sale(origins, self.horizon)
        return {name: part * living for name, part in added.items()}

    def _weighted(
        self, prepared: Prepared, origins: Ints
    ) -> Iterator[tuple[Form, Adjusted | None, Floats, Floats]]:
        """Each forecast that has a share, still shifted."""
        panel, (adjusted, available) = prepared.panel, self._views(prepared, origins)
        # Until a series has been through a whole cycle, only its siblings know what comes.
        shared = np.array([own.form.effects for own in self.candidates] + [False, False])
        young = (origins + prepared.unkept[:, None] < self.adjustment.design.cycle) & available[
            shared
        ].any(axis=0)
        available[~shared] &= ~young
        weights = self.weights[panel.task if len(self.weights) > 1 else [0]].T[..., None]
        spare = (weights * ~available).sum(axis=0)
        shares = available * weights + spare * self._stand_ins(available)
        forms = [own.form for own in self.candidates] + [Form("naive", n) for n in (1, self.season)]
        for number, (form, view, share) in enumerate(zip_longest(forms, adjusted, shares)):
            if share.any():
                yield form, view, share[..., None], self._one(number, prepared, adjusted, origins)

    def _stand_ins(self, available: Bools) -> Floats:
        """(C + 2, B, m) the shares in which a forecast that a series cannot have is replaced.

        Smoothing stands in if it can, since it follows the latest level; else the other candidates,
        and last the naive forecast.
        """
        ranks = [3 if own.form.strategy == "smoothing" else 2 for own in self.candidates]
        rank = available * np.array([*ranks, 1, 0])[:, None, None]
        best = rank == rank.max(axis=0)
        return np.asarray(best / best.sum(axis=0))

    def _one(
        self, number: int, prepared: Prepared, adjusted: list[Adjusted], origins: Ints
    ) -> Floats:
        panel, horizon = prepared.panel, self.horizon
        if number < len(adjusted):
            ages = prepared.ages(origins)
            return self.candidates[number].forecast(panel, adjusted[number], origins, ages, horizon)
        assert panel.effects is not None
        inputs = panel.effects[..., 2]
        left = replace(panel, values=panel.values - inputs[:, : panel.values.shape[1]])
        naive = Naive(horizon, 1 if number == len(adjusted) else self.season)
        return naive.forecast(left, origins) + slices(inputs, origins, horizon)

    def _views(self, prepared: Prepared, origins: Ints) -> tuple[list[Adjusted], Bools]:
        """Each candidate's view of a panel, and (C + 2, B, m) where each can forecast."""
        panel, visible, ages = prepared.panel, origins.min(axis=1), prepared.ages(origins)
        views = {key: t.apply(panel, self.horizon, visible) for key, t in self.transforms.items()}
        adjusted = [views[candidate.form.view] for candidate in self.candidates]
        available = np.ones((len(adjusted) + 2, *origins.shape), dtype=bool)
        for i, candidate in enumerate(self.candidates):
            available[i] = candidate.available(panel, adjusted[i], origins, ages)
        available[-1] = (ages == origins) | (ages >= self.season)
        forms = [own.form for own in self.candidates]
        logs = np.array([form.log for form in forms] + [False, False])
        adds = [not own.log and own.strategy != "trees" and self.season > 1 for own in forms]
        resized = np.take_along_axis(prepared.resized, origins - 1, axis=1)
        available[[*adds, False, False]] &= ~(resized & available[logs].any(axis=0))
        return adjusted, available

    def each(self, prepared: Prepared, origins: Ints) -> Floats:
        """(C + 2, B, m, horizon) the forecasts that ``weights`` combine."""
        adjusted, available = self._views(prepared, origins)
        available[-1] &= origins >= self.season
        each = np.empty((len(available), *origins.shape, self.horizon))
        for number in range(len(each)):
            each[number] = self._one(number, prepared, adjusted, origins)
        if not available.all():
            others = np.einsum("cbm,cbmh->bmh", self._stand_ins(available), each)
            np.copyto(each, others, where=~available[..., None])
        return prepared.unshifted(each)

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
                "cycles": np.array(own.cycles, np.int64),
            }
            arrays |= {f"{_TRANSFORM_NAMES[key]}/{name}": array for name, array in found.items()}
        for i, candidate in enumerate(self.candidates):
            sections[f"candidate{i}"] = candidate.state()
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
        part = file.section("adjustment")
        adjustment = Adjustment.from_file(part, calendar, season, sources, n_series)
        candidates, transforms = list[Candidate | TreeCandidate](), {}
        for i in range(file.value("candidates", int)):
            part = file.section(f"candidate{i}")
            if part.value("strategy", str) == "trees":
                candidates.append(TreeCandidate.from_file(part, adjustment.effects))
            else:
                candidates.append(Candidate.from_file(part, n_series, horizon))
            form = candidates[-1].form
            part = file.section(_TRANSFORM_NAMES[form.view])
            transforms[form.view] = Transform(
                *form.view,
                part.array("usable", (n_series,), kinds="b"),
                part.numbers("change", n_series),
                part.numbers("profile", n_series, season),
                part.numbers("lift", n_series),
                tuple(part.array("cycles", [None], kinds="i").tolist()),
            )
        weights = file.numbers("weights", len(candidates) + 2)[None]
        if "own_weights" in file.arrays:
            weights = np.r_[file.numbers("own_weights", n_series, weights.size), weights]
        errors = file.array("errors", (len(candidates) + 3,))
        terms = Terms.from_file(file.section("terms")) if file.optional("terms", dict) else None
        return cls(horizon, season, adjustment, transforms, candidates, weights, errors, terms)
