"""Add tasks to a fitted model, whose shared part stays as it is."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Ints
from tandemfit._errors import TandemfitError
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.share_within import members
from tandemfit._sources import Source
from tandemfit._text import counted, listing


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
    _check_newcomers(old, schema, new.count[place] > 0 if existing == "refuse" else None)
    parts = []
    for part, before, tasks in zip(model.parts, model.members, members(schema.groups), strict=True):
        if new.count[tasks].any():
            part = part.with_room(np.searchsorted(tasks, place[before]), len(tasks))
            part = prepare(part, schema, tasks).adapted(
                new.take(tasks), keep_old_rows=existing == "update", robust=robust
            )
        parts.append(part)
    clustered = model.clustered and model.clustered.adapted(place, new.count > 0)
    return replace(model, schema=schema, parts=tuple(parts), clustered=clustered)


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
