"""Finding the length of a season, and a series' fixed seasonal profile."""

import numpy as np
from scipy import fft

from tandemfit._engine.arrays import Floats, Ints
from tandemfit.forecast._windows.panel import moving_sum, observed_mean

LONGEST_SEASON = 400
_LAGS = 4 * LONGEST_SEASON
_CLEAR_PATTERN = 2.5


def variogram_sums(values: Floats) -> Floats:
    """(2, lags) sums over series of half the squared difference at each lag, and their counts.

    Each series is first detrended and scaled, so that all count alike.
    """
    seen = ~np.isnan(values)
    time = np.where(seen, np.arange(values.shape[1]), np.nan)
    time, x = (np.nan_to_num(a - observed_mean(a)[:, None]) for a in (time, values))
    total = (x**2).sum(axis=1)
    x -= time * (np.vecdot(time, x) / np.maximum(np.vecdot(time, time), 1))[:, None]
    power = (x**2).sum(axis=1)
    varies = power > 1e-12 * total
    x = x[varies] * np.sqrt(seen.sum(axis=1)[varies] / power[varies])[:, None]
    size = fft.next_fast_len(2 * values.shape[1], real=True)
    level, square, mask = fft.rfft(np.stack([x, x**2, seen[varies]]), size)
    spectra = [(square * mask.conj()).real - np.abs(level) ** 2, np.abs(mask) ** 2]
    lags = min(values.shape[1], _LAGS)
    sums = np.zeros((2, _LAGS))
    sums[:, :lags] = fft.irfft(np.sum(spectra, axis=1), size)[:, :lags]
    return sums


def find_season(sums: Floats) -> int:
    """The shortest lag at which the series clearly repeat, or 1.

    At a multiple of the season the variogram dips below its mean over the surrounding cycle. The
    dip, as a share of that mean, is near zero for noise, trends and random walks.
    """
    pairs = np.round(sums[1])
    lags = int(np.count_nonzero(pairs >= max(0.2 * pairs[0], 1)))
    variogram = sums[0] / np.maximum(pairs, 1)
    shares = np.zeros(LONGEST_SEASON + 1)
    for season in range(2, min(LONGEST_SEASON, (lags - 2) * 2 // 5) + 1):
        multiples = np.arange(season, lags - season // 2 - 1, season)[:4]
        offsets = np.arange(-(season // 2), season // 2 + 1)
        weights = np.where(2 * np.abs(offsets) == season, 0.5, 1.0)
        around = variogram[multiples[:, None] + offsets] @ weights / season
        dips = 1 - variogram[multiples] / np.maximum(around, 1e-12)
        # By chance, white noise dips with the root of the pairs seen and a random walk with that
        # of the cycles. The constant allows for series that share their chance events.
        chance = 0.06 + (1.5 + 0.3 * season**0.5) / np.sqrt(pairs[season])
        shares[season] = dips.mean() if dips[:2].min() > chance and around.min() > 1e-12 else 0
    best = int(shares.argmax())
    # Multiples of the season dip as deeply as the season does.
    parts = (round(best / count) for count in range(best // 2, 0, -1))
    return next((part for part in parts if shares[part] >= 0.8 * shares[best]), 1)


def seasonal_profile(values: Floats, start: Ints, season: int) -> Floats:
    """(B, season) mean departures from the local level, by calendar position modulo the season.

    Each profile is shrunk by the share of its variance that noise explains, so a series without a
    season gets next to none, and one with under two cycles gets none.
    """
    batch, width = values.shape
    if season < 2 or width < 2 * season:
        return np.zeros((batch, season))
    # A centred mean over one cycle; an even season needs half weights at both ends.
    count = moving_sum((~np.isnan(values)).astype(np.float64), season)
    level = np.where(
        count >= 0.9 * season, moving_sum(values, season) / np.maximum(count, 1), np.nan
    )
    level = np.pad(level, ((0, 0), (0, season)), constant_values=np.nan)
    level = (level[:, (season - 1) // 2 :][:, :width] + level[:, season // 2 :][:, :width]) / 2
    cycles = np.pad(values - level, ((0, 0), (0, -width % season)), constant_values=np.nan)
    cycles = cycles.reshape(batch, -1, season)

    repeats = (~np.isnan(cycles)).sum(axis=1)
    profile = observed_mean(cycles)
    freedom = np.maximum(repeats - 1, 0).sum(axis=1)
    noise = np.nansum((cycles - profile[:, None]) ** 2, axis=(1, 2)) / np.maximum(freedom, 1)
    profile -= profile.mean(axis=1, keepdims=True)
    signal = (repeats * profile**2).sum(axis=1) / (season - 1)
    kept = np.where(freedom >= season / 2, 1 - noise / np.maximum(signal, 1e-300), 0).clip(0, 1)
    phase = (np.arange(season) - start[:, None]) % season
    return np.take_along_axis(profile * kept[:, None], phase, axis=1)


def pattern_drift(windows: Floats, ages: Ints, season: int, cycles: tuple[int, ...]) -> Floats:
    """(B, m, season) the pattern that the latest ``cycles`` of (B, m, L) windows clearly hold.

    Each count of cycles in turn adds its mean pattern, shrunk by its F statistic.
    """
    drift = np.zeros((*windows.shape[:2], season))
    for count in cycles:
        table = windows[..., -count * season :].reshape(*ages.shape, count, season)
        means = table.mean(axis=3, keepdims=True)
        # A trend would leave the same ramp in every cycle.
        ramp = np.gradient(means, axis=2) * (np.arange(season) - (season - 1) / 2) / season
        table = table - means - ramp - drift[:, :, None]
        pattern = table.mean(axis=2)
        noise = np.square(table - pattern[:, :, None]).sum(axis=(2, 3)) / (count - 1)
        signal = count * np.square(pattern).sum(axis=2)
        kept = np.maximum(1 - _CLEAR_PATTERN * noise / np.maximum(signal, 1e-300), 0)
        drift += (kept * (ages >= count * season))[..., None] * pattern
    return drift


def repeat_profile(profile: Floats, start: Ints, width: int) -> Floats:
    """(B, width) values of (B, season) profiles, for series whose column 0 is at ``start``."""
    return np.take_along_axis(profile, (start[:, None] + np.arange(width)) % profile.shape[1], 1)
