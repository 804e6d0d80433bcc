"""Plots of fitted models. Each draws on ``ax``, or on a new figure without one, and returns it."""

__all__: list[str] = []
