"""The statistical claims, on a few seeded draws. benchmarks/subspace_*.py measure them in full."""

from dataclasses import replace

import numpy as np
import pytest
from references import factors_of

from benchmarks import subspace_designs as designs
from tandemfit import SubspaceRegressor
from tandemfit._engine.rows import Rows
from tandemfit._subspace.fitting import Settings, learn, learn_if_low_rank
from tandemfit.datasets import make_related_tasks, make_subspace_tasks

PAPER = Settings(rank=3, subspace_penalty=1, task_penalty=1, exact=True)
AUTOMATIC = Settings()


def factors(data, exact=False):
    rows = Rows(data.X[:, 1:], data.y.reshape(len(data.y), -1), data.X[:, 0].astype(int))
    return factors_of(rows, intercept=not exact, standardize=not exact)


def fit(data, settings=AUTOMATIC):
    """The coefficients, rank and outliers, without the estimator's five refits."""
    own = factors(data, settings.exact)
    rule = learn(own, settings)
    coef = own.scaling.to_user(rule.coefficients(own))[:, 1:, 0]
    flags = [] if settings.exact else rule.outliers(own, np.zeros(len(coef), bool))
    return coef, rule.basis.shape[1], np.flatnonzero(flags).tolist()


def mean_errors(settings, draws=6, **design):
    """Ours and single-task's (rows), on the related tasks and on the outliers (columns)."""
    errors = []
    for seed in range(draws):
        data = make_subspace_tasks(random_state=seed, **design)
        coefs = fit(data, settings)[0], designs.single_task(data)
        errors.append([designs.errors(data, coef) for coef in coefs])
    return np.mean(errors, axis=0)


@pytest.mark.parametrize("settings", [PAPER, AUTOMATIC], ids=["paper", "automatic"])
def test_the_error_falls_with_rows_and_with_tasks(settings):
    def error(n_tasks, n_samples):
        theta = np.resize(designs.poster(0).coef @ designs.poster(0).components.T, (n_tasks, 3))
        data = [
            make_subspace_tasks(n_tasks=n_tasks, n_samples=n_samples, theta=theta, random_state=s)
            for s in range(3)
        ]
        return np.mean([designs.mean_error(fit(d, settings)[0], d.coef) for d in data])

    start = error(6, 100)
    assert 0.4 < error(6, 400) / start < 0.6
    assert error(48, 100) / start < 0.8


@pytest.mark.parametrize("settings", [PAPER, AUTOMATIC], ids=["paper", "automatic"])
def test_the_error_levels_off_at_single_tasks_as_the_bases_part(settings):
    near, far, further = (np.divide(*mean_errors(settings, distance=h)[:, 0]) for h in (0, 0.8, 3))
    assert near < 0.88
    assert near < far < 1.05
    assert further == pytest.approx(1, abs=0.06)


def test_one_common_basis_fails_as_the_bases_part():
    common = replace(PAPER, subspace_penalty=np.inf, task_penalty=np.inf)
    assert np.divide(*mean_errors(common, draws=3, distance=0.8)[:, 0]) > 1.5


def test_an_outlier_neither_harms_nor_is_harmed():
    related, outlier = np.divide(*mean_errors(AUTOMATIC, n_outliers=1))
    assert related < 0.85
    assert outlier < 1.05


@pytest.mark.parametrize("outliers", [False, True])
def test_the_rank_and_the_outliers_are_found(outliers):
    assert [fit(designs.poster(seed, outliers=outliers))[1] for seed in range(6)] == [3] * 6
    data = designs.large(0, outliers=outliers)
    coef, rank, flagged = fit(data)
    assert (rank, flagged) == (5, data.outlier_tasks.tolist())
    assert designs.errors(data, coef)[0] < 0.45 * designs.errors(data, designs.single_task(data))[0]


def test_outliers_may_outnumber_the_features():
    data = make_subspace_tasks(n_tasks=90, n_outliers=30, n_features=12, rank=2, outlier_size=3)
    assert fit(data)[1:] == (2, data.outlier_tasks.tolist())


def test_correlated_features_and_unequal_tasks_leave_the_rank_alone():
    sizes, noise = np.resize([8, 30, 200], 45), np.resize([0.3, 3], 45)
    data = make_subspace_tasks(n_tasks=45, n_samples=sizes, noise_var=noise)
    mixing = np.linalg.cholesky(0.9 ** np.abs(np.subtract.outer(range(20), range(20))))
    data.X[:, 1:] = data.X[:, 1:] @ mixing.T
    assert fit(data)[1:] == (3, [])


def test_tasks_with_fewer_rows_than_features_find_the_subspace():
    data = make_subspace_tasks(n_tasks=150, n_samples=12, n_features=30)
    coef, rank, flagged = fit(data)
    assert (rank, flagged) == (3, [])
    alone = designs.mean_error(designs.single_task(data), data.coef)
    assert designs.mean_error(coef, data.coef) < 0.45 * alone


@pytest.mark.parametrize("spoil", ["units", "noise"])
def test_a_wild_task_does_not_move_the_others(spoil):
    errors = np.zeros(2)
    for seed in range(4):
        data = make_subspace_tasks(n_tasks=12, random_state=seed)
        last = data.X[:, 0] == 11
        wild = 1e6 * data.y if spoil == "units" else np.random.default_rng(0).normal(0, 3, 1200)
        spoiled, _, flagged = fit(replace(data, y=np.where(last, wild, data.y)))
        without = fit(replace(data, X=data.X[~last], y=data.y[~last]))[0]
        errors += [designs.mean_error(coef[:11], data.coef[:11]) for coef in (spoiled, without)]
        assert flagged == [11] * (spoil == "units")
    assert errors[0] == pytest.approx(errors[1], rel=0.03)


@pytest.fixture(scope="module")
def source():
    data = designs.large(1)
    return data, SubspaceRegressor(task=0, cv=3, out_of_range="ignore").fit(data.X, data.y)


def test_a_short_new_task_gains_and_an_unrelated_one_does_not_lose(source):
    data, model = source
    x, y, truth = designs.newcomers(data, 20, seed=0)
    ours, ridge = designs.transferred(model, x, y), designs.own_ridge(x, y)
    assert designs.mean_error(ours, truth) < 0.4 * designs.mean_error(ridge, truth)
    x, y, truth = designs.newcomers(data, 200, seed=0, related=False, count=5)
    alone = [np.linalg.lstsq(*rows)[0] for rows in zip(x, y, strict=True)]
    ours = designs.transferred(model, x, y)
    assert designs.mean_error(ours, truth) < 1.05 * designs.mean_error(alone, truth)


def test_adapted_tasks_are_flagged_only_if_unrelated(source):
    data, model = source
    tasks = [designs.newcomers(data, 400, seed=0, related=r, count=1) for r in (True, False)]
    X = np.vstack([np.column_stack([np.full(400, 50 + i), t[0][0]]) for i, t in enumerate(tasks)])
    grown = model.adapt(X, np.concatenate([t[1][0] for t in tasks]))
    assert grown.outlier_tasks_.tolist() == [51]
    np.testing.assert_allclose(grown.angles_[:50], model.angles_)


def test_intervals_hold_for_seen_and_unseen_tasks(source):
    data, model = source
    model, rng = model.set_params(unseen="ignore"), np.random.default_rng(0)
    x, task = rng.normal(size=(4000, 50)), rng.integers(50, size=4000)
    y = np.vecdot(x, data.coef[task]) + rng.normal(size=4000)
    for labels in task, task + 100:
        lower, upper = model.predict_interval(np.column_stack([labels, x]), level=90)
        assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.03)


def test_held_out_rows_choose_the_subspace_penalty(source):
    assert source[1].subspace_penalty_ >= 1
    # Without step 2, only a low penalty lets the tasks follow bases that differ.
    data = make_subspace_tasks(n_tasks=12, n_features=8, rank=2, distance=1.5)
    bent = SubspaceRegressor(task=0, rank=2, task_penalty=np.inf, cv=2).fit(data.X, data.y)
    assert bent.subspace_penalty_ == 0.5


def test_targets_share_the_subspace_in_their_own_units():
    data = make_subspace_tasks(n_tasks=20, n_features=10, rank=2, n_samples=40)
    rng, task = np.random.default_rng(1), data.X[:, 0].astype(int)
    second = rng.uniform(-2, 2, (20, 2)) @ data.components
    y = 1e4 * (np.vecdot(data.X[:, 1:], second[task]) + rng.normal(size=800))
    model = SubspaceRegressor(task=0, cv=2).fit(data.X, np.column_stack([data.y, y]))
    assert (model.rank_, model.angles_.shape, model.task_bases().shape) == (
        2,
        (20, 2),
        (20, 2, 10, 2),
    )
    assert designs.mean_error(model.coef_[:, 0], data.coef) < 0.3
    assert designs.mean_error(model.coef_[:, 1] / 1e4, second) < 0.3


def test_a_feature_that_varies_only_between_tasks_serves_unseen_ones():
    data = make_subspace_tasks(n_tasks=40, n_features=5, rank=1, n_samples=15)
    size = np.random.default_rng(1).normal(50, 10, 40)[data.X[:, 0].astype(int)]
    model = SubspaceRegressor(task=0, cv=2).fit(np.column_stack([data.X, size]), data.y + 3 + size)
    assert model.shared_coef_[-1] == pytest.approx(1, abs=0.02)
    assert model.shared_intercept_ == pytest.approx(3, abs=0.7)


def test_the_cheap_variant_declines_without_a_low_rank():
    assert learn_if_low_rank(factors(make_subspace_tasks(n_tasks=30))).basis.shape == (20, 3)
    for similarity in 0, 0.8, 1:
        assert (
            learn_if_low_rank(factors(make_related_tasks(n_tasks=30, similarity=similarity)))
            is None
        )
