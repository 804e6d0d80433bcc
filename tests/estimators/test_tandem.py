import numpy as np
import pytest
from simulations import truth
from sklearn.linear_model import RidgeCV

from tandemfit import SharedRidge, TandemRegressor, load
from tandemfit.datasets import make_subspace_tasks


def fit(X, y, **arguments):
    return TandemRegressor(task=0, curves=False, **arguments).fit(X, y)


@pytest.mark.parametrize(("shared", "spread"), [(1, 0), (0, 1)], ids=["identical", "unrelated"])
def test_never_much_worse_than_pooled_or_separate_ridge(shared, spread):
    world = truth(15, 8, shared=shared, spread=spread)
    (X, y), (X_new, y_new) = world.draw(30), world.draw(300)
    ridge = RidgeCV(np.logspace(-2, 3, 11))
    pooled = ridge.fit(X[:, 1:], y).predict(X_new[:, 1:])
    separate = np.concatenate(
        [
            ridge.fit(X[X[:, 0] == t, 1:], y[X[:, 0] == t]).predict(X_new[X_new[:, 0] == t, 1:])
            for t in range(15)
        ]
    )
    model = fit(X, y, out_of_range="ignore")
    ours, *theirs = (np.mean((p - y_new) ** 2) for p in (model.predict(X_new), pooled, separate))
    assert ours < 1.03 * min(theirs)
    assert sum(model.blend_weights_.values()) == pytest.approx(1)
    assert len(model.outlier_tasks_) == 0


def test_the_blend_follows_the_structure():
    world = truth(150, 6, spread=0.05)
    world.coef += world.rng.normal(size=(150, 1)) * 0.6
    weights = fit(*world.draw(8)).blend_weights_
    assert weights["full"] + weights.get("subspace", 0) > 0.8


@pytest.mark.parametrize(("share", "size"), [(0.002, 1e6), (0.01, 30), (0.05, 100)])
def test_wild_rows_barely_matter(share, size):
    world = truth(30)
    X, y = world.draw(30)
    wild = world.rng.random(len(y)) < share
    dirty = y + wild * size * world.rng.choice([-1, 1], len(y))
    clean = world.excess(fit(X, y))
    assert world.excess(fit(X, dirty)) < 1.25 * clean
    assert world.excess(fit(X, dirty, robust=False)) > 2 * clean


@pytest.mark.parametrize("n_tasks", [10, 60])
@pytest.mark.parametrize(
    "corrupt",
    [lambda y: y * 1e6, lambda y: y + 1e3, lambda y: -8 * y],
    ids=["units", "offset", "sign"],
)
def test_one_corrupt_task_leaves_the_others_alone(n_tasks, corrupt):
    world = truth(n_tasks, 6, spread=0.15)
    X, y = world.draw(20)
    dirty, others = np.where(X[:, 0] == 0, corrupt(y), y), slice(1, None)
    model = fit(X, dirty)
    assert world.excess(model, others) < 1.2 * world.excess(fit(X, y), others)
    assert list(model.outlier_tasks_) == [0]
    np.testing.assert_allclose(model.shared_coef_, world.coef.mean(axis=0), atol=0.25)
    assert "Outlier tasks" in str(model.summary())


@pytest.mark.parametrize(
    ("n_tasks", "n_rows", "n_corrupt", "column", "factor"),
    [(30, 25, 1, -1, 1e6), (10, 12, 2, -1, 1e3), (10, 12, 1, 1, 1e4)],
    ids=["a target whose rows are all far", "a fifth of the targets", "a feature"],
)
def test_tasks_in_other_units_leave_the_others_alone(n_tasks, n_rows, n_corrupt, column, factor):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        coef = rng.normal(size=4) + 0.3 * rng.normal(size=(n_tasks, 4))
        task = np.arange(n_tasks * n_rows) // n_rows
        x = rng.normal(size=(len(task), 4))
        clean = np.column_stack([task, x, np.vecdot(x, coef[task]) + rng.normal(size=len(x))])
        dirty = clean.copy()
        dirty[task < n_corrupt, column] *= factor
        before, after = (
            np.square(fit(own[:, :-1], own[:, -1]).coef_ - coef)[n_corrupt:].sum(axis=1).mean()
            for own in (clean, dirty)
        )
        assert 1 + after < 1.15 * (1 + before)


def test_a_noisy_task_of_five_rows_does_not_choose_the_blend():
    rng = np.random.default_rng(15)
    coef = rng.normal(size=2) + 0.3 * rng.normal(size=(100, 2))
    task, x = np.arange(500) // 5, rng.normal(size=(500, 2))
    y = np.vecdot(x, coef[task]) + rng.normal(size=500)
    y[:5] = 518.12, -191.79, -496.51, 384.4, -144.17
    assert np.square(fit(np.column_stack([task, x]), y).coef_ - coef)[1:].mean() < 0.1


def test_tasks_are_weighted_by_their_noise():
    world = truth(40, noise=np.tile([0.3, 3.0], 20), spread=0.3)
    X, y = world.draw(25)
    robust, plain = fit(X, y), SharedRidge(task=0).fit(X, y)
    assert world.excess(robust) < 0.8 * world.excess(plain)
    # From one deal of the folds to another, the quiet tasks' ratio runs from 0.25 to 0.41.
    assert world.excess(robust, slice(0, None, 2)) < 0.45 * world.excess(plain, slice(0, None, 2))


def test_rare_large_values_that_are_real_are_kept():
    X, _ = truth(20).draw(150)
    rng = np.random.default_rng(0)
    y = 0.01 * rng.normal(size=len(X)) + (rng.random(len(X)) < 0.03 + 0.03 * np.tanh(X[:, 1]))
    assert fit(X, y).predict(X).mean() == pytest.approx(y.mean(), rel=0.1)


def test_costly_candidates_are_left_out_and_named():
    model = fit(*truth(4, 70).draw(10))
    assert "full" not in model.blend_weights_
    assert "full covariance was left out" in str(model.summary())


def test_tasks_that_never_move_do_not_drown_out_the_rest():
    world = truth(30)
    world.coef[10:], world.intercept[10:], world.noise = 0, 0, 1.0 * (np.arange(30) < 10)
    X, y = world.draw(40)
    assert world.excess(fit(X, y), slice(10)) < 0.25


def test_the_subspace_joins_where_the_rank_is_low_and_is_saved_with_the_blend(tmp_path):
    data = make_subspace_tasks(n_tasks=21, n_samples=60, n_features=30, rank=2)
    known = data.X[:, 0] < 20
    model = fit(data.X[known], data.y[known])
    assert model.blend_weights_["subspace"] > 0.5
    model.save(tmp_path / "model.npz")
    grown = [m.adapt(data.X[~known], data.y[~known]) for m in (model, load(tmp_path / "model.npz"))]
    np.testing.assert_allclose(grown[0].coef_, grown[1].coef_)
