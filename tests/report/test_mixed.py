import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from tandemfit import MixedModel, plot


@pytest.fixture(scope="module")
def growth(examples_dir):
    return pd.read_csv(examples_dir / "growth.csv").dropna()


def test_it_opens_with_the_effects_in_words(report, growth):
    model = MixedModel("height ~ week * feed + (week | plant) + (1 | tray)").fit(growth)
    page = report(model, data=growth, images=True)
    assert (
        "Per unit of week: +2.454 in height. The 95% interval is 2.232 to 2.675. This holds where "
        "feed is compost. With feed seaweed rather than compost: a further -0.383 in height per "
        "unit of week."
    ) in page.text
    assert page.sections == ["effects", "anova", "means", "groups", "residuals"]
    assert "week:feed 2 44.6 8.04 0.001" in page.text
    assert "compost - water 3.75 1.07 1.16 to 6.34" in page.text
    assert {"compost", "water", "week"} < set(page.images["feed by week"])
    assert page.text.count("Nothing stands out.") == 3
    assert {"A", "H"} < set(page.images["Intercept, by tray"])
    assert len(page.grids[0]["cells"][0]) == len(model.level_effects())


@pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")
def test_odds_doubts_and_labels_that_are_markup(report, growth):
    rows = growth.assign(feed="<b>$" + growth.feed, plant=growth.plant + "</script>$^$")
    model = MixedModel("buds ~ week + feed + (1|plant) + (1|plant:feed)", "binomial").fit(rows)
    page = report(model, data=rows)
    assert "Take care. The data cannot tell some of the variances apart" in page.text
    ratio = np.exp(model.effects().estimate[3])
    assert f"With feed <b>$water rather than <b>$compost: ×{ratio:.3g} in the odds of" in page.text
    assert "b" not in [tag for tag, _ in page.tags]
    assert report(MixedModel("aphids ~ 1", "poisson").fit(rows)).sections == ["effects"]


def test_the_checks_find_a_skewed_response_and_clear_the_right_family(report, growth):
    rng = np.random.default_rng(0)
    rows = growth.assign(y=np.exp(0.3 * growth.week) * rng.gamma(3, 1, len(growth)))
    text = report(MixedModel("y ~ week + (1 | tray)").fit(rows), data=rows).text
    assert all(word in text for word in ("Skewed. A logarithm", "Uneven.", "Check the data"))
    text = report(MixedModel("y ~ week + (1 | tray)", "gamma").fit(rows), data=rows).text
    assert text.count("Nothing stands out.") == 3


def test_ordinal_and_repeated_measures_have_pages(report, growth):
    page = report(MixedModel("aphids ~ week + (1 | tray)", "ordinal").fit(growth), data=growth)
    assert "in the odds of a higher aphids" in page.text
    page = report(MixedModel("height ~ feed + ar1(week | plant)").fit(growth), data=growth)
    assert page.sections == ["effects", "anova", "means", "covariance", "residuals"]


def test_the_plot_of_means_draws_the_table(growth):
    model = MixedModel("height ~ feed * C(week) + (1 | plant)").fit(growth)
    ax = plot.means(model, "feed", "week", level=80, ax=Figure().add_subplot())
    table = model.means("feed", "week", 80).query("feed == 'seaweed'")
    np.testing.assert_allclose(ax.lines[1].get_ydata(), table.estimate)
    bars = np.array(ax.collections[1].get_segments())[..., 1]
    np.testing.assert_allclose(bars, table[["lower", "upper"]])
    assert [text.get_text() for text in ax.get_legend().texts] == ["compost", "seaweed", "water"]
