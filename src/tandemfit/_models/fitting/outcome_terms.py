"""Classes and counts with random intercepts or curves.

Each group's lines and terms are fitted jointly, on a sample if the rows are too many. That is all,
unless there is a sample or there are several groups. Then the intercepts are fitted again on rows
without features, of which many more fit in memory, and last the lines on all the rows.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.batching import Segments
from tandemfit._engine.factoring import factorize
from tandemfit._engine.passes import Mapped
from tandemfit._engine.priors import Covariance
from tandemfit._engine.rows import Rows
from tandemfit._engine.solver import solve
from tandemfit._engine.statistics import summarize
from tandemfit._engine.tuning import Penalties
from tandemfit._errors import notify
from tandemfit._families.counts import WIDEST, Counts
from tandemfit._families.lines import Lines, column_scaling
from tandemfit._families.outcome import Outcome, offset_of
from tandemfit._families.propagation import Propagated, Solver, propagate
from tandemfit._families.sites import Normal
from tandemfit._families.working import Kept, Linearised, belief_at, mean_at, row_weight
from tandemfit._models.fitted.terms import Curves, Intercepts, Terms, tree_features
from tandemfit._models.fitting.outcome_group import (
    Gathered,
    GroupResult,
    OutcomeGroup,
    guessed,
    settle,
    start,
    whole_targets,
    with_terms,
)
from tandemfit._models.fitting.outcome_joint import JointPosterior, JointSolver
from tandemfit._models.fitting.outcome_losses import (
    Contender,
    Losses,
    Seen,
    assess,
    new_task_loss,
    views_of,
)
from tandemfit._models.fitting.term_design import (
    SAMPLE_CELLS,
    TermDesign,
    counts_of,
    intercepts_of,
    learns_slopes,
    sample_share,
)
from tandemfit._models.fitting.term_passes import gather
from tandemfit._progress import Advance
from tandemfit._sources.source import Source
from tandemfit._terms import boosting
from tandemfit._terms.design import Design
from tandemfit._terms.forest import Forest, Trees
from tandemfit._terms.joint import Joint, Variances

_FAINT = 20.0


@dataclass(frozen=True)
class _Fitted:
    """One group's joint fit."""

    lines: list[Lines]
    outcome: Outcome
    losses: Losses
    intercepts: Intercepts | None
    curves: Curves | None
    doubt: Floats


def fit_with_terms(
    source: Source, groups: list[OutcomeGroup], advance: Advance
) -> tuple[list[GroupResult], Terms]:
    share, found = sample_share(source), []
    for group in groups:
        # A small group is taken whole, so that it is sure to have rows.
        taken = max(share, min(1000 / float(group.count.sum()), 1))
        found.append(_fit_jointly(source, group, gather(group.source, taken)))
        advance(1)
    intercepts, again = found[0].intercepts, share < 1 or (source.schema.levels and len(groups) > 1)
    if again and intercepts is not None:
        intercepts = _all_levels(source, groups, found)
    terms, results = Terms(intercepts, tuple(own.curves for own in found if own.curves)), []
    for number, (group, own) in enumerate(zip(groups, found, strict=True)):
        lines = _lines_given(group, own, terms, number) if again else own.lines
        new_task = _new_task_loss(group, own.outcome, lines, terms, number)
        results.append(
            GroupResult(lines, own.outcome, own.losses, new_task, own.doubt * (not again))
        )
    return results, terms


def _fit_jointly(source: Source, whole: OutcomeGroup, rows: Rows) -> _Fitted:
    schema = source.schema
    count = np.bincount(rows.task, rows.count, len(whole.count)) * 1.0
    sample = rows if len(rows) <= 2 * len(whole.sample) else whole.sample
    group = replace(whole, source=Gathered(rows), sample=sample, count=count)
    pooled = group.pooled()
    terms, model, solver = _joint_model(source, group, pooled)
    contenders = [Contender(model, solver), *group.baselines(model, pooled)]
    assert isinstance(model.working, Kept)
    fits = [
        own.fit if terms.basis is None else terms.shaper.straighten(own.fit)
        for own in model.latents
    ]
    lines = [_lines_of(terms, fit, model.working, k) for k, fit in enumerate(fits)]
    intercepts = curves = None
    variance = belief_at(lines, rows).variance
    if schema.levels:
        intercepts = intercepts_of(fits, terms.design, counts_of(rows))
        intercepts = _as_sure_as(model.latents, intercepts, rows, variance)
        variance = variance + intercepts.variance(rows.level)
    weight = np.column_stack([own.weight for own in model.latents])
    doubt = np.average(belief_at(model.latents, rows).variance - variance, axis=0, weights=weight)
    views = views_of(contenders, source.n_folds if schema.roles.asks_for_folds else 0)
    if terms.basis is not None:
        sizes = [whole.count[rows.task]]
        if intercepts is not None:
            scaled = intercepts.rows * whole.count.sum() / count.sum()
            sizes += intercepts.of_rows(scaled, rows.level)
        curves, seen = _with_trees(terms, fits, model.outcome, views[0](rows), sizes, whole.count)
        views[0] = lambda _: seen
    losses = assess(group.source, views, model.outcome, whole_targets(source), count)
    return _Fitted(lines, model.outcome, losses, intercepts, curves, np.maximum(doubt, 0))


def _joint_model(
    source: Source, group: OutcomeGroup, pooled: Propagated[Lines]
) -> tuple[TermDesign, Propagated[JointPosterior], Solver[JointPosterior]]:
    """The lines alone are cheap. They give a start, and show whether tasks need slopes at all."""
    schema, rows = source.schema, gather(group.source)
    allowed = learns_slopes(source.n_rows, schema.n_tasks, schema.n_features)
    solver = group.solver(Penalties() if allowed else Penalties(task=np.inf))
    working = group.start(pooled, group.outcome)
    assert isinstance(working, Kept)
    # Until a count's dispersion has settled, it hides the slopes.
    lines = propagate(
        working, group.outcome, solver, tolerance=0.1, most=2 + 6 * group.outcome.learns
    )
    slopes = allowed and (bool(schema.layout.curved) or any(c.slopes_vary for c in lines.latents))
    terms = TermDesign.of(schema, rows, group.scaling, len(group.count), slopes=slopes)
    first, size = [], 1 + schema.n_features
    for own in lines.latents:
        guess, prior = Variances.guess(terms.design), own.solution.prior.covariance(size)
        guess.own[:size] = np.maximum(prior.matrix[: len(guess.own)], guess.own[:size] / 10)
        guess.shared[0] = max(own.solution.shared.variance, guess.shared[0] / 10)
        # Tuning stops where the rows say little, so curves start faint and must earn their size.
        guess.shared[1:] /= _FAINT
        guess.own[size:] /= _FAINT
        first.append(guess)
    outcome = working.improve(lines.outcome, lines.latents)
    joint = JointSolver(terms.design, outcome.coupled, first)
    return terms, *settle(replace(working, posterior=None), outcome, joint)


def _lines_of(terms: TermDesign, fit: Joint, working: Kept, column: int) -> Lines:
    """The joint fit's lines, with the posterior that they would have were its terms known."""
    rows, design, scaling = terms.rows, terms.design, column_scaling(terms.scaling, column)
    left = working.sites.response[:, column] - fit.terms(design)
    weight, size = row_weight(rows, working.sites, column), design.lines.shape[1]
    statistics = summarize(
        Rows(rows.x, left[:, None], rows.task, rows.count), terms.n_tasks, weight
    )
    factors, own = factorize(statistics, scaling), fit.variances.own[:size]
    prior = Covariance(np.pad(own, (0, size - len(own))))
    solution = solve(factors, prior, 1 / fit.variances.shared[0])
    level = scaling.centre[-1] * (np.arange(size) == 0)
    shared = replace(solution.shared, coef=(fit.shared[:size] - level)[:, None])
    coef = (fit.coef(design) - level)[..., None]
    return Lines(statistics, factors, replace(solution, shared=shared), coef)


def _as_sure_as(
    joint: list[JointPosterior], intercepts: Intercepts, rows: Rows, of_lines: Floats | float
) -> Intercepts:
    """Set the noise that a level's rows seem to have, so that predictions are as sure as the fit.

    A prediction adds the variances of its lines and its levels, which overlap where those are
    nested. The mean of a count depends on that sum, so it must not run high.
    """
    weight = np.column_stack([own.weight for own in joint])
    wanted = (weight * (belief_at(joint, rows).variance - of_lines)).sum(axis=0)
    noise = counts_of(rows).sum() / weight.sum(axis=0)
    for _ in range(4):
        found = (weight * replace(intercepts, noise=noise).variance(rows.level)).sum(axis=0)
        noise = noise * np.clip(wanted / np.maximum(found, 1e-300), 0.3, 1.5)
    return replace(intercepts, noise=noise)


def _with_trees(
    terms: TermDesign,
    fits: list[Joint],
    outcome: Outcome,
    seen: Seen,
    sizes: list[Floats],
    task_rows: Floats,
) -> tuple[Curves, Seen]:
    """The curves, with trees where they help; and the rows as both see them.

    Competing classes get their trees in turn, each beside those before it.
    """
    rows, count = terms.rows, counts_of(terms.rows)
    assert rows.fold is not None
    held, added = seen.held.mean.copy(), 0 * seen.held.mean
    fold = rows.fold if seen.scored is None else np.where(seen.scored, rows.fold, -1)
    actual, tried = outcome.actual(rows.y), np.ones(len(rows), bool)
    grown: list[Trees | None] = []
    others: list[Floats] = [size - count for size in sizes]
    features = [_without_clues(terms, own) for own in (others, [*sizes])]
    blend = features[0].shape[1] > rows.x.shape[1]  # every feature is curved
    objective = "poisson" if isinstance(outcome, Counts) else "binary"
    for k, y in enumerate(actual.T):
        without = boosting.Seen(features[0], held[:, k].copy())
        final = boosting.Seen(features[1], seen.fitted.mean[:, k])
        offset = _shift(outcome, rows, Normal(held, seen.held.variance))[:, k]
        found = None
        if y.any():
            found = boosting.grow(
                without, final, y, count, fold, objective=objective, offset=offset, blend=blend
            )
        grown.append(None)
        if found is not None:
            held[:, k] += found.held_out
            tried, belief = found.scored, Normal(held, seen.held.variance)
            level = _missing_level(outcome, rows, belief, count * tried)[k]
            held[tried, k] += level
            added[:, k] = found.fitted + level
            grown[k] = replace(found.trees, forest=Forest.join([found.trees.forest, _leaf(level)]))
    better, factor = Normal(held, seen.held.variance), np.ones((len(rows), 1))
    if not tried.all():
        # Rows that the trees were not tried on are taken to gain as the others did.
        before, after = (
            count * tried @ outcome.loss(actual, outcome.predicted(rows, own)).sum(axis=1)
            for own in (seen.held, better)
        )
        factor[~tried] = after / before
    curves = terms.curves(fits, task_rows, added)
    fitted = Normal(seen.fitted.mean + added, seen.fitted.variance)
    curves = replace(curves, trees=tuple(grown))
    return curves, Seen(fitted, better, seen.scored, factor)


def _missing_level(outcome: Outcome, rows: Rows, belief: Normal, weight: Floats) -> Floats:
    """(K,) the shift that gives held-out predictions the right total.

    Trees fit their own rows too well, and so predict too little of what is rare.
    """
    predicted = outcome.predicted(rows, belief)
    slope = predicted if isinstance(outcome, Counts) else predicted * (1 - predicted)
    return np.clip(weight @ (outcome.actual(rows.y) - predicted) / (weight @ slope + 1), -1, 1)


def _without_clues(terms: TermDesign, sizes: list[Floats]) -> Floats:
    """The trees' features, with nothing in the place of a row's own prediction.

    Within a task, a leave-one-out prediction is lowest for the rows whose outcome is highest. Trees
    would read the outcome from it, so they are only blended with it.
    """
    assert terms.basis is not None
    nothing = np.zeros(len(terms.rows))
    return tree_features(terms.rows.x, terms.basis, nothing, nothing, sizes, False)


def _leaf(value: float) -> Forest:
    return Forest(np.zeros(1, np.intp), np.full(1, -1), np.zeros(1, np.intp), np.array([value]))


def _shift(outcome: Outcome, rows: Rows, belief: Normal) -> Floats:
    """(n, K) what the likelihood adds to each predictor: an exposure, or its rivals' odds."""
    if isinstance(outcome, Counts):
        return offset_of(rows) + np.minimum(belief.variance, WIDEST) / 2
    return outcome.likelihood(rows, belief)[0].shift + np.zeros_like(belief.mean)


def _all_levels(source: Source, groups: list[OutcomeGroup], found: list[_Fitted]) -> Intercepts:
    """One intercept for each level, beside one for each task and the groups' slopes and curves."""
    schema, parts = source.schema, []
    share = SAMPLE_CELLS / (source.n_rows * (10 + 2 * len(schema.levels)))
    if share < 1:
        notify(
            f"The random intercepts were learned from {share:.0%} of the rows, which is as many as "
            "fit in memory. The tasks' lines were learned from all."
        )
    for tasks, group, own in zip(
        Segments.of(schema.groups, 0).members(), groups, found, strict=True
    ):
        slopes = [replace(lines, coef=lines.coef.copy()) for lines in own.lines]
        for lines in slopes:
            lines.coef[:, 0] = lines.solution.shared.coef[0]
        curved = with_terms(group.source, Terms(None, (own.curves,) if own.curves else ()), 0)
        parts.append(gather(Mapped(curved, partial(_bare, slopes, tasks)), share))
    rows, largest = Rows.join(parts), found[int(np.argmax([len(own) for own in parts]))]
    assert rows.level is not None
    ones = np.full((len(rows), 1), float(groups[0].scaling.intercept))
    sizes, none = tuple(map(len, schema.levels)), np.zeros(0, np.intp)
    design = Design(ones, 1, rows.task, schema.n_tasks, rows.level, sizes, ones[:, :0], none)
    outcome = largest.outcome.frozen()
    working = guessed(rows, outcome, 0 * outcome.level)
    joint = settle(working, outcome, JointSolver(design, outcome.coupled)).fit.latents
    of_tasks = [
        1 / (np.bincount(rows.task, own.weight) + 1 / own.fit.variances.own[0])[rows.task]
        for own in joint
    ]
    intercepts = intercepts_of([own.fit for own in joint], design, counts_of(rows))
    return _as_sure_as(joint, intercepts, rows, np.column_stack(of_tasks) * ones)


def _bare(slopes: list[Lines], tasks: Ints, rows: Rows) -> Rows:
    offset = offset_of(rows) + mean_at(slopes, rows)
    return replace(rows, x=np.zeros((len(rows), 0)), task=tasks[rows.task], offset=offset)


def _lines_given(group: OutcomeGroup, own: _Fitted, terms: Terms, number: int) -> list[Lines]:
    """From all the rows. The prior stays, since known terms would make the tasks look alike."""
    outcome, solution = own.outcome.frozen(), own.lines[0].solution
    solver = replace(group.solver(Penalties()), prior=solution.prior)
    rows = with_terms(group.source, terms, number)
    return settle(
        start(rows, Linearised(outcome, own.lines, seen=False)), outcome, solver
    ).fit.latents


def _new_task_loss(
    group: OutcomeGroup, outcome: Outcome, lines: list[Lines], terms: Terms, number: int
) -> Floats:
    """A level that only one task has would be unseen too, and so would the task's own curves."""
    rows, doubt = group.sample, np.zeros((len(group.sample), len(lines)))
    if terms.intercepts is not None and rows.level is not None:
        level = rows.level.copy()
        for code in level.T:
            owner = np.zeros(code.max() + 2, np.intp)
            owner[code] = rows.task
            code[np.bincount(code + 1, owner[code] != rows.task)[code + 1] == 0] = -1
        rows, doubt = replace(rows, level=level), doubt + terms.intercepts.variance(level)
    if terms.curves:
        curves = terms.curves[number]
        doubt += curves.doubt
        terms = replace(terms, curves=(replace(curves, own=0 * curves.own),))
    return new_task_loss(outcome, lines, gather(with_terms(Gathered(rows), terms, 0)), doubt)
