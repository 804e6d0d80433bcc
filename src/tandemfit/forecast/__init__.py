"""Forecasting many related series at once."""

from tandemfit.forecast._forecaster import Forecaster

__all__ = ["Forecaster"]
