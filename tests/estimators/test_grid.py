"""Each mix of family and options fits, is saved and adapts, whatever the order, names and units."""

from itertools import combinations, compress

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import SharedRidge, TandemClassifier, TandemfitError, TandemRegressor, load, theory
from tandemfit._families import FAMILIES, family_named
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.reading import open_table
from tandemfit._sources import files

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

KINDS = [*FAMILIES, "three classes"]
TERMS = {
    "lines": {"curves": False},
    "levels": {"random_intercepts": "clerk", "curves": False},
    "curves": {"curves": True},
    "both": {"random_intercepts": "clerk", "curves": True},
    "auto": {"curves": "auto"},
}
OPTIONS = {"share_within": "region", "time": "week", "cluster": "day", "fit_intercept": False}
SOURCES = "memory", "files"


def mix_of(kind, terms, source):
    """Five mixes show each pair of options on and off in all four ways.

    In memory those are none, and all but one; from files, all, and only one. A Latin square
    deals them to the families and the kinds of terms.
    """
    from_files = source == "files"
    turn = (KINDS.index(kind) + (1 + from_files) * list(TERMS).index(terms)) % (len(OPTIONS) + 1)
    on = [(turn not in (place, len(OPTIONS))) != from_files for place in range(len(OPTIONS))]
    return dict(compress(OPTIONS.items(), on))


def draw(kind, seed, tasks, size):
    rng, world = np.random.default_rng(seed), np.random.default_rng(0)
    task = np.repeat(tasks, size)
    n, x = len(task), rng.normal(size=(len(task), 2))
    frame = pd.DataFrame(x, columns=["a", "b"]).assign(
        shop=[f"s{t}" for t in task],
        colour=rng.choice(["red", "green", "blue"], n),
        clerk=rng.integers(30, size=n),
        region=task % 2,
        week=np.tile(np.arange(size), len(tasks)),
        day=rng.integers(12, size=n),
    )
    eta = 0.6 * world.normal(size=20)[task] + 0.5 * world.normal(size=30)[frame.clerk] + x[:, 0]
    eta += 1.5 * (x[:, 1] > 0.3) * (x[:, 0] < 0.5) + 0.4 * (frame.colour == "red").to_numpy()
    frame["y"] = {
        "gaussian": lambda: eta + 0.5 * rng.normal(size=n),
        "binomial": lambda: np.where(2 * eta + rng.logistic(size=n) > 2, "yes", "no"),
        "three classes": lambda: np.digitize(2 * eta + rng.logistic(size=n), [0, 2.5]),
        "poisson": lambda: rng.poisson(np.exp(0.6 * eta + 0.5)),
        "gamma": lambda: rng.gamma(5, np.exp(0.6 * eta + 3) / 5),
    }[kind]()
    return frame


def estimator(kind, options):
    if kind == "three classes" or family_named(kind).takes_labels:
        return TandemClassifier(task="shop", **options)
    return TandemRegressor(task="shop", family=kind, **options)


def used(frame, options):
    return frame[["shop", "a", "b", "colour", *(v for v in options.values() if v in frame), "y"]]


def outputs(model, rows):
    if hasattr(model, "predict_proba"):
        return model.predict_proba(rows)
    return np.column_stack([model.predict(rows), *model.predict_interval(rows)])


@pytest.mark.parametrize("source", SOURCES)
def test_every_pair_of_options_meets_every_family_and_kind_of_terms(source):
    by_family = [[mix_of(kind, terms, source) for terms in TERMS] for kind in KINDS]
    for mixes in *by_family, *zip(*by_family, strict=True):
        for first, second in combinations(OPTIONS, 2):
            assert len({(first in mix, second in mix) for mix in mixes}) == 4


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_mix_fits_opens_again_and_adapts(kind, terms, source, tmp_path, monkeypatch):
    options = TERMS[terms] | (mix := mix_of(kind, terms, source))
    train, new = (used(draw(kind, seed, range(8), 16), options) for seed in (1, 2))
    newcomer, later = (used(draw(kind, seed, [9], 30), options) for seed in (3, 4))
    if source == "files":
        monkeypatch.setattr(files, "WHOLE_BYTES", 0)
        monkeypatch.setattr(files, "CHUNK_BYTES", 6000)
        train.to_csv(tmp_path / "rows.csv", index=False)
        table = open_table([tmp_path / "rows.csv"], ReadOptions())
        train = files.Files(table.scan(labels=["shop"], features=True), None)
    model = estimator(kind, options).fit(train, "y")
    found = outputs(model, new)
    assert np.isfinite(found).all(), options
    facts = model.summary().to_dict()
    assert 0.4 < facts["error"] / model.evaluate(new).to_dict()["error"] < 2.5, options
    assert np.isfinite(model.coef_table()["std_error"]).all(), options

    model.save(tmp_path / "model.npz")
    opened = load(tmp_path / "model.npz")
    assert_allclose(outputs(opened, new), found, rtol=1e-9, err_msg=str(options))
    grown = opened.adapt(newcomer)
    assert_allclose(outputs(grown, new)[:, 0], found[:, 0], rtol=0.25, atol=0.25)
    assert_allclose(outputs(grown, later), outputs(model.adapt(newcomer), later), rtol=1e-6)
    if mix.get("fit_intercept", True):  # without one, tasks may be found not to differ at all
        assert not np.allclose(outputs(grown, later), outputs(opened, later)), options


def renamed(frame):
    names = {f"s{t}": f"t{7 * t % 20:02}" for t in range(20)}
    colours = {"red": "a", "green": "c", "blue": "b"}
    frame = frame.assign(shop=frame.shop.map(names), colour=frame.colour.map(colours))
    return frame.assign(clerk=7 * frame.clerk % 30) if "clerk" in frame else frame


CHANGES = {
    "rows": lambda frame: frame.sample(frac=1, random_state=0),
    "columns": lambda frame: frame[frame.columns[::-1]],
    "labels": renamed,
    "units": lambda frame: frame.assign(a=1000 * frame.a - 50, b=frame.b / 8 + 3),
}


@pytest.mark.parametrize("terms", TERMS)
@pytest.mark.parametrize("kind", KINDS)
def test_order_names_and_units_change_no_prediction(kind, terms):
    train, new = (used(draw(kind, seed, range(12), 25), TERMS[terms]) for seed in (1, 2))
    expected = outputs(estimator(kind, TERMS[terms]).fit(train, "y"), new)
    for name, change in CHANGES.items():
        model = estimator(kind, TERMS[terms]).fit(change(train), "y")
        found = outputs(model, change(new).sort_index())
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [25, 700])
def test_the_pooled_baseline_is_the_same_with_curves(kind, size):
    train = used(draw(kind, 1, range(12), size), {})
    train.loc[5, "a"] = 400
    straight, curved = (estimator(kind, {"curves": on}).fit(train, "y") for on in (False, True))
    errors = [model.summary().to_dict()["pooled"]["error"] for model in (straight, curved)]
    assert errors[1] == pytest.approx(errors[0], rel=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_one_mistyped_feature_leaves_the_slope_in_every_family(kind):
    train = used(draw(kind, 1, range(12), 40), {}).assign(a=lambda frame: 70 + 10 * frame.a)
    clean = estimator(kind, TERMS["lines"]).fit(train, "y").shared_coef_[..., 0]
    for row in 3, 200:
        typo = train.assign(a=train.a * np.where(train.index == row, 100, 1))
        assert_allclose(
            estimator(kind, TERMS["lines"]).fit(typo, "y").shared_coef_[..., 0], clean, 0.1, 0.003
        )


def test_counts_whose_fold_has_no_event_get_no_trees():
    train = used(draw("poisson", 1, range(12), 20), {"time": "week"})
    train["y"] *= train.week >= 17
    model = estimator("poisson", {"time": "week", "curves": True}).fit(train, "y")
    assert "trees did not help" in str(model.summary())


def test_given_penalties_are_refused_beside_terms_with_the_reason():
    model = SharedRidge(task="shop", family="gamma", alpha_task=1.0, curves=True)
    with pytest.raises(TandemfitError, match="tuned together"):
        model.fit(used(draw("gamma", 1, range(8), 16), {}), "y")


def test_a_plan_with_levels_has_the_noise_as_its_floor():
    rng = np.random.default_rng(0)
    task, level, x = rng.integers(20, size=800), rng.integers(400, size=800), rng.normal(size=800)
    y = rng.normal(size=20)[task] + 1.5 * rng.normal(size=400)[level] + x
    frame = pd.DataFrame({"task": task, "level": level, "x": x, "y": rng.normal(y, 0.5)})
    model = TandemRegressor(task="task", random_intercepts="level", curves=False).fit(frame, "y")
    plan = theory.plan(model)
    assert plan.floor == pytest.approx(0.25, rel=0.15)
    assert plan.error() == pytest.approx(model.summary().to_dict()["error"], rel=0.02)
    assert plan.floor < plan.error(400) < 0.35
    assert theory.estimate_risk(model).test.mean() == pytest.approx(plan.error(), rel=0.05)
