import json

import pytest

from tandemfit import load, theory

COLUMNS = "--task", "dest", "--target", "air_time", "--model", "ridge"


@pytest.fixture(scope="module")
def saved(cli, examples_dir, tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "model.npz"
    cli("fit", examples_dir / "flights.csv", *COLUMNS, "-o", path)
    return path


def test_a_table_and_its_saved_model_give_the_librarys_plan(cli, examples_dir, saved):
    expected = theory.plan(load(saved))
    asked = (
        "--rows-per-task",
        "50,200",
        "--n-tasks",
        "500",
        "--error",
        1.02 * expected.floor,
        "--json",
    )
    for source in [saved], [examples_dir / "flights.csv", *COLUMNS]:
        result = json.loads(cli("plan", *source, *asked).stdout)
        assert list(result) == [
            *("rows_per_task", "n_tasks", "error", "floor", "doubts", "plans", "goals")
        ]
        errors = [row["error"] for row in result["plans"]]
        assert errors == pytest.approx([expected.error(50, 500), expected.error(200, 500)])
        assert result["goals"][0]["rows_per_task"] == expected.rows_for(1.02 * expected.floor, 500)


def test_says_how_many_rows_or_that_the_floor_rules_it_out(cli, saved):
    plan = theory.plan(load(saved))
    assert (
        "takes about 70 rows per task" in cli("plan", saved, "--rmse", plan.error(70) ** 0.5).stdout
    )
    assert "ruled out by the noise floor" in cli("plan", saved, "--error", 1).stdout
    goals = json.loads(cli("plan", saved, "--error", 1, "--json").stdout)["goals"]
    assert goals[0]["rows_per_task"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "dest"], "fitted already, so leave out --task"),
        (["--error", 1, "--rmse", 1], "Give one of them"),
        (["--error", "nan"], "NaN"),
        (["--rows-per-task", "many"], "not a valid integer"),
        (["--n-tasks", 0], "not in the range"),
    ],
)
def test_mistakes_get_one_message(cli, saved, arguments, message):
    assert message in cli("plan", saved, *arguments, status=2).stderr


def test_a_table_needs_a_target(cli, examples_dir):
    assert "--target" in cli("plan", examples_dir / "flights.csv", status=2).stderr
