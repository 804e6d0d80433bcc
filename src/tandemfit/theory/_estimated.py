"""Risk from a fitted model alone: no truth, no rows and no held-out data."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tandemfit._engine.arrays import Floats
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._models.results.ridges import RidgeView
from tandemfit._text import Table, format_number, format_percent, listing
from tandemfit._uncertainty.risk_estimates import noise_squares
from tandemfit.theory._fitted import Fitted
from tandemfit.theory._records import Penalty, Risk, RiskCurve, curve_values


@dataclass(frozen=True, eq=False, repr=False)
class RiskEstimate(Risk):
    """A `Risk` estimated from data, and what explains it. Arrays are (T,), as ``tasks_`` is."""

    tasks: NDArray[Any]
    n_samples: Floats
    noise_var: Floats
    """Each task's noise variance, summed over targets."""
    gain: Floats
    """The share of a separate model's error that sharing saves, as in ``summary()``."""
    shift: Floats
    """The root mean square of the differences in variance between a task's features and the other
    tasks', over all directions, as a share of the pooled variance. NaN with too few rows."""
    negative_transfer: list[Any]
    """The tasks that clearly lose by sharing, the worst first."""
    shifted: list[Any]
    """The tasks whose `shift` stands out, the farthest first."""
    doubts: list[str]
    """Where the data speaks against the theory's assumptions."""

    def table(self) -> Table:
        names = "train", "test", "signal", "noise", "noise_var", "gain", "shift"
        rows = self.n_samples if np.any(self.n_samples % 1) else self.n_samples.astype(np.int64)
        train, test = (
            format_number(np.nansum(risk * rows) / rows.sum()) for risk in (self.train, self.test)
        )
        title = [
            f"Estimated risk. Mean over rows: train {train}, test {test}.",
            f"Tasks that clearly lose by sharing: {listing(self.negative_transfer) or 'none'}.",
            f"Tasks whose features vary unlike the rest: {listing(self.shifted) or 'none'}.",
            *(f"Caution: {doubt}" for doubt in self.doubts),
        ]
        return Table(
            {"task": self.tasks, "rows": rows, **{name: getattr(self, name) for name in names}},
            title="\n".join(title),
            formats={"gain": lambda gain: format_percent(gain, signed=True, decimals=0)},
        )


def estimate_risk(model: TaskRegressor) -> RiskEstimate:
    """Each task's risks, as `expected_risk` gives them, from a model's statistics alone.

    The test risk is train / (1 − df/n)², with df the task's degrees of freedom. For a model other
    than `SharedRidge`, the risks are those of the tuned shared ridge on the same rows.
    """
    fitted, summary = Fitted(model, "estimate_risk"), model.summary()
    train, test = fitted.risks.T
    # The estimate is a sum of squared residuals times a factor, so it splits as that sum does.
    noise = test * fitted.by_task(_noise_share)
    gain = summary["gain"]
    losers = np.flatnonzero(summary["sharing"] == "loses")
    return RiskEstimate(
        train=train,
        test=test,
        signal=test - noise,
        noise=noise,
        tasks=fitted.labels,
        n_samples=fitted.count,
        noise_var=fitted.by_task(lambda ridge: ridge.noise),
        gain=gain,
        shift=fitted.by_task(lambda ridge: ridge.shift[0]),
        negative_transfer=fitted.labels[losers[np.argsort(gain[losers])]].tolist(),
        shifted=fitted.shifted,
        doubts=fitted.doubts(),
    )


def _noise_share(ridge: RidgeView) -> Floats:
    factors = ridge.lines.factors
    expected = noise_squares(factors, ridge.solution, ridge.noise * ridge.weight)
    seen = ridge.risks(ridge.solution)[:, 0] * factors.count * ridge.weight
    return np.divide(expected, seen, out=np.ones_like(seen), where=seen > 0).clip(0, 1)


def estimate_curve(
    model: TaskRegressor, *, over: Penalty = "alpha_task", values: ArrayLike | None = None
) -> RiskCurve:
    """`estimate_risk`'s risks, averaged over rows, as one penalty takes ``values``.

    The other penalties stay as fitted. The default is 50 values, from too small to matter to so
    large that they act as infinite.
    """
    fitted = Fitted(model, "estimate_curve")
    low, high, chosen = fitted.penalty_range(over == "alpha_task")
    points = curve_values(over, values, low, high)
    train, test = fitted.by_task(lambda ridge: ridge.along(over == "alpha_task", points)).T
    means = (np.array([fitted.mean(row) for row in risk]) for risk in (train, test))
    return RiskCurve(over, points, next(means), next(means), train, test, chosen)
