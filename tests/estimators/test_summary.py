import json

import numpy as np
import pandas as pd
import pytest
from simulations import truth

from tandemfit import CovarianceRidge, SharedRidge


def test_it_names_the_task_that_loses_by_sharing():
    world = truth(300, spread=0.02)
    world.coef[7] += 1
    rows = world.draw(np.where(np.arange(300) == 7, 100, 8))
    summary = SharedRidge(task=0, alpha_task=300).fit(*rows).summary()
    frame = summary.to_frame().set_index("task")
    assert frame.loc[7, "sharing"] == "loses"
    assert (frame["sharing"] == "loses").sum() < 4
    assert frame["gain"].median() > 0.3
    lines = str(summary).splitlines()
    assert len(lines) < 32
    assert any(line.split()[:1] == ["7"] for line in lines)


def test_the_baselines_are_the_limits_of_the_shared_ridge():
    X, y = truth().draw(12)
    facts = SharedRidge(task=0).fit(X, y).summary().to_dict()
    limits = {
        "pooled": {"alpha_task": np.inf, "alpha_intercept": np.inf},
        "separate": {"alpha_shared": np.inf, "alpha_intercept": 0},
    }
    for name, penalties in limits.items():
        alone = SharedRidge(task=0, **penalties).fit(X, y).summary().to_dict()
        assert facts[name]["error"] == pytest.approx(alone["error"], rel=0.01)
        assert facts[name]["error"] > facts["error"]
    assert json.loads(json.dumps(facts, allow_nan=False))["tasks"][0]["rows"] == 12


@pytest.mark.parametrize("estimator", [SharedRidge, CovarianceRidge])
def test_the_standard_error_is_the_spread_over_draws(estimator):
    world = truth(10, 2)
    facts = [estimator(task=0).fit(*world.draw(30)).summary().to_dict() for _ in range(30)]
    spread = np.std([own["error"] for own in facts], ddof=1)
    assert np.mean([own["error_se"] for own in facts]) == pytest.approx(spread, rel=0.3)


def test_labels_stay_text():
    X, y = truth(2).draw(10)
    frame = pd.DataFrame(
        {"shop": np.array(["<script>", "\x1b[2J"])[X[:, 0].astype(int)], "x": X[:, 1]}
    )
    summary = SharedRidge(task="shop").fit(frame, y).summary()
    assert "<script>" not in summary._repr_html_()
    assert "\x1b" not in str(summary)
