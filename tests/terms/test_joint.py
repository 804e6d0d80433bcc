"""The joint solver against dense algebra."""

from dataclasses import replace

import numpy as np
import pytest
import scipy

from tandemfit._solving.joint import JointPosterior
from tandemfit._terms.basis import Basis, Sample, WholeTasks
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Variances
from tandemfit._terms.new_tasks import predict_without_tasks
from tandemfit._terms.on_demand import OnDemand
from tandemfit._terms.posterior import Problem, Whole
from tandemfit._terms.tuning import Stopping, tune


def basis_of(x, task=None):
    features, scales = np.arange(x.shape[1]), np.full(x.shape[1], 3.0)
    sample = Sample.of(x, features)
    basis = Basis.of(sample, features).with_shared_kernel(sample, scales, 1e3)
    if task is None:
        return basis
    return basis.with_task_kernel(sample, scales, 30, WholeTasks(x, task, np.ones(len(x))))


def problem(kind, n=400, curves=True, n_own=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    task = (30 * rng.random(n) ** 2.5).astype(int)
    level = {
        "none": np.zeros((n, 0), int),
        "crossed": np.column_stack([rng.integers(-1, 40, n), rng.integers(0, 7, n)]),
        "nested": np.column_stack([3 * task + rng.integers(0, 3, n), task // 4]),
    }[kind]
    basis = basis_of(x)
    columns, blocks = basis.columns(x), basis.blocks
    if not curves:
        columns, blocks = columns[:, :0], blocks[:0]
    lines, n_levels = np.column_stack([np.ones(n), x]), tuple(level.max(axis=0) + 1)
    design = Design(lines, n_own, task, 31, level, n_levels, columns, blocks)
    y = 5 + x @ [1, -1] + curves * np.sin(2 * x[:, 0]) + rng.normal(size=31)[task]
    y += design.of_levels(rng.normal(size=sum(n_levels))).sum(axis=0) + 0.7 * rng.normal(size=n)
    return design, y, rng.uniform(0.5, 2, n) * (rng.random(n) > 0.1)


def tuned(design, y, stopping, **more):
    unweighted = Problem(design, y, np.ones(len(y)), len(y), **more)
    return tune(unweighted, Variances.guess(design), stopping).fit(1e-9, tuned=True)


def dense(design, variances):
    """All the columns, and the prior precision of each: shared, the tasks', the levels'."""
    own = np.eye(design.n_tasks)[design.task][:, :, None] * design.lines[:, None, : design.n_own]
    levels = [
        c[:, None] == np.arange(n) for c, n in zip(design.level.T, design.n_levels, strict=True)
    ]
    columns = np.hstack([design.lines, design.curves, own.reshape(len(own), -1), *levels])
    prior = [
        [np.inf],
        variances.shared[[0, 0, *(1 + design.blocks)]],
        np.tile(variances.own, design.n_tasks),
        np.repeat(variances.levels, design.n_levels),
    ]
    return columns, 1 / np.concatenate(prior)


@pytest.mark.parametrize("kind", ["none", "crossed", "nested"])
@pytest.mark.parametrize(("curves", "n_own"), [(False, 1), (True, 3)])
def test_fixed_variances_give_the_dense_solve(kind, curves, n_own):
    design, y, weight = problem(kind, curves=curves, n_own=n_own)
    variances = Variances.guess(design)
    posterior = Problem(design, y, weight, weight.sum(), known_noise=True).solve(variances)
    fit = posterior.fit(1e-9, tuned=False)
    columns, penalty = dense(design, variances)
    covariance = np.linalg.inv(columns.T * weight @ columns + np.diag(penalty))
    expected = covariance @ (columns.T @ (weight * y))
    found = np.concatenate([fit.shared, fit.own.ravel(), fit.effects])
    np.testing.assert_allclose(found, expected, atol=1e-6)
    np.testing.assert_allclose(fit.predict(design), columns @ expected, atol=1e-6)
    levels = slice(len(penalty) - len(fit.effects), None)
    np.testing.assert_allclose(fit.effect_variance, np.diag(covariance)[levels], rtol=0.01)
    rows = np.einsum("ij,jk,ik->i", columns, covariance, columns)[weight > 0]
    gaps = np.abs(posterior.row_variance()[weight > 0] / rows - 1)
    assert gaps.max() < 1e-6 if kind == "none" else gaps.mean() < 0.15


@pytest.mark.parametrize("kind", ["crossed", "nested"])
@pytest.mark.parametrize("known_noise", [False, True])
def test_the_variances_maximise_the_restricted_likelihood(kind, known_noise):
    design, y, _ = problem(kind, n=250, curves=False, n_own=1)
    fit = tuned(design, y, Stopping(1e-5), known_noise=known_noise)

    def deviance(logs):
        columns, penalty = dense(design, fit.variances.like(np.exp(logs)))
        precision, cross = columns.T @ columns + np.diag(penalty), columns.T @ y
        squares = y @ y - cross @ np.linalg.solve(precision, cross)
        logdet = np.linalg.slogdet(precision)[1] - np.log(penalty[1:]).sum()
        return logdet + (squares if known_noise else (len(y) - 1) * np.log(squares))

    found = np.log(fit.variances.flat)
    best = scipy.optimize.minimize(deviance, found, options={"maxiter": 5})
    assert deviance(found) < best.fun + 0.01 < deviance(np.log(Variances.guess(design).flat))


def test_sums_by_level_over_the_rows_equal_those_over_pseudo_rows(monkeypatch):
    design, y, weight = problem("crossed")
    reduced = Problem(design, y, weight, weight.sum()).reduced
    assert {piece.basis is None for piece in reduced.pieces} == {True, False}
    monkeypatch.setattr("tandemfit._terms.design._DENSER", 0)
    expected = reduced.levels_pseudo @ reduced.pseudo
    np.testing.assert_allclose(reduced.by_level(reduced.pseudo), expected, atol=1e-10)


@pytest.mark.parametrize("n_solves", [1, 5, np.inf])
def test_a_fold_from_the_products_of_all_rows_is_the_fold_alone(n_solves):
    design, y, weight = problem("crossed", n=1500)
    whole, variances = Problem(design, y, weight, len(y)), Variances.guess(design)
    weight = weight * (np.arange(len(y)) % 5 > 0)
    kept = Whole(whole.centre, whole.reduced.tall)
    alone, quick = (
        Problem(design, y, weight, 1200, **more)
        for more in ({}, {"whole": kept, "n_solves": n_solves})
    )
    assert kept.tall.products_of(design, y - kept.centre, alone.reduced.tall.root) is not None
    assert kept.tall.products_of(design, y + 1, alone.reduced.tall.root) is None
    expected, found = (own.solve(variances).fit(1e-10, tuned=False) for own in (alone, quick))
    np.testing.assert_allclose(found.predict(design), expected.predict(design), atol=1e-7)
    assert found.noise == pytest.approx(expected.noise)


def test_a_fold_that_keeps_the_curves_is_the_dense_fit_to_what_they_leave():
    design, y, weight = problem("crossed")
    whole = Problem(design, y, weight, len(y)).solve(Variances.guess(design)).fit(1e-9, tuned=True)
    kept = weight * (np.arange(len(y)) % 5 > 0)
    fold = JointPosterior(design, whole, weight, len(y)).beside_curves(y, kept, 320).fit
    columns, penalty = dense(design, whole.variances)
    is_curve = np.isin(np.arange(len(penalty)), range(3, design.width))
    curves, rest = columns[:, is_curve] @ whole.shared[3:], columns[:, ~is_curve]
    precision = rest.T * kept @ rest + np.diag(penalty[~is_curve])
    expected = curves + rest @ np.linalg.solve(precision, rest.T @ (kept * (y - curves)))
    np.testing.assert_allclose(fold.predict(design), expected, atol=0.02)
    # The fit counts its curves' freedom given the levels, which is a little more.
    variance = np.diag(np.linalg.inv(columns.T * weight @ columns + np.diag(penalty)))
    assert fold.borrowed_dof == pytest.approx((1 - penalty * variance)[is_curve].sum(), rel=0.1)


@pytest.mark.parametrize("kind", ["none", "crossed", "nested"])
@pytest.mark.parametrize("folds", [[0, 1, 2], [0, -1, -1]])
def test_new_tasks_are_predicted_as_by_dense_fits_without_them(kind, folds):
    design, y, weight = problem(kind)
    fit = Problem(design, y, weight, len(y)).solve(Variances.guess(design)).fit(1e-9, tuned=False)
    fold = np.array(folds)[design.task % 3]
    found = predict_without_tasks(design, y, weight, fit, fold, variance=True)
    columns, penalty = dense(design, fit.variances)
    for k in range(max(folds) + 1):
        held, kept = columns[fold == k], weight * (fold != k)
        covariance = np.linalg.inv(columns.T * kept @ columns + np.diag(penalty))
        mean = held @ covariance @ (columns.T @ (kept * y))
        np.testing.assert_allclose(
            found.mean[fold == k], mean, atol=1e-6 if kind == "none" else 0.03
        )
        gaps = np.abs(found.variance[fold == k] / np.vecdot(held @ covariance, held) - 1)
        assert gaps.max() < 1e-6 if kind == "none" else gaps.mean() < 0.15


@pytest.mark.parametrize("kind", ["none", "crossed"])
def test_columns_on_demand_give_the_fit_of_those_that_are_kept(kind, monkeypatch):
    monkeypatch.setattr("tandemfit._terms.on_demand._ROWS_AT_ONCE", 150)
    design, y, weight = problem(kind)
    basis = basis_of(x := design.lines[:, 1:], design.task)
    assert basis.n_own
    design = replace(design, n_own=3 + basis.n_own, blocks=basis.blocks)
    kept, made = (replace(design, curves=own) for own in (basis.columns(x), OnDemand(basis, x)))
    expected, found = (
        Problem(own, y, weight, len(y)).solve(Variances.guess(own)).fit(1e-10, tuned=False)
        for own in (kept, made)
    )
    np.testing.assert_allclose(found.predict(made), expected.predict(kept), atol=1e-7)


def test_few_levels_are_solved_outright_as_conjugate_gradients_would(monkeypatch):
    design, y, weight = problem("crossed")
    found = []
    for iterations in 0, 1000:
        monkeypatch.setattr("tandemfit._terms.system._USUAL_ITERATIONS", iterations)
        posterior = Problem(design, y, weight, len(y)).solve(Variances.guess(design), care=1e-6)
        found.append(np.append(posterior.effects, posterior.dof))
    np.testing.assert_allclose(*found, atol=1e-6)


def test_an_early_stop_goes_on_while_the_variances_are_far_off():
    design, y, _ = problem("none", curves=False)
    y = y + 1e4 * np.sin(design.task)
    early, whole = (tuned(design, y, Stopping(early=early)) for early in (True, False))
    assert early.noise == pytest.approx(whole.noise, rel=0.05)
    assert early.variances.own[0] == pytest.approx(whole.variances.own[0], rel=0.3)


def test_probes_of_many_levels_come_near_the_exact_traces():
    design, y, _ = problem("nested", n=2500, curves=False, n_own=1)
    rng = np.random.default_rng(1)
    level = np.column_stack([design.task * 20 + rng.integers(0, 20, len(y)), design.level[:, 1]])
    design = replace(design, level=level, n_levels=(600, design.n_levels[1]))
    y = y + rng.normal(size=600)[level[:, 0]]
    fit = tuned(design, y, Stopping())
    columns, penalty = dense(design, fit.variances)
    variance = np.diag(np.linalg.inv(columns.T @ columns + np.diag(penalty)))[-len(fit.effects) :]
    assert np.abs(np.sqrt(fit.effect_variance / variance) - 1).mean() < 0.1
    update = np.mean(fit.effects[:600] ** 2 / fit.noise + variance[:600])
    assert update == pytest.approx(fit.variances.levels[0], rel=0.02)


def test_the_basis_is_flat_beyond_the_range_and_blind_to_order_and_units():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.lognormal(size=300), rng.integers(0, 2, 300), rng.normal(size=300)])
    basis = basis_of(x, np.arange(300) % 10)
    assert basis.n_own
    far = 1e9 * rng.choice([-1, 1], (8, 3))
    np.testing.assert_allclose(basis.columns(far), basis.columns(far.clip(x.min(0), x.max(0))))
    coef = rng.normal(size=(basis.width, 2))
    np.testing.assert_allclose(basis.times(x, coef)[0], basis.columns(x) @ coef, atol=1e-9)
    other = basis_of(7 * x[::-1] + 100).columns(7 * x + 100)
    ours = basis.columns(x)[:, basis.n_own :]
    np.testing.assert_allclose(other @ other.T, ours @ ours.T, atol=1e-6)
