"""From panels to a blend: learn the effects, tune the candidates, weigh them, and fit again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._errors import TandemfitError
from tandemfit._progress import progress
from tandemfit._sources.shards import Shards
from tandemfit.forecast._blend import ForecastBlend, Transforms
from tandemfit.forecast._candidate import Candidate, CandidateFitter, Form
from tandemfit.forecast._effects.adjustment import Adjuster, Adjustment, Prepared
from tandemfit.forecast._effects.learning import LearnedEffects
from tandemfit.forecast._effects.terms import measure_terms
from tandemfit.forecast._plan import EffectsKind, Planner, TrainingShape
from tandemfit.forecast._transform import learn_transform
from tandemfit.forecast._trees import TreeCandidate, grow_trees
from tandemfit.forecast._weights import choose_weights, error_products
from tandemfit.forecast._windows.moments import usable_windows
from tandemfit.forecast._windows.panel import Panel, is_intermittent


@dataclass(frozen=True)
class Trained:
    """A blend, and what its fit found on the way."""

    blend: ForecastBlend
    prepared: Shards[Prepared]
    learned: LearnedEffects | None


@dataclass(frozen=True)
class Trainer:
    adjuster: Adjuster
    known: tuple[str, ...]
    """The names of the known columns."""
    alpha_task: float | None
    alpha_shared: float | None

    @property
    def _season(self) -> int:
        return self.adjuster.design.season

    def _fitter(self, prepared: Shards[Prepared], tolerance: float = 0.0) -> CandidateFitter:
        sizes = self.adjuster.n_series, self.adjuster.horizon
        panels = prepared.map(lambda own: own.panel)
        return CandidateFitter(panels, *sizes, tolerance, self.alpha_task, self.alpha_shared)

    def train(self, panels: Shards[Panel], planner: Planner) -> Trained:
        """Tune each candidate on the validation parts, and weigh them by their errors there."""
        horizon, season = self.adjuster.horizon, self._season
        adjustment, prepared, learned = self.adjuster.learn(panels, {})
        horizons = panels.total(lambda p: int((p.length - p.training).sum())) / horizon
        fitter = self._fitter(prepared, 0.02 / np.sqrt(max(horizons, 1)))
        shape = self._shape(fitter.panels)
        forms = planner.forms(shape)
        transforms, candidates = (
            _transforms(fitter.panels, forms, season),
            list[Candidate | TreeCandidate](),
        )
        with progress("Tuning", sum(form.lookback for form in forms)) as advance:
            for form in forms:
                if candidate := fitter.tuned(form, transforms[form.view]):
                    candidates.append(candidate)
                advance(form.lookback)
        planner.require_some(candidates, forms, shape)
        if planner.is_free and (trees := self._trees(prepared, adjustment)):
            candidates.append(trees)
        transforms = {own.form.view: transforms[own.form.view] for own in candidates}
        blank = np.zeros((1, len(candidates) + 2))
        blend = ForecastBlend(horizon, season, adjustment, transforms, candidates, blank, blank[0])
        n_series, cycle = self.adjuster.n_series, adjustment.design.cycle
        evidence = prepared.map(lambda own: error_products(blend, own, n_series, cycle))
        weights, errors = choose_weights(
            evidence, [own.form for own in candidates], n_series, season
        )
        return Trained(replace(blend, weights=weights, errors=errors), prepared, learned)

    def refit(self, panels: Shards[Panel], trained: Trained) -> Trained:
        """The same choices, fitted on the ``training`` points of other panels."""
        start = {} if trained.learned is None else trained.learned.start
        adjustment, prepared, learned = self.adjuster.learn(panels, start)
        blend, fitter = trained.blend, self._fitter(prepared)
        forms = [candidate.form for candidate in blend.candidates]
        transforms = _transforms(fitter.panels, forms, blend.season)
        candidates = list[Candidate | TreeCandidate]()
        with progress("Refitting", sum(form.lookback for form in forms)) as advance:
            for old, weight in zip(blend.candidates, blend.weights.sum(axis=0), strict=False):
                settings = old.form, transforms[old.form.view], old.alpha_task, old.alpha_shared
                # One without weight only stands in where a series cannot have the others.
                new: Candidate | TreeCandidate | None = None
                if weight > 0 and isinstance(old, TreeCandidate):
                    new = self._trees(prepared, adjustment)
                elif weight > 0 and old.form.regressed:
                    new = fitter.fitted(*settings)
                candidates.append(new or old)
                advance(old.form.lookback)
        blend = replace(blend, adjustment=adjustment, transforms=transforms, candidates=candidates)
        return Trained(blend, prepared, learned)

    def _trees(self, prepared: Shards[Prepared], adjustment: Adjustment) -> TreeCandidate | None:
        effects = adjustment.effects
        if effects is None or not self.known or "hour" not in effects.design.blocks:
            return None
        return grow_trees(prepared, effects, self.adjuster.horizon)

    def explained(self, trained: Trained) -> ForecastBlend:
        """The blend with its table of effects."""
        covariance = np.zeros((0, 0)) if trained.learned is None else trained.learned.covariance
        terms = measure_terms(trained.prepared, trained.blend.adjustment, covariance, self.known)
        return replace(trained.blend, terms=terms)

    def _shape(self, panels: Shards[Panel]) -> TrainingShape:
        horizon = self.adjuster.horizon

        def look(panel: Panel) -> tuple[Ints, Ints, Ints, Bools, Bools]:
            values, ends = panel.head(panel.training).values, panel.training
            windows = usable_windows(values, 1, horizon, np.zeros_like(ends), ends).sum(axis=1)
            positive = np.asarray(~(values <= 0).any(axis=1))
            return panel.task, ends, windows, positive, is_intermittent(values)

        lengths, windows, positive, intermittent = panels.in_order(look)
        length = int(np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf"))
        unbroken = windows.sum() / max(np.maximum(lengths - horizon, 0).sum(), 1)
        shares = float(unbroken), float(positive.mean()), float(intermittent.mean())
        design = self.adjuster.design
        effects: EffectsKind = "season" if design.blocks else None
        if self.known or design.holidays.names or design.events.names:
            effects = "calendar"
        elif "hour" in design.blocks:
            effects = "week"
        elif {"year", "month"} & set(design.blocks):
            effects = "calendar"
        return TrainingShape(length, *shares, effects)


def _transforms(panels: Shards[Panel], forms: Sequence[Form], season: int) -> Transforms:
    history = panels.map(lambda panel: panel.head(panel.training))
    return {
        view: learn_transform(history, season, log=view[0], effects=view[1])
        for view in dict.fromkeys(form.view for form in forms)
    }


def direct_coefficients(
    values: Floats, train_end: int, validation_end: int, lookback: int, horizon: int
) -> Floats:
    """(B, L + 1, horizon) of one direct candidate, for (B, n) aligned series.

    A window x forecasts mean(x) + (x − mean(x)) @ coef[:L] + std(x) · coef[L].
    """
    panel = Panel.aligned(np.asarray(values, dtype=np.float64)[:, :validation_end], train_end)
    panels, form = Shards[Panel]([panel]), Form("direct", lookback)
    fitter = CandidateFitter(panels, len(panel), horizon, 1e-3)
    candidate = fitter.tuned(form, _transforms(panels, [form], 1)[form.view])
    if candidate is None:
        raise TandemfitError(
            f"A look-back of {lookback:,} and a horizon of {horizon:,} leave too few unbroken "
            f"windows in {train_end:,} training rows. Shorten the look-back."
        )
    return candidate.coef[panel.task % len(candidate.coef)]
