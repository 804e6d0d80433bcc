"""The default, given only the task and the family, on drawn tables with all the usual mess."""

from dataclasses import replace
from functools import cache
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, xlogy

from tandemfit import TandemClassifier, TandemRegressor

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

LINKS = {
    "gaussian": lambda eta: 10 + 2 * eta,
    "zero or one": lambda eta: expit(2 * eta),
    "binomial": lambda eta: expit(2 * eta),
    "poisson": lambda eta: np.exp(1 + 0.6 * eta),
    "gamma": lambda eta: np.exp(4 + 0.6 * eta),
}
KINDS, SEEDS = list(LINKS), range(3)
KNOWN, NEW = 40, 60
START, DAYS = pd.Timestamp("2021-01-01"), 730


def outcome(kind, eta, rng):
    mean = LINKS[kind](eta)
    if kind == "gaussian":
        return rng.normal(mean)
    if kind == "poisson":
        return rng.poisson(mean * rng.gamma(8, 1 / 8, len(mean)))
    return rng.gamma(4, mean / 4) if kind == "gamma" else 1.0 * (rng.random(len(mean)) < mean)


def loss(kind, y, mean):
    if kind == "binomial":
        return -np.mean(np.log(np.abs(1 - y - mean)))
    if kind == "poisson":
        return 2 * np.mean(xlogy(y, y / mean) + mean - y)
    return (
        2 * np.mean(y / mean - np.log(y / mean) - 1)
        if kind == "gamma"
        else np.mean((y - mean) ** 2)
    )


def fit(kind, X, y, **arguments):
    if kind == "binomial":
        return TandemClassifier(task="shop", **arguments).fit(X, y)
    family = "gaussian" if kind == "zero or one" else kind
    return TandemRegressor(task="shop", family=family, **arguments).fit(X, y)


def means(model, X):
    return model.predict_proba(X)[:, 1] if hasattr(model, "predict_proba") else model.predict(X)


class World:
    """Shops of one row to dozens. The seed also sets the skew, the holes and the signal."""

    def __init__(self, kind, seed):
        self.kind, self.rng = kind, np.random.default_rng([seed, KINDS.index(kind)])
        self.strength = (1.0, 0.5, 0.0)[seed % 3]
        self.skew, self.holes = self.rng.uniform([1, 0.03], [2.5, 0.3])
        self.level, self.slope = self.rng.normal([0, 0.4], [0.4, 0.15], (KNOWN + NEW, 2)).T
        self.of_seller, self.of_colour = self.rng.normal(0, 0.25, (2, 300))
        sizes = np.ceil(self.rng.permutation(np.geomspace(0.5, 60, KNOWN))).astype(int)
        self.shops = np.repeat(np.arange(KNOWN), sizes)
        self.X, self.y = self.draw(self.shops)
        self.model = fit(kind, self.X, self.y)
        self.tests = {
            "known": self.draw(np.tile(self.shops, 5)),
            "new": self.draw(np.repeat(np.arange(KNOWN, KNOWN + NEW), 40)),
            "later": self.draw(np.tile(self.shops, 4), DAYS, DAYS + 180),
        }

    def draw(self, shop, first=0, last=DAYS):
        rng, n = self.rng, len(shop)
        size, x, age = rng.normal(size=(3, n))
        seller, colour = rng.zipf(1.3, n) % 300, rng.geometric(0.55, n)
        day, lacks_age = rng.integers(first, last, n), rng.random(n) < self.holes
        eta = self.level[shop] + self.slope[shop] * x + 0.4 * size + 0.3 * np.abs(age)
        eta += self.of_seller[seller] + self.of_colour[colour] + 0.3 * (day % 7 < 2)
        eta -= 0.4 * lacks_age
        columns = {
            "shop": [f"shop {code}" for code in shop],
            "size": np.exp(self.skew * size),
            "x": x,
            "age": np.where(lacks_age, np.nan, 40 + 10 * age),
            "refund": (rng.random(n) < 0.01) * rng.lognormal(5, 2, n),
            "colour": pd.Series([f"colour {c}" for c in colour]).mask(rng.random(n) < self.holes),
            "seller": [f"seller {code}" for code in seller],
            "day": START + pd.to_timedelta(day, "D"),
        }
        return pd.DataFrame(columns), outcome(self.kind, self.strength * eta, rng)

    def far_rows(self):
        """Known and new shops, with each number in turn far out, and then all of them."""
        rows = pd.concat([self.tests[name][0].sample(30, random_state=0) for name in self.tests])
        numbers = ["size", "x", "age", "refund"]
        changes = [{name: far} for name in numbers for far in (-1e12, -1e3, 1e3, 1e12)]
        changes += [dict.fromkeys(numbers, far) for far in (-1e12, 1e12, np.nan)]
        changes += [{"colour": "unheard of", "seller": "nobody"}]
        return pd.concat([rows.assign(**change) for change in changes], ignore_index=True)


world_of = cache(World)


@pytest.fixture(params=[(kind, seed) for kind in KINDS for seed in SEEDS], ids=str)
def world(request):
    return world_of(*request.param)


def test_it_is_never_much_worse_than_a_constant(world):
    for name, (X, y) in world.tests.items():
        ratio = loss(world.kind, y, means(world.model, X)) / loss(world.kind, y, world.y.mean())
        assert ratio < (0.95 if world.strength == 1 else 1.1), name


def test_totals_hold(world):
    assert means(world.model, world.X).mean() == pytest.approx(world.y.mean(), rel=0.03)
    X, y = world.tests["known"]
    # Three standard errors of the training mean.
    slack = 3 * y.std() / np.sqrt(len(world.y))
    assert means(world.model, X).mean() == pytest.approx(y.mean(), abs=slack)


def test_nothing_runs_away(world):
    rows, (low, high) = world.far_rows(), (world.y.min(), world.y.max())
    found = means(world.model, rows)
    # The targets' range widened by itself, and a quarter more for a quarter as long again.
    reach = 1.3 * (high - low)
    assert low - reach <= found.min() <= found.max() <= high + reach
    assert found.min() >= 0 or low < 0
    if world.kind in ("binomial", "zero or one"):
        assert found.max() <= 1
    if world.kind != "binomial":
        lower, upper = world.model.predict_interval(rows)
        assert np.isfinite([lower, upper]).all()
        assert (lower <= upper).all()
        assert world.kind != "zero or one" or 0 <= lower.min() <= upper.max() <= 1


@pytest.mark.parametrize(("kind", "clock"), [*zip(KINDS, cycle(["date", "year"]))])
def test_a_steady_trend_goes_on(kind, clock):
    rng = np.random.default_rng(KINDS.index(kind))
    level, shop, x = rng.normal(0, 0.1, 12), rng.integers(12, size=1500), rng.normal(size=1500)

    def rows_in(year):
        X = pd.DataFrame({"shop": shop, "x": x, "year": year})
        if clock == "date":
            X["day"] = pd.to_datetime(X.pop("year").astype(str) + "-07-01")
        return X, level[shop] + 0.1 * x + 0.15 * (year - 2010)

    X, eta = rows_in(rng.integers(2000, 2012, len(x)))
    model, (last, later) = fit(kind, X, outcome(kind, eta, rng)), map(rows_in, (2011, 2014))
    growth = np.mean(means(model, later[0]) - means(model, last[0]))
    assert 0.5 < growth / np.mean(LINKS[kind](later[1]) - LINKS[kind](last[1])) < 1.5


@pytest.mark.parametrize("kind", ["gaussian", "binomial", "poisson", "gamma"])
def test_on_straight_data_it_is_as_good_as_lines_and_has_their_coefficients(kind):
    ratios = []
    for seed, (n_tasks, size) in enumerate([(8, 15), (60, 5), (20, 30), (5, 150)]):
        rng = np.random.default_rng([seed, KINDS.index(kind)])
        coef = rng.normal([0, 0.6, -0.4, 0], 0.2, (n_tasks, 4))
        shop = np.arange(n_tasks * size + 5000) % n_tasks
        x, train = rng.normal(size=(len(shop), 3)), np.arange(len(shop)) < n_tasks * size
        X = pd.DataFrame(x, columns=["a", "b", "c"]).assign(shop=shop)
        y = outcome(kind, coef[shop, 0] + np.vecdot(x, coef[shop, 1:]), rng)
        default, lines = fit(kind, X[train], y[train]), fit(kind, X[train], y[train], curves=False)
        assert_allclose(default.coef_, lines.coef_, rtol=1e-9)
        assert_allclose(default.intercept_, lines.intercept_, rtol=1e-9)
        ours, theirs = (loss(kind, y[~train], means(own, X[~train])) for own in (default, lines))
        ratios.append(ours / theirs)
    assert np.mean(ratios) < 1.01


def test_a_new_tasks_holes_are_not_mistaken_for_values():
    """Its own mean would have told all, but it gets the overall one. Another column knows more."""
    rng, shop = np.random.default_rng(0), np.arange(3000) // 20
    level = rng.normal(size=150)[shop]
    X = pd.DataFrame({"shop": shop, "exact": level, "rough": rng.normal(level, 0.3)})
    X["exact"] = rng.normal(X.exact, 0.01)
    X.loc[rng.random(len(X)) < 0.3, "exact"] = np.nan
    y, train = rng.normal(level, 0.1), shop < 50
    new = ~train & X.exact.isna()
    assert loss("gaussian", y[new], fit("gaussian", X[train], y[train]).predict(X[new])) < 0.3


def test_a_count_far_out_of_range_lies_in_its_interval():
    rng, shop = np.random.default_rng(0), np.arange(450) // 15
    X = pd.DataFrame({"shop": shop, "x": rng.normal(size=450)})
    model = fit("poisson", X, rng.poisson(np.exp(rng.normal(0.4, 0.3, 30)[shop] * X.x - 2)))
    far = pd.DataFrame({"shop": np.arange(31), "x": 1e6})
    assert (model.predict(far) <= model.predict_interval(far)[1] + 1).all()


def test_with_all_the_weight_the_straight_fit_gives_its_own_means():
    world = world_of("poisson", 0)
    model, rows = world.model._fitted, world.model._fitted.schema.encode(world.X)
    whole = replace(model, automatic=replace(model.automatic, straight_share=np.ones((2, 1))))
    assert_allclose(whole.predict(rows, [])[0], model.straight.predict(rows, [])[0])
