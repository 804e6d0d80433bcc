"""Out-of-sample errors of a model and its two baselines, with their sampling covariance."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.statistics import sum_by

MODEL, POOLED, SEPARATE = range(3)


@dataclass(frozen=True)
class Assessment:
    """Sums of squared errors on rows that each fit did not see."""

    count: Floats
    """(T,) the rows that were scored."""
    squares: Floats
    """(T, 3, q) for the model, one pooled fit and separate fits."""
    covariance: Floats
    """(T, 3, 3) of those sums, added over the targets."""

    @classmethod
    def normal(cls, count: Floats, errors: Floats) -> "Assessment":
        """From estimated mean squared errors (T, 3, q), as if the errors were normal.

        The worse of two fits is taken to make the better one's errors plus independent ones.
        """
        common = np.minimum(errors[:, :, None], errors[:, None])
        count_ = count[:, None, None]
        return cls(count, errors * count_, 2 * count_ * np.square(common).sum(axis=-1))

    @classmethod
    def of_units(cls, sums: tuple[Floats, ...]) -> "Assessment":
        """From ``unit_sums``: the variance comes from how a task's units differ."""
        count, squares, count_squares, by_count, products = sums
        total = squares.sum(axis=-1)
        overlap = np.divide(count_squares, count**2, out=np.ones_like(count), where=count > 0)
        alone = overlap > 1 - 1e-9
        # A task with one unit has only the overall mean to be measured against.
        overall = total.sum(axis=0) / max(count.sum(), 1e-300)
        mean = np.where(alone[:, None], overall, total / np.where(alone, 1, count)[:, None])
        cross = by_count[:, :, None] * mean[:, None]
        outer = count_squares[:, None, None] * mean[:, :, None] * mean[:, None]
        covariance = products - cross - cross.mT + outer
        return cls(count, squares, covariance / np.where(alone, 1, 1 - overlap)[:, None, None])

    def scaled(self, factor: Floats) -> "Assessment":
        """With the three fits' errors multiplied by ``factor`` (T, 3)."""
        covariance = self.covariance * factor[:, :, None] * factor[:, None]
        return Assessment(self.count, self.squares * factor[..., None], covariance)

    def with_misses(self, squares: Floats, fourths: Floats) -> "Assessment":
        """With outliers, which every fit misses alike; sums (T, q) of their errors' powers."""
        scored = (self.count > 0)[:, None, None]
        covariance = self.covariance + fourths.sum(axis=1)[:, None, None] * scored
        return Assessment(self.count, self.squares + squares[:, None] * scored, covariance)

    def with_baselines(self, other: "Assessment") -> "Assessment":
        """With the two baselines' mean errors taken from ``other``, where that knows them."""
        share = np.divide(self.count, other.count, out=np.nan * self.count, where=other.count > 0)
        squares = other.squares * share[:, None, None]
        squares[:, MODEL] = np.nan
        squares = np.where(np.isnan(squares), self.squares, squares)
        old, new = self.squares.sum(axis=-1), squares.sum(axis=-1)
        factor = np.divide(new, old, out=np.ones_like(old), where=old > 0)
        return Assessment(self.count, squares, self.scaled(factor).covariance)

    def contrast(self, weights: Floats) -> tuple[Floats, Floats]:
        """A combination (3,) of the fits' summed errors for each task (T,), and its variance."""
        variance = np.maximum(self.covariance @ weights @ weights, 0)
        return self.squares.sum(axis=-1) @ weights, variance


def unit_sums(
    task: Ints, n_tasks: int, squares: Floats, size: Floats | None, repeats: Floats | None = None
) -> tuple[Floats, ...]:
    """Sums that add across batches, over independent units: rows, or the cells of folds.

    A unit has ``size`` (n,) rows, or one, with summed squared errors ``squares`` (n, 3, q).
    """
    total = squares.sum(axis=-1)
    by_task = partial(sum_by, task, n_groups=n_tasks, weight=repeats)
    products = np.stack([by_task(total * column[:, None]) for column in total.T], axis=1)
    count, sums = by_task(np.ones(len(task)) if size is None else size), by_task(squares)
    if size is None:
        return count, sums, count, sums.sum(axis=-1), products
    return count, sums, by_task(size**2), by_task(total * size[:, None]), products


def optimism(n_tuned: float, n_rows: float) -> float:
    """The factor on a held-out loss, for parameters that were tuned on the rows that it scores.

    Each flatters it by 2 / n, and with fewer than six rows no further.
    """
    return float(np.exp(2 * n_tuned / max(n_rows, 6)))
