"""The default model: a blend of the others, weighted by out-of-sample error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandemfit._arguments import require_choice
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats
from tandemfit._engine.blend import cautious_weights, fold_losses
from tandemfit._engine.factors import Factors
from tandemfit._engine.posterior import error_products
from tandemfit._engine.tuning import Penalties
from tandemfit._io.model_file import ModelFile
from tandemfit._models.estimators.base import TaskRegressor
from tandemfit._models.estimators.covariance import diagonal_fits, full_fits
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitting.training import Learned, Rule, Split, Training
from tandemfit._models.storage.regression import Section, Shape, nest, read_solution, write_solution
from tandemfit._models.storage.subspace import read_subspace_rule, write_subspace_rule
from tandemfit._subspace.fitting import Settings, learn, learn_if_low_rank
from tandemfit._text import counted, format_percent, listing

_MOST_FEATURES = {"diagonal": 300, "full": 60}
"""Beyond these, a candidate's cost grows much faster than what it can add."""
_PLAINLY_WORSE = 1.25
_FEWEST_FOR_SUBSPACE = 5
_SUBSPACE_WORK = 1e8
"""Tasks times features cubed."""
_SHARING = {"ridge": 0.6, "diagonal": 0.2, "full": 0.2}
"""Where the folds cannot tell, the blend leans to these weights: the simplest sharer first."""


@dataclass(frozen=True)
class Blend:
    """Weights for all candidates that were tried, and the rules of those that count."""

    weights: Mapping[str, float]
    rules: Mapping[str, Any]
    population: Floats

    def transfer(self, factors: Factors) -> Floats:
        coefs = (self.weights[name] * rule.transfer(factors) for name, rule in self.rules.items())
        return sum(coefs, np.zeros(1))


@dataclass(kw_only=True, eq=False, repr=False)
class TandemRegressor(TaskRegressor):
    """One linear model for each task: a blend of pooled, separate and shared fits.

    The candidates are one pooled ridge, a ridge for each task, ``SharedRidge`` and both forms of
    ``CovarianceRidge``; and the spectral ``SubspaceRegressor`` where the tasks differ in few
    directions. Their weights minimise the error on folds that refit all tuning.

    Parameters
    ----------
    robust
        Down-weight wild rows, weight each task by its noise level, and let outlier tasks go
        their own way, so that none of them sets the amount of sharing for the rest.
    """

    robust: bool = True

    @property
    def blend_weights_(self) -> Any:
        """Each candidate's weight, by name. They sum to 1."""
        return self._by_group(lambda part: dict(_blend(part).weights))

    @property
    def outlier_tasks_(self) -> NDArray[Any]:
        """The tasks whose coefficients or noise lie far outside the others'."""
        return self.tasks_[self._outliers()]

    def _outliers(self) -> NDArray[np.bool_]:
        def odd(part: GroupFit) -> Floats:
            return np.asarray(part.weights.freedom.sum(axis=1) + (part.weights.weight < 1e-3))

        return self._fitted.by_task(odd) > 0

    def _check_arguments(self) -> None:
        super()._check_arguments()
        require_choice("robust", self.robust, [True, False])

    def _is_robust(self) -> bool:
        return bool(self.robust)

    def _learn(self, training: Training, schema: Schema) -> Learned:
        fits = {"pooled": training.pooled, "separate": training.separate}
        fits["ridge"] = training.ridges(Penalties())
        d = schema.n_features
        if d <= _MOST_FEATURES["diagonal"]:
            fits["diagonal"] = diagonal_fits(training, fits["ridge"][0].solution)
        if d <= _MOST_FEATURES["full"]:
            fits["full"] = full_fits(training, fits["diagonal"])
        notes = [
            f"The {name} covariance was left out, as too costly for more than {most} features."
            for name, most in _MOST_FEATURES.items()
            if name not in fits
        ]
        candidates = {name: Learned.gaussian(own) for name, own in fits.items()}
        if (subspace := _subspace_candidate(training)) is not None:
            candidates["subspace"] = subspace
        weights, coefs = _blend_candidates(training, candidates)

        rules = {name: candidates[name].rule for name, weight in weights.items() if weight > 0}
        best = max((name for name in _SHARING if name in fits), key=weights.__getitem__)
        # Separate fits know nothing of a new task, so their weight passes to the best sharer.
        population = sum(
            weight * candidates[best if name == "separate" else name].rule.population
            for name, weight in weights.items()
        )
        return Learned(Blend(weights, rules, np.asarray(population)), coefs, fits[best], notes)

    def _choices(self) -> dict[str, Any]:
        return {"blend_weights": self.blend_weights_}

    def _diagnostics(self) -> tuple[dict[str, Any], list[str]]:
        model, outliers = self._fitted, self._outliers()
        shares: dict[str, float] = {}
        for part in model.parts:
            for name, weight in _blend(part).weights.items():
                shares[name] = shares.get(name, 0) + weight / len(model.parts)
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        blend = ", ".join(
            f"{format_percent(w, decimals=0)} {name}" for name, w in ranked if w >= 0.005
        )
        sentences = [f"Blend{', on average over the groups' * (len(model.parts) > 1)}: {blend}."]
        if wild := round(sum(part.wild.sum() for part in model.parts)):
            sentences.append(f"Down-weighted as wild: {counted(wild, 'row')}.")
        if not outliers.any():
            return {}, sentences
        names = listing(self.tasks_[outliers].tolist())
        return {"outlier": outliers}, [
            *sentences,
            f"Outlier tasks, which set nothing for the rest: {names}.",
        ]

    @classmethod
    def _write_rule(cls, rule: Blend) -> Section:
        sections = {
            name: (write_subspace_rule if name == "subspace" else write_solution)(own)
            for name, own in rule.rules.items()
        }
        header, arrays = nest(sections, weights=dict(rule.weights))
        return header, {**arrays, "population": rule.population}

    @classmethod
    def _read_rule(cls, file: ModelFile, shape: Shape) -> Rule:
        weights = {name: float(weight) for name, weight in file.value("weights", dict).items()}
        used = [name for name, weight in weights.items() if weight > 0]
        rules = {
            name: (read_subspace_rule if name == "subspace" else read_solution)(
                file.section(name), shape
            )
            for name in used
        }
        return Blend(
            weights, rules, file.array("population", (shape[1] + 1, shape[2]), finite=True)
        )


def _blend(part: GroupFit) -> Blend:
    assert isinstance(part.rule, Blend)
    return part.rule


def _subspace_candidate(training: Training) -> Learned | None:
    """The spectral subspace fit, where it is cheap and the tasks differ in few directions."""
    whole = training.splits[0].plain
    d, n_tasks = whole.n_features, whole.n_tasks
    if d < 2 or n_tasks < _FEWEST_FOR_SUBSPACE or n_tasks * d**3 > _SUBSPACE_WORK:
        return None
    if (rule := learn_if_low_rank(whole)) is None:
        return None

    def coefficients(i: int, split: Split, _: Floats | None) -> Floats:
        own = learn(split.plain, Settings(spectral=True), rule) if i else rule
        return own.coefficients(split.plain)

    return Learned(rule, training.refit(coefficients), ())


def _blend_candidates(
    training: Training, candidates: Mapping[str, Learned]
) -> tuple[dict[str, float], list[Floats]]:
    """The weights, and the blend's coefficients on every split."""
    prior = np.array([_SHARING.get(name, 0.0) for name in candidates])
    prior /= prior.sum()
    # On small tasks these fits are so noisy that a chance weight on them does real harm.
    doubted = np.array([name in ("separate", "subspace") for name in candidates])
    stacks = [
        np.stack(coefs, axis=1)
        for coefs in zip(*(c.coefs for c in candidates.values()), strict=True)
    ]
    held = [split.held for split in training.splits if split.held is not None]
    losses: Floats = np.zeros((0, len(prior), len(prior)))
    if held:
        products = np.stack([error_products(*pair) for pair in zip(held, stacks[1:], strict=True)])
        count = np.stack([factors.count for factors in held])
        losses = fold_losses(products, count, training.weights.weight)
    # So does one on a pooled fit that is plainly wrong: it barely moves the error, but it drags
    # every coefficient towards a value that no task has.
    alone = np.diagonal(losses.sum(axis=0))
    doubted |= (prior == 0) & (alone > _PLAINLY_WORSE * alone.min())
    # A fold is scored with weights from the other folds, so the reported error stays honest.
    totals = [losses.sum(axis=0), *(np.delete(losses, i, 0).sum(axis=0) for i in range(len(held)))]
    weights = [cautious_weights(total, prior, doubted) for total in totals]
    coefs = [np.einsum("c,tcmq->tmq", *pair) for pair in zip(weights, stacks, strict=True)]
    return dict(zip(candidates, weights[0].tolist(), strict=True)), coefs


# The shared arguments are written once, and shown after the default model's own.
if TaskRegressor.__doc__ and TandemRegressor.__doc__:
    _SHARED_ARGUMENTS = TaskRegressor.__doc__.partition("-\n")[2]
    TandemRegressor.__doc__ = f"{TandemRegressor.__doc__.rstrip()}\n{_SHARED_ARGUMENTS}"
