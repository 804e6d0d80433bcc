"""Rows that arrive a chunk at a time and are not kept."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tandemfit._columns.batch import Batch, make_batch
from tandemfit._columns.coded_holes import Fringes, with_codes
from tandemfit._columns.dates import Calendar
from tandemfit._columns.labels import Labels
from tandemfit._columns.layout import infer_layout
from tandemfit._columns.missing_codes import Fringe
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._columns.survey import Survey
from tandemfit._columns.table import as_columns
from tandemfit._columns.vectors import Coded
from tandemfit._engine.statistics import Statistics
from tandemfit._errors import TandemfitError
from tandemfit._limits import MAX_FEATURES, require_at_most
from tandemfit._sources.digest import Digest, DigestRules, DigestSource, digest, merge_digests
from tandemfit._sources.folding import count_folds, lists_rows
from tandemfit._sources.source import Source
from tandemfit._sources.weight_unit import WeightSample, needs_unit


@dataclass(frozen=True)
class Accumulator:
    """A merge costs as much as the larger side, so small chunks first gather among themselves."""

    digests: tuple[Digest, ...]
    """Each is at least twice the size of the next."""
    fringes: Fringes | None = None
    """Of the rows so far, where codes are read as missing."""
    weights: tuple[WeightSample, ...] | None = None
    """At most one, of the chunks with large weights; ``None`` once a fit has settled their unit."""

    @classmethod
    def start(
        cls, table: Any, y: Any, sample_weight: Any, roles: Roles, *, n_folds: int, seed: int
    ) -> "Accumulator":
        """The first chunk settles the columns' names and kinds."""
        _require_streamable(roles)
        columns = as_columns(table)
        # Terms need the rows again, so here "auto" means none.
        layout = replace(infer_layout(columns, y, roles), curved=(), inferred=frozenset())
        fringes = Fringes.of(layout, columns, y, sample_weight) if roles.reads_holes else None
        layout = with_codes(layout, fringes) if fringes else layout
        batch = make_batch(layout, columns, y, sample_weight, roles.missing)
        rules = DigestRules.of(layout, roles, batch, n_folds, seed)
        return cls((), fringes, ())._with(rules, batch)

    @classmethod
    def resume(
        cls, schema: Schema, statistics: Statistics, roles: Roles, *, n_folds: int, seed: int
    ) -> "Accumulator":
        """Go on from a fitted model. Its rows have no folds now, so they are never held out."""
        _require_streamable(roles, has_terms=schema.layout.has_terms)
        layout = schema.layout
        ranges = schema.ranges.items()
        stand_ins = {name: low for name, (low, _) in ranges if name not in layout.log_features}
        rules = DigestRules(
            layout, schema.roles.missing, count_folds(roles, n_folds), seed, stand_ins
        )
        earlier = Digest(rules, _survey_of(schema, round(statistics.count.sum())))
        first = earlier.folding.n_folds * schema.n_tasks
        stacked = statistics.expand(first + np.arange(schema.n_tasks), first + schema.n_tasks)
        fringes = None
        if schema.roles.reads_holes:
            features = {name: Fringe(*schema.ranges[name]) for name in layout.of_kind("number")}
            targets = (Fringe(np.nan, np.nan),) * len(layout.targets)
            fringes = Fringes(0, features, targets)
        return cls((replace(earlier, statistics=stacked),), fringes)

    def add(self, table: Any, y: Any, sample_weight: Any) -> "Accumulator":
        rules, earlier = self.digests[0].rules, self
        if self.fringes:
            found = Fringes.merge([self.fringes, Fringes.of(rules.layout, table, y, sample_weight)])
            digests = self.digests
            if (layout := with_codes(rules.layout, found, self.fringes)) is not rules.layout:
                rules = replace(rules, layout=layout)
                digests = tuple(replace(own, rules=rules) for own in digests)
            earlier = replace(self, digests=digests, fringes=found)
        batch = make_batch(rules.layout, table, y, sample_weight, rules.missing)
        return earlier._with(rules, batch)

    def source(self, roles: Roles) -> Source:
        whole = _checked(merge_digests(self.digests))
        if self.weights and needs_unit(whole.rules.layout, whole.survey):
            whole = whole.in_unit(self.weights[0].unit(whole.rules.layout))
        return DigestSource(whole, roles)

    def _with(self, rules: DigestRules, batch: Batch) -> "Accumulator":
        digests, latest, weights = list(self.digests), digest(rules, batch), self.weights
        if weights is not None and needs_unit(rules.layout, latest.survey):
            # What may prove to be an id would put every row in a cell of its own.
            ids = dict.fromkeys(latest.survey.serials, "")
            sample = WeightSample.of(rules.layout.without(ids), batch)
            weights = (WeightSample.merge([*weights, sample]),)
        while digests and digests[-1].size < 2 * latest.size:
            latest = merge_digests([digests.pop(), latest])
        return Accumulator((*digests, _checked(latest)), self.fringes, weights)


def _checked(digest: Digest) -> Digest:
    fix = "Drop some columns; a category gives a feature for each of its labels."
    require_at_most(digest.encoder.width, MAX_FEATURES, "features", fix)
    return digest


def _require_streamable(roles: Roles, *, has_terms: bool = False) -> None:
    if has_terms or (replace(roles, curves=False) if roles.is_automatic else roles).asks_for_terms:
        raise TandemfitError(
            "partial_fit keeps only each task's statistics, but random_intercepts and curves need "
            "to pass over the rows again. Give fit a Dask DataFrame, or the command your files: "
            "both are read in chunks. To add tasks and levels to a fitted model, use adapt."
            + " Text of many labels has random intercepts unless curves=False."
            * (has_terms and roles.is_automatic)
        )
    if roles.time is not None or lists_rows(roles.cv):
        raise TandemfitError(
            "partial_fit must give each row its fold on arrival, which time, a splitter or an "
            "array cannot. Add a column that names each row's fold or period, and give it as cv."
        )


def _survey_of(schema: Schema, n_rows: int) -> Survey:
    """What a schema remembers of its survey. The choices that it has made are not made again."""
    layout = schema.layout
    q = len(layout.targets)

    def nothing(n_parts: int) -> Labels:
        return Labels.of([Coded(np.empty(0, np.intp), np.empty(0))] * n_parts, 0)[0]

    return Survey(
        n_rows=max(n_rows, schema.n_tasks),
        n_incomplete=0,
        members=schema.members,
        ranges=schema.ranges,
        tallies=dict(schema.encoder.tallies),
        aliases={},
        holes={},
        serials={},
        target_range=np.tile([[-np.inf], [np.inf]], q),
        target_powers=np.zeros((4, q)),
        times=np.empty(0),
        folds=nothing(bool(layout.fold)),
        clusters=nothing(len(layout.cluster)),
        calendars=dict.fromkeys(layout.cycles, Calendar()),
    )
