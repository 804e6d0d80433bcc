"""Forecasting many related series at once."""
