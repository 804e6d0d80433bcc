"""The layout of a regression model in a model file. Every name here is part of the format."""

from dataclasses import replace

import numpy as np

from tandemfit._columns.schema_file import schema_from_file, schema_to_file
from tandemfit._engine.arrays import Floats
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import Statistics
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.families import Linked
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.outcome_fit import OutcomeFit, columns_of
from tandemfit._models.storage import rules
from tandemfit._models.storage.families import n_predictors, read_family, write_family
from tandemfit._models.storage.terms import read_terms, write_terms
from tandemfit._robust.odd_tasks import TaskWeights
from tandemfit._uncertainty.assessment import Assessment
from tandemfit._uncertainty.calibration import N_BINS
from tandemfit._uncertainty.widths import N_BANDS, Widths


def model_to_file(model: FittedModel) -> Section:
    parts = {
        _part_key(i, k): _write_part(column)
        for i, part in enumerate(model.parts)
        for k, column in enumerate(columns_of(part))
    }
    if isinstance(model.family, Linked):
        parts["outcome"] = write_family(model.family)
    if model.clustered is not None:
        parts["clusters"] = model.clustered.to_file()
    parts |= write_terms(model.terms)
    header, arrays = nest({"schema": schema_to_file(model.schema), **parts}, risk_about=model.about)
    if model.nonnegative is not None:
        arrays["nonnegative"] = model.nonnegative.astype(float)
    return header, arrays


def model_from_file(file: ModelFile) -> FittedModel:
    schema = schema_from_file(file.section("schema"))
    sizes = np.bincount(schema.groups).tolist()
    if len(sizes) != schema.n_groups or not all(sizes):
        raise file.damaged("one of its groups has no tasks")
    d, q = schema.n_features, len(schema.target_names)
    family = read_family(file, schema)
    parts = [
        _read_outcome_part(file, i, (n, d, n_predictors(schema)))
        if isinstance(family, Linked)
        else _read_part(file.section(_part_key(i, 0)), (n, d, q))
        for i, n in enumerate(sizes)
    ]
    clustered = (
        ClusterErrors.from_file(file.section("clusters"), schema)
        if "clusters" in file.header
        else None
    )
    terms = read_terms(file, schema, parts[0].coef.shape[2])
    about, mean = file.value("risk_about", str), file.section("arguments").header.get("log_output")
    model = FittedModel(schema, family, tuple(parts), about, clustered, terms, mean == "mean")
    if "nonnegative" not in file.arrays:
        return model
    return replace(model, nonnegative=file.numbers("nonnegative", schema.n_tasks + 1, q) > 0)


def _part_key(group: int, column: int) -> str:
    return f"part{group}" + f".{column}" * (column > 0)


def _read_outcome_part(file: ModelFile, group: int, shape: rules.Shape) -> GroupFit:
    n, d, q = shape
    columns = [_read_part(file.section(_part_key(group, k)), (n, d, 1)) for k in range(q)]
    return OutcomeFit.of(
        [replace(c, scaling=replace(c.scaling, known_noise=True)) for c in columns]
    )


def _write_part(part: GroupFit) -> Section:
    sections = {
        "statistics": _write_statistics(part.statistics),
        "reference": rules.write_solution(part.reference),
    }
    if part.rule is not part.reference:
        sections["rule"] = rules.write_rule(part.rule)
    header, arrays = nest(
        sections,
        intercept=part.scaling.intercept,
        risk_method=part.method,
        noise_weighting=part.weights.power,
        notes=list(part.notes),
    )
    if part.chosen_error is not None:
        arrays["new_task_error"] = part.chosen_error
    return header, arrays | {
        "centre": part.scaling.centre,
        "gain": part.scaling.gain,
        "coef": part.coef,
        "population": part.population,
        "task_weight": part.weights.weight,
        "task_freedom": part.weights.freedom,
        "wild_rows": part.wild,
        "noise": part.noise,
        "noise_level": part.noise_prior.level,
        "noise_strength": part.noise_prior.strength,
        "train_error": part.train,
        "test_error": part.test,
        "scored_rows": part.errors.count,
        "scored_squares": part.errors.squares,
        "scored_covariance": part.errors.covariance,
        "residual_counts": part.widths.counts,
        "width_predictions": part.widths.centres,
        "width_factors": part.widths.factors,
    }


def _read_part(file: ModelFile, shape: rules.Shape) -> GroupFit:
    n, d, q = shape
    reference = rules.read_solution(file.section("reference"), shape)
    centre, gain = file.numbers("centre", d + q), file.numbers("gain", d, low=0)
    return GroupFit(
        statistics=_read_statistics(file.section("statistics"), shape),
        scaling=Scaling(centre, gain, file.value("intercept", bool)),
        weights=TaskWeights(
            file.numbers("task_weight", n, low=0),
            file.numbers("task_freedom", n, 2, low=0),
            file.value("noise_weighting", float),
        ),
        wild=file.numbers("wild_rows", n),
        rule=rules.read_rule(file.section("rule"), shape) if "rule" in file.header else reference,
        reference=reference,
        coef=file.numbers("coef", n, d + 1, q),
        population=file.numbers("population", d + 1, q),
        noise=file.numbers("noise", n, q, low=0),
        noise_prior=NoisePrior(
            file.numbers("noise_level", q, low=0), file.numbers("noise_strength", q, low=0)
        ),
        train=file.array("train_error", (n, q)),
        test=file.array("test_error", (n, q)),
        method=file.value("risk_method", str),
        errors=Assessment(
            file.numbers("scored_rows", n, low=0),
            file.array("scored_squares", (n, 3, q)),
            file.array("scored_covariance", (n, 3, 3)),
        ),
        widths=Widths(
            file.numbers("width_predictions", q, N_BANDS),
            file.numbers("width_factors", q, N_BANDS, low=0),
            _read_counts(file, q),
        ),
        notes=tuple(map(str, file.value("notes", list))),
        chosen_error=file.array("new_task_error", (q,))
        if "new_task_error" in file.arrays
        else None,
    )


def _read_counts(file: ModelFile, q: int) -> Floats:
    if "residual_sizes" in file.arrays:  # format 1 has one histogram for all bands and both sides
        return file.numbers("residual_sizes", q, N_BINS)[:, None, None]
    counts = file.numbers("residual_counts", q, None, None, N_BINS)
    if counts.shape[1] not in (1, N_BANDS) or counts.shape[2] not in (1, 2):
        raise file.damaged("its residuals are in an unknown number of bands")
    return counts


def _write_statistics(statistics: Statistics) -> Section:
    return {}, {
        "count": statistics.count,
        "weight": statistics.weight,
        "mean": statistics.mean,
        "tall_tasks": statistics.tall.astype(np.int64),
        "cross_products": statistics.products,
        "target_squares": statistics.squares,
        "row_tasks": statistics.owner.astype(np.int64),
        "rows": statistics.values,
        "row_weights": statistics.row_weight,
    }


def _read_statistics(file: ModelFile, shape: rules.Shape) -> Statistics:
    n, d, q = shape
    tall, owner = file.codes("tall_tasks", n), file.codes("row_tasks", n)
    if (np.diff(tall) <= 0).any() or np.isin(owner, tall).any():
        raise file.damaged("it describes a task twice")
    row_weight = file.numbers("row_weights", len(owner), low=0)
    if not row_weight.all():
        raise file.damaged("it holds a row without weight")
    return Statistics(
        count=file.numbers("count", n, low=0),
        weight=file.numbers("weight", n, low=0),
        mean=file.numbers("mean", n, d + q),
        tall=tall,
        products=file.numbers("cross_products", len(tall), d, d + q),
        squares=file.numbers("target_squares", len(tall), q),
        owner=owner,
        values=file.numbers("rows", len(owner), d + q),
        row_weight=row_weight,
    )
