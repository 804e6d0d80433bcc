"""Which root of each target the curves are fitted to, by the kernels' model of one block."""

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.ordering import Order
from tandemfit._engine.passes import gather
from tandemfit._engine.statistics import summarize
from tandemfit._families.power import ROOTS, Power
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.automatic import as_encoded
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.terms.shapes import BLOCK_ROWS, Learner
from tandemfit._sources.source import Source
from tandemfit._terms.length_scales import Likelihood, learn

_SAMPLE_ROWS, _STEPS = 10_000, 3
_LEAST_SPREAD = 0.2
"""Of the targets, over their mean. Across less, a root is all but a straight line."""
_CLEAR = 10.0
"""The log-likelihood that a higher root must gain."""
_MOST_OF_NOISE = 0.03
"""The share of the mean that the noise's variance may supply. That variance does not follow the
features, so where the noise does, a subgroup's total is off by about so much."""
_WORSE = 1.1
"""By at most so much may it raise the leave-one-out error, which on a block is a rough guide."""


def choose_power(source: Source, straight: FittedModel, method: Method) -> Power | None:
    """``None`` if every target stays as it is. ``straight`` is the fit of lines to these rows."""
    schema = source.schema
    positive = (source.survey.target_range[0] >= 0) & ~schema.log_targets
    # The mean that is kept for recurring large values is one of the target itself.
    shifted = any(part.shift is not None for part in straight.parts)
    if not (schema.family.squared_loss and method.intercept and positive.any()) or shifted:
        return None
    rows = gather(source.thinned(_SAMPLE_ROWS))
    if outliers := straight.outlier_share:
        miss = np.abs(rows.y - straight.centre(as_encoded(straight, rows, new=False))).sum(axis=1)
        rows = rows.take(miss < np.quantile(miss, max(1 - 2 * outliers, 0.5), method="higher"))
    mean = np.average(rows.y, axis=0, weights=rows.count)
    spread = np.sqrt(np.average(np.square(rows.y - mean), axis=0, weights=rows.count))
    if not len(tried := np.flatnonzero(positive & (spread > _LEAST_SPREAD * mean))):
        return None
    order = Order.of(rows, schema.bounds, (*map(len, schema.levels),), labels=False)
    scaling, n_tasks = method.scaling(summarize(rows, schema.n_tasks)), schema.n_tasks
    learner = Learner.of(rows, order, order.features, scaling, np.ones(n_tasks), slopes=n_tasks > 1)
    root = np.ones(len(mean))
    root[tried] = [_best_root(learner, rows.y[:, k], mean[k]) for k in tried]
    return Power(root, np.where(root > 1, mean, 1)) if (root > 1).any() else None


def _best_root(learner: Learner, y: Floats, mean: float) -> int:
    """The likeliest whose held-out error is no worse, under a covariance learned for the second."""
    index, repeats = learner.chosen.rows[:BLOCK_ROWS], learner.chosen.repeats[:BLOCK_ROWS]
    y, powers = y[index, None], Power(np.array(ROOTS, float), np.full(len(ROOTS), mean))
    if len(np.unique(y)) < 10:
        return 1
    z = powers.forward(y)
    centre, unit = z.mean(axis=0), z.std(axis=0)
    block = learner.block(index, ((z - centre) / unit)[:, 1], repeats / repeats.mean())
    inverse = Likelihood(block, learn([block], known_noise=False, most_steps=_STEPS)).inverse
    alpha = inverse @ (z - centre)
    size = np.mean(alpha * (z - centre), axis=0)
    # A zero has no density, and stands for any small value.
    jacobian = np.log(powers.slope(np.maximum(y, 0.05 * mean))).sum(axis=0)
    likelihood = -len(y) / 2 * np.log(size) - jacobian - _CLEAR * np.arange(len(ROOTS))
    variance = 1 / inverse.diagonal()[:, None]
    held = powers.mean(Normal(z - alpha * variance, size * variance))
    loss = repeats @ np.square(y - held)
    of_noise = 1 - powers.back(z - alpha * variance).sum(axis=0) / held.sum(axis=0)
    allowed = (loss <= _WORSE * loss[0]) & (of_noise <= _MOST_OF_NOISE)
    return ROOTS[np.where(allowed, likelihood, -np.inf).argmax()]
