import numpy as np
import pytest
from numpy.testing import assert_allclose

from tandemfit import MixedModel, TandemfitWarning

pytestmark = pytest.mark.filterwarnings("error")


def fit(formula, rows, *family, **options):
    return MixedModel(formula, *family, **options).fit(rows)


def test_unstructured_residuals_of_complete_subjects_are_their_sample_covariance(trial):
    wide = trial.pivot(index="patient", columns="visit", values="score").dropna()
    model = fit("score ~ visit + us(visit | patient)", trial[trial.patient.isin(wide.index)])
    found = model.variance_components()
    assert_allclose(found.variance, [*wide.var(), *wide.cov().values[np.triu_indices(4, 1)]], 1e-4)
    assert_allclose(model.means("visit").df, len(wide) - 1, 1e-3)


def test_degrees_of_freedom_with_dropouts_are_those_of_the_exact_information(trial):
    model = fit("score ~ arm + visit + us(visit | patient)", trial)
    x, y, visit = (
        model._prediction(trial, True).x,
        trial.score.to_numpy(),
        trial.number.to_numpy() - 1,
    )
    same = np.equal.outer(*[trial.patient.to_numpy()] * 2)
    precision = np.linalg.inv(same * model._fitted.residual.covariance[np.ix_(visit, visit)])
    covariance = np.linalg.inv(x.T @ precision @ x)
    influence = precision @ x @ covariance
    p = precision - influence @ x.T @ precision
    halves = (np.outer(visit == a, visit == b) for a, b in np.transpose(np.tril_indices(4)))
    changes = [same * (half | half.T) for half in halves]
    moved = [p @ change for change in changes]
    information = [[y @ a @ (b @ (p @ y)) - (a * b.T).sum() / 2 for b in moved] for a in moved]
    slopes = np.array([(influence.T @ change @ influence).diagonal() for change in changes])
    variances = (slopes * np.linalg.solve(information, slopes)).sum(axis=0)
    assert_allclose(model.effects().df, 2 * covariance.diagonal() ** 2 / variances, 1e-3)


def test_ar1_follows_the_visits_order_and_not_the_rows_or_the_alphabets(trial):
    rows = trial.assign(visit=(4 * trial.number).map("week {}".format), day=7e4 * trial.number)
    rows = rows.sample(frac=1, random_state=0)
    found = [fit(f"score ~ ar1({time} | patient)", rows) for time in ("number", "visit", "day")]
    assert_allclose([model.log_likelihood_ for model in found], found[0].log_likelihood_)
    assert found[1].compare(fit("score ~ us(visit | patient)", rows)).df[0] == 8


def test_visits_that_no_subject_shares_are_a_notice(trial):
    early = trial.patient < "p27"
    rows = trial[np.where(early, trial.visit != "v4", trial.visit != "v1")]
    with pytest.warns(TandemfitWarning, match="two visits that no subject has"):
        fit("score ~ visit + us(visit | patient)", rows)
