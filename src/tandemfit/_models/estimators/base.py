"""The interface that all regression estimators share."""

from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, fields
from numbers import Integral
from os import PathLike
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_random_state

from tandemfit._arguments import require_choice
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Encoded, Schema
from tandemfit._engine.arrays import Floats, Ints
from tandemfit._engine.parallel import one_blas_thread
from tandemfit._errors import TandemfitError
from tandemfit._io.model_file import ModelFile, write_model
from tandemfit._levels import band_names, checked_level, checked_levels
from tandemfit._limits import require_memory
from tandemfit._models.estimators.partitioned import (
    lazy_predictions,
    lazy_table,
    score_partitions,
    scored_rows,
)
from tandemfit._models.estimators.streaming import Streaming
from tandemfit._models.fitted.group_fit import GroupFit
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitting.adapting import adapt_model
from tandemfit._models.fitting.advice import suggest_share_within, warn_of_lone_rows
from tandemfit._models.fitting.cluster_errors import ClusterErrors, wants_clusters
from tandemfit._models.fitting.share_within import members, rows_by_group
from tandemfit._models.fitting.training import (
    Learned,
    Rule,
    Training,
    prepare,
    warn_of_light_weights,
)
from tandemfit._models.results.coefficients import coefficient_table, find_clusters
from tandemfit._models.results.evaluation import Evaluation, Scorer
from tandemfit._models.results.inspection import INFINITY, inspect_model, spell_infinity
from tandemfit._models.results.summary import Report, Summary, summarize_model
from tandemfit._models.storage.regression import Section, Shape, model_from_file, model_to_file
from tandemfit._progress import progress
from tandemfit._sources import Source, open_source
from tandemfit._sources.dask.client import is_dask

N_FOLDS = 5
_SMALL_MATRICES = 256
"""Below this many features, BLAS's own threads cost more than they give."""


@dataclass(kw_only=True, eq=False, repr=False)
class TaskRegressor(Streaming, MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """One linear model for each task, fitted together. A subclass supplies ``_learn``.

    Parameters
    ----------
    task
        The column of X that holds each row's task, or a list of them; an integer is a position.
        ``None`` makes all rows one task.
    fit_intercept, standardize
        Whether tasks have intercepts, and whether penalties act on features of unit variance.
        Coefficients are in the user's units either way.
    share_within
        Columns whose labels divide the tasks into groups. Tasks share only within their group.
    log, log_output
        Columns or patterns, the target among them, to model as logarithms; and whether a
        prediction of a logged target is its ``"median"`` or its ``"mean"``.
    time, cv
        The folds behind the error estimates: blocks of a ``time`` column; or a number, a column
        of fold labels, a label for each row or a scikit-learn splitter.
    cluster
        A column whose labels mark rows with correlated noise, for ``coef_table``'s errors.
    categorical
        Number columns to treat as categories. Text columns always are.
    missing
        ``"error"``, or ``"impute"`` each feature by its task's mean.
    unseen
        ``"warn"``, ``"error"`` or ``"ignore"`` when a row's task was not in the training data.
    out_of_range
        ``"warn"``, ``"clip"``, ``"error"`` or ``"ignore"`` when a value is outside its training
        range.
    random_state
        Seeds the folds.
    """

    task: Any = None
    fit_intercept: bool = True
    standardize: bool = True
    share_within: Any = None
    log: Any = None
    log_output: Literal["median", "mean"] = "median"
    time: Any = None
    cv: Any = None
    cluster: Any = None
    categorical: Any = None
    missing: Literal["error", "impute"] = "error"
    unseen: Literal["warn", "error", "ignore"] = "warn"
    out_of_range: Literal["warn", "clip", "error", "ignore"] = "warn"
    random_state: Any = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit all tasks. ``y`` has one column or several, or names columns of ``X``.

        A weight counts repeats of its row: 2 is the row twice, and 0 the row absent.
        """
        self._check_arguments()
        source = open_source(
            X, y, sample_weight, self._roles(), n_folds=self._n_folds(), seed=self._seed()
        )
        self._adopt(self._fit_source(source))
        return self

    def predict(self, X: Any) -> Any:
        """(n,) or (n, targets). A row of an unseen task gets the population model.

        For a Dask DataFrame the result is lazy, as are those of the two methods below.
        """
        if is_dask(X):
            return lazy_predictions(self, X, [])[0]
        return self._targets_last(self._predict(self._encode(X), [])[0])

    def predict_interval(self, X: Any, level: float = 90) -> tuple[Any, Any]:
        """Lower and upper bounds that hold ``level`` percent of new rows."""
        if is_dask(X):
            _, lazy_lower, lazy_upper = lazy_predictions(self, X, [checked_level(level)])
            return lazy_lower, lazy_upper
        _, (lower,), (upper,) = self._predict(self._encode(X), [checked_level(level)])
        return self._targets_last(lower), self._targets_last(upper)

    def predict_table(self, X: Any, level: float | Sequence[float] | None = None) -> pd.DataFrame:
        """Predictions, any intervals, and whether a row is unseen, imputed or out of range.

        With several targets, the columns are ``prediction-TARGET``, ``prediction-TARGET-lo-90``...
        """
        if is_dask(X):
            return lazy_table(self, X, checked_levels(level))
        rows, levels = self._encode(X), checked_levels(level)
        centre, lower, upper = self._predict(rows, levels)
        targets, columns = self._fitted.schema.target_names, dict[str, Any]()
        for j, target in enumerate(targets):
            name = "prediction" if len(targets) == 1 else f"prediction-{target}"
            columns[name] = centre[:, j]
            for value, *bounds in zip(levels, lower[..., j], upper[..., j], strict=True):
                columns.update(zip(band_names(name, value), bounds, strict=True))
        columns["unseen_task"] = rows.task < 0
        holes = rows.imputed
        columns["imputed"] = np.zeros(len(centre), bool) if holes is None else holes.any(axis=1)
        columns["out_of_range"] = rows.out_of_range
        return pd.DataFrame(columns, index=X.index if isinstance(X, pd.DataFrame) else None)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions. As in ``evaluate``, rows without their target are left out."""
        if is_dask(X):
            return score_partitions(self, X, y, sample_weight)
        actual, predicted, count = scored_rows(self, X, y, sample_weight)
        if not len(actual):
            raise TandemfitError("No row has both a target and a positive weight to score.")
        return float(r2_score(actual, predicted, sample_weight=count))

    def adapt(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        existing: Literal["refuse", "update", "replace"] = "refuse",
    ) -> Self:
        """A new model with the tasks of ``X`` added. The shared part and other tasks are frozen.

        For a task that the model has already, ``existing`` says whether to ``"refuse"``, to
        ``"update"`` it with the new rows, or to ``"replace"`` its old rows with them.
        """
        require_choice("existing", existing, ["refuse", "update", "replace"])
        model, old = self._fitted, self._fitted.schema
        source = open_source(X, y, sample_weight, old.roles, n_folds=0, seed=0, schema=old)
        grown = copy(self)
        grown._adopt(
            adapt_model(model, source, existing, self._before_adapting, robust=self._is_robust())
        )
        return grown

    def summary(self) -> Summary:
        """The expected error beside that of pooled and separate fits, overall and for each task."""
        name, model = type(self).__name__, self._fitted
        return summarize_model(name, model, self._choices(), *self._diagnostics())

    def coef_table(
        self,
        level: float = 95,
        *,
        cluster: Any = None,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
    ) -> pd.DataFrame:
        """A row for each task and feature: the estimate, its standard error and its bounds.

        ``cluster`` names a column whose labels mark rows with common shocks. The default is the
        estimator's own ``cluster``, and ``False`` is none. For a column that was fitted as neither
        ``cluster`` nor ``time``, give the training rows again, as to ``fit``.
        """
        model, level = self._fitted, checked_level(level)
        clustered = find_clusters(model, cluster, X, y, sample_weight)
        return pd.DataFrame(coefficient_table(model, level, clustered, tuned=self._tunes_sharing()))

    def evaluate(self, X: Any, y: Any = None, level: float = 90) -> Evaluation:
        """The error, bias and coverage on these rows, overall and for each task.

        Without ``y``, the targets are found in ``X`` by name.
        """
        model, level = self._fitted, checked_level(level)
        schema = model.schema.with_policies(self._roles())
        return Scorer(model, schema, level, self.log_output == "mean").evaluate(X, y)

    def inspect(self) -> Report:
        """Each column's role, and every argument and choice behind the fit."""
        name, schema = type(self).__name__, self._fitted.schema
        return inspect_model(name, schema, self._saved_arguments(), self._choices())

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file for ``tandemfit.load``. It holds the rows of tasks with very few."""
        header, arrays = model_to_file(self._fitted, self._write_rule)
        header["arguments"] = self._saved_arguments()
        write_model(path, type(self).__name__, header, arrays)

    @classmethod
    def _from_file(cls, file: ModelFile) -> Self:
        estimator = cls(**cls._loaded_arguments(file.value("arguments", dict)))
        estimator._check_arguments()
        estimator._model = model_from_file(file, cls._read_rule)
        return estimator

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "impute"
        tags.input_tags.string = True
        return tags

    def _roles(self) -> Roles:
        return Roles(**{field.name: getattr(self, field.name) for field in fields(Roles)})

    def _seed(self) -> int:
        seed = self.random_state
        try:
            generator = check_random_state(seed)
        except ValueError:
            raise TandemfitError(
                f"random_state must be None, a RandomState or a whole number from 0; got {seed!r}."
            ) from None
        return int(seed if isinstance(seed, Integral) else generator.randint(2**31))

    def _fit_source(self, source: Source) -> FittedModel:
        schema, d = source.schema, source.schema.n_features
        if source.in_memory:
            cells = min(source.n_rows, schema.n_tasks * (d + 1)) * (d + 1) * (source.n_folds + 1)
            fix = "Use fewer features, or SharedRidge, which needs no folds."
            require_memory(8 * (3 * cells + 4 * d * min(d, source.n_rows)), "this fit", fix)
        parts = []
        with (
            one_blas_thread() if d < _SMALL_MATRICES else nullcontext(),
            progress("Fitting", schema.n_groups if schema.n_groups > 1 else None) as advance,
        ):
            folds = source.fold_statistics() if source.n_folds else [source.statistics()]
            warn_of_light_weights(folds, source.n_rows)
            for tasks, rows in zip(members(schema.groups), rows_by_group(source), strict=True):
                training = prepare(
                    tasks,
                    folds if schema.n_groups == 1 else [fold.take(tasks) for fold in folds],
                    source.n_folds,
                    rows,
                    intercept=bool(self.fit_intercept),
                    standardize=bool(self.standardize),
                    robust=self._is_robust(),
                )
                learned = self._learn(training, schema)
                parts.append(GroupFit.of(training, learned, resize=not schema.roles.asks_for_folds))
                advance(1)
            clustered = ClusterErrors.of(source, parts) if wants_clusters(source) else None
        model = FittedModel(schema, tuple(parts), source.folds_about, clustered)
        suggest_share_within(model)
        warn_of_lone_rows(model)
        return model

    def _encode(self, X: Any) -> Encoded:
        return self._fitted.schema.with_policies(self._roles()).encode(X)

    def _predict(self, rows: Encoded, levels: list[float]) -> tuple[Floats, Floats, Floats]:
        """Predictions (n, q), and lower and upper bounds (levels, n, q), in the user's units."""
        model = self._fitted
        centre, logged = model.centre(rows), model.schema.log_targets
        point, half = centre, centre[None][:0]
        wants_mean = self.log_output == "mean" and logged.any()
        if levels or wants_mean:
            variance, half = model.spread(rows, centre, levels)
            point = centre + logged * variance / 2 if wants_mean else centre
        return model.undo_log(point), model.undo_log(centre - half), model.undo_log(centre + half)

    def _check_arguments(self) -> None:
        require_choice("fit_intercept", self.fit_intercept, [True, False])
        require_choice("standardize", self.standardize, [True, False])
        require_choice("log_output", self.log_output, ["median", "mean"])

    def _saved_arguments(self) -> dict[str, Any]:
        """The arguments as JSON. A splitter or a generator describes a run that is over."""
        arguments = self.get_params(deep=False)
        for name in "cv", "random_state":
            arguments[name] = (
                arguments[name] if isinstance(arguments[name], str | Integral) else None
            )
        return {name: spell_infinity(value) for name, value in arguments.items()}

    @classmethod
    def _loaded_arguments(cls, saved: dict[str, Any]) -> dict[str, Any]:
        return {name: np.inf if value == INFINITY else value for name, value in saved.items()}

    # What follows is for subclasses to supply or refine.

    def _learn(self, training: Training, schema: Schema) -> Learned:
        raise NotImplementedError

    def _n_folds(self) -> int:
        return N_FOLDS

    def _is_robust(self) -> bool:
        return False

    def _tunes_sharing(self) -> bool:
        return True

    def _choices(self) -> dict[str, Any]:
        """What was chosen from the data, by the attribute's name without its underscore."""
        return {}

    def _diagnostics(self) -> tuple[dict[str, Any], list[str]]:
        """More columns (T,) and sentences for the summary. A column ``outlier`` is shown first."""
        return {}, []

    def _before_adapting(self, part: GroupFit, schema: Schema, tasks: Ints) -> GroupFit:
        return part

    @classmethod
    def _write_rule(cls, rule: Any) -> Section:
        """Needed only where the rule is not the reference solution."""
        raise NotImplementedError

    @classmethod
    def _read_rule(cls, file: ModelFile, shape: Shape) -> Rule:
        raise file.damaged("it holds a part that this kind of model does not have")
