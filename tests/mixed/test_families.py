import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from tandemfit import MixedModel, TandemfitWarning

pytestmark = pytest.mark.filterwarnings("error")


def fit(formula, rows, *family, **options):
    return MixedModel(formula, *family, **options).fit(rows)


def test_the_forms_of_a_binomial_response_agree(growth):
    rows = growth.assign(hit=growth.buds == "yes", late=growth.week > 3)
    cells = rows.groupby(["plant", "late"]).hit.agg(["sum", "size", "mean"]).reset_index()
    terms = " ~ late + (1 | plant)"
    first, *others = [
        fit("buds" + terms, rows, "binomial"),
        fit("hit" + terms, rows, "binomial"),
        fit("cbind(sum, size - sum)" + terms, cells, "binomial"),
        fit("mean" + terms, cells, "binomial", weights="size"),
    ]
    assert "log odds of 'yes'" in str(first.summary())
    for other in others:
        assert_allclose(other.effects().iloc[:, 1:3], first.effects().iloc[:, 1:3], 1e-4)
        assert_allclose(other.predict(rows), first.predict(rows), 1e-4)


def test_a_share_may_be_rounded_or_computed(field):
    terms, rows = " ~ dose + (1 | block)", field.assign(share=(field.sick / field.sown).round(2))
    exact = fit("cbind(sick, sown - sick)" + terms, rows, "binomial")
    for response in "share", "sick / sown":
        model = fit(response + terms, rows, "binomial", weights="sown")
        assert_allclose(model.effects().iloc[:, 1:], exact.effects().iloc[:, 1:], 1e-6)


@pytest.mark.parametrize(
    ("response", "family"),
    [
        ("I(pain > 2)", "binomial"),
        ("cbind(fits, days - fits)", "binomial"),
        ("I(fits^2)", "poisson"),
        ("I(fits^2)", "negative_binomial"),
        ("cost", "gamma"),
        ("pain", "ordinal"),
    ],
)
def test_weights_are_repeated_rows_and_need_not_be_whole(trial, response, family):
    rows, formula = trial.assign(w=1 + trial.index % 3), f"{response} ~ arm + week + (1 | site)"
    repeated = fit(formula, rows.loc[rows.index.repeat(rows.w)], family)
    halves = pd.concat([rows, rows]).assign(w=lambda both: both.w / 2)
    for table in rows, halves:
        model = fit(formula, table, family, weights="w")
        assert model.log_likelihood_ == pytest.approx(repeated.log_likelihood_)
        assert_allclose(model.effects().iloc[:, 1:3], repeated.effects().iloc[:, 1:3], 3e-3, 1e-5)
        assert_allclose(model.effects().df, repeated.effects().df, 0.1)


def test_ordered_labels_come_in_many_forms(trial):
    words = ["none", "mild", "some", "bad", "worst"]
    text = trial.pain.map(dict(enumerate(words, 1)))
    rows = trial.assign(text=text, ordered=pd.Categorical(text, words, ordered=True))
    rows = rows.assign(numbered=(3 * trial.pain).map("grade {}".format))
    plain = fit("pain ~ arm + (1 | site)", rows, "ordinal")
    for response in "ordered", "numbered", f"factor(text, levels=c{tuple(words)})":
        model = fit(f"{response} ~ arm + (1 | site)", rows, "ordinal")
        assert_allclose(model.effects().estimate, plain.effects().estimate)
    assert model.categories_ == words
    assert list(model.effects().term[3:5]) == ["bad|worst", "arm[T.low]"]
    with pytest.warns(TandemfitWarning, match="order of the alphabet"):
        fit("text ~ arm", rows.astype({"text": "category"}), "ordinal")


def test_two_ordered_categories_are_a_logistic_model(trial):
    formula = "I(pain > 2) ~ arm + (1 | patient)"
    ordinal, logistic = (fit(formula, trial, family) for family in ("ordinal", "binomial"))
    assert_allclose(ordinal.effects().estimate * [-1, 1, 1], logistic.effects().estimate, atol=1e-4)
    assert_allclose(ordinal.effects().p_value, logistic.effects().p_value, 1e-3)
    assert_allclose(ordinal.predict(trial)[:, 1], logistic.predict(trial), 1e-4)


def test_counts_in_the_millions_and_counts_without_overdispersion():
    rng = np.random.default_rng(0)
    g, x = np.arange(400) // 10, rng.normal(size=400)
    mean = np.exp(15 + 0.1 * x + rng.normal(size=40)[g])
    rows = pd.DataFrame({"g": g, "x": x, "many": rng.poisson(mean)})
    rows = rows.assign(wide=rng.poisson(mean * rng.gamma(5, 0.2, 400)), tight=3 + g % 4 + (x > 0))
    effects = fit("many ~ x + (1 | g)", rows, "poisson").effects()
    assert abs(effects.estimate[1] - 0.1) < 3 * effects.std_error[1] < 1e-4
    assert effects.std_error[0] == pytest.approx(np.log(mean).std() / 40**0.5, 0.02)
    assert fit("wide ~ x + (1 | g)", rows, "negative_binomial").dispersion_ == pytest.approx(
        0.2, 0.2
    )
    tight, poisson = (fit("tight ~ x + (1 | g)", rows, f) for f in ("negative_binomial", "poisson"))
    assert tight.dispersion_ == 0
    assert "this is the Poisson model" in str(tight.summary())
    assert tight.compare(poisson).statistic[0] == pytest.approx(0, abs=1e-5)
