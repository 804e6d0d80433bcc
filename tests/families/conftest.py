import numpy as np
import pandas as pd
import pytest
from scipy.special import expit


def draw(n_tasks=40, size=12, seed=0, spread=1.0, tasks_seed=0):
    """Tasks with their own levels, and three kinds of target that follow one linear predictor."""
    levels = spread * np.random.default_rng(tasks_seed).standard_normal(n_tasks)
    rng = np.random.default_rng(seed + 100)
    task = np.repeat(np.arange(n_tasks), size)
    a, b = rng.standard_normal((2, len(task)))
    eta, years = levels[task] + 0.8 * a - 0.4 * b, rng.uniform(0.5, 2, len(task))
    scores = np.column_stack([eta, 0 * eta, b - eta]) + rng.gumbel(size=(len(task), 3))
    targets = {
        "answer": np.where(rng.random(len(task)) < expit(eta), "yes", "no"),
        "kind": np.array(["low", "mid", "top"])[scores.argmax(axis=1)],
        "claims": rng.poisson(years * np.exp(eta) * rng.gamma(3, 1 / 3, len(task))),
    }
    return pd.DataFrame({"task": task, "a": a, "b": b, "years": years}), pd.DataFrame(targets)


@pytest.fixture(scope="session", name="draw")
def draw_fixture():
    return draw


@pytest.fixture(scope="session", params=["answer", "kind", "claims"])
def target(request):
    return request.param


@pytest.fixture(scope="session")
def make(target):
    from tandemfit import TandemClassifier, TandemRegressor

    def build(**arguments):
        arguments = {"task": "task", "out_of_range": "ignore", **arguments}
        if target == "claims":
            return TandemRegressor(family="poisson", exposure="years", **arguments)
        return TandemClassifier(**arguments)

    return build


@pytest.fixture(scope="session")
def data(target):
    X, targets = draw()
    return X, targets[target]


@pytest.fixture(scope="session")
def fitted(make, data):
    return make().fit(*data)


@pytest.fixture(scope="session")
def means():
    return lambda model, X: getattr(model, "predict_proba", model.predict)(X)
