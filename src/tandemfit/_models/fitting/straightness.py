"""Whether a large table is plainly straight, so that curves and trees need not be tried.

On a sample, the lines' residuals are tested against bands of each feature, the same within each
task, and the product of every pair. Any sign of a bend sends the table on to the full fit.
"""

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.passes import gather
from tandemfit._engine.posterior import left_out
from tandemfit._engine.statistics import sum_by
from tandemfit._families.sites import Normal, Sites
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.automatic import linear_predictors
from tandemfit._models.fitting.curvature import tamed
from tandemfit._sources.source import Source

FEWEST_ROWS, _ROWS, _MOST_FEATURES = 50_000, 20_000, 300
"""So many rows show a bend that is worth 0.3% of the loss, which is what curves must save."""
_BANDS = 12
_CHANCE = 4.0
"""In standard deviations."""
_DESCRIBES_TASKS = 0.3
"""A feature that correlates so within tasks may tell of new ones in ways that no residual shows."""


def looks_straight(lines: FittedModel, source: Source) -> bool:
    if source.n_rows < FEWEST_ROWS or source.schema.n_features > _MOST_FEATURES:
        return False
    rows = gather(source.thinned(_ROWS))
    share, fitted = rows.repeats / rows.repeats.sum(), linear_predictors(lines, rows, new=False)
    sites = lines.family.sites(rows, Normal(fitted, 0 * fitted), Sites.none())
    x = tamed(np.hstack([rows.x, fitted]), share)
    pairs, d = _pairs(rows.task, np.ones((len(x), 1)))[0], rows.x.shape[1]
    if pairs < len(x) or (_pairs(rows.task, x[:, :d]) > _DESCRIBES_TASKS * pairs).any():
        return False
    band = np.clip((x + 2) * (_BANDS / 4), 0, _BANDS - 1).astype(np.intp)
    scores = (sites.response - fitted) * sites.precision * (rows.repeats / left_out(rows))[:, None]
    # An outlier must not hide a bend.
    scores = scores.clip(*np.quantile(scores, [0.001, 0.999], axis=0))
    return not any(_bends(score - score.mean(), x, band, rows.task) for score in scores.T)


def _bends(score: Floats, x: Floats, band: Ints, task: Ints) -> bool:
    weighted, squares = x * score[:, None], np.square(x)
    upper = np.triu_indices(x.shape[1])
    products = (weighted.T @ x)[upper] ** 2 / ((np.square(weighted).T @ squares)[upper] + 1e-300)
    if products.max() > _CHANCE**2 + 2 * np.log(len(products)):
        return True
    if (products - 1).sum() > _CHANCE * np.sqrt(2 * len(products)):
        return True
    both = np.column_stack([score, np.square(score)])
    # In a few bands, the sum is a χ², whose tail is longer.
    for cells, limit in (band, 2 * _CHANCE), (band + _BANDS * task[:, None], _CHANCE):
        total, variance = np.transpose([_pairs(cell, both) for cell in cells.T])
        found = total / np.sqrt(2 * variance + 1e-300)
        if found.max() > limit or found.sum() > _CHANCE * np.sqrt(len(found)):
            return True
    return False


def _pairs(cell: Ints, values: Floats) -> Floats:
    """(k,) the summed products of ``values`` (n, k) over the ordered pairs of rows in each cell."""
    sums = sum_by(cell, values, int(cell.max()) + 1)
    return np.square(sums).sum(axis=0) - np.square(values).sum(axis=0)
