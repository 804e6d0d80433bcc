"""Tasks whose coefficients lie near one low-dimensional subspace."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tandemfit._arguments import require_choice
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.factors import Factors
from tandemfit._engine.parallel import parallel_map
from tandemfit._errors import TandemfitError, notify
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.rules import PublishedRule
from tandemfit._models.fitting.training import Fit, Learned, Training
from tandemfit._subspace import fitting
from tandemfit._subspace.basis import angles, turned_bases
from tandemfit._subspace.gaussian import nearest_gaussian, recentred
from tandemfit._subspace.paper import PaperRule, count_nearly_singular
from tandemfit._subspace.rule import SubspaceRule
from tandemfit._subspace.tasks import Tasks
from tandemfit._text import counted, format_number, listing


@dataclass(kw_only=True, eq=False, repr=False)
class SubspaceRegressor(TaskRegressor, home="tandemfit"):
    """Similar linear representations (Tian, Gu and Feng), robust to outlier tasks.

    With f_t a task's mean squared error over 2, step 1 minimises

        Σ_t (n_t/N) [f_t(A_t θ_t) + C1 √(r (p + log T)/n_t) ‖A_t A_tᵀ − Ā Āᵀ‖₂]

    over orthonormal p × r bases A_t and Ā, and step 2 minimises for each task

        f_t(β) + C2 √((p + log T)/n_t) ‖β − A_t θ_t‖₂.

    With numbers for the penalties, ``fit_intercept=False`` and ``standardize=False`` this is
    exactly the paper's estimator. Otherwise the penalties are in units of the estimated noise and
    signal, step 1 has a small ridge, and outlier tasks have no say in Ā. The arguments that all
    estimators share are described in ``TandemRegressor``.

    Parameters
    ----------
    rank
        r. ``"auto"`` counts the directions that stand above the noise, and may find none.
    method
        ``"spectral"`` skips step 1, and takes Ā from the single-task fits' singular vectors.
    subspace_penalty
        C1, from 0 to infinity, where every A_t is Ā. ``"auto"`` chooses on held-out rows.
    task_penalty
        C2, from 0, which gives single-task least squares, to infinity, which skips step 2.
        ``"auto"`` sets one for each task, by its distance from the subspace.
    """

    rank: int | Literal["auto"] = "auto"
    method: Literal["penalized", "spectral"] = "penalized"
    subspace_penalty: float | Literal["auto"] = "auto"
    task_penalty: float | Literal["auto"] = "auto"

    @property
    def rank_(self) -> Any:
        return self._by_group(lambda lines: _steps(lines).basis.shape[1])

    @property
    def components_(self) -> Any:
        """(rank, features) orthonormal rows that span the subspace, in the units of ``coef_``.

        They are ordered by how much of the related tasks' coefficients they hold.
        """
        return self._by_group(lambda lines: _in_user_units(lines, _ordered_basis(lines)).T)

    @property
    def angles_(self) -> Floats:
        """(tasks,) or (tasks, targets): radians between each task's own subspace and Ā.

        They are measured on the standardised features, unless ``standardize`` is off.
        """
        return self._targets_last(self._angles())

    @property
    def outlier_tasks_(self) -> NDArray[Any]:
        """The labels of the tasks that are far from the subspace, or far noisier than the rest."""
        return self.tasks_[self._is_outlier()]

    @property
    def objective_(self) -> Any:
        """Step 1's value: the paper's in its exact setting, else in units of the noise."""
        return self._by_group(lambda lines: _steps(lines).objective)

    @property
    def subspace_penalty_(self) -> Any:
        return self._by_group(lambda lines: _steps(lines).penalties.subspace)

    @property
    def task_penalty_(self) -> float | Floats:
        """The number given or, for ``"auto"``, the least that gives each task's fit."""
        if not isinstance(self.task_penalty, str):
            return float(self.task_penalty)
        return self._targets_last(self._by_task(partial(_result, "task_penalties")))

    def task_bases(self) -> Any:
        """The orthonormal A_t, (tasks, features, rank) or (tasks, targets, features, rank).

        Each is Ā turned in one plane until it holds the task's coefficients; in the paper's exact
        setting, those of step 1.
        """

        def bases(lines: Lines) -> Floats:
            each = _in_user_units(lines, turned_bases(_ordered_basis(lines), _held_slopes(lines)))
            return each[:, 0] if self._fitted.schema.layout.flat else each

        return self._by_group(bases)

    def _angles(self) -> Floats:
        return self._by_task(lambda lines: angles(_steps(lines).basis, _held_slopes(lines)))

    def _is_outlier(self) -> Bools:
        return self._by_task(lambda lines: _outliers(lines).astype(float)) > 0

    def _check_arguments(self) -> None:
        super()._check_arguments()
        require_choice("method", self.method, ["penalized", "spectral"])
        for name, kind, least, wanted in (
            ("rank", Integral, 1, "a whole number from 1"),
            ("subspace_penalty", Real, 0, "a number from 0 to infinity"),
            ("task_penalty", Real, 0, "a number from 0 to infinity"),
        ):
            value: Any = getattr(self, name)
            is_number = isinstance(value, kind) and not isinstance(value, bool)
            if not (value >= least if is_number else isinstance(value, str) and value == "auto"):
                raise TandemfitError(f"{name} must be 'auto' or {wanted}; got {value!r}.")

    def _learn(self, training: Training, schema: Schema) -> Learned:
        rank = None if isinstance(self.rank, str) else int(self.rank)
        if rank is not None and rank > schema.n_features:
            raise TandemfitError(
                f"rank is {rank}, but there are only {counted(schema.n_features, 'feature')}. "
                "Lower it, or use rank='auto'."
            )
        spectral = self.method == "spectral"
        subspace = np.inf if spectral else _number(self.subspace_penalty)
        task = _number(self.task_penalty)
        exact = not (self.fit_intercept or self.standardize or subspace is None or task is None)
        settings = fitting.Settings(rank, spectral, np.inf, task, exact)

        whole, folds = training.whole, training.splits[1:]
        tried: list[SubspaceRule] = []
        if subspace is None:
            pairs = ((fold.train, fold.held) for fold in folds if fold.held is not None)
            subspace, tried = fitting.choose_subspace_penalty(pairs, settings)
        settings = replace(settings, subspace_penalty=subspace)
        rule = fitting.learn(whole, settings)
        _warn_of_doubts(rule, whole)
        rest = parallel_map(
            lambda fold: fitting.learn(fold.train, settings, rule), folds[len(tried) :]
        )
        fitted = list(zip([rule, *tried, *rest], training.splits, strict=True))
        coefs = list(parallel_map(lambda pair: pair[0].coefficients(pair[1].train), fitted))

        robust = (
            rule
            if isinstance(rule, SubspaceRule)
            else fitting.learn_family(whole, rule.basis.shape[1])
        )
        gaussian = nearest_gaussian(whole, robust, coefs[0], rule.population)
        references = [Fit.of(s.train, recentred(gaussian, own.population)) for own, s in fitted]
        kept = PublishedRule(rule, robust) if isinstance(rule, PaperRule) else rule
        return Learned(kept, coefs, references)

    def _task_results(self, lines: Lines) -> dict[str, Floats]:
        names = ["outliers", "task_penalties"] + ["held_slopes"] * _holds_own_slopes(lines)
        return {name: _result(name, lines) for name in names}

    def _choices(self) -> dict[str, Any]:
        choices = {"rank": self.rank_, "subspace_penalty": self.subspace_penalty_}
        return choices | {"outlier_tasks": self.outlier_tasks_.tolist()}

    def _diagnostics(self) -> tuple[dict[str, Any], list[str]]:
        outlier, degrees = self._is_outlier(), np.degrees(self._angles()).max(axis=1)
        labels, n_features = self.tasks_[outlier].tolist(), self._fitted.schema.n_features
        ranks = sorted({_steps(lines).basis.shape[1] for lines in self._lines})
        told = ["", "No outlier tasks."]
        if labels:
            told[1] = f"{counted(len(labels), 'outlier task')}, unlike the rest: {listing(labels)}."
        if not ranks[-1]:
            told.append(
                "No shared direction stands above the noise, so the tasks are fitted apart."
            )
        elif not outlier.all():
            span = f"{ranks[0]} to {ranks[-1]}, by group," if len(ranks) > 1 else ranks[0]
            told.append(
                f"The shared subspace has rank {span} among {counted(n_features, 'feature')}. A "
                f"typical task is {format_number(np.round(np.median(degrees[~outlier]), 1))} "
                "degrees from it."
            )
        if not all(_steps(lines).converged for lines in self._lines):
            told.append("Step 1 stopped before it converged.")
        return {"outlier": outlier, "angle": np.round(degrees, 1)}, told


def _number(value: float | str) -> float | None:
    return None if isinstance(value, str) else float(value)


def _warn_of_doubts(rule: SubspaceRule | PaperRule, factors: Factors) -> None:
    if not rule.converged:
        notify(
            "Step 1 stopped before it converged, so the subspace may not be the best one. Try a "
            "lower rank, a higher subspace_penalty or method='spectral'."
        )
    if isinstance(rule, PaperRule) and (singular := count_nearly_singular(Tasks.of(factors))):
        notify(
            f"The features are collinear, or outnumber the rows, in {counted(singular, 'task')}. "
            "The paper's exact setting has no ridge, so coefficients can grow without bound "
            "there. Use standardize=True or 'auto' penalties."
        )


def _steps(lines: Lines) -> SubspaceRule | PaperRule:
    return lines.rule.steps if isinstance(lines.rule, PublishedRule) else _robust(lines)


def _robust(lines: Lines) -> SubspaceRule:
    rule = lines.rule.robust if isinstance(lines.rule, PublishedRule) else lines.rule
    assert isinstance(rule, SubspaceRule)
    return rule


def _result(name: str, lines: Lines) -> Floats:
    """One of the ``task_results``, which are worked out while there are statistics."""
    if name in lines.task_results:
        return lines.task_results[name]
    if name == "outliers":
        # Tasks added by `adapt` are the ones without scored rows.
        return 1.0 * _robust(lines).outliers(lines.factors, newcomers=~lines.scored)
    if name == "task_penalties":
        return _robust(lines).implied_task_penalties(lines.factors, _slopes(lines))
    rule, tasks = _steps(lines), Tasks.of(lines.factors)
    assert isinstance(rule, PaperRule)
    return tasks.per_task(rule.centres(tasks))


def _outliers(lines: Lines) -> Bools:
    return _result("outliers", lines) > 0


def _holds_own_slopes(lines: Lines) -> bool:
    rule = _steps(lines)
    return isinstance(rule, PaperRule) and bool(np.isfinite(rule.penalties.subspace))


def _slopes(lines: Lines) -> Floats:
    """(T, q, d) on the scaled features, without what only the differences between tasks show."""
    gain, rule = lines.scaling.gain, _robust(lines)
    slopes: Floats = lines.coef[:, 1:].mT / np.where(gain > 0, gain, 1)
    return slopes - rule.levels.slopes * rule.unit[:, None]


def _held_slopes(lines: Lines) -> Floats:
    """(T, q, d) the slopes that the tasks' own bases hold."""
    return _result("held_slopes", lines) if _holds_own_slopes(lines) else _slopes(lines)


def _ordered_basis(lines: Lines) -> Floats:
    basis = _steps(lines).basis
    if not basis.size:
        return basis
    theta = (_slopes(lines)[~_outliers(lines)] / _robust(lines).unit[:, None]) @ basis
    ordered = basis @ np.linalg.eigh(np.einsum("tqi,tqj->ij", theta, theta))[1][:, ::-1]
    largest = np.take_along_axis(ordered, np.abs(ordered).argmax(axis=0)[None], axis=0)
    return ordered * np.sign(largest)


def _in_user_units(lines: Lines, bases: Floats) -> Floats:
    """Gram–Schmidt on bases (..., d, r) of the scaled features, taken to the raw ones."""
    gain = lines.scaling.gain
    q, r = np.linalg.qr(bases * np.where(gain > 0, gain, 1)[:, None])
    return np.where(np.diagonal(r, 0, -2, -1)[..., None, :] < 0, -q, q)
