"""One adapter for each rival: fit on a table's training rows, and return how to predict."""

import numpy as np
from scipy.linalg import qr
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

ALPHAS = np.logspace(-3, 4, 15)


def _split(X):
    values = np.asarray(X, float)
    return values[:, 0].astype(int), values[:, 1:]


def pooled_ridge(X, y):
    scaler = StandardScaler().fit(_split(X)[1])
    ridge = RidgeCV(ALPHAS).fit(scaler.transform(_split(X)[1]), y)
    return lambda new: ridge.predict(scaler.transform(_split(new)[1]))


def separate_ridges(X, y):
    task, x = _split(X)
    scaler = StandardScaler().fit(x)
    x = scaler.transform(x)
    coef = np.zeros((task.max() + 1, 1 + x.shape[1]))
    for t in np.unique(task):
        own = task == t
        coef[t, 0] = y[own].mean()
        if own.sum() > 2:
            ridge = RidgeCV(ALPHAS).fit(x[own], y[own])
            coef[t] = ridge.intercept_, *ridge.coef_

    def predict(new):
        task, x = _split(new)
        return coef[task, 0] + (coef[task, 1:] * scaler.transform(x)).sum(axis=1)

    return predict


def lightgbm(X, y):
    """300 untuned trees, with the task as a category."""
    from lightgbm import LGBMRegressor

    model = LGBMRegressor(n_estimators=300, verbose=-1)
    model.fit(np.asarray(X, float), y, categorical_feature=[0])
    return lambda new: model.booster_.predict(np.asarray(new, float))


def _full_rank(x):
    """How to make scaled features of full rank, alone and behind a column of ones."""
    scaler = StandardScaler().fit(x)
    triangle, order = qr(scaler.transform(x), mode="r", pivoting=True)
    pivots = np.abs(np.diagonal(triangle))
    kept = np.sort(order[pivots > 1e-8 * pivots[0]])

    def design(x):
        slopes = scaler.transform(x)[:, kept]
        return slopes, np.column_stack([np.ones(len(x)), slopes])

    return design


def glmm(X, y, slopes=False):
    """A random intercept, and perhaps correlated slopes, without Satterthwaite's pass."""
    from glmm import fit

    task, x = _split(X)
    design = _full_rank(x)
    columns = {f"x{j}": column for j, column in enumerate(design(x)[0].T)}
    terms = " + ".join(columns)
    formula = f"y ~ {terms} + (1{f' + {terms}' * slopes} | task)"
    model = fit(
        {**columns, "y": y, "task": task.astype(str).tolist()}, formula, satterthwaite=False
    )

    def predict(new):
        (block,), coef = model.ranef_blocks, np.tile(model.beta, (task.max() + 1, 1))
        own = np.asarray(block["values"])
        coef[np.array(block["levels"], int), : own.shape[1]] += own
        return (design(_split(new)[1])[1] * coef[_split(new)[0]]).sum(axis=1)

    return predict


def gpboost(X, y):
    """A random intercept and independent random slopes. It needs features of full rank."""
    from gpboost import GPModel

    task, x = _split(X)
    design = _full_rank(x)
    slopes, fixed = design(x)
    model = GPModel(
        group_data=task,
        group_rand_coef_data=slopes,
        ind_effect_group_rand_coef=[1] * slopes.shape[1],
        likelihood="gaussian",
    )
    model.fit(y=y, X=fixed)

    def predict(new):
        task, x = _split(new)
        slopes, fixed = design(x)
        return model.predict(group_data_pred=task, group_rand_coef_data_pred=slopes, X_pred=fixed)[
            "mu"
        ]

    return predict
