"""The terms whose sum is a model's prediction, on the scale of its link."""

from typing import ClassVar, Protocol

from tandemfit._columns.schema import Encoded
from tandemfit._engine.arrays import Floats
from tandemfit._io.model_file import Section


class Term(Protocol):
    """One part of the sum. A new kind is a file here and a line in ``storage.regression.TERMS``."""

    kind: ClassVar[str]

    def predict(self, rows: Encoded) -> Floats:
        """(n, q)"""

    def variance(self, rows: Encoded) -> Floats:
        """(n, q) what not knowing this term adds to the variance of a row's error."""

    def to_file(self) -> Section: ...
