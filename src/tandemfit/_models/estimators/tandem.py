"""The default model: a blend of the others, weighted by out-of-sample error."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tandemfit._arguments import require_choice
from tandemfit._columns.schema import Schema
from tandemfit._engine.priors import Covariance
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.estimators.regressor import FamilyRegressor
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.rules import Blend
from tandemfit._models.fitting.blending import learn_blend
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.training import Learned, Training
from tandemfit._text import format_percent, listing


@dataclass(kw_only=True, eq=False, repr=False)
class TandemRegressor(FamilyRegressor, home="tandemfit"):
    """A model for each task: straight lines, with curves and trees where those help.

    The lines are a blend of one pooled ridge, a ridge for each task, random intercepts,
    ``SharedRidge`` and both forms of ``CovarianceRidge``; and the spectral ``SubspaceRegressor``
    where the tasks differ in few directions. Every weight minimises the error on held-out rows. New
    tasks and later periods have weights of their own, from rows held out that way.

    Parameters
    ----------
    family, exposure
        ``"poisson"`` is for counts and other amounts that are never negative, and ``"gamma"`` for
        positive ones. The lines are then in the logarithm of their mean, and the dispersion is
        learned in place of their blend. Means are in proportion to an ``exposure`` column.
    robust
        Down-weight outliers, weight each task by its precision, and give outlier tasks a wide
        prior, so that none of them sets the amount of sharing for the rest.
    """

    curves: Any = "auto"
    missing: Literal["error", "impute"] = "impute"
    robust: bool = True

    @property
    def blend_weights_(self) -> Any:
        """Each candidate's weight, by name. They sum to 1."""
        return self._by_group(lambda lines: dict(_weights(lines)))

    @property
    def outlier_tasks_(self) -> NDArray[Any]:
        """The tasks whose coefficients or noise lie far outside the others'."""
        return self.tasks_[self._outliers()]

    def _outliers(self) -> NDArray[np.bool_]:
        return self._by_task(lambda lines: lines.weights.outliers * 1.0) > 0

    def _check_arguments(self) -> None:
        super()._check_arguments()
        require_choice("robust", self.robust, [True, False])

    def _is_robust(self) -> bool:
        return bool(self.robust)

    def _method(self) -> Method:
        return replace(super()._method(), chooses_form=True, stacks=True)

    def _learn(self, training: Training, schema: Schema) -> Learned:
        return learn_blend(training)

    def _choices(self) -> dict[str, Any]:
        return {"blend_weights": self.blend_weights_}

    def _diagnostics(self) -> tuple[dict[str, Any], list[str]]:
        model, outliers = self._fitted.as_lines, self._outliers()
        shares: dict[str, float] = {}
        for part in model.parts:
            for name, weight in _weights(part.first).items():
                shares[name] = shares.get(name, 0) + weight / len(model.parts)
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        blend = ", ".join(
            f"{format_percent(w, decimals=0)} {name}" for name, w in ranked if w >= 0.005
        )
        sentences = [f"Blend{', on average over the groups' * (len(model.parts) > 1)}: {blend}."]
        if not outliers.any():
            return {}, sentences
        names = listing(self.tasks_[outliers].tolist())
        return {"outlier": outliers}, [
            *sentences,
            f"Outlier tasks, which set nothing for the rest: {names}.",
        ]


def _weights(lines: Lines) -> Mapping[str, float]:
    if isinstance(lines.rule, Blend):
        return lines.rule.weights
    return {"diagonal" if isinstance(lines.reference.prior, Covariance) else "ridge": 1.0}


# The shared arguments are written once, and shown after the default model's own.
if TaskEstimator.__doc__ and TandemRegressor.__doc__:
    _SHARED_ARGUMENTS = TaskEstimator.__doc__.partition("-\n")[2]
    TandemRegressor.__doc__ = f"{TandemRegressor.__doc__.rstrip()}\n{_SHARED_ARGUMENTS}"
