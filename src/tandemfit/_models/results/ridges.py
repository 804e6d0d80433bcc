"""A fitted model as the theory sees it: a shared ridge for each set of tasks that share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tandemfit._engine.arrays import Bools, Floats
from tandemfit._engine.covariance import learn_diagonal
from tandemfit._engine.factors import Block, Factors, squared_norm
from tandemfit._engine.posterior import in_sample
from tandemfit._engine.priors import Isotropic
from tandemfit._engine.reduced import SMALLEST_PENALTY
from tandemfit._engine.solver import Solution, pool, solve
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.summaries import Pilot
from tandemfit._models.fitting.candidates import CANDIDATES
from tandemfit._uncertainty.risk_estimates import task_noise
from tandemfit._uncertainty.similarity import PooledCovariance, covariate_shift, shrunk_spectrum

MOST_GROUPS = 20
"""Of more, none gets a ridge of its own unless a user asks, since each costs as much as a fit."""
_MOST_COEFFICIENTS = 1_000_000
"""With more, a second fit to check a plan's floor would make saving slower than fitting."""
_NO_SIGNAL = 1e-4


@dataclass(frozen=True)
class RidgeView:
    """A `SharedRidge`'s own fit; for other models, the likeliest one on the same weighted rows."""

    lines: Lines
    is_the_model: bool
    held_out: Floats
    """(T,) the model's errors on new rows."""

    @cached_property
    def weight(self) -> Floats:
        """(T,) the mean internal weight of a task's rows. Errors are divided by it."""
        statistics = self.lines.statistics
        return self.lines.weights.weight * statistics.weight / statistics.count

    @cached_property
    def plain(self) -> Factors:
        """The tasks with rows that weigh 1 on average."""
        return (
            self.lines.factors.reweighted(1 / self.weight) if self._weighted else self.lines.factors
        )

    @property
    def _weighted(self) -> bool:
        return bool(np.any(self.weight != 1))

    @cached_property
    def likeliest(self) -> Solution:
        return tune_by_likelihood(self.lines.factors, Penalties())

    @cached_property
    def solution(self) -> Solution:
        if not self.is_the_model:
            return self.likeliest
        # Solved anew, because after `adapt` the stored shared part has not seen every task.
        return solve(
            self.lines.factors, self.lines.reference.prior, self.lines.reference.shared.alpha
        )

    @property
    def prior(self) -> Isotropic:
        return self.solution.prior.isotropic()

    def risks(self, solution: Solution, factors: Factors | None = None) -> Floats:
        """(T, 2) the training risk, and the test risk: train / (1 − df/n)².

        With a sample of the ``factors``, the other tasks' are NaN.
        """
        return self._risks_of_lines(solution, factors) + np.array([0, self._error_of_terms])

    def along(self, over_tasks: bool, points: Floats, *, sampled: bool = False) -> Floats:
        """(T, P, 2) the risks as the tasks' penalty, or else the shared one, takes P values."""
        factors = self.lines.factors.sample() if sampled else self.lines.factors
        if over_tasks:
            variances = 1 / np.maximum(points, SMALLEST_PENALTY * factors.mean_square)
            priors = (replace(self.prior, slope=variance) for variance in variances)
            solutions = (solve(factors, prior, self.solution.shared.alpha) for prior in priors)
        else:
            pooled = pool(factors, self.prior)
            solutions = (replace(self.solution, shared=pooled.shared(alpha)) for alpha in points)
        return np.stack([self.risks(solution, factors) for solution in solutions], axis=1)

    @cached_property
    def _error_of_terms(self) -> float:
        """Lines beside terms were fitted to residuals, which show nothing of the terms' errors."""
        if self.lines.are_of_data:
            return 0.0
        gap = self.held_out - self._risks_of_lines(self.solution)[:, 1]
        count = self.lines.statistics.count * np.isfinite(gap)
        return max(float(count @ np.nan_to_num(gap) / max(count.sum(), 1)), 0)

    def _risks_of_lines(self, solution: Solution, factors: Factors | None = None) -> Floats:
        fit = in_sample(factors or self.lines.factors, solution)
        test = np.where(fit.slack > 0, fit.gcv().sum(axis=1), np.nan)
        train = fit.squares.sum(axis=1) / np.where(fit.count > 0, fit.count, np.nan)
        return np.column_stack([train, test]) / self.weight[:, None]

    @cached_property
    def noise(self) -> Floats:
        """(T,)"""
        if not self.lines.are_of_data:
            return self.lines.noise.sum(axis=1)
        return task_noise(self.lines.factors, self.likeliest) / self.weight

    @cached_property
    def covariance(self) -> PooledCovariance:
        return PooledCovariance.of(self.plain, standardize=True)

    @cached_property
    def shift(self) -> tuple[Floats, Bools]:
        return covariate_shift(self.plain, self.covariance)

    def pilot(self, *, diagonal: bool) -> Pilot:
        plain, likeliest = self.plain, self.likeliest
        spectrum = PooledCovariance.of(plain, standardize=False).shrunk
        # Part of a task's distance from the centre is only the sampling error of its mean.
        offset = plain.collect(_squared_offset)[0] - spectrum.sum() / np.maximum(plain.count, 1)
        known = self._unjudged_pilot(self.solution, spectrum, np.maximum(offset, 0))
        own = self.risks(self.solution)[:, 1]
        tuned = own if self.solution is likeliest else self.risks(likeliest)[:, 1]
        if diagonal:
            train, test = self.risks(learn_diagonal(self.lines.factors, likeliest)).T
            known = replace(known, diagonal=np.column_stack([np.sqrt(train * test), test]))
        # Whether a slope's likeliest prior variance counts beside its sampling variance.
        variance = likeliest.shared.variance + likeliest.prior.isotropic().slope
        return replace(
            known,
            test_risks=np.column_stack([own, tuned]),
            shifted=np.where(self.shift[1], self.shift[0], 0),
            shows_signal=bool(variance * plain.mean_square * plain.count.sum() > _NO_SIGNAL),
        )

    def rough_pilot(self) -> Pilot:
        """From the outline and the model's own prior."""
        lines = self.lines
        assert lines.outline is not None
        moments, rows = lines.outline.moments, lines.statistics.count
        own = (moments.within if lines.scaling.intercept else moments.total)[0]
        sizes = own if own.ndim == 1 else np.linalg.eigvalsh(own)
        spectrum = shrunk_spectrum(sizes[sizes > 1e-12 * sizes.sum()], max((rows - 1).sum(), 1))
        offset = max(moments.variances[1].sum() - spectrum.sum(), 0)
        return self._unjudged_pilot(lines.reference, spectrum, offset)

    def _unjudged_pilot(
        self, solution: Solution, spectrum: Floats, offset: Floats | float
    ) -> Pilot:
        """A task whose features lie off centre, by a squared ``offset``, has the effect of its own
        slopes in its level. Weighting its rows acts as widening its prior does."""
        own = solution.prior.isotropic().of_tasks(np.arange(len(self.weight))).T
        slope, intercept = (own + self.lines.weights.freedom).T * self.weight
        weight = float(np.average(self.weight, weights=self.lines.statistics.count))
        variances, unknown = np.column_stack([slope, intercept + slope * offset]), own * np.nan
        alpha = solution.shared.alpha / weight
        return Pilot(spectrum, alpha, variances, unknown, unknown, np.zeros(len(own)), True)


def _squared_offset(block: Block) -> tuple[Floats]:
    return (squared_norm(block.mean_x),)


class Ridges:
    """Per-task arrays are in the schema's order."""

    def __init__(self, model: FittedModel, is_the_model: bool) -> None:
        self.model, self.count = model, model.by_task(lambda part: part.count)
        self.ridges = [
            RidgeView(part.first, is_the_model, part.test.sum(axis=1)) for part in model.parts
        ]
        self.held_out = self.joined([ridge.held_out for ridge in self.ridges])

    def joined(self, values: Sequence[Floats]) -> Floats:
        """From each group's (T, ...)."""
        return np.concatenate(values)[np.argsort(np.concatenate(self.model.members))]

    def by_task(self, value: Callable[[RidgeView], Floats]) -> Floats:
        return self.joined([*map(value, self.ridges)])

    def mean(self, values: Floats) -> float:
        """The mean over rows of a (T,) figure, where it is known."""
        known = np.isfinite(values)
        return (
            float(np.average(values[known], weights=self.count[known])) if known.any() else np.nan
        )

    @cached_property
    def risks(self) -> Floats:
        return self.by_task(lambda ridge: ridge.risks(ridge.solution))

    def kept_pilots(self) -> list[Pilot]:
        """The same with the statistics and without them."""
        model, schema = self.model, self.model.schema
        if model.parts[0].pilot is not None:
            return [part.pilot for part in model.parts if part.pilot is not None]
        if len(self.ridges) > MOST_GROUPS and not model.exact:
            each = zip(self.ridges, model.outlined, strict=True)
            return [replace(ridge, lines=part.first).rough_pilot() for ridge, part in each]
        few = schema.n_features <= CANDIDATES["diagonal"].most_features
        few &= schema.n_tasks * schema.n_features <= _MOST_COEFFICIENTS
        diagonal = few and not model.terms and not schema.roles.asks_for_folds
        return [ridge.pilot(diagonal=diagonal) for ridge in self.ridges]

    def penalty_range(self, over_tasks: bool) -> tuple[float, float, float]:
        """One too small to matter, one so large that it acts as infinite, and the chosen one."""
        own = [
            r.prior.typical().slope if over_tasks else r.solution.shared.variance
            for r in self.ridges
        ]
        variance = float(np.median(np.array(own)))
        chosen = 1 / variance if variance else np.inf
        unit = float(np.median([ridge.lines.factors.mean_square for ridge in self.ridges]))
        low = unit * self.count.mean() / 1000
        high = 1000 * unit * (self.count.mean() if over_tasks else self.count.sum())
        if low / 1000 < chosen < high * 1000:
            low, high = min(low, chosen / 10), max(high, chosen * 10)
        return low, high, chosen
