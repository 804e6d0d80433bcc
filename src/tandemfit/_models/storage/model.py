"""A task model in a model file: its schema, and its records column by column."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._columns.schema_file import schema_from_file, schema_to_file
from tandemfit._io.columnar import Arrays
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._io.records import Column, Field, write_any
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.terms import Terms
from tandemfit._models.storage.automatic import OF_AUTOMATIC
from tandemfit._models.storage.records import CURVES, GROUP, OF_MODEL, OF_TERMS

_STRAIGHT = "straight/"


def model_to_file(model: FittedModel) -> Section:
    header, arrays = nest({"schema": schema_to_file(model.schema)}, straight=bool(model.straight))
    arrays |= _arrays(model, "")
    return header, arrays | (_arrays(model.straight, _STRAIGHT) if model.straight else {})


def _arrays(model: FittedModel, prefix: str) -> Arrays:
    arrays = GROUP.write(f"{prefix}groups", [*model.parts])
    arrays |= write_any(CURVES, f"{prefix}curves", [*model.terms.curves])
    for owner, fields in (model, OF_MODEL | OF_AUTOMATIC), (model.terms, OF_TERMS):
        for name, field in fields.items():
            arrays |= field.write(prefix + name, [getattr(owner, name)])
    return arrays


def model_from_file(file: ModelFile) -> FittedModel:
    model = _read(file, schema_from_file(file.section("schema")), "")
    if file.value("straight", bool):
        return replace(model, straight=_read(file, model.schema.without_curves(), _STRAIGHT))
    return model


def _read(file: ModelFile, schema: Schema, prefix: str) -> FittedModel:
    n_groups, n_tasks, n_levels = (
        schema.n_groups,
        np.bincount(schema.groups),
        [*map(len, schema.levels)],
    )
    if len(n_tasks) != n_groups or not n_tasks.all():
        raise file.damaged("one of its groups has no tasks")
    sizes = {"d": schema.n_features, "K": len(schema.predictors), "G": n_groups}
    sizes |= {"tasks": schema.n_tasks, "groupings": len(n_levels), "L": sum(n_levels)}

    def of_groups(path: str, field: Field) -> tuple[Any, ...]:
        return tuple(field.read(Column.of(file, prefix + path, n_groups, T=n_tasks, **sizes)))

    def singles(fields: Mapping[str, Field]) -> dict[str, Any]:
        return {
            name: f.read(Column.of(file, prefix + name, 1, **sizes))[0]
            for name, f in fields.items()
        }

    curves = of_groups("curves", CURVES) if schema.layout.curved else ()
    terms, parts = Terms(curves=curves, **singles(OF_TERMS)), of_groups("groups", GROUP)
    if n_levels != ([] if terms.intercepts is None else terms.intercepts.sizes.tolist()):
        raise file.damaged("its intercepts are not those of its levels")
    mean = file.section("arguments").header.get("log_output") == "mean"
    return FittedModel(
        schema, parts, terms=terms, predicts_mean=mean, **singles(OF_MODEL | OF_AUTOMATIC)
    )
