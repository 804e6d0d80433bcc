"""The learned kernels, beside dense algebra."""

from dataclasses import replace

import numpy as np
import pytest
import scipy
from numpy.testing import assert_allclose

from tandemfit._terms import basis as basis_module
from tandemfit._terms import kernel
from tandemfit._terms.basis import Basis, Sample
from tandemfit._terms.design import Design
from tandemfit._terms.joint import Variances
from tandemfit._terms.kernel import Kernel
from tandemfit._terms.length_scales import Block, Likelihood, first_guess, learn, shows_task_curves
from tandemfit._terms.posterior import Problem


def matern(a, b, scales):
    r = scipy.spatial.distance.cdist(a * scales, b * scales)
    return (1 + r) * np.exp(-r)


def block_of(n=60, c=3, seed=0):
    rng = np.random.default_rng(seed)
    places, task = rng.random((n, c)), np.arange(n) // 12
    lines = (places - 0.5) * 3
    y = np.sin(6 * places[:, 0]) + np.sin(5 * places[:, 1] + 2 * task) + 0.1 * rng.normal(size=n)
    return Block(
        y=y,
        noise=rng.uniform(0.5, 2, n),
        lines=lines,
        ramps=lines.clip(0),
        own_lines=np.column_stack([np.ones(n), lines]),
        places=places,
        task=task,
        task_variance=1.0 + task % 2,
        level=rng.integers(-1, 4, (n, 1)),
    )


def covariance(block, theta):
    u, z, level = block.places, block.own_lines, block.level
    own = theta.own * block.task_variance * matern(u, u, np.sqrt(theta.own_scales))
    return (
        1
        + theta.lines * block.lines @ block.lines.T
        + theta.ramps * block.ramps @ block.ramps.T
        + theta.shared * matern(u, u, np.sqrt(theta.shared_scales))
        + (block.task[:, None] == block.task) * ((z * theta.own_lines) @ z.T + own)
        + theta.levels * ((level == level.T) & (level >= 0))
        + np.diag(theta.noise * block.noise)
    )


def test_the_likelihood_and_its_gradient_are_those_of_the_dense_covariance():
    block = block_of(150)
    guess = first_guess(block, known_noise=False)
    theta = np.log(guess.flat) + np.random.default_rng(1).normal(size=len(guess.flat))

    def exact(theta):
        normal = scipy.stats.multivariate_normal(cov=covariance(block, guess.like(np.exp(theta))))
        return normal.logpdf(block.y) + len(block.y) / 2 * np.log(2 * np.pi)

    likelihood = Likelihood(block, guess.like(np.exp(theta)))
    assert likelihood.value == pytest.approx(exact(theta), abs=1e-5)
    slopes = [(exact(theta + h) - exact(theta - h)) / 2e-5 for h in 1e-5 * np.eye(len(theta))]
    assert_allclose(likelihood.score().gradient, slopes, atol=1e-5)


def test_each_kernel_finds_its_own_feature_and_the_others_drop_out():
    found = learn([block_of(360, 6)], known_noise=False)
    for scales, feature in (found.shared_scales, 0), (found.own_scales, 1):
        assert scales[feature] > 10 * np.delete(scales, feature).max()


def test_tasks_show_curves_of_their_own_only_where_they_have_them():
    bent = block_of(360)
    noise = 0.3 * np.random.default_rng(1).normal(size=360) * np.sqrt(bent.noise)
    alike = replace(bent, y=np.sin(6 * bent.places[:, 0]) + noise)
    found = [shows_task_curves([own], learn([own], known_noise=False)) for own in (bent, alike)]
    assert found == [True, False]


def test_with_all_centres_the_joint_model_predicts_as_the_dense_formula(monkeypatch):
    block, train = block_of(96), np.arange(96) % 4 > 0
    theta = first_guess(block, known_noise=False)
    theta = theta._replace(shared_scales=np.array([30, 3, 9.0]), own_scales=np.array([2, 25, 6.0]))
    monkeypatch.setattr(kernel, "_neighbourhoods", lambda places, _: places)
    kernels = (
        Kernel.of(block.places[train], np.sqrt(scales), 96, 0)
        for scales in (theta.own_scales, theta.shared_scales)
    )
    own, shared = (each(block.places) @ each.whitening() for each in kernels)
    curves = [own, block.ramps, shared]
    blocks = np.repeat(np.arange(3), [each.shape[1] for each in curves])
    design = Design(
        block.own_lines,
        4 + own.shape[1],
        block.task,
        8,
        block.level,
        (4,),
        np.hstack(curves),
        blocks,
    )
    design = replace(design, task_variance=block.task_variance[::12])
    variances = Variances(
        np.append(theta.own_lines, theta.own.repeat(own.shape[1])) / theta.noise,
        np.concatenate([theta.lines, [1e-14], theta.ramps, theta.shared]) / theta.noise,
        theta.levels / theta.noise,
    )
    fit = Problem(design, block.y, train / block.noise, train.sum()).solve(variances)
    # The shared intercept has no prior, so it is the generalised least squares one.
    whole = covariance(block, theta)
    inverse = np.linalg.inv(whole[np.ix_(train, train)])
    mean = inverse.sum(axis=0) @ block.y[train] / inverse.sum()
    dense = mean + whole[np.ix_(~train, train)] @ inverse @ (block.y[train] - mean)
    assert_allclose(fit.fit(1e-12, tuned=False).predict(design)[~train], dense, atol=1e-6)


def test_a_kernel_of_one_feature_needs_few_centres_and_none_is_a_row():
    x, features = np.random.default_rng(0).random((2000, 4)), np.arange(4)
    sample = Sample.of(x, features)
    plain = Basis.of(sample, features)
    narrow, wide = (
        plain.with_shared_kernel(sample, np.array(scales), 1e3).kernels[1]
        for scales in ([4, 0.01, 0.01, 0.01], [4, 4, 4, 4.0])
    )
    assert 4 * len(narrow.centres) < len(wide.centres) == basis_module._CENTRES
    places = plain.places(x)
    columns = narrow(places[:300]) @ narrow.whitening()
    assert_allclose(
        columns @ columns.T, matern(places[:300], places[:300], narrow.scales), atol=0.01
    )
    assert scipy.spatial.distance.cdist(wide.centres, wide.scaled(places)).min() > 1e-3


def test_the_compiled_kernel_and_columns_are_the_plain_ones():
    rng = np.random.default_rng(0)
    r = rng.uniform(0, 60, (3, 500))
    assert_allclose(kernel.matern(r**2), [(1 + r) * np.exp(-r), np.exp(-r)], atol=1e-13)
    x = np.column_stack([rng.lognormal(size=200), np.ones(200), rng.integers(0, 2, 200)])
    basis, new = Basis.of(Sample.of(x, np.arange(3)), np.arange(3)), 1.5 * x - 0.3
    knots, ranks = (np.split(v, basis.starts[1:-1]) for v in (basis.knots, basis.ranks))
    assert_allclose(basis.places(new).T, [*map(np.interp, new.T, knots, ranks)], atol=1e-14)
    assert_allclose(
        basis.columns(new),
        ((new[:, :1] - knots[0][:-1]) / np.diff(knots[0])).clip(0, 1),
        atol=1e-14,
    )


def test_the_knots_quantiles_can_be_had_from_their_places():
    x = np.random.default_rng(0).lognormal(size=(2000, 1))
    basis = Basis.of(Sample.of(x, np.arange(1)), np.arange(1))
    found = basis.quantiles(0)
    assert_allclose(found / found[-1], np.mean(x <= basis.knots, axis=0), atol=1e-3)
