"""A file or a pickle gives what the model gave, and no training row can be read from it."""

import copy
import io
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import (
    CovarianceRidge,
    SharedRidge,
    SubspaceRegressor,
    TandemClassifier,
    TandemfitError,
    TandemRegressor,
    load,
    theory,
)

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

NUMBERS, FLAGGED = ["a", "b", "c"], 7
TERMS = {"curves": True, "random_intercepts": "ward"}
QUANTILES_AND_RANGES = {"curves/basis/knots", "automatic/targets", "straight/automatic/targets"}
KINDS = {
    "default": (TandemRegressor, {"curves": False, "cluster": "ward"}, "y"),
    "automatic": (TandemRegressor, {"curves": "auto"}, "y"),
    "terms": (TandemRegressor, TERMS, "y"),
    "groups": (SharedRidge, {"share_within": "site"}, "y"),
    "ridge-terms": (SharedRidge, TERMS, "y"),
    "covariance": (CovarianceRidge, {"structure": "full"}, "y"),
    "covariance-terms": (CovarianceRidge, TERMS, "y"),
    "subspace": (SubspaceRegressor, {"rank": 2}, "y"),
    "subspace-terms": (SubspaceRegressor, {"rank": 2, **TERMS}, "y"),
    "classes": (TandemClassifier, {"curves": False, "cluster": "ward"}, "kind"),
    "classes-terms": (TandemClassifier, TERMS, "ill"),
    "counts": (TandemRegressor, {"curves": False, "family": "poisson"}, "visits"),
    "counts-terms": (TandemRegressor, {"family": "poisson", **TERMS}, "visits"),
    "amounts": (TandemRegressor, {"curves": False, "family": "gamma"}, "cost"),
    "amounts-terms": (TandemRegressor, {"family": "gamma", **TERMS}, "cost"),
}


def patients(sizes, seed=0, first=0):
    """Short tasks and tall ones, with a flag and a label that one row has."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(sizes)), sizes)
    x, n = rng.normal(size=(len(task), 3)), len(task)
    slopes = 0.3 + 0.2 * rng.normal(size=(len(sizes), 3))
    signal = rng.normal(0, 0.5, len(sizes))[task] + (x * slopes[task]).sum(1) + np.sin(3 * x[:, 0])
    return pd.DataFrame(50 + 10 * x, columns=NUMBERS).assign(
        patient=first + task,
        site=task % 2,
        ward=rng.integers(12, size=n),
        flag=1.0 * (np.arange(n) == FLAGGED),
        code=np.where(np.arange(n) == FLAGGED + 1, "rare", rng.choice(["p", "q", "r"], n)),
        y=130 + 10 * (signal + 0.4 * rng.normal(size=n)),
        ill=signal + rng.logistic(size=n) > 0,
        kind=np.digitize(signal + rng.logistic(size=n), [-1, 1]),
        visits=rng.poisson(np.exp(signal)),
        cost=rng.gamma(5, np.exp(signal)),
    )


def table(name, sizes, **more):
    _, arguments, target = KINDS[name]
    roles = [
        arguments[r] for r in ("cluster", "share_within", "random_intercepts") if r in arguments
    ]
    return patients(sizes, **more)[["patient", *NUMBERS, "flag", "code", *roles, target]]


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    (kind, arguments, target), rows = (
        KINDS[request.param],
        table(request.param, [60, 60, 40, 30, 1, 1, 2, 3, 5, 20]),
    )
    rows.loc[[3, 191, 192], "b"] = np.nan
    with warnings.catch_warnings(action="ignore"):
        model = kind(task="patient", missing="impute", **arguments).fit(rows, target)
    return request.param, rows, model, pickle.dumps(model)


def arrays_of(pickled):
    archive = pickled[pickled.find(b"PK\x03\x04") : pickled.rfind(b"PK\x05\x06") + 22]
    assert len(pickled) < len(archive) + 2000
    with np.load(io.BytesIO(archive)) as file:
        return dict(file)


def holding(arrays, values):
    """The names of the arrays that hold any of the ``values``."""
    values = np.sort(values[np.isfinite(values)])

    def holds(array):
        return (values.searchsorted(array - 1e-10) != values.searchsorted(array + 1e-10)).any()

    return {name for name, array in arrays.items() if array.dtype.kind == "f" and holds(array)}


def test_only_quantiles_turn_up(fitted, tmp_path):
    _, rows, model, pickled = fitted
    model.save(tmp_path / "m.npz")
    assert (tmp_path / "m.npz").read_bytes() in pickled
    values = rows.filter([*NUMBERS, "y", "cost"]).to_numpy().ravel()
    assert holding(arrays_of(pickled), values) <= QUANTILES_AND_RANGES
    kept = pickle.dumps(copy.copy(model).set_params(keep_data=True))
    assert any(
        name.endswith("whole/values") or "mean" in name for name in holding(arrays_of(kept), values)
    )


def test_no_kernel_centre_is_a_row(fitted):
    _, rows, model, _ = fitted
    for curves in model._fitted.terms.curves:
        places = curves.basis.places(model._fitted.schema.encode(rows).x[:, curves.basis.features])
        assert np.abs(places[:, None] - curves.basis.centres).max(axis=2).min() > 1e-3


def test_the_row_with_a_rare_flag_or_label_is_in_no_covariance(fitted):
    model = pickle.loads(fitted[3])
    names = model.coef_names_
    numbers, flag = [names.index(name) for name in NUMBERS], names.index("flag")
    labels = [names.index(f"code={label}") for label in "pqr"]
    for lines in model._fitted.parts[0].lines:
        assert not lines.reference.shared.spread.size
        spread, unit = lines.outline.spread[1:], 1 / lines.scaling.gain[labels]
        matrices = (
            spread @ spread.T,
            lines.outline.moments.within[0],
            lines.outline.moments.total[0],
        )
        for matrix in matrices:
            assert_allclose(matrix[np.ix_([flag, names.index("code=rare")], numbers)], 0, atol=1e-9)
        # The labels sum to 1, so the common ones could tell as much.
        assert_allclose(unit @ matrices[2][np.ix_(labels, numbers)], 0, atol=1e-9)


def seen(name, model):
    new = table(name, [3] * 12, seed=1)
    new.loc[::5, "a"] = np.nan
    grown = model.adapt(table(name, [1, 12], seed=2, first=10))
    found = {"explained": model.explain(new), "table": model.coef_table().select_dtypes("number")}
    for key, own in (
        ("own", model),
        ("adapted", grown),
        ("again", pickle.loads(pickle.dumps(grown))),
    ):
        found[key] = own.predict_proba(new) if "classes" in name else own.predict_interval(new)
        found[f"{key} errors"] = own.coef_table().query("task < 10").std_error
    words = [str(model.summary()), str(model.evaluate(new)), str(grown.summary())]
    if KINDS[name][2] == "y":
        words.append(str(theory.plan(model)))
        assert theory.plan(grown).error(100) < theory.plan(grown).error()
    return found, words, grown.coef_table().query("task == 11 and feature == 'a'").std_error


def test_it_gives_what_it_gave_before_saving(fitted):
    name, _, model, pickled = fitted
    before, after = seen(name, model), seen(name, pickle.loads(pickled))
    for key, values in before[0].items():
        assert_allclose(after[0][key], values, rtol=1e-9, atol=1e-12, err_msg=key)
    assert after[1] == before[1]
    assert_allclose(after[2], before[2], rtol=0.1)


def test_what_needs_the_statistics_names_keep_data(tmp_path):
    rows = table("groups", [20] * 6).drop(columns="site")
    model = SharedRidge(task="patient").fit(rows, "y")
    calls = [
        lambda own: own.adapt(rows[:5], existing="update").coef_,
        lambda own: own.coef_table(cluster="code", X=rows).std_error,
        lambda own: theory.estimate_risk(own).test,
        lambda own: theory.estimate_curve(own).test,
        lambda own: theory.task_similarity(own).signal,
        lambda own: copy.copy(own).partial_fit(rows, "y").coef_,
    ]
    model.save(tmp_path / "plain.npz")
    copy.copy(model).set_params(keep_data=True).save(tmp_path / "kept.npz")
    plain, kept = load(tmp_path / "plain.npz"), load(tmp_path / "kept.npz")
    for call in calls:
        with pytest.raises(TandemfitError, match="keep_data=True"):
            call(plain)
        for other in kept, copy.deepcopy(model):
            assert_allclose(call(other), call(model), rtol=1e-8)
    assert_allclose(kept.predict_interval(rows), plain.predict_interval(rows))
    replaced = (own.adapt(rows[:5], existing="replace") for own in (plain, model))
    assert_allclose(*(own.predict_interval(rows) for own in replaced))
