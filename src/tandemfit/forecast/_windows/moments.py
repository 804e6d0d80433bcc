"""Cross-products of all sliding windows of a series, without building the windows.

A window is ``lookback`` inputs followed by ``horizon`` targets. Its look-back mean is subtracted
from both, and one more feature is added: the inputs' standard deviation, or the constant 1.
"""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit.forecast._windows.panel import interpolate, moving_sum, slices


@dataclass(frozen=True)
class WindowMoments:
    """Sums over each series' windows. With L inputs there are d = L + 1 features."""

    count: Floats
    """(B,) windows."""
    products: Floats
    """(B, d, d + q) features times [features, targets]."""
    squares: Floats
    """(B, q) squared targets."""

    def summed(self) -> "WindowMoments":
        """The moments of all the series as one."""
        sums = (
            part.sum(axis=0, keepdims=True) for part in (self.count, self.products, self.squares)
        )
        return WindowMoments(*sums)

    def squared_error(self, coef: Floats) -> Floats:
        """(B, q) sums of squared errors of (B, d, q) coefficients: a quadratic form in them."""
        d = self.products.shape[1]
        fitted = self.products[:, :, :d] @ coef - 2 * self.products[:, :, d:]
        error: Floats = self.squares + (coef * fitted).sum(axis=1)
        return np.maximum(error, 0)


def usable_windows(values: Floats, lookback: int, horizon: int, first: Ints, end: Ints) -> Bools:
    """(B, n) whether the window that starts in each column has its targets in ``first:end``.

    No target may be missing. Nor may the last input, so every gap among the inputs closes before
    the origin, and interpolating it reads no target.
    """
    width = values.shape[1]
    usable = np.zeros(values.shape, dtype=bool)
    origins = np.arange(lookback, width - horizon + 1)
    usable[:, : len(origins)] = (origins >= first[:, None]) & (origins + horizon <= end[:, None])
    gaps = moving_sum(np.isnan(values).astype(np.float64), horizon + 1)
    usable[:, : len(origins)] &= gaps[:, origins + horizon - 1] == 0
    return usable


def window_moments(
    values: Floats, usable: Bools, lookback: int, steps: Ints, *, spread: bool
) -> WindowMoments:
    """The moments of the ``usable`` windows of (B, n) values, in O(n log n + LW) a series.

    ``steps`` (q,) are the targets to keep, counted from 0, and W = L + max(steps) + 1. The last
    feature is the standard deviation if ``spread``, else 1. Values should be of order one.
    """
    batch, d = len(values), lookback + 1
    width = lookback + int(steps.max()) + 1
    columns = np.flatnonzero(usable.any(axis=0))
    if not len(columns):
        empty = np.zeros((batch, d, d + len(steps)))
        return WindowMoments(np.zeros(batch), empty, np.zeros((batch, len(steps))))
    x = interpolate(values)[:, columns[0] : columns[-1] + width]
    mask = usable[:, columns[0] : columns[-1] + 1].astype(np.float64)
    mean = moving_sum(x, lookback)[:, lookback - 1 :][:, : mask.shape[1]] / lookback
    extra = mask
    if spread:
        power = moving_sum(x * x, lookback)[:, lookback - 1 :][:, : mask.shape[1]] / lookback
        extra = mask * np.sqrt(np.maximum(power - mean**2, 0))

    # Σ_i w[i] x[i + j], for every j, is one correlation.
    size = fft.next_fast_len(x.shape[1], real=True)
    weights = fft.rfft(np.stack([x[:, : mask.shape[1]] * mask, mean * mask, extra]), size)
    first_row, by_mean, by_extra = fft.irfft(weights.conj() * fft.rfft(x, size), size)[..., :width]

    # With G[a, b] = Σ_i mask[i] x[i + a] x[i + b], moving both indices by one moves the mask:
    #     G[a + 1, b + 1] − G[a, b] = Σ_i (mask[i − 1] − mask[i]) x[i + a] x[i + b],
    # a sum over only the windows at which a run starts or ends. Removing each window's mean m gives
    #     C[a, b] = G[a, b] − r[a] − r[b],   r[a] = Σ_i m_i x[i + a] − Σ_i m_i² / 2,
    # which has the same recurrence with two more outer products in its increment.
    shift = by_mean - 0.5 * (mask * mean**2).sum(axis=1, keepdims=True)
    edges, signs = _run_edges(x, mask, width - 1)
    slope, ones = -np.diff(shift)[:, None], np.ones((batch, 1, width - 1))
    left = np.concatenate([edges * signs[..., None], slope, ones], axis=1)
    right = np.concatenate([edges, ones, slope], axis=1)
    gram = np.empty((batch, d, width + 1))
    gram[:, 0, :width] = gram_row = first_row - shift - shift[:, :1]
    gram[:, :lookback, 0] = gram_row[:, :lookback]
    np.matmul(left[:, :, : lookback - 1].mT, right, out=gram[:, 1:lookback, 1:width])
    for row in range(1, lookback):
        gram[:, row, 1:width] += gram[:, row - 1, : width - 1]
    squares = np.cumsum(np.c_[gram_row[:, 0], (left * right).sum(axis=1)], axis=1)

    # Make room for the extra feature between the inputs and the targets.
    gram[:, lookback, :width] = by_extra - (extra * mean).sum(axis=1, keepdims=True)
    products = gram[:, :, : d + len(steps)]
    products[:, :, d:] = gram[:, :, lookback + steps]
    products[:, :lookback, lookback] = gram[:, lookback, :lookback]
    products[:, lookback, lookback] = (extra**2).sum(axis=1)
    return WindowMoments(mask.sum(axis=1), products, np.maximum(squares[:, lookback + steps], 0))


def _run_edges(x: Floats, mask: Floats, length: int) -> tuple[Floats, Floats]:
    """The (B, r, length) windows where the mask changes, and (B, r) signs: −1 on, +1 off."""
    change = -np.diff(mask, prepend=0, append=0)
    series, column = np.nonzero(change)
    counts = np.bincount(series, minlength=len(x))
    rank = np.arange(len(series)) - (np.cumsum(counts) - counts)[series]
    first = np.zeros((len(x), counts.max()), dtype=np.intp)
    signs = np.zeros(first.shape)
    first[series, rank], signs[series, rank] = column, change[series, column]
    return slices(x, first, length), signs


def direct_forecast(windows: Floats, coef: Floats) -> Floats:
    """(B, m, H) forecasts from (B, m, L) windows and (B, L + 1, H) coefficients."""
    batch, origins, lookback = windows.shape
    # The mean and the spread ride along as two more features, so the result is written once.
    features = np.empty((batch, origins, lookback + 2))
    centred, mean = features[..., :lookback], windows.mean(axis=2, keepdims=True)
    np.subtract(windows, mean, out=centred)
    features[..., -2] = np.sqrt(np.vecdot(centred, centred) / lookback)
    features[..., -1:] = mean
    return features @ np.concatenate([coef, np.ones_like(coef[:, :1])], axis=1)


def lag_weights(coef: Floats) -> Floats:
    """(B, L) weights of the raw window, for (B, L + 1) coefficients of the one less its mean."""
    return coef[:, :-1] + (1 - coef[:, :-1].sum(axis=1, keepdims=True)) / (coef.shape[1] - 1)


def impulse_response(coef: Floats, horizon: int) -> Floats:
    """(B, horizon) what a unit shock becomes when (B, L + 1) coefficients are iterated."""
    weights, response = lag_weights(coef), np.ones((len(coef), horizon))
    with np.errstate(over="ignore", invalid="ignore"):
        for at in range(1, horizon):
            lags = min(weights.shape[1], at)
            response[:, at] = np.vecdot(response[:, at - lags : at], weights[:, -lags:])
    return response


def recursive_forecast(windows: Floats, coef: Floats, horizon: int) -> Floats:
    """(B, m, horizon) forecasts from (B, m, L) windows by iterating (B, L + 1) coefficients.

    One step is y = w·x + c, with the mean removal folded into w. The response g of that filter to
    an impulse depends on no window, so the iteration runs once a series and not once an origin:
    step h is Σ_k g[h − k] u[k], where u[k] is c plus the part of w·x that lies in the window.
    """
    lookback = windows.shape[2]
    weights, reach = lag_weights(coef), min(lookback, horizon)
    response = np.pad(impulse_response(coef, horizon), ((0, 0), (horizon - 1, 0)))
    with np.errstate(over="ignore", invalid="ignore"):
        view = np.lib.stride_tricks.sliding_window_view
        shifted = view(np.pad(weights, ((0, 0), (reach - 1, 0))), lookback, axis=1)[:, ::-1]
        delayed = view(response, horizon, axis=1)[:, ::-1][:, :reach]
        forecast: Floats = (windows @ shifted.mT.copy()) @ delayed.copy()
        forecast += (coef[:, -1:] * response[:, horizon - 1 :].cumsum(axis=1))[:, None]
    return forecast


def held_forecast(windows: Floats, coef: Floats, horizon: int) -> Floats:
    """Recursive forecasts, held within reach of the window in case the recursion is unstable."""
    low, high = windows.min(axis=2, keepdims=True), windows.max(axis=2, keepdims=True)
    reach = (high - low) * (1 + 3 * horizon / windows.shape[2])
    coef = np.broadcast_to(coef, (len(windows), coef.shape[1]))
    forecast = recursive_forecast(windows, coef, horizon)
    np.fmin(np.fmax(forecast, low - reach, out=forecast), high + reach, out=forecast)
    return forecast
