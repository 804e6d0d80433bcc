"""Notice when straight lines leave plain curvature in the residuals."""

from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.passes import SAMPLE_ROWS, gather
from tandemfit._engine.posterior import linear_prediction
from tandemfit._engine.statistics import sum_by
from tandemfit._errors import notify
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.model import FittedModel
from tandemfit._sources.source import Source
from tandemfit._text import format_percent, quoted

_ROWS, _FEWEST_ROWS, _FEATURES = 2000, 100, 200
_BINS = 8
_PAIRED = 8
"""Products are tried among so many features, those with the largest effects."""
_PLAIN = 0.1
"""The share of the squared error that one feature's curve, or one product, must explain."""
_BEYOND_CHANCE = 60.0
"""In χ²: chance exceeds it once in a thousand million, which leaves room for uneven noise."""


def suggest_curves(model: FittedModel, source: Source) -> None:
    if not model.schema.layout.curved and (found := plain_curvature(model, source)):
        notify(
            f"{found[0]} would explain about {format_percent(found[1], decimals=0)} of the squared "
            "error that the lines leave. Fit with curves=True (--curves in commands)."
        )


def plain_curvature(model: FittedModel, source: Source) -> tuple[str, float] | None:
    """The curve or interaction that explains most of the lines' squared error, and its share."""
    schema = model.schema
    names = schema.layout.of_kind("number")[:_FEATURES]
    if not source.has_rows or not names or source.n_rows < _FEWEST_ROWS:
        return None
    sample = source.thinned(_ROWS if source.in_memory else SAMPLE_ROWS)
    rows = gather(sample, _ROWS / sample.n_rows)
    family, fitted = model.family, linear_prediction(rows.x, rows.task, model.coef)
    if model.terms.intercepts is not None:
        fitted += model.terms.intercepts.predict(rows.level)
    actual = family.actual(rows.y)
    errors: Floats = actual - family.predicted(rows, Normal(fitted, np.zeros_like(fitted)))
    columns = [schema.encoder.spans[name].start for name in names]
    x, share = rows.x[:, columns], rows.repeats / rows.repeats.sum()
    if (errors.std(axis=0) < 1e-6 * actual.std(axis=0)).all():
        return None
    # Wild values must neither hide a curve nor pass for one.
    standard = partial(tamed, share=share)
    errors, scaled = standard(errors), standard(x)
    found = {}
    for name, values in zip(names, scaled.T, strict=True):
        band = np.clip((values + 2) * (_BINS / 4), 0, _BINS - 1).astype(np.intp)
        mass = np.bincount(band, share, _BINS)
        straight = np.square(share * values @ errors)
        curved = (np.square(sum_by(band, errors, _BINS, share)) / (mass + 1e-300)[:, None]).sum(
            axis=0
        )
        found[f"A curve in {quoted(name)}"] = float((curved - straight).max())
    effect = np.abs(model.coef[-1, 1:][columns]).max(axis=1) * x.std(axis=0)
    top = np.argsort(-effect, kind="stable")[:_PAIRED]
    first, second = (top[i] for i in np.triu_indices(len(top), 1))
    explained = np.square(standard(scaled[:, first] * scaled[:, second]).T * share @ errors)
    for a, b, own in zip(first, second, explained.max(axis=1), strict=True):
        found.setdefault(f"An interaction of {quoted(names[a])} and {quoted(names[b])}", float(own))
    what = max(found, key=found.__getitem__)
    is_plain = found[what] > max(_PLAIN, _BEYOND_CHANCE * (share @ share))
    return (what, found[what]) if is_plain else None


def tamed(values: Floats, share: Floats) -> Floats:
    """The columns (n, k) with their outer hundredths drawn in, and then standardised."""
    outer = len(values) // 100
    values = values.clip(*np.sort(values, axis=0)[[outer, -1 - outer]])
    values -= share @ values
    spread = np.sqrt(share @ np.square(values))
    return values / np.where(spread > 0, spread, np.inf)
