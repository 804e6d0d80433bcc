"""The tasks' lines, with the posterior behind their intervals and standard errors.

The type says what their statistics are of: the data, what terms leave of it, or working rows.
"""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factoring import factorize
from tandemfit._engine.factors import Block, Factors
from tandemfit._engine.noise import NoisePrior
from tandemfit._engine.posterior import fitted_variance
from tandemfit._engine.priors import prior_variance
from tandemfit._engine.reduced import Shared
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics
from tandemfit._models.fitted.rules import Rule
from tandemfit._models.fitted.summaries import Outline, RowCounts
from tandemfit._robust.outlier_tasks import TaskWeights
from tandemfit._uncertainty.new_tasks import population_error, prior_shares
from tandemfit._uncertainty.posteriors import Posteriors, typical_variances
from tandemfit._uncertainty.row_variance import own_shape, row_variance
from tandemfit._uncertainty.units import Units


@dataclass(frozen=True)
class Lines:
    """T tasks, numbered from 0, and q predictors whose rows have the same weights.

    Coefficients and errors are in the user's units, on the scale of the link.
    """

    statistics: Statistics
    """With outliers down-weighted. Only ``RowCounts``, if it was saved without its data."""
    scaling: Scaling
    weights: TaskWeights
    reference: Solution
    """The Gaussian model behind intervals and standard errors."""
    other_rule: Rule | None
    """What fits later tasks, if that is not the reference."""
    coef: Floats
    """(T, 1 + d, q), intercept first."""
    population: Floats
    """(1 + d, q) what a task without rows gets."""
    noise: Floats
    """(T, q) variances."""
    noise_prior: NoisePrior
    scored: Bools
    """(T,) the tasks that had rows held out, which those that ``adapt`` fitted have not."""
    chosen_error: Floats | None
    """(q,) the loss on new tasks, if the fit found it."""
    outline: Outline | None = None
    """What variances read in place of the statistics, so that they are the same without them."""
    task_results: Mapping[str, Floats] = field(default_factory=dict)
    """(T, ...) what the estimator reads from the statistics, once those are gone."""
    factored: InitVar[Factors | None] = None
    """``factors``, where the fit has them at hand."""

    are_of_data: ClassVar[bool] = True

    def __post_init__(self, factored: Factors | None) -> None:
        if factored is not None:
            object.__setattr__(self, "factors", factored)

    def with_outline(self, outline: Outline) -> Self:
        return replace(self, outline=outline, factored=vars(self).get("factors"))

    @property
    def outlined(self) -> Self | None:
        """A copy with the outline that it was given to ``remember``."""
        return vars(self).get("_outlined")

    def remember(self, outline: Outline) -> None:
        vars(self)["_outlined"] = self.with_outline(outline)

    def with_new_task_error(self, error: Floats) -> Self:
        lines = replace(self, chosen_error=error, factored=self.factors)
        if self.outlined and self.outlined.outline:
            lines.remember(replace(self.outlined.outline, new_task_error=error))
        return lines

    def without_statistics(self, **changes: Any) -> Self:
        counts = RowCounts(self.statistics.count, self.statistics.weight)
        return replace(self, statistics=counts, **changes)

    @cached_property
    def shared(self) -> Shared:
        """The reference's, with the errors that predictions allow for."""
        shared = self.reference.shared
        return shared if self.outline is None else replace(shared, spread=self.outline.spread)

    @property
    def rule(self) -> Rule:
        return self.other_rule or self.reference

    @cached_property
    def factors(self) -> Factors:
        """The tasks as the model saw them, weights included."""
        return self.weights.apply(factorize(self.statistics, self.scaling))

    @property
    def residual_dof(self) -> float:
        return float(self.statistics.count.sum()) - np.count_nonzero(self.scaling.gain) - 1

    @cached_property
    def typical_noise(self) -> Floats:
        """(q,) the noise variance of an average row, leaving out tasks that are far noisier."""
        if self.weights.are_equal:
            return self.reference.shared.noise
        count = self.statistics.count * (
            self.weights.weight > 1e-3 * np.median(self.weights.weight)
        )
        return count @ self.noise / count.sum()

    @cached_property
    def new_task_error(self) -> Floats:
        """(q,) the mean squared error on tasks without rows; NaN for a lone task."""
        if self.chosen_error is not None:
            return self.chosen_error
        if self.outline is not None:
            return self.outline.new_task_error
        plain = factorize(self.statistics, self.scaling)
        return population_error(self.statistics, plain, self.weights, self.reference)

    @cached_property
    def original(self) -> Bools:
        """(T,) all but the tasks that ``adapt`` fitted: those must not move any interval."""
        return self.scored if self.scored.any() else ~self.scored

    @cached_property
    def _prior_share(self) -> Floats:
        """(2, q) as ``prior_shares`` gives them."""
        if self.outline is not None:
            return self.outline.prior_share
        groups, units = np.zeros(len(self.coef), np.intp), Units.of([self.scaling])
        known = self.population[None], self.noise, self.weights, self.scored
        return prior_shares(self.factors, Posteriors([self.reference], groups, units), *known)[0]

    @cached_property
    def _confounding(self) -> float:
        """Only a task's second row tells noise from the task's own level. Until there are some,
        its rows keep this share of a new task's variance."""
        count = self.statistics.count[self.original]
        return float(0.5 ** np.maximum(count - 1, 0).sum()) if len(count) > 1 else 0.0

    @property
    def is_lone(self) -> bool:
        """Whether it was fitted to one task, and so has seen none differ."""
        return int(np.count_nonzero(self.original)) < 2

    def _fitted_variance(self, design: Floats, task: Ints) -> Floats:
        """(n,) that of known tasks' lines at scaled rows, in units of the noise."""
        if (outline := self.outline) is None:
            return fitted_variance(self.factors, self.reference, design, task)
        tasks, local = np.unique(task, return_inverse=True)
        prior = typical_variances(self.reference.prior, design.shape[1])[1:]
        sizes = self.statistics.count[tasks], (self.statistics.weight * self.weights.weight)[tasks]
        shape = own_shape(prior, outline.moments.variances, outline.frequency, *sizes)
        return row_variance(design, outline.numbers[task], shape[local], self.shared)

    def variance(self, x: Floats, task: Ints) -> Floats:
        """(n, q) the variance of a new row's error. A task of -1 is unseen."""
        seen, result = task >= 0, np.zeros((len(x), self.noise.shape[1]))
        if seen.any():
            known, design = task[seen], self.scaling.design(x[seen])
            fitted = self._fitted_variance(design, known)
            result[seen] = self.noise[known] * (1 + self.weights.weight[known] * fitted)[:, None]
        share = np.where(seen, self._confounding, 1)
        if (new := share > 1e-6).any():
            shared, design = self.shared, self.scaling.design(x[new])
            if self.scaling.intercept and self.reference.prior.flat and len(self.coef) > 1:
                # Their prior says nothing of a new task's level, so held-out tasks have to.
                design[:, 0], unseen = 0, self.new_task_error
            else:
                unseen = self.typical_noise + self.between_tasks(x[new])
            unseen = unseen + shared.variance_of(design[None])[0, :, None] * shared.noise
            result[new] = np.maximum(result[new], share[new, None] * unseen)
        return result

    def between_tasks(self, x: Floats) -> Floats:
        """(n, q) the variance of the tasks' lines about the population's."""
        reach = prior_variance(self.reference.prior, self.scaling.design(x))
        share, seen = self._prior_share
        variance = reach[:, None] * share * self.reference.shared.noise
        # A chosen line need not be the prior's centre, nor miss least where the prior is narrow.
        return variance if self.chosen_error is None else np.maximum(variance, seen / 2)

    def imputation_variance(self, imputed: Bools, task: Ints) -> Floats:
        """(n, q) what is added by not knowing the ``imputed`` (n, d) features."""
        columns = np.flatnonzero(imputed.any(axis=0))
        within, between = self._covariances(columns)
        slopes = np.concatenate([self.coef, self.population[None]])[:, 1 + columns]
        lost = slopes[task] * imputed[:, columns, None]
        variance: Floats = np.einsum("njq,njq->nq", within @ lost, lost)
        variance[task < 0] += np.einsum("njq,njq->nq", between @ lost[task < 0], lost[task < 0])
        return variance

    def _covariances(self, columns: Ints) -> tuple[Floats, Floats]:
        """Of some features, within tasks and between them."""
        gain = self.scaling.gain[columns]
        unit = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
        if self.outline is not None:
            within, total = (
                np.diag(own[columns]) if own.ndim == 1 else own[np.ix_(columns, columns)]
                for own in (self.outline.moments.within[0], self.outline.moments.total[0])
            )
            if not self.scaling.intercept:
                total = within  # the other is not centred
            return within * np.outer(unit, unit), (total - within) * np.outer(unit, unit)
        known = self.original
        weight = self.statistics.weight * known
        mass, divisor = weight.sum(), np.where(known, self.weights.weight, np.inf)
        scatter = self.factors.total(_within_scatter, columns, divisor)[0]
        means = self.statistics.mean[:, columns]
        gaps = means - weight @ means / mass
        within = scatter * np.outer(unit, unit) / max(mass - known.sum(), 1)
        return within, gaps.T * weight @ gaps / mass


class ResidualLines(Lines):
    """Fitted to what random intercepts and curves leave, in which the noise looks too small."""

    are_of_data = False


class WorkingLines(Lines):
    """Of one linear predictor. Its working rows have a noise of 1, by their weights."""

    are_of_data = False

    @property
    def residual_dof(self) -> float:
        return np.inf

    def variance(self, x: Floats, task: Ints) -> Floats:
        """(n, 1) that of the predictor. The family adds a row's own randomness."""
        design, seen, result = self.scaling.design(x), task >= 0, np.empty(len(x))
        if seen.any():
            result[seen] = self._fitted_variance(design[seen], task[seen])
        result[~seen] = self.shared.variance_of(design[~seen][None])[0]
        result[~seen] += self.between_tasks(x[~seen])[:, 0]
        return result[:, None]

    def between_tasks(self, x: Floats) -> Floats:
        return prior_variance(self.reference.prior, self.scaling.design(x))[:, None]

    def imputation_variance(self, imputed: Bools, task: Ints) -> Floats:
        """None: the coefficients were fitted to rows that were filled in the same way."""
        return np.zeros((len(task), 1))


def _within_scatter(block: Block, columns: Ints, weight: Floats) -> tuple[Floats]:
    root = block.root[..., columns] / np.sqrt(weight[block.tasks, None, None])
    root = root.reshape(-1, len(columns))
    return (root.T @ root,)
