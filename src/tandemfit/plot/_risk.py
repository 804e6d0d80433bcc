"""Plots of the risk theory. Each takes a fitted model, or the matching result of `theory`."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import pdist

from tandemfit import theory
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._text import counted, format_number
from tandemfit.plot._axes import axes_or_new, plain_label
from tandemfit.theory._fitted import Fitted
from tandemfit.theory._records import Penalty
from tandemfit.theory._risk.design import as_whole
from tandemfit.theory._similarity import similarity_of

_GUIDE = "0.4"
_MOST_NAMED = 5


def risk_curve(
    source: TaskRegressor | theory.RiskCurve,
    *,
    over: Penalty = "alpha_task",
    ax: Axes | None = None,
) -> Axes:
    """Training and test risk against a penalty; ``over`` chooses it when given a model."""
    curve = source
    if not isinstance(curve, theory.RiskCurve):
        curve = theory.estimate_curve(curve, over=over)
    ax = axes_or_new(ax)
    ax.plot(curve.values, curve.test, label="test")
    ax.plot(curve.values, curve.train, label="train")
    ax.plot(curve.best, curve.test.min(), "o", color="C0", label="lowest")
    if curve.fitted is not None and curve.values[0] <= curve.fitted <= curve.values[-1]:
        ax.axvline(curve.fitted, color=_GUIDE, linestyle=":", label="fitted")
    # Near interpolation the test risk is huge, and would flatten the part that matters.
    top = max(3 * curve.test.min(), 1.1 * curve.test[-1])
    if curve.test.max() > top > 0:
        ax.set_ylim(0, top)
    ends = "separate ← → pooled" if curve.over == "alpha_task" else "more shared ← → separate"
    ax.set(xscale="log", xlabel=f"{curve.over}  ({ends})", ylabel="mean squared error")
    ax.legend(frameon=False)
    return ax


def similarity(
    source: TaskRegressor | theory.Similarity, *, max_tasks: int = 30, ax: Axes | None = None
) -> Axes:
    """A heat map of task similarity, alike tasks together; of the largest tasks, if many."""
    max_tasks = as_whole(max_tasks, "max_tasks")
    if isinstance(source, theory.Similarity):
        result, total = source, len(source.tasks)
    else:
        fitted = Fitted(source, "This plot")
        largest = np.argsort(-fitted.count, kind="stable")[:max_tasks]
        result, total = similarity_of(fitted, np.sort(largest)), len(fitted.count)
    shown = np.sort(np.argsort(-result.n_samples, kind="stable")[:max_tasks])
    if len(shown) > 2:
        profiles = np.nan_to_num(result.similarity[np.ix_(shown, shown)])
        shown = shown[leaves_list(linkage(pdist(profiles), "average", optimal_ordering=True))]
    cells = np.ix_(shown, shown)

    ax = axes_or_new(ax)
    colours = colormaps["RdBu"].with_extremes(bad="0.6")
    image = ax.imshow(result.similarity[cells], cmap=colours, vmin=-1, vmax=1)
    errors = result.standard_error[cells][np.triu_indices(len(shown), 1)]
    errors = errors[np.isfinite(errors)]
    typical = f", typically ± {np.median(errors):.2f}" if len(errors) else ""
    ax.figure.colorbar(image, ax=ax, label=f"similarity of slopes{typical}")
    step = -(-len(shown) // 40)
    ticks = np.arange(0, len(shown), step)
    labels = [plain_label(result.tasks[t]) for t in shown[ticks]]
    size = "small" if len(ticks) <= 15 else "x-small"
    ax.set_xticks(ticks, labels, rotation=90, fontsize=size)
    ax.set_yticks(ticks, labels, fontsize=size)
    if len(shown) < total:
        ax.set_xlabel(f"the {len(shown):,} largest of {total:,} tasks")
    return ax


def learning_curve(source: TaskRegressor | theory.Plan, *, ax: Axes | None = None) -> Axes:
    """The expected test error against the rows per task, with today's and the noise floor."""
    plan = source if isinstance(source, theory.Plan) else theory.plan(source)
    rows = np.geomspace(max(plan.rows_per_task / 2, 1), 16 * plan.rows_per_task, 21)
    ax = axes_or_new(ax)
    for n_tasks, style in (plan.n_tasks, "-"), (4 * plan.n_tasks, "--"):
        errors = [plan.error(n, n_tasks) for n in rows]
        ax.plot(rows, errors, style, label=counted(n_tasks, "task"))
        if plan.n_tasks == 1:
            break
    ax.plot(plan.rows_per_task, plan.error(), "o", color="C0", label="today")
    floor = f"noise floor {format_number(plan.floor, 3)}"
    ax.axhline(plan.floor, color=_GUIDE, linestyle=":", label=floor)
    ax.set(xscale="log", xlabel="rows per task", ylabel="expected mean squared error")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.legend(frameon=False)
    return ax


def covariate_shift(source: TaskRegressor | theory.RiskEstimate, *, ax: Axes | None = None) -> Axes:
    """Each task's gain from sharing against how far its feature covariance is from the rest."""
    risk = source if isinstance(source, theory.RiskEstimate) else theory.estimate_risk(source)
    ax = axes_or_new(ax)
    gain, many = 100 * risk.gain, len(risk.tasks) > 500
    shifted = set(risk.shifted)
    far = np.array([task in shifted for task in risk.tasks])
    style: dict[str, Any] = {"s": 5 if many else 20, "alpha": 0.4 if many else 0.9, "linewidths": 0}
    ax.scatter(risk.shift[~far], gain[~far], rasterized=many, **style)
    if far.any():
        ax.scatter(risk.shift[far], gain[far], rasterized=many, label="far from the rest", **style)
        ax.legend(frameon=False)
    for t in np.flatnonzero(far)[np.argsort(-risk.shift[far])][:_MOST_NAMED]:
        place: dict[str, Any] = {"xytext": (-3, 3), "textcoords": "offset points", "ha": "right"}
        ax.annotate(plain_label(risk.tasks[t]), (risk.shift[t], gain[t]), size="small", **place)
    ax.axhline(0, color=_GUIDE, linestyle=":")
    ax.set(xlabel="shift in feature covariance", ylabel="error saved by sharing (%)")
    return ax
