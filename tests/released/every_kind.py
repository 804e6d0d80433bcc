"""The small fits that the files in fixtures/models/kinds-2 and kinds-3 hold."""

import numpy as np
from released.cases import table

from tandemfit import (
    CovarianceRidge,
    SharedRidge,
    SubspaceRegressor,
    TandemClassifier,
    TandemRegressor,
    theory,
)

POISSON = {"family": "poisson"}
GIVEN = {"alpha_shared": 1.0, "alpha_task": np.inf, "alpha_intercept": 3.0}
LEVELS = {"random_intercepts": "week"}
PUBLISHED = {"subspace_penalty": 1.0, "task_penalty": 0.5, "rank": 2}
CASES = {
    "ridge-by-task": (SharedRidge, {"alpha_task": {f"s{t}": t or np.inf for t in range(8)}}, "y"),
    "ridge-levels": (SharedRidge, {**LEVELS, "alpha_task": np.inf}, "y"),
    "ridge-stacked": (SharedRidge, {"share_within": "pair"}, "y"),
    "full-two-targets": (CovarianceRidge, {"structure": "full", "log": "sales"}, ["y", "sales"]),
    "subspace": (SubspaceRegressor, {"rank": 2, "time": "week"}, "y"),
    "subspace-published": (
        SubspaceRegressor,
        {**PUBLISHED, "fit_intercept": False, "standardize": False},
        "y",
    ),
    "tandem-imputed": (TandemRegressor, {"missing": "impute", "cluster": "week"}, "y"),
    "tandem-adapted": (TandemRegressor, {}, "y"),
    "tandem-terms": (TandemRegressor, {**LEVELS, "curves": True, "share_within": "region"}, "bent"),
    "tandem-some-curves": (TandemRegressor, {"curves": ["a"]}, ["bent", "y"]),
    "yes-no": (TandemClassifier, {"cluster": "week"}, "yes"),
    "yes-no-given": (TandemClassifier, GIVEN, "yes"),
    "yes-no-terms": (TandemClassifier, {**LEVELS, "curves": True}, "yes"),
    "classes-grouped": (TandemClassifier, {"share_within": "region", "time": "week"}, "kind"),
    "classes-terms": (TandemClassifier, {**LEVELS, "curves": True}, "kind"),
    "classes-clustered": (TandemClassifier, {"cluster": "week"}, "kind"),
    "counts-grouped": (TandemRegressor, {**POISSON, "share_within": "region"}, ["count", "sales"]),
    "counts-given": (SharedRidge, {**POISSON, **GIVEN, "exposure": "price"}, "count"),
    "counts-terms": (TandemRegressor, {**POISSON, **LEVELS, "curves": True}, "count"),
}
AUTO = {"curves": "auto", "missing": "impute"}
SINCE_FORMAT_3 = CASES | {
    "auto": (TandemRegressor, AUTO, "bent"),
    "auto-root": (TandemRegressor, AUTO, "grown"),
    "auto-yes-no": (TandemClassifier, AUTO, "yes"),
    "counts-kept": (TandemRegressor, {**POISSON, **LEVELS, "keep_data": True}, "count"),
    "gamma": (TandemRegressor, {"family": "gamma", "keep_data": True}, "sales"),
}


def rows(name, seed, tasks, size):
    _, arguments, target = SINCE_FORMAT_3[name]
    frame, rng = table(seed, np.array(tasks) % 20, size), np.random.default_rng(seed)
    task = np.repeat(tasks, size)
    bent = frame.y + 3 * (frame.a > 0.5) * (frame.b > 0) + 4 * (np.abs(frame.a) < 0.3)
    frame = frame.assign(
        shop=[f"s{t}" for t in task],
        pair=task % 30,
        bent=bent,
        yes=bent > 1.5,
        kind=np.array(["low", "mid", "top"])[np.digitize(bent, [0, 2.5])],
        count=rng.poisson(np.exp(0.3 * bent)),
    )
    if target == "grown":
        course = np.sin(2 * frame.a + task)
        frame["grown"] = np.exp(0.2 * frame.y + 0.6 * course + 0.05 * rng.normal(size=len(task)))
        frame["c"] = frame.a + 0.1 * frame.c
    if "missing" in arguments:
        frame.loc[::7, "b"] = np.nan
    roles = "share_within", "random_intercepts", "time", "cluster", "exposure"
    more = [arguments[role] for role in roles if role in arguments]
    more += ["colour", "day"] if "missing" in arguments else []
    if "auto" in name and seed == 2:
        frame["day"] += np.arange(len(frame)) * np.timedelta64(100, "D")
    return frame[["shop", "a", "b", "c", *more, *np.ravel(target)]]


def fit(name, **more):
    kind, arguments, target = SINCE_FORMAT_3[name]
    n_tasks, size = (60, 8) if name == "ridge-stacked" else (8, 30)
    if kind in (TandemRegressor, TandemClassifier):
        arguments = {"curves": False, "missing": "error"} | arguments
    model = kind(task="shop", **arguments, **more).fit(rows(name, 1, range(n_tasks), size), target)
    return model.adapt(rows(name, 4, [9], 3)) if name == "tandem-adapted" else model


def results(name, model):
    """What a user sees of a model, on rows of known tasks and of new ones."""
    new, newcomer = rows(name, 2, [5, 6, 7, 68, 69], 2), rows(name, 3, [68], 6)
    classifies = hasattr(model, "predict_proba")

    def predict(own):
        return own.predict_proba(new) if classifies else own.predict(new)

    found = {
        "prediction": predict(model),
        "parts": model.explain(new).to_numpy()[::3],
        "risk": [*model.risk_.test[:8], *model.risk_.train[:8], model.risk_.new_task],
        "baselines": model.summary().to_frame()[["error_se", "pooled", "separate"]].to_numpy()[:3],
        "std_error": model.coef_table()["std_error"][:9],
        "evaluated": [model.evaluate(new).to_dict()[key] for key in ("error", "expected_error")],
        "adapted": predict(model.adapt(newcomer)),
    }
    if model._fitted.has_data:
        found["updated"] = predict(model.adapt(rows(name, 5, [5], 6), existing="update"))
    if not classifies:
        found["interval"] = model.predict_interval(new, 80)
    if name in ("ridge-by-task", "tandem-adapted"):
        found["plan"] = theory.plan(model).error(100)
    return {key: np.asarray(values, float).tolist() for key, values in found.items()}
