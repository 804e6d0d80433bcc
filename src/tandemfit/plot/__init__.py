"""Plots of fitted models. Each draws on ``ax``, or on a new figure without one, and returns it."""

from tandemfit.plot._backtest import backtest_error
from tandemfit.plot._calibration import calibration
from tandemfit.plot._curves import curves
from tandemfit.plot._forecast import forecast
from tandemfit.plot._means import means
from tandemfit.plot._residuals import residuals
from tandemfit.plot._risk import covariate_shift, learning_curve, risk_curve, similarity
from tandemfit.plot._shrinkage import shrinkage
from tandemfit.plot._subspace import subspace_angles

__all__ = [
    "backtest_error",
    "calibration",
    "covariate_shift",
    "curves",
    "forecast",
    "learning_curve",
    "means",
    "residuals",
    "risk_curve",
    "shrinkage",
    "similarity",
    "subspace_angles",
]
