"""Each row's likelihood as a Gaussian row of the engine, by expectation propagation.

A row's *site* is a working response z and a precision τ. Taking it out of the posterior of the
row's linear predictor leaves the *cavity*, the posterior without that row. The cavity times the
true likelihood is the *tilted* distribution, and the new site is the one that gives the posterior
its mean and variance.

The usual τ = 1 / tilted variance − 1 / cavity variance cancels to rounding in a tall task. By
Stein's identity it is also minus the slope of the regression of the row's score on its linear
predictor, under the tilted distribution; and z is where that line crosses zero. This form is always
positive, and with no variance it is the weight and response of Newton's method.
"""

import math
from typing import NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.compiled import Matrix, Out, kernel, subroutine
from tandemfit._engine.parallel import parallel_each
from tandemfit._families.likelihoods import Likelihood

_NARROW, _NARROW_FOR_ONE = 0.3, 0.45
"""Below this tilted standard deviation, three nodes give the site to a few parts in a thousand.
The likelihood of one trial bends less than a count's."""
_WIDEST_CAVITY = 1e4
_FURTHEST = 1e4
"""A response further than this from its row is drawn in, and weighted to pull as hard."""
_FAINTEST = 1e-12
_JOB_ROWS = 1 << 15


class Normal(NamedTuple):
    """Of rows' linear predictors."""

    mean: Floats
    variance: Floats


class Sites(NamedTuple):
    response: Floats
    precision: Floats

    @classmethod
    def none(cls) -> "Sites":
        """For a posterior that has not seen the rows."""
        return cls(np.zeros(1), np.zeros(1))

    def towards(self, other: "Sites", share: float) -> "Sites":
        old, new = (1 - share) * self.precision, share * other.precision
        return Sites((old * self.response + new * other.response) / (old + new), old + new)


def refine(
    likelihood: Likelihood, doubt: Floats | float, posterior: Normal, sites: Sites, rounds: int = 1
) -> Sites:
    """New sites, from the ``posterior`` that the old ones gave. All arrays broadcast to its shape.

    ``doubt`` is the variance of the likelihood's shift. Further ``rounds`` take each new site out
    of the same posterior, which finds the old sites of rows that did not keep them.
    """
    terms = likelihood.hits, likelihood.trials, likelihood.shift, doubt, *posterior, *sites
    result = np.empty((2, *posterior.mean.shape))

    def fill(start: int) -> None:
        span = slice(start, start + _JOB_ROWS)
        table = np.empty((len(terms), *posterior.mean[span].shape))
        for row, term in zip(table, terms, strict=True):
            row[:] = term[span] if isinstance(term, np.ndarray) and len(term) > 1 else term
        _refine(table.reshape(len(terms), -1), rounds)
        result[:, span] = table[-2:]

    parallel_each(fill, range(0, len(posterior.mean), _JOB_ROWS))
    return Sites(*result)


def cavity(posterior: Normal, sites: Sites) -> Normal:
    """The posterior of each row's linear predictor in a fit without that row."""
    mean, variance = posterior
    variance = variance / np.maximum(1 - sites.precision * variance, variance / _WIDEST_CAVITY)
    return Normal(mean - variance * sites.precision * (sites.response - mean), variance)


@kernel
def _refine(table: Out[Matrix], rounds: int) -> None:
    for i in range(table.shape[1]):
        hits, trials, shift, doubt = table[0, i], table[1, i], table[2, i], table[3, i]
        mean, variance, response, precision = table[4, i], table[5, i], table[6, i], table[7, i]
        for _ in range(rounds):
            spread = variance / max(1 - precision * variance, variance / _WIDEST_CAVITY)
            centre = mean - spread * precision * (response - mean)
            middle, score, slope = _tilt(
                hits, trials, centre + shift, max(spread + doubt, 1e-14), mean + shift
            )
            slope = max(slope, abs(score) / _FURTHEST, _FAINTEST)
            response, precision = middle - shift + score / slope, slope / (1 + slope * doubt)
            if precision * variance < 1e-3:  # the cavity is the posterior, whatever the site was
                break
        table[6, i], table[7, i] = response, precision


@subroutine
def _tilt(
    hits: float, trials: float, centre: float, spread: float, guess: float
) -> tuple[float, float, float]:
    """The tilted mean, the mean score, and minus the score's slope."""
    mode, low, high, reach = guess, -math.inf, math.inf, 2.0
    for _ in range(200):
        # The less likely of hit and miss keeps its digits, so a positive mode is mirrored.
        side = -1.0 if mode > 0 else 1.0
        odds = math.exp(-abs(mode))
        rare = odds / (1 + odds)
        wanted = trials - hits if mode > 0 else hits
        climb = side * (wanted - trials * rare) - (mode - centre) / spread
        width = 1 / math.sqrt(trials * rare * (1 - rare) + 1 / spread)
        step = climb * width * width
        if abs(step) < 0.1 * min(width, 1.0):
            break
        low, high = (mode, high) if climb > 0 else (low, mode)
        if abs(step) > reach:
            step, reach = math.copysign(reach, step), 2 * reach
        mode = mode + step if low < mode + step < high else (low + high) / 2

    # The trapezoid rule, outwards from the mode until nothing is left. Its error falls
    # exponentially as the gap shrinks against both the width and the likelihood's bend.
    narrow = width < (_NARROW_FOR_ONE if trials == 1 else _NARROW)
    gap = (
        math.sqrt(3.0) * width if narrow else max(width / math.sqrt(0.8 + width**2 / 2), width / 30)
    )
    lean, bend = gap * (wanted - side * (mode - centre) / spread), gap**2 / (2 * spread)
    # One trial needs no logarithm, and every exponential follows from that of the node before.
    single = trials == 1 and width < 10
    up, decay = math.expm1(gap), math.exp(-bend) if single else 0.0
    rise = math.exp(lean) if single else 1.0
    total, first, second, gained, both = 1.0, 0.0, 0.0, 0.0, 0.0
    for sign in (-1.0, 1.0):
        growth, ratio = (up, rise * decay) if sign > 0 else (-up / (1 + up), decay / rise)
        grown, normal = 0.0, 1.0
        for node in range(1, 2 if narrow else 1000):
            grown, move = min(grown + growth * (1 + grown), 1e250), sign * node * gap
            share = 1 / (1 + rare * grown)
            if single:
                normal, ratio = normal * ratio, ratio * decay * decay
                weight = normal * share
            else:
                log = node * (sign * lean - node * bend) - trials * math.log1p(rare * grown)
                weight = math.exp(log)
            if narrow:  # Gauss and Hermite's three nodes
                weight *= math.exp(1.5) / 4
            gain = weight * rare * (1 - rare) * grown * share
            total, first, second = total + weight, first + weight * move, second + weight * move**2
            gained, both = gained + gain, both + gain * move
            if weight < 1e-4:
                break
    first, gained = first / total, gained / total
    slope = trials * (both / total - first * gained) / max(second / total - first**2, 1e-300)
    return mode + side * first, side * (wanted - trials * (rare + gained)), slope
