"""evaluate and `tandemfit evaluate`, against the same figures worked out from the predictions."""

import json

import numpy as np
import pandas as pd
import pytest
from opening import scan_table

from benchmarks.analyst import panel
from tandemfit import SharedRidge, TandemfitError, TandemfitWarning
from tandemfit._sources.files import Files


@pytest.fixture(scope="module")
def case():
    frame, _ = panel(0, n_tasks=30, n_weeks=60)
    later, frame = frame.pop("week") >= 30, frame
    return SharedRidge(task="task").fit(frame[~later], "y"), frame[~later], frame[later]


def by_hand(model, frame, level=90):
    lower, upper = model.predict_interval(frame, level)
    prediction = model.predict(frame)
    return frame.assign(
        prediction=prediction,
        bias=prediction - frame["y"],
        error=(prediction - frame["y"]) ** 2,
        coverage=frame["y"].between(lower, upper),
    )


def test_figures_match_the_predictions_overall_and_by_task(case):
    model, _, later = case
    evaluation, rows = model.evaluate(later, level=80), by_hand(model, later, 80)
    facts, table = evaluation.to_dict(), evaluation.to_frame().set_index("task")
    for name in "error", "bias", "coverage":
        assert facts[name] == pytest.approx(rows[name].mean())
        np.testing.assert_allclose(table[name], rows.groupby("task")[name].mean())
    assert facts["mae"] == pytest.approx(rows["bias"].abs().mean())
    np.testing.assert_allclose(table["expected_error"], model.risk_.test)
    assert facts["error"] == pytest.approx(facts["expected_error"], rel=0.15)
    fifths = rows.groupby(pd.qcut(rows["prediction"], 5, labels=False))["coverage"].mean()
    np.testing.assert_allclose(facts["by_target"][0]["coverage_by_fifth"], fifths, atol=0.01)
    assert model.evaluate(later.drop(columns="y"), later["y"].to_numpy(), 80).to_dict() == facts


def test_a_drifting_task_is_printed_first(case):
    model, _, later = case
    evaluation = model.evaluate(later.assign(y=later["y"] + 5 * (later["task"] == 17)))
    lines = str(evaluation).splitlines()
    first = lines[next(i for i, line in enumerate(lines) if line.startswith("task")) + 1]
    assert first.split()[0] == "17"
    assert evaluation["bias"][17] == pytest.approx(-5, abs=0.6)
    assert len(evaluation.to_frame()) == 30


def test_unseen_tasks_and_missing_targets_are_counted(case):
    model, _, later = case
    later = later.assign(task=later["task"].replace(0, 99), y=later["y"].mask(later["task"] == 1))
    with pytest.warns(TandemfitWarning, match="unseen task"):
        evaluation = model.evaluate(later)
    facts, table = evaluation.to_dict(), evaluation.to_frame().set_index("task")
    assert (facts["n_rows"], facts["n_tasks"]) == (870, 29)
    assert (facts["flagged"]["no_target"], facts["flagged"]["unseen_task"]) == (30, 30)
    assert table.index[table["unseen_task"]].tolist() == [99]
    assert table["expected_error"][99] > 1.1 * table["expected_error"].median()


def test_a_logged_target_is_scored_in_logarithms_and_in_its_own_units(case):
    plain, train, later = case
    train, raised = (frame.assign(y=np.exp(frame["y"])) for frame in (train, later))
    model = SharedRidge(task="task", log="y", log_output="mean").fit(train, "y")
    facts, expected = model.evaluate(raised).to_dict(), plain.evaluate(later).to_dict()
    for name in "error", "expected_error", "bias", "coverage":
        assert facts[name] == pytest.approx(expected[name], rel=1e-6)
    assert facts["mse"] == pytest.approx(by_hand(model, raised)["error"].mean())
    with pytest.raises(TandemfitError, match="'y' holds 0 in row 0"):
        model.evaluate(raised.assign(y=0.0).reset_index(drop=True))


def test_several_targets_get_a_row_each(case):
    _, train, later = case
    train, later = (frame.assign(z=3 * frame["y"]) for frame in (train, later))
    evaluation = SharedRidge(task="task").fit(train, ["y", "z"]).evaluate(later)
    facts = evaluation.to_dict()
    y, z = facts["by_target"]
    assert z["error"] == pytest.approx(9 * y["error"])
    assert facts["error"] == pytest.approx(10 * y["error"])
    assert evaluation["target"].tolist() == ["y", "z"] * 30


def test_training_rows_and_missing_targets_are_pointed_out(case):
    model, train, later = case
    with pytest.warns(TandemfitWarning, match="rows that the model was fitted on"):
        model.evaluate(train)
    with pytest.raises(TandemfitError, match="no column 'y'"):
        model.evaluate(later.drop(columns="y"))
    for rows in later.assign(y=np.nan), later[:0]:
        with pytest.raises(TandemfitError, match="nothing to score"):
            model.evaluate(rows)


def test_files_give_the_same_in_parts_and_through_the_command(case, cli, tmp_path):
    model, _, later = case
    expected, paths = model.evaluate(later), [tmp_path / f"{i}.csv" for i in range(3)]
    for i, path in enumerate(paths):
        later[300 * i : 300 * (i + 1)].to_csv(path, index=False)
    assert len(Files(scan_table(paths)).scan.parts) == 3
    model.save(saved := tmp_path / "model.npz")
    facts = json.loads(cli("evaluate", saved, *paths, "--json", "-o", tmp_path / "out.csv").stdout)
    assert facts["error"] == pytest.approx(expected.to_dict()["error"])
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out.csv"), expected.to_frame())
    assert "where the model expected" in cli("evaluate", saved, paths[0]).stdout

    later.drop(columns="y").to_csv(paths[0], index=False)
    assert "no column 'y'" in cli("evaluate", saved, paths[0], status=2).stderr


def test_a_dask_frame_gives_the_same(case):
    dd = pytest.importorskip("dask.dataframe")
    model, _, later = case
    found = model.evaluate(dd.from_pandas(later, npartitions=4)).to_frame()
    pd.testing.assert_frame_equal(found, model.evaluate(later).to_frame())
