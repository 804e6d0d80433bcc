"""What a model of classes or counts chose, in numbers and in words."""

from typing import Any, NamedTuple

import numpy as np

from tandemfit._engine.arrays import Floats
from tandemfit._models.fitted.model import FittedModel
from tandemfit._text import format_number


class Dispersion(NamedTuple):
    """Given its mean μ, a count has the variance ``scale`` · μ + ``excess`` · μ²."""

    scale: Any
    excess: Any


def plural(loss: str) -> str:
    return loss + ("es" if loss.endswith("s") else "s")


def ratio_columns(ratio: str, coef: Floats, half: Floats) -> dict[str, Floats]:
    """Coefficients and their bounds, as the factors that they put on the odds or the rate."""
    name = f"{ratio}_ratio"
    logs = {name: coef, f"{name}_lower": coef - half, f"{name}_upper": coef + half}
    with np.errstate(over="ignore"):
        return {key: np.exp(values) for key, values in logs.items()}


def dispersion(model: FittedModel) -> Dispersion:
    """Numbers; with axes for ``share_within`` groups and for several targets."""
    return Dispersion(**_dispersions(model))


def _dispersions(model: FittedModel) -> dict[str, Any]:
    each = [family.dispersion() for family in model.families]
    return {key: _squeezed(model, np.stack([own[key] for own in each])) for key in each[0]}


def outcome_choices(model: FittedModel) -> dict[str, Any]:
    """Standard deviations of the priors, on the link's scale and for scaled features."""
    variances = np.array(
        [
            [
                (prior.intercept, np.mean(prior.slope), lines.reference.shared.variance)
                for lines in part.lines
                for prior in [lines.reference.prior.isotropic()]
            ]
            for part in model.parts
        ]
    )
    names = "task_intercept_sd", "task_slope_sd", "shared_slope_sd"
    choices = {name: _squeezed(model, np.sqrt(variances[..., i])) for i, name in enumerate(names)}
    return choices | {f"dispersion_{key}": own for key, own in _dispersions(model).items()}


def outcome_sentences(model: FittedModel) -> list[str]:
    schema, family, sentences = model.schema, model.family, []
    if schema.n_tasks > 1 and model.parts[0].first.scaling.intercept:
        deviation = float(np.median(outcome_choices(model)["task_intercept_sd"]))
        if 0.005 < deviation < 50:
            sentences.append(
                f"A task's {'odds' if family.takes_labels else 'means'} are typically "
                f"{format_number(np.exp(deviation), 3)} times above or below the population's"
                f"{', in the median group' * (schema.n_groups > 1)}."
            )
    return sentences + family.sentences(model.families, schema.target_names)


def _squeezed(model: FittedModel, values: Any) -> Any:
    """(G, K), without an axis that the user did not ask for."""
    layout = model.schema.layout
    values = values[:, 0] if layout.flat and values.shape[1] == 1 else values
    return values if layout.within else values[0]
