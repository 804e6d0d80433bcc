"""The layout of a subspace rule in a model file. Every name here is part of the format."""

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._io.model_file import ModelFile
from tandemfit._models.storage.regression import Section, Shape, nest
from tandemfit._subspace.departures import DeparturePrior
from tandemfit._subspace.intercepts import Levels
from tandemfit._subspace.paper import PaperRule, StepPenalties
from tandemfit._subspace.rule import SubspaceRule
from tandemfit._subspace.spectrum import CommonSubspace


def write_subspace_rule(rule: SubspaceRule) -> Section:
    family = rule.family
    header, arrays = _write_steps(rule)
    return header, arrays | {
        "mean": family.mean,
        "spread": family.spread,
        "basis_uncertainty": family.uncertainty,
        "slack_grid": family.prior.slacks,
        "slack_shares": family.prior.shares,
        "noise": family.prior.noise,
        "intercept": rule.levels.intercept,
        "between_slopes": rule.levels.slopes,
        "intercept_variance": rule.levels.variance,
        "target_unit": rule.unit,
    }


def read_subspace_rule(file: ModelFile, shape: Shape) -> SubspaceRule:
    _, d, q = shape
    basis = _numbers(file, "basis", d, None)
    shares, rank = _positive(file, "slack_shares", None), basis.shape[1]
    slacks = _numbers(file, "slack_grid", len(shares))
    if (slacks < 0).any() or not np.isclose(shares.sum(), 1):
        raise file.damaged("its distribution of departures is not one")
    family = CommonSubspace(
        basis=basis,
        mean=_numbers(file, "mean", q, d),
        spread=_positive(file, "spread", q),
        uncertainty=_numbers(file, "basis_uncertainty", rank, rank),
        prior=DeparturePrior(slacks, shares, _positive(file, "noise", q)),
    )
    levels = Levels(
        intercept=_numbers(file, "intercept", q),
        slopes=_numbers(file, "between_slopes", q, d),
        variance=_numbers(file, "intercept_variance", q),
    )
    unit = _positive(file, "target_unit", q)
    return SubspaceRule(family, _read_penalties(file), levels, unit, *_read_outcome(file))


def write_paper_rule(rule: PaperRule, robust: SubspaceRule) -> Section:
    header, arrays = _write_steps(rule)
    published = header, arrays | {"mean": rule.mean}
    return nest({"published": published, "robust": write_subspace_rule(robust)})


def read_paper_rule(file: ModelFile, shape: Shape) -> tuple[PaperRule, SubspaceRule]:
    (_, d, q), own = shape, file.section("published")
    basis, mean = _numbers(own, "basis", d, None), _numbers(own, "mean", q, d)
    rule = PaperRule(basis, mean, _read_penalties(own), *_read_outcome(own))
    return rule, read_subspace_rule(file.section("robust"), shape)


def _write_steps(rule: SubspaceRule | PaperRule) -> Section:
    # Penalties may be infinite, which JSON cannot say.
    arrays = {"basis": rule.basis, "subspace_penalty": np.array(float(rule.penalties.subspace))}
    if rule.penalties.task is not None:
        arrays["task_penalty"] = np.array(float(rule.penalties.task))
    arrays["complexity"] = np.array(rule.penalties.complexity)
    arrays["objective"] = np.array(rule.objective)
    return {"converged": bool(rule.converged)}, arrays


def _read_penalties(file: ModelFile) -> StepPenalties:
    def penalty(key: str) -> float:
        value = float(file.array(key, ()))
        if not value >= 0:
            raise file.damaged(f"its {key} is negative or not a number")
        return value

    task = penalty("task_penalty") if "task_penalty" in file.arrays else None
    return StepPenalties(penalty("subspace_penalty"), task, float(_positive(file, "complexity")))


def _read_outcome(file: ModelFile) -> tuple[float, bool]:
    return float(file.array("objective", ())), file.value("converged", bool)


def _numbers(file: ModelFile, key: str, *shape: int | None) -> Floats:
    return file.array(key, shape, finite=True).astype(float, copy=False)


def _positive(file: ModelFile, key: str, *shape: int | None) -> Floats:
    values = _numbers(file, key, *shape)
    if (values <= 0).any():
        raise file.damaged(f"its array '{key}' holds values that are not positive")
    return values
