import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from simulations import truth

from tandemfit import CovarianceRidge, SharedRidge


def test_sleepstudy_agrees_with_lme4(data_dir):
    frame = pd.read_csv(data_dir / "sleepstudy.csv")[["Subject", "Days", "Reaction"]]
    model = CovarianceRidge(task="Subject", structure="full").fit(frame, "Reaction")
    assert_allclose([model.shared_intercept_, *model.shared_coef_], [251.405, 10.467], rtol=1e-4)
    spread = np.sqrt(np.diag(model.covariance_))
    assert_allclose(spread, [24.74, 5.92], rtol=0.1)
    assert model.covariance_[0, 1] / spread.prod() == pytest.approx(0.066, abs=0.2)
    assert np.sqrt(model.noise_var_) == pytest.approx(25.59, rel=0.01)
    assert_allclose([model.intercept_[0], model.coef_[0, 0]], [253.66, 19.666], rtol=0.02)


def test_the_diagonal_finds_the_slopes_that_vary():
    spread = np.array([1.0, 0.0, 0.3, 0.0, 0.0, 0.0])
    world = truth(150, 6, spread=spread)
    X, y = world.draw(10)
    model = CovarianceRidge(task=0).fit(X, y)
    assert_allclose(np.sqrt(np.diag(model.covariance_))[1:], spread, atol=0.17)
    assert world.excess(model) < 0.7 * world.excess(SharedRidge(task=0).fit(X, y))


def test_the_full_covariance_finds_slopes_that_move_together():
    world = truth(150, 6, spread=0.05)
    world.coef += world.rng.normal(size=(150, 1)) * 0.6
    X, y = world.draw(8)
    full, diagonal = (CovarianceRidge(task=0, structure=s).fit(X, y) for s in ("full", "diagonal"))
    assert np.linalg.eigvalsh(full.covariance_)[0] > 0
    assert world.excess(full) < 0.5 * world.excess(diagonal)
