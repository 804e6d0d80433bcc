"""The eight tables, beside the fastest peers that fit a mixed model to them."""

import warnings
from functools import partial

import numpy as np
from scipy.stats import gmean

from benchmarks import peers
from benchmarks.harness import best_of
from benchmarks.speed import Figure
from benchmarks.tables import load_tables
from tandemfit import CovarianceRidge, SharedRidge, TandemRegressor


def ours(kind, X, y, **arguments):
    return kind(task="task", **arguments).fit(X, y).predict


def compare(work, tables, peer, models):
    """How many times as fast each model is over all tables, and its error beside the peer's."""

    def run(fit):
        fits = [best_of(partial(fit, t.X_train, t.y_train), budget=1.5) for t in tables]
        errors = [t.error(fit.result(t.X_test)) for t, fit in zip(tables, fits, strict=True)]
        return sum(fit.seconds for fit in fits), np.array(errors)

    their_seconds, their_errors = run(peer)
    for name, (fit, goal) in models.items():
        seconds, errors = run(fit)
        behind = f"{seconds:.2f} s and {their_seconds:.2f} s; "
        behind += f"{gmean(errors / their_errors):.3f} of its test error"
        yield Figure(f"{work}: {name}", their_seconds / seconds, at_least=goal, behind=behind)


def against_gpboost(options):
    models = {
        "default": (partial(ours, TandemRegressor), None),
        "curves=False": (partial(ours, TandemRegressor, curves=False), 30),
        "diagonal": (partial(ours, CovarianceRidge), 80),
        "ridge": (partial(ours, SharedRidge), 200),
    }
    tables = load_tables()
    tables = tables[: max(round(options.scale * len(tables)), 1)]
    yield from compare("Eight tables, times as fast as GPBoost", tables, peers.gpboost, models)


def against_glmm(options):
    """Random intercepts on all tables, and correlated slopes where they are few enough for glmm.

    It estimates no error on new rows and calibrates no intervals, as our fits do.
    """
    tables = load_tables()
    few = [table for table in tables if table.X.shape[1] <= 4]
    intercepts = {"ridge": (partial(ours, SharedRidge, alpha_task=np.inf), None)}
    slopes = {"full": (partial(ours, CovarianceRidge, structure="full"), None)}
    with warnings.catch_warnings(action="ignore"):
        yield from compare("Intercepts, times as fast as glmm", tables, peers.glmm, intercepts)
        peer = partial(peers.glmm, slopes=True)
        yield from compare("Correlated slopes, times as fast as glmm", few, peer, slopes)
