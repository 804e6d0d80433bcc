"""The closed-form engine: a weighted average of shared ridges and the naive forecasts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.blend import blend_weights
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, Section
from tandemfit._progress import progress
from tandemfit._sources.shards import Shards
from tandemfit.forecast._candidate import Candidate, CandidateFitter, Form
from tandemfit.forecast._engine import Naive
from tandemfit.forecast._plan import long_preference
from tandemfit.forecast._transform import Transform, learn_transform
from tandemfit.forecast._windows.panel import Panel, look_ahead, observed_mean, validation_origins

Transforms = Mapping[tuple[bool, bool], Transform]
"""By whether they take logarithms, and whether they use the covariates."""

_BLEND_ORIGINS = 256
_BLEND_CELLS = 2**20
# Validation covers one stretch of time, so however long it is the weights are pulled to a prior.
_LEAST_PULL = 0.1
# A few long series show fewer regimes than many short ones that end at different times.
_LONG_PULL = 0.2
# The prior halves a forecast's weight for every so much more squared error than the best has.
_HALVING = 0.2
# Unless it beats the naive forecasts by this share of squared error, the blend moves towards them.
_CLEAR_GAIN = 0.1


@dataclass(frozen=True)
class ForecastBlend:
    horizon: int
    season: int
    transforms: Transforms
    candidates: Sequence[Candidate]
    weights: Floats
    """One for each candidate, then the naive and the seasonal naive forecast."""
    errors: Floats
    """Their validation errors, then the blend's, relative to the naive forecast's; or NaN."""

    @property
    def context(self) -> int:
        lookbacks = (candidate.form.lookback + 1 for candidate in self.candidates)
        return max([*lookbacks, Naive(self.horizon, self.season).context])

    def forecast(self, panel: Panel, origins: Ints) -> Floats:
        total = np.zeros((*origins.shape, self.horizon))
        for weight, forecast in self._weighted(panel, origins):
            forecast *= weight
            total += forecast
        return total

    def _weighted(self, panel: Panel, origins: Ints) -> Iterator[tuple[Any, Floats]]:
        adjusted, available = self._prepare(panel, origins)
        # The weight of a candidate that a series is too short for goes to the others alike.
        own, (naive, seasonal) = self.weights[:-2, None, None], self.weights[-2:]
        spare, takers = (own * ~available).sum(axis=0), available.sum(axis=0)
        shares = available * (own + spare / np.maximum(takers, 1))
        for candidate, values, share in zip(self.candidates, adjusted, shares, strict=True):
            if share.any():
                yield share[..., None], candidate.forecast(panel, values, origins, self.horizon)
        for season, share in (1, naive + spare * (takers == 0)), (self.season, np.array(seasonal)):
            if share.any():
                yield share[..., None], Naive(self.horizon, season).forecast(panel, origins)

    def _prepare(self, panel: Panel, origins: Ints) -> tuple[list[Any], Bools]:
        """Each candidate's view of the panel, and (C, B, m) where it can forecast."""
        visible = origins.min(axis=1)
        views = {key: t.apply(panel, self.horizon, visible) for key, t in self.transforms.items()}
        adjusted = [views[_key(candidate.form)] for candidate in self.candidates]
        available = np.zeros((len(adjusted), *origins.shape), dtype=bool)
        for i, candidate in enumerate(self.candidates):
            available[i] = candidate.available(panel, adjusted[i], origins)
        return adjusted, available

    def each(self, panel: Panel, origins: Ints) -> Floats:
        """(C + 2, B, m, horizon) the forecasts that ``weights`` combine."""
        adjusted, available = self._prepare(panel, origins)
        each = np.empty((len(self.weights), *origins.shape, self.horizon))
        for i, candidate in enumerate(self.candidates):
            each[i] = candidate.forecast(panel, adjusted[i], origins, self.horizon)
        for i, season in (-2, 1), (-1, self.season):
            each[i] = Naive(self.horizon, season).forecast(panel, origins)
        if not available.all():
            takers = available.sum(axis=0)[..., None]
            others = np.einsum("cbm,cbmh->bmh", available, each[:-2]) / np.maximum(takers, 1)
            np.copyto(each[:-2], np.where(takers, others, each[-2]), where=~available[..., None])
        return each

    def state(self) -> Section:
        arrays: dict[str, NDArray[Any]] = {"weights": self.weights, "errors": self.errors}
        for key, transform in self.transforms.items():
            name = _TRANSFORM_NAMES[key]
            arrays[f"{name}/usable"], arrays[f"{name}/change"] = transform.usable, transform.change
            arrays[f"{name}/profile"] = transform.profile
            arrays[f"{name}/effects"] = transform.effects
        header: dict[str, Any] = {"candidates": len(self.candidates)}
        for i, candidate in enumerate(self.candidates):
            form = candidate.form
            header[f"candidate{i}"] = {
                "strategy": form.strategy,
                "lookback": form.lookback,
                "log": form.log,
                "profile": form.profile,
                "covariates": form.covariates,
            }
            arrays[f"candidate{i}/coef"] = candidate.coef
            arrays[f"candidate{i}/alphas"] = np.array(
                [candidate.alpha_task, candidate.alpha_shared]
            )
        return header, arrays

    @classmethod
    def from_file(
        cls, file: ModelFile, horizon: int, season: int, n_series: int, n_known: int
    ) -> "ForecastBlend":
        candidates, transforms = [], {}
        for i in range(file.value("candidates", int)):
            part = file.section(f"candidate{i}")
            flags = (part.value(name, bool) for name in ("log", "profile", "covariates"))
            form = Form(part.value("strategy", str), part.value("lookback", int), *flags)
            shape = (None, form.lookback + 1, horizon if form.direct else 1)
            coef = part.array("coef", shape, finite=True)
            if len(coef) not in (1, n_series + 1) or form.lookback < 1:
                raise file.damaged("its coefficients do not match its series")
            alpha_task, alpha_shared = part.array("alphas", (2,)).tolist()
            candidates.append(Candidate(form, alpha_task, alpha_shared, coef))
            part = file.section(_TRANSFORM_NAMES[_key(form)])
            transforms[_key(form)] = Transform(
                form.log,
                part.array("usable", (n_series,), kinds="b"),
                part.array("change", (n_series,), finite=True),
                part.array("profile", (n_series, season), finite=True),
                part.array("effects", (n_series + 1, n_known * form.covariates), finite=True),
            )
        weights = file.array("weights", (len(candidates) + 2,), finite=True)
        errors = file.array("errors", (len(candidates) + 3,))
        return cls(horizon, season, transforms, candidates, weights, errors)


_TRANSFORM_NAMES = {
    (False, False): "plain",
    (True, False): "log",
    (False, True): "plain-covariates",
    (True, True): "log-covariates",
}


def _key(form: Form) -> tuple[bool, bool]:
    return form.log, form.covariates


def _transforms(fitter: CandidateFitter, forms: Sequence[Form], season: int) -> Transforms:
    history = fitter.panels.map(lambda panel: panel.head(panel.training))
    return {
        key: learn_transform(history, fitter.n_series, season, log=key[0], covariates=key[1])
        for key in dict.fromkeys(map(_key, forms))
    }


def train_blend(fitter: CandidateFitter, forms: Sequence[Form], season: int) -> ForecastBlend:
    """Tune each candidate on the validation parts, and weigh them by their errors there."""
    horizons = fitter.panels.total(lambda p: int((p.length - p.training).sum())) / fitter.horizon
    fitter = replace(fitter, tolerance=0.02 / np.sqrt(max(horizons, 1)))
    transforms, candidates = _transforms(fitter, forms, season), []
    with progress("Tuning", sum(form.lookback for form in forms)) as advance:
        for form in forms:
            if candidate := fitter.tuned(form, transforms[_key(form)]):
                candidates.append(candidate)
            advance(form.lookback)
    transforms = {_key(c.form): transforms[_key(c.form)] for c in candidates}
    blank = np.zeros(len(candidates) + 2)
    blend = ForecastBlend(fitter.horizon, season, transforms, candidates, blank, blank)
    most = int(np.clip(64 * _BLEND_ORIGINS // fitter.n_series, 4, _BLEND_ORIGINS))
    loss = fitter.panels.total(lambda panel: _error_products(blend, panel, most))
    weights = _weights(loss, [candidate.form for candidate in candidates], horizons, season)
    errors = np.r_[np.diagonal(loss), weights @ loss @ weights] / (loss[-2, -2] or np.nan)
    return replace(blend, weights=weights, errors=np.sqrt(np.maximum(errors, 0)))


def refit_blend(fitter: CandidateFitter, blend: ForecastBlend) -> ForecastBlend:
    """The same choices, fitted on the validation parts too."""
    fitter = replace(fitter, panels=fitter.panels.map(lambda p: replace(p, training=p.length)))
    forms = [candidate.form for candidate in blend.candidates]
    transforms, candidates = _transforms(fitter, forms, blend.season), []
    with progress("Refitting", sum(form.lookback for form in forms)) as advance:
        for old in blend.candidates:
            settings = old.form, transforms[_key(old.form)], old.alpha_task, old.alpha_shared
            candidates.append(old if old.form.strategy == "level" else fitter.fitted(*settings))
            advance(old.form.lookback)
    return replace(blend, transforms=transforms, candidates=candidates)


def _error_products(blend: ForecastBlend, panel: Panel, most: int) -> Floats:
    """(C + 2, C + 2) sums of products of validation errors, with the series made comparable."""
    origins, counts = validation_origins(panel, blend.horizon, most)
    products, scored = np.zeros((len(panel), *blend.weights.shape * 2)), np.zeros(len(panel))
    chunk = max(_BLEND_CELLS // (len(panel) * blend.horizon), 1)
    for first in range(0, origins.shape[1], chunk):
        at = origins[:, first : first + chunk]
        truth = look_ahead(panel.values, at, blend.horizon)
        seen = ~np.isnan(truth) & counts[:, first : first + chunk, None]
        errors = blend.each(panel, at)
        errors -= np.nan_to_num(truth)
        errors *= seen
        errors = errors.reshape(len(errors), len(panel), -1).swapaxes(0, 1)
        products += errors @ errors.mT
        scored += seen.sum(axis=(1, 2))
    # The unit is the one that the candidates were fitted in. Dividing by the typical error too
    # makes each series count by its root mean squared error, and not by the square.
    values = panel.head(panel.training).values
    unit = observed_mean(np.abs(values[:, blend.season :] - values[:, : -blend.season]))
    if any(candidate.form.direct for candidate in blend.candidates):
        unit = np.sqrt(observed_mean((values - observed_mean(values)[:, None]) ** 2))
    typical = np.sqrt(np.median(np.einsum("bcc->bc", products), axis=1) / np.maximum(scored, 1))
    size = np.maximum(unit, 0.1 * typical) * typical
    return np.tensordot(1 / np.where(size > 0, size, np.inf), products, 1)


def _weights(loss: Floats, forms: Sequence[Form], horizons: float, season: int) -> Floats:
    """Weights from the error products of the candidates and the two naive forecasts."""
    weights, used = np.zeros(len(loss)), len(loss) - (season == 1)
    loss = loss[:used, :used]
    if not np.diagonal(loss).max() > 0:
        weights[-2] = 1
        return weights
    loss = loss / max(np.diagonal(loss).min(), 1e-12 * np.diagonal(loss).max())
    preference, pull = np.ones(used), _LEAST_PULL + 1 / max(horizons, 1)
    if (favoured := long_preference(forms)) is not None:
        preference = np.r_[favoured, [min(favoured)] * (used - len(forms))]
        pull += _LONG_PULL

    def combine(part: Floats, preference: Floats, pull: float) -> Floats:
        excess = np.diagonal(part) - np.diagonal(part).min()
        prior = preference * 0.5 ** (excess / (_HALVING + pull))
        return blend_weights(part, prior / prior.sum(), pull=pull)

    blended, naive = combine(loss, preference, pull), np.zeros(used)
    pair = slice(len(forms), used)
    naive[pair] = combine(loss[pair, pair], np.ones(used - len(forms)), pull / 10)
    gain = 1 - blended @ loss @ blended / max(naive @ loss @ naive, 1e-300)
    retreat = np.clip(1 - gain / _CLEAR_GAIN, 0, 1) * horizons / (horizons + 2)
    weights[:used] = (1 - retreat) * blended + retreat * naive
    return weights


def direct_coefficients(
    values: Floats, train_end: int, validation_end: int, lookback: int, horizon: int
) -> Floats:
    """(B, L + 1, horizon) of one direct candidate, for (B, n) aligned series.

    A window x forecasts mean(x) + (x − mean(x)) @ coef[:L] + std(x) · coef[L].
    """
    values, index = np.asarray(values, dtype=np.float64)[:, :validation_end], np.arange(len(values))
    ends = (np.full(len(values), end) for end in (values.shape[1], train_end, 0))
    panel = Panel(values, np.empty((*values.shape, 0)), *ends, index, index)  # type: ignore[call-arg]
    fitter, form = (
        CandidateFitter(Shards([panel]), len(values), horizon, 1e-3),
        Form("direct", lookback),
    )
    candidate = fitter.tuned(form, _transforms(fitter, [form], 1)[_key(form)])
    if candidate is None:
        raise TandemfitError(
            f"A look-back of {lookback:,} and a horizon of {horizon:,} leave too few unbroken "
            f"windows in {train_end:,} training rows. Shorten the look-back."
        )
    return candidate.coef[index % len(candidate.coef)]
