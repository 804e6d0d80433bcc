import numpy as np
import pytest
from numpy.testing import assert_allclose

from tandemfit._engine.rows import Rows
from tandemfit._families import FAMILIES, family_named
from tandemfit._families.family import Targets
from tandemfit._terms.booster import Binned, Booster, Style

STYLE = Style(
    rate=0.5, penalty=1, longest=np.inf, feature_share=1, fewest_rows=6, exact=True, leaves=7
)


def table(seed, n=300):
    rng = np.random.default_rng(seed)
    x = np.column_stack(
        [
            rng.normal(size=n),
            rng.integers(0, 5, n),
            rng.random(n) < 0.2,
            rng.lognormal(size=n) * (rng.random(n) < 0.5),
            np.ones(n),
        ]
    )
    return x, np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + np.sqrt(x[:, 3]) + 0.3 * rng.normal(size=n)


def boosted(x, y, rows, styles, rounds):
    booster = Booster(Binned.of(x, 40), rows, np.zeros(len(y)), styles, 0)
    booster.advance(lambda link: (link - y, np.ones(len(y))), rounds)
    return booster


def slow_tree(bins, y, training):
    """Every row's value, by trying every split of every leaf."""

    def score(leaf):
        return y[leaf & training].sum() ** 2 / ((leaf & training).sum() + STYLE.penalty)

    leaves = [np.ones(len(y), bool)]
    while len(leaves) < STYLE.leaves:
        splits = [
            (score(a) + score(b) - score(leaf), i, a, b)
            for i, leaf in enumerate(leaves)
            for column in bins
            for last in range(column.max())
            for a, b in [(leaf & (column <= last), leaf & (column > last))]
            if min((a & training).sum(), (b & training).sum()) >= STYLE.fewest_rows
        ]
        _, i, a, b = max(splits, key=lambda split: split[0])
        leaves[i : i + 1] = a, b
    values = (y[leaf & training].sum() / ((leaf & training).sum() + 1) for leaf in leaves)
    return STYLE.rate * sum(leaf * value for leaf, value in zip(leaves, values, strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_exact_trees_are_those_of_a_search_through_all_splits(seed):
    x, y = table(seed)
    training, bins, expected = np.arange(len(y)) % 4 > 0, Binned.of(x, 40).bins, 0 * y
    for _ in range(3):
        expected = expected + slow_tree(bins, y - expected, training)
    found = boosted(x, y, np.flatnonzero(training), [STYLE], 3).link
    assert_allclose(found[training], expected[training], atol=1e-10)


def test_the_forest_predicts_what_the_booster_followed_whatever_the_units():
    x, y = table(0)
    styles = [STYLE, STYLE._replace(exact=False, leaves=20, feature_share=0.7)]
    booster = boosted(x, y, np.arange(200), styles, 40)
    forest = booster.forest(40, 2.0)
    assert forest.fault() is None
    assert_allclose(forest.predict(x), 2 * booster.link, atol=1e-10)
    assert np.var((y - booster.link)[200:]) < 0.25 * np.var(y)
    other = boosted(1e-3 * x + 40, 1e-9 * y, np.arange(200), styles, 40)
    assert_allclose(1e9 * other.link, booster.link, atol=1e-8)


def test_no_bin_or_leaf_is_a_row_or_two_even_if_those_are_heavy():
    x, y = table(1)
    x[:2, 4], weight = 9, np.where(np.arange(len(y)) % 50, 1, 1e4)
    binned = Binned.of(x)
    assert not binned.bins[4].any()
    assert np.bincount(binned.bins[0]).min() >= 3
    booster = Booster(binned, np.arange(len(y)), 0 * y, [STYLE], 0)
    booster.advance(lambda link: (weight * (link - y), weight), 1)
    sizes = np.unique(booster.link, return_counts=True)[1]
    assert len(sizes) > 1
    assert sizes.min() >= STYLE.fewest_rows


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_the_slope_of_its_deviance(name):
    kind, link = family_named(name), np.linspace(-2, 2, 8)
    y = np.arange(8.0) % 2 + (not kind.takes_labels)
    rows = Rows(link[:, None], y[:, None], np.zeros(8, np.intp))
    family = kind.start(Targets(np.zeros(1, bool), np.ones(1, bool), 2), rows, 8)
    above, below = (family.deviance(y, link + step) for step in (1e-6, -1e-6))
    assert_allclose(family.derivatives(y, link)[0], (above - below) / 4e-6, atol=1e-7)
