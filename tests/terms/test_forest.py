"""The trees' kernel against a walk from root to leaf."""

from dataclasses import replace

import numpy as np
import pytest

from tandemfit._terms.forest import Forest


def random_tree(rng, n_splits, thresholds, n_features):
    left, leaves = np.full(2 * n_splits + 1, -1), [0]
    for child in range(1, len(left), 2):
        left[leaves.pop(rng.integers(len(leaves)))] = child
        leaves += [child, child + 1]
    feature, value = rng.integers(n_features, size=len(left)), rng.choice(thresholds, len(left))
    return Forest(np.zeros(1, np.intp), left, feature, value)


def walked(forest, row):
    total = 0.0
    for node in forest.roots:
        at = node
        while forest.left[at] >= 0:
            at = forest.left[at] + (row[forest.feature[at]] > forest.value[at])
        total += forest.value[at]
    return total


@pytest.mark.parametrize(
    ("sizes", "n_thresholds", "n_features"),
    [([0], 1, 1), ([1, 0, 47, 300, 2], 7, 5), ([47] * 9, 500, 3), ([16_383] * 3, 10**6, 1)],
)
@pytest.mark.parametrize("walked_pairs", [-1, 10**9])
def test_rows_reach_the_leaves_that_a_walk_does(
    sizes, n_thresholds, n_features, walked_pairs, monkeypatch
):
    for limit in "_FEW", "_SOONER":
        monkeypatch.setattr(f"tandemfit._terms.forest.{limit}", walked_pairs)
    rng = np.random.default_rng(0)
    thresholds = rng.normal(size=n_thresholds)
    forest = Forest.join([random_tree(rng, size, thresholds, n_features) for size in sizes])
    x = rng.normal(size=(600, n_features))
    x[:200] = rng.choice(forest.value, (200, n_features))
    x[200:260] = rng.choice([np.nan, np.inf, -np.inf], (60, n_features))
    expected = [walked(forest, row) for row in x]
    assert forest.fault() is None
    assert forest.predict(x).tolist() == expected
    assert forest.predict(np.asfortranarray(x)[:257]).tolist() == expected[:257]
    assert forest.predict(x[:0]).shape == (0,)


def test_arrays_that_the_kernel_could_not_follow_are_found():
    rng = np.random.default_rng(0)
    two = Forest.join([random_tree(rng, 1, [0.0], 1)] * 2)
    crossed = replace(two, roots=np.array([0, 1]), left=np.array([2, 4, -1, -1, -1, -1]))
    for forest in crossed, replace(two, roots=two.roots[::-1]), random_tree(rng, 16_384, [0.0], 1):
        assert forest.fault() == "its trees are not trees"
    with pytest.raises(IndexError, match="rows lack"):
        two.predict(np.zeros((10**6, 0)))
