"""How fast tandemfit is, as ratios to a peer in the same run. ``python -m benchmarks.speed -h``."""

from typing import NamedTuple


class Figure(NamedTuple):
    """One line of the result. A row is a function of the options that yields these."""

    work: str
    value: float
    at_most: float | None = None
    at_least: float | None = None
    behind: str = ""
    """The measurements that the value was made from."""
