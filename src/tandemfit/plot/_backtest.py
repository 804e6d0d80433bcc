"""A forecaster's error at each step ahead, beside the naive forecasts'."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tandemfit._errors import TandemfitError
from tandemfit.forecast._backtest import Backtest
from tandemfit.forecast._base import BaseForecaster
from tandemfit.plot._axes import axes_or_new


def backtest_error(
    model: BaseForecaster, df: Any, *, n_windows: int = 3, ax: Axes | None = None
) -> Axes:
    """The absolute error as a share of the actual values (WAPE), by the number of steps ahead.

    A copy of the model is fitted once, on all of ``df`` but its last ``n_windows`` horizons.
    """
    return error_by_step(model._backtest(df, n_windows, refit=False), ax)


def error_by_step(backtest: Backtest, ax: Axes | None) -> Axes:
    table = backtest.by_step()
    if not np.isfinite(table["wape"]).any():
        raise TandemfitError("The backtest's actual values are all zero, so no error is relative.")
    lines = [("wape", "this model", "C0", "-"), ("naive_wape", "naive", "0.55", ":")]
    if backtest.season > 1:
        lines.append(("seasonal_naive_wape", "seasonal naive", "C1", "--"))
    ax, marker = axes_or_new(ax), "o" if len(table) <= 30 else ""
    for column, label, colour, style in lines:
        look: dict[str, Any] = {"marker": marker, "markersize": 3.5, "zorder": 2 + (style == "-")}
        ax.plot(table["step"], table[column], style, color=colour, label=label, **look)
    ax.set(xlabel="steps ahead", ylabel="error as a share of actual (WAPE)", ylim=(0, None))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    ax.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 0.99))
    return ax
