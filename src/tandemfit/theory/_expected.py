"""Risk and best penalties for a population whose truth is known."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._text import Table, format_number
from tandemfit.theory._records import Penalty, Printable, Risk, RiskCurve, curve_values
from tandemfit.theory._risk.design import Design, as_design, as_number, per_task
from tandemfit.theory._risk.equivalent import risk_path
from tandemfit.theory._risk.optimum import minimize_risk
from tandemfit.theory._risk.spectra import Spectra, spectra_of


@dataclass(frozen=True, eq=False, repr=False)
class Optimum(Printable):
    """The penalties with the lowest test risk, averaged over tasks, and the risk there."""

    alpha_shared: float
    alpha_task: float | Floats
    """A number, or (T,) when each task has its own."""
    risk: Risk

    def table(self) -> Table:
        n_tasks = len(self.risk.test)
        return Table(
            {
                "task": np.arange(n_tasks),
                "alpha_task": np.full(n_tasks, self.alpha_task),
                "train": self.risk.train,
                "test": self.risk.test,
            },
            title=f"Best penalties: alpha_shared {format_number(self.alpha_shared)},"
            f" mean test risk {format_number(self.risk.test.mean())}.",
        )


def expected_risk(
    coef: ArrayLike,
    n_samples: ArrayLike,
    noise_var: ArrayLike,
    alpha_shared: float,
    alpha_task: ArrayLike,
    covariance: ArrayLike | None = None,
) -> Risk:
    """Each task's training and test risk under `SharedRidge`, before any data is collected.

    The model has no intercept and does not standardise. The result is the limit for many rows
    and features at a fixed ratio, and needs independent rows with light tails.

    Parameters
    ----------
    coef
        The true coefficients, (T, d) or (T, q, d) like a model's ``coef_``.
    n_samples, noise_var, alpha_task
        A number, or one for each task. The noise variance is summed over targets.
    alpha_shared
        ``inf`` gives separate ridges, as ``alpha_task=inf`` gives one pooled ridge.
    covariance
        Of the features: (d, d) or (T, d, d). ``None`` is the identity.
    """
    design = as_design(coef, n_samples, noise_var, covariance)
    penalties = _shared(alpha_shared), _task(alpha_task, design)
    return risk_at(spectra_of(design), design, *penalties)


def expected_curve(
    coef: ArrayLike,
    n_samples: ArrayLike,
    noise_var: ArrayLike,
    *,
    alpha_shared: float | None = None,
    alpha_task: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    values: ArrayLike | None = None,
) -> RiskCurve:
    """`expected_risk`, averaged over tasks, as the penalty that is left out takes ``values``.

    The default is 50 values, within a factor of 1,000 of a typical gram matrix's eigenvalues.
    """
    design = as_design(coef, n_samples, noise_var, covariance)
    spectra = spectra_of(design)
    typical = float(np.mean(design.count[:, None] * spectra.eigen)) or 1.0
    over: Penalty = "alpha_shared" if alpha_shared is None else "alpha_task"
    points = curve_values(over, values, typical / 1000, typical * 1000)
    shape = len(points), len(design.count)
    if alpha_shared is None and alpha_task is not None:
        shared, task = points, _task(alpha_task, design)
    elif alpha_task is None and alpha_shared is not None:
        shared, task = np.full(len(points), _shared(alpha_shared)), points[:, None]
    else:
        raise TandemfitError(
            "Give exactly one of alpha_shared and alpha_task. The curve runs over the other."
        )
    path = risk_path(spectra, design, shared, np.broadcast_to(task, shape))
    train, test = np.array([p.train for p in path]), np.array([p.test for p in path])
    return RiskCurve(over, points, train.mean(axis=1), test.mean(axis=1), train, test)


def optimal_penalties(
    coef: ArrayLike,
    n_samples: ArrayLike,
    noise_var: ArrayLike,
    *,
    alpha_shared: float | None = None,
    alpha_task: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    per_task: bool = False,
) -> Optimum:
    """Minimise `expected_risk`'s test risk, averaged over tasks, for any number of tasks.

    A penalty that is given stays fixed. ``per_task=True`` finds an ``alpha_task`` for each task.
    The search is local, and a penalty that should be zero or infinite ends far out but finite.
    """
    if alpha_task is not None and (per_task or alpha_shared is not None):
        raise TandemfitError(
            "alpha_task is fixed, so per_task=True has nothing to choose. Leave one of them out."
            if per_task
            else "Both penalties are fixed. Leave one out, or call expected_risk."
        )
    design = as_design(coef, n_samples, noise_var, covariance)
    spectra = spectra_of(design)
    shared, task = minimize_risk(
        spectra,
        design,
        None if alpha_shared is None else _shared(alpha_shared),
        None if alpha_task is None else _task(alpha_task, design),
        each_task=per_task,
    )
    several = per_task or np.any(task != task[0])
    risk = risk_at(spectra, design, shared, task)
    return Optimum(shared, task if several else float(task[0]), risk)


def risk_at(spectra: Spectra, design: Design, alpha_shared: float, alpha_task: Floats) -> Risk:
    (terms,) = risk_path(spectra, design, np.array([alpha_shared]), alpha_task[None])
    return Risk(terms.train, terms.test, terms.signal, terms.noise)


def _shared(alpha_shared: float) -> float:
    return as_number(alpha_shared, "alpha_shared", low=0, infinite=True)


def _task(alpha_task: ArrayLike, design: Design) -> Floats:
    return per_task(alpha_task, "alpha_task", len(design.count), infinite=True)
