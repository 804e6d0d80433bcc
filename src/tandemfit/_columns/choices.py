"""From a survey to a schema: the choices about columns, each with its notice."""

from dataclasses import replace

import numpy as np

from tandemfit._columns.automatic import clock_of, settle
from tandemfit._columns.batch import Batch, missing_value
from tandemfit._columns.disguises import report_day_numbers
from tandemfit._columns.encoding import Encoder
from tandemfit._columns.labels import BLANK, Labels
from tandemfit._columns.layout import Layout
from tandemfit._columns.look_alikes import report_look_alikes
from tandemfit._columns.missing_codes import Fringe, report_codes
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._columns.survey import Survey
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.statistics import sum_by
from tandemfit._errors import TandemfitError, notify
from tandemfit._limits import MAX_CATEGORIES, MAX_FEATURES, MAX_INFERRED_LEVELS, require_at_most
from tandemfit._notices import gathers_notices, notify_of
from tandemfit._text import counted, listing, quoted

# With fewer rows than this, all-different values say little about a column.
_ROWS_TO_JUDGE = 30
_TASKS_TO_JUDGE = 5
_PLAIN_SKEWNESS = 1.5
_COUNT_SKEWNESS = 0.4
"""That of a Poisson count of mean 6, which is seldom zero any more."""
_VALUES_PER_BLOCK = 2**20
_FEWEST_VALUES = 10
"""A task's own mean or range is kept only if it rests on so many: a model holds no single value."""


@gathers_notices
def learn_schema(layout: Layout, roles: Roles, survey: Survey) -> Schema:
    """The schema of a first fit, still without the means that imputing needs."""
    require_rows(layout, survey)
    layout = usable_layout(layout, survey, roles.missing)
    _report_left_out(layout)
    _require_levels(layout, survey)
    if roles.is_automatic:
        layout, survey = settle(layout, survey)
    _suggest_random_intercepts(layout, survey)
    _report_holes(layout, survey)
    _report_look_alikes(layout, survey)
    report_day_numbers(layout, survey)
    report_codes({name: own for name, own in survey.fringes.items() if name not in layout.left_out})
    if layout.family.squared_loss:
        _suggest_gamma(layout, survey)
        _suggest_family(layout, survey)
    encoder = _encoder(layout, survey)
    return Schema(
        roles,
        encoder,
        *_tasks_and_groups(layout, survey.members),
        ranges={name: span for name, span in survey.ranges.items() if name in layout.features},
        n_missing={name: n for name, (n, _) in survey.holes.items() if name in layout.features},
        n_incomplete=survey.n_incomplete,
        levels=survey.levels,
        clock=clock_of(encoder, survey) if roles.is_automatic else None,
        mean_exposure=_mean_exposure(survey) if roles.missing == "impute" else None,
    )


def usable_layout(layout: Layout, survey: Survey, missing: str) -> Layout:
    """The layout without ids, free text and empty columns. Missing values are refused here."""
    reasons = {name: why for name in layout.features if (why := _useless(layout, survey, name))}
    if missing == "error":
        reasons = {name: why for name, why in reasons.items() if why != "empty"}
    layout = layout.without(reasons)
    _refuse_holes(layout, survey, missing)
    return layout


def grow_schema(schema: Schema, survey: Survey) -> Schema:
    """Add the tasks of further rows, whose ranges widen. The features stay as they are.

    New tasks get the overall mean for imputing, until ``with_means`` gives them their own.
    """
    layout = schema.layout
    _refuse_holes(layout, survey, schema.roles.missing)
    _report_holes(layout, survey)
    before = {name: [Fringe(*span)] for name, span in schema.ranges.items()}
    report_codes({n: Fringe.merge([own, *before.get(n, ())]) for n, own in survey.fringes.items()})
    members = Labels.union([schema.members, survey.members])
    holes = {name: count for name, (count, _) in survey.holes.items()}
    grown = Schema(
        schema.roles,
        schema.encoder,
        *_tasks_and_groups(layout, members),
        ranges={
            name: (min(low, survey.ranges[name][0]), max(high, survey.ranges[name][1]))
            for name, (low, high) in schema.ranges.items()
        },
        n_missing={
            name: count
            for name in layout.features
            if (count := schema.n_missing.get(name, 0) + holes.get(name, 0))
        },
        n_incomplete=schema.n_incomplete + survey.n_incomplete,
        levels=tuple(map(Labels.union, zip(schema.levels, survey.levels, strict=True))),
        clock=schema.clock,
        mean_exposure=schema.mean_exposure,
    )
    grown = replace(grown, task_ranges=_task_ranges(schema, grown, survey))
    if schema.means is None:
        return grown
    means = np.tile(schema.means[-1], (grown.n_tasks + 1, 1))
    means[schema.tasks.index_in(grown.tasks)] = schema.means[:-1]
    return replace(grown, means=means)


def _task_ranges(schema: Schema, grown: Schema, survey: Survey) -> Floats | None:
    """Only the tasks of the further rows get wider ranges, or the others' clipping would change."""
    if schema.task_ranges is None and grown.ranges == schema.ranges:
        return None
    before = schema.task_ranges
    if before is None:
        before = np.tile(np.array([*schema.ranges.values()]).T, (schema.n_tasks + 1, 1, 1))
    ranges = np.tile(before[-1], (grown.n_tasks + 1, 1, 1))
    ranges[schema.tasks.index_in(grown.tasks)] = before[:-1]
    own = grown.tasks.locate(survey.members.factors[: len(grown.layout.task)], len(survey.members))
    low, high = np.array([survey.ranges[name] for name in schema.ranges]).T
    holes = np.array([survey.holes[n].number if n in survey.holes else 0 for n in schema.ranges])
    few = survey.n_rows - holes < _FEWEST_VALUES
    # The ends of a few values are two of them, so those that reach out take the overall ends.
    (first_low, first_high), (least, most) = before[-1], np.array([*grown.ranges.values()]).T
    low = np.where(few & (low < first_low), least, low)
    high = np.where(few & (high > first_high), most, high)
    ranges[own, 0], ranges[own, 1] = np.fmin(ranges[own, 0], low), np.fmax(ranges[own, 1], high)
    return ranges


def require_rows(layout: Layout, survey: Survey) -> None:
    if survey.n_incomplete and not survey.n_rows:
        names = listing([*layout.membership, *layout.targets], last="or")
        raise TandemfitError(
            f"Every row lacks a task or a target, so there is nothing to fit. Is {names} empty?"
        )
    if not survey.n_rows:
        raise TandemfitError(
            "There is nothing to fit: the data has 0 samples, or every sample weight is zero."
        )


def feature_sums(schema: Schema, batch: Batch) -> Floats:
    """(2, T, d) for each task and feature: the weighted sum of the values, and their weight."""
    totals = np.zeros((2, schema.n_tasks, schema.n_features))
    step = max(_VALUES_PER_BLOCK // max(schema.n_features, 1), schema.n_tasks)
    for start in range(0, len(batch), step):
        block = batch.take(slice(start, start + step))
        x, task = schema.encoder.features(block.columns), schema.task_codes(block.columns)
        present = ~np.isnan(x) if schema.n_missing else np.ones((len(x), 1))
        values = np.where(present, x, 0) if schema.n_missing else x
        totals[0] += sum_by(task, values, schema.n_tasks, block.count)
        totals[1] += sum_by(task, present.astype(np.float64), schema.n_tasks, block.count)
    return totals


def with_means(schema: Schema, totals: Floats, keep: Ints | None = None) -> Schema:
    """Set the means for imputing from ``feature_sums``.

    With ``keep``, those tasks' means and the overall mean stay as they are.
    """
    sums, weights = totals
    known = weights > _FEWEST_VALUES - 1e-6  # a stream's weights are products, and so rounded
    if keep is None or schema.means is None:
        means = np.tile(sums.sum(axis=0) / weights.sum(axis=0), (schema.n_tasks + 1, 1))
    else:
        means = schema.means.copy()
        known[keep] = False
    np.divide(sums, weights, out=means[:-1], where=known)
    return replace(schema, means=means)


def _mean_exposure(survey: Survey) -> float | None:
    mean = survey.exposure / (survey.mean_weight * survey.n_rows or np.inf)
    return mean if mean > 0 else None


def _useless(layout: Layout, survey: Survey, name: str) -> str | None:
    """Why a feature should be left out, if it should."""
    if name in survey.holes and survey.holes[name].number == survey.n_rows:
        return "empty"
    enough = survey.n_rows >= _ROWS_TO_JUDGE
    if layout.features[name] != "category":
        return (
            "an id, different in nearly every row"
            if enough and survey.nearly_unique(name)
            else None
        )
    tally = survey.tallies[name]
    if name in layout.blanks and tally and tally.labels.values.tolist() == [BLANK]:
        return "empty"
    if name in layout.declared:
        return None
    limit = MAX_INFERRED_LEVELS if name in layout.inferred else MAX_CATEGORIES
    if tally is None or len(tally.labels) > limit:
        return (
            f"ids or free text, with over {limit:,} different values (random_intercepts takes any "
            "number of labels)"
        )
    if name in survey.aliases and len(survey.members) >= _TASKS_TO_JUDGE:
        return "another name for the task"
    if enough and len(tally.labels) > 0.8 * survey.n_rows:
        return "ids or free text, different in nearly every row (categorical keeps a column)"
    return None


def _encoder(layout: Layout, survey: Survey) -> Encoder:
    tallies = {}
    for name in layout.of_kind("category"):
        if (tally := survey.tallies[name]) is None:
            raise TandemfitError(
                f"Column {quoted(name)} has more labels than the limit of {MAX_CATEGORIES:,} for "
                "a category. Name it in random_intercepts (--random-intercepts in commands), which "
                "takes any number; or merge the rare ones, or drop it."
            )
        tallies[name] = tally
    encoder = Encoder(layout, tallies)
    fix = "Drop some columns; a category gives a feature for each of its labels."
    require_at_most(encoder.width, MAX_FEATURES, "features", fix)
    return encoder


def _tasks_and_groups(layout: Layout, members: Labels) -> tuple[Labels, Labels, Ints]:
    parts = dict(zip(layout.membership, members.factors, strict=True))
    groups, group = Labels.of([parts[name] for name in layout.within], len(members))
    if len(layout.membership) == len(layout.task):
        return members, groups, group
    tasks, task = Labels.of([parts[name] for name in layout.task], len(members))
    if len(tasks) < len(members):
        split = int(np.bincount(task).argmax())
        raise TandemfitError(
            f"Task {quoted(tasks.values[split])} is in more than one share_within group "
            f"({listing(groups.values[group[task == split]].tolist())}). Add "
            f"{listing(layout.within)} to task, or correct the rows."
        )
    return tasks, groups, group


def _refuse_holes(layout: Layout, survey: Survey, missing: str) -> None:
    for name, holes in survey.holes.items():
        if missing == "error" and name in layout.features:
            raise missing_value(name, holes.first())


def _require_levels(layout: Layout, survey: Survey) -> None:
    for name, levels in zip(layout.groupings, survey.levels, strict=True):
        if not len(levels):
            raise TandemfitError(f"random_intercepts names {quoted(name)}, which is empty.")


def _suggest_random_intercepts(layout: Layout, survey: Survey) -> None:
    n_tasks = len(survey.members)
    if len(layout.task) > 1 and n_tasks >= max(0.9 * survey.n_rows, _ROWS_TO_JUDGE):
        first, *others = layout.task
        notify(
            f"{listing(layout.task)} together make {n_tasks:,} tasks of {survey.n_rows:,} rows, so "
            f"a task has nothing of its own to learn from. To give each column its own effects, "
            f"use task={quoted(first)} and random_intercepts={others} (--random-intercepts in "
            "commands)."
        )


def _report_left_out(layout: Layout) -> None:
    sentences = []
    for reason in dict.fromkeys(layout.left_out.values()):
        names = [name for name, why in layout.left_out.items() if why == reason]
        sentences.append(f"Left out {listing(names, 10)}: {reason}.")
    if sentences:
        notify(" ".join(sentences))


def _report_holes(layout: Layout, survey: Survey) -> None:
    holes = {name: hole for name, hole in survey.holes.items() if name in layout.features}
    if holes:
        values = counted(sum(count for count, _ in holes.values()), "missing value")
        notify(f"Filled {values} in {listing(holes)} with their task's mean.")
    if survey.n_incomplete:
        notify(f"Left out {counted(survey.n_incomplete, 'row')} without a task or a target.")


def _report_look_alikes(layout: Layout, survey: Survey) -> None:
    columns = dict(zip(layout.membership, survey.members.levels, strict=True))
    for name, labels in zip(layout.groupings, survey.levels, strict=True):
        columns[name] = labels.levels[0]
    for name in layout.of_kind("category"):
        if tally := survey.tallies[name]:
            columns[name] = tally.labels.levels[0]
    for name, levels in columns.items():
        report_look_alikes(name, levels, has_blanks=name in layout.blanks)


def _suggest_gamma(layout: Layout, survey: Survey) -> None:
    """Not ``log=``, whose predictions are medians: they can add up to a third of the total."""
    low, high = survey.target_range
    with np.errstate(all="ignore"):
        _, mean, square, cube = survey.target_powers / survey.target_powers[0]
        skewness = (cube - 3 * mean * square + 2 * mean**3) / (square - mean**2) ** 1.5
    # A log link changes little unless the values span a wide ratio, and only then are raw
    # powers accurate enough to give the skewness.
    skewed = (low > 0) & (high > 10 * low) & (skewness > _PLAIN_SKEWNESS)
    for target in np.flatnonzero(skewed & (survey.n_rows >= 100)):
        fringe = survey.fringes.get(layout.targets[target])
        if not layout.log_targets[target] and not (fringe and fringe.suspects()):
            name = layout.targets[target]
            notify_of(
                f"The target {quoted(name)} is positive and strongly skewed (skewness "
                f"{skewness[target]:.1f}). With family='gamma' (--family gamma in commands), "
                "errors are in proportion to its size, intervals stay above zero and totals hold.",
                "skewed",
                name,
            )


def _suggest_family(layout: Layout, survey: Survey) -> None:
    if survey.n_rows < _ROWS_TO_JUDGE:
        return
    with np.errstate(all="ignore"):
        powers = survey.target_powers[1:] / survey.target_powers[0]
    for name, (low, high), (mean, square, cube) in zip(
        layout.targets, survey.target_range.T, powers.T, strict=True
    ):
        if name in survey.fractional_targets or not 0 <= low < high < 1e15:
            continue
        variance = square - mean**2
        # Only a target that never lies between its extremes has the largest possible variance.
        if high <= 2 and variance > (1 - 1e-9) * (high - mean) * (mean - low):
            notify_of(
                f"The target {quoted(name)} is only ever {low:.0f} or {high:.0f}, but is fitted as "
                "a number. For probabilities, use TandemClassifier (--family binomial in "
                "commands).",
                "two values",
                name,
            )
        elif low == 0 and cube - 3 * mean * variance - mean**3 > _COUNT_SKEWNESS * variance**1.5:
            notify_of(
                f"The target {quoted(name)} looks like a count, but is fitted as a number. With "
                "family='poisson' (--family poisson in commands), no prediction is negative and "
                "intervals grow with the mean.",
                "count",
                name,
            )
