"""`tandemfit mixed`, and what the other commands need to use its models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

from tandemfit._cli import options, regression
from tandemfit._cli.output import print_json, print_text, write_result
from tandemfit._cli.session import Command, notices_so_far
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.options import NO_HABIT, ReadOptions
from tandemfit._text import Table, format_like, format_number

if TYPE_CHECKING:
    from tandemfit._columns.table import Columns
    from tandemfit._io.tables.reading import Scan
    from tandemfit._mixed.fitted import FittedMixed
    from tandemfit._mixed.formula import Formula


@click.command(
    "mixed",
    cls=Command,
    epilog="""
    tandemfit mixed growth.csv --formula 'height ~ age * sex + (age | child)' --report growth.html
    tandemfit mixed herds.xlsx --formula 'cbind(ill, well) ~ C(period) + (1 | herd)' \\
        --family binomial --test 'C(period)' --effects effects.xlsx
    tandemfit mixed pupils.csv --formula 'score ~ hours + (hours | school)' \\
        --compare 'score ~ hours + (1 | school)' --json
    """,
)
@regression.data_argument
@click.option("--formula", required=True, metavar="F", help="In lme4's notation, within quotes.")
@click.option(
    "--family",
    type=click.Choice(["gaussian", "binomial", "poisson", "negative_binomial"]),
    default="gaussian",
    show_default=True,
)
@click.option(
    "--reml/--no-reml",
    default=True,
    show_default=True,
    help="Fit a Gaussian model by REML, or else by maximum likelihood.",
)
@click.option("--weights", metavar="COL", help="Rows' precisions, or a binomial share's trials.")
@click.option(
    "--quadrature",
    metavar="N",
    type=click.IntRange(min=1),
    default=1,
    help="Nodes for integrating over one random effect.  [default: 1, Laplace's approximation]",
)
@regression.level_option(95, "The confidence of the intervals.")
@click.option(
    "--test",
    "hypotheses",
    metavar="H",
    multiple=True,
    help="Test a term, or equations such as 'a - b = 0'. Repeatable.",
)
@click.option("--compare", "smaller", metavar="F", help="Test against this smaller formula.")
@options.output_option(metavar="MODEL", help="Save the model, for predict and inspect.")
@options.output_option("--effects", metavar="TABLE", help="Write the fixed effects, unrounded.")
@options.output_option("--level-effects", metavar="TABLE", help="Write each level's effects.")
@options.output_option("--report", metavar="PAGE", help="Write a report, as one HTML page.")
@options.json_option
@options.reading_options
def command(
    data: tuple[str, ...],
    level: float,
    hypotheses: tuple[str, ...],
    smaller: str | None,
    output: str | None,
    effects: str | None,
    level_effects: str | None,
    report: str | None,
    as_json: bool,
    reading: ReadOptions,
    **arguments: Any,
) -> None:
    """Fit a mixed model, for estimates, standard errors and tests.

    Text columns are labels, whose first in sorted or declared order is the reference. C(x) makes
    labels of numbers, and C(x, Treatment('b')) chooses the reference.
    """
    from tandemfit._levels import checked_level
    from tandemfit._mixed import inference
    from tandemfit._mixed.formula import Formula
    from tandemfit._mixed.model import MixedModel

    outputs = [output, effects, level_effects, report]
    for place, path in enumerate(outputs):
        regression.protect([*data, *outputs[:place]], path)
    level, model = checked_level(level), MixedModel(**arguments)
    model._settings()
    formulas = [Formula.parse(text) for text in (model.formula, smaller) if text is not None]
    rows = _read(formulas, model.weights, model.family == "binomial", data, reading)
    fitted = model.fit(rows)._fitted
    tests = [Table(inference.test(fitted, text, level)) for text in hypotheses]
    comparison = None
    if smaller is not None:
        other = replace(model, formula=smaller)._fit_within(rows, model)
        comparison = Table(inference.compare(fitted, other._fitted))

    if output is not None:
        model.save(output)
    if effects is not None:
        write_result(Table(inference.effects(fitted, level)), effects)
    if level_effects is not None:
        write_result(Table(inference.level_effects(fitted)), level_effects)
    if report is not None:
        from tandemfit.report import write_report

        write_report(model, report, data=rows, notes=notices_so_far())
    summary = model.summary(level)
    if as_json:
        found = [record for test in tests for record in test.to_records()]
        compared = comparison and comparison.to_records()[0]
        print_json(summary.to_dict() | {"tests": found, "comparison": compared})
        return
    lines = [_test_line(test.to_records()[0], level) for test in tests]
    if comparison is not None:
        lines.append(_comparison_line(comparison.to_records()[0], str(smaller)))
    print_text("\n\n".join(filter(None, [summary.to_text(), "\n".join(lines)])))


def _read(
    formulas: Sequence["Formula"],
    weights: str | None,
    binomial: bool,
    data: Sequence[str],
    reading: ReadOptions,
) -> "Columns":
    """The rows, read as `fit` reads them. Only what is used as nothing else stays as typed."""
    from tandemfit._io.tables.reading import open_table
    from tandemfit._sources.files import Files

    uses = [use for formula in formulas for use in formula.uses()]
    uses += [(weights, True)] if weights is not None else []
    responses = {name for own in formulas[0].response for name, _ in own.uses()}
    numbers = {name for name, computed in uses if computed}
    if formulas[0].response[0].is_column and (not binomial or len(formulas[0].response) == 2):
        numbers |= responses
    bare = {n for f in formulas for own in f.variables() if own.is_column for n, _ in own.uses()}
    needed = list(dict.fromkeys(name for name, _ in uses))
    scan = open_table(data, reading, expected=needed).scan(
        labels={name for formula in formulas for name in formula.labels()} - numbers - bare,
        numbers=numbers,
        only=needed,
        features=True,
        predictors=[name for name in needed if name not in responses and name != weights],
        ordered=True,
    )
    return Files(scan).read()


def _p(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.3f}"


def _test_line(test: dict[str, Any], level: float) -> str:
    count, df, statistic = test["constraints"], test["df"], test["statistic"]
    if count > 1:
        found = f"F({count}, {df:,.1f}) = {statistic:.2f}" if df else None
        found = found or f"chi-square({count}) = {count * statistic:.2f}"
    else:
        estimate, lower, upper = (
            format_like(test[name], test["std_error"]) for name in ("estimate", "lower", "upper")
        )
        name = f"t({df:,.1f})" if df else "z"
        found = f"estimate {estimate} ({level:g}% interval {lower} to {upper}), "
        found += f"{name} = {statistic:.2f}"
    return f"Test of {test['hypothesis']}: {found}, {_p(test['p_value'])}."


def _comparison_line(found: dict[str, Any], smaller: str) -> str:
    return (
        f"Likelihood ratio against {smaller}: chi-square({found['df']}) = "
        f"{format_number(found['statistic'], 3)}, {_p(found['p_value'])}."
    )


@dataclass(frozen=True)
class MixedPredictor:
    """A mixed model, as `tandemfit predict` uses any other."""

    model: "FittedMixed"
    population: bool

    @classmethod
    def load(cls, path: str, population: bool, **refused: object) -> "MixedPredictor":
        from tandemfit._load import load
        from tandemfit._mixed.model import MixedModel

        if not isinstance(model := load(path), MixedModel):
            raise regression.wrong_kind(path, model)
        if flags := [f"--{name.replace('_', '-')}" for name, value in refused.items() if value]:
            raise TandemfitError(
                f"{flags[0]} is for the models of `tandemfit fit`, which are made for prediction. "
                "A mixed model gives means only."
            )
        return cls(model._fitted, population)

    def scan(self, data: Sequence[str], reading: ReadOptions) -> "Scan":
        from tandemfit._io.tables.reading import open_table

        formula, coded = self.model.formula, self.model.encoder.codings
        groupings = [] if self.population else formula.groupings()
        variables = [*formula.variables(random=not self.population), *formula.offsets]
        uses = [
            (name, computed or (own.is_column and own in variables and own not in coded))
            for own in variables + groupings
            for name, computed in own.uses()
        ]
        needed = list(dict.fromkeys(name for name, _ in uses))
        numbers = {name for name, computed in uses if computed}
        table = open_table(data, reading, expected=needed)
        only = needed or table.columns[:1]
        known = {name: self.model.habits.get(name, NO_HABIT) for name in needed}
        return table.scan(labels=set(needed) - numbers, numbers=numbers, only=only, known=known)

    def predict_columns(self, columns: "Columns", _levels: object) -> dict[str, Any]:
        import polars as pl

        eta, unseen = self.model.linear_predictor(columns, population=self.population)
        prediction = pl.Series(self.model.mean(eta), nan_to_null=True)
        return {"prediction": prediction} | ({} if self.population else {"unseen_level": unseen})
