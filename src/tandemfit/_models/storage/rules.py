"""The layout of each kind of rule in a model file. Every name here is part of the format."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tandemfit._engine.priors import Covariance, Isotropic, Prior
from tandemfit._engine.reduced import Shared
from tandemfit._engine.solver import Solution
from tandemfit._io.model_file import ModelFile, Section, nest
from tandemfit._models.fitted.rules import Blend, PublishedRule, Rule
from tandemfit._models.storage import subspace
from tandemfit._subspace.rule import SubspaceRule

Shape = tuple[int, int, int]
"""The numbers of tasks, features and targets."""


def write_rule(rule: Rule) -> Section:
    return _WRITERS[type(rule)](rule)


def read_rule(file: ModelFile, shape: Shape) -> Rule:
    """Each kind is known by an entry that its header alone has."""
    if "weights" in file.header:
        return _read_blend(file, shape)
    if "prior" in file.header:
        return read_solution(file, shape)
    return (
        subspace.read_paper_rule if "published" in file.header else subspace.read_subspace_rule
    )(file, *shape[1:])


def _write_blend(blend: Blend) -> Section:
    sections = {name: write_rule(rule) for name, rule in blend.rules.items()}
    header, arrays = nest(sections, weights=dict(blend.weights))
    return header, {**arrays, "population": blend.population}


def _read_blend(file: ModelFile, shape: Shape) -> Blend:
    weights = {name: float(weight) for name, weight in file.value("weights", dict).items()}
    rules = {name: read_rule(file.section(name), shape) for name in weights if weights[name] > 0}
    return Blend(weights, rules, file.numbers("population", shape[1] + 1, shape[2]))


def write_solution(solution: Solution) -> Section:
    prior, shared = solution.prior, solution.shared
    arrays = {"coef": shared.coef, "posterior_root": shared.spread, "noise": shared.noise}
    arrays["shared_variance"] = np.array(float(shared.variance))
    if isinstance(prior, Isotropic):
        arrays["slope_variance"] = np.array(prior.slope, float)
        arrays["intercept_variance"] = np.array(prior.intercept, float)
        return {"prior": "per task" if np.ndim(prior.slope) else "isotropic"}, arrays
    matrix = prior.covariance(len(shared.coef)).matrix
    return {"prior": "diagonal" if matrix.ndim == 1 else "full"}, {**arrays, "covariance": matrix}


def read_solution(file: ModelFile, shape: Shape) -> Solution:
    (n, d, q), kind = shape, file.value("prior", str)
    prior: Prior
    if kind in ("isotropic", "per task"):
        slope = file.numbers("slope_variance", *[n] * (kind == "per task"), low=0)
        intercept = float(file.numbers("intercept_variance", low=0))
        prior = Isotropic(slope if slope.ndim else float(slope), intercept)
    elif kind == "diagonal":
        prior = Covariance(file.numbers("covariance", d + 1, low=0))
    else:
        prior = Covariance(file.numbers("covariance", d + 1, d + 1))
    coef, root = file.numbers("coef", d + 1, q), file.numbers("posterior_root", d + 1, None)
    variance = float(file.numbers("shared_variance", low=0))
    return Solution(prior, Shared(coef, root, variance, file.numbers("noise", q, low=0)))


_WRITERS: dict[type, Callable[[Any], Section]] = {
    Solution: write_solution,
    Blend: _write_blend,
    SubspaceRule: subspace.write_subspace_rule,
    PublishedRule: subspace.write_paper_rule,
}
