import numpy as np
import pandas as pd
import pytest

from tandemfit import MixedModel


@pytest.fixture(scope="module")
def growth(examples_dir):
    return pd.read_csv(examples_dir / "growth.csv").dropna()


def test_it_opens_with_the_effects_in_words(report, growth):
    model = MixedModel("height ~ week * feed + (week | plant) + (1 | tray)").fit(growth)
    page = report(model, data=growth, images=True)
    assert (
        "With 1 more week: +2.454 in height. The 95% interval is 2.232 to 2.675. This holds where "
        "feed is compost. With feed seaweed rather than compost: a further -0.383 in height for "
        "each unit of week."
    ) in page.text
    assert page.sections == ["effects", "groups", "residuals"]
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
