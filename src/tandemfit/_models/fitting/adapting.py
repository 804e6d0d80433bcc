"""Add tasks to a fitted model, whose shared part stays as it is."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.factoring import factorize
from tandemfit._engine.noise import own_noise
from tandemfit._engine.posterior import in_sample, squared_errors
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._errors import TandemfitError
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.assessing import expected_error
from tandemfit._models.fitting.term_adapting import adapt_terms, statistics_less_terms
from tandemfit._robust.odd_tasks import TaskWeights, refine_weights
from tandemfit._sources import Source
from tandemfit._text import counted, listing
from tandemfit._uncertainty.assessment import Assessment


def adapt_model(
    model: FittedModel,
    source: Source,
    existing: str,
    prepare: Callable[[GroupFit, Schema, Ints], GroupFit],
    *,
    robust: bool,
) -> FittedModel:
    """``prepare`` sees each part once it has room for its new tasks, and before they are fitted."""
    old, schema, new = model.schema, source.schema, source.statistics()
    place = old.index_in(schema).tasks
    check_newcomers(old, schema, new.count[place] > 0 if existing == "refuse" else None)
    if model.terms:
        model = replace(model, terms=adapt_terms(model, source, keep_old_rows=existing == "update"))
        new = statistics_less_terms(source, model.terms)
    parts = []
    for part, before, tasks in zip(
        model.parts, model.members, Segments.of(schema.groups, 0).members(), strict=True
    ):
        if new.count[tasks].any():
            part = with_room(part, np.searchsorted(tasks, place[before]), len(tasks))
            part = _refitted(
                prepare(part, schema, tasks),
                new.take(tasks),
                keep_old_rows=existing == "update",
                robust=robust,
            )
        parts.append(part)
    clustered = model.clustered and model.clustered.adapted(place, new.count > 0)
    model = replace(model, schema=schema, parts=tuple(parts), clustered=clustered)
    if model.nonnegative is None:
        return model
    nonnegative = np.tile(model.nonnegative[-1], (schema.n_tasks + 1, 1))
    nonnegative[place] = model.nonnegative[:-1]
    nonnegative[:-1][new.count > 0] &= source.survey.target_range[0] >= 0
    return replace(model, nonnegative=nonnegative)


def check_newcomers(old: Schema, grown: Schema, repeated: Bools | None) -> None:
    if repeated is not None and repeated.any():
        labels = old.tasks.values[repeated].tolist()
        raise TandemfitError(
            f"The model already has {counted(len(labels), 'task')} of these rows "
            f"({listing(labels)}). Set existing='update' to add the rows to them, or "
            "existing='replace' to refit them from the new rows alone."
        )
    if grown.n_groups > old.n_groups:
        unknown = grown.group_labels.values[grown.group_labels.index_in(old.group_labels) < 0]
        raise TandemfitError(
            f"The model has nothing to share with the group {listing(unknown.tolist())}, which it "
            "has not seen. Fit a model that includes those rows."
        )


def with_room(part: GroupFit, place: Ints, n_tasks: int) -> GroupFit:
    """The part with task t moved to ``place[t]``, among new tasks that have no rows yet."""

    def spread(values: Floats, fill: float = 0.0) -> Floats:
        result = np.full((n_tasks, *values.shape[1:]), fill)
        result[place] = values
        return result

    errors = part.errors
    reference = replace(part.reference, prior=part.reference.prior.among(place, n_tasks))
    return replace(
        part,
        statistics=part.statistics.expand(place, n_tasks),
        weights=TaskWeights(
            spread(part.weights.weight, 1.0), spread(part.weights.freedom), part.weights.power
        ),
        rule=reference if part.rule is part.reference else part.rule,
        reference=reference,
        errors=Assessment(*map(spread, (errors.count, errors.squares, errors.covariance))),
        wild=spread(part.wild),
        coef=spread(part.coef),
        noise=spread(part.noise),
        train=spread(part.train),
        test=spread(part.test),
    )


def _refitted(part: GroupFit, new: Statistics, *, keep_old_rows: bool, robust: bool) -> GroupFit:
    """Refit the tasks that have ``new`` rows. The shared part and all other tasks stay."""
    touched = new.count > 0
    old = part.statistics if keep_old_rows else part.statistics.only(~touched)
    statistics = merge([old, new])
    plain = factorize(statistics.only(touched), part.scaling)
    frozen = replace(part.reference, shared=part.reference.shared.frozen())
    weights = replace(TaskWeights.equal(len(touched)), power=part.weights.power)
    if robust:
        weights, _ = refine_weights(
            plain, weights, lambda _: frozen, len(touched), part.noise_prior
        )
    factors = weights.apply(plain)
    coef, fit = part.rule.transfer(factors), in_sample(factors, frozen)
    noise = part.noise_prior.shrink(*own_noise(fit, weights.weight))
    train = squared_errors(plain, coef) / np.where(touched, statistics.weight, 1)[:, None]

    def mix(kept: Floats, fresh: Floats | float) -> Floats:
        return np.where(touched.reshape(-1, *[1] * (kept.ndim - 1)), fresh, kept)

    errors = part.errors
    return replace(
        part,
        statistics=statistics,
        weights=TaskWeights(
            mix(part.weights.weight, weights.weight),
            mix(part.weights.freedom, weights.freedom),
            weights.power,
        ),
        wild=part.wild if keep_old_rows else mix(part.wild, 0),
        coef=mix(part.coef, part.scaling.to_user(coef)),
        noise=mix(part.noise, noise),
        train=mix(part.train, train),
        test=mix(part.test, expected_error(noise, fit)),
        errors=Assessment(*(mix(v, 0) for v in (errors.count, errors.squares, errors.covariance))),
    )
