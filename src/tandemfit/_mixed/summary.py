"""A mixed model as the table of a paper."""

import html
import math
from typing import Any

import numpy as np

from tandemfit._columns.labels import as_text
from tandemfit._mixed import anova, inference, means
from tandemfit._mixed.contrasts import FIGURES, Results
from tandemfit._mixed.fitted import FittedMixed
from tandemfit._text import Table, counted, format_like, format_number, jsonable, printable, quoted

_ADJUSTMENTS = {
    "tukey": "p-values and intervals are adjusted by Tukey's method",
    "holm": "p-values are adjusted by Holm's method, and intervals by Bonferroni's",
    None: "p-values and intervals are not adjusted",
}


def format_p(value: float) -> str:
    return "-" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def description(model: FittedMixed) -> list[str]:
    """The kind of model and how it was fitted, then the sizes."""
    settings = model.settings
    method = "REML" if settings.restricted else "maximum likelihood"
    if settings.family != "gaussian" and model.groupings:
        nodes = settings.quadrature
        method += f" ({nodes}-point quadrature)" if nodes > 1 else " (Laplace)"
    kind = f"{model.family.title} {'mixed ' if model.groupings else ''}model by {method}"
    sizes = [f"{counted(len(own.labels), 'level')} of {own.name}" for own in model.groupings]
    if model.residual and (term := model.formula.residual):
        kind += f", with {'AR(1)' if term.kind == 'ar1' else 'unstructured'} residuals"
        sizes.append(f"{counted(model.residual.n_subjects, 'level')} of {term.subject.name}")
        sizes = list(dict.fromkeys(sizes))
    return [kind, counted(model.n_rows, "row"), *sizes]


def method_sentences(model: FittedMixed) -> list[str]:
    """What the estimates are, and where their errors and tests come from."""
    if model.is_gaussian:
        return ["Degrees of freedom are Satterthwaite's."]
    response, scale = model.response, f"Estimates are {model.family.scale}"
    if response.success is not None:
        scale += f" of {quoted(response.success)}"
    elif response.categories:
        scale += f" ({' < '.join(map(as_text, response.categories.ordered))}), and thresholds"
    if model.fixed.reference is None:
        return [f"{scale}. Tests are Wald's, with no correction."]
    if not model.overdispersion:
        return [f"{scale}. Tests are Wald's, on degrees of freedom that allow for few groups."]
    return [
        f"{scale}. Degrees of freedom are Satterthwaite's.",
        f"The data are overdispersed: Pearson's chi-square is "
        f"{format_number(model.overdispersion.pearson, 3)} times its degrees of freedom. The "
        "standard errors and tests are corrected for it.",
    ]


def effects_table(model: FittedMixed, level: float) -> Table:
    """Rounded, for people, as are the tables below."""
    found = inference.effects(model, level)
    return _rounded(found, level, model.family.ratio, plain=len(model.thresholds))


def anova_table(model: FittedMixed) -> Table:
    found, terms = anova.anova(model), [term for term in model.formula.fixed if term]
    columns = {
        "term": found["term"],
        "df": list(map(str, found["df"])),
        "residual df": list(map(_df, found["df_residual"])),
        "F": list(map(_statistic, found["statistic"])),
        "p": list(map(format_p, found["p_value"])),
    }
    notes = [
        f"{name} is tested where {where}."
        for name, term in zip(found["term"], terms, strict=True)
        if (where := anova.at_zero(model, term))
    ]
    notes += ["A term with 0 df is repeated by others, and has no test."] * (0 in found["df"])
    return _Rounded(columns, ["term"], title="Type III tests of the terms", note=" ".join(notes))


def means_title(model: FittedMixed) -> str:
    """What the means are of."""
    name, response = means.Scale.of(model).name, model.response
    if model.settings.family == "binomial":
        event = "" if response.success is None else f" = {response.success}"
        return f"{name}{event}, as a probability"
    if response.categories:
        return f"{name}, on the latent scale"
    return name if name == model.formula.response[0].name else f"{name}, back-transformed"


def means_table(grid: means.Grid, level: float) -> Table:
    title = f"Marginal means: {means_title(grid.model)}"
    return _rounded(means.means(grid, level), level, "", title=title, note=grid.note())


def pairs_table(grid: means.Grid, adjust: str | None, level: float) -> Table:
    model, found = grid.model, means.pairs(grid, adjust, level)
    scale = model.family.scale or model.formula.response[0].name
    within = f", within each {' and '.join(grid.by)}" * bool(grid.by)
    note = f"{grid.note()} The {_ADJUSTMENTS[adjust]}{within}.".strip()
    title = f"Pairwise differences in {scale}"
    return _rounded(found, level, model.family.ratio or "ratio", title=title, note=note)


def _rounded(found: Results, level: float, ratio: str, *, plain: int = 0, **words: str) -> Table:
    """Where there are ratios the interval is theirs. The first ``plain`` rows have none."""
    errors, interval = found["std_error"], f"{level:g}% interval"
    names = [name for name in found if name not in FIGURES]
    columns = {name: list(map(_label, np.asarray(found[name]).tolist())) for name in names}
    estimate, error, lower, upper = (
        list(map(format_like, found[name], errors))
        for name in ("estimate", "std_error", "lower", "upper")
    )
    columns |= {"estimate": estimate, "std. error": error}
    if "ratio_lower" in found:
        columns[ratio], lower, upper = (
            ["-"] * plain + [format_number(value, 3) for value in found[name][plain:]]
            for name in ("ratio", "ratio_lower", "ratio_upper")
        )
    bounds = zip(lower, upper, strict=True)
    columns[interval] = ["-" if low == "-" else f"{low} to {high}" for low, high in bounds]
    if finite := not np.isinf(found["df"]).any():
        columns["df"] = list(map(_df, found["df"]))
    if "statistic" in found:
        columns["t" if finite else "z"] = list(map(_statistic, found["statistic"]))
        columns["p"] = list(map(format_p, found["p_value"]))
    return _Rounded(columns, names, **words)


def _label(value: object) -> str:
    return format_number(value) if isinstance(value, float) and value % 1 else as_text(value)


def _df(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:,.1f}"


def _statistic(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.2f}"


def components_table(model: FittedMixed) -> Table:
    """A row for each standard deviation, with its correlations with the rows above."""
    rows = Table(inference.variance_components(model)).to_records()
    std_devs = [row for row in rows if row["other"] is None]

    def correlations(own: dict[str, Any]) -> str:
        pairs = [
            r for r in rows if (r["group"], r["other"]) == (own["group"], own["term"] or "lag 1")
        ]
        return " ".join("    -" if (c := r["correlation"]) is None else f"{c:5.2f}" for r in pairs)

    columns = {
        "group": [row["group"] for row in std_devs],
        "random effect" if model.groupings else "term": [row["term"] or "" for row in std_devs],
        "std. dev.": [format_number(row["std_dev"]) for row in std_devs],
        "correlations": list(map(correlations, std_devs)),
        "ICC": ["" if row["icc"] is None else f"{row['icc']:.3f}" for row in std_devs],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    return _Rounded(shown, ["group", "random effect", "term", "correlations"])


def fit_sentence(model: FittedMixed) -> str:
    name = "Restricted log-likelihood" if model.settings.restricted else "Log-likelihood"
    text = f"{name} {model.log_likelihood:,.2f}, AIC {model.aic:,.1f}, BIC {model.bic:,.1f}."
    if (alpha := model.family.alpha) and model.settings.family == "gamma":
        text += f" The shape is {format_number(1 / alpha)}: variance mean^2 / shape."
    elif alpha:
        text += f" Counts have variance mean + mean^2 / {format_number(1 / alpha)}."
    if (residual := model.residual) and (term := model.formula.residual) and residual.step:
        text += f" The residuals' correlation is at a lag of {residual.step:g} in {term.time.name}"
        text += (
            f" ({', '.join(map(as_text, residual.visits.ordered))})." if residual.visits else "."
        )
    return text


class _Rounded(Table):
    """Numbers that are text already, and still stand to the right."""

    def __init__(self, columns: dict[str, list[str]], left: list[str], **words: str) -> None:
        super().__init__(columns, **words, formats=dict.fromkeys(columns, str))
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
            "success": model.response.success,
            "categories": model.response.categories and model.response.categories.ordered,
            "level": self._level,
            "effects": self,
            "variance_components": Table(inference.variance_components(model)),
            **{"icc": model.icc, "dispersion": model.family.alpha},
            "overdispersion": model.overdispersion and model.overdispersion.pearson,
            **{"log_likelihood": model.log_likelihood, "aic": model.aic, "bic": model.bic},
            **{"singular": model.singular, "redundant": model.names(kept=False)},
            "notes": [*model.cautions, *model.notes],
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
            [fit_sentence(model), *method_sentences(model), *model.cautions, *model.notes],
        ]
        return [part for part in parts if len(part)]
