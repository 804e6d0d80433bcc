"""How alike tasks are, in their coefficients and in their features' covariance."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.batching import BATCH_CELLS
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.whitened import right_multiply
from tandemfit._errors import TandemfitError
from tandemfit._limits import require_memory

_LARGE_SHIFT = 0.5


def _slope_rows(block: Block, intercept: bool) -> tuple[Floats, Floats]:
    """The pseudo-rows that tell about slopes: with an intercept, the mean's row does not."""
    if intercept:
        return block.root, block.targets
    return block.design[..., 1:], block.response


def _free_rows(factors: Factors) -> Floats:
    return np.maximum(factors.count - factors.scaling.intercept, 0)


@dataclass(frozen=True)
class PooledCovariance:
    """The features' covariance within tasks, pooled over them, in its r sampled directions."""

    axes: Floats
    """(d, r) projections on which it is diagonal."""
    sample: Floats
    """(r,) the sample variances along them."""
    shrunk: Floats
    """(r or more,) better estimates; directions that too few rows have left unseen come last."""

    @classmethod
    def of(cls, factors: Factors, *, standardize: bool) -> "PooledCovariance":
        intercept, rows = factors.scaling.intercept, max(float(_free_rows(factors).sum()), 1.0)
        (squares,) = factors.total(_column_squares, intercept)
        varies = squares > 0
        gain = np.sqrt(rows / np.where(varies, squares, np.inf)) if standardize else 1.0 * varies
        # Wide data is handled in the span of its rows.
        basis = None if factors.span is None else np.linalg.qr(gain[:, None] * factors.span).Q
        (gram,) = factors.total(_pooled_gram, intercept, gain, basis)
        values, vectors = np.linalg.eigh(gram / rows)
        seen = values > 1e-12 * values.sum()
        sample, axes = values[seen], vectors[:, seen] if basis is None else basis @ vectors[:, seen]
        # A rank below the number of rows is the features' own collinearity, not a lack of rows.
        size = len(sample) if len(sample) < rows else int(varies.sum())
        return cls(
            gain[:, None] * axes,
            sample,
            shrunk_spectrum(np.pad(sample, (0, size - len(sample))), rows),
        )


def _column_squares(block: Block, intercept: bool) -> tuple[Floats]:
    x = _slope_rows(block, intercept)[0]
    return (np.einsum("bkd,bkd->d", x, x),)


def _pooled_gram(block: Block, intercept: bool, gain: Floats, basis: Floats | None) -> tuple[Any]:
    x = _slope_rows(block, intercept)[0] * gain
    x = x.reshape(x.shape[0] * x.shape[1], len(gain))
    x = x if basis is None else x @ basis
    return (x.T @ x,)


def shrunk_spectrum(values: Floats, rows: float) -> Floats:
    """Ledoit and Wolf's shrinkage towards the mean eigenvalue, with its intensity for Gaussians."""
    if not len(values):
        return values
    error = (values @ values + values.sum() ** 2) / rows
    intensity = error / max(float(np.sum((values - values.mean()) ** 2)), error)
    return (1 - intensity) * values + intensity * values.mean()


@dataclass(frozen=True)
class CrossSignal:
    """Each is (T, T), and NaN for a task whose features do not vary."""

    signal: Floats
    """B_tᵀ Σ B_v."""
    cosine: Floats
    error: Floats
    """The cosine's standard error."""


def cross_signal(factors: Factors, noise: Floats, pooled: PooledCovariance) -> CrossSignal:
    """Debias the inner products of separate ridge fits, in units where Σ is the identity.

    The fit b_t = H_t B_t + noise, with H_t = R_t G_t. Tasks' noises are independent and the H_t
    have no preferred direction, so for any weights W on the directions that sum to 1,

        E⟨b_t, b_v⟩ = ⟨B_t, B_v⟩ tr(H_t W H_v) + [t = v] σ_t² tr(H_t R_t).

    Few rows whiten imperfectly, and then W matters. It is the share of the signal that each
    direction holds under the model's prior, which is the share of the features' variance.
    """
    n_tasks, r, d = factors.n_tasks, len(pooled.sample), max(len(pooled.shrunk), 1)
    if not r:
        raise TandemfitError("No feature varies within a task, so there are no slopes to compare.")
    k = max(block.design.shape[1] for block in factors.blocks)
    require_memory(
        8 * n_tasks * (8 * n_tasks + 3 * k * (k + r)),
        f"the similarity of {n_tasks:,} tasks",
        "Choose some of them with tasks=.",
    )
    whitening = pooled.axes / np.sqrt(pooled.shrunk[:r])
    x, y, squares = factors.collect(_whitened, factors.scaling.intercept, whitening, k)
    # The penalty that is best for a task with the average signal and noise.
    rows = _free_rows(factors)
    total = squares.sum()
    unexplained = np.clip(rows @ noise / total if total else 1.0, 1e-6, 0.9)
    penalty = d * unexplained / (1 - unexplained)

    eigen, vectors = np.linalg.eigh(x @ x.mT)
    eigen = eigen.clip(0)
    shrink = (eigen + penalty)[:, :, None] ** -0.5
    hat_root = shrink * (vectors.mT @ x)
    fits = (hat_root.mT @ (shrink * (vectors.mT @ y))).reshape(n_tasks, -1)
    products = fits @ fits.T
    lengths = products.diagonal().copy()
    products[np.diag_indices(n_tasks)] -= noise * np.sum(eigen / (eigen + penalty) ** 2, axis=1)

    with np.errstate(divide="ignore", invalid="ignore"):
        share = pooled.shrunk[:r] / pooled.sample.sum()
        signal = products / _hat_overlaps(hat_root, share)
        # Scaled to be unbiased, a fit is B_t plus an error without direction, of this squared size.
        unbiased = lengths / (np.square(hat_root).sum(axis=1) @ share) ** 2
        size = d * factors.n_targets
        # A signal that is lost in that error still needs a scale to divide by.
        own = np.maximum(signal.diagonal(), unbiased / np.sqrt(size) / 2)
        cosine = (signal / np.sqrt(np.outer(own, own))).clip(-1, 1)
        ratio = np.maximum(unbiased / own - 1, 0)[:, None]
        # The delta method for the cosine of two vectors with such errors.
        variance = (1 - cosine**2) * (ratio + ratio.T) + ratio * ratio.T
        variance += cosine**2 * (ratio**2 + ratio.T**2) / 2
    np.fill_diagonal(cosine, np.where(own > 0, 1, np.nan))
    np.fill_diagonal(variance, np.where(own > 0, 0, np.nan))
    return CrossSignal(signal, cosine, np.sqrt(variance / size))


def _whitened(block: Block, intercept: bool, whitening: Floats, k: int) -> tuple[Floats, ...]:
    x, y = _slope_rows(block, intercept)
    padding = (0, 0), (0, k - x.shape[1]), (0, 0)
    squares = block.residual.sum(axis=1) + squared_norm(y).sum(axis=1)
    return np.pad(right_multiply(x, whitening), padding), np.pad(y, padding), squares


def _hat_overlaps(root: Floats, weight: Floats) -> Floats:
    """(T, T) tr(H_t diag(weight) H_v) for H_t = root_tᵀ root_t, by the cheaper of its two forms."""
    n_tasks, k, r = root.shape
    if r <= k * k and n_tasks * r * r <= max(64 * BATCH_CELLS, 2 * root.size):
        hats = (root.mT @ (root * np.sqrt(weight))).reshape(n_tasks, -1)
        return hats @ hats.T
    rows = root.reshape(-1, r).T
    overlaps = []
    for piece in np.array_split(root, min(n_tasks, 1 + (n_tasks * k) ** 2 // (8 * BATCH_CELLS))):
        cells = right_multiply(piece, rows) * right_multiply(piece * weight, rows)
        overlaps.append(cells.reshape(-1, k, n_tasks, k).sum(axis=(1, 3)))
    return np.concatenate(overlaps)


def covariate_shift(factors: Factors, pooled: PooledCovariance) -> tuple[Floats, Bools]:
    """Each task's distance from the other tasks' covariance, and whether it stands out.

    The distance is ‖Σ_t − Σ_rest‖_F / √d in units where the pooled covariance is the identity,
    less what sampling alone would give. It is NaN where a task, or the rest, has too few rows.
    """
    d, rows = len(pooled.sample), _free_rows(factors)
    usable = (rows >= 3) & (rows.sum() - rows >= 3) & (rows.sum() > d + 2) & (d > 0)
    shift, far = np.full(len(rows), np.nan), np.zeros(len(rows), bool)
    if not usable.any():
        return shift, far
    whitening = pooled.axes / np.sqrt(pooled.sample)
    sums = factors.collect(_white_traces, factors.scaling.intercept, whitening)
    n, total = rows[usable], rows.sum()
    trace, squares = sums[0][usable] / n, sums[1][usable] / n**2
    # With one Gaussian law for all tasks, n S_t has a matrix beta law, whose moments are known.
    chance = (total / n - 1) * (total * (d + 1) - 2) / ((total - 1) * (total + 2))
    # Chance grows with the task's own scale; using that scale also removes most of its variance.
    gap = (squares - 2 * trace) / d + 1 - chance * (trace / d) ** 2 / (1 + 2 / (n * d))
    rest = 1 - n / total
    shift[usable] = np.sqrt(gap.clip(0)) / rest
    # The gap has an exponential tail, so its largest among T tasks grows like log T.
    deviation = 2 * rest / (n - 2) * np.sqrt(1 + 1 / d)
    beyond_chance = gap > (3 + np.log(len(n))) * deviation
    typical = np.median(shift[usable])
    spread = 1.48 * np.median(np.abs(shift[usable] - typical))
    unusual = max(1.5 * typical, typical + 3 * spread) if usable.sum() > 2 else 0
    far[usable] = beyond_chance & (shift[usable] > max(_LARGE_SHIFT, unusual))
    return shift, far


def _white_traces(block: Block, intercept: bool, whitening: Floats) -> tuple[Floats, Floats]:
    x = right_multiply(_slope_rows(block, intercept)[0], whitening)
    gram = x @ x.mT
    return np.trace(gram, axis1=1, axis2=2), squared_norm(gram).sum(axis=1)
