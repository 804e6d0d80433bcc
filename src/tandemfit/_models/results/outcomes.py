"""What a model of classes or counts chose, in numbers and in words."""

from typing import Any, NamedTuple

import numpy as np

from tandemfit._columns.schema import Schema
from tandemfit._engine.arrays import Floats
from tandemfit._engine.priors import Covariance
from tandemfit._models.fitted.families import Poisson
from tandemfit._models.fitted.model import FittedModel
from tandemfit._models.fitted.outcome_fit import columns_of
from tandemfit._text import format_number, quoted

_MOST_TARGETS = 4


class Dispersion(NamedTuple):
    """Given its mean μ, a count has the variance ``scale`` · μ + ``excess`` · μ²."""

    scale: Any
    excess: Any


def predictor_labels(schema: Schema) -> list[Any]:
    """What each linear predictor speaks of: a target, a class, or the second of two classes."""
    if (classes := schema.layout.classes) is None:
        return schema.target_names
    return list(classes.values.tolist()[len(classes) == 2 :])


def plural(loss: str) -> str:
    return loss + ("es" if loss.endswith("s") else "s")


def ratio_columns(schema: Schema, coef: Floats, half: Floats) -> dict[str, Floats]:
    """Coefficients and their bounds, as the factors that they put on the odds or the rate."""
    name = "rate_ratio" if schema.layout.classes is None else "odds_ratio"
    logs = {name: coef, f"{name}_lower": coef - half, f"{name}_upper": coef + half}
    with np.errstate(over="ignore"):
        return {key: np.exp(values) for key, values in logs.items()}


def dispersion(model: FittedModel) -> Dispersion:
    """Numbers; with axes for ``share_within`` groups and for several targets."""
    family = model.family
    assert isinstance(family, Poisson)
    return Dispersion(*(_squeezed(model, values) for values in (family.scale, family.excess)))


def outcome_choices(model: FittedModel) -> dict[str, Any]:
    """Standard deviations of the priors, on the link's scale and for scaled features."""
    spreads = np.array(
        [
            [
                (prior.intercept, np.mean(prior.slope), own.reference.shared.variance)
                for own in columns_of(part)
                for prior in [own.reference.prior.isotropic()]
            ]
            for part in model.parts
        ]
    )
    names = "task_intercept_sd", "task_slope_sd", "shared_slope_sd"
    choices = {name: _squeezed(model, np.sqrt(spreads[..., i])) for i, name in enumerate(names)}
    if isinstance(model.family, Poisson):
        choices |= {f"dispersion_{key}": own for key, own in dispersion(model)._asdict().items()}
    return choices


def prior_name(column: Any) -> str:
    """As the default's blend names it."""
    return "diagonal" if isinstance(column.reference.prior, Covariance) else "ridge"


def outcome_sentences(model: FittedModel) -> list[str]:
    schema, family, sentences = model.schema, model.family, []
    typical = ", in the median group" * (schema.n_groups > 1)
    if schema.n_tasks > 1 and model.parts[0].scaling.intercept:
        spread = float(np.median(outcome_choices(model)["task_intercept_sd"]))
        what = "means" if isinstance(family, Poisson) else "odds"
        if 0.005 < spread < 50:
            factor = format_number(np.exp(spread), 3)
            sentences.append(
                f"A task's {what} are typically {factor} times above or below the "
                f"population's{typical}."
            )
    if isinstance(family, Poisson):
        each = zip(schema.target_names, family.scale.T, family.excess.T, strict=True)
        for name, scale, excess in list(each)[:_MOST_TARGETS]:
            terms = [(np.median(scale), "μ"), (np.median(excess), "μ²")]
            variance = " + ".join(
                power if size == 1 else f"{format_number(size, 3)} {power}"
                for size, power in terms
                if size > 0
            )
            sentences.append(
                f"About its mean μ, {quoted(name)} has a variance of {variance}{typical}; a "
                "Poisson count's is μ."
            )
    return sentences


def _squeezed(model: FittedModel, values: Any) -> Any:
    """(G, K), without an axis that the user did not ask for."""
    layout = model.schema.layout
    values = values[:, 0] if layout.flat and values.shape[1] == 1 else values
    return values if layout.within else values[0]
