"""The fields that a model file keeps of each record. Every name here is part of the format.

A group has T tasks, d features and K linear predictors, of which its lines each hold q. The model
has ``tasks`` tasks in G groups, and L levels in ``groupings`` groupings.
"""

import numpy as np

from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.priors import Covariance, Isotropic
from tandemfit._engine.reduced import Shared
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics
from tandemfit._families import FAMILIES, family_named
from tandemfit._families.reliability import N_SHARES
from tandemfit._io.records import (
    Added,
    Codes,
    Field,
    Flags,
    Many,
    Maybe,
    Named,
    Numbers,
    OneOf,
    Record,
    Text,
)
from tandemfit._models.fitted.cluster_errors import ClusterErrors
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.lines import Lines, ResidualLines, WorkingLines
from tandemfit._models.fitted.rules import Blend, PublishedRule
from tandemfit._models.fitted.summaries import (
    AverageEffects,
    Findings,
    Likeness,
    Outline,
    PenaltyCurve,
    Pilot,
    RowCounts,
    Sharing,
    Shrinkage,
)
from tandemfit._models.fitted.terms import Curves, Intercepts
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._subspace.departures import DeparturePrior
from tandemfit._subspace.intercepts import Levels
from tandemfit._subspace.paper import PaperRule, StepPenalties
from tandemfit._subspace.rule import SubspaceRule
from tandemfit._subspace.spectrum import CommonSubspace
from tandemfit._terms.basis import Basis
from tandemfit._terms.forest import Forest, Trees
from tandemfit._terms.kernel import Kernel
from tandemfit._uncertainty.assessment import Assessment
from tandemfit._uncertainty.row_variance import Moments

_TINY = float(np.finfo(float).smallest_subnormal)


def _described_twice(statistics: Statistics) -> str | None:
    is_tall = np.bincount(statistics.tall, minlength=statistics.n_tasks)
    twice = (statistics.tall[1:] <= statistics.tall[:-1]).any() or is_tall[statistics.owner].any()
    return "it describes a task twice" if twice else None


def _no_distribution(prior: DeparturePrior) -> str | None:
    return None if np.isclose(prior.shares.sum(), 1) else "its random effects have no distribution"


def _no_number(penalties: StepPenalties) -> str | None:
    return (
        "a penalty is no number"
        if np.isnan([penalties.subspace, penalties.task or 0]).any()
        else None
    )


def _disordered(basis: Basis) -> str | None:
    starts, knots = basis.starts, basis.knots
    ordered = starts[0] == 0 and starts[-1] == len(knots) and (np.diff(starts) > 0).all()
    if not ordered or any((np.diff(some) <= 0).any() for some in np.split(knots, starts)):
        return "the knots of its curves are out of order"
    cut = len(basis.own_mixing) != len(basis.kernels[0].centres) + len(basis.features)
    return "its tasks' curves are cut" if cut else None


def _unlike_basis(curves: Curves) -> str | None:
    basis = curves.basis
    sizes = len(curves.coef), len(curves.task_variance), len(curves.profile)
    return None if sizes == (basis.width, basis.n_own, len(basis.knots)) else "its curves are cut"


def _lacks_predictors(part: GroupFit) -> str | None:
    found = sum(lines.coef.shape[2] for lines in part.lines)
    return None if found == part.test.shape[1] else "it lacks the lines of a target"


def _of_family(name: str) -> Record:
    return Record(family_named(name), **family_named(name).stored)


_SOLUTION = Record(
    Solution,
    prior=OneOf(
        isotropic=Record(
            Isotropic, slope=Numbers("T", low=0, fewest_axes=0), intercept=Numbers(low=0)
        ),
        covariance=Record(Covariance, matrix=Numbers("d+1", "d+1", fewest_axes=1)),
    ),
    shared=Record(
        Shared,
        coef=Numbers("d+1", "q"),
        spread=Numbers("d+1", "rank"),
        variance=Numbers(low=0),
        noise=Numbers("q", low=0),
    ),
)
_STEPS: dict[str, Field] = {
    "penalties": Record(
        StepPenalties,
        _no_number,
        subspace=Numbers(low=0, finite=False),
        task=Maybe(Numbers(low=0, finite=False)),
        complexity=Numbers(low=_TINY),
    ),
    "objective": Numbers(finite=False),
    "converged": Flags(),
}
_SUBSPACE = Record(
    SubspaceRule,
    family=Record(
        CommonSubspace,
        basis=Numbers("d", "rank"),
        mean=Numbers("q", "d"),
        spread=Numbers("q", low=_TINY),
        uncertainty=Numbers("rank", "rank"),
        prior=Record(
            DeparturePrior,
            _no_distribution,
            slacks=Numbers("grid", low=0),
            shares=Numbers("grid", low=_TINY),
            noise=Numbers("q", low=_TINY),
        ),
    ),
    levels=Record(Levels, intercept=Numbers("q"), slopes=Numbers("q", "d"), variance=Numbers("q")),
    unit=Numbers("q", low=_TINY),
    **_STEPS,
)
_RULE = OneOf(
    solution=_SOLUTION,
    subspace=_SUBSPACE,
    published=Record(
        PublishedRule,
        steps=Record(PaperRule, basis=Numbers("d", "rank"), mean=Numbers("q", "d"), **_STEPS),
        robust=_SUBSPACE,
    ),
    blend=Record(
        Blend,
        weights=Named(Numbers(low=0)),
        rules=Named(OneOf(solution=_SOLUTION, subspace=_SUBSPACE)),
        population=Numbers("d+1", "q"),
    ),
)
_COVARIANCE = Numbers("1", "d", "d", fewest_axes=2)
_LINES: dict[str, Field] = {
    "coef": Numbers("T", "d+1", "q"),
    "population": Numbers("d+1", "q"),
    "statistics": OneOf(
        counts=Record(RowCounts, count=Numbers("T", low=0), weight=Numbers("T", low=0)),
        whole=Record(
            Statistics,
            _described_twice,
            count=Numbers("T", low=0),
            weight=Numbers("T", low=0),
            mean=Numbers("T", "d+q"),
            tall=Codes("tall", below="T"),
            products=Numbers("tall", "d", "d+q"),
            squares=Numbers("tall", "q"),
            owner=Codes("rows", below="T"),
            values=Numbers("rows", "d+q"),
            row_weight=Numbers("rows", low=_TINY),
        ),
    ),
    "scaling": Record(
        Scaling,
        centre=Numbers("d+q"),
        gain=Numbers("d", low=0),
        intercept=Flags(),
        known_noise=Flags(),
    ),
    "weights": Record(
        TaskWeights, weight=Numbers("T", low=0), freedom=Numbers("T", "2", low=0), power=Numbers()
    ),
    "reference": _SOLUTION,
    "other_rule": Maybe(_RULE),
    "noise": Numbers("T", "q", low=0),
    "noise_prior": Record(NoisePrior, level=Numbers("q", low=0), strength=Numbers("q", low=0)),
    "scored": Flags("T"),
    "chosen_error": Maybe(Numbers("q", finite=False)),
    "outline": Maybe(
        Record(
            Outline,
            spread=Numbers("d+1", "rank"),
            moments=Record(Moments, within=_COVARIANCE, total=_COVARIANCE),
            frequency=Numbers("d", low=0),
            numbers=Numbers("T", "3"),
            prior_share=Numbers("2", "q"),
            new_task_error=Numbers("q", finite=False),
        )
    ),
    "task_results": Named(Numbers("T", "q", "d", finite=False, fewest_axes=1)),
}

GROUP = Record(
    GroupFit,
    _lacks_predictors,
    family=OneOf(**{name: _of_family(name) for name in FAMILIES}),
    lines=Many(
        OneOf(
            data=Record(Lines, **_LINES),
            residuals=Record(ResidualLines, **_LINES),
            working=Record(WorkingLines, **_LINES),
        )
    ),
    outlier_rows=Numbers("T"),
    shift=Maybe(Numbers("K")),
    least_variance=Maybe(Numbers("K", low=0)),
    weight_unit=Added(Numbers(low=0), 1.0),
    train=Numbers("T", "K", finite=False),
    test=Numbers("T", "K", finite=False),
    method=Text(),
    errors=Record(
        Assessment,
        count=Numbers("T", low=0),
        squares=Numbers("T", "3", "K", finite=False),
        covariance=Numbers("T", "3", "3", finite=False),
    ),
    notes=Many(Text()),
    pilot=Maybe(
        Record(
            Pilot,
            spectrum=Numbers("rank", low=0),
            alpha_shared=Numbers(low=0, finite=False),
            variances=Numbers("T", "2", low=0),
            test_risks=Numbers("T", "2", finite=False),
            diagonal=Numbers("T", "2", finite=False),
            shifted=Numbers("T", low=0),
            shows_signal=Flags(),
        )
    ),
)

CURVES = Record(
    Curves,
    _unlike_basis,
    basis=Record(
        Basis,
        _disordered,
        features=Codes("c", below="d"),
        knots=Numbers("knots"),
        starts=Codes("c+1", below="knots+1"),
        ranks=Numbers("knots"),
        centres=Numbers("centres", "c"),
        scales=Added(Maybe(Numbers("c", low=0))),
        mixing=Numbers("centres+c", "rank"),
        task_kernel=Added(
            Maybe(Record(Kernel, centres=Numbers("task_centres", "c"), scales=Numbers("c", low=0)))
        ),
        own_mixing=Numbers("task_raw", "o"),
        own_mean=Numbers("o"),
    ),
    coef=Numbers("m", "K"),
    task_coef=Numbers("T", "o", "K"),
    task_variance=Numbers("o", "K", low=0),
    new_task_variance=Numbers("K", low=0),
    profile=Numbers("knots", "K"),
    mean=Numbers("K"),
    band=Numbers("knots", "K", low=0),
    line=Numbers("d+1", "K"),
    rows=Numbers("T", low=0),
    trees=Many(
        Maybe(
            Record(
                Trees,
                forest=Record(
                    Forest,
                    Forest.fault,
                    value=Numbers("nodes"),
                    roots=Codes("trees", below="nodes", bits=32),
                    left=Codes("nodes", low=-1, below="nodes", bits=32),
                    feature=Codes("nodes", below="d+groupings+groupings+3", bits=32),
                ),
                share=Numbers(),
                low=Numbers(),
                high=Numbers(),
            )
        ),
        length="K",
    ),
    trees_see_prediction=Flags(),
    task_profile=Added(Maybe(Numbers("knots", "o"))),
)

INTERCEPTS = Record(
    Intercepts,
    sizes=Codes("groupings", below="L+1"),
    effects=Numbers("L", "K"),
    deviations=Numbers("L", "K", low=0),
    rows=Numbers("L", low=0),
    variances=Numbers("groupings", "K", low=0),
    noise=Numbers("K", low=0),
)

OF_TERMS: dict[str, Field] = {
    "intercepts": Maybe(INTERCEPTS),
    "line_variance": Maybe(Numbers("G", "d+1", "K", low=0)),
    "row_variance": Maybe(Numbers("K", low=0)),
}
_OF_TASKS, _OF_GROUPS = (Numbers(n, "d+1", "K", low=0, finite=False) for n in ("tasks", "G"))
_AVERAGE, _PAIRS = Numbers("d+1", "K", finite=False), Numbers("n", "n", finite=False)
_RISKS, _GAPS = Numbers("P", finite=False), Numbers("B", "c", finite=False)
_FINDINGS = Record(
    Findings,
    variance=_OF_TASKS,
    of_reference=Maybe(_OF_TASKS),
    information=Maybe(_OF_GROUPS),
    spread=_OF_GROUPS,
    unidentified=Flags("G", "d+1"),
    constant=Flags("G", "d+1"),
    slopes=Numbers("G", "d+1", "K", "2", finite=False),
    average=Record(
        AverageEffects,
        **dict.fromkeys(["estimate", "error", "dof", "spread"], _AVERAGE),
        collinear=Flags("d+1", "K"),
    ),
    scale=Numbers("d", low=0),
)
_SHARING = Record(
    Sharing,
    curve=Maybe(
        Record(PenaltyCurve, values=_RISKS, train=_RISKS, test=_RISKS, chosen=Numbers(finite=False))
    ),
    likeness=Maybe(
        Record(
            Likeness,
            tasks=Codes("n", below="tasks"),
            **dict.fromkeys(["signal", "similarity", "standard_error"], _PAIRS),
        )
    ),
    shrinkage=Many(Record(Shrinkage, places=Codes("c", below="d+1"), fitted=_GAPS, own=_GAPS)),
)

OF_MODEL: dict[str, Field] = {
    "exact": Flags(),
    "findings": Maybe(_FINDINGS),
    "sharing": Maybe(_SHARING),
    "about": Text(),
    "log_smearing": Added(Maybe(Numbers("K"))),
    "clustered": Maybe(
        Record(
            ClusterErrors,
            variance=Numbers("tasks", "d+1", "K", low=0, finite=False),
            n_clusters=Numbers("G", low=0),
        )
    ),
    "reliability": Maybe(Numbers("K", str(N_SHARES), "3")),
    "nonnegative": Maybe(Flags("tasks+1", "K")),
}
