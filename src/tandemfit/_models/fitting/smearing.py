"""The mean of a logged target. exp(μ + σ² / 2) holds only for normal errors; totals settle it."""

from dataclasses import replace

import numpy as np
import scipy

from tandemfit._engine.passes import SAMPLE_ROWS, gather
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.automatic import as_encoded
from tandemfit._robust.fences import fences
from tandemfit._sources.source import Source


def with_smearing(model: FittedModel, source: Source) -> FittedModel:
    """With the factors under which its means have the total of the training rows, errors apart."""
    logged = model.schema.log_targets
    if not (logged.any() and source.has_rows):
        return model
    rows = gather(source.thinned(SAMPLE_ROWS))
    mean, variance = model.belief(as_encoded(model, rows, new=False))
    size = np.abs((rows.y - mean) / np.sqrt(variance + 1e-300)).max(axis=1)
    # The outliers are the furthest rows. Where they recur, only those beyond their tail are errors.
    cut = np.argsort(-size)[: round(model.outlier_share * len(rows))]
    if any(part.shift is not None for part in model.parts):
        cut = cut[size[cut] > fences(size[cut], rows.repeats[cut])[1]]
    y, logs, count = (np.delete(v, cut, 0) for v in (rows.y, mean + variance / 2, rows.repeats))
    actual, predicted = (scipy.special.logsumexp(v, axis=0, b=count[:, None]) for v in (y, logs))
    return replace(model, log_smearing=(actual - predicted) * logged)
