"""The fitted attributes that every estimator has, read from its model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.exceptions import NotFittedError

from tandemfit._engine.arrays import Floats
from tandemfit._models.fitted.lines import Lines
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.results.explanation import level_variances
from tandemfit._models.results.summary import TaskRisk
from tandemfit._sources.accumulator import Accumulator


class FittedAttributes:
    """With ``share_within``, what is shared has one value for each of ``groups_``."""

    _model: FittedModel
    _chunks: Accumulator
    """What ``partial_fit`` has seen. The solve waits until the model is used."""

    @property
    def _fitted(self) -> FittedModel:
        if not hasattr(self, "_model"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self._model

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    @property
    def tasks_(self) -> NDArray[Any]:
        """The sorted labels; tuples if ``task`` names several columns."""
        return self._fitted.schema.tasks.values

    @property
    def groups_(self) -> NDArray[Any] | None:
        """The sorted ``share_within`` labels, or ``None``."""
        schema = self._fitted.schema
        return schema.group_labels.values if schema.layout.within else None

    @property
    def coef_names_(self) -> list[str]:
        """The features after encoding, in the order of ``coef_``."""
        return list(self._fitted.schema.coef_names)

    @property
    def coef_(self) -> Floats:
        """(tasks, features), or (tasks, targets, features)."""
        return self._slopes(self._fitted.as_lines.coef[: len(self.tasks_)])

    @property
    def intercept_(self) -> Floats:
        """(tasks,), or (tasks, targets)."""
        return self._targets_last(self._fitted.as_lines.coef[: len(self.tasks_), 0])

    @property
    def shared_coef_(self) -> Floats:
        """The population's slopes, which an unseen task gets."""
        return self._slopes(self._stacked(lambda lines: lines.population))

    @property
    def shared_intercept_(self) -> Floats:
        return self._targets_last(self._stacked(lambda lines: lines.population[0]))

    @property
    def noise_var_(self) -> Floats:
        """The noise variance of a typical row: a number, or one for each target."""
        self._require_noise()
        return self._targets_last(self._stacked(lambda lines: lines.typical_noise))

    @property
    def level_var_(self) -> dict[str, Any]:
        """The variance of each ``random_intercepts`` column: a number, or one for each target."""
        return level_variances(self._fitted)

    @property
    def task_noise_var_(self) -> Floats:
        """Each task's noise variance, shrunk towards the others'."""
        self._require_noise()
        return self._targets_last(self._by_task(lambda lines: lines.noise))

    @property
    def risk_(self) -> TaskRisk:
        """Each task's ``train`` and ``test`` loss, the ``method``, ``new_task`` and ``later``."""
        model = self._fitted
        train = model.by_task(lambda part: part.train.sum(axis=1))
        test = model.by_task(lambda part: part.test.sum(axis=1))
        new_task = float(model.new_task_error.sum())
        later = float(model.later_error.sum())
        return TaskRisk(train, test, model.method, new_task, model.family.loss_name, later)

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted.schema.layout.names)

    @property
    def feature_names_in_(self) -> NDArray[Any]:
        layout = self._fitted.schema.layout
        if not layout.named:
            raise AttributeError("feature_names_in_ exists only after a fit on named columns.")
        return np.array(layout.names, dtype=object)

    def _targets_last(self, values: Floats) -> Floats:
        """Drop the last axis, that of the targets, if y had none."""
        return values[..., 0][()] if self._fitted.schema.layout.flat else values

    def _slopes(self, coef: Floats) -> Floats:
        slopes = coef[..., 1:, :]
        return slopes[..., 0] if self._fitted.schema.layout.flat else slopes.mT

    @property
    def _lines(self) -> list[Lines]:
        """Each group's; of several linear predictors, the first one's."""
        return [part.first for part in self._fitted.as_lines.parts]

    def _by_task(self, value: Callable[[Lines], Floats]) -> Floats:
        return self._fitted.as_lines.by_task(lambda part: value(part.first))

    def _stacked(self, value: Callable[[Lines], Floats]) -> Floats:
        values = np.stack([part.side_by_side(value) for part in self._fitted.as_lines.parts])
        return values if self.groups_ is not None else values[0]

    def _by_group(self, value: Callable[[Lines], Any]) -> Any:
        """A group's value or, with ``share_within``, a dictionary of them by group."""
        values, groups = [*map(value, self._lines)], self.groups_
        return values[0] if groups is None else dict(zip(groups.tolist(), values, strict=True))

    def _require_noise(self) -> None:
        if not self._fitted.family.squared_loss:
            raise AttributeError(
                "A class or a count has no one noise variance: it follows the mean. A model of "
                "counts has dispersion_."
            )
