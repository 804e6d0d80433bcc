"""Shared coefficients plus deviations whose covariance is learned."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tandemfit._arguments import require_choice
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats
from tandemfit._engine.tuning import Penalties, tune_by_likelihood
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitting.candidates import diagonal_fits, full_fits
from tandemfit._models.fitting.training import Learned, Training


@dataclass(kw_only=True, eq=False, repr=False)
class CovarianceRidge(TaskRegressor, home="tandemfit"):
    """The random-slopes mixed model: each task's coefficients are normal about shared ones.

    The covariance is learned by restricted maximum likelihood, and shrunk towards a simpler one
    so that it exists for any data. The arguments that all estimators share are described in
    ``TandemRegressor``.

    Parameters
    ----------
    structure
        ``"diagonal"`` learns a variance for each coefficient, ``"full"`` their correlations too.
    """

    structure: Literal["diagonal", "full"] = "diagonal"

    @property
    def covariance_(self) -> Floats:
        """The covariance of (intercept, slopes) between tasks: (1 + d, 1 + d) for each target."""
        return self._stacked(self._covariance)

    @property
    def alpha_shared_(self) -> Any:
        return self._by_group(lambda lines: lines.reference.shared.alpha)

    def _covariance(self, lines: Lines) -> Floats:
        root, scaling = lines.reference.prior.covariance(len(lines.population)).root, lines.scaling
        root = np.diag(root) if root.ndim == 1 else root
        slopes = root[1:] * scaling.gain[:, None]
        intercept = root[0] * scaling.intercept - scaling.centre[: len(slopes)] @ slopes
        root = np.vstack([intercept, slopes])
        each = lines.reference.shared.noise[:, None, None] * (root @ root.T)
        return each[0] if self._fitted.schema.layout.flat else each

    def _check_arguments(self) -> None:
        super()._check_arguments()
        require_choice("structure", self.structure, ["diagonal", "full"])

    def _learn(self, training: Training, schema: Schema) -> Learned:
        start = tune_by_likelihood(training.whole, Penalties(), tolerance=1.0)
        diagonal = diagonal_fits(training, start)
        return full_fits(training, diagonal) if self.structure == "full" else diagonal

    def _choices(self) -> dict[str, Any]:
        def spread(lines: Lines) -> dict[str, Any]:
            deviations = np.sqrt(np.diagonal(self._covariance(lines), 0, -2, -1))
            return dict(zip(["(intercept)", *self.coef_names_], deviations.T, strict=True))

        return {"alpha_shared": self.alpha_shared_, "between_task_sd": self._by_group(spread)}
