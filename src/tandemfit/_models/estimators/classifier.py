"""The model for yes/no answers and classes."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning

from tandemfit._arguments import require_choice
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.tuning import Penalties
from tandemfit._models.estimators import partitioned
from tandemfit._models.estimators.base import TaskEstimator
from tandemfit._models.estimators.penalties import Penalty, fixed, is_penalty, require_penalty
from tandemfit._models.fitted.model import probability_names
from tandemfit._models.fitting.method import Method
from tandemfit._sources.dask.client import is_dask

_PENALTIES = "alpha_shared", "alpha_task", "alpha_intercept"


@dataclass(kw_only=True, eq=False, repr=False)
class TandemClassifier(ClassifierMixin, TaskEstimator, home="tandemfit"):  # type: ignore[misc]
    """A logistic model for each task, fitted together; a softmax model for three classes or more.

    Tasks share their intercepts and slopes as far as the data supports, and probabilities allow
    for what is still uncertain about them. Curves and trees are added where they help. The
    arguments that all estimators share are described in ``TandemRegressor``.

    Parameters
    ----------
    alpha_shared, alpha_task, alpha_intercept
        The penalties of ``SharedRidge``, on twice the log loss: scikit-learn's 1 / C. They are
        tuned unless given. If all three are given, the fit minimises that penalised loss, and
        probabilities come from its coefficients alone.
    robust
        Leave out rows with a feature far beyond its column's tail, unless the other rows predict
        them. With all three penalties given, no row is left out.
    """

    curves: Any = "auto"
    missing: Literal["error", "impute"] = "impute"
    alpha_shared: Penalty = "auto"
    alpha_task: Penalty = "auto"
    alpha_intercept: Penalty = "auto"
    robust: bool = True

    family = "binomial"

    @property
    def classes_(self) -> NDArray[Any]:
        """The sorted labels."""
        classes = self._fitted.schema.layout.classes
        assert classes is not None
        return classes.values

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit all tasks. ``y`` holds the labels, or names their column of ``X``.

        A weight counts repeats of its row: 2 is the row twice, and 0 the row absent.
        """
        if getattr(y, "ndim", 1) == 2 and not is_dask(y) and y.shape[1] == 1:
            message = "A column-vector y was passed when a 1d array was expected."
            warnings.warn(message, DataConversionWarning, stacklevel=2)
        return super().fit(X, y, sample_weight)

    def predict(self, X: Any) -> Any:
        """(n,) the likeliest class. For a Dask DataFrame the result is lazy, as are those below."""
        if is_dask(X):
            return self.predict_table(X)["prediction"]
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> Any:
        """(n, classes). A row of an unseen task gets the average over all possible tasks."""
        model = self._predicting
        if is_dask(X):
            return self.predict_table(X)[probability_names(model.schema)]
        return model.predict(model.schema.encode(X), [])[0]

    def predict_log_proba(self, X: Any) -> Any:
        """(n, classes)"""
        return np.log(self.predict_proba(X))

    def decision_function(self, X: Any) -> Any:
        """(n,) the log odds of the second class; or (n, classes) the log probabilities."""
        logs = self.predict_log_proba(X)
        if len(self.classes_) > 2:
            return logs
        first, second = (logs[name] for name in logs.columns) if is_dask(X) else logs.T
        return second - first

    def predict_table(self, X: Any) -> pd.DataFrame:
        """``prediction``, each ``probability-CLASS``, and the flags of the regressors' table."""
        if is_dask(X):
            return partitioned.lazy_table(self._predicting, X, [])
        columns = self._predicting.predict_columns(X, [])
        return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose class is predicted. Rows without a class are left out."""
        return partitioned.accuracy(self._predicting, X, y, sample_weight)

    def _check_arguments(self) -> None:
        super()._check_arguments()
        require_choice("robust", self.robust, [True, False])
        for name in _PENALTIES:
            require_penalty(name, getattr(self, name))

    def _roles(self) -> Roles:
        """A penalty is one of straight lines, so beside any, "auto" means no curves."""
        roles, given = super()._roles(), any(is_penalty(getattr(self, name)) for name in _PENALTIES)
        return replace(roles, curves=False) if given and roles.is_automatic else roles

    def _is_robust(self) -> bool:
        return self.robust and any(isinstance(getattr(self, name), str) for name in _PENALTIES)

    def _method(self) -> Method:
        return replace(super()._method(), chooses_form=True)

    def _tunes_sharing(self) -> bool:
        return isinstance(self.alpha_task, str)

    def _penalties(self, schema: Schema, tasks: Ints) -> Penalties:
        return Penalties(*(fixed(getattr(self, name)) for name in _PENALTIES))

    def _targets_last(self, values: Floats) -> Floats:
        return values if len(self.classes_) > 2 else super()._targets_last(values)

    def _slopes(self, coef: Floats) -> Floats:
        return coef[..., 1:, :].mT if len(self.classes_) > 2 else super()._slopes(coef)
