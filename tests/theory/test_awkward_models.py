"""Whatever could be fitted can be explained, or is refused with a reason."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from tandemfit import SharedRidge, TandemfitError, plot, theory
from tandemfit.datasets import make_related_tasks


def fit(edit=lambda X, y: (X, y), design=(), weight=None, **arguments):
    data = make_related_tasks(**{"n_tasks": 4, "n_samples": 12, "n_features": 3, **dict(design)})
    return SharedRidge(task=0, **arguments).fit(*edit(data.X, data.y), sample_weight=weight)


def adapted():
    data = make_related_tasks(n_tasks=5, n_samples=12, n_features=3)
    return fit().adapt(data.X[-3:], data.y[-3:])


MODELS = {
    "no features": lambda: fit(lambda X, y: (X[:, :1], y)),
    "one row each": lambda: fit(design={"n_tasks": 30, "n_samples": 1}),
    "one task": lambda: fit(design={"n_tasks": 1}),
    "wide": lambda: fit(design={"n_features": 300, "n_samples": 5}),
    "noiseless": lambda: fit(design={"noise_var": 0, "similarity": 1}),
    "constant target": lambda: fit(lambda X, y: (X, 0 * y)),
    "raw units": lambda: fit(lambda X, y: (X * [1, 1e6, 1, 1e-6], y * 1e9), standardize=False),
    "no intercept": lambda: fit(fit_intercept=False),
    "zero penalties": lambda: fit(alpha_shared=0, alpha_task=0, alpha_intercept=0),
    "infinite penalties": lambda: fit(alpha_shared=np.inf, alpha_task=np.inf),
    "a penalty per task": lambda: fit(alpha_task={0: 1, 1: 5, 2: np.inf, 3: 50}),
    "weights": lambda: fit(weight=np.tile([0.5, 3], 24)),
    "adapted": adapted,
}


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", MODELS)
def test_every_result_is_finite_and_prints(name):
    model = MODELS[name]()
    risk, curve, plan = (
        theory.estimate_risk(model),
        theory.estimate_curve(model),
        theory.plan(model),
    )
    assert np.isfinite([risk.test, risk.signal, risk.noise_var]).all()
    assert np.isfinite(curve.test).all()
    assert plan.floor <= plan.error(1000) * (1 + 1e-6) <= plan.error() * (1 + 2e-6)
    assert all(map(repr, (risk, curve, plan)))
    ax = Figure().subplots()
    if name in ("no features", "one row each"):
        with pytest.raises(TandemfitError, match="no slopes to compare"):
            plot.similarity(model, ax=ax)
    else:
        assert plot.similarity(model, ax=ax).images[0].get_array().shape[0] == len(model.tasks_)
