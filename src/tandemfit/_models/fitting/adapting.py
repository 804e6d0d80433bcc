"""Add tasks to a fitted model, whose shared part stays as it is."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import attrgetter

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.factoring import factorize
from tandemfit._engine.noise import own_noise
from tandemfit._engine.passes import RowSource, add_terms, gather, mapped
from tandemfit._engine.posterior import in_sample, squared_errors
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, sum_by
from tandemfit._errors import TandemfitError, TandemfitWarning, notify
from tandemfit._families.family import Family, offset_of
from tandemfit._models.fitted.automatic import Automatic
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.fitting.automatic import TamedSource, as_encoded
from tandemfit._models.fitting.held_out import summed_loss
from tandemfit._models.fitting.share_within import gathered, rows_by_group
from tandemfit._models.fitting.terms.design import sample_share
from tandemfit._models.fitting.terms.newcomers import placed, terms_with_room, with_newcomers
from tandemfit._models.fitting.terms.passes import Offsets, fold_statistics
from tandemfit._robust.outlier_tasks import TaskWeights, refine_weights
from tandemfit._solving.lines import FrozenSolver, LinePosterior
from tandemfit._solving.loop import MOST_SWEEPS, TOLERANCE, iterate
from tandemfit._solving.working import Beliefs, Linearised, start
from tandemfit._sources import Source
from tandemfit._text import counted, listing
from tandemfit._uncertainty.assessment import Assessment

_OUTWARDS = np.array([-1, 1])[:, None, None]


def adapt_model(
    model: FittedModel,
    source: Source,
    existing: str,
    prepare: Callable[[Lines, Schema, Ints], Lines],
    *,
    robust: bool,
) -> FittedModel:
    """``prepare`` sees lines once they have room for their new tasks, before those are fitted."""
    if model.straight is not None:
        with warnings.catch_warnings(action="ignore", category=TandemfitWarning):
            straight = adapt_model(
                model.straight, source.without_curves(), existing, prepare, robust=robust
            )
        model = replace(model, straight=straight)
    _check_roots(model, source)
    given, before, source = source, model, TamedSource.of(source, model.automatic)
    old, schema, new = model.schema, source.schema, source.statistics()
    place, keeps = old.index_in(schema).tasks, existing == "update"
    _check_newcomers(old, schema, new.count[place] > 0 if existing == "refuse" else None)
    if keeps and not model.family.squared_loss and (n := int(np.count_nonzero(new.count[place]))):
        notify(
            f"The update of {counted(n, 'task')} is approximate: their earlier rows are gone, so "
            "they keep the weights that the earlier fit gave them."
        )
    parts, terms = list(model.parts), terms_with_room(model, schema)
    members = Segments.of(schema.groups, 0).members()
    grown = [group for group, tasks in enumerate(members) if new.count[tasks].any()]
    for group, rows in zip(grown, rows_by_group(source, grown), strict=True):
        tasks, count = members[group], new.count[members[group]]
        part = _with_room(parts[group], np.searchsorted(tasks, place[model.members[group]]), tasks)
        part = replace(part, lines=tuple(prepare(lines, schema, tasks) for lines in part.lines))
        if rows is not None and part.weight_unit != 1:
            rows, count = mapped(rows, part.counted), count / part.weight_unit
        kept = (count > 0) & (part.count > 0) & keeps
        if terms and rows is not None:
            some = gather(rows, sample_share(source, count))
            terms = with_newcomers(terms, group, part, some, count, (count > 0) & ~kept)
        if part.family.squared_loss:
            if terms and rows:
                added = _left_by(terms, group, rows, tasks)
            else:
                added = new.take(tasks)
                added = added if part.weight_unit == 1 else added.reweighted(1 / part.weight_unit)
            parts[group] = _solved(part, added, kept, robust=robust)
        else:
            assert rows is not None
            rows = mapped(gathered(source, rows), Offsets.of(*terms.of_group(group)).added_to)
            parts[group] = _iterated(part, rows, count, kept)
    clustered = model.clustered and model.clustered.adapted(place, new.count > 0)
    model = replace(model, schema=schema, parts=tuple(parts), clustered=clustered, terms=terms)
    model = _with_errors_of_targets(_with_limits(model, given, place), given, before, keeps=keeps)
    if model.nonnegative is None:
        return model
    nonnegative = np.tile(model.nonnegative[-1], (schema.n_tasks + 1, 1))
    nonnegative[place] = model.nonnegative[:-1]
    nonnegative[:-1][new.count > 0] &= source.survey.target_range[0] >= 0
    return replace(model, nonnegative=nonnegative)


def _check_roots(model: FittedModel, source: Source) -> None:
    power = model.automatic and model.automatic.power
    if power and (negative := (power.root > 1) & (source.survey.target_range[0] < 0)).any():
        names = listing(compress(model.schema.predictors, negative))
        raise TandemfitError(
            f"These rows have negative values of {names}. The training rows had none, and the "
            "model is fitted to a root. Correct the values, or fit a model that includes the rows."
        )


def _with_limits(model: FittedModel, source: Source, place: Ints) -> FittedModel:
    """A task is not held to a limit that its own rows pass. Old task t is now at ``place[t]``."""
    if (automatic := model.automatic) is None or model.family.takes_labels:
        return model
    n_tasks, usual = source.schema.n_tasks, replace(automatic, task_limits=None)
    limits = np.full((2, n_tasks + 1, automatic.support.shape[1]), np.nan)
    if automatic.task_limits is not None:
        limits[:, place] = automatic.task_limits[:, :-1]
    far, impossible = source.reduce(partial(_rows_beyond, usual, n_tasks + 1), add_terms)
    free = np.where(impossible, _OUTWARDS * np.inf, automatic.support[:, None])
    limits = np.where((far > 0) & ~np.isinf(limits), free, limits)
    if np.isnan(limits).all():
        return model
    return replace(model, automatic=replace(automatic, task_limits=limits))


def _rows_beyond(automatic: Automatic, n_tasks: int, rows: Rows) -> tuple[Floats, ...]:
    """(2, T, K) the rows below and above the limits; and the same for the support."""
    y = rows.y / np.exp(offset_of(rows))
    return tuple(
        np.stack([sum_by(rows.task, 1.0 * side, n_tasks) for side in _OUTWARDS * (y - ends) > 0])
        for ends in (automatic.limits(rows.x, rows.task), automatic.support[:, None])
    )


def _with_errors_of_targets(
    model: FittedModel, source: Source, before: FittedModel, *, keeps: bool
) -> FittedModel:
    """The lines of a fit to roots give the errors of those, which are not the targets'."""
    if not (model.automatic and model.automatic.power):
        return model
    place, new = before.schema.index_in(model.schema).tasks, source.statistics().count
    move = partial(placed, place=place, size=len(new))
    known, means = keeps * move(before.count)[:, None], []
    seen, expected = source.reduce(partial(_squared_errors, model), add_terms)
    for name, added in ("train", seen), ("test", np.maximum(seen, expected)):
        old = move(before.by_task(attrgetter(name)))
        means.append(_mix(new > 0, old, (known * old + added) / (known + new[:, None] + 1e-300)))
    each = zip(model.parts, model.members, strict=True)
    parts = (replace(part, train=means[0][tasks], test=means[1][tasks]) for part, tasks in each)
    return replace(model, parts=tuple(parts))


def _squared_errors(model: FittedModel, rows: Rows) -> tuple[Floats, ...]:
    """(T, K) summed over these rows, and as expected of new ones like them."""
    belief = model.belief(as_encoded(model, rows, new=False))
    each = np.square(rows.y - belief.mean), belief.variance
    return tuple(sum_by(rows.task, own, model.schema.n_tasks, rows.repeats) for own in each)


def _check_newcomers(old: Schema, grown: Schema, repeated: Bools | None) -> None:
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


def _with_room(part: GroupFit, place: Ints, tasks: Ints) -> GroupFit:
    """With task t moved to ``place[t]``, among new tasks that have no rows yet."""
    move = partial(placed, place=place, size=len(tasks))

    def moved(lines: Lines) -> Lines:
        weights, prior = lines.weights, lines.reference.prior.among(place, len(tasks))
        return replace(
            lines,
            statistics=lines.statistics.expand(place, len(tasks)),
            weights=TaskWeights(move(weights.weight, fill=1), move(weights.freedom), weights.power),
            reference=replace(lines.reference, prior=prior),
            coef=move(lines.coef),
            noise=move(lines.noise, fill=1),
            scored=move(lines.scored),
        )

    return replace(
        part,
        lines=tuple(map(moved, part.lines)),
        errors=Assessment(*map(move, vars(part.errors).values())),
        outlier_rows=move(part.outlier_rows),
        train=move(part.train),
        test=move(part.test),
    )


def _left_by(terms: Terms, group: int, rows: RowSource, tasks: Ints) -> Statistics:
    left = mapped(rows, Offsets.of(*terms.of_group(group)).left_of)
    return fold_statistics(left, len(tasks), 0)[0]


def _solved(part: GroupFit, new: Statistics, kept: Bools, *, robust: bool) -> GroupFit:
    """Under squared loss, which weighs a task by its noise. The ``kept`` keep their old rows."""
    lines, touched = part.first, new.count > 0
    statistics = merge([lines.statistics.only(kept), new])
    plain = factorize(statistics, lines.scaling)
    frozen = replace(lines.reference, shared=lines.reference.shared.frozen())
    weights = replace(TaskWeights.equal(len(touched)), power=lines.weights.power)
    if robust:
        weights, _ = refine_weights(plain, weights, lambda _: frozen, len(kept), lines.noise_prior)
    factors = weights.apply(plain)
    coef, fit = lines.rule.transfer(factors), in_sample(factors, frozen)
    noise, mix = lines.noise_prior.shrink(*own_noise(fit, weights.weight)), partial(_mix, touched)
    weights = replace(
        weights,
        weight=mix(lines.weights.weight, weights.weight),
        freedom=mix(lines.weights.freedom, weights.freedom),
    )
    lines = replace(lines, weights=weights, noise=mix(lines.noise, noise))
    train = squared_errors(plain, coef) / np.where(touched, statistics.weight, 1)[:, None]
    test = noise * fit.inflation[:, None]
    return _refitted(replace(part, lines=(lines,)), [(statistics, coef)], kept, train, test)


def _iterated(part: GroupFit, rows: RowSource, count: Floats, kept: Bools) -> GroupFit:
    """The loop of a fit, with the shared part frozen. The tasks ``count`` (T,) new rows."""
    before, family = [], part.family
    for lines in part.lines:
        earlier = lines.statistics.only(kept)
        frozen = replace(lines.reference, shared=lines.reference.shared.frozen())
        before.append(LinePosterior.of(earlier, factorize(earlier, lines.scaling), frozen))
    working = start(rows, Linearised(family, before, seen=False))
    fit = iterate(working, family, FrozenSolver(before), TOLERANCE / 10, MOST_SWEEPS)
    score = partial(_losses, family, working.beliefs(fit.latents), len(count))
    means = []
    for old, added in zip((part.train, part.test), working.reduce(score, add_terms), strict=True):
        known = (part.count * kept)[:, None] * ~np.isnan(old)
        means.append((known * np.nan_to_num(old) + added) / (known + count[:, None] + 1e-300))
    return _refitted(part, [(own.statistics, own.coef) for own in fit.latents], kept, *means)


def _losses(family: Family, beliefs: Beliefs, n_tasks: int, rows: Rows) -> tuple[Floats, ...]:
    return tuple(summed_loss(family, rows, belief, n_tasks) for belief in beliefs(rows))


def _refitted(
    part: GroupFit, fits: list[tuple[Statistics, Floats]], kept: Bools, train: Floats, test: Floats
) -> GroupFit:
    """With the statistics and scaled coefficients of the tasks that have rows in the ``fits``."""
    touched = fits[0][0].count > 0
    mix = partial(_mix, touched)
    lines = tuple(
        replace(
            old,
            statistics=merge([old.statistics.only(~touched), statistics]),
            coef=mix(old.coef, old.scaling.to_user(coef)),
            scored=old.scored & ~touched,
        )
        for old, (statistics, coef) in zip(part.lines, fits, strict=True)
    )
    return replace(
        part,
        lines=lines,
        outlier_rows=_mix(touched & ~kept, part.outlier_rows, 0),
        train=mix(part.train, train),
        test=mix(part.test, test),
        errors=Assessment(*(mix(values, 0) for values in vars(part.errors).values())),
    )


def _mix(touched: Bools, old: Floats, new: Floats | float) -> Floats:
    return np.where(touched.reshape(-1, *[1] * (old.ndim - 1)), new, old)
