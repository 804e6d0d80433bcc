"""What the estimators of numeric targets add: predictions, intervals and R²."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from tandemfit._arguments import require_choice
from tandemfit._engine.arrays import Floats
from tandemfit._errors import TandemfitError
from tandemfit._families import DEFAULT_FAMILY, names
from tandemfit._levels import checked_level, checked_levels
from tandemfit._models.estimators import partitioned
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.results.outcomes import Dispersion, dispersion
from tandemfit._sources.dask.client import is_dask


class TaskRegressor(MultiOutputMixin, RegressorMixin, TaskEstimator):  # type: ignore[misc]
    def predict(self, X: Any) -> Any:
        """(n,) or (n, targets). A row of an unseen task gets the population model.

        For a Dask DataFrame the result is lazy, as are those of the two methods below.
        """
        if is_dask(X):
            return partitioned.lazy_predictions(self._predicting, X, [])[0]
        return self._targets_last(self._predict(X, [])[0])

    def predict_interval(self, X: Any, level: float = 90) -> tuple[Any, Any]:
        """Lower and upper bounds that hold ``level`` percent of new rows."""
        if is_dask(X):
            _, lazy_lower, lazy_upper = partitioned.lazy_predictions(
                self._predicting, X, [checked_level(level)]
            )
            return lazy_lower, lazy_upper
        _, (lower,), (upper,) = self._predict(X, [checked_level(level)])
        return self._targets_last(lower), self._targets_last(upper)

    def predict_table(self, X: Any, level: float | Sequence[float] | None = None) -> pd.DataFrame:
        """Predictions, any intervals, and whether a row is unseen, imputed or out of range.

        With several targets, the columns are ``prediction-TARGET``, ``prediction-TARGET-lo-90``...
        """
        if is_dask(X):
            return partitioned.lazy_table(self._predicting, X, checked_levels(level))
        columns = self._predicting.predict_columns(X, checked_levels(level))
        return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions. As in ``evaluate``, rows without their target are left out."""
        if is_dask(X):
            return partitioned.score_partitions(self._predicting, X, y, sample_weight)
        actual, predicted, count = partitioned.scored_rows(self._predicting, X, y, sample_weight)
        if not len(actual):
            raise TandemfitError("No row has both a target and a positive weight to score.")
        return float(r2_score(actual, predicted, sample_weight=count))

    def _predict(self, X: Any, levels: list[float]) -> tuple[Floats, Floats, Floats]:
        model = self._predicting
        return model.predict(model.schema.encode(X), levels)


@dataclass(kw_only=True, eq=False, repr=False)
class FamilyRegressor(TaskRegressor):
    """A regressor that also fits counts and amounts."""

    family: str = DEFAULT_FAMILY
    exposure: Any = None

    @property
    def dispersion_(self) -> Dispersion:
        """``scale`` and ``excess``: a count of mean μ has the variance scale · μ + excess · μ²."""
        if not self._fitted.family.dispersion():
            raise AttributeError("dispersion_ is for counts and amounts. See noise_var_.")
        return dispersion(self._fitted)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        if str(self.family) in names(lambda family: family.takes_labels):
            raise TandemfitError(f"For family={self.family!r}, use TandemClassifier.")
        require_choice("family", self.family, names(lambda family: not family.takes_labels))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family in names(
            lambda family: bool(family.impossible(np.array([-1.0])).any())
        )
        return tags
