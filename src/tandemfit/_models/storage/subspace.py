"""The layout of a subspace rule in a model file. Every name here is part of the format."""

import numpy as np

from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._models.fitted.rules import PublishedRule
from tandemfit._subspace.departures import DeparturePrior
from tandemfit._subspace.intercepts import Levels
from tandemfit._subspace.paper import PaperRule, StepPenalties
from tandemfit._subspace.rule import SubspaceRule
from tandemfit._subspace.spectrum import CommonSubspace

_TINY = float(np.finfo(float).smallest_subnormal)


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


def read_subspace_rule(file: ModelFile, d: int, q: int) -> SubspaceRule:
    basis = file.numbers("basis", d, None)
    shares, rank = file.numbers("slack_shares", None, low=_TINY), basis.shape[1]
    slacks = file.numbers("slack_grid", len(shares))
    if (slacks < 0).any() or not np.isclose(shares.sum(), 1):
        raise file.damaged("its distribution of departures is not one")
    family = CommonSubspace(
        basis=basis,
        mean=file.numbers("mean", q, d),
        spread=file.numbers("spread", q, low=_TINY),
        uncertainty=file.numbers("basis_uncertainty", rank, rank),
        prior=DeparturePrior(slacks, shares, file.numbers("noise", q, low=_TINY)),
    )
    levels = Levels(
        intercept=file.numbers("intercept", q),
        slopes=file.numbers("between_slopes", q, d),
        variance=file.numbers("intercept_variance", q),
    )
    unit = file.numbers("target_unit", q, low=_TINY)
    return SubspaceRule(family, _read_penalties(file), levels, unit, *_read_outcome(file))


def write_paper_rule(both: PublishedRule) -> Section:
    rule, robust = both.steps, both.robust
    header, arrays = _write_steps(rule)
    published = header, arrays | {"mean": rule.mean}
    return nest({"published": published, "robust": write_subspace_rule(robust)})


def read_paper_rule(file: ModelFile, d: int, q: int) -> PublishedRule:
    own = file.section("published")
    basis, mean = own.numbers("basis", d, None), own.numbers("mean", q, d)
    rule = PaperRule(basis, mean, _read_penalties(own), *_read_outcome(own))
    return PublishedRule(rule, read_subspace_rule(file.section("robust"), d, q))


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
    return StepPenalties(
        penalty("subspace_penalty"), task, float(file.numbers("complexity", low=_TINY))
    )


def _read_outcome(file: ModelFile) -> tuple[float, bool]:
    return float(file.array("objective", ())), file.value("converged", bool)
