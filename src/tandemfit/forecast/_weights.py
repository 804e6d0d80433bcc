"""The blend's weights, from the errors of its forecasts at many origins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.blend import blend_weights
from tandemfit._sources.shards import Shards
from tandemfit.forecast._blend import ForecastBlend
from tandemfit.forecast._candidate import Form
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._plan import long_preference
from tandemfit.forecast._windows.panel import (
    before_a_step,
    is_intermittent,
    look_ahead,
    observed_mean,
    validation_origins,
)

_ORIGINS, _EARLIER_ORIGINS = 128, 48
_CELLS = 2**20
# Validation covers one stretch of time, so however long it is the weights are pulled to a prior.
_LEAST_PULL = 0.2
# The prior halves a forecast's weight for every so much more squared error than the best has.
_HALVING = 0.2
# Unless it beats the naive forecasts by this share of squared error, the blend moves towards them.
_CLEAR_GAIN = 0.1
# Series get weights of their own if those from one half of validation gain this much on the other.
_OWN_GAIN = 0.03
_OWN_PULLS = (10.0, 3.0)
_OWN_HORIZONS = 3
_TRIED_SERIES = 64
# A series counts for at most this many typical series.
_MOST_INFLUENCE = 4.0
# Errors before the validation part are the fit's own, and so count less.
_EARLIER = 0.5
# A forecast loses weight for a series on which it has this many times the best one's squared error,
# and more where little was held out.
_MISFIT = 2.0


@dataclass(frozen=True)
class Evidence:
    task: Ints
    products: Floats
    """(B, 3, C + 2, C + 2) sums of products of errors, with the series made comparable.

    They are from the origins before the validation part, in its first half, and in its second.
    """
    horizons: Floats
    """(B,) how many were held out."""

    @property
    def ample(self) -> Bools:
        """(B,) whether validation alone is long enough, and goes round the cycle."""
        return (self.horizons >= _OWN_HORIZONS) & ~self.products[:, 0].any(axis=(1, 2))


def error_products(
    blend: ForecastBlend, prepared: Prepared, n_series: int, cycle: float
) -> Evidence:
    """Errors at origins that go round the whole ``cycle``, where the series are long enough.

    Weights from a summer alone would favour whatever knows nothing of Christmas.
    """
    panel, genuine, count = prepared.panel, prepared.genuine, len(blend.candidates) + 2
    most = int(np.clip(128 * _ORIGINS // n_series, 4, _ORIGINS))
    middle, (origins, counts) = (
        (panel.training + panel.length) // 2,
        validation_origins(panel, blend.horizon, most),
    )
    begin = np.minimum(
        panel.training, np.maximum(panel.length - int(cycle) - blend.horizon, panel.length // 6 + 1)
    )
    if (begin < panel.training).any():
        earlier, counted = validation_origins(
            replace(panel, training=begin, length=panel.training), 1, min(most, _EARLIER_ORIGINS)
        )
        origins, counts = np.c_[origins, earlier], np.c_[counts, counted]
    products, scored = np.zeros((len(panel), 3, count, count)), np.zeros(len(panel))
    steps = prepared.steps
    chunk = max(_CELLS // (len(panel) * blend.horizon), 1)
    for first in range(0, origins.shape[1], chunk):
        at = origins[:, first : first + chunk]
        truth = look_ahead(genuine, at, blend.horizon)
        seen = ~np.isnan(truth) & counts[:, first : first + chunk, None]
        seen &= prepared.on_sale(at, blend.horizon) == 1
        seen &= before_a_step(steps, at, blend.horizon)
        errors = blend.each(prepared, at)
        errors -= np.nan_to_num(truth)
        errors *= seen
        errors = np.moveaxis(errors, 0, 2)
        late = at + blend.horizon // 2 >= middle[:, None]
        stretch = np.where(at < panel.training[:, None], 0, 1 + late)
        products += np.einsum(
            "bms,bmcd->bscd", np.diag([_EARLIER, 1, 1])[stretch], errors @ errors.mT
        )
        scored += seen.sum(axis=(1, 2))
    # The unit is the one that the candidates were fitted in. Dividing by the typical error too
    # makes each series count by its root mean squared error, and not by the square.
    values = panel.head(panel.training).values
    unit = observed_mean(np.abs(values[:, blend.season :] - values[:, : -blend.season]))
    typical = np.sqrt(np.median(np.einsum("bscc->bc", products), axis=1) / np.maximum(scored, 1))
    # An intermittent series must not count for more because it happened to sell nothing.
    spread = np.sqrt(observed_mean((values - observed_mean(values)[:, None]) ** 2))
    unit = spread if any(candidate.form.direct for candidate in blend.candidates) else unit
    typical = np.where(is_intermittent(values), spread, typical)
    size = np.maximum(unit, 0.1 * typical) * typical
    products /= np.where(size > 0, size, np.inf)[:, None, None, None]
    return Evidence(panel.task, products, (panel.length - panel.training) / blend.horizon)


def _capped(evidence: Shards[Evidence]) -> Shards[Evidence]:
    """No series counts for more than a few typical ones, whichever forecast fails on it."""

    def sizes(own: Evidence) -> Floats:
        return np.asarray(np.einsum("bscc->bc", own.products).mean(axis=1))

    found = np.concatenate(evidence.collect(sizes))
    if not found.any():
        return evidence
    cap = _MOST_INFLUENCE * np.median(found[found > 0])

    def capped(own: Evidence) -> Evidence:
        share = cap / np.maximum(sizes(own), cap)
        return replace(own, products=own.products * share[:, None, None, None])

    return evidence.map(capped)


def choose_weights(
    evidence: Shards[Evidence], forms: Sequence[Form], n_series: int, season: int
) -> tuple[Floats, Floats]:
    """`ForecastBlend`'s weights and errors."""
    evidence = _capped(evidence)
    losses, horizons = evidence.total(lambda own: (own.products.sum(axis=0), own.horizons.sum()))
    shared, loss = (
        _shared_weights(losses.sum(axis=0), forms, horizons, season),
        losses[1:].sum(axis=0),
    )
    loss = loss if loss[-2, -2] else losses.sum(axis=0)
    errors = np.r_[np.diagonal(loss), shared @ loss @ shared] / (loss[-2, -2] or np.nan)
    stride, weights = -(-n_series // _TRIED_SERIES), shared[None]
    tried = evidence.total(lambda own: _crossed_errors(own, shared, stride))
    if (best := int(tried.argmin())) and tried[best] < (1 - _OWN_GAIN) * tried[0]:
        pull = _OWN_PULLS[best - 1]
        (own,) = evidence.in_order(lambda part: (part.task, _all_own_weights(part, shared, pull)))
        weights = np.r_[own, weights]
    elif n_series > 1:
        (own,) = evidence.in_order(lambda part: (part.task, _without_misfits(part, shared)))
        weights = np.r_[own, weights]
    return weights, np.sqrt(np.maximum(errors, 0))


def _without_misfits(evidence: Evidence, shared: Floats) -> Floats:
    """(B, C + 2) the shared weights, less those of forecasts that plainly fail on a series."""
    loss = np.einsum("bscc->bc", evidence.products)
    times = _MISFIT * (1 + _OWN_HORIZONS / np.maximum(evidence.horizons[:, None], 1))
    limit = times * loss.min(axis=1, keepdims=True, where=shared > 0, initial=np.inf)
    weights = shared * np.divide(limit, loss, out=np.ones_like(loss), where=loss > limit) ** 2
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _own_weights(loss: Floats, shared: Floats, pull: float) -> Floats:
    error = shared @ loss @ shared
    return blend_weights(loss / error, shared, pull=pull) if error > 1e-12 * loss.max() else shared


def _all_own_weights(evidence: Evidence, shared: Floats, pull: float) -> Floats:
    weights = np.tile(shared, (len(evidence.task), 1))
    for row in np.flatnonzero(evidence.ample):
        loss = evidence.products[row, 1:].sum(axis=0)
        weights[row] = _own_weights(loss, shared, pull / evidence.horizons[row])
    return weights


def _crossed_errors(evidence: Evidence, shared: Floats, stride: int) -> Floats:
    """The error of the shared weights, then of own ones under each pull, across the halves."""
    errors = np.zeros(1 + len(_OWN_PULLS))
    for row in np.flatnonzero(evidence.ample & (evidence.task % stride == 0)):
        halves, horizons = evidence.products[row, 1:], evidence.horizons[row] / 2
        for learned, scored in halves, halves[::-1]:
            own = (_own_weights(learned, shared, pull / horizons) for pull in _OWN_PULLS)
            found = np.array([weights @ scored @ weights for weights in (shared, *own)])
            errors += np.sqrt(np.maximum(found, 0) / found[0]) if found[0] > 0 else 1
    return errors


def _shared_weights(loss: Floats, forms: Sequence[Form], horizons: float, season: int) -> Floats:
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

    def combine(part: Floats, preference: Floats, pull: float) -> Floats:
        excess = np.diagonal(part) - np.diagonal(part).min()
        prior = preference * 0.5 ** (excess / (_HALVING + 1 / max(horizons, 1)))
        return blend_weights(part, prior / prior.sum(), pull=pull)

    blended, naive = combine(loss, preference, pull), np.zeros(used)
    pair = slice(len(forms), used)
    naive[pair] = combine(loss[pair, pair], np.ones(used - len(forms)), pull / 10)
    gain = 1 - blended @ loss @ blended / max(naive @ loss @ naive, 1e-300)
    retreat = np.clip(1 - gain / _CLEAR_GAIN, 0, 1) * horizons / (horizons + 2)
    weights[:used] = (1 - retreat) * blended + retreat * naive
    return weights
