"""The parts of ``curves="auto"``: tamed features, the blend, and widths for new tasks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tandemfit._columns.schema import Encoded
from tandemfit._engine.arrays import Floats
from tandemfit._engine.passes import gather
from tandemfit._engine.rows import Rows
from tandemfit._families.family import offset_of, with_offset
from tandemfit._families.sites import Normal
from tandemfit._models.fitted.automatic import Automatic, Kin, Taming
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.curvature import plain_curvature
from tandemfit._models.fitting.group import targets_of
from tandemfit._models.fitting.stack import FEWEST_GROUPS, MOST_ROWS
from tandemfit._models.fitting.terms.beyond import FOLDS_EXCESS, NewTasks, as_new_tasks
from tandemfit._robust.outlier_tasks import FEWEST_TASKS
from tandemfit._sources.changed import ChangedSource
from tandemfit._sources.source import Source
from tandemfit._uncertainty.assessment import MODEL, optimism

_FEWEST_ROWS = 30
_WORTH_KEEPING, _ROUGHER = 0.003, 10
"""Curves must save this share of the loss; or so many times it on new tasks, a rougher guide."""
_CURVES_VARIANCES = 6
"""About so many more than the lines have."""
_GROSS = 100.0
"""Times the loss that nine tasks in ten stay below."""
_QUANTILE_ROWS = 5000
_LEVEL, _HALVINGS, _CALIBRATED_ROWS = 90.0, 10, 2000


def tries_curves(source: Source, straight: FittedModel) -> bool:
    """Each of many small groups would pay for curves, so the ``straight`` fit must show a need."""
    schema, rows = source.schema, source.n_rows / source.schema.n_groups
    if not (schema.layout.curved and source.has_rows) or rows < _FEWEST_ROWS:
        return False
    if schema.n_groups < FEWEST_GROUPS or rows > MOST_ROWS:
        return True
    can_show = rows >= 2 * _FEWEST_ROWS and schema.family.squared_loss
    return can_show and plain_curvature(straight, source) is not None


def guards(source: Source) -> tuple[Automatic, Automatic]:
    """For straight lines, which were fitted to the features as they are; and for curves."""
    schema, targets = source.schema, source.survey.target_range
    straight = curved = Taming.beyond(schema.bounds)
    kin = None
    if source.has_rows:
        sample = gather(source.thinned(_QUANTILE_ROWS))
        y = schema.family.start(targets_of(source), sample, source.n_rows).stabilised(sample)
        curved = straight.with_tails(sample.x, y, sample.repeats, schema.bounds)
        free = np.arange(schema.n_features) != schema.clock
        kin = Kin.of(sample.x, sample.repeats, schema.bounds, free)
        if schema.layout.exposure:
            targets = source.reduce(_rates, _widest)
    if (clock := schema.clock) is not None:
        straight.edges[:, clock] = curved.edges[:, clock] = -np.inf, np.inf
    targets = np.broadcast_to(targets, (2, len(schema.predictors)))
    positive = (targets[0] >= 0) & ~schema.log_targets
    shares = positive & (targets[1] == 1) & schema.family.squared_loss
    support = np.array([np.where(positive, 0, -np.inf), np.where(shares, 1, np.inf)])
    targets = np.nan_to_num(targets, posinf=1e300, neginf=-1e300)
    for_lines = Automatic(straight, targets, support, kin=kin)
    blends = not schema.family.squared_loss
    return for_lines, replace(for_lines, taming=curved, blends_variances=blends)


def _rates(rows: Rows) -> Floats:
    return _widest([rows.y / np.exp(offset_of(rows))])


def _widest(parts: list[Floats]) -> Floats:
    return np.array([(joined := np.concatenate(parts)).min(axis=0), joined.max(axis=0)])


class TamedSource(ChangedSource):
    """A source's rows, with their features as a model's lines and terms see them."""

    def __init__(self, source: Source, automatic: Automatic) -> None:
        super().__init__(source, partial(_as_seen, automatic))
        if (power := automatic.power) is not None:
            self.power = power
            self.survey = replace(self.survey, target_range=power.forward(self.survey.target_range))

    @classmethod
    def of(cls, source: Source, automatic: Automatic | None) -> Source:
        bounds = source.schema.bounds
        same = automatic is None or (automatic.features(bounds) is bounds and not automatic.power)
        return source if same or automatic is None else cls(source, automatic)


def _as_seen(automatic: Automatic, rows: Rows) -> Rows:
    y = rows.y if automatic.power is None else automatic.power.forward(rows.y)
    return replace(rows, x=automatic.features(rows.x), y=y)


class Member(NamedTuple):
    model: FittedModel
    loss: Floats
    """(K,) on a new row of a known task, without the outliers."""

    @property
    def of_outliers(self) -> Floats:
        """(K,) what those add to every loss that the model expects."""
        return np.maximum(self.model.known_task_error - self.loss, 0)


def blend(curved: Member, straight: Member, source: Source) -> FittedModel:
    """The two, with weights for known tasks and for new ones; or the lines, if that gains little.

    Losses are near a parabola in the weight. Its ends are the two held-out losses, and how far it
    sags between them depends only on how the predictions differ, which any rows can show.
    """
    model, lines = curved.model, straight.model
    if model.automatic and model.automatic.power:
        model = replace(model, parts=tuple(map(_on_own_scale, model.parts, lines.parts)))
    assert model.automatic is not None
    known = np.array([curved.loss, straight.loss])
    if (weight := _say_of_tasks(model, lines)) is not None:
        each = (
            weight @ own.errors.squares[:, MODEL] / (weight @ own.errors.count)
            for own in (model, lines)
        )
        known = np.array([*each])
    compared = known[0].copy()
    if model.method == "loo":
        known[0] *= optimism(_CURVES_VARIANCES, source.n_rows / source.schema.n_groups)
    unseen = np.array([own.model.new_task_error - own.of_outliers for own in (curved, straight)])
    if np.isnan(unseen).any() or (straight.of_outliers > straight.loss).any():
        unseen = known
    sample, shares, savings, gains = gather(source.thinned(_CALIBRATED_ROWS)), [], [], []
    refilled = replace(sample, x=as_new_tasks(source.schema, sample.x))
    if unseen is not known and refilled.x is not sample.x:
        # The lines' estimate had each task's own mean in its holes.
        means = (linear_predictors(lines, rows, new=True) for rows in (sample, refilled))
        filled, overall = (mean_loss(lines, sample, Normal(mean, 0 * mean)) for mean in means)
        unseen[1] += np.maximum(overall - filled, 0)
    if weight is not None:
        sample = replace(sample, weight=weight[sample.task])
    for new, ends, rows in (False, known, sample), (True, unseen, refilled):
        a, b = (linear_predictors(own, rows, new=new) for own in (model, lines))
        at = [mean_loss(model, rows, Normal(mean, 0 * mean)) for mean in (a, (a + b) / 2, b)]
        if new and ends is not known:
            ends = ends - [FOLDS_EXCESS * np.maximum(ends[0] - at[0], 0), 0 * at[0]]
        parabola = np.vstack([ends, np.dot([2, -4, 2], at)])
        # Competing classes have one weight, since their losses are parts of one.
        first, second, sag = (
            parabola.mean(axis=1, keepdims=True) if model.family.coupled else parabola
        )
        share = np.clip(0.5 + (first - second) / np.maximum(2 * sag, 1e-300), 0, 1)
        loss = (1 - share) * first + share * second - share * (1 - share) * sag
        shares.append(share + np.zeros_like(curved.loss))
        kept = np.clip(loss / (first + 1e-300), 0, 1)
        savings.append((unseen if new else known)[0] - ends[0] * kept)
        gains.append(np.mean(1 - loss / (second + 1e-300)))
    if gains[0] < _WORTH_KEEPING and gains[1] < _WORTH_KEEPING * _ROUGHER:
        return lines
    savings[0] = (savings[0] - known[0] + compared) * curved.loss / (compared + 1e-300)
    before = model.known_task_error, model.new_task_error
    factors = [
        np.nan_to_num(1 - s / (b + 1e-300), nan=1) for s, b in zip(savings, before, strict=True)
    ]
    automatic = replace(model.automatic, straight_share=np.array(shares))
    parts = tuple(_with_losses_times(part, *factors) for part in model.parts)
    return replace(model, parts=parts, automatic=automatic, straight=lines)


def _say_of_tasks(*models: FittedModel) -> Floats | None:
    """(T,) if a few are so noisy that their luck would decide between the ``models``."""
    count = models[0].errors.count
    if not models[0].family.squared_loss or np.count_nonzero(count) < FEWEST_TASKS:
        return None
    each = [
        own.errors.squares[:, MODEL].sum(axis=1) / (own.errors.count + 1e-300) for own in models
    ]
    loss = np.min(each, axis=0)
    most = _GROSS * np.quantile(loss[count > 0], 0.9, method="lower")
    return most / np.maximum(loss, most) if loss.max() > most > 0 else None


def _on_own_scale(part: GroupFit, straight: GroupFit) -> GroupFit:
    """Once a fit to roots is done, its family meets only the targets; as did the baselines."""
    errors = part.errors.with_baselines(straight.errors)
    return replace(part, family=replace(part.family, power=None), errors=errors)  # type: ignore[call-arg]


def _with_losses_times(part: GroupFit, known: Floats, new: Floats) -> GroupFit:
    squares = part.errors.squares.copy()
    squares[:, MODEL] *= known
    new_task = part.side_by_side(lambda lines: lines.new_task_error) * new
    part = replace(part, test=part.test * known, errors=replace(part.errors, squares=squares))
    return _with_new_task_loss(part, new_task)


def _with_new_task_loss(part: GroupFit, loss: Floats) -> GroupFit:
    each = zip(part.lines, np.split(loss, len(part.lines)), strict=True)
    lines = (v.with_new_task_error(own) for v, own in each)
    return replace(part, lines=tuple(lines))


def as_encoded(model: FittedModel, rows: Rows, *, new: bool) -> Encoded:
    """As rows to predict, of their own tasks or of ``new`` ones."""
    task, none = np.full(len(rows), -1) if new else rows.task, np.zeros(len(rows), bool)
    return Encoded(
        rows.x, task, model.schema.groups[rows.task], None, none, rows.level, rows.offset
    )


def linear_predictors(model: FittedModel, rows: Rows, *, new: bool) -> Floats:
    """(n, K) without the rows' offset."""
    return model.centre(as_encoded(model, rows, new=new)) - offset_of(rows)


def with_new_tasks(member: Member, found: Sequence[NewTasks | None]) -> Member:
    """With the trees, the loss and the widths that each group's held-out tasks show."""
    model, automatic = member.model, member.model.automatic
    if automatic is None or not (held := [own for own in found if own is not None]):
        return member
    parts = tuple(
        _with_new_task_loss(part, mean_loss(model, own.rows, own.belief) + member.of_outliers)
        if own
        else part
        for part, own in zip(model.parts, found, strict=True)
    )
    model, (rows, belief) = replace(model, parts=parts), _joined(held)
    trees = tuple(own.trees if own else (None,) * len(member.loss) for own in found)
    factor: Floats | None = _to_cover(model, rows, belief)
    scale, factor = (factor, None) if model.family.squared_loss else (None, factor)
    automatic = replace(
        automatic, new_task_trees=trees, new_task_factor=factor, new_task_scale=scale
    )
    return member._replace(model=replace(model, automatic=automatic))


def _joined(found: Sequence[NewTasks]) -> tuple[Rows, Normal]:
    rows = Rows.join([replace(own.rows, weight=own.rows.trust) for own in found])
    return rows, Normal(*map(np.concatenate, zip(*(own.belief for own in found), strict=True)))


def mean_loss(model: FittedModel, rows: Rows, belief: Normal) -> Floats:
    """(K,) without the outliers."""
    family = model.family
    loss = family.loss(family.actual(rows.y), family.predicted(rows, belief))
    return np.asarray(np.average(loss, axis=0, weights=rows.repeats * rows.trust))


def _to_cover(model: FittedModel, rows: Rows, belief: Normal) -> Floats:
    """(K,) the least factor, from 2^−8 to 2^8, under which new tasks' variances cover the rows."""
    if model.family.takes_labels:
        return np.ones(belief.mean.shape[1])
    some, mean = (
        slice(None, None, -(-len(rows) // _CALIBRATED_ROWS)),
        with_offset(belief, rows).mean,
    )
    rows, mean = rows.take(some), mean[some]
    encoded = as_encoded(model, rows, new=True)
    variance = model.variance(encoded, mean)
    actual = (
        model.family.point(Normal(rows.y, 0 * mean), mean=False)
        if model.family.squared_loss
        else rows.y
    )
    low, high = np.full((2, mean.shape[1]), [[-8.0], [8.0]])
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        lower, upper = model.family_bounds(encoded, Normal(mean, variance * 2**middle), _LEVEL)
        inside = np.average((lower <= actual) & (actual <= upper), axis=0, weights=rows.count)
        enough = inside >= _LEVEL / 100
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return 2**high
