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

    @classmethod
    def of_times(cls, work, ours, theirs, at_most=None):
        """The ratio of two `Timed` calls in wall time, and then in CPU time."""
        for label, clock, goal in (work, "seconds", at_most), (f"{work}, CPU time", "cpu", None):
            top, bottom = getattr(ours, clock), getattr(theirs, clock)
            yield cls(label, top / bottom, goal, behind=f"{top:.3g} s and {bottom:.3g} s")
