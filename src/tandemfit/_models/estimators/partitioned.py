"""Predictions for a Dask DataFrame: lazy, in its partitions and with its index."""

from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from tandemfit._columns.batch import checked_weights
from tandemfit._columns.table import as_columns
from tandemfit._engine.arrays import Floats
from tandemfit._engine.passes import add_terms
from tandemfit._engine.rows import Rows
from tandemfit._engine.statistics import Statistics, merge, summarize
from tandemfit._errors import TandemfitError
from tandemfit._models.fitted.model import FittedModel
from tandemfit._sources.dask.client import is_dask
from tandemfit._sources.dask.partitions import frame_partitions, partition_place, require_frame
from tandemfit._sources.source import Chunk


def lazy_table(model: FittedModel, frame: Any, levels: list[float]) -> Any:
    """``predict_table`` as a Dask DataFrame."""
    require_frame(frame)
    predict = _PartitionPredictor(model.portable(intervals=bool(levels)), levels)
    # A table without rows gives the columns and their types, and names a missing column at once.
    return frame.map_partitions(predict, meta=predict(frame._meta))


def lazy_predictions(model: FittedModel, frame: Any, levels: list[float]) -> list[Any]:
    """The prediction, then each level's lower and upper bound: Dask series, or frames by target."""
    table, schema = lazy_table(model, frame, levels), model.schema
    step, targets = 1 + 2 * len(levels), schema.target_names
    groups = [list(table.columns[i : step * len(targets) : step]) for i in range(step)]
    if schema.layout.flat:
        return [table[names[0]] for names in groups]
    return [table[names].rename(columns=dict(zip(names, targets, strict=True))) for names in groups]


def score_partitions(model: FittedModel, frame: Any, y: Any, sample_weight: Any) -> float:
    """R², averaged over the targets, from each partition's sums of squares."""
    chunks = frame_partitions(frame, y, sample_weight)
    score = partial(_score_partition, model.portable(intervals=False))
    moments = chunks.reduce(score, merge, "Scoring")
    scatter, errors = np.split(moments.scatter()[0], 2)
    errors = errors + moments.weight[0] * np.square(np.split(moments.mean[0], 2)[1])
    unexplained = np.divide(errors, scatter, out=(errors > 0) * 1.0, where=scatter > 0)
    return float(1 - unexplained.mean())


def accuracy(model: FittedModel, table: Any, y: Any, sample_weight: Any) -> float:
    """A class that the model has not seen counts as a miss."""
    count = partial(_count_hits, model)
    if is_dask(table):
        hits, rows = frame_partitions(table, y, sample_weight).reduce(count, add_terms, "Scoring")
    else:
        hits, rows = count(Chunk(as_columns(table), y, sample_weight))
    if not rows:
        raise TandemfitError("No row has both a class and a positive weight to score.")
    return hits / rows


def _count_hits(model: FittedModel, chunk: Chunk) -> tuple[float, float]:
    actual, predicted, count = scored_rows(model, *chunk)
    count = np.ones(len(actual)) if count is None else count
    return float(count @ (predicted.argmax(axis=1) == actual[:, 0])), float(count.sum())


class _PartitionPredictor:
    def __init__(self, model: FittedModel, levels: list[float]) -> None:
        self._model, self._levels, self._token = model, levels, uuid4().hex

    def __call__(self, frame: Any, partition_info: dict[str, Any] | None = None) -> Any:
        place = partition_place(partition_info["number"]) if partition_info else None
        table = self._model.predict_columns(as_columns(frame, place=place), self._levels)
        return pd.DataFrame(table, index=frame.index)

    def __dask_tokenize__(self) -> str:
        """Otherwise Dask would pickle and hash the whole model each time it names the task."""
        return self._token


def _score_partition(model: FittedModel, chunk: Chunk) -> Statistics:
    actual, predicted, count = scored_rows(model, chunk.columns, chunk.y, chunk.sample_weight)
    return summarize(Rows(actual, actual - predicted, np.zeros(len(actual), np.intp), count), 1)


def scored_rows(
    model: FittedModel, table: Any, y: Any, sample_weight: Any
) -> tuple[Floats, Floats, Floats | None]:
    """Targets and predictions (n, q) and any weights (n,), of the rows that a score counts."""
    predicted, actual = (
        model.predict(model.schema.encode(table), [])[0],
        model.schema.targets(table, y),
    )
    counts = ~np.isnan(actual).any(axis=1)
    if (weights := checked_weights(sample_weight, as_columns(table))) is None:
        return actual[counts], predicted[counts], None
    counts &= weights > 0
    return actual[counts], predicted[counts], weights[counts]
