"""A model as it is saved by default: with summaries and results in place of its statistics."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._engine.reduced import Shared
from tandemfit._engine.solver import Solution
from tandemfit._errors import TandemfitWarning, notify
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.rules import Blend, Rule
from tandemfit._models.fitted.summaries import Pilot
from tandemfit._models.fitting.findings import findings_of
from tandemfit._models.results.ridges import MOST_GROUPS, Ridges
from tandemfit._models.results.sharing import sharing_of
from tandemfit._uncertainty.row_variance import FEWEST_ROWS

TaskResults = Callable[[Lines], dict[str, Floats]]


def without_data(
    model: FittedModel, results: TaskResults, *, tuned: bool, is_ridge: bool
) -> FittedModel:
    """``tuned`` is as for ``findings_of``, and ``is_ridge`` as for ``Ridges``."""
    if model.exact:
        model = _as_fitted_today(model)
    if not model.has_data:
        return model
    pilots: list[Pilot | None] = [None] * len(model.parts)
    findings = sharing = straight = None
    if model.straight is not None:
        straight = without_data(model.straight, results, tuned=tuned, is_ridge=is_ridge)
    else:
        findings = findings_of(model, tuned=tuned)
        findings = findings if model.clustered else replace(findings, of_reference=None)
    if straight is None and model.family.squared_loss:
        # What the theory's ridges have to say is no news of this model.
        with warnings.catch_warnings(action="ignore", category=TandemfitWarning), one_blas_thread():
            ridges = Ridges(model, is_ridge)
            sharing = sharing_of(ridges)
            pilots = [*ridges.kept_pilots()] if len(pilots) <= MOST_GROUPS else pilots

    def forgetting(lines: Lines) -> Lines:
        rules = _frozen(lines.reference), lines.other_rule and _frozen(lines.other_rule)
        kept = results(lines)
        return lines.without_statistics(reference=rules[0], other_rule=rules[1], task_results=kept)

    parts = tuple(
        replace(part, lines=tuple(map(forgetting, part.lines)), pilot=pilot)
        for part, pilot in zip(model.outlined, pilots, strict=True)
    )
    return replace(model, parts=parts, straight=straight, findings=findings, sharing=sharing)


def _frozen(rule: Rule) -> Rule:
    """Without the shared part's errors, whose inverse is a sum of cross-products."""
    if isinstance(rule, Blend):
        return Blend(rule.weights, {k: _frozen(v) for k, v in rule.rules.items()}, rule.population)
    if isinstance(rule, Solution):
        own = rule.shared
        return Solution(rule.prior, Shared(own.coef, own.spread[:, :0], own.variance, own.noise))
    return rule


def _as_fitted_today(model: FittedModel) -> FittedModel:
    """Formats 1 and 2 have rows as the kernel's centres, and means and ranges of single values."""
    notify(
        "This model is from an earlier release, and its training rows are now left out, so "
        "intervals and some predictions move slightly. keep_data=True (--keep-data) keeps both."
    )
    schema = model.schema
    if schema.means is not None:
        rests = np.tile(model.count[:, None], schema.n_features)
        scatter = model.by_task(lambda part: part.first.statistics.scatter())
        for name, n_missing in schema.n_missing.items():
            # How many values a task had is not known. With one, the filled feature is constant.
            span = schema.encoder.spans[name]
            varies = (scatter[:, span] > 1e-20 * np.square(schema.means[:-1, span])).max(axis=1)
            rests[:, span] *= varies[:, None] * (1 - n_missing / model.count.sum())
        means = np.where(rests >= FEWEST_ROWS, schema.means[:-1], schema.means[-1])
        schema = replace(schema, means=np.vstack([means, schema.means[-1]]))
    if (ranges := schema.task_ranges) is not None:
        # Where `adapt` widened a task's range, it becomes the whole model's.
        whole = np.array([*schema.ranges.values()]).T
        schema = replace(schema, task_ranges=np.where(ranges == ranges[-1], ranges, whole))
    curves = tuple(replace(own, basis=own.basis.with_drawn_centres()) for own in model.terms.curves)
    return replace(model, schema=schema, terms=replace(model.terms, curves=curves), exact=False)
