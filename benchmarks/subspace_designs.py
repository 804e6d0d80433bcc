"""The two designs of Tian, Gu and Feng, and the single-task fits that they are measured against."""

import numpy as np
from sklearn.linear_model import RidgeCV

from tandemfit._engine.factoring import factorize
from tandemfit._engine.rows import Rows
from tandemfit._engine.scaling import Scaling
from tandemfit._engine.statistics import summarize
from tandemfit._subspace.fitting import Settings, learn
from tandemfit.datasets import make_subspace_tasks

AS_PUBLISHED = {"fit_intercept": False, "standardize": False}


def poster(seed, distance=0.0, outliers=False, **changes):
    """Six tasks of rank 3 with 100 rows and 20 features, and perhaps a seventh, unrelated."""
    return make_subspace_tasks(
        distance=distance, n_outliers=int(outliers), random_state=seed, **changes
    )


def large(seed, distance=0.0, outliers=False, n_tasks=50, **changes):
    """Tasks of rank 5 with 100 rows and 50 features, a tenth of them perhaps unrelated."""
    unrelated = n_tasks // 10 * outliers
    return make_subspace_tasks(
        n_tasks=n_tasks - unrelated,
        n_outliers=unrelated,
        n_features=50,
        rank=5,
        outlier_size=3,
        distance=distance,
        random_state=seed,
        **changes,
    )


def by_task(data):
    """X (T, n, p) and y (T, n), for tasks of equal size."""
    n_tasks, p = data.coef.shape
    return data.X[:, 1:].reshape(n_tasks, -1, p), data.y.reshape(n_tasks, -1)


def single_task(data):
    """Least squares without an intercept, as in the paper."""
    return np.array([np.linalg.lstsq(x, y)[0] for x, y in zip(*by_task(data), strict=True)])


def two_steps(data, rank, subspace_penalty=1.0, task_penalty=1.0):
    """The paper's coefficients and step-1 objective from the rows, without error estimates."""
    n_tasks, p = data.coef.shape
    statistics = summarize(Rows(data.X[:, 1:], data.y[:, None], data.X[:, 0].astype(int)), n_tasks)
    factors = factorize(statistics, Scaling.identity(p, 1))
    rule = learn(factors, Settings(rank, False, subspace_penalty, task_penalty, exact=True))
    return rule.coefficients(factors)[:, 1:, 0], rule.objective


def errors(data, coef):
    """The largest coefficient error among the related tasks, and among the outliers."""
    each, related = (
        np.linalg.norm(coef - data.coef, axis=1),
        len(data.coef) - len(data.outlier_tasks),
    )
    return each[:related].max(), each[related:].max(initial=0)


def newcomers(data, n_rows, seed, *, related=True, count=20):
    """X (count, n, p), y (count, n) and the true coefficients of tasks that ``data`` lacks."""
    rng, (rank, p) = np.random.default_rng([seed, n_rows]), data.components.shape
    if related:
        coef = rng.uniform(-2, 2, (count, rank)) @ data.components
    else:
        coef = rng.uniform(-3, 3, (count, p))
    x = rng.normal(size=(count, n_rows, p))
    return x, np.vecdot(x, coef[:, None]) + rng.normal(size=(count, n_rows)), coef


def transferred(model, x, y):
    """The coefficients that ``adapt`` gives such tasks."""
    labels = np.repeat(len(model.tasks_) + np.arange(len(x)), x.shape[1])
    grown = model.adapt(np.column_stack([labels, x.reshape(len(labels), -1)]), y.ravel())
    return grown.coef_[len(model.tasks_) :]


def own_ridge(x, y):
    """Each task's ridge, tuned by leave-one-out and told that there is no intercept."""
    ridge = RidgeCV(np.geomspace(1e-3, 1e4, 29), fit_intercept=False)
    return np.array([ridge.fit(*rows).coef_ for rows in zip(x, y, strict=True)])


def mean_error(coef, truth):
    return np.linalg.norm(coef - truth, axis=1).mean()
