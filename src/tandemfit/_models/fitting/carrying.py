"""Carries a model's summaries through ``adapt``, which itself knows only statistics."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics
from tandemfit._models.fitted.batches import Batch
from tandemfit._models.fitted.contrasts import references
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.summaries import Findings, Pilot, RowCounts
from tandemfit._models.fitting.findings import task_errors
from tandemfit._models.fitting.terms.newcomers import placed
from tandemfit._uncertainty.row_variance import task_numbers
from tandemfit._uncertainty.standard_errors import posterior


def ready_to_adapt(model: FittedModel) -> FittedModel:
    """Without statistics, the known tasks stand as ones that count their rows but have none."""
    if model.has_data:
        return model

    def emptied(lines: Lines) -> Lines:
        (n, m, q), known, none = lines.coef.shape, lines.statistics, np.zeros(0, np.intp)
        tall = none, np.zeros((0, m - 1, m - 1 + q)), np.zeros((0, q))
        short = none, np.zeros((0, m - 1 + q)), np.zeros(0)
        statistics = Statistics(known.count, known.weight, np.zeros((n, m - 1 + q)), *tall, *short)
        return replace(lines, statistics=statistics)

    parts = tuple(replace(part, lines=tuple(map(emptied, part.lines))) for part in model.parts)
    return replace(model, parts=parts, straight=model.straight and ready_to_adapt(model.straight))


def carried(
    old: FittedModel,
    new: FittedModel,
    touched: Bools,
    results: Callable[[Lines], dict[str, Floats]],
) -> FittedModel:
    """``new`` with ``old``'s summaries, and with their like for the ``touched`` (T,) tasks."""
    if old.exact:
        return new
    if old.straight is not None and new.straight is not None:
        new = replace(new, straight=carried(old.straight, new.straight, touched, results))
    place, parts, fresh = old.schema.index_in(new.schema).tasks, list(old.outlined), {}
    for group in np.unique(new.schema.groups[touched]).tolist():
        before, part, tasks = parts[group], new.parts[group], new.members[group]
        moved = _Moved(np.searchsorted(tasks, place[old.members[group]]), touched[tasks])
        fresh[group] = [*map(moved.alone, before.lines, part.lines)]
        lines = [*map(moved.outlined, fresh[group], part.lines)]
        if not old.has_data:
            each = zip(before.lines, fresh[group], lines, strict=True)
            lines = [moved.forgotten(was, now, results(alone)) for was, alone, now in each]
        parts[group] = replace(part, lines=tuple(lines), pilot=moved.pilot(before))
    findings, sharing = old.findings, old.sharing
    if sharing is not None and (alike := sharing.likeness) is not None:
        sharing = replace(sharing, likeness=replace(alike, tasks=place[alike.tasks]))
    findings = findings and _with_newcomers(findings, new, place, touched, fresh)
    return replace(new, parts=tuple(parts), findings=findings, sharing=sharing)


class _Moved:
    """A group whose task t is now at ``place[t]``, and in which the ``touched`` were fitted."""

    def __init__(self, place: Ints, touched: Bools) -> None:
        self.place, self.touched = place, touched

    def mixed(self, old: Floats, new: Floats) -> Floats:
        result = placed(old, self.place, len(self.touched))
        result[self.touched] = np.broadcast_to(new, result.shape)[self.touched]
        return result

    def alone(self, old: Lines, new: Lines) -> Lines:
        """The touched tasks, under the shared errors that a file keeps."""
        statistics, reference = new.statistics.only(self.touched), new.reference
        reference = Solution(reference.prior, old.shared)
        return replace(
            new, statistics=statistics, reference=reference, outline=old.outline, task_results={}
        )

    def outlined(self, alone: Lines, new: Lines) -> Lines:
        outline = alone.outline
        assert outline is not None
        found = task_numbers(
            alone.factors, Batch([alone]).posteriors, outline.moments, outline.frequency[None]
        )
        return new.with_outline(replace(outline, numbers=self.mixed(outline.numbers, found)))

    def forgotten(self, old: Lines, new: Lines, results: dict[str, Floats]) -> Lines:
        weight = self.mixed(old.statistics.weight, new.statistics.weight)
        kept = {name: self.mixed(old.task_results[name], own) for name, own in results.items()}
        return replace(new, statistics=RowCounts(new.statistics.count, weight), task_results=kept)

    def pilot(self, old: GroupFit) -> Pilot | None:
        """A plan takes the touched tasks to be like the others."""
        if (pilot := old.pilot) is None:
            return None
        return replace(
            pilot,
            variances=self.mixed(pilot.variances, np.median(pilot.variances, axis=0)),
            test_risks=self.mixed(pilot.test_risks, np.array(np.nan)),
            diagonal=self.mixed(pilot.diagonal, np.array(np.nan)),
            shifted=self.mixed(pilot.shifted, np.zeros(1)),
        )


def _with_newcomers(
    findings: Findings,
    model: FittedModel,
    place: Ints,
    touched: Bools,
    fresh: dict[int, list[Lines]],
) -> Findings:
    variance, own = placed(findings.variance, place, len(touched)), findings.of_reference
    own = None if own is None else placed(own, place, len(touched))
    for group, each in fresh.items():
        tasks = model.members[group]
        for k, lines in enumerate(each):
            batch, columns = (
                Batch([lines], references(model.schema)),
                slice(k, k + lines.coef.shape[2]),
            )
            information = (
                None if findings.information is None else findings.information[[group], :, k]
            )
            errors = task_errors(batch, posterior(batch.factors, batch.posteriors, information))
            some = touched[tasks]
            variance[tasks[some], :, columns] = (errors.of_reference + errors.added)[some]
            if own is not None:
                own[tasks[some], :, columns] = errors.of_reference[some]
    return replace(findings, variance=variance, of_reference=own)
