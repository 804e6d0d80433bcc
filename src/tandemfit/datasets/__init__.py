"""Simulators for the papers' designs. Each returns rows ready to fit and the truth behind them."""

from tandemfit.datasets._related import RelatedTasks, make_related_tasks
from tandemfit.datasets._subspace import SubspaceTasks, make_subspace_tasks

__all__ = ["RelatedTasks", "SubspaceTasks", "make_related_tasks", "make_subspace_tasks"]
