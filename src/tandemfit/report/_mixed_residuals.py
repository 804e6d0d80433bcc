"""A mixed model's residuals, and the checks of its assumptions."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from tandemfit._engine.arrays import Floats
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._mixed.prediction import Prediction
from tandemfit._text import counted, format_number, format_value
from tandemfit.plot._axes import plain_label
from tandemfit.plot._residuals import Residuals
from tandemfit.report._figures import draw
from tandemfit.report._page import Section
from tandemfit.report._tables import Column, fixed

_MOST_POINTS = 1_000
_ROWS_PER_BIN = 25
_FEWEST_CHECKED = 12
_CLEAR = 0.01
"""A check's p-value below which it is reported, if the fault is also large enough to matter."""


def residual_section(prediction: Prediction) -> Section:
    model, residual = prediction.model, prediction.residuals("quantile")
    known = ~np.isnan(residual)
    residual, eta = residual[known], prediction.eta[known]
    if not len(residual):
        return Section("Residuals", "Residuals", ["No row has a response and a prediction."])
    kind = "standardised residual" if model.is_gaussian else "quantile residual"
    name = plain_label(format_value(model.formula.response[0].name))
    found = Residuals(eta[:, None], residual[:, None], len(eta), [name])

    def scatter(ax: Axes) -> str:
        found.against_predictions(0, ax)
        ax.set(ylabel=kind, **{} if model.is_gaussian else {"xlabel": "linear predictor"})
        return "A bend suggests a missing term, and a funnel that the variance is not as assumed."

    figures = [draw("Against the prediction", scatter)]
    figures.append(draw("Against a normal distribution", partial(_quantiles, residual, kind)))
    if not model.is_gaussian and not model.response.categories:
        observed, mean = prediction.observed, model.family.prediction(eta)
        rows = prediction.actual[known], mean, (observed.weight * observed.count)[known]
        figures.append(draw("Actual against predicted", partial(_binned, *rows)))
    levels = ", with each level's random effects in the prediction" * bool(model.groupings)
    text = f"For {counted(len(eta), 'row')}{levels}."
    if not model.is_gaussian:
        text += " Quantile residuals are standard normal, in any family, if the model holds."
    grids = []
    if len(eta) >= _FEWEST_CHECKED:
        checks = zip(*_checks(model, eta, residual), strict=True)
        headings = "Check", "Found", "Reading"
        grids = [
            fixed([Column(*own, str, kind="text") for own in zip(headings, checks, strict=True)])
        ]
    return Section("Residuals", "Residuals and their checks", [text], figures, grids=grids)


def _checks(model: FittedMixed, eta: Floats, residual: Floats) -> Iterator[tuple[str, str, str]]:
    """Shrinkage makes residuals a little narrow and tilts them, so no check is of their size."""
    n, z = len(residual), (residual - residual.mean()) / residual.std()
    point, fine = -special.ndtri(_CLEAR / 2), "Nothing stands out."
    independent = min(n, model.residual.n_subjects) if model.residual else n

    skewness = float(np.mean(z**3))
    skewed = abs(skewness) > max(point * np.sqrt(6 / independent), 0.5)
    fix = "A logarithm or the gamma family may suit." if model.is_gaussian and skewness > 0 else ""
    yield "Symmetry", f"skewness {skewness:.2f}", f"Skewed. {fix}".strip() if skewed else fine

    far = int((np.abs(z) > -special.ndtri(_CLEAR / (2 * n))).sum())
    reading = f"{counted(far, 'outlier')}. Check the data, and fit again without." if far else fine
    yield "Outliers", f"the furthest is {np.abs(z).max():.1f} standard deviations out", reading

    if np.ptp(eta) > 0:
        low, _, high = np.array_split(z[np.argsort(eta, kind="stable")], 3)
        ratio = float(high.std() / max(low.std(), 1e-9))
        uneven = abs(np.log(max(ratio, 1e-9))) > max(point * np.sqrt(3 / independent), np.log(1.3))
        found = f"the top third of predictions scatter {ratio:.2f} times as widely as the bottom"
        yield (
            "Even variance",
            found,
            "Uneven. Another scale or family may suit." if uneven else fine,
        )

    if own := model.overdispersion:
        found = f"Pearson's chi-square is {format_number(own.pearson, 3)} times its df"
        yield "Dispersion", found, "Overdispersed. The errors and tests are corrected for it."


def _quantiles(residual: Floats, kind: str, ax: Axes) -> str:
    count = min(len(residual), _MOST_POINTS)
    shares = (np.arange(count) + 0.5) / count
    normal = special.ndtri(shares)
    ax.plot(normal, residual.mean() + residual.std() * normal, ":", color="0.4")
    ax.plot(normal, np.quantile(residual, shares, method="hazen"), "o", markersize=3, alpha=0.7)
    ax.set(xlabel="normal quantile", ylabel=kind)
    return "Ends that leave the line show outliers, or tails that the model does not allow for."


def _binned(actual: Floats, predicted: Floats, weight: Floats, ax: Axes) -> str:
    order = np.argsort(predicted, kind="stable")
    bins = np.array_split(order, min(int(np.clip(len(order) // _ROWS_PER_BIN, 2, 12)), len(order)))
    x, y = ([np.average(v[own], weights=weight[own]) for own in bins] for v in (predicted, actual))
    ax.plot([min(x), max(x)], [min(x), max(x)], ":", color="0.4")
    ax.plot(x, y, "o")
    ax.set(xlabel="predicted", ylabel="actual")
    return "The means of rows with like predictions. A bend suggests a missing term."
