"""What a model keeps in place of its tasks' statistics. No training row can be read from these."""

from dataclasses import dataclass, fields

from tandemfit._engine.arrays import Bools, Floats, Ints
from tandemfit._engine.statistics import Statistics
from tandemfit._errors import TandemfitError
from tandemfit._uncertainty.row_variance import Moments


def needs_data(what: str) -> TandemfitError:
    return TandemfitError(
        f"{what} needs each task's statistics, which this model was saved without, because "
        "training rows can be read from them. Save it with keep_data=True (--keep-data)."
    )


class RowCounts(Statistics):
    """All that is left of the statistics in a model that was saved without them."""

    def __init__(self, count: Floats, weight: Floats) -> None:
        vars(self).update(count=count, weight=weight)

    def __getattr__(self, name: str) -> Floats:
        if name in (field.name for field in fields(Statistics)):
            raise needs_data("This")
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"RowCounts({self.count!r}, {self.weight!r})"


@dataclass(frozen=True)
class Outline:
    """What the variances of predictions read, as ``row_variance`` explains. Features are scaled."""

    spread: Floats
    """(1 + d, r) the shared part's, with rare features blurred."""
    moments: Moments
    """Of one group, blurred too."""
    frequency: Floats
    """(d,)"""
    numbers: Floats
    """(T, 3)"""
    prior_share: Floats
    """(2, q) as in ``Lines``."""
    new_task_error: Floats
    """(q,)"""


@dataclass(frozen=True)
class AverageEffects:
    """(1 + d, K) each, for the mean of the tasks' coefficients."""

    estimate: Floats
    error: Floats
    """NaN where the data say nothing."""
    dof: Floats
    spread: Floats
    """The standard deviation of the tasks' true coefficients; NaN where that is unknown."""
    collinear: Bools
    """Where other features can stand in, so that the error is the shrunk estimate's."""


@dataclass(frozen=True)
class Findings:
    """What is known of the reported coefficients of T tasks in G groups."""

    variance: Floats
    """(T, 1 + d, K)"""
    of_reference: Floats | None
    """(T, 1 + d, K) the part of that which cluster-robust errors replace."""
    information: Floats | None
    """(G, 1 + d, K) on the prior's variances, if those were estimated."""
    spread: Floats
    """(G, 1 + d, K) the standard deviation of the tasks' true coefficients."""
    unidentified: Bools
    """(G, 1 + d)"""
    constant: Bools
    """(G, 1 + d) within every task."""
    slopes: Floats
    """(G, 1 + d, K, 2) within and between tasks, where they clearly differ in sign; else NaN."""
    average: AverageEffects
    scale: Floats
    """(d,) the features' standard deviations."""


@dataclass(frozen=True)
class Pilot:
    """What a plan reads of a group's T tasks, as a shared ridge sees them. NaN is unknown."""

    spectrum: Floats
    """The eigenvalues of the features' covariance within tasks."""
    alpha_shared: float
    variances: Floats
    """(T, 2) of a task's slopes, and of its level at its own rows."""
    test_risks: Floats
    """(T, 2) at the ridge's penalties, and at the likeliest ones."""
    diagonal: Floats
    """(T, 2) the noise and the test risk that a variance for each feature shows."""
    shifted: Floats
    """(T,) how far a task's features vary unlike the others', if that stands out; else 0."""
    shows_signal: bool


@dataclass(frozen=True)
class PenaltyCurve:
    """The risks, averaged over rows, at P values of a penalty."""

    values: Floats
    train: Floats
    test: Floats
    chosen: float


@dataclass(frozen=True)
class Likeness:
    """Of n tasks' slopes, as ``theory.Similarity`` has it. The matrices are (n, n)."""

    tasks: Ints
    signal: Floats
    similarity: Floats
    standard_error: Floats


@dataclass(frozen=True)
class Shrinkage:
    """B tasks' coefficients less the shared ones, for c of them, in the target's units.

    Place 0 is the level at the task's mean row. The others are slopes times the feature's standard
    deviation within a typical task. NaN marks what a task's rows say nothing about.
    """

    places: Ints
    """(c,) among the 1 + d coefficients."""
    fitted: Floats
    """(B, c)"""
    own: Floats
    """(B, c) by least squares on the task's rows, with its other coefficients held as fitted."""


@dataclass(frozen=True)
class Sharing:
    """What a report draws of the sharing; ``None`` where there is nothing to draw."""

    curve: PenaltyCurve | None
    likeness: Likeness | None
    shrinkage: tuple[Shrinkage, ...]
    """For each of the first targets."""
