"""A mixed model as the table of a paper."""

import html
import math
from typing import Any

from tandemfit._mixed import inference
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._text import Table, counted, format_like, format_number, jsonable, printable, quoted

_KINDS = {
    "gaussian": "Linear",
    "binomial": "Logistic",
    "poisson": "Poisson",
    "negative_binomial": "Negative binomial",
}


def format_p(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def description(model: FittedMixed) -> list[str]:
    """The kind of model and how it was fitted, then the sizes."""
    settings = model.settings
    method = "REML" if settings.restricted else "maximum likelihood"
    if settings.family != "gaussian" and model.groupings:
        nodes = settings.quadrature
        method += f" ({nodes}-point quadrature)" if nodes > 1 else " (Laplace)"
    kind = f"{_KINDS[settings.family]} {'mixed ' if model.groupings else ''}model by {method}"
    sizes = [f"{counted(len(own.labels), 'level')} of {own.name}" for own in model.groupings]
    return [kind, counted(model.n_rows, "row"), *sizes]


def scale_sentence(model: FittedMixed) -> str:
    family = model.settings.family
    if family == "gaussian":
        return "Degrees of freedom are Satterthwaite's."
    if family != "binomial":
        return "Estimates are logarithms of rates; ratio is their exponential. Tests are Wald's."
    event = "" if model.success is None else f" of {quoted(model.success)}"
    return f"Estimates are log odds{event}; ratio is their exponential. Tests are Wald's."


def effects_table(model: FittedMixed, level: float) -> Table:
    """Rounded, for people."""
    found = inference.effects(model, level)
    errors, gaussian = found["std_error"], model.settings.family == "gaussian"

    def rounded(values: Any) -> list[str]:
        return list(map(format_like, values, errors))

    bounds = zip(rounded(found["lower"]), rounded(found["upper"]), strict=True)
    columns = {
        "term": found["term"],
        "estimate": rounded(found["estimate"]),
        "std. error": rounded(errors),
        f"{level:g}% interval": [f"{lower} to {upper}" for lower, upper in bounds],
    }
    if gaussian:
        columns["df"] = [f"{df:,.1f}" for df in found["df"]]
    else:
        columns["ratio"] = [format_number(math.exp(min(e, 700)), 3) for e in found["estimate"]]
    columns["t" if gaussian else "z"] = [f"{value:.2f}" for value in found["statistic"]]
    columns["p"] = list(map(format_p, found["p_value"]))
    return _Rounded(columns, ["term"])


def components_table(model: FittedMixed) -> Table:
    """A row for each standard deviation, with its correlations with the rows above."""
    rows = Table(inference.variance_components(model)).to_records()
    spreads = [row for row in rows if row["other"] is None]

    def correlations(own: dict[str, Any]) -> str:
        pairs = [r for r in rows if (r["group"], r["other"]) == (own["group"], own["term"] or "")]
        return " ".join("    -" if (c := r["correlation"]) is None else f"{c:5.2f}" for r in pairs)

    columns = {
        "group": [row["group"] for row in spreads],
        "varies in": [row["term"] or "" for row in spreads],
        "std. dev.": [format_number(row["std_dev"]) for row in spreads],
        "correlations": list(map(correlations, spreads)),
        "ICC": ["" if row["icc"] is None else f"{row['icc']:.3f}" for row in spreads],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    return _Rounded(shown, ["group", "varies in", "correlations"])


def fit_sentence(model: FittedMixed) -> str:
    name = "Restricted log-likelihood" if model.settings.restricted else "Log-likelihood"
    text = f"{name} {model.log_likelihood:,.2f}, AIC {model.aic:,.1f}, BIC {model.bic:,.1f}."
    if model.alpha:
        text += f" Counts have variance mean + mean^2 / {format_number(1 / model.alpha)}."
    return text


class _Rounded(Table):
    """Numbers that are text already, and still stand to the right."""

    def __init__(self, columns: dict[str, list[str]], left: list[str]) -> None:
        super().__init__(columns, formats=dict.fromkeys(columns, str))
        self._left = left

    def _shown(self, max_rows: int | None) -> tuple[dict[str, tuple[list[str], bool]], list[str]]:
        shown, footer = super()._shown(max_rows)
        return {name: (cells, name not in self._left) for name, (cells, _) in shown.items()}, footer


class MixedSummary(Table):
    """It prints the effects, the variances and the fit. Its rows are the effects, unrounded."""

    def __init__(self, model: FittedMixed, level: float) -> None:
        super().__init__(inference.effects(model, level))
        self._model, self._level = model, level

    def to_text(self, max_rows: int | None = None) -> str:
        return "\n\n".join(
            part.to_text(max_rows) if isinstance(part, Table) else "\n".join(map(printable, part))
            for part in self._parts()
        )

    def to_html(self, max_rows: int | None = None) -> str:
        return "".join(
            part.to_html(max_rows)
            if isinstance(part, Table)
            else f"<p>{'<br>'.join(map(html.escape, part))}</p>"
            for part in self._parts()
        )

    def to_dict(self) -> dict[str, Any]:
        """Every figure, as plain values."""
        model = self._model
        facts = {
            **vars(model.settings),
            "reml": model.settings.restricted,
            "rows": model.n_rows,
            "groups": {own.name: len(own.labels) for own in model.groupings},
            "success": model.success,
            "level": self._level,
            "effects": self,
            "variance_components": Table(inference.variance_components(model)),
            **{"icc": model.icc, "dispersion": model.alpha},
            **{"log_likelihood": model.log_likelihood, "aic": model.aic, "bic": model.bic},
            **{"singular": model.singular, "redundant": model.names(kept=False)},
            "notes": [*model.doubts, *model.notes],
        }
        return dict(jsonable(facts))

    def _parts(self) -> list[Table | list[str]]:
        model = self._model
        kind, *sizes = description(model)
        formula = " ".join(model.settings.formula.split())
        parts: list[Table | list[str]] = [
            [f"{kind}: {formula}", "; ".join(sizes)],
            effects_table(model, self._level),
            components_table(model),
            [fit_sentence(model), scale_sentence(model), *model.doubts, *model.notes],
        ]
        return [part for part in parts if len(part)]
