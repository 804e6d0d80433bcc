"""The survey and the statistics in a single pass, before tasks and categories are known.

A batch is summarized under its own labels, and merging renumbers both sides. The choices that need
the whole table (which columns are ids, each task's means) are applied to the merged statistics, so
the result is that of a table in memory, however the rows were cut up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from sys import getsizeof

import numpy as np

from tandemfit._columns.automatic import becomes_grouping
from tandemfit._columns.batch import Batch
from tandemfit._columns.choices import usable_layout
from tandemfit._columns.encoding import Encoder
from tandemfit._columns.layout import Layout
from tandemfit._columns.roles import Roles
from tandemfit._columns.survey import Survey, merge_surveys, survey
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.imputation import imputed, present_sums, select_features
from tandemfit._engine.passes import enough_folds, split_folds, summarize_folds
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_FEATURES, require_memory
from tandemfit._sources.folding import Folding, choose_folding, count_folds
from tandemfit._sources.shards import Merge, R
from tandemfit._sources.source import Source


@dataclass(frozen=True)
class DigestRules:
    """What all the batches of a stream must agree on."""

    layout: Layout
    missing: str
    n_folds: int
    """0 for none. A column of fold labels overrides any other number."""
    seed: int
    stand_ins: dict[str, float]
    """For missing numbers: a value of the column's own size, so that no digits are lost."""
    max_bytes: float = np.inf
    """Statistics that grow past this are given up, and only the survey goes on."""
    parts: int = 0
    """As ``Folding.parts``."""
    copies: bool = True
    """Whether equal rows share a fold."""

    @classmethod
    def of(
        cls, layout: Layout, roles: Roles, first: Batch, n_folds: int, seed: int
    ) -> "DigestRules":
        stand_ins = {}
        for name in layout.of_kind("number") if roles.missing == "impute" else ():
            low = float(np.fmin.reduce(first.columns.numbers(name).astype(float), initial=np.nan))
            if np.isfinite(low) and name not in layout.log_features:
                stand_ins[name] = low
        copies = not n_folds or Folding(layout).finds_copies(first)
        n_folds = count_folds(roles, n_folds)
        rules = cls(layout, roles.missing, n_folds, seed, stand_ins, copies=copies)
        # Only lines are judged by a sample of held-out rows; terms and families need every row's.
        lines = layout.family.squared_loss and not layout.has_terms
        if n_folds and lines and not (layout.within or roles.asks_for_folds):
            held = enough_folds(np.full(n_folds, len(first) / n_folds))
            return replace(rules, n_folds=held, parts=n_folds) if held < n_folds else rules
        return rules

    def folding(self, roles: Roles, survey: Survey) -> Folding:
        chosen = choose_folding(self.layout, roles, survey, self.n_folds, self.seed)
        return replace(chosen, parts=self.parts, copies=self.copies)


@dataclass(frozen=True, eq=False)
class Digest:
    """All that is kept of some rows."""

    rules: DigestRules
    survey: Survey
    statistics: Statistics | None = None
    """By fold and task. The features are ``encoder``'s, then an indicator for each of ``holed``."""

    @cached_property
    def encoder(self) -> Encoder:
        layout, found = self.rules.layout, self.survey.tallies
        tallies = {n: t for n, t in found.items() if t and not becomes_grouping(layout, n, t)}
        return Encoder(layout.without({name: "" for name in found if name not in tallies}), tallies)

    @cached_property
    def holed(self) -> list[str]:
        return [name for name in self.encoder.spans if name in self.survey.holes]

    @property
    def n_tasks(self) -> int:
        return len(self.survey.members)

    @property
    def n_features(self) -> int:
        return self.encoder.width + len(self.holed)

    @property
    def folding(self) -> Folding:
        layout, n_folds = self.rules.layout, self.rules.n_folds
        if n_folds and layout.fold:
            return Folding(layout, len(self.survey.folds), labels=self.survey.folds)
        seed = self.rules.seed if n_folds else None
        return Folding(layout, n_folds, seed=seed, parts=self.rules.parts, copies=self.rules.copies)

    @property
    def size(self) -> float:
        """An upper bound on the bytes of the statistics."""
        n_parts = self.n_tasks * (max(self.folding.n_folds, 1) + bool(self.rules.parts))
        shape = self.survey.n_rows, n_parts, self.n_features, len(self.rules.layout.targets)
        return statistics_bytes(*shape)

    @property
    def affordable(self) -> bool:
        return self.size <= self.rules.max_bytes and self.encoder.width <= MAX_FEATURES

    def __sizeof__(self) -> int:
        return getsizeof(self.statistics)

    def in_unit(self, unit: float) -> "Digest":
        """With every weight divided by ``unit``."""
        if unit == 1:
            return self
        rules = replace(self.rules, layout=replace(self.rules.layout, weight_unit=unit))
        statistics = self.statistics and self.statistics.reweighted(1 / unit)
        return Digest(rules, self.survey.reweighted(1 / unit), statistics)

    def flag(self, name: str) -> int:
        return self.encoder.width + self.holed.index(name) if name in self.holed else -1


def statistics_bytes(n_rows: int, n_tasks: int, n_features: int, n_targets: int) -> float:
    return 8.0 * (min(n_rows, n_tasks * n_features) + n_tasks) * (n_features + n_targets)


def digest(rules: DigestRules, batch: Batch) -> Digest:
    """Check, survey and summarize one batch."""
    result = Digest(rules, survey(rules.layout, batch))
    if not len(batch) or not result.affordable:
        return result
    usable_layout(rules.layout, result.survey, rules.missing)
    columns, encoder = batch.columns, result.encoder
    x = encoder.features(columns)
    if result.holed:
        x = np.hstack([x, np.empty((len(x), len(result.holed)))])
    for name in result.holed:
        span = encoder.unflagged(name)
        hole = (
            columns.factor(name).codes < 0
            if name in encoder.tallies
            else np.isnan(x[:, span.start])
        )
        x[hole, span] = rules.stand_ins.get(name, 0.0)
        x[:, result.flag(name)] = hole
    factors = [columns.factor(name) for name in rules.layout.membership]
    task, folding = result.survey.members.locate(factors, len(x)), result.folding
    rows = Rows(x, batch.y, task, batch.count, folding.of(batch))
    return replace(result, statistics=summarize_folds(rows, result.n_tasks, folding.n_folds))


def merge_digests(parts: Sequence[Digest]) -> Digest:
    """The digest of all the parts' rows."""
    if len(parts) == 1:
        return parts[0]
    whole = Digest(parts[0].rules, merge_surveys([part.survey for part in parts]))
    parts = [part for part in parts if part.survey.n_rows]
    if not parts or not whole.affordable or any(part.statistics is None for part in parts):
        return whole
    fix = "Use fewer features, or a Dask cluster, whose workers can share them."
    require_memory(2 * sum(map(getsizeof, parts)), "merging the tasks' statistics", fix)
    return replace(whole, statistics=merge([_renumbered(part, whole) for part in parts]))


def _renumbered(part: Digest, whole: Digest) -> Statistics:
    assert part.statistics is not None
    flags = np.array([whole.flag(name) for name in part.holed], dtype=np.intp)
    features = np.concatenate([part.encoder.index_in(whole.encoder), flags])
    statistics = select_features(part.statistics, np.flatnonzero(features >= 0))
    n_folds, labels = whole.folding.n_folds, part.folding.labels
    folds: Ints = np.arange(n_folds) if labels is None else labels.index_in(whole.survey.folds)
    members = part.survey.members.index_in(whole.survey.members)
    tasks = (np.append(folds, n_folds)[:, None] * whole.n_tasks + members).ravel()
    n_tasks, features = (n_folds + 1) * whole.n_tasks, features[features >= 0]
    if not np.array_equal(features, np.arange(whole.n_features)):
        return statistics.expand(tasks, n_tasks, features, whole.n_features)
    if not np.array_equal(tasks, np.arange(n_tasks)):
        return statistics.expand(tasks, n_tasks)
    return statistics


class DigestSource(Source):
    """A source of which only the digest is left."""

    has_rows = False

    def __init__(self, digest: Digest, roles: Roles) -> None:
        rules = digest.rules
        self._learn(rules.layout, roles, digest.survey, None)
        self.folding = rules.folding(roles, digest.survey)
        self._take_statistics(digest)

    def _take_statistics(self, digest: Digest) -> None:
        """Apply the schema's choices to the digest's statistics."""
        assert digest.statistics is not None
        encoder, n_tasks, n_folds = self.schema.encoder, digest.n_tasks, self.n_folds
        features = encoder.index_in(digest.encoder)
        flags, stand_in = np.full(encoder.width, -1), np.zeros(encoder.width)
        for name in encoder.spans:
            span = encoder.unflagged(name)
            flags[span], stand_in[span] = digest.flag(name), digest.rules.stand_ins.get(name, 0)
            if name in encoder.layout.flagged and features[span.stop] < 0:
                features[span.stop] = digest.flag(name)
        shift: Floats = np.zeros((0, encoder.width))
        if self.schema.roles.missing == "impute":
            totals = present_sums(digest.statistics, features, flags, stand_in)
            self._learn_means(totals.reshape(2, n_folds + 1, n_tasks, encoder.width).sum(axis=1))
            assert self.schema.means is not None
            shift = np.tile(self.schema.means[:-1] - stand_in, (n_folds + 1, 1))
        statistics = imputed(digest.statistics, features, flags, shift)
        if n_folds:
            self._by_fold = split_folds(statistics, n_tasks, n_folds)
        else:
            self._whole = statistics

    def reduce(self, function: Callable[[Rows], R], merge: Merge[R]) -> R:
        raise _rows_are_gone()

    def thinned(self, max_rows: int) -> Source:
        raise _rows_are_gone()


def _rows_are_gone() -> TandemfitError:
    return TandemfitError("This needs the rows, which partial_fit does not keep. Use fit.")
