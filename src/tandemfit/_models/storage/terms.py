"""The layout of random intercepts, curves and trees in a model file: numbers, and nothing else."""

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._models.fitted.terms import Curves, Intercepts, Terms
from tandemfit._terms.basis import Basis
from tandemfit._terms.forest import Forest, Trees


def write_terms(terms: Terms) -> dict[str, Section]:
    sections = {f"curves{group}": _write_curves(own) for group, own in enumerate(terms.curves)}
    if (intercepts := terms.intercepts) is not None:
        sections["intercepts"] = (
            {},
            {
                "effects": intercepts.effects,
                "deviations": intercepts.deviations,
                "rows": intercepts.rows,
                "variances": intercepts.variances,
                "noise": intercepts.noise,
            },
        )
    if terms.line_doubt is not None:
        sections["lines"] = {}, {"added_variance": terms.line_doubt}
    return sections


def read_terms(file: ModelFile, schema: Schema, q: int) -> Terms:
    """For a model with ``q`` linear predictors."""
    sizes = np.bincount(schema.groups).tolist() if schema.layout.curved else []
    curves = [_read_curves(file.section(f"curves{g}"), schema, n, q) for g, n in enumerate(sizes)]
    shape = schema.n_groups, schema.n_features + 1, q
    doubt = (
        file.section("lines").numbers("added_variance", *shape, low=0)
        if "lines" in file.header
        else None
    )
    if not schema.levels:
        return Terms(None, tuple(curves), doubt)
    file, counts = file.section("intercepts"), np.array([*map(len, schema.levels)])
    n = int(counts.sum())
    intercepts = Intercepts(
        counts,
        file.numbers("effects", n, q),
        file.numbers("deviations", n, q, low=0),
        file.numbers("rows", n, low=0),
        file.numbers("variances", len(counts), q, low=0),
        file.numbers("noise", q, low=0),
    )
    return Terms(intercepts, tuple(curves), doubt)


def _write_curves(curves: Curves) -> Section:
    basis = curves.basis
    trees = {f"trees{j}": _write_trees(own) for j, own in enumerate(curves.trees) if own}
    header, arrays = nest(trees, trees_see_prediction=curves.trees_see_prediction)
    return header, arrays | {
        "features": basis.features.astype(np.int64),
        "knot_starts": basis.starts.astype(np.int64),
        "knots": basis.knots,
        "ranks": basis.ranks,
        "centres": basis.centres,
        "mixing": basis.mixing,
        "own_mixing": basis.own_mixing,
        "own_mean": basis.own_mean,
        "coef": curves.coef,
        "own_coef": curves.own,
        "own_variance": curves.own_variance,
        "new_task_variance": curves.doubt,
        "profile": curves.profile,
        "mean": curves.mean,
        "band": curves.band,
        "line": curves.line,
        "rows": curves.rows,
    }


def _read_curves(file: ModelFile, schema: Schema, n_tasks: int, q: int) -> Curves:
    d, knots = schema.n_features, file.numbers("knots", None)
    features = file.codes("features", d)
    starts = file.codes("knot_starts", len(knots) + 1, len(features) + 1)
    ordered = starts[0] == 0 and starts[-1] == len(knots) and (np.diff(starts) > 0).all()
    if not ordered or any((np.diff(own) <= 0).any() for own in np.split(knots, starts)):
        raise file.damaged("the knots of its curves are out of order")
    centres, own_mean = file.numbers("centres", None, len(features)), file.numbers("own_mean", None)
    basis = Basis(
        features,
        starts,
        knots,
        file.numbers("ranks", len(knots)),
        centres,
        file.numbers("mixing", len(centres) + len(features), None),
        file.numbers("own_mixing", len(centres) + len(features), len(own_mean)),
        own_mean,
    )
    full = file.value("trees_see_prediction", bool)
    width = len(features) if len(features) < d else d + 2 + len(schema.levels) + full
    return Curves(
        basis=basis,
        coef=file.numbers("coef", basis.width, q),
        own=file.numbers("own_coef", n_tasks, basis.n_own, q),
        own_variance=file.numbers("own_variance", basis.n_own, q, low=0),
        doubt=file.numbers("new_task_variance", q, low=0),
        profile=file.numbers("profile", len(knots), q),
        mean=file.numbers("mean", q),
        band=file.numbers("band", len(knots), q, low=0),
        line=file.numbers("line", d + 1, q),
        rows=file.numbers("rows", n_tasks, low=0),
        trees=tuple(
            _read_trees(file.section(f"trees{j}"), width) if f"trees{j}" in file.header else None
            for j in range(q)
        ),
        trees_see_prediction=full,
    )


def _write_trees(trees: Trees) -> Section:
    forest = trees.forest
    return {"share": trees.share, "low": trees.low, "high": trees.high}, {
        "roots": forest.roots.astype(np.int32),
        "left": forest.left.astype(np.int32),
        "feature": forest.feature.astype(np.int32),
        "value": forest.value,
    }


def _read_trees(file: ModelFile, n_features: int) -> Trees:
    value = file.numbers("value", None)
    left, roots = (
        file.array("left", value.shape, kinds="i").astype(np.intp),
        file.codes("roots", len(value)),
    )
    splits = np.flatnonzero(left >= 0)
    # Each node is reached once, and from an earlier one.
    reached = np.sort(np.concatenate([roots, left[splits], left[splits] + 1]))
    if (left[splits] <= splits).any() or not np.array_equal(reached, np.arange(len(value))):
        raise file.damaged("its trees are not trees")
    forest = Forest(roots, left, file.codes("feature", n_features, len(value)), value)
    return Trees(forest, *(file.value(key, float) for key in ("share", "low", "high")))
