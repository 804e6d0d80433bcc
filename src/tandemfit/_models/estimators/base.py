"""The interface that all task estimators share."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from sklearn.utils import check_random_state

from tandemfit._arguments import require_choice
from tandemfit._columns.roles import Roles
from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Ints
from tandemfit._engine.compiling_ahead import compile_ahead
from tandemfit._engine.statistics import merge
from tandemfit._engine.tuning import Penalties
from tandemfit._errors import TandemfitError
from tandemfit._families import family_named, names
from tandemfit._levels import checked_level
from tandemfit._models.estimators.saving import SavedEstimator
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.summaries import needs_data
from tandemfit._models.fitting.adapting import adapt_model
from tandemfit._models.fitting.carrying import carried, ready_to_adapt
from tandemfit._models.fitting.findings import findings_of
from tandemfit._models.fitting.method import Method
from tandemfit._models.fitting.pipeline import fit_model
from tandemfit._models.fitting.screening import without_errors
from tandemfit._models.fitting.training import Learned, Training
from tandemfit._models.results.coefficients import coefficient_table, find_clusters
from tandemfit._models.results.evaluation import Evaluation, Scorer
from tandemfit._models.results.explanation import contributions, level_table
from tandemfit._models.results.inspection import inspect_model
from tandemfit._models.results.outcomes import outcome_choices, outcome_sentences
from tandemfit._models.results.summary import Report, Summary, summarize_model
from tandemfit._sources import open_source
from tandemfit._sources.accumulator import Accumulator

N_FOLDS = 5


class _NotOfferedError(TandemfitError, AttributeError):
    """scikit-learn asks ``hasattr`` what an estimator can do."""


class _SquaredLossOnly:
    """A method that needs only the rows' statistics, which no other family can do with."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, estimator: Any, owner: type | None = None) -> Callable[..., Any]:
        if (family := getattr(estimator, "family", None)) in names(lambda f: not f.squared_loss):
            raise _NotOfferedError(
                f"partial_fit keeps only each task's statistics, but the {family} family weighs "
                "the rows again as the fit improves. Give fit a Dask DataFrame, or the command "
                "your files: both are read in chunks. To add tasks or rows to a model, use adapt."
            )
        bound: Callable[..., Any] = self._method.__get__(estimator, owner)
        return bound


@dataclass(kw_only=True, eq=False, repr=False)
class TaskEstimator(SavedEstimator):
    """One linear model for each task, fitted together. A subclass supplies ``_learn``.

    Parameters
    ----------
    task
        The column of X that holds each row's task (a mixed model's group), or a list of them; an
        integer is a position. ``None`` makes all rows one task.
    random_intercepts
        Further grouping columns, crossed or nested, with any number of levels. Each level gets an
        intercept, shrunk by a variance that is learned for its column.
    curves
        ``True``, or some features: add non-linear effects, interactions and boosted trees.
        ``coef_`` is then the linear part of the model, and ``explain`` gives all of it. ``"auto"``
        blends such a model, perhaps of a root of the target, with a straight fit, which ``coef_``
        describes. ``False`` gives straight lines alone.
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
        Columns to treat as categories. Text is one anyway, but under ``curves="auto"`` text of over
        15 labels becomes a random intercept unless it is named here.
    missing
        ``"error"``, or ``"impute"`` each feature by its task's mean, or by the overall one where
        the task has under ten values.
    unseen
        ``"warn"``, ``"error"`` or ``"ignore"`` when a row's task was not in the training data.
    out_of_range
        ``"warn"``, ``"clip"``, ``"error"`` or ``"ignore"`` when a value is outside its training
        range.
    keep_data
        Whether a file or a pickle keeps each task's statistics, from which training rows can be
        read. Updating a known task, ``partial_fit`` and most of ``theory`` need them.
    random_state
        Seeds the folds.
    """

    task: Any = None
    random_intercepts: Any = None
    curves: Any = False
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
    keep_data: bool = False
    random_state: Any = 0

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit all tasks. ``y`` has one column or several, or names columns of ``X``.

        A weight counts repeats of its row: 2 is the row twice, and 0 the row absent. Large weights
        that do not look like counts are taken for a survey's, and scaled to average 1.
        """
        self._check_arguments()
        compile_ahead()
        roles = self._roles()
        n_folds = N_FOLDS if roles.asks_for_terms else self._n_folds()
        source = open_source(X, y, sample_weight, roles, n_folds=n_folds, seed=self._seed())
        self._adopt(fit_model(source, self._method()))
        return self

    @_SquaredLossOnly
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add a chunk of rows to those seen so far. New tasks and categories may come at any time.

        Only statistics are kept, and the model is solved when it is next used. Without the rows,
        outliers are not down-weighted, errors are estimated by folds of statistics or by ``gcv``,
        and intervals assume normal noise. A chunk that is refused leaves the model as it was.
        """
        self._check_arguments()
        if getattr(X, "shape", (1,))[:1] == (0,):
            return self
        roles, n_folds = self._roles(), self._n_folds()
        if hasattr(self, "_chunks"):
            chunks = self._chunks.add(X, y, sample_weight)
        elif hasattr(self, "_model"):
            model, schema = self._model.as_lines, self._model.as_lines.schema
            if not model.has_data:
                raise needs_data("partial_fit")
            given = (part.first.statistics.reweighted(part.weight_unit) for part in model.parts)
            parts = zip(given, model.members, strict=True)
            statistics = merge([own.expand(tasks, schema.n_tasks) for own, tasks in parts])
            chunks = Accumulator.resume(
                schema, statistics, roles, n_folds=n_folds, seed=self._seed()
            )
            chunks = chunks.add(X, y, sample_weight)
        else:
            chunks = Accumulator.start(
                X, y, sample_weight, roles, n_folds=n_folds, seed=self._seed()
            )
        self.__dict__.pop("_model", None)
        self._chunks = chunks
        return self

    @property
    def _fitted(self) -> FittedModel:
        if hasattr(self, "_chunks") and not hasattr(self, "_model"):
            self._model = fit_model(self._chunks.source(self._roles()), self._method())
            self._fitted_with = self.get_params(deep=False)
        return super()._fitted

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_chunks") or super().__sklearn_is_fitted__()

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
        grown = copy(self).set_params(**self._fit_arguments())
        touched = source.statistics().count > 0
        known = touched[old.index_in(source.schema).tasks]
        if existing == "update" and known.any() and not model.has_data:
            raise needs_data("Updating a known task")
        ready, robust = ready_to_adapt(model), grown._is_robust()
        source = without_errors(model, source) if robust else source
        adapted = adapt_model(ready, source, existing, grown._before_adapting, robust=robust)
        grown._adopt(carried(model, adapted, touched, grown._task_results))
        return grown

    def summary(self) -> Summary:
        """The expected error beside that of pooled and separate fits, overall and for each task."""
        name, model = type(self).__name__, self._fitted
        direct = model.family.squared_loss
        columns, sentences = self._diagnostics() if direct else ({}, outcome_sentences(model))
        return summarize_model(name, model, self._all_choices(), columns, sentences)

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

        A label's estimate is its difference from its category's reference label, and the intercept
        is that of the reference labels.

        ``cluster`` names a column whose labels mark rows with common shocks. The default is the
        estimator's own ``cluster``, and ``False`` is none. For a column that was fitted as neither
        ``cluster`` nor ``time``, give the training rows again, as to ``fit``.
        """
        model, level = self._fitted.as_lines, checked_level(level)
        clustered = find_clusters(model, cluster, X, y, sample_weight)
        findings = findings_of(model, tuned=self._tunes_sharing())
        return pd.DataFrame(coefficient_table(model, findings, level, clustered))

    def level_effects(self) -> pd.DataFrame:
        """A row for each level of the ``random_intercepts``: its estimate, error and rows."""
        return pd.DataFrame(level_table(self._fitted))

    def explain(self, X: Any) -> pd.DataFrame:
        """Each row's prediction in parts, which sum to it on the scale of the link or logarithm.

        The columns are ``intercept``, the task, each further grouping, each feature and, with
        curves, ``interactions``. Features count from their training means. With several targets or
        classes the columns have two levels, and ``explain(X)[target]`` gives one's.
        """
        model = self._predicting
        parts = contributions(model, model.schema.encode(X))
        values, index = (
            np.stack([*parts.values()], axis=-1),
            X.index if isinstance(X, pd.DataFrame) else None,
        )
        labels = model.schema.predictors
        columns = pd.MultiIndex.from_product([labels, parts]) if len(labels) > 1 else list(parts)
        return pd.DataFrame(values.reshape(len(values), len(columns)), index, columns)

    def evaluate(self, X: Any, y: Any = None, level: float = 90) -> Evaluation:
        """The error, bias and coverage on these rows, overall and for each task.

        Without ``y``, the targets are found in ``X`` by name.
        """
        return Scorer(self._predicting, checked_level(level)).evaluate(X, y)

    def inspect(self) -> Report:
        """Each column's role, and every argument and choice behind the fit."""
        name, schema = type(self).__name__, self._fitted.schema
        return inspect_model(name, schema, self._saved_arguments(), self._all_choices())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing == "impute"
        tags.input_tags.string = True
        return tags

    def _roles(self) -> Roles:
        known = (field.name for field in fields(Roles))
        return Roles(**{name: getattr(self, name) for name in known if hasattr(self, name)})

    def _seed(self) -> int:
        seed = self.random_state
        if isinstance(seed, Integral) and 0 <= int(seed) < 2**32:
            return int(seed)
        try:
            generator = check_random_state(seed)
        except ValueError:
            raise TandemfitError(
                f"random_state must be None, a RandomState or a whole number from 0; got {seed!r}."
            ) from None
        return int(generator.randint(2**31))

    def _method(self) -> Method:
        intercept, standardize = bool(self.fit_intercept), bool(self.standardize)
        return Method(self._learn, self._penalties, intercept, standardize, self._is_robust())

    def _all_choices(self) -> dict[str, Any]:
        model = self._fitted
        return self._choices() if model.family.squared_loss else outcome_choices(model)

    @property
    def _predicting(self) -> FittedModel:
        """The model under the arguments that may change after a fit."""
        model, mean = self._fitted, self.log_output == "mean"
        own = model.schema.roles.unseen, model.schema.roles.out_of_range, model.predicts_mean
        if own == (self.unseen, self.out_of_range, mean):
            return model
        return model.with_policies(self._roles(), predicts_mean=mean)

    def _check_arguments(self) -> None:
        require_choice("fit_intercept", self.fit_intercept, [True, False])
        require_choice("standardize", self.standardize, [True, False])
        super()._check_arguments()
        require_choice("log_output", self.log_output, ["median", "mean"])

    # What follows is for subclasses to supply or refine.

    def _learn(self, training: Training, schema: Schema) -> Learned:
        """The lines under squared loss."""
        raise NotImplementedError

    def _penalties(self, schema: Schema, tasks: Ints) -> Penalties:
        """Those of a fit to classes or counts, and of the joint fit of any terms."""
        return Penalties()

    def _n_folds(self) -> int:
        roles = self._roles()
        return N_FOLDS if family_named(roles.family).squared_loss or roles.asks_for_folds else 0

    def _is_robust(self) -> bool:
        return False

    def _choices(self) -> dict[str, Any]:
        """What was chosen from the data, by the attribute's name without its underscore."""
        return {}

    def _diagnostics(self) -> tuple[dict[str, Any], list[str]]:
        """More columns (T,) and sentences for the summary. A column ``outlier`` is shown first."""
        return {}, []

    def _before_adapting(self, lines: Lines, schema: Schema, tasks: Ints) -> Lines:
        return lines
