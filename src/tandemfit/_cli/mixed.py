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


def _or_none(_context: click.Context, _option: click.Parameter, value: str) -> str | None:
    return None if value.lower() == "none" else value


def _values_at(
    _context: click.Context, _option: click.Parameter, given: Sequence[str]
) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name, equals, values in (text.partition("=") for text in given):
        if not equals:
            raise click.BadParameter("give a column and its values, such as week=0,6.")
        found.setdefault(name.strip(), []).extend(map(str.strip, values.split(",")))
    return found


@click.command(
    "mixed",
    cls=Command,
    epilog="""
    tandemfit mixed growth.csv --formula 'height ~ age * sex + (age | child)' --report growth.html
    tandemfit mixed herds.xlsx --formula 'cbind(ill, well) ~ C(period) + (1 | herd)' \\
        --family binomial --test 'C(period)' --effects effects.xlsx
    tandemfit mixed pupils.csv --formula 'score ~ hours + (hours | school)' \\
        --compare 'score ~ hours + (1 | school)' --json
    tandemfit mixed trial.csv --formula 'score ~ arm * visit + us(visit | patient)' \\
        --anova --means arm --pairs arm --by visit
    """,
)
@regression.data_argument
@click.option("--formula", required=True, metavar="F", help="In lme4's notation, within quotes.")
@click.option(
    "--family",
    metavar="NAME",
    default="gaussian",
    show_default=True,
    help="Or binomial, poisson, negative_binomial, gamma or ordinal.",
)
@click.option(
    "--reml/--no-reml",
    default=True,
    show_default=True,
    help="Fit a Gaussian model by REML, or else by maximum likelihood.",
)
@click.option(
    "--weights", metavar="COL", help="Rows' precisions, a binomial share's trials, or frequencies."
)
@click.option(
    "--quadrature",
    metavar="N",
    type=click.IntRange(min=1),
    default=1,
    help="Nodes for integrating over one random effect.  [default: 1, Laplace's approximation]",
)
@click.option(
    "--correction",
    metavar="auto|none",
    default="auto",
    show_default=True,
    callback=_or_none,
    help="Allow for overdispersion and few groups. With none, the errors and tests are glmer's.",
)
@regression.level_option(95, "The confidence of the intervals.")
@click.option("--anova", "with_anova", is_flag=True, help="Test every term, by type III F tests.")
@click.option(
    "--means",
    "means_of",
    metavar="COL",
    multiple=True,
    help="The marginal means of a factor. Repeatable.",
)
@click.option(
    "--pairs",
    "pairs_of",
    metavar="COL",
    multiple=True,
    help="Compare a factor's levels. Repeatable.",
)
@click.option("--by", metavar="COL", multiple=True, help="Give means and pairs within its levels.")
@click.option(
    "--at",
    metavar="COL=V,...",
    multiple=True,
    callback=_values_at,
    help="Give means and pairs at these values.  [default: a covariate's mean]",
)
@click.option(
    "--adjust",
    type=click.Choice(["tukey", "holm", "none"]),
    default="tukey",
    show_default=True,
    callback=_or_none,
    help="How pairs allow for their number.",
)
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
@options.output_option("--residuals", metavar="TABLE", help="Write each row's residuals.")
@options.output_option("--report", metavar="PAGE", help="Write a report, as one HTML page.")
@options.json_option
@options.reading_options
def command(
    data: tuple[str, ...],
    level: float,
    with_anova: bool,
    means_of: tuple[str, ...],
    pairs_of: tuple[str, ...],
    by: tuple[str, ...],
    at: dict[str, list[str]],
    adjust: str | None,
    hypotheses: tuple[str, ...],
    smaller: str | None,
    output: str | None,
    effects: str | None,
    level_effects: str | None,
    residuals: str | None,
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
    from tandemfit._mixed import anova, inference, means, summary
    from tandemfit._mixed.formula import Formula
    from tandemfit._mixed.hypotheses import test
    from tandemfit._mixed.model import MixedModel

    if (by or at) and not (means_of or pairs_of):
        raise TandemfitError("--by and --at need --means or --pairs.")
    outputs = [output, effects, level_effects, residuals, report]
    for place, path in enumerate(outputs):
        regression.protect([*data, *outputs[:place]], path)
    level, model = checked_level(level), MixedModel(**arguments)
    model._settings()
    formulas = [Formula.parse(text) for text in (model.formula, smaller) if text is not None]
    rows = _read(formulas, model.weights, model.family in ("binomial", "ordinal"), data, reading)
    fitted = model.fit(rows)._fitted
    tests = [Table(test(fitted, text, level)).to_records()[0] for text in hypotheses]
    averaged = [means.Grid.of(fitted, name, by, at) for name in means_of]
    paired = [means.Grid.of(fitted, name, by, at) for name in pairs_of]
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
    if residuals is not None:
        write_result(_residuals(fitted, rows), residuals)
    if report is not None:
        from tandemfit.report import write_report

        write_report(model, report, data=rows, notes=notices_so_far())
    if as_json:
        found = {
            "anova": Table(anova.anova(fitted)) if with_anova else None,
            "means": [Table(means.means(grid, level)) for grid in averaged],
            "pairs": [Table(means.pairs(grid, adjust, level)) for grid in paired],
        }
        compared = comparison and comparison.to_records()[0]
        print_json(
            model.summary(level).to_dict() | {"tests": tests, "comparison": compared} | found
        )
        return
    tables = [model.summary(level), *([summary.anova_table(fitted)] if with_anova else [])]
    tables += [summary.means_table(grid, level) for grid in averaged]
    tables += [summary.pairs_table(grid, adjust, level) for grid in paired]
    lines = [_test_line(fitted, own, level) for own in tests]
    if comparison is not None:
        lines.append(_comparison_line(fitted, comparison.to_records()[0], str(smaller)))
    print_text(
        "\n\n".join(filter(None, [*(own.to_text(None) for own in tables), "\n".join(lines)]))
    )


def _read(
    formulas: Sequence["Formula"],
    weights: str | None,
    labelled: bool,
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
    if formulas[0].response[0].is_column and (not labelled or len(formulas[0].response) == 2):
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


def _residuals(model: "FittedMixed", rows: "Columns") -> Table:
    """A row for each of the table's, in its order."""
    from tandemfit._mixed.prediction import RESIDUALS, Prediction

    found = Prediction.of(model, rows, population=False)
    columns = {"row": range(1, len(rows) + 1), "linear_predictor": found.eta}
    return Table(columns | {kind: found.residuals(kind) for kind in RESIDUALS})


def _test_line(model: "FittedMixed", test: dict[str, Any], level: float) -> str:
    from tandemfit._mixed.anova import at_zero
    from tandemfit._mixed.hypotheses import named_term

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
    term = named_term(model, test["hypothesis"])
    where = f", where {zeros}" if term and (zeros := at_zero(model, term)) else ""
    return f"Test of {test['hypothesis']}{where}: {found}, {_p(test['p_value'])}."


def _comparison_line(model: "FittedMixed", found: dict[str, Any], smaller: str) -> str:
    corrected = "corrected " * bool(model.settings.correction and not model.is_gaussian)
    return (
        f"Likelihood ratio against {smaller}: chi-square({found['df']}) = "
        f"{format_number(found['statistic'], 3)}, {corrected}{_p(found['p_value'])}."
    )


@dataclass(frozen=True)
class MixedPredictor:
    """A mixed model, as `tandemfit predict` uses any other."""

    model: "FittedMixed"
    population: bool
    intervals: bool

    @classmethod
    def load(cls, path: str, population: bool, **refused: object) -> "MixedPredictor":
        from tandemfit._load import load
        from tandemfit._mixed.model import MixedModel

        if not isinstance(model := load(path), MixedModel):
            raise regression.wrong_kind(path, model)
        intervals = bool(refused.pop("level"))
        if flags := [f"--{name.replace('_', '-')}" for name, value in refused.items() if value]:
            raise TandemfitError(
                f"{flags[0]} is for the models of `tandemfit fit`, which are made for prediction. "
                "A mixed model takes --level and --population."
            )
        return cls(model._fitted, population, intervals)

    def scan(self, data: Sequence[str], reading: ReadOptions) -> "Scan":
        from tandemfit._io.tables.reading import open_table
        from tandemfit._mixed.prediction import weighing

        formula, codings = self.model.formula, self.model.encoder.codings
        coded = [variable for variable, coding in codings.items() if not coding.truth]
        groupings = [] if self.population else formula.groupings()
        variables = [
            *formula.variables(random=self.intervals or not self.population),
            *formula.offsets,
        ]
        if self.intervals and formula.residual and formula.residual.kind == "us":
            groupings.append(formula.residual.time)
        uses = [
            (name, computed or (own.is_column and own in variables and own not in coded))
            for own in variables + groupings
            for name, computed in own.uses()
        ]
        needed = list(dict.fromkeys(name for name, _ in uses))
        numbers = {name for name, computed in uses if computed}
        table = open_table(data, reading, expected=needed)
        if self.intervals:
            sizes = [name for own in weighing(self.model, table.columns) for name, _ in own.uses()]
            needed, numbers = list(dict.fromkeys([*needed, *sizes])), numbers | set(sizes)
        only = needed or table.columns[:1]
        known = {name: self.model.inputs.habits.get(name, NO_HABIT) for name in needed}
        return table.scan(labels=set(needed) - numbers, numbers=numbers, only=only, known=known)

    def predict_columns(self, columns: "Columns", levels: Sequence[float]) -> dict[str, Any]:
        import numpy as np
        import polars as pl

        from tandemfit._columns.labels import as_text
        from tandemfit._levels import band_names
        from tandemfit._mixed.prediction import Prediction

        found = Prediction.of(self.model, columns, population=self.population)
        mean, response = self.model.family.prediction(found.eta), self.model.response
        chances = {}
        if response.categories:
            names = [f"probability-{as_text(label)}" for label in response.categories.ordered]
            chances = dict(zip(names, mean.T, strict=True))
            mean = np.where(np.isnan(found.eta), np.nan, mean.argmax(axis=1))
        table = {"prediction": mean}
        for level in levels:
            table.update(zip(band_names("prediction", level), found.interval(level), strict=True))
        cells = {name: response.labelled(own) for name, own in table.items()} | chances
        flags = {} if self.population else {"unseen_level": found.unseen}
        return {
            **{
                name: pl.Series(own.tolist() if own.dtype == object else own, nan_to_null=True)
                for name, own in cells.items()
            },
            **flags,
            "out_of_range": found.out_of_range,
        }
