"""The blend's weights, from the errors of its forecasts at many origins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.blend import blend_weights
from tandemfit._sources.shards import Shards
from tandemfit.forecast._blend import ForecastBlend
from tandemfit.forecast._candidate import Form
from tandemfit.forecast._effects.adjustment import Prepared
from tandemfit.forecast._plan import long_preference
from tandemfit.forecast._windows.panel import look_ahead, observed_mean, validation_origins

_ORIGINS = 256
_CELLS = 2**20
# Validation covers one stretch of time, so however long it is the weights are pulled to a prior.
_LEAST_PULL = 0.1
# A few long series show fewer regimes than many short ones that end at different times.
_LONG_PULL = 0.2
# The prior halves a forecast's weight for every so much more squared error than the best has.
_HALVING = 0.2
# Unless it beats the naive forecasts by this share of squared error, the blend moves towards them.
_CLEAR_GAIN = 0.1


@dataclass(frozen=True)
class Evidence:
    task: Ints
    products: Floats
    """(B, C + 2, C + 2) sums of products of errors, with the series made comparable."""
    horizons: Floats
    """(B,) how many were held out."""


def error_products(blend: ForecastBlend, prepared: Prepared, n_series: int) -> Evidence:
    panel, genuine, count = prepared.panel, prepared.genuine, len(blend.candidates) + 2
    most = int(np.clip(64 * _ORIGINS // n_series, 4, _ORIGINS))
    origins, counts = validation_origins(panel, blend.horizon, most)
    products, scored = np.zeros((len(panel), count, count)), np.zeros(len(panel))
    chunk = max(_CELLS // (len(panel) * blend.horizon), 1)
    for first in range(0, origins.shape[1], chunk):
        at = origins[:, first : first + chunk]
        truth = look_ahead(genuine, at, blend.horizon)
        seen = ~np.isnan(truth) & counts[:, first : first + chunk, None] & blend.alive(prepared, at)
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
    products /= np.where(size > 0, size, np.inf)[:, None, None]
    return Evidence(panel.task, products, (panel.length - panel.training) / blend.horizon)


def choose_weights(
    evidence: Shards[Evidence], forms: Sequence[Form], horizons: float, season: int
) -> tuple[Floats, Floats]:
    """`ForecastBlend`'s weights and errors."""
    loss = evidence.total(lambda own: own.products.sum(axis=0))
    weights = _shared_weights(loss, forms, horizons, season)
    errors = np.r_[np.diagonal(loss), weights @ loss @ weights] / (loss[-2, -2] or np.nan)
    return weights[None], np.sqrt(np.maximum(errors, 0))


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
