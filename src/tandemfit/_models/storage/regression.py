"""The layout of a regression model in a model file. Every name here is part of the format."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._columns.schema_file import schema_from_file, schema_to_file
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.priors import Covariance, Isotropic, Prior
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Shared, Solution
from tandemfit._engine.statistics import Statistics
from tandemfit._io.model_file import ModelFile
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.cluster_errors import ClusterErrors
from tandemfit._models.fitting.share_within import members
from tandemfit._models.fitting.training import Rule
from tandemfit._robust.odd_tasks import TaskWeights
from tandemfit._uncertainty.assessment import Assessment
from tandemfit._uncertainty.calibration import N_BINS
from tandemfit._uncertainty.widths import N_BANDS, Widths

Section = tuple[dict[str, Any], dict[str, NDArray[Any]]]
"""A header, and named arrays."""
Shape = tuple[int, int, int]
"""The numbers of tasks, features and targets."""


def nest(sections: Mapping[str, Section], **header: Any) -> Section:
    """One section that holds the others, as ``ModelFile.section`` finds them."""
    arrays = {
        f"{name}/{key}": array for name, (_, own) in sections.items() for key, array in own.items()
    }
    return {**header, **{name: own for name, (own, _) in sections.items()}}, arrays


def model_to_file(model: FittedModel, write_rule: Callable[[Any], Section]) -> Section:
    parts = {f"part{i}": _write_part(part, write_rule) for i, part in enumerate(model.parts)}
    if model.clustered is not None:
        parts["clusters"] = model.clustered.to_file()
    return nest({"schema": schema_to_file(model.schema), **parts}, risk_about=model.about)


def model_from_file(file: ModelFile, read_rule: Callable[[ModelFile, Shape], Rule]) -> FittedModel:
    schema = schema_from_file(file.section("schema"))
    sizes = [len(tasks) for tasks in members(schema.groups)]
    if len(sizes) != schema.n_groups or not all(sizes):
        raise file.damaged("one of its groups has no tasks")
    d, q = schema.n_features, len(schema.target_names)
    parts = [
        _read_part(file.section(f"part{i}"), (n, d, q), read_rule) for i, n in enumerate(sizes)
    ]
    clustered = (
        ClusterErrors.from_file(file.section("clusters"), schema)
        if "clusters" in file.header
        else None
    )
    return FittedModel(schema, tuple(parts), file.value("risk_about", str), clustered)


def write_solution(solution: Solution) -> Section:
    prior, shared = solution.prior, solution.shared
    arrays = {"coef": shared.coef, "posterior_root": shared.spread, "noise": shared.noise}
    arrays["shared_variance"] = np.array(float(shared.variance))
    if isinstance(prior, Isotropic):
        arrays["slope_variance"] = np.array(prior.slope, float)
        arrays["intercept_variance"] = np.array(prior.intercept, float)
        return {"prior": "per task" if np.ndim(prior.slope) else "isotropic"}, arrays
    kind = "diagonal" if prior.matrix.ndim == 1 else "full"
    return {"prior": kind}, {**arrays, "covariance": prior.matrix}


def read_solution(file: ModelFile, shape: Shape) -> Solution:
    (n, d, q), kind = shape, file.value("prior", str)
    prior: Prior
    if kind in ("isotropic", "per task"):
        slope = _variances(file, "slope_variance", *[n] * (kind == "per task"))
        intercept = float(_variances(file, "intercept_variance"))
        prior = Isotropic(slope if slope.ndim else float(slope), intercept)
    elif kind == "diagonal":
        prior = Covariance(_variances(file, "covariance", d + 1))
    else:
        prior = Covariance(_numbers(file, "covariance", d + 1, d + 1))
    coef, root = _numbers(file, "coef", d + 1, q), _numbers(file, "posterior_root", d + 1, None)
    variance = float(_variances(file, "shared_variance"))
    return Solution(prior, Shared(coef, root, variance, _variances(file, "noise", q)))


def _write_part(part: GroupFit, write_rule: Callable[[Any], Section]) -> Section:
    sections = {
        "statistics": _write_statistics(part.statistics),
        "reference": write_solution(part.reference),
    }
    if part.rule is not part.reference:
        sections["rule"] = write_rule(part.rule)
    header, arrays = nest(
        sections,
        intercept=part.scaling.intercept,
        risk_method=part.method,
        noise_weighting=part.weights.power,
        notes=list(part.notes),
    )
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
        "residual_sizes": part.calibration,
        "width_predictions": part.widths.centres,
        "width_factors": part.widths.factors,
    }


def _read_part(
    file: ModelFile, shape: Shape, read_rule: Callable[[ModelFile, Shape], Rule]
) -> GroupFit:
    n, d, q = shape
    reference = read_solution(file.section("reference"), shape)
    centre, gain = _numbers(file, "centre", d + q), _variances(file, "gain", d)
    return GroupFit(
        statistics=_read_statistics(file.section("statistics"), shape),
        scaling=Scaling(centre, gain, file.value("intercept", bool)),
        weights=TaskWeights(
            _variances(file, "task_weight", n),
            _variances(file, "task_freedom", n, 2),
            file.value("noise_weighting", float),
        ),
        wild=_numbers(file, "wild_rows", n),
        rule=read_rule(file.section("rule"), shape) if "rule" in file.header else reference,
        reference=reference,
        coef=_numbers(file, "coef", n, d + 1, q),
        population=_numbers(file, "population", d + 1, q),
        noise=_variances(file, "noise", n, q),
        noise_prior=NoisePrior(
            _variances(file, "noise_level", q), _variances(file, "noise_strength", q)
        ),
        train=file.array("train_error", (n, q)),
        test=file.array("test_error", (n, q)),
        method=file.value("risk_method", str),
        errors=Assessment(
            _variances(file, "scored_rows", n),
            file.array("scored_squares", (n, 3, q)),
            file.array("scored_covariance", (n, 3, 3)),
        ),
        calibration=_numbers(file, "residual_sizes", q, N_BINS),
        widths=Widths(
            _numbers(file, "width_predictions", q, N_BANDS),
            _variances(file, "width_factors", q, N_BANDS),
        ),
        notes=tuple(map(str, file.value("notes", list))),
    )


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


def _read_statistics(file: ModelFile, shape: Shape) -> Statistics:
    n, d, q = shape
    tall, owner = _codes(file, "tall_tasks", n), _codes(file, "row_tasks", n)
    if (np.diff(tall) <= 0).any() or np.isin(owner, tall).any():
        raise file.damaged("it describes a task twice")
    row_weight = _variances(file, "row_weights", len(owner))
    if not row_weight.all():
        raise file.damaged("it holds a row without weight")
    return Statistics(
        count=_variances(file, "count", n),
        weight=_variances(file, "weight", n),
        mean=_numbers(file, "mean", n, d + q),
        tall=tall,
        products=_numbers(file, "cross_products", len(tall), d, d + q),
        squares=_numbers(file, "target_squares", len(tall), q),
        owner=owner,
        values=_numbers(file, "rows", len(owner), d + q),
        row_weight=row_weight,
    )


def _numbers(file: ModelFile, key: str, *shape: int | None) -> Floats:
    return file.array(key, shape, finite=True).astype(float, copy=False)


def _variances(file: ModelFile, key: str, *shape: int) -> Floats:
    values = _numbers(file, key, *shape)
    if (values < 0).any():
        raise file.damaged(f"its array '{key}' holds negative values")
    return values


def _codes(file: ModelFile, key: str, n_tasks: int) -> Ints:
    codes = file.array(key, [None], kinds="i").astype(np.intp)
    if ((codes < 0) | (codes >= n_tasks)).any():
        raise file.damaged(f"its array '{key}' holds codes that are out of range")
    return codes
