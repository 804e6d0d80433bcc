"""SubspaceRegressor: the paper's exact setting, and what its interface adds."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks import subspace_designs as designs
from tandemfit import SharedRidge, SubspaceRegressor, TandemfitError, TandemfitWarning, load, plot
from tandemfit._io.model_file import read_model, write_model
from tandemfit._subspace import basis
from tandemfit.datasets import make_subspace_tasks

FIXTURES = Path(__file__).parents[1] / "fixtures" / "models"


def published(X, y, **changes):
    arguments = {"rank": 3, "subspace_penalty": 1, "task_penalty": 1, "cv": 2} | changes
    return SubspaceRegressor(task=0, **designs.AS_PUBLISHED, **arguments).fit(X, y)


@pytest.fixture(scope="module")
def data():
    return designs.poster(0, distance=0.2, outliers=True)


@pytest.fixture(scope="module")
def model(data):
    return SubspaceRegressor(task=0).fit(data.X, data.y)


def assert_step_two(x, y, coef, centre, threshold):
    """The subgradient condition; returns whether the fit left its centre."""
    gradient, move = x.T @ (x @ coef - y) / len(y), coef - centre
    if np.linalg.norm(move) < 1e-9:
        assert np.linalg.norm(gradient) <= threshold
        return False
    np.testing.assert_allclose(gradient, -threshold * move / np.linalg.norm(move), atol=1e-8)
    return True


@pytest.mark.parametrize(
    ("case", "lowest"),
    [("h0", 0.40186), ("h0.4", 0.48129), ("h0_outlier", 0.46522), ("h0.8_outlier", 0.57288)],
)
def test_step_one_reaches_the_lowest_known_objective(data_dir, case, lowest):
    path = data_dir.parent / "reference" / "poster_cases.npz"
    if not path.exists():
        pytest.skip("reference/poster_cases.npz is not beside the data folder")
    with np.load(path) as cases:
        x, y = cases[f"{case}/X"], cases[f"{case}/y"]
    X = np.column_stack([np.repeat(np.arange(len(x)), 100), x.reshape(-1, 20)])
    first, both = (published(X, y.ravel(), task_penalty=c) for c in (np.inf, 1))
    reach = np.sqrt((20 + np.log(len(x))) / 100)
    gaps = first.task_bases() @ first.task_bases().mT - first.components_.T @ first.components_
    losses = np.mean((y - np.vecdot(x, first.coef_[:, None])) ** 2, axis=1) / 2
    objective = np.mean(losses + np.sqrt(3) * reach * np.linalg.norm(gaps, 2, axis=(1, 2)))
    assert objective == pytest.approx(both.objective_, abs=1e-8)
    assert lowest - 1e-4 < objective < lowest + 5e-4
    for task in zip(x, y, both.coef_, first.coef_, strict=True):
        assert_step_two(*task, reach)


def test_infinite_penalties_give_one_common_basis(data):
    common = published(data.X, data.y, subspace_penalty=np.inf, task_penalty=np.inf)
    assert np.linalg.matrix_rank(common.coef_, tol=1e-9) == 3
    assert not common.angles_.any()
    # Stationary in θ and in the basis alike.
    x, y = designs.by_task(data)
    gradients = np.einsum("tnp,tn->tp", x, np.vecdot(x, common.coef_[:, None]) - y) / 100
    np.testing.assert_allclose(gradients @ common.components_.T, 0, atol=1e-9)
    np.testing.assert_allclose(gradients.T @ common.coef_, 0, atol=2e-3)


@pytest.mark.parametrize("penalty", ["subspace_penalty", "task_penalty"])
def test_a_penalty_of_zero_gives_single_task_least_squares(data, penalty):
    alone = published(data.X, data.y, **{penalty: 0})
    np.testing.assert_allclose(alone.coef_, designs.single_task(data), atol=1e-7)


def test_the_spectral_method_and_transfer_are_the_papers(data):
    spectral = published(data.X, data.y, method="spectral", task_penalty=0.5)
    fits = designs.single_task(data)
    lengths = np.linalg.norm(fits, axis=1, keepdims=True)
    axes = np.linalg.svd(fits * np.minimum(1, np.sort(lengths, axis=0)[-2] / lengths)).Vh[:3].T
    np.testing.assert_allclose(
        spectral.components_.T @ spectral.components_, axes @ axes.T, atol=1e-9
    )

    new_x, new_y, _ = designs.newcomers(data, 40, seed=0, count=3)
    tasks = [*zip(*designs.by_task(data), spectral.coef_, strict=True)]
    tasks += zip(new_x, new_y, designs.transferred(spectral, new_x, new_y), strict=True)
    left = []
    for x, y, coef in tasks:
        centre = axes @ np.linalg.lstsq(x @ axes, y)[0]
        left.append(assert_step_two(x, y, coef, centre, 0.5 * np.sqrt((20 + np.log(7)) / len(y))))
    assert any(left)


def test_a_newcomer_skips_step_one(data):
    fitted = published(data.X, data.y, task_penalty=np.inf)
    x, y, _ = designs.newcomers(data, 60, seed=0, related=False, count=1)
    axes = fitted.components_.T
    expected = axes @ np.linalg.lstsq(x[0] @ axes, y[0])[0]
    np.testing.assert_allclose(designs.transferred(fitted, x, y)[0], expected, atol=1e-8)


def test_the_exact_setting_warns_of_singular_tasks_and_the_others_stay_bounded():
    data = make_subspace_tasks(n_tasks=12, n_samples=15, distance=0.3)
    with pytest.warns(TandemfitWarning) as caught:
        published(data.X, data.y)
    assert any("outnumber the rows, in 12 tasks" in str(warning.message) for warning in caught)
    ridged = SubspaceRegressor(task=0, rank=3, subspace_penalty=1, task_penalty=1, cv=2)
    coef = ridged.fit(data.X, data.y).coef_
    assert designs.mean_error(coef, data.coef) < designs.mean_error(
        designs.single_task(data), data.coef
    )


def test_stopping_early_is_announced(data, monkeypatch):
    monkeypatch.setattr(basis, "MAX_ITERATIONS", 1)
    monkeypatch.setattr(basis, "MAX_CHARTS", 1)
    with pytest.warns(TandemfitWarning, match="stopped before it converged"):
        stopped = published(data.X, data.y)
    assert "stopped before it converged" in str(stopped.summary())


@pytest.mark.parametrize("factor", [0.01, 100])
def test_the_targets_units_change_nothing_else(data, model, factor):
    scaled = SubspaceRegressor(task=0).fit(data.X, factor * data.y)
    np.testing.assert_allclose(scaled.predict(data.X) / factor, model.predict(data.X), atol=1e-7)
    for name in "rank", "outlier_tasks", "subspace_penalty", "task_penalty", "angles", "objective":
        ours, theirs = (getattr(fit, f"{name}_") for fit in (scaled, model))
        np.testing.assert_allclose(ours, theirs, atol=1e-7, err_msg=name)
    np.testing.assert_allclose(scaled.components_, model.components_, atol=1e-7)


def test_components_and_bases_are_in_the_users_units(data, model):
    units = np.geomspace(0.01, 100, 20)
    other = SubspaceRegressor(task=0).fit(data.X * np.append(1, units), data.y)
    np.testing.assert_allclose(other.angles_, model.angles_, atol=1e-6)
    axes, moved = other.components_, model.components_ / units
    np.testing.assert_allclose(axes @ axes.T, np.eye(3), atol=1e-10)
    np.testing.assert_allclose(moved @ axes.T @ axes, moved, atol=1e-5)
    bases, coef = other.task_bases(), other.coef_[..., None]
    np.testing.assert_allclose(bases @ (bases.mT @ coef), coef, atol=1e-8)


def test_the_task_penalty_is_least_for_the_outlier(model):
    assert model.task_penalty_.argmin() == 6


def test_outliers_lead_the_summary_and_the_command(cli, tmp_path):
    data = make_subspace_tasks(
        n_tasks=28, n_outliers=2, n_features=10, rank=2, n_samples=40, outlier_size=3
    )
    frame = pd.DataFrame(data.X[:, 1:]).add_prefix("x")
    frame = frame.assign(site=[f"site {t:.0f}" for t in data.X[:, 0]], y=data.y)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    command = "fit", tmp_path / "rows.csv", "--task", "site", "--target", "y", "--model", "subspace"
    text = cli(*command, "-o", tmp_path / "model.npz").stdout
    assert "2 outlier tasks" in text
    assert "rank 2 among 10 features" in text
    first = [line[:7] for line in text.splitlines() if line.startswith("site ")][:2]
    assert sorted(first) == ["site 28", "site 29"]
    facts = json.loads(json.dumps(load(tmp_path / "model.npz").summary().to_dict()))
    assert facts["choices"]["outlier_tasks"] == ["site 28", "site 29"]


def test_each_group_has_its_own_subspace():
    parts = [
        make_subspace_tasks(n_tasks=12, n_features=8, n_samples=40, rank=rank, random_state=rank)
        for rank in (1, 2)
    ]
    X = np.vstack([np.column_stack([np.full(len(p.y), i), p.X]) for i, p in enumerate(parts)])
    grouped = SubspaceRegressor(task=[0, 1], share_within=0, method="spectral", cv=2)
    grouped.fit(X, np.concatenate([part.y for part in parts]))
    assert grouped.rank_ == {0: 1, 1: 2}
    assert grouped.task_bases()[1].shape == (12, 8, 2)
    assert "rank 1 to 2, by group" in str(grouped.summary())


def fixture_rows():
    data = make_subspace_tasks(
        n_tasks=7, n_outliers=1, n_features=4, rank=1, n_samples=12, outlier_size=4
    )
    return data, np.column_stack([np.full(3, 99), data.X[:3, 1:]]), data.y[:3]


@pytest.mark.parametrize(
    ("name", "predictions", "adapted"),
    [
        ("subspace", [-0.93674868, 0.4222209, -0.33974881], [-0.82781564, 0.70164993, 0.58769891]),
        (
            "subspace_published",
            [-1.20113862, 0.13013595, -0.28413595],
            [-1.73574564, 1.10741746, 0.92246674],
        ),
    ],
)
def test_saved_models_keep_their_predictions(name, predictions, adapted):
    saved, (data, X_new, y_new) = load(FIXTURES / f"{name}.npz"), fixture_rows()
    np.testing.assert_allclose(saved.predict(data.X[::40]), predictions, atol=1e-7)
    np.testing.assert_allclose(saved.adapt(X_new, y_new).predict(X_new), adapted, atol=1e-7)


@pytest.mark.parametrize("exact", [False, True])
def test_a_file_keeps_the_diagnostics(data, model, exact, tmp_path):
    fitted = published(data.X, data.y, subspace_penalty=np.inf) if exact else model
    fitted.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert loaded.outlier_tasks_.tolist() == [6]
    assert loaded.summary().to_dict() == fitted.summary().to_dict()
    np.testing.assert_allclose(loaded.task_bases(), fitted.task_bases(), atol=1e-12)


@pytest.mark.parametrize("key", ["family/spread", "family/prior/slacks", "penalties/subspace"])
def test_a_file_with_impossible_numbers_is_refused(key, tmp_path):
    file = read_model(FIXTURES / "subspace.npz")
    (name,) = (name for name in file.arrays if name.endswith(key))
    arrays = {**file.arrays, name: -np.ones_like(file.arrays[name])}
    write_model(tmp_path / "model.npz", file.kind, file.header, arrays)
    with pytest.raises(TandemfitError, match=r"damaged.*values below"):
        load(tmp_path / "model.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": 21}, "only 20 features"),
        ({"rank": 0}, "rank must be 'auto' or a whole number"),
        ({"rank": 2.5}, "rank must be"),
        ({"method": "adam"}, "'penalized' or 'spectral'"),
        ({"subspace_penalty": -1}, "subspace_penalty must be"),
        ({"task_penalty": np.nan}, "task_penalty must be"),
        ({"task_penalty": "best"}, "task_penalty must be"),
    ],
)
def test_wrong_arguments_are_named(data, arguments, message):
    with pytest.raises(TandemfitError, match=message):
        SubspaceRegressor(task=0, **arguments).fit(data.X, data.y)


def test_the_plot_marks_the_outlier(model):
    ax = plot.subspace_angles(model)
    related, outlier = ax.lines
    assert outlier.get_ydata() == pytest.approx([np.degrees(model.angles_[6])])
    assert len(related.get_ydata()) == 6
    assert ax.get_xticklabels()[-1].get_text().startswith("6")
    with pytest.raises(TandemfitError, match="Fit a SubspaceRegressor"):
        plot.subspace_angles(SharedRidge())


def test_the_simulator_follows_the_posters_design():
    exact, bent = designs.poster(0, outliers=True), designs.poster(0, distance=0.5)
    outside = np.eye(20) - exact.components.T @ exact.components
    np.testing.assert_allclose(exact.coef[:6] @ outside, 0, atol=1e-12)
    np.testing.assert_allclose(exact.coef[1] @ exact.components.T, [2, -2, 2])
    assert exact.outlier_tasks.tolist() == [6]
    moved = bent.coef - exact.coef[:6]
    assert not moved[:, 3:].any()
    assert 0 < np.abs(moved[1]).max() <= 1
    for wrong in {"rank": 21}, {"n_outliers": -1}, {"theta": np.ones((2, 2))}:
        with pytest.raises(TandemfitError, match=next(iter(wrong))):
            make_subspace_tasks(**wrong)
