"""On many rows the folds do less, and the estimates stay honest."""

import numpy as np
import pytest

from tandemfit import CovarianceRidge, TandemRegressor
from tandemfit._models.fitting.training import Training


def draw(seed, task):
    truth, rng = np.random.default_rng(0), np.random.default_rng(seed)
    coef = truth.normal([0, 1, -1, 0], [1, 0.7, 0.1, 0.3], size=(task.max() + 1, 4))
    noise = np.exp(truth.normal(0, 0.4, len(coef)))
    x = rng.normal(size=(len(task), 3))
    y = coef[task, 0] + np.vecdot(x, coef[task, 1:]) + noise[task] * rng.standard_t(8, len(task))
    return np.column_stack([task, x]), y


@pytest.mark.parametrize("kind", [TandemRegressor, CovarianceRidge])
def test_one_fold_of_many_rows_says_what_five_would(kind, monkeypatch):
    task = np.repeat(np.arange(2400), [1, 3, 10, 30] * 600)
    (X, y), (new, truth) = draw(1, task), draw(2, task)
    lines = {"curves": False} if kind is TandemRegressor else {}
    scored, split = [], Training.of
    monkeypatch.setattr(Training, "of", lambda *a: scored.append(len(a[1].held)) or split(*a))
    quick, thorough = (kind(task=0, cv=cv, **lines).fit(X, y) for cv in (None, 5))
    assert scored == [1, 5]

    error, slow = (np.mean(np.square(model.predict(new) - truth)) for model in (quick, thorough))
    assert error == pytest.approx(slow, rel=0.003)
    facts, slow_facts = quick.summary().to_dict(), thorough.summary().to_dict()
    assert facts["error"] == pytest.approx(error, rel=0.05)
    assert 1 < facts["error_se"] / slow_facts["error_se"] < 5**0.5
    large = np.bincount(task) == 30
    assert np.corrcoef(quick.risk_.test[large], thorough.risk_.test[large])[0, 1] > 0.97
    lower, upper = quick.predict_interval(new, 90)
    assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(0.9, abs=0.015)


def test_a_stream_of_large_chunks_keeps_one_fold_apart():
    task = np.arange(60_000) % 300
    (X, y), (new, truth) = draw(1, task), draw(2, task)
    model = TandemRegressor(task=0).partial_fit(X[:30_000], y[:30_000])
    (digest,) = model.partial_fit(X[30_000:], y[30_000:])._chunks.digests
    assert digest.statistics.n_tasks == 2 * 300
    error = np.mean(np.square(model.predict(new) - truth))
    assert model.summary().to_dict()["error"] == pytest.approx(error, rel=0.03)
