"""Simulators for the papers' designs. Each returns rows ready to fit and the truth behind them."""

from tandemfit.datasets._related import RelatedTasks, make_related_tasks

__all__ = ["RelatedTasks", "make_related_tasks"]
