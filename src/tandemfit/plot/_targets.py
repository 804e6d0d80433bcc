"""Which of a model's targets a plot shows, and what to call it."""

from tandemfit._errors import TandemfitError
from tandemfit._models.estimators.regressor import TaskRegressor
from tandemfit._text import listing, match_name, quoted
from tandemfit.plot._axes import plain_label


def target_index(model: TaskRegressor, target: str | int) -> int:
    """The position of a target that is given by name or by position."""
    names = model._fitted.schema.target_names
    if isinstance(target, str):
        if (name := match_name(target, names)) is not None:
            return names.index(name)
    elif target in range(len(names)):
        return int(target)
    raise TandemfitError(f"The model has no target {quoted(target)}. It has {listing(names)}.")


def target_label(model: TaskRegressor, index: int) -> str:
    schema = model._fitted.schema
    name = plain_label(schema.target_names[index])
    return f"log {name}" if schema.log_targets[index] else name
