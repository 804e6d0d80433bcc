"""``partial_fit``: chunks are only merged, and the solve waits until the model is used."""

from typing import Any, Self

from tandemfit._columns.roles import Roles
from tandemfit._engine.statistics import merge
from tandemfit._models.estimators.attributes import FittedAttributes
from tandemfit._models.fitted.model import FittedModel
from tandemfit._sources import Source
from tandemfit._sources.accumulator import Accumulator


class Streaming(FittedAttributes):
    """Gives an estimator ``partial_fit``."""

    _chunks: Accumulator

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add a chunk of rows to those seen so far. New tasks and categories may come at any time.

        Only statistics are kept, and the model is solved when it is next used. Without the rows,
        wild ones are not down-weighted, errors are estimated by folds of statistics or by ``gcv``,
        and intervals assume normal noise. A chunk that is refused leaves the model as it was.
        """
        self._check_arguments()
        if getattr(X, "shape", (1,))[:1] == (0,):
            return self
        roles, n_folds = self._roles(), self._n_folds()
        if hasattr(self, "_chunks"):
            chunks = self._chunks.add(X, y, sample_weight)
        elif hasattr(self, "_model"):
            model, schema = self._model, self._model.schema
            parts = zip(model.parts, model.members, strict=True)
            statistics = merge([part.statistics.expand(own, schema.n_tasks) for part, own in parts])
            chunks = Accumulator.resume(
                schema, statistics, roles, n_folds=n_folds, seed=self._seed()
            )
            chunks = chunks.add(X, y, sample_weight)
        else:
            chunks = Accumulator.start(
                X, y, sample_weight, roles, n_folds=n_folds, seed=self._seed()
            )
        vars(self).pop("_model", None)
        self._chunks = chunks
        return self

    @property
    def _fitted(self) -> FittedModel:
        if hasattr(self, "_chunks") and not hasattr(self, "_model"):
            self._model = self._fit_source(self._chunks.source(self._roles()))
        return super()._fitted

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_chunks") or super().__sklearn_is_fitted__()

    def _adopt(self, model: FittedModel) -> None:
        """Take a model that did not come from this estimator's chunks, and forget those."""
        vars(self).pop("_chunks", None)
        self._model = model

    # The estimator supplies these.

    def _check_arguments(self) -> None:
        raise NotImplementedError

    def _roles(self) -> Roles:
        raise NotImplementedError

    def _n_folds(self) -> int:
        raise NotImplementedError

    def _seed(self) -> int:
        raise NotImplementedError

    def _fit_source(self, source: Source) -> FittedModel:
        raise NotImplementedError
