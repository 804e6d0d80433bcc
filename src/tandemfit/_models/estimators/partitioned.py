"""Predictions for a Dask DataFrame: lazy, in its partitions and with its index."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from tandemfit._columns.batch import checked_weights
from tandemfit._columns.table import as_columns
from tandemfit._engine.arrays import Floats
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, summarize
from tandemfit._sources.dask.partitions import frame_partitions, partition_place, require_frame
from tandemfit._sources.stream import Chunk

if TYPE_CHECKING:
    from tandemfit._models.estimators.base import TaskRegressor


def lazy_table(estimator: "TaskRegressor", frame: Any, levels: list[float]) -> Any:
    """``predict_table`` as a Dask DataFrame."""
    require_frame(frame)
    predict = _PartitionPredictor(portable(estimator, intervals=bool(levels)), levels)
    # A table without rows gives the columns and their types, and names a missing column at once.
    return frame.map_partitions(predict, meta=predict(frame._meta))


def lazy_predictions(estimator: "TaskRegressor", frame: Any, levels: list[float]) -> list[Any]:
    """The prediction, then each level's lower and upper bound: Dask series, or frames by target."""
    table, schema = lazy_table(estimator, frame, levels), estimator._fitted.schema
    step, targets = 1 + 2 * len(levels), schema.target_names
    groups = [list(table.columns[i : step * len(targets) : step]) for i in range(step)]
    if schema.layout.flat:
        return [table[names[0]] for names in groups]
    return [table[names].rename(columns=dict(zip(names, targets, strict=True))) for names in groups]


def score_partitions(estimator: "TaskRegressor", frame: Any, y: Any, sample_weight: Any) -> float:
    """R², averaged over the targets, from each partition's sums of squares."""
    chunks = frame_partitions(frame, y, sample_weight)
    score = partial(_score_partition, portable(estimator, intervals=False))
    moments = chunks.reduce(score, merge, "Scoring")
    scatter, errors = np.split(moments.scatter()[0], 2)
    errors = errors + moments.weight[0] * np.square(np.split(moments.mean[0], 2)[1])
    unexplained = np.divide(errors, scatter, out=(errors > 0) * 1.0, where=scatter > 0)
    return float(1 - unexplained.mean())


def portable(estimator: "TaskRegressor", *, intervals: bool) -> "TaskRegressor":
    """A copy to send to workers. The statistics, which are most of a model, go only if needed."""
    model, light = estimator._fitted, copy(estimator)
    if not intervals and not (estimator.log_output == "mean" and model.schema.log_targets.any()):
        absent: Any = None
        model = replace(model, parts=tuple(replace(p, statistics=absent) for p in model.parts))
    light._adopt(model)
    return light


class _PartitionPredictor:
    def __init__(self, estimator: "TaskRegressor", levels: list[float]) -> None:
        self._estimator, self._levels, self._token = estimator, levels, uuid4().hex

    def __call__(self, frame: Any, partition_info: dict[str, Any] | None = None) -> Any:
        place = partition_place(partition_info["number"]) if partition_info else None
        table = self._estimator.predict_table(as_columns(frame, place=place), self._levels)
        return table.set_axis(frame.index)

    def __dask_tokenize__(self) -> str:
        """Otherwise Dask would pickle and hash the whole model each time it names the task."""
        return self._token


def _score_partition(estimator: "TaskRegressor", chunk: Chunk) -> Statistics:
    actual, predicted, count = scored_rows(estimator, chunk.columns, chunk.y, chunk.sample_weight)
    return summarize(Rows(actual, actual - predicted, np.zeros(len(actual), np.intp), count), 1)


def scored_rows(
    estimator: "TaskRegressor", table: Any, y: Any, sample_weight: Any
) -> tuple[Floats, Floats, Floats | None]:
    """Targets and predictions (n, q) and any weights (n,), of the rows that a score counts."""
    predicted, actual = estimator.predict(table), estimator._fitted.schema.targets(table, y)
    predicted, counts = predicted.reshape(actual.shape), ~np.isnan(actual).any(axis=1)
    if (weights := checked_weights(sample_weight, as_columns(table))) is None:
        return actual[counts], predicted[counts], None
    counts &= weights > 0
    return actual[counts], predicted[counts], weights[counts]
