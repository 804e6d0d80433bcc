"""What the regression commands share: opening a model, and reading rows as it expects them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tandemfit._cli.options import Decorator, stacked
from tandemfit._errors import TandemfitError
from tandemfit._io.tables.options import NO_HABIT, ReadOptions
from tandemfit._text import find_name, match_name, quoted

if TYPE_CHECKING:
    from tandemfit._columns.layout import Layout
    from tandemfit._io.tables.reading import Scan
    from tandemfit._sources.files import Files

model_argument: Decorator = click.argument("model_path", metavar="MODEL")
data_argument: Decorator = click.argument("data", metavar="DATA...", nargs=-1, required=True)
policy_options = stacked(
    click.option(
        "--unseen",
        type=click.Choice(["warn", "error", "ignore"]),
        help="For a row of a task that the model has not seen: use the population model with a "
        "notice, stop, or use it silently.",
    ),
    click.option(
        "--out-of-range",
        type=click.Choice(["warn", "clip", "error", "ignore"]),
        help="For a value beyond its training range: extrapolate with a notice, use the nearest "
        "training value, stop, or extrapolate silently.",
    ),
)


def level_option(default: float, help: str) -> Decorator:
    """`--level`, for a command that takes just one."""

    def parse(_context: click.Context, _option: click.Parameter, value: str) -> float:
        try:
            return float(value.removesuffix("%"))
        except ValueError:
            raise click.BadParameter("give one percentage, such as 90.") from None

    return click.option(
        "--level",
        metavar="PERCENT",
        default=f"{default:g}",
        show_default=True,
        callback=parse,
        help=help,
    )


def given(**arguments: Any) -> dict[str, Any]:
    """The flags that the user gave, so that the others keep the library's defaults."""
    return {name: value for name, value in arguments.items() if value not in (None, ())}


def load_regressor(path: str, **policies: str | None) -> Any:
    from tandemfit._load import load
    from tandemfit._models.estimators.base import TaskEstimator

    model = load(path)
    if not isinstance(model, TaskEstimator):
        raise wrong_kind(path, model)
    return model.set_params(**given(**policies))


def wrong_kind(path: str, model: Any) -> TandemfitError:
    if model._kind == "MixedModel":
        return TandemfitError(
            f"{path} holds a mixed model, but this command needs one from `tandemfit fit`. "
            "`tandemfit inspect` shows its effects, and `tandemfit predict` uses it."
        )
    return TandemfitError(f"{path} holds a forecaster, but this command needs a regression model.")


def scan_for(
    layout: "Layout",
    data: Sequence[str],
    reading: ReadOptions,
    *,
    targets: bool,
    also: Sequence[str] = (),
    weights: str | None = None,
) -> "Scan":
    """Scan the columns that a model needs, each as the kind that it was fitted on."""
    from tandemfit._io.tables.reading import open_table

    labels = [*layout.membership, *layout.groupings, *layout.of_kind("category")]
    numbers = [*layout.of_kind("number"), *filter(None, [layout.exposure])]
    if targets:
        (numbers if layout.classes is None else labels).extend(layout.targets)
    numbers += filter(None, [weights])
    dates = layout.of_kind("date")
    needed = [*labels, *numbers, *dates, *also]
    table = open_table(data, reading, expected=needed)
    if weights and weights == layout.weights and not match_name(weights, table.columns):
        raise TandemfitError(
            f"The model was fitted with the weights {quoted(weights)}, which {table.name} lacks. "
            "Add the column; adapt can also count each row once, with --weights ''."
        )
    if not layout.named:  # fitted on an array, so columns go by position
        numbered = table.row_numbers(()) if len(table.columns) > len(layout.names) else ()
        own = [name for name in table.columns if name not in numbered]
        names = dict(zip(layout.names, own, strict=False))
        return table.scan(labels=[names[name] for name in labels if name in names], only=own)
    known = {name: layout.habits.get(name, NO_HABIT) for name in needed}
    only = needed or table.columns[:1]
    return table.scan(labels=labels, numbers=numbers, dates=dates, only=only, known=known)


def training_rows(
    model: Any,
    data: Sequence[str],
    reading: ReadOptions,
    weights: str | None = None,
    also: Sequence[str] = (),
) -> "Files":
    """Rows with their targets, weighted as the model's were unless `weights` says otherwise."""
    from tandemfit._sources.files import Files

    layout = model._fitted.schema.layout
    weights = layout.weights if weights is None else weights or None
    scan = scan_for(layout, data, reading, targets=True, also=also, weights=weights)
    return Files(scan, weights=weights and find_name(weights, scan.columns, scan.name))


def protect(inputs: Sequence[str | None], output: str | None) -> None:
    """Refuse an output that would replace a file which the command reads or writes besides."""
    if output is not None and uses(inputs, output):
        raise TandemfitError(
            f"Writing {output} would destroy a file that this command uses. Give another name, "
            "outside any folder or pattern that is read."
        )


def uses(inputs: Sequence[str | None], output: str) -> bool:
    """Whether `output` is among these files, folders and patterns, under any name."""
    from tandemfit._io.tables.finding import leads_to

    path = Path(output).expanduser().resolve()
    names = filter(None, inputs)
    return any(Path(name).expanduser().resolve() == path or leads_to(name, path) for name in names)
