"""What a model's terms contribute: to each prediction, by level, and in the summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tandemfit._columns.schema import Encoded
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._families.power import Power
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Curves, Intercepts
from tandemfit._text import counted, format_number, format_percent, listing, quoted

_ROOTS = {2: "square", 3: "cube"}


def contributions(model: FittedModel, rows: Encoded) -> dict[str, Floats]:
    """Named parts (n, q) that sum to each row's prediction, on the scale of the link.

    Features are measured from their training means, so ``intercept`` is a typical row's prediction.
    """
    given, rows = rows, model.seen(rows)
    schema, terms, line = model.schema, model.terms, model.line_of(rows)
    layout, centre = schema.layout, feature_means(model)
    at_centre = model.coef[:, 0] + centre @ model.coef[:, 1:]
    overall = np.broadcast_to(at_centre[-1], (len(line), at_centre.shape[1]))
    named = {}
    for name, span in schema.encoder.spans.items():
        slopes = model.coef[:, 1:][:, span].take(line, axis=0)
        named[name] = np.einsum("nd,ndq->nq", rows.x[:, span] - centre[span], slopes)
    owner = [name for name, span in schema.encoder.spans.items() for _ in range(span.stop)[span]]
    for curves, index in terms.by_group(rows):
        for position, feature in enumerate(curves.basis.features):
            named[owner[feature]][index] += _profile(curves, position, rows.x[index, feature])
    # The curves are centred, and their mean is a part of the intercept.
    means = np.stack([*(curves.mean for curves in terms.curves)] or [0 * at_centre[0]])
    means = np.vstack([means, means.mean(axis=0)])
    group = rows.group if terms.curves else 0
    parts = {_free("intercept", layout.names): overall + means[-1]}
    if layout.task:
        parts[", ".join(layout.task)] = at_centre[line] - overall + means[group] - means[-1]
    if terms.intercepts is not None:
        each = terms.intercepts.of_rows(terms.intercepts.effects, rows.level)
        parts |= zip(layout.groupings, each, strict=True)
    parts |= named
    if rows.offset is not None and layout.exposure:
        own = parts.get(layout.exposure, 0)
        parts[layout.exposure] = own + rows.offset[:, None] + 0 * overall
    if power := model.automatic and model.automatic.power:
        # The parts add on the scale of a root. Each keeps its share of the way from the intercept.
        first, base = next(iter(parts)), power.back(overall + means[-1])
        slope = power.secant(base, model.centre(given))
        parts = {name: slope * part for name, part in parts.items()} | {first: base}
    if terms.curves or model.automatic:
        parts[_free("interactions", layout.names)] = model.centre(given) - sum(parts.values())
    if not model.family.squared_loss:
        # A prediction is a mean over what is uncertain; and classes' probabilities sum to 1.
        link = model.family.link(model.predict(given, [])[0])
        parts[_free("averaging", layout.names)] = link - sum(parts.values())
    return parts


def explained_columns(model: FittedModel, table: Any) -> dict[str, Floats]:
    """The parts as ``part-NAME``, or as ``part-TARGET-NAME`` among several targets or classes."""
    parts, labels = contributions(model, model.schema.encode(table)), model.schema.predictors
    prefixes = [f"part-{label}" for label in labels] if len(labels) > 1 else ["part"]
    return {
        f"{prefix}-{name}": own[:, j]
        for j, prefix in enumerate(prefixes)
        for name, own in parts.items()
    }


def feature_means(model: FittedModel) -> Floats:
    """(d,) as ``Scaling.centre`` has them, over the rows of the first fit."""
    d = model.schema.n_features
    sizes = np.array([part.errors.count.sum() for part in model.parts]) + 1e-9
    return sizes @ np.stack([part.first.scaling.centre[:d] for part in model.parts]) / sizes.sum()


def _free(name: str, taken: Sequence[str]) -> str:
    return _free(f"{name}_", taken) if name in taken else name


def _profile(curves: Curves, position: int, values: Floats) -> Floats:
    span = curves.basis.span(position)
    knots = curves.basis.knots[span]
    return np.column_stack([np.interp(values, knots, own) for own in curves.profile[span].T])


@dataclass(frozen=True)
class FeatureCurve:
    """A number's or a date's shared line and curve together, centred on the training rows."""

    name: str
    knots: Floats
    """In the feature's own units; for a date, years since 1970."""
    values: Floats
    deviations: Floats
    size: float
    """How far it strays from a straight line."""
    of_tasks: Floats
    """(knots, tasks) the ``values`` of those that were asked for."""


def feature_curves(
    model: FittedModel, group: int, target: int, tasks: Sequence[int] = ()
) -> list[FeatureCurve]:
    """Those of the features that have more than two values. ``tasks`` count within the group."""
    schema, curves, part = model.schema, model.terms.curves[group], model.parts[group]
    basis, found = curves.basis, []
    slopes = part.side_by_side(lambda v: v.scaling.to_user(v.rule.population))[1:, target]
    positions = {int(basis.features[position]): position for position in basis.ramps}
    for name in schema.layout.features:
        feature = schema.encoder.spans[name].start
        if feature not in positions or name in schema.encoder.tallies:
            continue
        span = basis.span(positions[feature])
        knots, curve = basis.knots[span], curves.profile[span, target]
        slope = slopes[feature]
        place = (knots - knots[0]) / (knots[-1] - knots[0])
        size = float(np.std(curve - np.polyval(np.polyfit(place, curve, 1), place)))
        centred, band = knots - part.first.scaling.centre[feature], curves.band[span, target]
        own = np.outer(centred, np.append(slope, part.coef[[*tasks], 1 + feature, target]))
        if curves.task_profile is not None:
            own[:, 1:] += curves.task_profile[span] @ curves.task_coef[[*tasks], :, target].T
        values = curve[:, None] + own
        if power := model.automatic and model.automatic.power:
            # As they move a prediction that lies at the target's mean.
            power = Power(power.root[[target]], power.unit[[target]])
            level = power.back(power.forward(power.unit) + values)
            share = np.gradient(basis.quantiles(positions[feature]))
            values = level - np.average(level, axis=0, weights=share)
            band = band * power.slope(level[:, 0])
        shown = model.automatic.taming.undo(feature, knots) if model.automatic else knots
        shown = np.exp(shown) if name in schema.layout.log_features else shown
        found.append(FeatureCurve(name, shown, values[:, 0], band, size, values[:, 1:]))
    return found


def intercepts_to_show(model: FittedModel) -> Intercepts | None:
    """In the target's units, as those of a fit to its root are not."""
    return (model.as_lines if model.automatic and model.automatic.power else model).terms.intercepts


def level_table(model: FittedModel) -> dict[str, Any]:
    """The columns of ``level_effects``."""
    schema, intercepts = model.schema, intercepts_to_show(model)
    if intercepts is None:
        raise TandemfitError(
            "The model has no random_intercepts, so it has no levels to list. The tasks' own "
            "intercepts are in coef_table."
        )
    levels = [labels.values for labels in schema.levels]
    if len({own.dtype for own in levels}) > 1:
        levels = [
            np.fromiter(own if own.dtype.kind == "M" else own.tolist(), object) for own in levels
        ]
    whole = not (intercepts.rows % 1).any()
    columns = {
        "column": np.repeat(np.array(schema.layout.groupings, object), intercepts.sizes)[:, None],
        "level": np.concatenate(levels)[:, None],
        "estimate": intercepts.effects,
        "std_error": intercepts.deviations,
        "rows": intercepts.rows.astype(np.int64 if whole else float)[:, None],
    }
    if intercepts.effects.shape[1] > 1:
        kind = "target" if schema.layout.classes is None else "class"
        columns = {kind: np.array(schema.predictors, object), **columns}
    shape = intercepts.effects.shape
    return {name: np.broadcast_to(values, shape).T.ravel() for name, values in columns.items()}


def level_variances(model: FittedModel) -> dict[str, Any]:
    """Each grouping's variance: a number, or one for each target."""
    intercepts = intercepts_to_show(model)
    if intercepts is None:
        return {}
    each = zip(model.schema.layout.groupings, intercepts.variances, strict=True)
    return {name: own.copy() if len(own) > 1 else float(own[0]) for name, own in each}


def term_sentences(model: FittedModel) -> list[str]:
    """For the summary."""
    layout, terms, sentences = model.schema.layout, model.terms, []
    if (intercepts := intercepts_to_show(model)) is not None:
        each = zip(layout.groupings, intercepts.sizes.tolist(), intercepts.variances, strict=True)
        told = (
            f"{quoted(name)} {', '.join(map(format_number, np.sqrt(own)))} ({counted(n, 'level')})"
            for name, n, own in each
        )
        sentences.append(f"Standard deviations of the random intercepts: {'; '.join(told)}.")
    if terms.curves:
        trees = [own for curves in terms.curves for own in curves.trees]
        share = sum(own.share for own in trees if own) / len(trees)
        added = f"Boosted trees have {format_percent(share, decimals=0)} of the weight."
        if not share:
            added = "Boosted trees add to them." if any(trees) else "Boosted trees did not help."
        sentences.append(f"Curves and interactions of {listing(layout.curved)}. {added}")
    if power := model.automatic and model.automatic.power:
        pairs = zip(model.schema.predictors, power.root, strict=True)
        roots = [f"the {_ROOTS[k]} root of {quoted(name)}" for name, k in pairs if k > 1]
        sentences.append(f"The curves are of {' and '.join(roots)}; predictions are still means.")
    if model.automatic and (shares := model.automatic.straight_share) is not None:
        weight = format_percent(float(shares[0].mean()), decimals=0)
        sentences.append(f"The linear fit, which coef_ describes, has a weight of {weight}.")
    elif model.automatic:
        sentences.append("The model is straight lines: curves and trees had nothing to add.")
    return sentences
