"""The fit of one set of tasks that share: all of a model, or one ``share_within`` group."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.factors import Block, Factors, factorize
from tandemfit._engine.noise import NoisePrior, own_noise
from tandemfit._engine.posterior import InSample, fitted_variance, in_sample, squared_errors
from tandemfit._engine.priors import Isotropic, Prior, prior_variance
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.solver import Solution
from tandemfit._engine.statistics import Statistics, merge
from tandemfit._models.fitting.assessing import assess
from tandemfit._models.fitting.training import Learned, Rule, Training
from tandemfit._robust.odd_tasks import TaskWeights, refine_weights
from tandemfit._uncertainty.assessment import MODEL, Assessment
from tandemfit._uncertainty.calibration import multiplier
from tandemfit._uncertainty.widths import Widths

Array = TypeVar("Array", bound=NDArray[Any])

_TASKS_TO_JUDGE = 10


@dataclass(frozen=True)
class GroupFit:
    """T tasks, numbered from 0. Coefficients and errors are in the user's units, after any log."""

    statistics: Statistics
    """With wild rows down-weighted."""
    scaling: Scaling
    weights: TaskWeights
    wild: Floats
    """(T,) the rows that were down-weighted."""
    rule: Rule
    reference: Solution
    """The Gaussian model behind intervals and standard errors."""
    coef: Floats
    """(T, 1 + d, q), intercept first."""
    population: Floats
    """(1 + d, q)"""
    noise: Floats
    """(T, q) variances."""
    noise_prior: NoisePrior
    train: Floats
    """(T, q) mean squared errors on the training rows."""
    test: Floats
    """(T, q) the same, estimated for new rows."""
    method: str
    errors: Assessment
    calibration: Floats
    widths: Widths
    notes: tuple[str, ...]

    @classmethod
    def of(cls, training: Training, learned: Learned, *, resize: bool) -> "GroupFit":
        reference, plain = learned.references[0], training.splits[0].plain
        own = own_noise(reference.errors, training.weights.weight)
        noise_prior = NoisePrior.of(*own)
        noise = noise_prior.shrink(*own)
        assessed = assess(training, learned, noise_prior, resize=resize)
        errors, widths = assessed.errors, Widths.of(training.bands, assessed.calibration)
        test = np.divide(
            errors.squares[:, MODEL],
            errors.count[:, None],
            out=_expected_error(noise, reference.errors),
            where=errors.count[:, None] > 0,
        )
        return cls(
            statistics=training.statistics,
            scaling=plain.scaling,
            weights=training.weights,
            wild=training.wild,
            rule=learned.rule,
            reference=reference.solution,
            coef=plain.scaling.to_user(learned.coefs[0]),
            population=plain.scaling.to_user(learned.rule.population),
            noise=noise,
            noise_prior=noise_prior,
            train=squared_errors(plain, learned.coefs[0]) / training.statistics.weight[:, None],
            test=test,
            method=assessed.method,
            errors=errors,
            calibration=widths.levelled(assessed.calibration),
            widths=widths,
            notes=tuple(learned.notes),
        )

    @cached_property
    def factors(self) -> Factors:
        """The tasks as the model saw them, weights included."""
        return self.weights.apply(factorize(self.statistics, self.scaling))

    @cached_property
    def typical_noise(self) -> Floats:
        """(q,) the noise variance of an average row, leaving out tasks that are wildly noisier."""
        if self.weights.are_equal:
            return self.reference.shared.noise
        count = self.statistics.count * (
            self.weights.weight > 1e-3 * np.median(self.weights.weight)
        )
        typical: Floats = count @ self.noise / count.sum()
        return typical

    @cached_property
    def _original(self) -> Bools:
        """(T,) all but the tasks that ``adapt`` fitted: those must not move any interval."""
        scored: Bools = self.errors.count > 0
        return scored if scored.any() else ~scored

    @cached_property
    def _prior_share(self) -> Floats:
        """(q,) how much of the prior's spread the known tasks show on their own rows; at most 1.

        Slopes that vary on a feature which also tells tasks apart, such as latitude, are offset by
        the intercepts. A prior cannot know that, and would make a new task far too uncertain.
        """
        # Tasks that `adapt` added have no scored rows, and must not change what is shared.
        known = (self.errors.count > 0) & ~self.weights.freedom.any(axis=1)
        if not known.any():
            return np.ones(self.noise.shape[1])
        mass = (self.statistics.weight * self.weights.weight)[known]
        scaled = self.scaling.from_user(self.population)
        squares, reach = self.factors.collect(_against_population, scaled, self.reference.prior)
        excess = squares[known] / mass[:, None] - self.noise[known]
        # Three standard errors up, so that a prior that fits is left alone.
        seen = excess.mean(axis=0) + 3 * excess.std(axis=0) / np.sqrt(len(excess))
        expected = np.mean(reach[known] / mass) * self.reference.shared.noise
        usable = (expected > 0) & (len(excess) >= _TASKS_TO_JUDGE)
        share: Floats = np.divide(seen, expected, out=np.ones_like(seen), where=usable)
        return np.clip(share, 0.01, 1)

    def variance(self, x: Floats, task: Ints) -> Floats:
        """(n, q) the variance of a new row's error. A task of -1 is unseen."""
        design, seen = self.scaling.design(x), task >= 0
        result = np.empty((len(x), self.noise.shape[1]))
        if seen.any():
            known = task[seen]
            fitted = fitted_variance(self.factors, self.reference, design[seen], known)
            result[seen] = self.noise[known] * (1 + self.weights.weight[known] * fitted)[:, None]
        if not seen.all():
            vectors, shared = design[~seen], self.reference.shared
            spread = prior_variance(self.reference.prior, vectors)[:, None] * self._prior_share
            spread += shared.variance_of(vectors[None])[0, :, None]
            result[~seen] = self.typical_noise + spread * shared.noise
        return result

    def imputation_variance(self, imputed: Bools, task: Ints) -> Floats:
        """(n, q) what is added by not knowing the ``imputed`` (n, d) features."""
        columns = np.flatnonzero(imputed.any(axis=0))
        known = self._original
        weight = self.statistics.weight * known
        total, divisor = weight.sum(), np.where(known, self.weights.weight, np.inf)
        gain = self.scaling.gain[columns]
        unit = np.divide(1, gain, out=np.zeros_like(gain), where=gain > 0)
        scatter = self.factors.total(_within_scatter, columns, divisor)[0]
        within = scatter * np.outer(unit, unit) / max(total - known.sum(), 1)
        means = self.statistics.mean[:, columns]
        gaps = means - weight @ means / total
        between = gaps.T * weight @ gaps / total
        slopes = np.concatenate([self.coef, self.population[None]])[:, 1 + columns]
        lost = slopes[task] * imputed[:, columns, None]
        variance: Floats = np.einsum("njq,njq->nq", within @ lost, lost)
        variance[task < 0] += np.einsum("njq,njq->nq", between @ lost[task < 0], lost[task < 0])
        return variance

    def multiplier(self, level: float) -> Floats:
        """(q,) half an interval's width, in standard deviations."""
        return multiplier(
            self.calibration, level / 100, self.statistics.count[self._original].sum() - 2
        )

    def with_room(self, place: Ints, n_tasks: int) -> "GroupFit":
        """The part with task t moved to ``place[t]``, among new tasks that have no rows yet."""

        def spread(values: Array, fill: float | Floats = 0.0) -> Array:
            result = np.full((n_tasks, *values.shape[1:]), fill)
            result[place] = values
            return result  # type: ignore[return-value]

        reference, errors = self.reference, self.errors
        if isinstance(reference.prior, Isotropic) and isinstance(reference.prior.slope, np.ndarray):
            slope = spread(reference.prior.slope, reference.prior.typical().slope)
            reference = replace(reference, prior=replace(reference.prior, slope=slope))
        return replace(
            self,
            statistics=self.statistics.expand(place, n_tasks),
            weights=TaskWeights(
                spread(self.weights.weight, 1.0), spread(self.weights.freedom), self.weights.power
            ),
            rule=reference if self.rule is self.reference else self.rule,
            reference=reference,
            errors=Assessment(*map(spread, (errors.count, errors.squares, errors.covariance))),
            wild=spread(self.wild),
            coef=spread(self.coef),
            noise=spread(self.noise),
            train=spread(self.train),
            test=spread(self.test),
        )

    def adapted(self, new: Statistics, *, keep_old_rows: bool, robust: bool) -> "GroupFit":
        """Refit the tasks that have ``new`` rows. The shared part and all other tasks stay."""
        touched = new.count > 0
        old = self.statistics if keep_old_rows else self.statistics.only(~touched)
        statistics = merge([old, new])
        plain = factorize(statistics.only(touched), self.scaling)
        frozen = replace(self.reference, shared=self.reference.shared.frozen())
        weights = replace(TaskWeights.equal(len(touched)), power=self.weights.power)
        if robust:
            weights, _ = refine_weights(
                plain, weights, lambda _: frozen, len(touched), self.noise_prior
            )
        factors = weights.apply(plain)
        coef, fit = self.rule.transfer(factors), in_sample(factors, frozen)
        noise = self.noise_prior.shrink(*own_noise(fit, weights.weight))
        train = squared_errors(plain, coef) / np.where(touched, statistics.weight, 1)[:, None]

        def mix(kept: Floats, fresh: Floats | float) -> Floats:
            return np.where(touched.reshape(-1, *[1] * (kept.ndim - 1)), fresh, kept)

        errors = self.errors
        return replace(
            self,
            statistics=statistics,
            weights=TaskWeights(
                mix(self.weights.weight, weights.weight),
                mix(self.weights.freedom, weights.freedom),
                weights.power,
            ),
            wild=self.wild if keep_old_rows else mix(self.wild, 0),
            coef=mix(self.coef, self.scaling.to_user(coef)),
            noise=mix(self.noise, noise),
            train=mix(self.train, train),
            test=mix(self.test, _expected_error(noise, fit)),
            errors=Assessment(
                *(mix(v, 0) for v in (errors.count, errors.squares, errors.covariance))
            ),
        )


def _expected_error(noise: Floats, fit: InSample) -> Floats:
    """The model's own estimate σ_t² n_t / (n_t − df_t), for tasks with no rows held out."""
    inflation = np.divide(
        fit.count, fit.slack, out=np.full(len(noise), np.nan), where=fit.slack > 0
    )
    error: Floats = noise * inflation[:, None]
    return error


def _against_population(block: Block, population: Floats, prior: Prior) -> tuple[Floats, Floats]:
    """Each task's squared error under the ``population``, and what the prior expects it to add."""
    errors = block.response - block.design @ population
    reach = prior_variance(prior, block.design.reshape(-1, len(population)))
    return block.residual + np.square(errors).sum(axis=1), reach.reshape(len(errors), -1).sum(
        axis=1
    )


def _within_scatter(block: Block, columns: Ints, weight: Floats) -> tuple[Floats]:
    root = block.root[..., columns] / np.sqrt(weight[block.tasks, None, None])
    root = root.reshape(-1, len(columns))
    return (root.T @ root,)
