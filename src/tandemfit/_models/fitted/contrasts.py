"""Which label of a category the others are compared with."""

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Ints


def references(schema: Schema) -> Ints:
    """(d,) for each label its category's reference, and -1 for any other feature.

    Of two labels it is the first, so that yes is compared with no. Of more it is the most common,
    since a contrast is known no better than its reference.
    """
    reference = np.full(schema.n_features, -1)
    for name in schema.layout.of_kind("category"):
        span, rows = schema.encoder.spans[name], schema.encoder.tallies[name].weights
        reference[span] = span.start + (rows.argmax() if len(rows) > 2 else 0)
    return reference
