"""From files and flags to a fitted model, for every command that fits one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

import tandemfit
from tandemfit._cli import options
from tandemfit._cli.regression import data_argument, given, policy_options
from tandemfit._errors import TandemfitError, notify
from tandemfit._families import DEFAULT_FAMILY, FAMILIES, family_named
from tandemfit._io.tables.options import ReadOptions
from tandemfit._limits import MAX_FEATURES, require_at_most
from tandemfit._text import find_name, listing, match_name, name_key

if TYPE_CHECKING:
    from tandemfit._io.tables.reading import OpenTable
    from tandemfit._sources.files import Files

_MODELS: dict[str, tuple[str, dict[str, str]]] = {
    "auto": ("TandemRegressor", {}),
    "ridge": ("SharedRidge", {}),
    "diagonal": ("CovarianceRidge", {"structure": "diagonal"}),
    "full": ("CovarianceRidge", {"structure": "full"}),
    "subspace": ("SubspaceRegressor", {}),
}
# Flags that name columns. Those of the first kind are arguments of every estimator.
_ROLES = ("task", "share_within", "time", "cluster", "categorical", "random_intercepts", "exposure")
_COLUMN_FLAGS = (*_ROLES, "target", "features", "drop", "curves", "weights")
_EVERY_FEATURE = "*"


def fitting_options(target_required: bool = True) -> options.Decorator:
    """DATA and the flags whose values `fitted` takes."""
    return options.stacked(
        data_argument,
        options.columns_option(
            "--task", help="What tells a row's task.  [default: all rows are one task]"
        ),
        options.columns_option("--target", required=target_required, help="What to predict."),
        options.columns_option(
            "--features", help="What to predict it from.  [default: every other column]"
        ),
        click.option(
            "--family",
            type=click.Choice(list(FAMILIES)),
            help="The kind of target: "
            + "; ".join(f"{name} for {subject}" for name, subject in FAMILIES.items())
            + f".  [default: {DEFAULT_FAMILY}]",
        ),
        options.columns_option(
            "--exposure",
            metavar="COL",
            help="What a count is in proportion to, such as a duration.",
        ),
        options.columns_option("--drop", help="Columns to leave out."),
        options.columns_option(
            "--random-intercepts", help="Further groupings, whose levels each get an intercept."
        ),
        options.columns_option(
            "--curves",
            metavar="[COLS]",
            is_flag=False,
            flag_value=_EVERY_FEATURE,
            help="Add shared non-linear effects and interactions: of all features, of these, "
            "or auto: where held-out rows ask for them.  "
            "[default: auto, or none with another --model]",
        ),
        click.option(
            "--no-curves", is_flag=True, help="Fit straight lines to the columns as they are."
        ),
        click.option(
            "--model",
            "kind",
            type=click.Choice(list(_MODELS)),
            default="auto",
            help="How tasks share. The default, auto, blends the others by their held-out errors.",
        ),
        click.option(
            "--robust/--no-robust",
            default=None,
            help="Whether the default model down-weights outlier rows and tasks.  [default: yes]",
        ),
        options.columns_option(
            "--weights", metavar="COL", help="How often each row counts: 2 is the row twice."
        ),
        options.columns_option("--categorical", help="Columns of codes, to treat as categories."),
        options.columns_option("--log", help="Features or targets to model as logarithms."),
        click.option(
            "--log-output",
            type=click.Choice(["median", "mean"]),
            help="What to predict of a logged target.  [default: median]",
        ),
        options.columns_option(
            "--share-within", help="Let tasks share only with those that have the same label."
        ),
        options.columns_option(
            "--time", metavar="COL", help="Estimate errors on held-out blocks of this column."
        ),
        click.option(
            "--cv", metavar="N|COL", help="The number of folds, or a column of fold labels."
        ),
        options.columns_option(
            "--cluster", help="Rows with one label share shocks; coef's errors allow for it."
        ),
        click.option(
            "--keep-data",
            is_flag=True,
            help="Save each task's statistics, for adapt --existing update. Rows can be read "
            "from them.",
        ),
        policy_options,
        options.scheduler_option,
        options.reading_options,
    )


@contextmanager
def fitted(
    data: Sequence[str],
    *,
    kind: str,
    cv: str | None,
    scheduler: str | None,
    reading: ReadOptions,
    **flags: Any,
) -> Iterator[tuple[Any, "Files"]]:
    """The fitted model and its data. Within the block, any cluster is still connected."""
    from tandemfit._io.tables.reading import open_table
    from tandemfit._sources.dask.client import connect
    from tandemfit._sources.files import Files

    if not flags["target"]:
        raise TandemfitError("Say which column to predict, with --target.")
    asked = {flag: flags.pop(flag) for flag in _COLUMN_FLAGS}
    straight = flags.pop("no_curves")
    if straight and asked["curves"]:
        raise TandemfitError("Give --curves or --no-curves, but not both.")
    if all_curved := _EVERY_FEATURE in asked["curves"]:
        asked["curves"] = ()
    table = open_table(data, reading, expected=[name for names in asked.values() for name in names])
    if automatic := asked["curves"] == ("auto",) and "auto" not in table.columns:
        asked["curves"] = ()
    columns = {flag: _resolve(names, table) for flag, names in asked.items()}
    if len(columns["weights"]) > 1:
        raise TandemfitError(f"--weights takes one column, not {listing(columns['weights'])}.")
    folds: int | str | None = None
    if cv is not None:
        folds = int(cv) if cv.isdecimal() else find_name(cv, table.columns, table.name)
    fold_column = [folds] if isinstance(folds, str) else []
    # A cluster column that is also the time column must keep its order, so it is no mere label.
    clusters = [name for name in columns["cluster"] if name not in columns["time"]]
    labels = [*columns["task"], *columns["share_within"], *columns["categorical"], *clusters]
    labels += [name for name in columns["random_intercepts"] if name not in columns["time"]]
    family = flags.pop("family") or DEFAULT_FAMILY
    classifies = family_named(family).takes_labels
    scan = table.scan(
        labels=[*labels, *fold_column, *columns["target"] * classifies],
        numbers=[*columns["target"] * (not classifies), *columns["exposure"], *columns["weights"]],
        dates=columns["time"],
        features=True,
        ordered=classifies,
        only=_used(table, columns, fold_column),
    )

    name, own = _estimator(kind, family, exposed=bool(columns["exposure"]))
    if flags["robust"] is not None and kind != "auto":
        raise TandemfitError(
            "--robust and --no-robust belong to the default --model. With another, leave them out."
        )
    roles = {role: _one_or_several(columns[role]) for role in _ROLES}
    chosen = "auto" if automatic else all_curved or columns["curves"]
    flags["curves"] = False if straight else chosen or None
    model = getattr(tandemfit, name)(missing="impute", **own, **given(cv=folds, **roles, **flags))
    with connect(scheduler) as client:
        files = Files(scan, client, *columns["weights"])
        yield model.fit(files, _one_or_several(columns["target"])), files


def _estimator(kind: str, family: str, *, exposed: bool) -> tuple[str, dict[str, str]]:
    """The class, and its arguments that the two flags set."""
    chosen = family_named(family)
    if exposed and not chosen.takes_exposure:
        raise TandemfitError("--exposure is for counts and amounts, so it needs --family poisson.")
    if chosen.squared_loss:
        return _MODELS[kind]
    if not chosen.takes_labels and kind in ("auto", "ridge"):
        return _MODELS[kind][0], {"family": family}
    if kind != "auto":
        raise TandemfitError(
            f"--model {kind} is for squared loss. With --family {family}, leave it out: the fit "
            "learns how far each slope is shared."
        )
    return "TandemClassifier", {}


def _resolve(names: Sequence[str], table: "OpenTable") -> list[str]:
    """The columns meant. A column's own name comes before reading it as a pattern or a list."""
    columns, found = table.columns, []
    if len(names) > 1:
        for comma in (",", ", "):
            if whole := match_name(comma.join(names), columns):
                return [whole]
    for name in names:
        matches = [column for column in columns if fnmatchcase(name_key(column), name_key(name))]
        is_pattern = matches and "*" in name and match_name(name, columns) is None
        found += matches if is_pattern else [find_name(name, columns, table.name)]
    return list(dict.fromkeys(found))


def _used(table: "OpenTable", columns: dict[str, list[str]], folds: list[str]) -> set[str]:
    """The columns to read: those with a role, and the features that are not dropped."""
    needed = {*folds, *(name for flag in (*_ROLES, "target") for name in columns[flag])}
    if both := [name for name in columns["weights"] if name in needed]:
        raise TandemfitError(f"{listing(both)} cannot be the weights and have another role.")
    needed.update(columns["weights"])
    if clash := [name for name in columns["drop"] if name in needed]:
        raise TandemfitError(f"--drop leaves out {listing(clash)}, which another flag needs.")
    for flag in "time", "cluster", "weights":
        if both := [name for name in columns[flag] if name in columns["features"]]:
            notify(
                f"{listing(both)} is not a feature, because --{flag} names it. To use it as both, "
                "give the table a copy of the column."
            )
    features = set(columns["features"] or table.columns) - set(columns["drop"]) - needed
    if not columns["features"]:
        features -= table.row_numbers([*needed, *columns["drop"], *columns["curves"]])
    require_at_most(len(features), MAX_FEATURES, "features", "Use --features or --drop.")
    return needed | features


def _one_or_several(names: list[str]) -> str | list[str] | None:
    return names if len(names) > 1 else next(iter(names), None)
